"""A trained model, used on text."""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

from seqsmith.checkpoint import find_checkpoint
from seqsmith.console import log
from seqsmith.device import DTYPES, choose_device, choose_precision
from seqsmith.errors import UserError
from seqsmith.inference.generator import generate
from seqsmith.inference.infiller import infill
from seqsmith.inference.scoring import Scored, score_examples
from seqsmith.inference.translator import Translation, translate
from seqsmith.model.transformer import Transformer
from seqsmith.settings.reading import validate
from seqsmith.settings.schema import DecodingSettings, Precision, Settings
from seqsmith.settings.tasks import is_paired, refuse_foreign
from seqsmith.tasks import make_task, translation
from seqsmith.tasks.tokens import mask_token
from seqsmith.text.record import Texts
from seqsmith.vocab import Vocabulary

MAX_SCORED_TOKENS = 4096  # of a pair's side, unless the model was trained on more: attention grows with the square

_USES = {"translation": "translate", "lm": "generate", "denoising": "fill"}
_MASKS = re.compile(r"\[MASK\](?:\s*\[MASK\])*")


def _strings(lines: Iterable[str], name: str) -> list[str]:
    if isinstance(lines, str):
        raise TypeError(f"{name} must be a list of strings, not one string")
    return [line.strip() for line in lines]


