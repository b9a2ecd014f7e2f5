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

from seqsmith.data.example import Example
from seqsmith.formats.huggingface import bart_settings
from seqsmith.model.packed import Batch
from seqsmith.model.positions import sinusoids
from seqsmith.settings.reading import build

EXAMPLES = random_examples([(7, 9), (40, 3), (2, 21)])
PAD, BOS, EOS = 0, 2, 3
PIECES = ["<pad>", "<unk>", "<s>", "</s>", *(f"w{token}" for token in range(4, 50))]


def our_logits(model):
    hidden = model.hidden(Batch.of(EXAMPLES, CPU))
    logits = torch.nn.functional.linear(hidden, *model.output_layer(hidden.dtype))
    return logits[: sum(len(example.labels) for example in EXAMPLES)]


def their_logits(stock, start=BOS):
    inputs = [(torch.tensor([source]), torch.tensor([[start, *target[1:]]])) for source, target, *_ in EXAMPLES]
    return torch.cat([stock.eval()(input_ids=source, decoder_input_ids=target).logits[0] for source, target in inputs])


def renamed(model, rules):
    weights = {}
    for name, weight in model.state_dict().items():
        for old, new in rules:
            name = re.sub(old, new, name)
        weights[name] = weight
    return weights


def gemma_config(model):
    shape, head = model.shape, model.shape.width // model.shape.heads
    return {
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


def gemma_weights(model, rules):
    common = [
        ("blocks", "layers"),
        (r"(self|cross)_attention", r"\1_attn"),
        (r"(\w+_attn|feed_forward)\.norm", r"pre_\1_layernorm"),
        (r"(\w+_attn|feed_forward)\.output_norm", r"post_\1_layernorm"),
        ("_feed_forward_", "_feedforward_"),
        (r"feed_forward\.output", "mlp.down_proj"),
        (r"feed_forward\.(up|gate)", r"mlp.\1_proj"),
        (r"attn\.(q|k|v|o)[a-z]+", r"attn.\1_proj"),
    ]
    weights = renamed(model, common + rules)
    del weights["embedding"]
    return {name: weight - 1 if "norm" in name else weight for name, weight in weights.items()}  # Gemma adds 1


def as_t5gemma(model):
    config = transformers.T5GemmaConfig(encoder=gemma_config(model), decoder=gemma_config(model), vocab_size=50)
    stock = transformers.T5GemmaForConditionalGeneration(config)
    tables = (
        f"{name}.weight" for name in ("model.encoder.embed_tokens", "model.decoder.embed_tokens", "lm_head.out_proj")
    )
    weights = gemma_weights(model, [(r"^(en|de)coder", r"model.\1coder")])
    stock.load_state_dict(weights | dict.fromkeys(tables, model.embedding), strict=True)
    return stock


def as_gemma2(model):
    stock = transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**gemma_config(model)))
    weights = gemma_weights(
        model, [("^decoder", "model"), ("pre_self_attn", "input"), ("post_self_attn", "post_attention")]
    )
    stock.load_state_dict(weights | dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), model.embedding))
    return stock


def converted(stock, folder):
    words = Tokenizer(models.WordLevel({piece: token for token, piece in enumerate(PIECES)}, "<unk>"))
    roles = dict(zip(("pad_token", "unk_token", "bos_token", "eos_token"), PIECES, strict=False))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **roles).save_pretrained(folder / "hf")
    stock.save_pretrained(folder / "hf")
    return ctranslate2.converters.TransformersConverter(str(folder / "hf")).convert(str(folder / "ct2"))


