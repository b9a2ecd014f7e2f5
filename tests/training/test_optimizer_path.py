"""The optimizer as an accelerator runs it: few operations, fp16, and no wait for the device."""

import json
import math
from types import SimpleNamespace

import pytest
import torch
from helpers import CPU, MICRO, final_tensors, random_examples, random_model, same_tensors
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from seqsmith.config import build
from seqsmith.config.defaults import CorpusFacts
from seqsmith.distributed.group import ProcessGroup
from seqsmith.distributed.strategies import Strategy
from seqsmith.model.transformer import Transformer
from seqsmith.tasks import resolve, with_task_defaults
from seqsmith.training import optim, step
from seqsmith.training.optim import loss_scale, muon
from seqsmith.training.state import TrainingState
from seqsmith.training.step import TrainStep
from seqsmith.utils.devices import DTYPES


def settings_with(**given):
    return resolve(with_task_defaults(build(given)), CorpusFacts(1000, 1000, 100, 10), "fast")


def assert_one_kernel_serves(arguments):
    """Check what CUDA requires of a list operation. Otherwise it loops over the tensors, or refuses them."""
    lists = [one for one in arguments if isinstance(one, list) and one]
    scalars = [one for one in arguments if isinstance(one, torch.Tensor)]
    assert len({(tensor.dtype, tensor.device) for one in (*lists, scalars) for tensor in one}) == 1
    assert all(tensor.is_contiguous() for one in lists for tensor in one)
    assert all(tensor.ndim == 0 for tensor in scalars)
    for together in zip(*lists, strict=True):
        assert len({tensor.shape for tensor in together[:4]}) == 1  # Adam's fifth list has the counts of updates.


class Operations(TorchDispatchMode):
    """Lists every operation that reaches the dispatcher, except those that return a view of their input."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        name = operation.overloadpacket.__name__
        if name.startswith(("_foreach", "_fused")):
            assert_one_kernel_serves(arguments)
        if not operation.is_view and name != "_unsafe_view":
            self.names.append(name)
        return operation(*arguments, **(options or {}))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("task", ["translation", "lm"])
def test_a_step_of_the_base_preset_is_at_most_80_operations_however_deep_it_is(monkeypatch, task, precision):
    monkeypatch.setattr(optim, "ASYNC_DEVICES", ("meta",))
    monkeypatch.setattr("torch.nn.utils.clip_grad._has_foreach_support", lambda *_: True)  # as on CUDA
    steps = []
    for layers in (2, 6, 12):
        settings = settings_with(task=task, preset="base", **{"model.layers": layers})
        assert settings.optimizer.name == "muon" and settings.optimizer.clip and settings.optimizer.weight_decay
        model = Transformer.on_meta_device(settings.model, 8000, 8000, DTYPES[precision])
        optimizer = optim.Optimizer(model, Strategy(model.device, ProcessGroup()), settings.optimizer)
        for weight in model.parameters():
            weight.grad = torch.empty_like(weight)
        loss, scale = torch.empty(2, device="meta")
        with Operations() as operations:
            optimizer.step(0.01, loss, scale)
        steps.append(operations.names)
    assert steps[0] == steps[1] == steps[2]
    assert len(steps[0]) <= 80


def stepped(dtype=torch.float32, sizes=(1.0, 1e-9, 1.0)):
    """Return how the weights change, and the optimizer's state, after random gradients of these sizes."""
    model, settings = random_model(), settings_with().optimizer
    model.dtype, before = dtype, {name: weight.clone() for name, weight in model.state_dict().items()}
    optimizer = optim.Optimizer(model, Strategy(CPU, ProcessGroup()), settings)
    for size in sizes:
        for weight in model.parameters():
            weight.grad = torch.randn_like(weight) * size
        optimizer.step(0.01, torch.zeros(()), 1.0)
    return {name: weight - before[name] for name, weight in model.state_dict().items()}, optimizer.state


def test_the_size_of_the_stacks_changes_no_result(monkeypatch):
    expected = stepped()
    monkeypatch.setattr(muon, "_CPU_STACK_VALUES", 5 * 32 * 48)
    assert_close(stepped(), expected)


@pytest.mark.parametrize("size", [1e-9, 1.0])
def test_an_accelerator_orthogonalises_in_fp16_and_comes_closer_to_fp32_than_in_bf16(monkeypatch, size):
    exact, _ = stepped(sizes=[size])
    assert_close(stepped(torch.float16, [size])[0], exact, rtol=0, atol=0)  # a CPU stays in fp32
    monkeypatch.setattr(optim, "ASYNC_DEVICES", ("cpu",))
    half, bfloat = (stepped(dtype, [size])[0] for dtype in (torch.float16, torch.bfloat16))
    for name in random_model().hidden_matrices():
        assert 0 < (half[name] - exact[name]).norm() < (bfloat[name] - exact[name]).norm() / 3


