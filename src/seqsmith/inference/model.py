"""A trained model, used on text."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property, partial
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

from seqsmith.config import DecodingSettings, Settings, build, updated, validate
from seqsmith.config.checks import refuse_other_tasks
from seqsmith.data.readers.record import Record
from seqsmith.data.references import with_references
from seqsmith.data.test_sets import read_test_records, reading_settings
from seqsmith.data.transforms import Translate, Translation, decoding_transforms
from seqsmith.evaluation.likelihood import Scored, score_records
from seqsmith.inference.evaluate import MANY_UNKNOWN, evaluate, evaluate_files
from seqsmith.inference.fill import infill
from seqsmith.inference.generate import Seeds, answer, generate
from seqsmith.inference.protection import Protection
from seqsmith.inference.translate import Engine, torch_engine, translate
from seqsmith.inference.unmask import Candidate, candidates
from seqsmith.model.transformer import Transformer
from seqsmith.tasks import is_paired, make_task
from seqsmith.tasks.base import MASK, mask_token
from seqsmith.tasks.languages import Group
from seqsmith.tasks.translation import PUBLISHED_DECODING
from seqsmith.text.conversations import Conversation, question_in
from seqsmith.text.markup import without_markup
from seqsmith.text.scripts import is_cjk
from seqsmith.utils import UserError, log
from seqsmith.vocab import Vocabulary

_SCORED_AT_ONCE = 10_000


class TrainedModel:
    """What `seqsmith.load` returns. The keywords `**decoding` are the settings of that group, such as `beam`."""

    def __init__(self, transformer: Transformer, vocab: Vocabulary, settings: Settings) -> None:
        self.transformer, self.vocab, self.settings = transformer, vocab, settings
        # Without the user's dictionary, using a checkpoint needs no file outside it.
        self.task = make_task(updated(settings, {"noise.dictionary": None}), vocab)
        self._warn_once = cache(log.warning)

    @cached_property
    def engine(self) -> Engine:
        return torch_engine(self.transformer, self.task)

    def require(self, command: str) -> None:
        """Refuse a use that the model's task does not have."""
        if command != (own := self.task.command):
            raise UserError(f"this model cannot {command}: its task is {self.settings.task}, which is used with {own}")

    def decoding(self, **changes: Any) -> DecodingSettings:
        """Return the model's own decoding settings, with these changes."""
        changes = {name: value for name, value in changes.items() if value is not None}
        refuse_other_tasks((f"decoding.{name}" for name in changes), self.settings.task)
        settings = self.settings.decoding.overridden(validate(DecodingSettings, changes))
        if not settings.protect and (idle := [name for name in ("glossary", "patterns") if changes.get(name)]):
            raise UserError(f"--{idle[0]} would have no effect, because protection is switched off")
        return settings

    def between(self, from_: str | None = None, to: str | None = None) -> "TrainedModel":
        """Return this model with other languages as its defaults. The two share their weights and their engine."""
        if not (from_ or to):
            return self
        model = copy.copy(self._translator if self._has_other_jobs else self)
        model.settings = model.settings.model_copy(update={"decoding": model.decoding(from_=from_, to=to)})
        model.engine = self.engine
        return model

    @property
    def _has_other_jobs(self) -> bool:
        """Whether it is T5 as it was published, which is used as a translator only when it is asked to translate."""
        return self.task.languages.name == "t5" and not (self.task.translates or self.task.languages.pairs)

    @cached_property
    def _translator(self) -> "TrainedModel":
        settings = updated(self.settings, {"task": "translation"} | PUBLISHED_DECODING)
        return TrainedModel(self.transformer, self.vocab, settings)

    def with_languages(self, reading: dict[str, Any]) -> dict[str, Any]:
        """Let --from and --to choose the text of a test file that has several languages, unless `reading` does."""
        decoding = self.settings.decoding
        if not (decoding.from_ or decoding.to):
            return reading
        source, target = self.task.languages.direction(decoding.from_, decoding.to, required=False)
        return {"languages": [source, target]} | reading if source and target else reading

    def _for_one_output(self, changes: dict[str, Any]) -> DecodingSettings:
        settings = self.decoding(**changes)
        if changes.get("length_penalty") is not None and settings.beam == 1:
            self._warn_once("--length-penalty has no effect, because it ranks a beam's outputs, and --beam is 1.")
        return settings

    def translate(self, lines: Iterable[str], **decoding: Any) -> list[str]:
        """Return one translation for each line."""
        self.require("translate")
        model = self.between(decoding.pop("from_", None), decoding.pop("to", None))
        model._for_one_output(decoding)
        return [ranked[0].text for ranked in model.n_best(lines, 1, **decoding)]

    def translate_file(self, input: str | PathLike[str], output: str | PathLike[str], **settings: Any) -> Path:
        """Translate a PO, XLIFF, HTML, subtitle or text file. It takes `encoding`, `raw` and the decoding settings."""
        from seqsmith.inference.documents import translate_file

        translate_file(self, Path(input), Path(output), settings)
        return Path(output)

    def n_best(self, lines: Iterable[str], n: int, **decoding: Any) -> list[list[Translation]]:
        """Return up to `n` translations of each line, best first, each with its `text` and its `score`."""
        self.require("translate")
        if any(languages := (decoding.pop("from_", None), decoding.pop("to", None))):
            return self.between(*languages).n_best(lines, n, **decoding)
        if decoding.get("beam") is None:
            decoding["beam"] = max(n, self.settings.decoding.beam)
        # Indentation is layout, but the line feed of a line that was read from a file is not.
        settings, lines = self.decoding(**decoding), [line.rstrip() for line in _listed(lines, "lines")]
        if not 1 <= n <= settings.beam:
            raise UserError(f"--n-best {n} must be between 1 and the beam size, {settings.beam}")
        self._check_known(list(map(without_markup, lines)) if settings.protect and self.task.translates else lines)
        results = self.search(lines, settings, n)
        if cut := [line for line, ranked in zip(lines, results, strict=True) if ranked[0].cut]:
            limit = "--length-ratio" if self.task.translates else "--max-new-tokens"
            log.warning(
                f"{len(cut)} translation(s) were stopped at the limit that {limit} sets, "
                f"such as that of {cut[0][:60]!r}"
            )
        return results

    def search(self, lines: Sequence[str], settings: DecodingSettings, n: int = 1) -> list[list[Translation]]:
        """Translate through the transforms and the engine. Commands, validation and samples all come this way."""
        found: dict[int, list[Translation]] = {}
        for group in self.task.languages.groups(lines, settings, self.task.translates):
            found.update(zip(group.texts, self._search(group, settings, n), strict=True))
        return [found[number] for number in range(len(lines))]

    def _search(self, group: Group, settings: DecodingSettings, n: int) -> list[list[Translation]]:
        if self._has_other_jobs and group.written.startswith("translate"):
            translator = self.between(from_="en")
            changes = settings.model_dump(exclude={"piece_length"}, exclude_none=True)
            return translator._search(group, translator.settings.decoding.model_copy(update=changes), n)
        task, (source, target) = self.task.directed(group.direction), group.direction
        room = task.position_room - len(self.vocab.source.encode([group.written])[0])
        changes = {"from_": source, "to": target, "piece_length": min(settings.piece_length, room)}
        settings = settings.model_copy(update=changes)

        def with_tags(decoding: DecodingSettings, texts: Sequence[str]) -> list[Iterator[Translation]]:
            return translate(self.engine, task, decoding, list(map(group.with_tags, texts)))

        def unprotected(texts: Sequence[str]) -> list[list[Translation]]:
            return [list(islice(ranked, n)) for ranked in with_tags(settings, texts)]

        route: Translate = unprotected
        if task.translates and settings.protect:
            route = partial(Protection(self.transformer, task, settings, with_tags).translate, n)
        for transform in reversed(decoding_transforms(task, settings, n)):
            route = partial(transform.around_decoding, route)
        return route(list(group.texts.values()))

    def generate(
        self,
        prompts: Iterable[Any],
        seed: int | None = None,
        first_line: int = 0,
        *,
        chat: bool | None = None,
        system: str | None = None,
        **decoding: Any,
    ) -> list[str]:
        """Return each prompt with its continuation, or with `chat` the answer to it, by the model's chat template.

        `chat` is the default for a model that was trained here on prompts and answers, for prompts that are lists of
        messages or records, and with a `system` message.
        A sample depends on the seed, which is 1 by default, and on the prompt's number, counted from `first_line`.
        """
        self.require("generate")
        prompts, settings = _listed(prompts, "prompts"), self._for_one_output(decoding)
        if seed is not None and not settings.samples:
            self._warn_once("--seed has no effect, because nothing is sampled. Give --temperature, --top-k or --top-p.")
        self._check_known([prompt for prompt in prompts if isinstance(prompt, str)])
        seed = build({"seed": seed}).seed
        seeds = [(seed, first_line + number) for number in range(len(prompts))]
        conversing = bool(system) or not all(isinstance(prompt, str) for prompt in prompts)
        if chat is False and conversing:
            raise UserError("--no-chat continues plain text, and so takes neither messages nor --system")
        if not (conversing or self.task.prompted if chat is None else chat):
            return generate(self.transformer, self.task, _stripped(prompts, "prompts"), settings, seeds)
        if not self.settings.model.chat_template:
            raise UserError("this model has no chat template, and can only continue text. Train it on answers first.")
        answers = self.answer(_questions(prompts, system, first_line), settings, seeds)
        if cut := sum(one.cut for one in answers):
            log.warning(f"{cut} answer(s) were stopped at the limit that --max-new-tokens sets")
        return [one.text for one in answers]

    def answer(self, questions: Sequence[Conversation], settings: DecodingSettings, seeds: Seeds) -> list[Translation]:
        """Answer through the chat template. `generate` and the samples of a run both come this way."""
        return answer(self.transformer, self.task, questions, settings, seeds)

    def fill(self, lines: Iterable[str], **decoding: Any) -> list[str]:
        """Return each line with each [MASK] replaced: by a span if the task is denoising, and by one token for mlm."""
        self.require("fill")
        settings, lines = self._for_one_output(decoding), _stripped(lines, "lines")
        split = list(map(_around_masks, lines))
        if self.task.stacks == "encoder":
            fillings = [[ranked[0].text for ranked in masks] for masks in self.candidates(lines, 1)]
        elif self.settings.noise.infilling:
            fillings = infill(self.transformer, self.task, split, mask_token(self.settings.noise, self.vocab), settings)
        else:
            raise UserError("this model has never seen a mask: it was trained with infilling switched off")
        return list(map(_filled, split, fillings))

    def candidates(self, lines: Iterable[str], n: int = 5) -> list[list[list[Candidate]]]:
        """Return, for each [MASK] of each line, the `n` likeliest tokens, each with its `text` and `probability`."""
        if self.task.stacks != "encoder" or n < 1:
            raise UserError("--top takes a positive number, and a model whose task is mlm")
        split = list(map(_around_masks, _stripped(lines, "lines")))
        return candidates(self.transformer, self.task, split, mask_token(self.settings.noise, self.vocab), n)

    def score(
        self,
        lines: Iterable[str],
        targets: Iterable[str] | None = None,
        from_: str | None = None,
        to: str | None = None,
    ) -> list[float]:
        """Return the natural-log probability of each line, or for pairs that of each target given its line."""
        return self.between(from_, to)._score(self._records(lines, targets))

    def score_files(
        self, files: Sequence[str | PathLike[str]], from_: str | None = None, to: str | None = None, **reading: Any
    ) -> Iterator[float]:
        """Do `score` for each line of test files. `reading` takes the settings for reading them, such as `columns`."""
        model, paths = self.between(from_, to), list(map(Path, files))
        settings = reading_settings(self.settings, model.with_languages(reading), paths)
        if all(map(Path.is_file, paths)):  # Misaligned or broken files are refused before any score is given.
            deque(read_test_records(paths, settings, self.vocab, whole=True), maxlen=0)
        records = read_test_records(paths, settings, self.vocab, whole=True)
        while chunk := list(islice(records, _SCORED_AT_ONCE)):
            yield from model._score(chunk)

    def evaluate(
        self, lines: Iterable[str], references: Iterable[str | Sequence[str]] | None = None, **settings: Any
    ) -> dict[str, Any]:
        """Return loss, perplexity, accuracy and bits_per_byte, and for translation bleu and chrf with signatures.

        A line's reference may be a list of several. It takes decoding settings, `tokenize` and `output`.
        """
        if references is None or isinstance(references, str):
            return evaluate(self, self._records(lines, references), settings).scores
        several = [[one] if isinstance(one, str) else one for one in references]
        records = zip(self._records(lines, [""] * len(several)), several, strict=True)
        tests = (record._replace(texts=with_references(record.texts[0], *some)) for record, some in records)
        return evaluate(self, tests, settings).scores

    def evaluate_files(self, files: Sequence[str | PathLike[str]], **settings: Any) -> dict[str, Any]:
        """Do `evaluate` on test files. It takes the keywords of `evaluate` and of `score_files`."""
        return evaluate_files(self, list(map(Path, files)), settings).scores

    def _score(self, records: Sequence[Record]) -> list[float]:
        return [one.log_probability for one in self.score_records(records, every_token=True)]

    def score_records(self, records: Sequence[Record], every_token: bool = False) -> list[Scored]:
        """Score each record, with the tags for its languages. `every_token` is that of `likelihood.score_records`."""
        if self.task.command != "translate":
            return score_records(self.transformer, self.task, records, every_token)
        found: dict[int, Scored] = {}
        sources = (record.texts[0] for record in records)
        for group in self.task.languages.groups(sources, self.settings.decoding, self.task.translates):
            some = [
                records[number]._replace(texts=(group.with_tags(text), *records[number].texts[1:]))
                for number, text in group.texts.items()
            ]
            scored = score_records(self.transformer, self.task.directed(group.direction), some, every_token)
            found.update(zip(group.texts, scored, strict=True))
        return [found[number] for number in range(len(records))]

    def _check_known(self, lines: list[str]) -> None:
        if (rate := self.vocab.source.unknown_rate(self.vocab.source.encode(lines))) > MANY_UNKNOWN:
            log.warning(
                f"{rate:.0%} of the input's tokens are unknown to the vocabulary. "
                "Is it written, and segmented, as the training data was?"
            )

    def _records(self, lines: Iterable[str], targets: Iterable[str] | None) -> list[Record]:
        if is_paired(self.settings) != (targets is not None):
            scored = "sources with their targets" if targets is None else "lines, not pairs"
            raise UserError(f"this model scores {scored}")
        columns = [_stripped(lines, "lines")] + ([] if targets is None else [_stripped(targets, "targets")])
        if len(columns[0]) != len(columns[-1]):
            raise UserError(f"there are {len(columns[0])} sources and {len(columns[1])} targets")
        return [Record(line, texts) for line, texts in enumerate(zip(*columns, strict=True), 1)]


def _listed(lines: Iterable[Any], name: str) -> list[Any]:
    if isinstance(lines, str):
        raise TypeError(f"{name} must be a list of strings, not one string")
    return list(lines)


def _stripped(lines: Iterable[str], name: str) -> list[str]:
    return [line.strip() for line in _listed(lines, name)]


def _questions(prompts: Iterable[Any], system: str | None, first_line: int) -> list[Conversation]:
    questions = []
    for line, prompt in enumerate(prompts, first_line + 1):
        try:
            questions.append(question_in(prompt, system))
        except ValueError as error:
            raise UserError(f"prompt {line}: {error}") from None
    return questions


def _around_masks(line: str) -> list[str]:
    """Return the texts around a line's masks. In a line without [MASK], a mask may be <mask>, as BART writes it."""
    return line.split(MASK if MASK in line else "<mask>")


def _filled(parts: list[str], fillings: Sequence[str]) -> str:
    """Put the fillings between the parts. A filling has its own space before it, unless its script has no spaces."""
    line = parts[0]
    for filling, part in zip(fillings, parts[1:], strict=True):
        line = (line if is_cjk(filling[:1]) else line.rstrip()) + filling + part
    return line.strip()
