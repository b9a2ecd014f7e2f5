"""The forms that an accelerator computes in, against the CPU's."""

import pytest
import torch
from flash import as_on_a_gpu
from helpers import CPU, random_examples, random_model
from torch.nn import functional
from torch.testing import assert_close

from seqsmith.model import layers, loss
from seqsmith.model.attention import attention
from seqsmith.model.build import Placement, build_model
from seqsmith.model.packed import Batch

BATCH = Batch.of(random_examples([(7, 9), (70, 3), (2, 121)]), CPU)
SHAPES = [{"preset": "marian-base"}, {"heads": 4, "kv_heads": 2, "bias": True}, {}]


def gradients(model):
    model.zero_grad()
    (total := model(BATCH, 0.1)).backward()
    return {"loss": total} | {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.parametrize("shape", SHAPES)
def test_flash_attention_joint_products_and_the_plain_loss_agree_with_the_cpu_path(shape):
    model = random_model(**shape)
    model.encoder.blocks[0].self_attention.key.requires_grad_(False)
    expected = gradients(model)
    model.chunk_loss = lambda *arguments: loss.chunk_loss(*arguments)
    with as_on_a_gpu():
        assert_close(gradients(model), expected, rtol=1e-3, atol=1e-4)


def test_flash_attention_drops_weights_in_training_only():
    model = random_model(attention_dropout=0.5)
    with as_on_a_gpu():
        assert model(BATCH) != model(BATCH)
        assert model.eval()(BATCH) == random_model()(BATCH)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_model_for_inference_joins_its_weights_once_and_keeps_their_names(shape, monkeypatch):
    original = random_model(**shape).eval()
    expected, weights = original.hidden(BATCH), original.state_dict()
    monkeypatch.setattr(layers, "_SEPARATE_PRODUCTS", ())
    model = build_model(original.config, (50, 50), torch.float32, Placement(CPU), weights)
    monkeypatch.delattr(layers.JointProjection, "_joined")
    assert_close(model.hidden(BATCH), expected, rtol=1e-4, atol=1e-4)
    assert_close(model.state_dict(), weights, rtol=0, atol=0)
    sublayer = model.encoder.blocks[0].self_attention
    assert sublayer.query.weight.untyped_storage().data_ptr() == sublayer.value.weight.untyped_storage().data_ptr()


def test_an_accelerator_makes_four_products_in_an_encoder_block_and_seven_in_a_decoder_block(monkeypatch):
    products, linear, model = [], functional.linear, random_model(layers=1).to("meta")
    monkeypatch.setattr(functional, "linear", lambda *arguments: products.append(1) or linear(*arguments))
    model.hidden(Batch.of(random_examples([(7, 9)]), model.device))
    assert len(products) == 4 + 7


def test_padded_attention_rules_out_cudnn_for_itself_only(monkeypatch):
    allowed, tensor = [], torch.empty(1, 1, 1, device="meta")

    def kernel(query, *_):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return query

    monkeypatch.setattr(functional, "scaled_dot_product_attention", kernel)
    attention(tensor, tensor, tensor, tensor)
    assert allowed == [False] and torch.backends.cuda.cudnn_sdp_enabled()


def test_an_outlier_feature_does_not_overflow_the_loss_in_fp16():
    torch.manual_seed(0)
    hidden, weight = torch.randn(1024, 8), torch.randn(20, 8) / 3
    hidden[:, 0], weight[:, 0] = 400, 0
    labels = torch.randint(20, (1024,)) * (torch.arange(1024) % 2)  # Half of them are one token.
    weight.requires_grad_()
    (ours,) = torch.autograd.grad(loss.cross_entropy(hidden.half(), weight, None, labels, 0.1), weight)
    plain = functional.cross_entropy(hidden @ weight.T, labels, reduction="sum", label_smoothing=0.1)
    (theirs,) = torch.autograd.grad(plain, weight)
    assert theirs.abs().max() > torch.finfo(torch.float16).max
    assert ((ours - theirs).norm(dim=0) < 3e-3 * theirs.norm(dim=0)).all()
