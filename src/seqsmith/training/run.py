"""Starts a run, resumes it, or continues a model as a new run."""

import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from seqsmith.checkpoint import MODEL, TRAINING, saved_steps
from seqsmith.config import Settings, build, given
from seqsmith.data.dataset import DatasetBuilder
from seqsmith.distributed.group import ProcessGroup
from seqsmith.distributed.launcher import ProcessLost, following, is_worker, launched_size, leading, process_count
from seqsmith.inference.model import TrainedModel
from seqsmith.training import summary as comparison
from seqsmith.training.callbacks import Callback
from seqsmith.training.continuing import Origin
from seqsmith.training.logger import Scribe
from seqsmith.training.micro_batches import OutOfMemoryAlone
from seqsmith.training.plan import Plan, new_learner, plan_resumption, plan_start
from seqsmith.training.run_folder import RunFolder
from seqsmith.training.step import TrainStep
from seqsmith.training.summary import announce
from seqsmith.training.trainer import Trainer
from seqsmith.utils import UserError, log
from seqsmith.utils.console import duration, stderr_lost
from seqsmith.utils.devices import DTYPES, choose_device, using_device
from seqsmith.utils.errors import Interrupted
from seqsmith.utils.files import write_atomic
from seqsmith.utils.memory import keeping_freed_memory


def run_request(request: Settings, observer: Callback) -> Path:
    if is_worker():
        follow()
        return request.out
    if request.out is None:
        raise UserError("give the run folder with --out")
    run, named = RunFolder(request.out), bool(request.train or request.corpora)
    origin = Origin(request) if request.origin and not saved_steps(run.checkpoints) else None
    if origin or (not request.origin and (named or not request.out.exists())):
        DatasetBuilder(origin.inherited(request) if origin else request)  # before a mistyped command leaves any trace
    run.check_inputs(request.data_paths)
    stderr_lost.clear()
    with run.claimed():
        while True:
            checkpoint, smaller = run.newest(), run.smaller_passes.exists() and run.smaller_passes.read_bytes()
            count = process_count(request, None if named or not checkpoint else checkpoint.settings)
            choose_device(request.device, count - 1 if launched_size() == 1 else 0)
            sized = build(given(request) | {"processes": count})
            try:
                with leading(count) as group:
                    if checkpoint:
                        planning = partial(plan_resumption, sized, checkpoint, run, observer)
                    else:
                        planning = partial(plan_start, sized, origin, run, observer)
                    _train(planning, group, origin, run, observer)
                return run.path
            except ProcessLost:
                if smaller == (run.smaller_passes.exists() and run.smaller_passes.read_bytes()):
                    raise
                if launched_size() > 1:
                    raise UserError("out of memory. The same command again resumes with smaller passes.") from None
                log.warning("out of memory: going back to the last checkpoint, to make smaller passes")


def follow() -> None:
    """All that a process other than the first does. The first reports errors."""
    try:
        with following() as group:
            _train(None, group, None, None, Callback())
    except (UserError, Interrupted):
        sys.exit(1)


def _take_over(origin: Origin, plan: Plan, learner: TrainStep, device: torch.device) -> None:
    settings, dataset, old = plan.settings, plan.dataset, None
    if dataset.vocab.data != origin.vocab.data:
        old = TrainedModel(origin.checkpoint.model(device, DTYPES[settings.precision]), origin.vocab, settings)
    plan.state.before = comparison.before(old, origin.vocab, dataset, learner.group)


def _train(
    planning: Any, group: ProcessGroup, origin: Origin | None, run: RunFolder | None, observer: Callback
) -> None:
    """Only the first process has `planning` and `run`."""
    plan: Plan = group.broadcast(planning)
    group.all_gather(lambda: choose_device(plan.settings.device, group.local_rank))
    device = choose_device(plan.settings.device, group.local_rank)
    # Under FSDP, the whole weights that a process gathers and drops must leave it again.
    keeps = device.type == "cpu" and not (group.size > 1 and plan.settings.parallel == "fsdp")
    with using_device(device), keeping_freed_memory() if keeps else nullcontext():
        _train_on(device, plan, group, origin, run, observer)


def _train_on(
    device: torch.device,
    plan: Plan,
    group: ProcessGroup,
    origin: Origin | None,
    run: RunFolder | None,
    observer: Callback,
) -> None:
    settings, dataset, state, scribe = plan.settings, plan.dataset, plan.state, None
    if plan.resumed:
        learner = new_learner(plan, device, group, plan.resumed.tensors(MODEL), plan.resumed.tensors(TRAINING))
    elif settings.origin:
        origin = origin or Origin(settings)
        learner = new_learner(plan, device, group, *origin.tensors(settings, dataset.vocab))
        _take_over(origin, plan, learner, device)
    else:
        learner = new_learner(plan, device, group)
    if run:
        run.begin(settings, dataset, state.step)
        if plan.resumed:
            run.tidy(state.best_step, settings.keep_checkpoints)
        announce(plan, None if plan.resumed else origin)
        if not plan.resumed and origin and dataset.vocab.data == origin.vocab.data:
            comparison.suggest_growth(state.before)
        scribe = Scribe(run, settings, dataset, state, observer)
        if plan.resumed:  # the last process may have ended between the checkpoint and the files made from it
            observer.saved(plan.resumed)
    loop = Trainer(dataset, learner, scribe, resumed=bool(plan.resumed))
    try:
        loop.run()
    except OutOfMemoryAlone as alone:
        write_atomic(RunFolder(settings.out).smaller_passes, str(alone))
        raise ProcessLost from None
    if state.best_step == 0:
        log.warning(
            "no validation on the new data beat the one at the start, so the run stands for the model as it came. "
            f"The trained one is {settings.out / 'checkpoints' / 'last'}."
        )
    if loop.stopped_early and state.step < settings.steps:
        log.info(f"Stopped early: {state.stalled} validations brought no new best (--validation.patience).")
    for line in comparison.table(settings, dataset, state, scribe.metrics.history) if scribe and state.before else ():
        log.info(line)
    log.info(
        f"Finished: {state.step} updates in {duration(state.seconds)} of training. The model is {settings.out}, "
        f"at its best checkpoint, step-{state.step if state.best_step is None else state.best_step}."
    )