class TrainedModel:
    """Keywords named `decoding` are the settings of that group, such as beam and length_penalty."""

    def __init__(self, transformer: Transformer, vocab: Vocabulary, settings: Settings) -> None:
        self.transformer, self.vocab, self.settings = transformer, vocab, settings
        self._task = make_task(settings, vocab)

    def require(self, use: str) -> None:
        if use != (own := _USES[self.settings.task]):
            raise UserError(f"this model cannot {use}: its task is {self.settings.task}, which is used with {own}")

    def decoding(self, **changes: Any) -> DecodingSettings:
        """The model's own decoding settings, with these changes."""
        changes = {name: value for name, value in changes.items() if value is not None}
        refuse_foreign({f"decoding.{name}": value for name, value in changes.items()}, self.settings.task)
        return validate(DecodingSettings, self.settings.decoding.model_dump(exclude_none=True) | changes)

    def translate(self, lines: Iterable[str], **decoding: Any) -> list[str]:
        """One translation for each line."""
        return [ranked[0].text for ranked in self.n_best(lines, 1, **decoding)]

    def n_best(self, lines: Iterable[str], n: int, **decoding: Any) -> list[list[Translation]]:
        """Up to n translations of each line with their scores, best first."""
        self.require("translate")
        if decoding.get("beam") is None:
            decoding["beam"] = max(n, self.settings.decoding.beam)
        settings, lines = self.decoding(**decoding), _strings(lines, "lines")
        if not 1 <= n <= settings.beam:
            raise UserError(f"--n-best {n} must be between 1 and the beam size, {settings.beam}")
        results = translate(self.transformer, self.vocab, lines, settings, n)
        if cut := [line for line, ranked in zip(lines, results, strict=True) if ranked[0].cut]:
            log.warning(
                f"{len(cut)} translation(s) were stopped at the limit that --length-ratio sets, "
                f"such as that of {cut[0][:60]!r}"
            )
        return results

    def generate(self, prompts: Iterable[str], seed: int = 1, first_line: int = 0, **decoding: Any) -> list[str]:
        """Each prompt with its continuation. A sample depends on the seed and the line's number, from `first_line`."""
        self.require("generate")
        prompts, seed = _strings(prompts, "prompts"), validate(Settings, {"seed": seed}).seed
        seeds = [(seed, number) for number in range(first_line, first_line + len(prompts))]
        return generate(
            self.transformer, self.vocab, prompts, self.decoding(**decoding), self.settings.max_length, seeds
        )

    def fill(self, lines: Iterable[str], **decoding: Any) -> list[str]:
        """Each line with a span of text in place of each [MASK]. The rest stays as it is."""
        self.require("fill")
        if not self.settings.noise.infilling:
            raise UserError("this model has never seen a mask: it was trained with infilling switched off")
        split, mask = (
            [_MASKS.split(line) for line in _strings(lines, "lines")],
            mask_token(self.settings.noise, self.vocab),
        )
        spans = infill(self.transformer, self.vocab, split, mask, self.decoding(**decoding), self.settings.max_length)
        # The space before a mask is part of the span's first token.
        return [
            ("".join(part.rstrip() + span for part, span in zip(parts, filled, strict=False)) + parts[-1]).strip()
            for parts, filled in zip(split, spans, strict=True)
        ]

    def score(self, lines: Iterable[str], targets: Iterable[str] | None = None) -> list[float]:
        """The natural-log probability of each line, EOS included; or for pairs, of each target given its line."""
        return [scored.log_probability for scored in self._score(self._records(lines, targets))]

    def evaluate(
        self, lines: Iterable[str], references: Iterable[str] | None = None, **decoding: Any
    ) -> dict[str, Any]:
        """loss, perplexity, accuracy and bits_per_byte; for translation also bleu and chrf, with their signatures."""
        records = [texts for texts in self._records(lines, references) if any(texts)]
        if not records:
            raise UserError("there is no text to evaluate")
        if self.settings.task != "translation":
            if unused := [name for name, value in decoding.items() if value is not None]:
                raise UserError(f"{unused[0]} would have no effect, because only translation is evaluated by decoding")
            return self.likelihood(records)
        sources, references = zip(*records, strict=True)
        scores = self.likelihood(records)
        return scores | self.text_scores(self.translate(sources, **decoding), references, ("bleu", "chrf"))

    def likelihood(self, records: Sequence[Texts]) -> dict[str, float]:
        """Loss is in nats per token, unsmoothed. Bytes are the targets' UTF-8, and one for each line end."""
        total, labels, correct = map(sum, zip(*self._score(records), strict=True))
        loss, size = -total / labels, sum(len(texts[-1].encode()) + 1 for texts in records)
        return {
            "loss": loss,
            "perplexity": math.exp(min(loss, 700)),
            "accuracy": correct / labels,
            "bits_per_byte": -total / math.log(2) / size,
        }

    def text_scores(self, outputs: Sequence[str], references: Sequence[str], wanted: Collection[str]) -> dict[str, Any]:
        outputs, references = ([self.vocab.desegment(text) for text in texts] for texts in (outputs, references))
        return translation.text_scores(outputs, references, wanted)

    def _records(self, lines: Iterable[str], targets: Iterable[str] | None) -> list[Texts]:
        if is_paired(self.settings) != (targets is not None):
            raise UserError(
                f"this model scores {'sources with their targets' if targets is None else 'lines, not pairs'}"
            )
        columns = [_strings(lines, "lines")] + ([] if targets is None else [_strings(targets, "targets")])
        if len(columns[0]) != len(columns[-1]):
            raise UserError(f"there are {len(columns[0])} sources and {len(columns[1])} targets")
        return list(zip(*columns, strict=True))

    def _score(self, records: Sequence[Texts]) -> list[Scored]:
        columns = [self.vocab.encode(column) for column in zip(*records, strict=True)]
        examples = [self._task.scored(sides) for sides in zip(*columns, strict=True)]
        limit = self.settings.model.max_positions or max(MAX_SCORED_TOKENS, self.settings.max_length)
        for texts, windows in zip(records, examples, strict=True):
            if windows[0].length > limit:
                raise UserError(f"a pair to score may have at most {limit} tokens a side, unlike {texts[0][:60]!r}...")
        scored = iter(score_examples(self.transformer, [window for windows in examples for window in windows]))
        return [Scored(*map(sum, zip(*islice(scored, len(windows)), strict=True))) for windows in examples]


def load(model: str | PathLike[str], device: str | None = None, precision: Precision | None = None) -> TrainedModel:
    """Open a run folder, at its best checkpoint, or one checkpoint."""
    where = choose_device(device)
    precision = validate(Settings, {"precision": precision or choose_precision(where)}).precision
    checkpoint = find_checkpoint(Path(model))
    return TrainedModel(checkpoint.model(where).frozen(DTYPES[precision]), checkpoint.vocab, checkpoint.settings)
