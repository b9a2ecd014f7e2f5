"""Linear layers, norms, dropout and position encodings. Weights stay in fp32, and are cast to the input's dtype."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from seqsmith.config import ModelSettings

_SEPARATE_PRODUCTS = ("cpu",)  # devices that launch no kernels, and so gain nothing from having fewer


class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        """Do nothing: `Transformer.initialise` sets the weights, or they are loaded."""

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return functional.linear(x, self.weight.to(x.dtype), bias)


class JointProjection:
    """Applies several linear layers to one input in a single product. It is no module: the layers keep their names."""

    def __init__(self, layers: Sequence[Linear]) -> None:
        self._layers = layers
        self._stored: dict[str, Tensor] = {}

    def _is_joint(self) -> bool:
        weight = self._layers[0].weight
        # Each layer must be called if it has an adapter, and under tensor parallelism, where its hooks communicate.
        hooked = hasattr(weight, "placements") or any(hasattr(layer, "adapter") for layer in self._layers)
        return len(self._layers) > 1 and weight.device.type not in _SEPARATE_PRODUCTS and not hooked

    def _joined(self) -> dict[str, Tensor]:
        names = ["weight"] if self._layers[0].bias is None else ["weight", "bias"]
        return {name: torch.cat([getattr(layer, name) for layer in self._layers]) for name in names}

    def _split(self, joined: Tensor, dim: int) -> Sequence[Tensor]:
        return joined.split([layer.out_features for layer in self._layers], dim)

    def store(self) -> None:
        """Join the weights once, for inference. The layers' own weights become views, so no memory is added."""
        self._stored = self._joined() if self._is_joint() else {}
        for name, joined in self._stored.items():
            for layer, part in zip(self._layers, self._split(joined, 0), strict=True):
                setattr(layer, name, nn.Parameter(part, requires_grad=False))

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        if not (self._stored or self._is_joint()):
            return [layer(x) for layer in self._layers]
        weights = (joined.to(x.dtype) for joined in (self._stored or self._joined()).values())
        return self._split(functional.linear(x, *weights), 1)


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
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        unit, scale, weight = ctx.saved_tensors
        product = grad * unit
        grad_weight = product.sum(0) if ctx.needs_input_grad[1] else None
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


def _frequencies(half: int, divisor: int, device: torch.device, base: float | None = None) -> Tensor:
    return (base or 10_000.0) ** -(torch.arange(half, device=device) / divisor)


def sinusoids(positions: Tensor, width: int, kind: str) -> Tensor:
    """Return [rows, width] position encodings: all sines and then all cosines, or the two interleaved."""
    half = width // 2
    # Marian and fairseq space their frequencies a little wider, and fairseq counts positions from 2.
    divisor = half - 1 if kind in ("sinusoidal-marian", "sinusoidal-fairseq") else half
    counted = positions + 2 if kind == "sinusoidal-fairseq" else positions
    angles = counted[:, None] * _frequencies(half, max(1, divisor), positions.device)
    return torch.stack([angles.sin(), angles.cos()], dim=2 if kind == "sinusoidal-interleaved" else 1).flatten(1)


class Rotation(NamedTuple):
    """Rotary position encodings. Feature i pairs with i + head size / 2, as in Llama and Gemma."""

    cos: Tensor  # [rows, 1, head size]
    signed_sin: Tensor

    @classmethod
    def at(cls, positions: Tensor, config: ModelSettings, dtype: torch.dtype) -> Self:
        half = config.head_width // 2
        frequencies = _frequencies(half, half, positions.device, config.rope_base)
        if config.rope_scaling:
            # A wave that turned few times in the original context is slowed down, and one that turned often is kept.
            factor, few_turns, many_turns, context = config.rope_scaling
            kept = ((frequencies * (context / math.tau) - few_turns) / (many_turns - few_turns)).clamp(0, 1)
            frequencies = frequencies * (kept + (1 - kept) / factor)
        angles = positions[:, None, None] * frequencies
        cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
        return cls(torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1))

    def apply(self, x: Tensor) -> Tensor:
        """Rotate `x`, which is [rows, heads, head size]."""
        return torch.addcmul(x * self.cos, x.roll(x.shape[-1] // 2, -1), self.signed_sin)


RELATIVE_BUCKETS, RELATIVE_DISTANCE = 32, 128  # as in every published T5


def relative_buckets(causal: bool) -> NDArray[np.int64]:
    """Return T5's bucket for each offset of a key from its query, from -RELATIVE_DISTANCE to RELATIVE_DISTANCE.

    Near keys have a bucket each, and far ones share buckets of growing width. An encoder has half for each direction.
    """
    offsets = np.arange(-RELATIVE_DISTANCE, RELATIVE_DISTANCE + 1)
    count = RELATIVE_BUCKETS if causal else RELATIVE_BUCKETS // 2
    distances, near = np.maximum(-offsets, 0) if causal else np.abs(offsets), count // 2
    far = near + (near * np.log2(np.maximum(distances, near) / near) / np.log2(RELATIVE_DISTANCE / near)).astype(int)
    buckets = np.where(distances < near, distances, np.minimum(far, count - 1))
    return buckets if causal else buckets + count * (offsets > 0)


class RelativeBias(NamedTuple):
    """What T5 adds to an attention score, for each head and each offset of the key from the query."""

    by_offset: Tensor  # [2 * RELATIVE_DISTANCE + 1, heads]

    def at(self, offsets: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the biases as [heads, *the shape of `offsets`]."""
        rows = offsets.clamp(-RELATIVE_DISTANCE, RELATIVE_DISTANCE) + RELATIVE_DISTANCE
        return functional.embedding(rows, self.by_offset).movedim(-1, 0).to(dtype).contiguous()
