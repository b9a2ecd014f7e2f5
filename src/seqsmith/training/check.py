"""`seqsmith check`: trains and uses a small model as this machine would, and compares that with fp32 on the CPU."""

import json
import logging
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from logging.handlers import BufferingHandler
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from seqsmith.checkpoint import Tensors
from seqsmith.config import Flat, build
from seqsmith.data.dataset import Loader
from seqsmith.data.demo import generate_pairs
from seqsmith.distributed.group import ProcessGroup
from seqsmith.evaluation.likelihood import score_examples
from seqsmith.inference.model import TrainedModel
from seqsmith.model.attention import has_varlen
from seqsmith.model.transformer import Transformer
from seqsmith.training.plan import Plan, plan_start
from seqsmith.training.run_folder import RunFolder
from seqsmith.training.step import TrainStep
from seqsmith.utils import log
from seqsmith.utils.console import silenced
from seqsmith.utils.devices import DTYPES, choose_device, matrix_rate, using_device
from seqsmith.utils.files import write_atomic
from seqsmith.utils.memory import keeping_freed_memory
from seqsmith.utils.sequences import Example

Line = tuple[str, str]  # a subject, and what was found about it
Stage = Callable[[], Iterable[Line]]

_FAILED, _UNFINISHED = "FAILED", "not checked"
_PATH = re.compile(r"""(?<![^\s'"])(?!https://)[^\s'"]*[/\\][^\s'"]*""")
_COMPILING_DEVICES = ("cuda",)
_BATCHES, _REPEATS, _TIMED_SECONDS, _SENTENCES = 10, 3, 4, 64
# The largest difference that rounding explains, in fp32 and in the 16-bit formats.
_TOLERANCES = {"loss": (1e-4, 0.01), "gradients": (0.01, 0.15), "update": (0.02, 0.3), "search": (0.001, 0.05)}


def training_operations(model: Transformer, examples: Sequence[Example]) -> int:
    """Count the operations of the weight matrices alone: for each use of a weight, two forward and four backward."""
    source = sum(len(example.source) for example in examples if example.source is not None)
    target, labels = sum(len(one.target) for one in examples), sum(len(one.labels) for one in examples)
    uses = model.embedding.numel() * labels
    for name in model.hidden_matrices():
        on_source = name.startswith("encoder") or "cross_attention.key" in name or "cross_attention.value" in name
        rows = labels if name.startswith("output") else source if on_source and source else target
        uses += model.get_parameter(name).numel() * rows
    return 6 * uses


