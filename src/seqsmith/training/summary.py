"""What a run says before it trains and after it has finished."""

from collections.abc import Sequence
from typing import Any

import torch

from seqsmith.config import Role, Settings, everything, flag, select, updated
from seqsmith.config.defaults import ENDLESS
from seqsmith.config.loading import CONFIG
from seqsmith.data.dataset import Dataset
from seqsmith.data.findings import summary
from seqsmith.data.readers.record import Record
from seqsmith.distributed.group import ProcessGroup
from seqsmith.inference.model import TrainedModel
from seqsmith.text.words import count_words
from seqsmith.training.callbacks import Run
from seqsmith.training.continuing import Origin
from seqsmith.training.hardware import parameter_count, trained_count
from seqsmith.training.optim import schedule
from seqsmith.training.plan import Plan
from seqsmith.training.validation import validation_scores
from seqsmith.utils import log
from seqsmith.utils.console import duration
from seqsmith.utils.devices import DTYPES
from seqsmith.vocab import Vocabulary

_SUITS_POORLY = 1.3  # times as many tokens for a word of the new text as for one of the old
_TITLES = {"valid": "new data", "previous": "old data"}


def log_plan(plan: Plan, origin: Origin | None, written: bool = True) -> None:
    settings, dataset, config = plan.settings, plan.dataset, plan.settings.model
    for line in summary(dataset.audit):
        log.info(line)
    for line in dataset.audit["warnings"]:
        log.warning(line)
    if origin:
        for line in origin.describe(settings, dataset.vocab, bool(dataset.previous)):
            log.info(line)
    preset = f"preset {settings.preset}, " if settings.preset else ""
    layers = "+".join(
        map(str, (config.layers, config.decoder_layers or config.layers)[: len(config.stacks.split("-"))])
    )
    log.info(
        f"Model: {preset}{layers} {'layer' if layers == '1' else 'layers'} of width {config.width}, "
        f"{parameter_count(settings, dataset):,} parameters, dropout {config.dropout}."
    )
    if (lora := settings.lora).rank:
        log.info(
            f"LoRA: rank {lora.rank} and alpha {lora.alpha or 0:g}, on {', '.join(lora.targets)}: "
            f"{trained_count(settings, dataset):,} parameters are trained, and the rows of any new tokens."
        )
    batch = f"{settings.batch_examples} examples" if settings.batch_examples else f"{settings.batch_tokens} tokens"
    epochs = settings.steps * settings.batch_tokens * (1 - settings.replay) / dataset.facts.target_tokens
    length = f"{settings.steps} updates of {batch} ({epochs:.1f} epochs)"
    shared = f", {settings.parallel}-parallel over {settings.processes} processes" if settings.processes > 1 else ""
    where = f" Every setting is in {settings.out / CONFIG}." if written else ""
    if settings.steps >= ENDLESS:
        length = f"updates of {batch}, until it is stopped,"
    optimizer = f"{settings.optimizer.name} at {settings.optimizer.lr:g}"
    log.info(f"Plan: {length} with {optimizer}, in {settings.precision} on {settings.device}{shared}.{where}")
    if late := [change for change in settings.schedule.dropout_steps or () if change >= settings.steps]:
        log.warning(f"the run ends before dropout changes at update {late[0]} (--schedule.dropout-steps)")
    if plan.resumed:
        _log_resumption(settings, plan.resumed.settings, plan.state.step)
    elif origin and dataset.vocab.data == origin.vocab.data:
        new, old = (plan.state.before.get(name, {}).get("tokens per word") for name in _TITLES)
        if new and old and new > _SUITS_POORLY * old:
            log.info(
                f"The vocabulary takes {new:.2f} tokens for a word of the new text, and {old:.2f} of the old. "
                "With --add-tokens 2000 the model would probably learn it faster."
            )