@pytest.mark.parametrize("scale", [0.0, 1e-30, 1e-8, 1e10])
@pytest.mark.parametrize("rank", [1, 32])
def test_fp16_has_the_range_for_any_gradient(scale, rank):
    torch.manual_seed(0)
    matrices = torch.randn(2, 32, rank) @ torch.randn(2, rank, 96) * scale
    largest = torch.linalg.matrix_norm(muon.orthogonalise(matrices, torch.float16).float(), 2)
    assert all(0.85 < value < 1.16 if scale > 1e-20 else value < 1e-3 for value in largest)


def overflowing_at(monkeypatch, updates):
    """Make the gradient of these updates infinite."""
    gradients = TrainStep.gradients

    def spoilt(self, examples):
        loss = gradients(self, examples)
        if self.state.step + 1 in updates:
            self.model.embedding.grad.fill_(math.inf)
        return loss

    monkeypatch.setattr(TrainStep, "gradients", spoilt)


def fp16_step(device, **state):
    settings = settings_with(**MICRO | {"precision": "fp16"})
    return TrainStep(settings, (50, 50), torch.device(device), TrainingState({}, [], [0], **state))


def test_the_loss_scale_follows_its_rule_while_the_host_runs_ahead(monkeypatch):
    monkeypatch.setattr(loss_scale, "_WINDOW", 3)
    overflowing_at(monkeypatch, {2, 3, 11})
    expected, results = [32, 16, 8, 8, 8, 16, 16, 16, 32, 32, 16, 16, 16, 32], []
    for asynchronous, lag in (((), 0), (("cpu",), 10)):
        monkeypatch.setattr(optim, "ASYNC_DEVICES", asynchronous)
        train_step, known = fp16_step("cpu", loss_scale=16.0, healthy_streak=5), []
        for _ in expected:
            train_step.update(random_examples([(5, 7)]))
            known.append(train_step.state.loss_scale)
        assert known == ([16] * lag + expected)[: len(expected)]
        train_step.synchronize()
        state = train_step.state
        assert (state.loss_scale, state.healthy_streak, state.skipped) == (32, 3, 3)
        results.append(train_step.training_tensors["updates/embedding"])
    assert results == [11, 11]


def test_an_fp16_run_ahead_of_its_device_resumes_bit_for_bit(train, monkeypatch, tmp_path):
    monkeypatch.setattr(optim, "ASYNC_DEVICES", ("cpu",))
    monkeypatch.setattr(loss_scale, "_WINDOW", 3)
    overflowing_at(monkeypatch, {1, 2, 3})

    def outcome():
        run = train(precision="fp16", steps=10, save_every=5, log_every=10, keep_checkpoints=0)
        state = json.loads((run / "checkpoints" / "last" / "checkpoint.json").read_text())["state"]
        return final_tensors(run), (state["loss_scale"], state["healthy_streak"], state["skipped"])

    tensors, scale = outcome()
    (tmp_path / "run" / "checkpoints" / "step-10").rename(tmp_path / "aside")
    resumed_tensors, resumed_scale = outcome()
    assert scale == resumed_scale == (2.0**14, 7, 3) and same_tensors(tensors, resumed_tensors)


def test_the_host_reads_nothing_from_an_fp16_update_until_ten_more_are_queued(monkeypatch):
    """A tensor on the meta device has no values, so any other read would fail."""
    monkeypatch.setattr(optim, "ASYNC_DEVICES", ("meta",))
    train_step, waits = fp16_step("meta"), []

    def wait(update):
        waits.append((update.step, train_step.state.step))
        return 1.0, 1.0, 1.0

    monkeypatch.setattr(step._Pending, "wait", wait)
    for _ in range(12):
        train_step.update(random_examples([(5, 7)]))
    assert waits == [(1, 11), (2, 12)]


def test_figures_from_a_gpu_are_read_only_after_their_copy_has_arrived(monkeypatch):
    """The stand-ins do what a stream does: they finish the work that was queued before an event when it is awaited."""
    host, queue = torch.zeros(3), []

    def to(device, non_blocking):
        assert non_blocking
        queue.append(lambda: host.fill_(7))
        return host

    def record_event():
        earlier = list(queue)
        return SimpleNamespace(synchronize=lambda: [work() for work in earlier])

    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(record_event=record_event))
    update = step._Pending(1, 1, SimpleNamespace(is_cuda=True, device="cuda", to=to))
    assert not host.any() and update.wait() == [7, 7, 7]