class _Machine:
    """The stages of the check. They share one model, which is made when the first of them needs it."""

    def __init__(self, folder: Path, device: str | None, precision: str | None, compile: bool | None) -> None:
        self._folder, self._request, self._compile = folder, {"device": device, "precision": precision}, compile

    @cached_property
    def _device(self) -> torch.device:
        return choose_device(self._request["device"])

    @cached_property
    def _plan(self) -> Plan:
        pairs, corpus = generate_pairs(2000), self._folder / "pairs.tsv"
        # Some lines have many sentences, because attention treats long sequences differently.
        lines = pairs + [tuple(map(" ".join, zip(*pairs[n : n + n // 100], strict=True))) for n in range(200, 2000, 50)]
        write_atomic(corpus, "".join("\t".join(line) + "\n" for line in lines))
        on_cpu = self._device.type == "cpu"
        request: Flat = {"preset": "tiny" if on_cpu else "small", "batch_tokens": 1024 if on_cpu else 4096}
        # The plan is that of a long run, which repays compiling. Dropout would draw other masks on the CPU.
        request |= {"train": [corpus], "steps": 100_000, "schedule.warmup": 10, "model.dropout": 0}
        request |= {"out": self._folder, "validation.held_out": 0, "compile": self._compile}
        request["cache"] = self._folder / "cache"  # so that no note is left in the user's cache folder
        return plan_start(build(request | self._request), None, RunFolder(self._folder))

    @cached_property
    def _fast(self) -> TrainStep:
        return self._plan.train_step(self._device, ProcessGroup(), None)

    def _plain(self) -> TrainStep:
        """Return a copy of the model and its optimizer on the CPU. It packs an update differently, in small parts."""
        fast, plain = self._fast, {"device": "cpu", "precision": "fp32", "compile": False, "micro_batch_tokens": 512}
        plan = Plan(self._plan.settings.model_copy(update=plain), self._plan.dataset, replace(fast.state))
        return plan.train_step(torch.device("cpu"), ProcessGroup(), (_copy(fast.weights), _copy(fast.training_tensors)))

    def _compared(self, subject: str, differences: Iterable[float]) -> Line:
        worst = torch.tensor(list(differences)).max().item()  # Unlike Python's max, this keeps a NaN.
        allowed = _TOLERANCES[subject][self._plan.settings.precision != "fp32"]
        return subject, f"{'ok' if worst <= allowed else _FAILED}: differs by {worst:.2g}, and {allowed} is allowed"

    def hardware(self) -> Iterator[Line]:
        if (device := self._device).type == "cuda":
            card = torch.cuda.get_device_properties(device)
            yield "GPU", f"{card.name}, capability {card.major}.{card.minor}, {card.total_memory / 2**30:.0f} GB"
        settings = self._plan.settings
        yield "device", f"{device}, in {settings.precision}"
        flash = has_varlen(device, DTYPES[settings.precision], settings.model.head_width)
        yield "attention", "flash, on sequences of any length" if flash else "general, on bins of a few lengths"

    def training(self) -> Iterator[Line]:
        fast, settings = self._fast, self._plan.settings
        batches = [Loader(self._plan.dataset, settings.batch_tokens, seed).load().examples for seed in range(_BATCHES)]
        fast.update(batches[0])  # This one may compile.
        # Only the second part is timed. It repeats the batches, because each new shape has a cost at first.
        for part in (batches[1:], batches * _REPEATS):
            began, done = time.perf_counter(), list[Example]()
            for examples in part:
                fast.update(examples)
                done += examples
                if time.perf_counter() > began + _TIMED_SECONDS:
                    break
            fast.synchronize()
            seconds = time.perf_counter() - began
        rate = matrix_rate(self._device, fast.model.dtype, 512 if self._device.type == "cpu" else 4096)
        tokens = sum(len(example.target) for example in done)
        share = f"{training_operations(fast.model, done) / seconds / rate:.0%} of {rate / 1e9:,.0f} GFLOP/s"
        yield "training", f"{tokens / seconds:,.0f} tokens/s with preset {settings.preset}: {share}, the matrix rate"

        # This comes after the timed updates, so that it meets the path that a run settles into.
        expected, found = (_outcomes(one, batches[0]) for one in (self._plain(), fast))
        for subject, tensors in expected.items():
            errors = ((found[subject][name] - tensor).norm() / tensor.norm() for name, tensor in tensors.items())
            yield self._compared(subject, map(float, errors))

    def decoding(self) -> Iterator[Line]:
        model = TrainedModel(self._fast.for_inference(), self._plan.dataset.vocab, self._plan.settings)
        pairs = generate_pairs(_SENTENCES * (1 if self._device.type == "cpu" else 16), seed=1)
        lines, settings = [english for english, _ in pairs], model.decoding()
        sources = model.vocab.source.encode(lines[:16])
        ranked = model.engine(list(map(model.task.format.source, sources)), [2 * len(one) for one in sources], settings)
        found = [(source, one) for source, hypotheses in zip(sources, ranked, strict=True) for one in hypotheses]
        examples = model.task.examples([(source, one.tokens) for source, one in found], np.random.default_rng())
        scored = zip(found, score_examples(self._plain().for_inference(), examples), strict=True)
        yield self._compared("search", (abs(a.log_probability - b.log_probability) / b.labels for (_, a), b in scored))
        began = time.perf_counter()
        model.search(lines, settings)
        yield "decoding", f"{len(lines) / (time.perf_counter() - began):,.0f} sentences/s at beam {settings.beam}"

    def compiled(self) -> Iterator[Line]:
        if self._plan.settings.compile:
            yield from ((f"compiled {subject}", text) for subject, text in self.training())
        yield "compiling", "on" if self._plan.settings.compile else "off"

    def compiled_within(self, seconds: float) -> Iterator[Line]:
        """Run `compiled` in another process, which can be stopped in time, and whose compiler's caches do not stay."""
        if self._device.type not in _COMPILING_DEVICES:
            yield "compiling", "off"
            return
        command = [sys.executable, "-P", "-m", __name__, str(self._folder), json.dumps(self._request)]
        caches = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR"), str(self._folder))
        try:
            done = subprocess.run(command, env=os.environ | caches, capture_output=True, timeout=seconds)
        except subprocess.TimeoutExpired:
            yield "compiling", f"{_UNFINISHED}: it needs more time, which --seconds 300 gives"
            return
        if done.returncode:
            last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise RuntimeError(f"its process ended with status {done.returncode}. {last_line}")
        yield from json.loads(done.stdout.splitlines()[-1])

    def run(self, name: str, stage: Stage) -> Iterator[Line]:
        """Yield what a stage finds, and then its error and its warnings, such as the reason for a fallback."""
        log.addHandler(messages := BufferingHandler(sys.maxsize))
        try:
            with silenced(), using_device(self._device), keeping_freed_memory():
                yield from stage()
        except Exception as error:
            yield name, f"{_FAILED}: {type(error).__name__}: {_anonymous(str(error))}"
        finally:
            log.removeHandler(messages)
        yield from (("warning", _anonymous(one.getMessage())) for one in messages.buffer if one.levelno > logging.INFO)


def _system(version: str) -> Iterator[Line]:
    yield "versions", f"seqsmith {version}, PyTorch {torch.__version__}, Python {platform.python_version()}"
    yield "platform", platform.platform()
    yield "CPU", f"{torch.cpu.get_capabilities().get('cpu_name')}, {torch.get_num_threads()} thread(s)"
    if hasattr(os, "sysconf"):
        yield "memory", f"{os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE') / 2**30:.0f} GB"


def _copy(tensors: Tensors) -> Tensors:
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}


def _outcomes(step: TrainStep, examples: Sequence[Example]) -> dict[str, Tensors]:
    """Make an update. Return its loss, its gradients, and the change in each weight."""
    loss, before = _copy({"loss": step.gradients(examples)}), _copy(step.weights)
    weights: dict[str, Any] = dict(step.model.named_parameters())
    gradients = _copy({name: weight.grad / step.state.loss_scale for name, weight in weights.items()})
    step.update(examples)
    step.synchronize()
    changes = {name: weight - before[name] for name, weight in _copy(step.weights).items()}
    return {"loss": loss, "gradients": gradients, "update": changes}


def _anonymous(message: str) -> str:
    """Return the start of a message on one line, without paths, which may have the user's name in them."""
    message = message.replace(os.path.expanduser("~"), "/home")  # noqa: PTH111
    return " ".join(_PATH.sub("PATH", message).split())[:400]


def check_machine(version: str, device: str | None, precision: str | None, seconds: float) -> bool:
    """Print what each stage finds, and a verdict. Return whether nothing failed."""
    deadline, found = time.monotonic() + seconds, list[Line]()
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        machine = _Machine(Path(scratch), device, precision, compile=False)
        stages = {"hardware": machine.hardware, "training": machine.training, "decoding": machine.decoding}
        stages["compiling"] = lambda: machine.compiled_within(deadline - time.monotonic())
        for subject, text in chain(_system(version), *map(machine.run, stages, stages.values())):
            if text.startswith(_FAILED) and any(text == earlier for _, earlier in found):
                text = f"{_FAILED} in the same way"
            print(f"{subject:<19}{text}", flush=True)
            found.append((subject, text))
    failed = [subject for subject, text in found if text.startswith(_FAILED)]
    proviso = ", but compiling was not checked" if any(text.startswith(_UNFINISHED) for _, text in found) else ""
    verdict = f"{_FAILED}: {', '.join(failed)}" if failed else f"passed{proviso}"
    print(f"{'verdict':<19}{verdict}. In a bug report, paste all of these lines.")
    return not failed


if __name__ == "__main__":
    child = _Machine(Path(sys.argv[1]), **json.loads(sys.argv[2]), compile=None)
    print(json.dumps(list(child.run("compiling", child.compiled))))
