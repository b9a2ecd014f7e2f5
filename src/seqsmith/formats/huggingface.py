"""Hugging Face model configurations."""

import json
from pathlib import Path
from typing import Any

from seqsmith.errors import UserError
from seqsmith.files import read_small
from seqsmith.settings.reading import Flat, build, given

# Our name, then theirs with the value that transformers assumes when it is absent.
_BART = {
    "width": ("d_model", 1024),
    "layers": ("encoder_layers", 12),
    "decoder_layers": ("decoder_layers", 12),
    "heads": ("encoder_attention_heads", 16),
    "ffn": ("encoder_ffn_dim", 4096),
    "activation": ("activation_function", "gelu"),
    "max_positions": ("max_position_embeddings", 1024),
    "scale_embeddings": ("scale_embedding", False),
    "init_std": ("init_std", 0.02),
    "dropout": ("dropout", 0.1),
    "attention_dropout": ("attention_dropout", 0.0),
    "ffn_dropout": ("activation_dropout", 0.0),
}


def bart_settings(path: Path) -> Flat:
    """The shape that a BartConfig describes. Its vocabulary size and special ids are the vocabulary's to give."""
    try:
        config: dict[str, Any] = json.loads(read_small(path, "a model configuration", megabytes=1))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not JSON: {error}") from None
    if not isinstance(config, dict) or "d_model" not in config or config.get("model_type", "bart") != "bart":
        raise UserError(f"{path} is not a BartConfig")
    shape = {ours: config.get(*theirs) for ours, theirs in _BART.items()}
    for key, default, required in (
        ("decoder_attention_heads", 16, shape["heads"]),
        ("decoder_ffn_dim", 4096, shape["ffn"]),
        ("encoder_layerdrop", 0, 0),
        ("decoder_layerdrop", 0, 0),
    ):
        if config.get(key, default) != required:
            raise UserError(f"{path}: {key} is {config.get(key, default)}, and only {required} is supported here")
    shape["activation"] = "swish" if shape["activation"] == "silu" else shape["activation"]
    shape["tied"] = "all" if config.get("tie_word_embeddings", True) else "none"
    if shape["decoder_layers"] == shape["layers"]:
        del shape["decoder_layers"]
    try:
        return given(build({"preset": "bart-base"} | {f"model.{name}": value for name, value in shape.items()}))
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
