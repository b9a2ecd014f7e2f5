"""Sinusoidal and rotary positions. Both are computed, so neither limits a sequence's length."""

import torch
from torch import Tensor

Rotation = tuple[Tensor, Tensor]


def _angles(positions: Tensor, half: int, divisor: int, base: float | None = None) -> Tensor:
    exponents = torch.arange(half, device=positions.device) / divisor
    return positions[:, None] * (base or 10_000.0) ** -exponents


def sinusoids(positions: Tensor, width: int, kind: str) -> Tensor:
    """[rows, width]: sines and then cosines, or the two in turn. Marian spaces its frequencies a little wider."""
    half = width // 2
    angles = _angles(positions, half, max(1, half - (kind == "sinusoidal-marian")))
    return torch.stack([angles.sin(), angles.cos()], dim=2 if kind == "sinusoidal-interleaved" else 1).flatten(1)


def rotation(positions: Tensor, head_size: int, base: float | None, dtype: torch.dtype) -> Rotation:
    """What `rotate` needs for these rows. Feature i pairs with i + half, as in Llama and Gemma."""
    angles = _angles(positions, head_size // 2, head_size // 2, base)[:, None]
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def rotate(x: Tensor, by: Rotation) -> Tensor:
    """x is [rows, heads, head size]."""
    cos, sin = by
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)
