"""CUDA graphs. Without a GPU, a recording of PyTorch's operations stands in for a graph."""

import numpy as np
import pytest
import torch
from helpers import CPU, MICRO, random_examples, random_model
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from seqsmith.config import build
from seqsmith.config.defaults import CorpusFacts
from seqsmith.model import attention, loss, transformer
from seqsmith.model.packed import Batch
from seqsmith.tasks import resolve, with_task_defaults
from seqsmith.training import graphs, step
from seqsmith.training.state import TrainingState
from seqsmith.utils import UserError, log
from seqsmith.utils.sequences import Example

# All but the third are padded to one shape.
BATCHES = [[(7, 9), (20, 3)], [(12, 30), (5, 4), (9, 2)], [(70, 9), (3, 40)], [(8, 8), (6, 21)]]


class MaskedAttention:
    """Attention that reads the sequences' offsets from their tensors as it runs, as the flash kernel does."""

    def __init__(self, queries, keys, causal):
        self._offsets, self._causal = [attention._offsets_and_max_length(side)[0] for side in (queries, keys)], causal

    def __call__(self, query, keys_values, rate):
        rows = [torch.arange(len(side)) for side in (query, keys_values[0])]
        owners = [torch.bucketize(*pair, right=True) for pair in zip(rows, self._offsets, strict=True)]
        seen = owners[0][:, None] == owners[1]
        heads_first = (tensor.transpose(0, 1) for tensor in (query, *keys_values))
        mask = seen.tril() if self._causal else seen
        return functional.scaled_dot_product_attention(*heads_first, mask).transpose(0, 1)


