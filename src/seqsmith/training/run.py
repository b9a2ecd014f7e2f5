"""Starts a run, resumes it, or continues a model as a new run, on one process or several."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from seqsmith.checkpoint import TRAINING, saved_steps
from seqsmith.config import Settings, updated
from seqsmith.config.loading import CONFIG, read_run_config
from seqsmith.data.builder import DatasetBuilder
from seqsmith.distributed.group import ProcessGroup
from seqsmith.distributed.launcher import ProcessLost, is_worker, join_as_worker, launch, launched_size, process_count
from seqsmith.training import summary
from seqsmith.training.callbacks import Callback
from seqsmith.training.continuing import Origin
from seqsmith.training.logger import RunLogger
from seqsmith.training.lora import write_base
from seqsmith.training.plan import Plan, plan_resumption, plan_start
from seqsmith.training.resume import over_stored
from seqsmith.training.run_folder import RunFolder
from seqsmith.training.step import OutOfMemoryAlone
from seqsmith.training.trainer import Trainer
from seqsmith.utils import UserError, log
from seqsmith.utils.console import stderr_lost
from seqsmith.utils.devices import choose_device, find_device, using_device
from seqsmith.utils.errors import Interrupted
from seqsmith.utils.files import written_by_run
from seqsmith.utils.memory import keeping_freed_memory


def run_request(request: Settings, callbacks: Sequence[Callback] = ()) -> Path:
    if is_worker():
        run_worker()
        return request.out
    if request.out is None:
        raise UserError("give the run folder with --out")
    run, names_data = RunFolder(request.out), bool(request.train or request.corpora)
    unsaved = not saved_steps(run.checkpoints)
    if unsaved and not names_data and CONFIG in written_by_run(run.path):  # It ended before its first save.
        request = over_stored(read_run_config(run.path), request)
    origin = Origin(request) if request.origin and unsaved else None
    if origin or (not request.origin and (names_data or not request.out.exists())):
        # This checks the request and its files, before a mistyped command leaves any trace.
        DatasetBuilder(origin.inherited(request) if origin else request)
    run.check_inputs(request.data_paths)
    stderr_lost.clear()
    with run.claimed():
        while True:
            checkpoint, limit = run.newest(), run.micro_batch_limit()
            count = process_count(request, checkpoint.settings if checkpoint and not names_data else None)
            find_device(request.device, count - 1 if launched_size() == 1 else 0)
            sized = updated(request, {"processes": count})
            try:
                with launch(count) as group:
                    if checkpoint:
                        plan = group.broadcast(partial(plan_resumption, sized, checkpoint, run, callbacks))
                    else:
                        plan = group.broadcast(partial(plan_start, sized, origin, run, callbacks))
                    _train(plan, group, origin, run, callbacks)
                return run.path
            except ProcessLost:
                if limit == run.micro_batch_limit():
                    raise
                if launched_size() > 1:
                    raise UserError("out of memory. The same command again resumes with smaller passes.") from None
                log.warning("out of memory: going back to the last checkpoint, to make smaller passes")


def run_worker() -> None:
    """Do all that a process other than rank 0 does. Rank 0 makes the plan, writes the files and reports errors."""
    try:
        with join_as_worker() as group:
            plan: Any = group.broadcast(lambda: None)
            _train(plan, group, None, None, ())
    except (UserError, Interrupted):
        sys.exit(1)


def _train(
    plan: Plan, group: ProcessGroup, origin: Origin | None, run: RunFolder | None, callbacks: Sequence[Callback]
) -> None:
    """Only rank 0 has `run`."""
    settings, logger = plan.settings, None
    device = group.all_gather(lambda: choose_device(settings.device, group.local_rank))[group.rank]
    origin = (origin or Origin(settings)) if settings.origin and not plan.resumed else None
    with ExitStack() as stack:
        stack.enter_context(using_device(device))
        # Under FSDP, the whole weights that a process gathers and drops must leave it again.
        if device.type == "cpu" and not (group.size > 1 and settings.parallel == "fsdp"):
            stack.enter_context(keeping_freed_memory())
        saved = origin.tensors(settings, plan.dataset.vocab) if origin else None
        if plan.resumed:
            saved = plan.resumed.unmerged(), plan.resumed.tensors(TRAINING)
        train_step = plan.train_step(device, group, saved)
        if origin:
            plan.state.before = summary.scores_before(origin, plan, device, group)
        if run:
            run.begin(settings, plan.dataset, plan.state.step)
            if origin and saved and settings.lora.rank:
                plan.state.base["sha256"] = write_base(run.checkpoints, saved[0])
            summary.log_plan(plan, origin)
            original = origin.original(plan.dataset.vocab) if origin else plan.resumed.original if plan.resumed else {}
            logger = stack.enter_context(closing(RunLogger(run, plan, callbacks, original)))
            logger.notify("on_start")
            if plan.resumed:  # The last process may have ended between the checkpoint and what follows it.
                run.tidy(plan.state.best_step, settings.keep_checkpoints)
                logger.notify("on_save", plan.resumed.path)
        del saved  # The model has its own copy of the weights.
        if origin:
            origin.release()
        try:
            Trainer(plan, train_step, logger).run()
        except OutOfMemoryAlone as alone:
            RunFolder(settings.out).limit_micro_batch(alone.args[0])
            raise ProcessLost from None
        if logger:
            summary.log_result(logger.run)
            logger.notify("on_end")
