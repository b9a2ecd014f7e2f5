"""Linear layers, norms, dropout and position encodings. Weights stay in fp32, and are cast to the input's dtype."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional


class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        """Do nothing: `Transformer.initialise` sets the weights, or they are loaded."""

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return functional.linear(x, self.weight.to(x.dtype), bias)


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight.to(x.dtype), self.bias.to(x.dtype)
        return functional.layer_norm(x, self.normalized_shape, weight, bias, self.eps)


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.to(x.dtype)
        # PyTorch has no fused CPU kernel, and its composite one takes four times as long as a layer norm.
        if x.device.type == "cpu" and x.dtype != torch.float16:
            return _RMSNorm.apply(x, weight, self.eps)
        return functional.rms_norm(x, self.normalized_shape, weight, self.eps)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True).float()
        scale = length.square_().div_(x.shape[-1]).add_(eps).rsqrt_().to(x.dtype)
        unit = x * scale
        ctx.save_for_backward(unit, scale, weight)
        return unit * weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        unit, scale, weight = ctx.saved_tensors
        product = grad * unit
        grad_weight = product.sum(0)
        along_unit = product.mul_(weight).sum(-1, keepdim=True).div_(-unit.shape[-1])
        grad_x = torch.mul(grad, weight, out=product).add_(unit * along_unit).mul_(scale)
        return grad_x, grad_weight, None


@dataclass
class DropoutRates:
    """The current dropout rates. All layers of a model share one object, so that a schedule can change them."""

    dropout: float
    attention_dropout: float
    ffn_dropout: float


_MASK_OFFSETS = 1 << 22


@lru_cache(maxsize=8)
def _mask_stream(rate: float, dtype: torch.dtype, size: int) -> Tensor:
    keep = np.random.default_rng(0).random(size, dtype=np.float32) >= rate
    return torch.from_numpy(keep).to(dtype).div_(1 - rate)


def dropout(x: Tensor, rate: float) -> Tensor:
    """Drop each element with probability `rate`. The mask depends only on PyTorch's random state.

    Drawing masks is slow on a CPU, where it runs on one thread. There a mask is a window at a random
    offset into one long stream of independent draws, which costs neither time nor memory.
    """
    if rate == 0:
        return x
    if x.device.type != "cpu":
        return functional.dropout(x, rate)
    stream = _mask_stream(rate, x.dtype, _MASK_OFFSETS + max(_MASK_OFFSETS, 1 << x.numel().bit_length()))
    offset = int(torch.randint(_MASK_OFFSETS, ()))
    return x * stream[offset : offset + x.numel()].view(x.shape)


def _angles(positions: Tensor, half: int, divisor: int, base: float | None = None) -> Tensor:
    exponents = torch.arange(half, device=positions.device) / divisor
    return positions[:, None] * (base or 10_000.0) ** -exponents


def sinusoids(positions: Tensor, width: int, kind: str) -> Tensor:
    """Return [rows, width] position encodings: all sines and then all cosines, or the two interleaved."""
    half = width // 2
    divisor = half - 1 if kind == "sinusoidal-marian" else half  # Marian spaces its frequencies a little wider
    angles = _angles(positions, half, max(1, divisor))
    return torch.stack([angles.sin(), angles.cos()], dim=2 if kind == "sinusoidal-interleaved" else 1).flatten(1)


class Rotation(NamedTuple):
    """Rotary position encodings. Feature i pairs with i + head size / 2, as in Llama and Gemma."""

    cos: Tensor  # [rows, 1, head size]
    signed_sin: Tensor

    @classmethod
    def at(cls, positions: Tensor, head_size: int, base: float | None, dtype: torch.dtype) -> Self:
        angles = _angles(positions, head_size // 2, head_size // 2, base)[:, None]
        cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
        return cls(torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1))

    def apply(self, x: Tensor) -> Tensor:
        """Rotate `x`, which is [rows, heads, head size]."""
        return torch.addcmul(x * self.cos, x.roll(x.shape[-1] // 2, -1), self.signed_sin)
