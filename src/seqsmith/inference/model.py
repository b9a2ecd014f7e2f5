"""A trained model, used on text."""

from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from os import PathLike
from typing import Any, get_args

from seqsmith.checkpoint import Checkpoint
from seqsmith.config import DecodingSettings, Settings, validate
from seqsmith.config.schema import EngineName, Precision
from seqsmith.config.tasks import is_paired, refuse_foreign
from seqsmith.convert.loading import as_portable, open_model
from seqsmith.data.readers.record import Record
from seqsmith.evaluation.likelihood import likelihood, log_probabilities, score_records
from seqsmith.inference.ctranslate2 import engine_for
from seqsmith.inference.fill import infill
from seqsmith.inference.generate import generate
from seqsmith.inference.translate import Engine, Translation, own_engine, translate
from seqsmith.inference.unmask import Candidate, candidates
from seqsmith.model.transformer import Transformer
from seqsmith.tasks import make_task, translation
from seqsmith.tasks.mlm import MaskedLanguageModelling
from seqsmith.tasks.tokens import mask_token
from seqsmith.text.sentences import is_unspaced
from seqsmith.utils import UserError, log
from seqsmith.utils.devices import DTYPES, choose_device, choose_precision
from seqsmith.vocab import Vocabulary

MASK = "[MASK]"
_MANY_UNKNOWN = 0.05
_USES = {"translation": "translate", "lm": "generate", "denoising": "fill", "mlm": "fill"}


def _strings(lines: Iterable[str], name: str) -> list[str]:
    if isinstance(lines, str):
        raise TypeError(f"{name} must be a list of strings, not one string")
    return [line.strip() for line in lines]


class TrainedModel:
    """Keywords named `decoding` are the settings of that group, such as beam and length_penalty."""

    def __init__(self, transformer: Transformer, vocab: Vocabulary, settings: Settings) -> None:
        self.transformer, self.vocab, self.settings = transformer, vocab, settings
        self.task = make_task(settings.self_contained(), vocab)

    @cached_property
    def engine(self) -> Engine:
        return own_engine(self.transformer, self.vocab)

    def require(self, use: str) -> None:
        if use != (own := _USES[self.settings.task]):
            raise UserError(f"this model cannot {use}: its task is {self.settings.task}, which is used with {own}")

    def decoding(self, **changes: Any) -> DecodingSettings:
        """The model's own decoding settings, with these changes."""
        changes = {name: value for name, value in changes.items() if value is not None}
        refuse_foreign({f"decoding.{name}": value for name, value in changes.items()}, self.settings.task)
        return self.settings.decoding.overridden(validate(DecodingSettings, changes))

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
        self._check_known(lines)
        results = translate(self.engine, self.settings.model, self.vocab, lines, settings, n)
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
        self._check_known(prompts)
        seeds = [(seed, number) for number in range(first_line, first_line + len(prompts))]
        return generate(
            self.transformer, self.vocab, prompts, self.decoding(**decoding), self.settings.max_length, seeds
        )

    def fill(self, lines: Iterable[str], **decoding: Any) -> list[str]:
        """Each line with each [MASK] replaced: by a span if the task was denoising, and by one token for mlm."""
        self.require("fill")
        settings, lines = self.decoding(**decoding), _strings(lines, "lines")
        lines = list(map(_with_our_masks, lines))
        if self.settings.task == "mlm":
            best = ([ranked[0].text for ranked in masks] for masks in self.candidates(lines, 1))
            return [_joined(line.split(MASK), texts) for line, texts in zip(lines, best, strict=True)]
        if not self.settings.noise.infilling:
            raise UserError("this model has never seen a mask: it was trained with infilling switched off")
        split, mask = [line.split(MASK) for line in lines], mask_token(self.settings.noise, self.vocab)
        spans = infill(self.transformer, self.vocab, split, mask, settings, self.settings.max_length)
        return list(map(_joined, split, spans))

    def candidates(self, lines: Iterable[str], n: int = 5) -> list[list[list[Candidate]]]:
        """For each line, for each [MASK] in it, the n likeliest tokens with their probabilities."""
        if not isinstance(self.task, MaskedLanguageModelling) or n < 1:
            raise UserError("--top takes a positive number, and a model whose task is mlm")
        split = [_with_our_masks(line).split(MASK) for line in _strings(lines, "lines")]
        return candidates(self.transformer, self.vocab, split, self.task.mask, n, self.settings.max_length)

    def score(self, lines: Iterable[str], targets: Iterable[str] | None = None) -> list[float]:
        """The natural-log probability of each line, or for pairs of each target given its line."""
        return self.score_records(self._records(lines, targets))

    def evaluate(
        self, lines: Iterable[str], references: Iterable[str] | None = None, **decoding: Any
    ) -> dict[str, Any]:
        """loss, perplexity, accuracy and bits_per_byte; for translation also bleu and chrf, with their signatures."""
        return self.evaluate_records(self._records(lines, references), **decoding)

    def score_records(self, records: Sequence[Record]) -> list[float]:
        return log_probabilities(self.transformer, self.task, records)

    def evaluate_records(self, records: Iterable[Record], **decoding: Any) -> dict[str, Any]:
        records = [record for record in records if any(record.texts)]
        if self.settings.task != "translation":
            if unused := [name for name, value in decoding.items() if value is not None]:
                raise UserError(f"{unused[0]} would have no effect, because only translation is evaluated by decoding")
            return self.likelihood(records)
        scores = self.likelihood(records)
        sources, references = zip(*(record.texts for record in records), strict=True)
        return scores | self.text_scores(self.translate(sources, **decoding), references, ("bleu", "chrf"))

    def likelihood(self, records: Sequence[Record]) -> dict[str, float]:
        scores = likelihood(self.task, records, score_records(self.transformer, self.task, records))
        if scores.get("unknown_rate", 0) > _MANY_UNKNOWN:
            log.warning(f"{scores['unknown_rate']:.0%} of the tokens are unknown, which flatters the loss and accuracy")
        return scores

    def _check_known(self, lines: list[str]) -> None:
        if (rate := self.vocab.source.unknown_rate(self.vocab.source.encode(lines))) > _MANY_UNKNOWN:
            log.warning(
                f"{rate:.0%} of the input's tokens are unknown to the vocabulary. "
                "Is it written, and segmented, as the training data was?"
            )

    def text_scores(self, outputs: Sequence[str], references: Sequence[str], wanted: Collection[str]) -> dict[str, Any]:
        outputs, references = ([self.vocab.desegment(text) for text in texts] for texts in (outputs, references))
        return translation.text_scores(outputs, references, wanted)

    def _records(self, lines: Iterable[str], targets: Iterable[str] | None) -> list[Record]:
        if is_paired(self.settings) != (targets is not None):
            raise UserError(
                f"this model scores {'sources with their targets' if targets is None else 'lines, not pairs'}"
            )
        columns = [_strings(lines, "lines")] + ([] if targets is None else [_strings(targets, "targets")])
        if len(columns[0]) != len(columns[-1]):
            raise UserError(f"there are {len(columns[0])} sources and {len(columns[1])} targets")
        return [Record(line, texts) for line, texts in enumerate(zip(*columns, strict=True), 1)]


