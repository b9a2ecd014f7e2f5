"""--dry-run: the plan, and what a few passes say about its time and memory. The run folder is left alone."""

import resource
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from seqsmith.config import Settings, build, given
from seqsmith.config.defaults import ENDLESS
from seqsmith.config.loading import to_yaml
from seqsmith.data.dataset import Loader
from seqsmith.distributed.group import ProcessGroup
from seqsmith.distributed.launcher import process_count
from seqsmith.training.callbacks import Callback
from seqsmith.training.continuing import Origin
from seqsmith.training.hardware import parameter_count, state_bytes
from seqsmith.training.plan import Plan, new_learner, plan_resumption, plan_start
from seqsmith.training.run_folder import RunFolder
from seqsmith.training.step import TrainStep
from seqsmith.training.summary import announce
from seqsmith.utils.console import duration
from seqsmith.utils.devices import choose_device, using_device
from seqsmith.utils.memory import keeping_freed_memory


def _seconds(work: Callable[[], object], learner: TrainStep) -> float:
    began = time.perf_counter()
    work()
    learner.model.embedding[0, 0].item()  # which waits for the device
    return time.perf_counter() - began


def _estimates(plan: Plan) -> list[str]:
    settings, device = plan.settings, choose_device(plan.settings.device)
    alone = settings.model_copy(update={"compile": False, "processes": 1})
    learner = new_learner(Plan(alone, plan.dataset, replace(plan.state)), device, ProcessGroup())
    tokens = min(settings.batch_tokens // settings.processes, settings.micro_batch_tokens)
    _, examples, _ = Loader(plan.dataset, tokens, settings.seed).load(0, plan.state.cursor)
    update = min(_seconds(partial(learner.update, examples), learner) for _ in range(3))
    one_pass = min(update, _seconds(partial(learner.gradients, examples), learner))
    # On a CPU the processes share the cores that these passes had.
    passes = (
        settings.batch_tokens
        / sum(len(one.target) for one in examples)
        / (1 if device.type == "cpu" else settings.processes)
    )
    each = update + one_pass * (passes - 1)
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated(device)
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak -= state_bytes(alone, plan.dataset) - state_bytes(settings, plan.dataset)
    total = f", so {duration(each * (settings.steps - plan.state.step))} in all, validation aside" * (
        settings.steps < ENDLESS
    )
    return [
        f"parameters: {parameter_count(settings, plan.dataset):,}",
        f"estimated time: {each:.2g} s an update{total}",
        f"estimated memory: {peak / 2**30:.1f} GB for each process",
    ]


def rehearse(request: Settings, observer: Callback) -> str:
    """The resolved settings as YAML, under comments that give the estimates."""
    with TemporaryDirectory() as scratch:
        request = build({"out": "RUN"} | given(request) | {"processes": process_count(request)})
        run, elsewhere, origin = RunFolder(request.out), RunFolder(Path(scratch)), None
        if checkpoint := run.newest():
            run.tokens = elsewhere.tokens
            plan = plan_resumption(request, checkpoint, run, observer)
        else:
            origin = Origin(request) if request.origin else None
            plan = plan_start(request, origin, elsewhere, observer)
        announce(plan, origin, written=False)
        with using_device(choose_device(plan.settings.device)), keeping_freed_memory():
            return "".join(f"# {line}\n" for line in _estimates(plan)) + to_yaml(plan.settings)
