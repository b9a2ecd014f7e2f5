"""Starts a run, or resumes it."""

from os import PathLike
from pathlib import Path
from typing import Any

import torch

from seqsmith.checkpoint import Checkpoint
from seqsmith.console import duration, log
from seqsmith.data.audit import summary
from seqsmith.data.dataset import Dataset, Preparation
from seqsmith.device import choose_device, choose_precision, out_of_memory
from seqsmith.errors import UserError
from seqsmith.files import remove_folder
from seqsmith.settings import defaults
from seqsmith.settings.checks import check_request, check_shape
from seqsmith.settings.reading import flag, given, read_settings
from seqsmith.settings.schema import Settings
from seqsmith.training import schedule
from seqsmith.training.learner import Learner
from seqsmith.training.loop import Loop
from seqsmith.training.resuming import refusal, resumed_settings
from seqsmith.training.run_folder import RunFolder
from seqsmith.training.state import TrainingState


def train(config: str | PathLike[str] | None = None, /, **settings: Any) -> Path:
    """Train a model and return its run folder. The same call again resumes it.

    Keywords override the YAML file `config`, and have the same names: `steps=1000, model={"layers": 2}`.
    """
    request = read_settings(config, settings)
    if request.out is None:
        raise UserError("give the run folder with --out")
    if not request.out.exists():  # so that a mistyped command leaves no folder behind
        check_request(request)
        Preparation(request)
    run = RunFolder(request.out)
    with run.claimed():
        checkpoint = run.newest()
        dataset, learner = _resume(request, run, checkpoint) if checkpoint else _start(request, run)
        run.begin(learner.settings, dataset, learner.state.step)
        if checkpoint:
            run.tidy(learner.state.best_step, learner.settings.keep_checkpoints)
        _announce(dataset, learner, checkpoint)
        loop = Loop(run, dataset, learner)
        loop.run()
        state = learner.state
        if loop.stopped_early and state.step < learner.settings.steps:
            log.info(f"Stopped early: {state.stalled} validations brought no new best (--validation.patience).")
        log.info(
            f"Finished: {state.step} updates in {duration(state.seconds)} of training. "
            f"The model is {run.path}, at its best checkpoint, step-{state.best_step or state.step}."
        )
    return run.path


def _start(request: Settings, run: RunFolder) -> tuple[Dataset, Learner]:
    check_request(request)
    device = choose_device(request.device)
    preparation = Preparation(request)
    log.info("Reading the corpus...")
    dataset = preparation.dataset(preparation.vocabulary(), request.cache or run.tokens)
    if not dataset.valid:
        _refuse_validation_settings(request)
    source, target = dataset.audit["lengths"].values()
    facts = defaults.CorpusFacts(source["tokens"], target["tokens"], source["p99.9"])
    settings = defaults.resolve(preparation.settings, facts, accelerated=device.type != "cpu")
    settings = defaults.fill(settings, {"device": str(device), "precision": choose_precision(device)})
    state = TrainingState(dataset.fingerprint, list(given(request)), cursor=[0] * len(dataset.stores))
    return dataset, _learner(settings, dataset, device, state)


def _refuse_validation_settings(request: Settings) -> None:
    if request.validation.script:
        raise UserError(f"{flag('validation.script')} would have no effect: give validation data with --valid")


def _resume(request: Settings, run: RunFolder, checkpoint: Checkpoint) -> tuple[Dataset, Learner]:
    settings = resumed_settings(request, checkpoint)
    check_request(settings)
    device = choose_device(settings.device)
    if settings.device != checkpoint.settings.device and request.precision is None:
        settings.precision = choose_precision(device)
    stores = set(run.tokens.glob("*"))
    dataset = Preparation(settings).dataset(checkpoint.vocab, settings.cache or run.tokens)
    state = TrainingState(**checkpoint.state)
    if changed := [name for name, digest in dataset.fingerprint.items() if digest != state.fingerprint[name]]:
        if not settings.cache and dataset.folder not in stores:
            remove_folder(dataset.folder)
        raise refusal(checkpoint, [f"its {name} is different" for name in changed])
    learner = _learner(settings, dataset, device, state)
    learner.restore(checkpoint)
    return dataset, learner


def _learner(settings: Settings, dataset: Dataset, device: torch.device, state: TrainingState) -> Learner:
    check_shape(settings.model)
    try:
        return Learner(settings, dataset.vocab.size, device, state)
    except (RuntimeError, MemoryError) as error:
        if not out_of_memory(error):
            raise
        raise UserError(f"the model and its optimizer do not fit in the memory of {device}") from None


def _announce(dataset: Dataset, learner: Learner, checkpoint: Checkpoint | None) -> None:
    settings, shape, step = learner.settings, learner.settings.model, learner.state.step
    for line in summary(dataset.audit):
        log.info(line)
    for line in dataset.audit["warnings"]:
        log.warning(line)
    parameters = sum(weight.numel() for weight in learner.weights.values())
    epochs = settings.steps * settings.batch_tokens / dataset.audit["lengths"]["target"]["tokens"]
    log.info(
        f"Model: preset {settings.preset}, {shape.layers}+{shape.decoder_layers or shape.layers} layers of width "
        f"{shape.width}, {parameters / 1e6:.1f}M parameters, dropout {shape.dropout}."
    )
    log.info(
        f"Plan: {settings.steps} updates of {settings.batch_tokens} tokens ({epochs:.1f} epochs) with "
        f"{settings.optimizer.name} at {settings.optimizer.lr:g}, in {settings.precision} on {settings.device}. "
        f"Every setting is in {settings.out / 'config.yaml'}."
    )
    if checkpoint and step < settings.steps:
        log.info(f"Resuming from update {step}.")
        if settings.steps != checkpoint.settings.steps:
            change = f"--steps was {checkpoint.settings.steps} and is now {settings.steps}"
            log.info(f"{change}: {schedule.describe(settings, step + 1)}.")
    elif checkpoint:
        log.info(f"This run has already made its {step} updates. To go on, give more --steps.")