def _log_resumption(settings: Settings, earlier: Settings, step: int) -> None:
    if step == settings.steps:
        limit = "epochs" if settings.epochs else "steps"
        log.info(f"This run has already made its {step} updates. To go on, give more --{limit}.")
        return
    log.info(f"Resuming from update {step}.")
    if settings.steps != earlier.steps:
        log.info(f"--steps was {earlier.steps} and is now {settings.steps}: {schedule.describe(settings, step + 1)}.")
        before, now = (select(everything(one), Role.BY_LENGTH) for one in (earlier, settings))
        if changes := [f"{flag(name)} {value:g}" for name, value in now.items() if value != before[name]]:
            log.info(f"For the new length, these are now: {', '.join(changes)}.")


def _validation_sets(dataset: Dataset) -> dict[str, list[Record]]:
    return {name: records for name, records in (("valid", dataset.valid), ("previous", dataset.previous)) if records}


def _tokens_per_word(vocab: Vocabulary, records: Sequence[Record]) -> float:
    columns = list(zip((vocab.source, vocab), zip(*(record.texts for record in records), strict=True), strict=False))
    tokens = sum(len(sequence) for side, texts in columns for sequence in side.encode(texts))
    return tokens / max(1, sum(count_words("\n".join(texts)) for _, texts in columns))


def scores_before(origin: Origin, plan: Plan, device: torch.device, group: ProcessGroup) -> dict[str, Any]:
    """Measure a continued model as it came. If its vocabulary stays, the validation at step 0 gives its scores."""
    sets, settings = _validation_sets(plan.dataset), plan.settings
    found = {name: {"tokens per word": _tokens_per_word(origin.vocab, records)} for name, records in sets.items()}
    if plan.dataset.vocab.data != origin.vocab.data:
        as_it_came = updated(settings, {"model.language_tags": origin.settings.model.language_tags})
        old = TrainedModel(origin.checkpoint.model(device, DTYPES[settings.precision]), origin.vocab, as_it_came)
        for name, records in sets.items():
            # With the old vocabulary, a pair may be longer than the model's positions allow.
            if fitting := [record._replace(tokens=None) for record in records if _fits(old, record)]:
                found[name] |= validation_scores(old, fitting, group)[0]
    return found


def _fits(model: TrainedModel, record: Record) -> bool:
    limit = model.settings.model.max_positions
    return not limit or all(one.length <= limit for one in model.task.scored(model.task.encode([record.texts])[0]))


def log_result(run: Run) -> None:
    state, best = run.state, run.step if run.state.best_step is None else run.state.best_step
    if best == 0:
        log.warning(
            "no validation on the new data beat the one at the start, so the run stands for the model as it came. "
            f"The trained one is {run.path / 'checkpoints' / 'last'}."
        )
    if state.step < run.settings.steps:
        log.info(f"Stopped early: {state.stalled} validations brought no new best (--validation.patience).")
    if state.before:
        _log_comparison(run, best)
    log.info(
        f"Finished: {state.step} updates in {duration(state.seconds)} of training. "
        f"The model is {run.path}, at its best checkpoint, step-{best}."
    )


def _log_comparison(run: Run, best: int) -> None:
    """Compare a continued model as it came with its best checkpoint, on the new data and on the old."""
    scores = {(one["set"], one["step"]): one for one in run.history if one["kind"] == "valid"}
    metrics = [one for one in run.settings.validation.metrics if one not in ("loss", "perplexity")]
    log.info(f"{'':<27}{'before':>9}{'after':>9}")
    for name, records in _validation_sets(run.dataset).items():
        old = scores.get((name, 0), {}) | run.state.before.get(name, {})
        new = scores.get((name, best), {}) | {"tokens per word": _tokens_per_word(run.dataset.vocab, records)}
        # The loss is per token, and so cannot be compared across vocabularies as bits per byte can.
        for metric in dict.fromkeys(
            ["tokens per word", "bits_per_byte" if "bits_per_byte" in new else "loss", *metrics]
        ):
            if metric in old and metric in new:
                log.info(f"  {_TITLES[name]:<10}{metric:<15}{old[metric]:>9.3f}{new[metric]:>9.3f}")