@torch.no_grad()
def test_the_default_architecture_is_t5gemma():
    model = random_model("small")
    assert_close(our_logits(model), their_logits(as_t5gemma(model)), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_ctranslate2_converts_the_default_architecture(tmp_path):
    model = random_model("small")
    sources, targets = ([[PIECES[token] for token in example[side]] for example in EXAMPLES] for side in (0, 2))
    results = ctranslate2.Translator(converted(as_t5gemma(model), tmp_path)).score_batch(sources, targets)
    theirs = np.concatenate([result.log_probs[:-1] for result in results])  # it appends EOS
    assert model.log_probabilities(Batch.of(EXAMPLES, CPU))[0].numpy() == pytest.approx(theirs, abs=1e-3)


@torch.no_grad()
def test_the_default_language_model_is_gemma2_in_both(tmp_path):
    model, text = random_model("small", stacks="decoder"), [BOS, *EXAMPLES[2].labels]
    ours = model.log_probabilities(Batch.of([Example(None, text[:-1], text[1:])], CPU))[0]
    stock = as_gemma2(model).eval()
    assert_close(ours, stock(torch.tensor([text])).logits[0].log_softmax(-1)[range(len(ours)), text[1:]])
    (result,) = ctranslate2.Generator(converted(stock, tmp_path)).score_batch([[PIECES[token] for token in text]])
    assert ours.numpy() == pytest.approx(result.log_probs, abs=1e-3)


def classic_config(family, **changes):
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
    return getattr(transformers, f"{family}Config")(
        **{f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()}
        | {"vocab_size": 50, "d_model": 32, "max_position_embeddings": 64, "pad_token_id": PAD}
        | changes,
    )


def classic_weights(model):
    return renamed(
        model,
        [
            (r"^(en|de)coder", r"model.\1coder"),
            (r"coder\.norm", "coder.layer_norm"),
            ("embedding_norm", "layernorm_embedding"),
            ("position_embedding", "embed_positions.weight"),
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


@torch.no_grad()
def test_a_bart_config_gives_bart(tmp_path):
    config = classic_config("Bart", decoder_layers=1)
    config.to_json_file(tmp_path / "config.json")
    shape = build(bart_settings(tmp_path / "config.json")).model.model_dump(exclude_unset=True)
    model, stock = random_model("bart-base", **shape).eval(), transformers.BartForConditionalGeneration(config)
    weights = {  # BART's positions start at row 2
        name: torch.nn.functional.pad(weight, (0, 0, 2, 0)) if "positions" in name else weight
        for name, weight in classic_weights(model).items()
    }
    assert not stock.load_state_dict(weights, strict=False).unexpected_keys
    assert_close(our_logits(model), their_logits(stock), rtol=1e-4, atol=1e-4)


def test_interleaved_sinusoids_alternate_the_two_halves():
    halves, interleaved = (sinusoids(torch.arange(9), 8, kind) for kind in ("sinusoidal", "sinusoidal-interleaved"))
    assert torch.equal(interleaved, halves[:, [0, 4, 1, 5, 2, 6, 3, 7]])


@torch.no_grad()
@pytest.mark.parametrize("place", ["post", "pre"])
def test_the_classic_shapes_are_marian_and_pegasus(place):
    """Marian's start from a zero vector is, in transformers, a start from a padding row of zeros."""
    positions = "sinusoidal-marian" if place == "post" else "sinusoidal"
    model = random_model("marian-base", norm_place=place, norm_eps=1e-5, positions=positions)
    model.embedding[PAD] = 0
    family = "Marian" if place == "post" else "Pegasus"
    config = classic_config(family, scale_embedding=True, activation_function="swish", decoder_start_token_id=PAD)
    stock = (transformers.MarianMTModel if place == "post" else transformers.PegasusForConditionalGeneration)(config)
    weights = classic_weights(model)
    weights["final_logits_bias"] = weights.pop("output_bias")[None]
    assert not stock.load_state_dict(weights, strict=False).unexpected_keys
    if place == "post":  # Marian's own table is not the one that transformers builds
        angles = np.arange(64)[:, None] * 10_000.0 ** (-np.arange(16) / 15)
        table = torch.tensor(np.hstack([np.sin(angles), np.cos(angles)]), dtype=torch.float32)
        assert_close(sinusoids(torch.arange(64), 32, "sinusoidal-marian"), table)
        for stack in (stock.model.encoder, stock.model.decoder):
            stack.embed_positions.weight.copy_(table)
    assert_close(our_logits(model), their_logits(stock, start=PAD), rtol=1e-4, atol=1e-4)


def encoder_logits(model, tokens):
    hidden = model.hidden(Batch.of([Example(None, tokens, tokens)], CPU))[: len(tokens)]
    return hidden, torch.nn.functional.linear(hidden, *model.output_layer(hidden.dtype))


@torch.no_grad()
def test_the_default_masked_language_model_is_eurobert_and_fits_ctranslate2(tmp_path):
    model, tokens = random_model("small", stacks="encoder"), EXAMPLES[1].source
    hidden, logits = encoder_logits(model, tokens)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS, "mask_token_id": 4}
    config = transformers.EuroBertConfig(vocab_size=50, hidden_act="gelu", rms_norm_eps=1e-6, **sizes, **ids)
    rules = [("^encoder", "model"), ("pre_self_attn", "input"), ("pre_feedforward", "post_attention")]
    weights = {name: weight + ("norm" in name) for name, weight in gemma_weights(model, rules).items()}
    weights |= {"model.embed_tokens.weight": model.embedding * 32**0.5, "lm_head.weight": model.embedding}
    stock = transformers.EuroBertForMaskedLM(config).eval()
    stock.load_state_dict(weights)
    assert_close(logits, stock(torch.tensor([tokens])).logits[0], rtol=1e-4, atol=1e-4)

    shape = {"ffn_glu": True, "rms_norm": True, "rotary_dim": 0, "rotary_interleave": False}
    encoder = ctranslate2.specs.TransformerEncoderSpec(2, 2, activation=ctranslate2.specs.Activation.GELU, **shape)
    encoder.embeddings[0].weight, encoder.layer_norm.gamma = model.embedding, model.encoder.norm.weight
    for layer, block in zip(encoder.layer, model.encoder.blocks, strict=True):
        ours, theirs, ffn = block.self_attention, layer.self_attention, block.feed_forward
        theirs.linear[0].weight = torch.cat([ours.query.weight, ours.key.weight, ours.value.weight])
        theirs.linear[1].weight, theirs.layer_norm.gamma = ours.output.weight, ours.norm.weight
        layer.ffn.linear_0.weight, layer.ffn.linear_0_noact.weight = ffn.gate.weight, ffn.up.weight
        layer.ffn.linear_1.weight, layer.ffn.layer_norm.gamma = ffn.output.weight, ffn.norm.weight
    spec = ctranslate2.specs.TransformerEncoderModelSpec(encoder)
    spec.config.layer_norm_epsilon = 1e-6
    spec.register_vocabulary(PIECES)
    spec.validate()
    spec.optimize()
    spec.save(str(tmp_path))
    states = ctranslate2.Encoder(str(tmp_path)).forward_batch([tokens]).last_hidden_state
    assert hidden.numpy() == pytest.approx(np.array(states)[0], abs=1e-3)


@torch.no_grad()
def test_bert_base_is_bert():
    """With one segment, BERT's segment embedding is a constant, which the positions absorb."""
    model, tokens = random_model("bert-base", max_positions=64), EXAMPLES[1].source
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    stock = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=50, max_position_embeddings=64, **sizes))
    rules = [
        ("^embedding", "bert.embeddings.word_embeddings.weight"),
        ("encoder.position_embedding", "bert.embeddings.position_embeddings.weight"),
        ("encoder.embedding_norm", "bert.embeddings.LayerNorm"),
        ("encoder.blocks", "bert.encoder.layer"),
        (r"self_attention\.(query|key|value)", r"attention.self.\1"),
        (r"self_attention\.output", "attention.output.dense"),
        (r"self_attention\.norm", "attention.output.LayerNorm"),
        (r"feed_forward\.up", "intermediate.dense"),
        (r"feed_forward\.output", "output.dense"),
        (r"feed_forward\.norm", "output.LayerNorm"),
        ("output_transform", "cls.predictions.transform"),
        (r"transform\.norm", "transform.LayerNorm"),
        ("output_bias", "cls.predictions.bias"),
    ]
    weights = renamed(model, rules) | {"bert.embeddings.token_type_embeddings.weight": torch.zeros(2, 32)}
    assert not stock.load_state_dict(weights, strict=False).unexpected_keys
    assert_close(encoder_logits(model, tokens)[1], stock.eval()(torch.tensor([tokens])).logits[0], rtol=1e-4, atol=1e-4)
