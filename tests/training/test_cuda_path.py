"""The CUDA path. With a GPU it is run; without one, its logic is run on stand-ins and the meta device."""

from itertools import pairwise

import pytest
import torch
from helpers import MICRO, figures, final_tensors, random_examples, random_model, records
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from torch.nn.attention import varlen
from torch.testing import assert_close

import seqsmith
from seqsmith.config import build
from seqsmith.config.defaults import CorpusFacts
from seqsmith.model import loss, transformer
from seqsmith.model.build import Placement, build_model
from seqsmith.model.packed import Batch
from seqsmith.tasks import resolve, with_task_defaults
from seqsmith.training import optim as optimizer
from seqsmith.training.state import TrainingState
from seqsmith.training.step import TrainStep

gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
BATCHES = [[(7, 9), (70, 3), (2, 121)], [(100, 90), (33, 60), (5, 64), (9, 2), (60, 70)], [(200, 100), (150, 31)]]


def gradients(model, lengths):
    model.zero_grad()
    total = model(Batch.of(random_examples(lengths), model.device), 0.1)
    total.backward()
    return {"loss": total.detach().cpu()} | {name: weight.grad.cpu() for name, weight in model.named_parameters()}


def kernel(query, key, value, query_offsets, key_offsets, longest_query, longest_key, *, window_size):
    """What flash attention is documented to do, with what it requires."""
    assert query_offsets.dtype == torch.int32 and (query_offsets[-1], key_offsets[-1]) == (len(query), len(key))
    outputs = []
    for (a, b), (c, d) in zip(pairwise(query_offsets.tolist()), pairwise(key_offsets.tolist()), strict=True):
        assert 0 < b - a <= longest_query and 0 < d - c <= longest_key
        heads_first = (tensor.transpose(0, 1) for tensor in (query[a:b], key[c:d], value[c:d]))
        outputs.append(functional.scaled_dot_product_attention(*heads_first, is_causal=window_size == (-1, 0)))
    return torch.cat(outputs, 1).transpose(0, 1)


def test_variable_length_attention_and_the_plain_loss_agree_with_the_cpu_path(monkeypatch):
    model = random_model("marian-base")
    expected = gradients(model, BATCHES[0])
    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    monkeypatch.setattr(transformer, "has_varlen", lambda *_: True)
    model.chunk_loss = lambda *arguments: loss.chunk_loss(*arguments)
    assert_close(gradients(model, BATCHES[0]), expected, rtol=1e-3, atol=1e-4)


def learner_on(device, **changes):
    settings = resolve(with_task_defaults(build(MICRO | changes)), CorpusFacts(1000, 1000, 100, 10), accelerated=True)
    return TrainStep(settings, (50, 50), torch.device(device), TrainingState({}, [], [0]))


def test_an_update_reads_nothing_back_from_the_device(monkeypatch):
    """A tensor on the meta device has no values, so reading one, which on a GPU would be a wait, fails."""
    monkeypatch.setattr(transformer, "has_varlen", lambda *_: True)
    monkeypatch.setattr(optimizer, "ASYNC_DEVICES", ("meta",))
    learner = learner_on("meta", precision="bf16", weight_smoothing=0.1)
    learner.update(random_examples(BATCHES[0]))
    assert learner.state.step == 1
    with pytest.raises(NotImplementedError, match="meta"):
        learner.synchronize()


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of PyTorch, but no GPU")
def test_the_forward_pass_traces_on_fake_cuda_tensors(monkeypatch):
    """They refuse to be mixed with the host's, as real ones do."""
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: self)
    shape, examples, cuda = (
        random_model("small", dropout=0.1).config,
        random_examples(BATCHES[0]),
        torch.device("cuda:0"),
    )
    for flash, dtype in ((True, torch.bfloat16), (False, torch.float16)):
        monkeypatch.setattr(transformer, "has_varlen", lambda *_, flash=flash: flash)
        with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
            with cuda:
                model = transformer.Transformer(shape, 50, dtype)
            assert model(Batch.of(examples, cuda), 0.1).device == cuda


def test_skipping_by_tensors_is_skipping(monkeypatch):
    results = []
    for queued_on in ((), ("cpu",)):
        monkeypatch.setattr(optimizer, "ASYNC_DEVICES", queued_on)
        learner = learner_on("cpu")
        for step, lengths in enumerate(BATCHES):
            hook = learner.model.encoder.blocks[0].feed_forward.up.weight.register_hook(
                lambda grad, step=step: grad / (step != 1)
            )
            learner.update(random_examples(lengths))
            hook.remove()
        assert learner.state.skipped == 1
        results.append(learner.weights | learner.training_tensors)
    assert_close(*results, rtol=0, atol=0)


def test_compiled_blocks_serve_every_batch(monkeypatch):
    graphs, compile_ = [], torch.compile

    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda work, **options: compile_(work, backend=counting, fullgraph=True, **options)
    )
    monkeypatch.setattr(transformer, "has_varlen", lambda *_: True)
    meta, model = torch.device("meta"), random_model("small", dropout=0.1)
    model = build_model(model.config, (50, 50), torch.bfloat16, Placement(meta), training=True, compile=True)
    counts = []
    for lengths in BATCHES:
        model(Batch.of(random_examples(lengths), meta), 0.1).backward()
        counts.append(len(graphs))
    assert counts == [3, 3, 3]  # an encoder's block, a decoder's and the loss


@gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_gpu_gets_the_cpus_gradients(dtype):
    model = random_model("small")
    expected = gradients(model, BATCHES[1])
    model.dtype = dtype
    for name, grad in gradients(model.to("cuda"), BATCHES[1]).items():
        assert (grad - expected[name]).norm() < (1e-3 if dtype == torch.float32 else 0.1) * expected[name].norm(), name


@gpu
@pytest.mark.parametrize(
    ("task", "changes"),
    [
        ("translation", {"precision": None}),
        ("lm", {"precision": "fp16", "compile": False}),
        ("denoising", {"precision": None, "model.attention_dropout": 0.1, "optimizer.name": "adamw"}),
        ("mlm", {"precision": None, "unit": "line", "compile": False, "recompute": True}),
    ],
)
def test_a_gpu_learns_and_the_run_moves_to_a_cpu(train, task, changes):
    run = train(task=task, device="cuda", steps=60, valid_every=10, **changes)
    losses = [record["loss"] for record in records(run, "valid")]
    assert losses[-1] < 0.9 * losses[0] and all(tensor.isfinite().all() for tensor in final_tensors(run).values())
    if task in ("lm", "mlm"):
        here, there = (seqsmith.load(run, device).score(["The dog sees the cat."]) for device in ("cpu", "cuda"))
        assert here == pytest.approx(there, rel=0.05)
    assert records(seqsmith.train(out=run, steps=62, device="cpu"), "train")[-1]["step"] == 62


@gpu
def test_an_update_on_a_gpu_never_waits_for_it(train, monkeypatch):
    update = TrainStep.update

    def strict(self, examples):
        torch.cuda.set_sync_debug_mode("error" if 1 < self.state.step < 6 else "default")
        try:
            update(self, examples)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(TrainStep, "update", strict)
    train(device="cuda", precision="bf16", compile=False, steps=8, log_every=8)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two NVIDIA GPUs")
@pytest.mark.parametrize("parallel", ["data", "fsdp", "tensor"])
def test_two_gpus_agree_with_one(train, parallel):
    runs = train("one", device="cuda"), train("two", device="cuda", processes=2, parallel=parallel)
    assert_close(*(figures(run, "valid") for run in runs), rtol=1e-2, atol=0)
