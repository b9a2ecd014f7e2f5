"""What a run says before it trains."""

from collections.abc import Iterator, Sequence
from typing import Any

from seqsmith.checkpoint import CONFIG
from seqsmith.config import Settings, everything, flag
from seqsmith.config.defaults import BY_LENGTH, ENDLESS
from seqsmith.data.dataset import Dataset
from seqsmith.data.findings import summary
from seqsmith.data.readers.record import Record
from seqsmith.distributed.group import ProcessGroup
from seqsmith.inference.model import TrainedModel
from seqsmith.text.words import count_words
from seqsmith.training.continuing import Origin
from seqsmith.training.hardware import parameter_count
from seqsmith.training.optim import schedule
from seqsmith.training.plan import Plan
from seqsmith.training.state import TrainingState
from seqsmith.training.validation import validate
from seqsmith.utils import log
from seqsmith.vocab import Vocabulary


def announce(plan: Plan, origin: Origin | None, written: bool = True) -> None:
    settings, dataset, shape, step = plan.settings, plan.dataset, plan.settings.model, plan.state.step
    for line in summary(dataset.audit):
        log.info(line)
    for line in dataset.audit["warnings"]:
        log.warning(line)
    for line in origin.plan(settings, dataset.vocab, bool(dataset.previous)) if origin else ():
        log.info(line)
    layers = f"{shape.layers}" + f"+{shape.decoder_layers or shape.layers}" * (shape.stacks == "encoder-decoder")
    log.info(
        f"Model: {f'preset {settings.preset}, ' if settings.preset else ''}"
        f"{layers} layer{'s' * (layers != '1')} of width {shape.width}, "
        f"{parameter_count(settings, dataset):,} parameters, dropout {shape.dropout}."
    )
    batch = f"{settings.batch_examples} examples" if settings.batch_examples else f"{settings.batch_tokens} tokens"
    epochs = settings.steps * settings.batch_tokens * (1 - (settings.replay or 0)) / dataset.facts.target_tokens
    length = f"{settings.steps} updates of {batch} ({epochs:.1f} epochs)"
    shared = f", {settings.parallel}-parallel over {settings.processes} processes" * (settings.processes > 1)
    log.info(
        f"Plan: {length if settings.steps < ENDLESS else f'updates of {batch}, until it is stopped,'} with "
        f"{settings.optimizer.name} at {settings.optimizer.lr:g}, in {settings.precision} on {settings.device}"
        f"{shared}.{f' Every setting is in {settings.out / CONFIG}.' * written}"
    )
    if late := [change for change in settings.schedule.dropout_steps or () if change >= settings.steps]:
        log.warning(f"the run ends before dropout changes at update {late[0]} (--schedule.dropout-steps)")
    if plan.resumed and step < settings.steps:
        log.info(f"Resuming from update {step}.")
        if settings.steps != (earlier := plan.resumed.settings.steps):
            log.info(f"--steps was {earlier} and is now {settings.steps}: {schedule.describe(settings, step + 1)}.")
            before, now = everything(plan.resumed.settings), everything(settings)
            changes = [f"{flag(name)} {now[name]:g}" for name in sorted(BY_LENGTH) if now[name] != before[name]]
            if changes:
                log.info(f"For the new length, these are now: {', '.join(changes)}.")
    elif plan.resumed:
        limit = "epochs" if settings.epochs else "steps"
        log.info(f"This run has already made its {step} updates. To go on, give more --{limit}.")


_SUITS_POORLY = 1.3
_TITLES = {"valid": "new data", "previous": "old data"}


def _sets(dataset: Dataset) -> dict[str, list[Record]]:
    return {name: records for name, records in (("valid", dataset.valid), ("previous", dataset.previous)) if records}


def _tokens_per_word(vocab: Vocabulary, records: Sequence[Record]) -> float:
    columns = list(zip((vocab.source, vocab), zip(*(record.texts for record in records), strict=True), strict=False))
    tokens = sum(len(sequence) for side, texts in columns for sequence in side.encode(texts))
    return tokens / max(1, sum(count_words("\n".join(texts)) for _, texts in columns))


def before(old: TrainedModel | None, vocab: Vocabulary, dataset: Dataset, group: ProcessGroup) -> dict[str, Any]:
    """`old` is given where the run's own validation at step 0 would not be of the model as it was."""
    found = {name: {"tokens per word": _tokens_per_word(vocab, records)} for name, records in _sets(dataset).items()}
    for name, records in _sets(dataset).items() if old else ():
        assert old
        # With the old vocabulary a pair may be longer than the model can take.
        fitting = [one for one in records if not old.settings.model.max_positions or _fits(old, one)]
        found[name] |= validate(old, [one._replace(tokens=None) for one in fitting], group)[0] if fitting else {}
    return found


def suggest_growth(found: dict[str, Any]) -> None:
    new, old = (found.get(name, {}).get("tokens per word") for name in _TITLES)
    if new and old and new > _SUITS_POORLY * old:
        log.info(
            f"The vocabulary takes {new:.2f} tokens for a word of the new text, and {old:.2f} of the old. "
            "With --add-tokens 2000 the model would probably learn it faster."
        )


def _fits(model: TrainedModel, record: Record) -> bool:
    examples = model.task.scored(model.task.encode([record.texts])[0])
    return all(example.length <= model.settings.model.max_positions for example in examples)


def table(settings: Settings, dataset: Dataset, state: TrainingState, history: list[dict[str, Any]]) -> Iterator[str]:
    """After is at the best checkpoint. Loss is per token, so bits per byte stands in for it where it can."""
    step = state.step if state.best_step is None else state.best_step
    scores = {(one["set"], one["step"]): one for one in history if one["kind"] == "valid"}
    yield f"{'':<27}{'before':>9}{'after':>9}"
    for name, records in _sets(dataset).items():
        old = scores.get((name, 0), {}) | state.before.get(name, {})
        new = scores.get((name, step), {}) | {"tokens per word": _tokens_per_word(dataset.vocab, records)}
        metrics = [one for one in settings.validation.metrics if one not in ("loss", "perplexity")]
        for metric in dict.fromkeys(
            ["tokens per word", "bits_per_byte" if "bits_per_byte" in new else "loss", *metrics]
        ):
            if metric in old and metric in new:
                yield f"  {_TITLES[name]:<10}{metric:<15}{old[metric]:>9.3f}{new[metric]:>9.3f}"
