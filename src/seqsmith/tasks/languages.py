"""The languages that a model translates between, and the tags that tell it which are meant."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from seqsmith.config import DecodingSettings, ModelSettings
from seqsmith.tasks.sequence_format import SequenceFormat
from seqsmith.text.languages import english_name, match
from seqsmith.utils import UserError
from seqsmith.vocab import Vocabulary
from seqsmith.vocab.base import SPACE_MARK


class Direction(NamedTuple):
    """Two languages, by the model's own codes. One that is not known, or not needed, is empty."""

    source: str = ""
    target: str = ""


class Group(NamedTuple):
    """Lines that are translated in the same direction."""

    direction: Direction
    written: str  # tags that the lines began with, and that mean nothing to us. The model is to get them as text.
    texts: dict[int, str]  # by each line's number, and without its tags

    def with_tags(self, text: str) -> str:
        return f"{self.written} {text}" if self.written else text


class Convention(NamedTuple):
    tag: str  # how a code becomes a tag
    code: str  # a pattern for the codes
    as_text: bool  # whether the tag is text before the source. If not, each side has a control token for its language.


CONVENTIONS = {
    "opus": Convention(">>{}<<", r"[\w-]+", True),
    "madlad": Convention("<2{}>", r"[\w-]+", True),
    "t5": Convention("", "", True),  # Its tag is a sentence.
    "nllb": Convention("{}", "[a-z]{2,3}_[A-Z][a-z]{3}", False),
    "m2m": Convention("__{}__", r"[a-z][\w-]+", False),
    "mbart": Convention("{}", "[a-z]{2,3}_[A-Z]{2}", False),
    "mbart50": Convention("{}", "[a-z]{2,3}_[A-Z]{2}", False),
}
_T5_LANGUAGES = ["en"], ["de", "fr", "ro"]
# A tag begins with a small letter, which tells it from most quotations that are typed as `>>Hallo<<`.
_TAG = re.compile(r"\s*(?:>>([a-z][\w-]*)<<|<2([a-z][\w-]*)>|translate [A-Z]\w+ to [A-Z]\w+:)\s*")
_TAGS = re.compile(f"(?:{_TAG.pattern})+")


def split_tags(line: str) -> tuple[str, str]:
    """Return the tags that a line begins with, such as `>>de<<`, and the rest of it."""
    return (found[0].strip(), line[found.end() :]) if (found := _TAGS.match(line)) else ("", line)


