"""Model shapes by name. Heads and the feed-forward size follow the width unless a preset states them."""

from typing import Any

# The architecture of T5Gemma, which transformers and CTranslate2 both know.
_MODERN = {
    "activation": "gelu",
    "gated": True,
    "norm": "rms",
    "norm_place": "sandwich",
    "norm_eps": 1e-6,
    "positions": "rotary",
    "bias": False,
    "output_bias": False,
    "tied": "all",
    "zero_start": False,
    "init": "small",
}

PRESETS: dict[str, dict[str, Any]] = {
    "tiny": _MODERN | {"layers": 2, "width": 128},
    "small": _MODERN | {"layers": 3, "width": 256},
    "base": _MODERN | {"layers": 6, "width": 512},
    "big": _MODERN | {"layers": 6, "width": 1024},
    "marian-base": {
        "layers": 6,
        "width": 512,
        "activation": "swish",
        "gated": False,
        "norm": "layer",
        "norm_place": "post",
        "norm_eps": 1e-6,
        "positions": "sinusoidal-marian",
        "bias": True,
        "output_bias": True,
        "tied": "all",
        "zero_start": True,
        "init": "xavier",
    },
}
