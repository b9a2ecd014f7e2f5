"""A trained model, used on text."""

import math
from collections.abc import Collection, Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from seqsmith.checkpoint import find_checkpoint
from seqsmith.console import log
from seqsmith.device import DTYPES, choose_device, choose_precision
from seqsmith.errors import UserError
from seqsmith.inference.scoring import Scored, score_examples
from seqsmith.inference.translator import Translation, translate
from seqsmith.model.transformer import Transformer
from seqsmith.settings.reading import validate
from seqsmith.settings.schema import DecodingSettings, Precision, Settings
from seqsmith.tasks import translation
from seqsmith.vocab import Vocabulary

MAX_SCORED_TOKENS = 4096  # unless the model was trained on more: attention's memory grows with the square


def _strings(lines: Iterable[str], name: str) -> list[str]:
    if isinstance(lines, str):
        raise TypeError(f"{name} must be a list of strings, not one string")
    return [line.strip() for line in lines]


class TrainedModel:
    """Keywords named `decoding` are the settings of that group, such as beam and length_penalty."""

    def __init__(self, transformer: Transformer, vocab: Vocabulary, settings: Settings) -> None:
        self.transformer, self.vocab, self.settings = transformer, vocab, settings

    def decoding(self, **changes: Any) -> DecodingSettings:
        """The model's own decoding settings, with these changes."""
        changes = {name: value for name, value in changes.items() if value is not None}
        return validate(DecodingSettings, self.settings.decoding.model_dump() | changes)

    def translate(self, lines: Iterable[str], **decoding: Any) -> list[str]:
        """One translation for each line."""
        return [ranked[0].text for ranked in self.n_best(lines, 1, **decoding)]

    def n_best(self, lines: Iterable[str], n: int, **decoding: Any) -> list[list[Translation]]:
        """Up to n translations of each line with their scores, best first."""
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

    def score(self, sources: Iterable[str], targets: Iterable[str]) -> list[float]:
        """The natural-log probability of each target, EOS included, given its source."""
        return [scored.log_probability for scored in self._score(*self._pairs(sources, targets))]

    def evaluate(self, sources: Iterable[str], references: Iterable[str], **decoding: Any) -> dict[str, Any]:
        """loss, perplexity, accuracy and bits_per_byte; bleu and chrf, each with sacreBLEU's signature."""
        pairs = [pair for pair in zip(*self._pairs(sources, references), strict=True) if any(pair)]
        if not pairs:
            raise UserError("there is no text to evaluate")
        sources, references = zip(*pairs, strict=True)
        scores = self.likelihood(sources, references)
        return scores | self.text_scores(self.translate(sources, **decoding), references, ("bleu", "chrf"))

    def likelihood(self, sources: Sequence[str], targets: Sequence[str]) -> dict[str, float]:
        """Loss is in nats per token, unsmoothed. Bytes are the targets' UTF-8, and one for each line end."""
        total, labels, correct = map(sum, zip(*self._score(sources, targets), strict=True))
        loss, size = -total / labels, sum(len(target.encode()) + 1 for target in targets)
        return {
            "loss": loss,
            "perplexity": math.exp(min(loss, 700)),
            "accuracy": correct / labels,
            "bits_per_byte": -total / math.log(2) / size,
        }

    def text_scores(self, outputs: Sequence[str], references: Sequence[str], wanted: Collection[str]) -> dict[str, Any]:
        outputs, references = ([self.vocab.desegment(text) for text in texts] for texts in (outputs, references))
        return translation.text_scores(outputs, references, wanted)

    @staticmethod
    def _pairs(sources: Iterable[str], targets: Iterable[str]) -> tuple[list[str], list[str]]:
        sources, targets = _strings(sources, "sources"), _strings(targets, "targets")
        if len(sources) != len(targets):
            raise UserError(f"there are {len(sources)} sources and {len(targets)} targets")
        return sources, targets

    def _score(self, sources: Sequence[str], targets: Sequence[str]) -> list[Scored]:
        encoded = zip(self.vocab.encode(sources), self.vocab.encode(targets), strict=True)
        examples = [translation.example(source, target, self.vocab) for source, target in encoded]
        limit = max(MAX_SCORED_TOKENS, self.settings.max_length)
        for source, example in zip(sources, examples, strict=True):
            if max(map(len, example)) > limit:
                raise UserError(f"a pair to score may have at most {limit} tokens a side, unlike {source[:60]!r}...")
        return score_examples(self.transformer, examples)


def load(model: str | PathLike[str], device: str | None = None, precision: Precision | None = None) -> TrainedModel:
    """Open a run folder, at its best checkpoint, or one checkpoint."""
    where = choose_device(device)
    precision = validate(Settings, {"precision": precision or choose_precision(where)}).precision
    checkpoint = find_checkpoint(Path(model))
    return TrainedModel(checkpoint.model(where).frozen(DTYPES[precision]), checkpoint.vocab, checkpoint.settings)