class Languages:
    def __init__(self, model: ModelSettings, vocab: Vocabulary) -> None:
        self.name, self._vocab = model.language_tags, vocab
        self.convention = CONVENTIONS.get(model.language_tags or "")
        self.pairs = [Direction(*pair) for pair in model.language_pairs]  # that it is known to have been trained on
        # A language model has no tags, and is told the target's language in words.
        in_words = model.stacks == "decoder" and len({pair.target for pair in self.pairs}) > 1
        self.must_be_told = bool(self.convention) or in_words
        self.starts_decoder = self.name == "mbart"  # whether the target's tag is the first token that the decoder gets

    @cached_property
    def tags(self) -> dict[str, int]:
        """The token of each language that the vocabulary has a tag for, by its code."""
        if not (self.convention and self.convention.tag):
            return {}
        vocab, before_code, _, after_code = self._vocab.source, *self.convention.tag.partition("{}")
        pattern = re.compile(f"{SPACE_MARK}?{before_code}({self.convention.code}){after_code}")
        tokens = range(vocab.size) if self.convention.as_text else sorted(vocab.controls)
        return {found[1]: token for token in tokens if (found := pattern.fullmatch(vocab.pieces[token]))}

    @cached_property
    def targets(self) -> list[str]:
        built_in = _T5_LANGUAGES[1] if self.name == "t5" else self.tags
        return sorted({*built_in, *(pair.target for pair in self.pairs)})

    @cached_property
    def sources(self) -> list[str]:
        """Empty for a published model that tells the source's language by itself, because it does not list them."""
        trained = {pair.source for pair in self.pairs}
        if self.name == "t5":
            return sorted({*_T5_LANGUAGES[0], *trained})
        if self.convention and not self.convention.as_text:
            return sorted({*self.tags, *trained})
        return sorted(trained) if {pair.target for pair in self.pairs}.issuperset(self.tags) else []

    def direction(self, source: str | None, target: str | None, required: bool = True) -> Direction:
        """Return the direction that the user's codes ask for.

        A language that is left out is the only one that the model was trained on. If there is no such language, and
        the model needs one, that is an error unless `required` is false.
        """
        if not (self.convention or self.pairs) and (source or target):
            raise UserError(
                f"{'--to' if target else '--from'} would have no effect, because this model does not know its "
                "languages. A run learns them from --languages."
            )
        source = _known(source, self.sources, "from") if source and self.sources else ""
        target = _known(target, self.targets, "into") if target else ""
        fitting = [pair for pair in self.pairs if source in ("", pair.source) and target in ("", pair.target)]
        source = source or _only({pair.source for pair in fitting or self.pairs} or self.sources)
        target = target or _only({pair.target for pair in fitting or self.pairs})
        if not (required or target):
            return Direction()
        if self.must_be_told and not target:
            raise UserError(f"give the language to translate into with --to. This model has {_listed(self.targets)}.")
        if self.convention and not source and (self.name == "t5" or not self.convention.as_text):
            raise UserError(f"give the source's language with --from. This model has {_listed(self.sources)}.")
        return Direction(source, target)

    def groups(self, lines: Iterable[str], decoding: DecodingSettings, translating: bool) -> Iterator[Group]:
        """Sort the lines by their directions. A tag at the start of a line overrides `decoding.to`."""
        by_tags = defaultdict[str, dict[int, str]](dict)
        for number, line in enumerate(lines):
            tags, text = split_tags(line)
            if not (text or self.must_be_told):  # What looks like a tag is all that there is to translate.
                tags, text = "", line
            by_tags[tags][number] = text
        for tags, texts in by_tags.items():
            first, target = _TAG.match(tags), decoding.to
            if first and first.lastindex and self.must_be_told:
                target, tags = first[first.lastindex], tags[first.end() :]
            elif first and self.name == "t5":
                yield Group(Direction(), tags, texts)
                continue
            # T5 does other jobs too, which need no language.
            required = (translating or self.name != "t5") and any(map(str.strip, texts.values()))
            yield Group(self.direction(decoding.from_, target, required), tags, texts)

    def tagged(self, form: SequenceFormat, direction: Direction) -> SequenceFormat:
        """Return the format with the tags for one direction."""
        if not (self.convention and direction.target):
            return form
        if self.convention.as_text:
            return replace(form, source_prefix=(*form.source_prefix, *self._tokens(self.as_text(direction))))
        source, target = (self._tokens(self.convention.tag.format(code)) for code in direction)
        if self.starts_decoder:
            return replace(form, source_prefix=(), source_suffix=(form.stop, *source), target_prefix=target)
        return replace(form, source_prefix=source, target_prefix=(form.target_prefix[0], *target))

    def as_text(self, direction: Direction) -> str:
        """Return what is written before a source, in a convention whose tags are text."""
        if self.name != "t5":
            return self.convention.tag.format(direction.target) if self.convention else ""
        source, target = map(english_name, direction)
        return "" if source == target else f"translate {source} to {target}:"

    def _tokens(self, tag: str) -> tuple[int, ...]:
        vocab = self._vocab.source
        token = vocab.find(tag)
        return (token,) if token is not None and token in vocab.controls else tuple(vocab.encode([tag])[0])


def _known(code: str, known: list[str], relation: str) -> str:
    if found := match(code, known):
        return found
    raise UserError(f"this model does not translate {relation} {code}, only {relation} {_listed(known)}")


def _only(codes: Collection[str]) -> str:
    return next(iter(codes)) if len(codes) == 1 else ""


def _listed(codes: list[str]) -> str:
    return f"{', '.join(codes[:-1])} and {codes[-1]}" if len(codes) > 1 else "".join(codes) or "no language tag"
