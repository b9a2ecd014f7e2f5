"""Our weights, in the stock classes of transformers and CTranslate2, compute what we compute."""

import re

import ctranslate2
import numpy as np
import pytest
import torch
import transformers
from helpers import CPU, random_examples, random_model
from tokenizers import Tokenizer, models
from torch.testing import assert_close

from seqsmith.model.packed import Batch
from seqsmith.model.positions import sinusoids

EXAMPLES = random_examples([(7, 9), (40, 3), (2, 21)])
PAD, BOS, EOS = 0, 2, 3


def our_logits(model):
    hidden = model.hidden(Batch.of(EXAMPLES, CPU))
    logits = torch.nn.functional.linear(hidden, *model.output_layer(hidden.dtype))
    return logits[: sum(len(example.labels) for example in EXAMPLES)]


def their_logits(stock, start=BOS):
    inputs = [(torch.tensor([source]), torch.tensor([[start, *target[1:]]])) for source, target, _ in EXAMPLES]
    return torch.cat([stock.eval()(input_ids=source, decoder_input_ids=target).logits[0] for source, target in inputs])


def renamed(model, rules):
    weights = {}
    for name, weight in model.state_dict().items():
        for old, new in rules:
            name = re.sub(old, new, name)
        weights[name] = weight
    return weights


def as_t5gemma(model):
    shape, head = model.shape, model.shape.width // model.shape.heads
    stack = {
        "vocab_size": len(model.embedding),
        "hidden_size": shape.width,
        "intermediate_size": shape.ffn,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.heads,
        "head_dim": head,
        "query_pre_attn_scalar": head,
        "hidden_activation": shape.activation,
        "rms_norm_eps": shape.norm_eps,
        "layer_types": ["full_attention"] * shape.layers,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
        "pad_token_id": PAD,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    config = transformers.T5GemmaConfig(encoder=dict(stack), decoder=dict(stack), vocab_size=stack["vocab_size"])
    weights = renamed(
        model,
        [
            (r"^(en|de)coder", r"model.\1coder"),
            ("blocks", "layers"),
            (r"(self|cross)_attention", r"\1_attn"),
            (r"(\w+_attn|feed_forward)\.norm", r"pre_\1_layernorm"),
            (r"(\w+_attn|feed_forward)\.output_norm", r"post_\1_layernorm"),
            ("_feed_forward_", "_feedforward_"),
            (r"feed_forward\.output", "mlp.down_proj"),
            (r"feed_forward\.(up|gate)", r"mlp.\1_proj"),
            (r"attn\.(q|k|v|o)[a-z]+", r"attn.\1_proj"),
        ],
    )
    weights = {name: weight - 1 if "norm" in name else weight for name, weight in weights.items()}  # Gemma adds 1
    embedding = weights.pop("embedding")
    for name in ("model.encoder.embed_tokens", "model.decoder.embed_tokens", "lm_head.out_proj"):
        weights[f"{name}.weight"] = embedding
    stock = transformers.T5GemmaForConditionalGeneration(config)
    stock.load_state_dict(weights, strict=True)
    return stock


@torch.no_grad()
def test_the_default_architecture_is_t5gemma():
    model = random_model("small")
    assert_close(our_logits(model), their_logits(as_t5gemma(model)), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_ctranslate2_converts_the_default_architecture(tmp_path):
    model = random_model("small")
    pieces = ["<pad>", "<unk>", "<s>", "</s>", *(f"w{token}" for token in range(4, len(model.embedding)))]
    words = Tokenizer(models.WordLevel({piece: token for token, piece in enumerate(pieces)}, "<unk>"))
    roles = dict(zip(("pad_token", "unk_token", "bos_token", "eos_token"), pieces, strict=False))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **roles).save_pretrained(tmp_path / "hf")
    as_t5gemma(model).save_pretrained(tmp_path / "hf")
    ctranslate2.converters.TransformersConverter(str(tmp_path / "hf")).convert(str(tmp_path / "ct2"))

    sources, targets = ([[pieces[token] for token in example[side]] for example in EXAMPLES] for side in (0, 2))
    results = ctranslate2.Translator(str(tmp_path / "ct2"), compute_type="float32").score_batch(sources, targets)
    theirs = np.concatenate([result.log_probs[:-1] for result in results])  # it appends EOS
    assert model.log_probabilities(Batch.of(EXAMPLES, CPU))[0].numpy() == pytest.approx(theirs, abs=1e-3)


@torch.no_grad()
@pytest.mark.parametrize("place", ["post", "pre"])
def test_the_classic_shapes_are_marian_and_pegasus(place):
    """Marian's start from a zero vector is, in transformers, a start from a padding row of zeros."""
    positions = "sinusoidal-marian" if place == "post" else "sinusoidal"
    model = random_model("marian-base", norm_place=place, norm_eps=1e-5, positions=positions)
    model.embedding[PAD] = 0
    family = "Marian" if place == "post" else "Pegasus"
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
    config = getattr(transformers, f"{family}Config")(
        **{f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()},
        vocab_size=50,
        d_model=32,
        max_position_embeddings=64,
        scale_embedding=True,
        activation_function="swish",
        pad_token_id=PAD,
        decoder_start_token_id=PAD,
    )
    stock = (transformers.MarianMTModel if place == "post" else transformers.PegasusForConditionalGeneration)(config)
    weights = renamed(
        model,
        [
            (r"^(en|de)coder", r"model.\1coder"),
            (r"coder\.norm", "coder.layer_norm"),
            ("blocks", "layers"),
            ("self_attention", "self_attn"),
            ("cross_attention", "encoder_attn"),
            (r"attn\.norm", "attn_layer_norm"),
            (r"attn\.(q|k|v|out)[a-z]+", r"attn.\1_proj"),
            (r"feed_forward\.norm", "final_layer_norm"),
            (r"feed_forward\.up", "fc1"),
            (r"feed_forward\.output", "fc2"),
            ("^embedding", "model.shared.weight"),
        ],
    )
    weights["final_logits_bias"] = weights.pop("output_bias")[None]
    assert not stock.load_state_dict(weights, strict=False).unexpected_keys
    if place == "post":  # Marian's own table is not the one that transformers builds
        angles = np.arange(64)[:, None] * 10_000.0 ** (-np.arange(16) / 15)
        table = torch.tensor(np.hstack([np.sin(angles), np.cos(angles)]), dtype=torch.float32)
        assert_close(sinusoids(torch.arange(64), 32, marian=True), table)
        for stack in (stock.model.encoder, stock.model.decoder):
            stack.embed_positions.weight.copy_(table)
    assert_close(our_logits(model), their_logits(stock, start=PAD), rtol=1e-4, atol=1e-4)