def _with_our_masks(line: str) -> str:
    """BART's and RoBERTa's users write a mask as <mask>. In a line that has [MASK], that is text."""
    return line if MASK in line else line.replace("<mask>", MASK)


def _joined(parts: list[str], fillings: Sequence[str]) -> str:
    """A filling brings the space before it. Where it brings none but begins a word, the user's own stays."""
    line = parts[0]
    for filling, part in zip(fillings, parts[1:], strict=True):
        line = (line if is_unspaced(filling[:1]) else line.rstrip()) + filling + part
    return line.strip()


def from_checkpoint(
    checkpoint: Checkpoint,
    device: str | None = None,
    precision: Precision | None = None,
    engine: EngineName = "torch",
    int8: bool = False,
) -> TrainedModel:
    where = choose_device(device)
    # Another tool's model may never have run in bf16, and its users will compare the outputs.
    usual = "fp32" if checkpoint.imported and where.type == "cpu" else choose_precision(where)
    dtype = DTYPES[validate(Settings, {"precision": precision or usual}).precision]
    model = TrainedModel(checkpoint.model(where, dtype), checkpoint.vocab, checkpoint.settings)
    if engine not in get_args(EngineName) or (int8 and (engine == "torch" or precision)):
        raise UserError("--engine is torch or ctranslate2, and --int8 takes the place of --precision for ctranslate2")
    if engine == "ctranslate2":
        model.require("translate")
        named = str(dtype).removeprefix("torch.") if precision or where.type != "cpu" else "float32"
        model.engine = engine_for(as_portable(checkpoint), where, "int8" if int8 else named)
    return model


def load(
    model: str | PathLike[str],
    device: str | None = None,
    precision: Precision | None = None,
    engine: EngineName = "torch",
    int8: bool = False,
) -> TrainedModel:
    """Open a run folder at its best checkpoint, a checkpoint, a Hugging Face folder or name, or a Marian .npz."""
    choose_device(device)  # before a download
    return from_checkpoint(open_model(model), device, precision, engine, int8)
