"""Architectures by name. Heads and the feed-forward size follow the width unless they are given."""

from typing import Any

from seqsmith.config.fields import Role
from seqsmith.config.schema import Settings
from seqsmith.config.values import everything, select

_COMMON = {
    "embedding_norm": False,
    "scale_embeddings": True,
    "output_transform": False,
    "output_bias": False,
    "tied": "all",
    "zero_start": False,
}
# The block of T5Gemma and Gemma 2, which transformers and CTranslate2 both know.
_MODERN = _COMMON | {
    "activation": "gelu",
    "gated": True,
    "norm": "rms",
    "norm_place": "sandwich",
    "norm_eps": 1e-6,
    "positions": "rotary",
    "bias": False,
    "init": "small",
}
_CLASSIC = _COMMON | {
    "stacks": "encoder-decoder",
    "layers": 6,
    "width": 512,
    "gated": False,
    "norm": "layer",
    "norm_place": "post",
    "norm_eps": 1e-5,
    "bias": True,
    "init": "xavier",
}

_PRESETS: dict[str, dict[str, Any]] = {
    "tiny": _MODERN | {"layers": 2, "width": 128},
    "small": _MODERN | {"layers": 3, "width": 256},
    "base": _MODERN | {"layers": 6, "width": 512},
    "big": _MODERN | {"layers": 6, "width": 1024},
    "marian-base": {
        **_CLASSIC,
        "activation": "swish",
        "norm_eps": 1e-6,
        "positions": "sinusoidal-marian",
        "output_bias": True,
        "zero_start": True,
    },
    "eole-lm": {
        **_CLASSIC,
        "stacks": "decoder",
        "activation": "relu",
        "norm_place": "pre",
        "positions": "sinusoidal-interleaved",
        "bias": False,
        "output_bias": True,
        "tied": "none",
    },
    "bart-base": {
        **_CLASSIC,
        "width": 768,
        "activation": "gelu",
        "embedding_norm": True,
        "scale_embeddings": False,
        "positions": "learned",
        "max_positions": 1024,
        "init": "normal",
    },
    "bert-base": {
        **_CLASSIC,
        "stacks": "encoder",
        "layers": 12,
        "width": 768,
        "activation": "gelu",
        "norm_eps": 1e-12,
        "embedding_norm": True,
        "scale_embeddings": False,
        "positions": "learned",
        "max_positions": 512,
        "output_transform": True,
        "output_bias": True,
        "init": "normal",
    },
}
# Layers for a model with one stack. In the short runs of the small presets, fewer layers learn more in the same time.
_LONE_LAYERS = {"tiny": 3, "small": 4, "base": 12, "big": 12}


def preset_shape(name: str, stacks: str) -> dict[str, Any]:
    """Return a preset's model settings. tiny, small, base and big are adapted to the stacks that the task needs."""
    shape = _PRESETS[name]
    if "stacks" in shape:
        return dict(shape)
    if stacks == "encoder":  # no stock masked language model has sandwich norms; without them it is EuroBERT
        shape = shape | {"norm_place": "pre"}
    return shape | {"stacks": stacks, "layers": shape["layers"] if stacks == "encoder-decoder" else _LONE_LAYERS[name]}


def differences(one: Settings, other: Settings) -> dict[str, tuple[Any, Any]]:
    """Return the architecture settings in which two models differ, each with its two values."""
    old, new = (select(everything(settings), Role.ARCHITECTURE) for settings in (one, other))
    pairs = {name: (old.get(name) or "none", new.get(name) or "none") for name in sorted(old.keys() | new.keys())}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
