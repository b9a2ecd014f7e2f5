"""The fast paths against plain PyTorch, in values and in gradients."""

import pytest
import torch
from helpers import CPU, SHAPES, random_examples, random_model
from torch.nn import functional
from torch.testing import assert_close

from seqsmith.model import loss
from seqsmith.model.attention import BinnedAttention
from seqsmith.model.layers import RMSNorm, dropout
from seqsmith.model.packed import Batch, Packed

LENGTHS = [(1, 1), (3, 40), (16, 16), (17, 2), (70, 33), (5, 6), (9, 4), (2, 12), (8, 8)]


def with_gradients(output, inputs):
    torch.manual_seed(3)
    return output, torch.autograd.grad(output, inputs, torch.randn_like(output))


@pytest.mark.parametrize("kind", ["encoder", "causal", "cross"])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("group", [1, 2])
def test_length_groups_match_attention_on_each_sequence(kind, shared, group):
    queries = Packed.of([[0] * q for q, _ in LENGTHS], CPU)
    keys = Packed.of([[0] * k for _, k in LENGTHS], CPU) if kind == "cross" else queries
    inputs = [
        torch.randn(len(side.tokens), heads, 8, requires_grad=True)
        for side, heads in ((queries, 3 * group), (keys, 3), (keys, 3))
    ]
    attend = BinnedAttention(queries, keys, 3 * group, kind == "causal", torch.float32, shared, group=group)
    fast = attend(inputs[0], inputs[1:], 0.0)

    sides = zip(inputs, (queries, keys, keys), strict=True)
    split = [x[: side.lengths.sum()].transpose(0, 1).split(side.lengths.tolist(), 1) for x, side in sides]
    parts = [
        functional.scaled_dot_product_attention(*qkv, is_causal=kind == "causal", enable_gqa=True)
        for qkv in zip(*split, strict=True)
    ]
    plain = torch.cat(parts, 1).transpose(0, 1)
    assert_close(with_gradients(fast[: len(plain)], inputs), with_gradients(plain.contiguous(), inputs))
    assert not fast[len(plain) :].any()


def test_attention_dropout_drops_weights_and_keeps_their_mean():
    packed = Packed.of([[0] * 8] * 800, CPU)
    ones = torch.ones(len(packed.tokens), 1, 4)
    output = BinnedAttention(packed, packed, 1, False, torch.float32, True)(ones, (ones, ones), 0.5)
    assert output.mean() == pytest.approx(1, abs=0.02)
    assert output.var() == pytest.approx(1 / 8, rel=0.1)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2), (torch.float16, 3e-3)])
def test_chunked_loss_matches_cross_entropy(monkeypatch, smoothing, biased, dtype, tolerance):
    monkeypatch.setattr(loss, "CHUNK_ROWS", 48)
    torch.manual_seed(0)
    hidden, weight, bias = (torch.randn(*size).requires_grad_() for size in ((128, 16), (37, 16), (37,)))
    labels, inputs = torch.randint(37, (90,)), [hidden, weight, bias][: 2 + biased]
    bias = bias if biased else None
    fast = loss.cross_entropy(hidden.to(dtype), weight, bias, labels, smoothing)
    logits = functional.linear(hidden[:90], weight, bias)
    plain = functional.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)
    assert_close(fast, plain, rtol=tolerance, atol=0)
    for ours, theirs in zip(*(with_gradients(value, inputs)[1] for value in (fast, plain)), strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()
    values, correct = loss.log_probabilities(hidden, weight, bias, labels)
    assert_close(values, -functional.cross_entropy(logits, labels, reduction="none"))
    assert torch.equal(correct, logits.argmax(-1) == labels)


def test_rms_norm_matches_pytorch():
    norm, x = RMSNorm(16, 1e-3), torch.randn(9, 16)
    torch.nn.init.normal_(norm.weight)
    x[0] = 0
    inputs = [x.requires_grad_(), norm.weight]
    assert_close(
        with_gradients(norm(x), inputs), with_gradients(functional.rms_norm(x, [16], norm.weight, 1e-3), inputs)
    )


def test_dropout_masks_have_the_rate_and_are_independent():
    torch.manual_seed(0)
    first, second = (dropout(torch.ones(2000, 100), 0.3) for _ in range(2))
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.7])
    assert (first == 0).float().mean() == pytest.approx(0.3, abs=0.005)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.09, abs=0.005)
    assert ((first[1:] == 0) & (first[:-1] == 0)).float().mean() == pytest.approx(0.09, abs=0.005)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_batch_is_the_sum_of_its_examples(shape):
    model, examples = random_model(**shape), random_examples(LENGTHS)
    together = model(Batch.of(examples, CPU), 0.1)
    apart = sum(model(Batch.of([example], CPU), 0.1) for example in examples)
    weights = list(model.parameters())
    assert_close(with_gradients(together, weights), with_gradients(apart, weights), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["dropout", "attention_dropout", "ffn_dropout"])
def test_each_dropout_acts_in_training_only(name):
    model, batch = random_model(**{name: 0.5}), Batch.of(random_examples(LENGTHS), CPU)
    assert model(batch) != model(batch)
    assert model.eval()(batch) == random_model()(batch)


@pytest.mark.parametrize("shape", [*SHAPES, {"stacks": "decoder"}, {"preset": "bert-base"}])
def test_nothing_is_left_on_the_cpu_when_the_model_is_elsewhere(shape):
    """The meta device computes nothing, but takes the accelerator's branches and refuses mixed devices."""
    model, examples = random_model(dropout=0.1, attention_dropout=0.1, **shape).to("meta"), random_examples(LENGTHS)
    if model.config.stacks != "encoder-decoder":
        examples = [example._replace(source=None) for example in examples]
    model.dtype = torch.bfloat16
    model(Batch.of(examples, model.device), 0.1).backward()
    assert all(weight.grad.is_meta and weight.grad.dtype == torch.float32 for weight in model.parameters())
