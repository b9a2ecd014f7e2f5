"""--dry-run: the plan, with the time and memory that a few trial updates suggest. The run folder is left alone."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from seqsmith.config import Settings, updated
from seqsmith.config.defaults import ENDLESS
from seqsmith.config.loading import to_yaml
from seqsmith.data.cache import folder_without_run
from seqsmith.data.dataset import Loader
from seqsmith.distributed.group import ProcessGroup
from seqsmith.distributed.launcher import process_count
from seqsmith.training.callbacks import Callback
from seqsmith.training.continuing import Origin
from seqsmith.training.hardware import parameter_count, state_bytes
from seqsmith.training.plan import Plan, plan_resumption, plan_start
from seqsmith.training.run_folder import RunFolder
from seqsmith.training.step import TrainStep
from seqsmith.training.summary import log_plan
from seqsmith.utils.console import duration
from seqsmith.utils.devices import choose_device, using_device
from seqsmith.utils.memory import keeping_freed_memory, peak_memory


def _seconds(work: Callable[[], object], train_step: TrainStep) -> float:
    began = time.perf_counter()
    work()
    train_step.model.embedding[0, 0].item()  # Reading a value waits for the device.
    return time.perf_counter() - began


def _estimates(plan: Plan, device: torch.device) -> list[str]:
    settings, alone = plan.settings, plan.settings.model_copy(update={"compile": False, "processes": 1})
    train_step = Plan(alone, plan.dataset, replace(plan.state)).train_step(device, ProcessGroup(), None)
    tokens = min(settings.batch_tokens // settings.processes, settings.micro_batch_tokens)
    examples, stored, *_ = Loader(plan.dataset, tokens, settings.seed).load(0, plan.state.cursor)
    update = min(_seconds(partial(train_step.update, examples), train_step) for _ in range(3))
    one_pass = min(update, _seconds(partial(train_step.gradients, examples), train_step))
    passes = settings.batch_tokens / plan.dataset.task.tokens(np.array([len(fields[-1]) for fields in stored])).sum()
    if device.type != "cpu":  # On a CPU the processes would share the cores that these passes had.
        passes /= settings.processes
    each = update + one_pass * (passes - 1)
    peak = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else peak_memory()
    peak -= state_bytes(alone, plan.dataset) - state_bytes(settings, plan.dataset)
    total = f", so {duration(each * (settings.steps - plan.state.step))} in all, validation aside"
    return [
        f"parameters: {parameter_count(settings, plan.dataset):,}",
        f"estimated time: {each:.2g} s an update{total if settings.steps < ENDLESS else ''}",
        f"estimated memory: {peak / 2**30:.1f} GB for each process",
    ]


def describe_run(request: Settings, callbacks: Sequence[Callback]) -> str:
    """Return the resolved settings as YAML, under comments that give the estimates."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch, folder_without_run() as cache:
        request = updated(request, {"out": request.out or "RUN", "processes": process_count(request)})
        run, elsewhere, origin = RunFolder(request.out), RunFolder(Path(scratch)), None
        run.tokens = elsewhere.tokens = cache
        if checkpoint := run.newest():
            plan = plan_resumption(request, checkpoint, run, callbacks)
        else:
            origin = Origin(request) if request.origin else None
            plan = plan_start(request, origin, elsewhere, callbacks)
        log_plan(plan, origin, written=False)
        with using_device(device := choose_device(plan.settings.device)), keeping_freed_memory():
            return "".join(f"# {line}\n" for line in _estimates(plan, device)) + to_yaml(plan.settings)
