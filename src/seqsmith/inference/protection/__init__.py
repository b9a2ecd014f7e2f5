"""Guarantees that markup, numbers and terms come through a translation, with any model and any engine.

The search is not constrained. Its outputs are checked, so plain text costs nothing more. Where all of them have faults,
the source is written in another way and translated again, and what is then still missing is put in by alignment.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import count

import regex

from seqsmith.config import DecodingSettings
from seqsmith.data.transforms import Translation
from seqsmith.data.transforms.normalising import token_cost
from seqsmith.inference.protection.drafts import Draft
from seqsmith.inference.protection.glossaries import open_glossary
from seqsmith.inference.protection.marks import CONTENT, Mark, Source
from seqsmith.inference.protection.projection import project
from seqsmith.model.transformer import Transformer
from seqsmith.tasks.base import Task
from seqsmith.text.slots import CLOSERS, HINT, OPENERS, SINGLES, for_model

# From settings and texts to the translations of each text, best first.
Search = Callable[[DecodingSettings, Sequence[str]], list[Iterator[Translation]]]

_DIGITS = regex.compile(rb"\d+")
_NO_REPEAT = 4  # tokens, in a second search for a translation that looped
_FAULT_PENALTY = 10.0  # what a score loses for each fault that a better translation does not have


def _forms(source: Source, slots: bool) -> dict[Mark, list[str]]:
    """Return the ways of writing each mark for the model, in the order in which they are tried."""
    singles, pairs = iter(SINGLES if slots else ""), zip(OPENERS if slots else "", CLOSERS, strict=False)
    # A model without slots is given something that it is likely to copy.
    stand_ins = (name for number in count(1) if (name := f"X{number}") not in source.text)
    forms = {}
    for mark in sorted(source.promised, key=lambda one: one.kind in ("term", "number")):  # Markup gets slots first.
        if mark.children:
            pair = None if mark.silent else next(pairs, None)
            forms[mark] = [CONTENT.join(pair) if pair else CONTENT]
        elif mark.kind == "single":
            slot = next(singles, None)
            forms[mark] = [slot] if slot else [""] if mark.silent else [next(stand_ins), ""]
        elif mark.kind == "number":
            forms[mark] = [CONTENT, *next(singles, "")]
        elif mark.is_kept:
            forms[mark] = [CONTENT, next(singles, None) or next(stand_ins)]
        else:
            pair = next(pairs, None)
            forms[mark] = [CONTENT, f"{CONTENT}{HINT} {mark.other}".join(pair) if pair else mark.other]
    return forms


class _Attempts:
    """The translations of one source so far, and how it is to be translated next."""

    def __init__(self, source: Source, slots: bool, count: int) -> None:
        self.source, self._count, self._left = source, count, _forms(source, slots)
        self.drafts: list[Draft] = []  # best first
        self.without_repeats = False
        self.allowed_digits: tuple[str, ...] | None = None  # None allows any

    @property
    def forms(self) -> dict[Mark, str]:
        return {mark: forms[0] for mark, forms in self._left.items()}

    @property
    def text(self) -> str:
        text = self.source.written(self.forms)
        return for_model(text) if self._left else text

    def add(self, outputs: Iterator[Translation]) -> bool:
        """Take the model's outputs, and return whether there is a reason and a way to try again."""
        drafts: list[Draft] = []
        for output in outputs:
            drafts.append(Draft(self.source, self.forms, output))
            if sum(not draft.faults for draft in drafts) == self._count:
                break
        self.drafts = sorted(self.drafts + drafts, key=lambda draft: draft.faults)
        best = min(drafts, key=lambda draft: draft.faults)
        changed = [self._left[mark].pop(0) for mark in best.failed if len(self._left[mark]) > 1]
        before = self.without_repeats, self.allowed_digits
        self.without_repeats |= best.overran
        if best.invented or self.allowed_digits is not None:
            self.allowed_digits = tuple(regex.findall(r"\d+", self.text))
        return bool(changed) or before != (self.without_repeats, self.allowed_digits)

    def best(self) -> list[Draft]:
        distinct: dict[str, Draft] = {}
        for draft in self.drafts:
            distinct.setdefault(draft.text, draft)
        return list(distinct.values())[: self._count]


class Protection:
    def __init__(self, model: Transformer, task: Task, settings: DecodingSettings, search: Search) -> None:
        self._model, self._task, self._settings, self._search = model, task, settings, search
        self._glossary = open_glossary(settings)

    def translate(self, count: int, texts: Sequence[str]) -> list[list[Translation]]:
        """Return the best `count` translations of each text, which must be short enough for the model."""
        cost = cache(partial(token_cost, self._task.vocab.source))
        sources = {text: Source(text, self._settings.patterns, self._glossary, cost) for text in dict.fromkeys(texts)}
        attempts = {
            text: _Attempts(one, self._task.settings.slots, count) for text, one in sources.items() if one.marks
        }
        pending = list(attempts.values())
        while pending:
            pending = list(self._attempt(pending))

        best = {text: one.best() for text, one in attempts.items()}
        project(self._model, self._task, [draft for some in best.values() for draft in some])
        return [self._finished(best[text]) if text in best else [Translation(text, 0.0)] for text in texts]

    def _attempt(self, pending: list[_Attempts]) -> Iterator[_Attempts]:
        """Translate each source once, and yield those that need another attempt."""
        alike = defaultdict[tuple[bool, tuple[str, ...] | None], list[_Attempts]](list)
        for one in pending:
            alike[one.without_repeats, one.allowed_digits].append(one)
        for limits, group in alike.items():
            found = self._search(self._stricter(*limits), list(map(self._fitting, group)))
            yield from (one for one, outputs in zip(group, found, strict=True) if one.add(outputs))

    def _fitting(self, attempts: _Attempts) -> str:
        """Return the text to translate, without the slots and hints for which the model's positions have no room."""
        text = attempts.text
        room, vocab = self._task.position_room, self._task.vocab.source
        if len(text.encode()) < room or len(vocab.encode([text])[0]) <= room:
            return text
        bare = attempts.source.written({})
        return bare if len(vocab.encode([bare])[0]) <= room else bare.capitalize()

    def _stricter(self, without_repeats: bool, allowed_digits: tuple[str, ...] | None) -> DecodingSettings:
        settings, vocab = self._settings, self._task.vocab
        if without_repeats:
            size = min(_NO_REPEAT, settings.no_repeat_ngram_size or _NO_REPEAT)
            changes: dict[str, float] = {"no_repeat_ngram_size": size}
            # The model's own limit is only a guard against loops. One that the user has set is kept.
            if settings.length_ratio and settings.length_ratio == self._task.settings.decoding.length_ratio:
                changes["length_ratio"] = 2 * settings.length_ratio
            settings = settings.model_copy(update=changes)
        if allowed_digits is not None:
            allowed = " ".join(allowed_digits).encode()
            digits = zip(vocab.pieces, map(_DIGITS.findall, vocab.surfaces), strict=True)
            banned = [piece for piece, runs in digits if not all(run in allowed for run in runs)]
            if len(banned) < vocab.size - len(vocab.controls):  # A model of codes alone would have nothing to write.
                settings = settings.model_copy(update={"banned_pieces": settings.banned_pieces + banned})
        return settings

    def _finished(self, drafts: list[Draft]) -> list[Translation]:
        translations = []
        for draft in drafts:
            score = draft.output.score - _FAULT_PENALTY * (draft.faults - drafts[0].faults)
            text = draft.finished(partial(token_cost, self._task.vocab))
            translations.append(draft.output._replace(text=text, score=score))
        return translations
