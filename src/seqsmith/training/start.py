"""Starts a run, or resumes it."""

from os import PathLike
from pathlib import Path
from typing import Any

import torch

from seqsmith.checkpoint import CONFIG, Checkpoint
from seqsmith.console import duration, log
from seqsmith.corpus.dataset import Dataset, Preparation
from seqsmith.corpus.findings import summary
from seqsmith.corpus.request import read_request
from seqsmith.device import choose_device, choose_precision, out_of_memory
from seqsmith.errors import UserError
from seqsmith.files import remove_folder
from seqsmith.model.transformer import Stack
from seqsmith.settings import defaults
from seqsmith.settings.checks import check_model
from seqsmith.settings.reading import given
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
    request = read_request(config, settings)
    if request.out is None:
        raise UserError("give the run folder with --out")
    if request.train or request.corpora or not request.out.exists():  # before a mistyped command leaves any trace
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
    if not (request.train or request.corpora) and (run.path / CONFIG).exists():  # it ended before its first save
        request = read_request(run.path / CONFIG, given(request))
    preparation, device = Preparation(request), choose_device(request.device)
    log.info("Reading the corpus...")
    dataset = preparation.dataset(preparation.vocabulary(), request.cache or run.tokens)
    if request.validation.script and not dataset.valid:
        raise UserError("--validation.script would have no effect: give validation data with --valid")
    target = dataset.audit["lengths"]["target"]
    source = dataset.audit["lengths"].get("source", target)
    facts = defaults.CorpusFacts(source["tokens"], target["tokens"], source["p99.9"])
    settings = defaults.resolve(preparation.settings, facts, accelerated=device.type != "cpu")
    settings = defaults.fill(settings, {"device": str(device), "precision": choose_precision(device)})
    state = TrainingState(dataset.fingerprint, list(given(request)), cursor=[0] * len(dataset.streams))
    return dataset, _learner(settings, dataset, device, state)


def _resume(request: Settings, run: RunFolder, checkpoint: Checkpoint) -> tuple[Dataset, Learner]:
    settings = resumed_settings(request, checkpoint)
    preparation, device = Preparation(settings), choose_device(settings.device)
    if settings.device != checkpoint.settings.device and request.precision is None:
        settings.precision = choose_precision(device)
    stores = set(run.tokens.glob("*"))
    dataset = preparation.dataset(checkpoint.vocab, settings.cache or run.tokens)
    state = TrainingState(**checkpoint.state)
    if changed := [name for name, digest in dataset.fingerprint.items() if digest != state.fingerprint[name]]:
        if not settings.cache and dataset.folder not in stores:
            remove_folder(dataset.folder)
        raise refusal(checkpoint, [f"its {name} is different" for name in changed])
    if settings.steps > checkpoint.settings.steps:  # asking for more also overrides an early stop
        state.stalled = 0
    learner = _learner(settings, dataset, device, state)
    learner.restore(checkpoint)
    return dataset, learner


def _learner(settings: Settings, dataset: Dataset, device: torch.device, state: TrainingState) -> Learner:
    check_model(settings)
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
    layers = "+".join(str(len(stack.blocks)) for stack in learner.model.children() if isinstance(stack, Stack))
    epochs = settings.steps * settings.batch_tokens / dataset.audit["lengths"]["target"]["tokens"]
    log.info(
        f"Model: preset {settings.preset}, {layers} layers of width "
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