class Recording(TorchDispatchMode):
    """Like a graph, it replays the same operations on the same memory, and runs none of the Python around them."""

    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        assert operation.overloadpacket.__name__ not in ("_local_scalar_dense", "lift_fresh"), "it involves the host"
        result = operation(*arguments, **(options or {}))
        if not operation.is_view:
            self._calls.append((operation, arguments, options or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for operation, arguments, options, result in self._calls:
            for old, new in zip(tree_leaves(result), tree_leaves(operation(*arguments, **options)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def record(work, shared):
    with Recording() as recording:
        outputs = work()
    return lambda: recording.replay() or outputs


def as_on_a_gpu(model):
    model.chunk_loss = lambda *arguments: loss.chunk_loss(*arguments)  # and not the CPU's own form
    return model


@pytest.fixture
def warnings(monkeypatch):
    """Put the stand-ins in place, and return the list of warnings."""
    said = []
    monkeypatch.setattr(log, "warning", said.append)
    monkeypatch.setattr(transformer, "has_varlen", lambda *_: True)
    monkeypatch.setattr(transformer, "VarlenAttention", MaskedAttention)
    monkeypatch.setattr(transformer, "dropout", functional.dropout)
    monkeypatch.setattr(graphs, "_capture", record)
    return said


def trained(monkeypatch, graphed, **changes):
    monkeypatch.setattr(step, "uses_graphs", lambda *_: graphed)
    given = MICRO | {"model.dropout": 0, "optimizer.name": "adamw", "optimizer.eps": 1e-4} | changes
    settings = resolve(with_task_defaults(build(given)), CorpusFacts(1000, 1000, 100, 10), "fast")
    train_step = step.TrainStep(settings, (50, 50), CPU, TrainingState({}, [], [0]))
    as_on_a_gpu(train_step.model)
    for lengths in BATCHES:
        train_step.update(random_examples(lengths))
    train_step.synchronize()
    return train_step.weights | train_step.training_tensors | {"loss": torch.tensor(train_step.state.interval_loss)}


@pytest.mark.parametrize("stacks", ["encoder-decoder", "decoder", "encoder"])
def test_padding_changes_no_gradient(warnings, stacks):
    model, examples = as_on_a_gpu(random_model(stacks=stacks)), random_examples([(7, 9), (70, 3), (2, 21), (5, 5)])
    if stacks != "encoder-decoder":
        examples = [example._replace(source=None) for example in examples]
    if stacks == "encoder":
        examples = [example._replace(labels=example.labels[:2], rows=np.array([0, 2])) for example in examples]
    totals = [model(batch, 0.1) for batch in (graphs.padded(examples, CPU), Batch.of(examples, CPU))]
    ours, theirs = ([total, *torch.autograd.grad(total, list(model.parameters()))] for total in totals)
    assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def test_padded_sequences_are_what_the_flash_kernel_requires():
    random = np.random.default_rng(0)
    for _ in range(300):
        lengths = random.integers(1, random.choice([2, 65, 600], 2), (random.integers(1, 70), 2))
        examples = [Example([5] * source, [5] * target, [5] * target) for source, target in lengths]
        batch = graphs.padded(examples, CPU)
        assert len(batch.source.bounds[0]) == len(batch.target.bounds[0])
        for side, real in zip((batch.source, batch.target), lengths.T, strict=True):
            offsets, longest = side.bounds
            assert offsets.dtype == torch.int32 and (offsets[0], offsets[-1]) == (0, len(side.tokens))
            assert offsets.diff()[: len(real)].tolist() == real.tolist()
            assert 0 < offsets.diff().min() <= offsets.diff().max() <= longest


def test_replayed_updates_are_ordinary_updates(warnings, monkeypatch):
    captures = []
    monkeypatch.setattr(graphs, "_capture", lambda *arguments: captures.append(1) or record(*arguments))
    assert_close(trained(monkeypatch, True), trained(monkeypatch, False), rtol=1e-4, atol=1e-5)
    assert len(captures) == 2 and not warnings


def test_dropout_follows_the_step_and_its_schedule_whichever_shapes_have_graphs(warnings, monkeypatch):
    changes = {"model.dropout": 0.3, "schedule.dropout_steps": [3], "schedule.dropout": [0.1]}
    replayed = trained(monkeypatch, True, **changes)
    monkeypatch.setattr(graphs, "_MOST_GRAPHS", 0)
    assert_close(replayed, trained(monkeypatch, True, **changes), rtol=0, atol=0)
    assert not warnings


def failing(work, shared):
    work()
    raise RuntimeError("CUDA error: operation not permitted when stream is capturing\nand much advice")


def with_fixed_inputs(work, shared):
    outputs = work()
    return lambda: outputs


def with_a_fixed_seed(work, shared):
    seed, replay = torch.initial_seed(), record(work, shared)
    return lambda: torch.manual_seed(seed) and replay()


def with_one_wrong_gradient(work, shared):
    replay = record(work, shared)
    return lambda: [tensor * (torch.nan if index == 5 else 1) for index, tensor in enumerate(replay())]


@pytest.mark.parametrize("capture", [failing, with_fixed_inputs, with_a_fixed_seed, with_one_wrong_gradient])
def test_a_bad_graph_costs_one_line_and_changes_nothing(warnings, monkeypatch, capture):
    monkeypatch.setattr(graphs, "_capture", capture)
    ours, theirs = (trained(monkeypatch, graphed, **{"model.dropout": 0.1}) for graphed in (True, False))
    assert_close(ours, theirs, rtol=0, atol=0)
    assert len(warnings) == 1 and "without CUDA graphs" in warnings[0] and "\n" not in warnings[0]


def test_large_passes_are_not_captured(warnings, monkeypatch):
    monkeypatch.setattr(graphs, "_capture", failing)
    monkeypatch.setattr(graphs, "MOST_WORK", 10**5)
    trained(monkeypatch, True)
    assert not warnings


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("compile", [False, True])
def test_a_gpu_accepts_its_graphs(train, monkeypatch, compile):
    if not transformer.has_varlen(torch.device("cuda"), torch.bfloat16, 32):
        pytest.skip("needs flash attention")
    captures, capture = [], graphs._capture
    monkeypatch.setattr(graphs, "_capture", lambda *arguments: captures.append(1) or capture(*arguments))
    run = train(device="cuda", precision="bf16", compile=compile, cuda_graphs=True, steps=30, **{"model.dropout": 0.1})
    assert captures and "without CUDA graphs" not in (run / "train.log").read_text()


@pytest.mark.parametrize(
    ("version", "given", "used"),
    [
        ("2.14.1", {}, True),
        ("2.13.0", {}, False),
        ("2.13.0", {"cuda_graphs": True}, True),
        ("2.14.1", {"cuda_graphs": False}, False),
        ("2.14.1", {"recompute": True}, False),
        ("2.14.1", {"processes": 2}, False),
    ],
)
def test_when_graphs_are_used(monkeypatch, version, given, used):
    monkeypatch.setattr(graphs, "has_varlen", lambda *_: True)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    request = with_task_defaults(build(MICRO | {"processes": 1} | given))
    assert graphs.uses_graphs(resolve(request, CorpusFacts(1000, 1000, 100, 10), "fast"), CPU) == used


def test_graphs_that_are_asked_for_in_vain_are_refused(train):
    with pytest.raises(UserError, match="--cuda-graphs needs"):
        train(cuda_graphs=True, device="cpu")


def test_graphs_are_refused_for_updates_of_several_passes(train, monkeypatch):
    monkeypatch.setattr(graphs, "has_varlen", lambda *_: True)
    with pytest.raises(UserError, match="more than 64 tokens"):
        train(cuda_graphs=True, device="cpu", micro_batch_tokens=64)
