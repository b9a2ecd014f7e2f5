"""Attention over flat rows: the only place that sees where sequences begin and end.

Sequences of similar length are gathered into padded groups, so a random batch costs about what a
sorted one would, and everything outside this file runs on real tokens only.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from seqsmith.data.example import Ints, positions_within
from seqsmith.model.layers import dropout
from seqsmith.model.packed import Packed, round_up, to_device

KeysValues = tuple[Tensor, Tensor]


class Attend(Protocol):
    """Decides which keys each query sees. All tensors are [rows, heads, head size]."""

    def __call__(self, query: Tensor, keys_values: KeysValues | None, rate: float) -> Tensor:
        """`keys_values` is None when a cache already holds them. `rate` is the attention dropout."""


def attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, rate: float = 0.0) -> Tensor:
    """Padded attention: query [batch, q, size], key and value [batch, k, size], additive bias."""
    if query.device.type != "cpu":
        query, key, value, bias = (tensor.unsqueeze(-3) for tensor in (query, key, value, bias))
        return functional.scaled_dot_product_attention(query, key, value, bias, rate).squeeze(-3)
    # On a CPU the fused kernel's backward pass is ten times slower than these products in bf16.
    weights = torch.baddbmm(bias, query, key.mT, alpha=query.shape[-1] ** -0.5).softmax(-1)
    return dropout(weights, rate) @ value


def padding_bias(lengths: Ints, width: int, heads: int) -> Tensor:
    """[sequences * heads, 1, width]: minus infinity on the keys past each sequence's end."""
    bias = np.where(np.arange(width) < lengths.repeat(heads)[:, None, None], 0, -np.inf)
    return torch.from_numpy(bias.astype(np.float32))


def coarse(size: int, smallest: int = 1) -> int:
    """Round up to 2**n or 1.5 * 2**n, in multiples of `smallest`, so that few shapes occur."""
    return round_up(size, max(smallest, 1 << max(0, size.bit_length() - 2)))


class Shuffle:
    """Moves vectors from flat rows into padded slots and back."""

    def __init__(self, rows: Ints, slots: Ints, sizes: tuple[int, int], device: torch.device) -> None:
        self.to_slots = self._gather(rows, slots, sizes[1], device)
        self.to_rows = self._gather(slots, rows, sizes[0], device)

    @staticmethod
    def _gather(origin: Ints, destination: Ints, size: int, device: torch.device) -> tuple[Tensor, Tensor]:
        index = np.full(size, -1)
        index[destination] = origin
        holes = np.flatnonzero(index < 0)
        return to_device(index.clip(0), device), to_device(holes, device)

    def pad(self, rows: Tensor) -> Tensor:
        """Spare slots hold stray copies: as keys they are hidden, and as queries nothing reads their result."""
        return _Move.apply(rows.flatten(0, 1), (self.to_slots[0], None), self.to_rows)

    def unpad(self, slots: Tensor) -> Tensor:
        """Filler rows are zero."""
        return _Move.apply(slots, self.to_rows, self.to_slots)


class _Move(torch.autograd.Function):
    """Each vector goes to one place, so the gradient is a gather too, and not autograd's slow scatter-add."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, there: tuple[Tensor, Tensor | None], back: tuple[Tensor, Tensor]) -> Tensor:
        ctx.back = back
        return _Move._gather(x, *there)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Move._gather(grad, *ctx.back), None, None

    @staticmethod
    def _gather(x: Tensor, index: Tensor, holes: Tensor | None) -> Tensor:
        moved = x.index_select(0, index)
        return moved if holes is None else moved.index_fill_(0, holes, 0)


def shuffle_into(packed: Packed, firsts: Ints, widths: Ints, heads: int, slots: int) -> Shuffle:
    """Sequence i goes to a [heads, widths[i]] block of slots that begins at firsts[i]."""
    lengths, head = packed.lengths, np.arange(heads)
    places = (firsts.repeat(lengths) + positions_within(lengths))[:, None]
    places = (places + widths.repeat(lengths)[:, None] * head).ravel()
    return Shuffle(np.arange(len(places)), places, (len(packed.tokens) * heads, slots), packed.tokens.device)


@dataclass(frozen=True)
class _Side:
    """How the queries, or the keys, are laid out in groups."""

    shuffle: Shuffle
    shapes: list[tuple[int, int]]  # per group: sequences * heads, padded length

    @classmethod
    def plan(cls, packed: Packed, groups: list[Ints], heads: int) -> "_Side":
        firsts, widths = np.empty((2, len(packed.lengths)), dtype=np.int64)
        shapes, slots = [], 0
        for members in groups:
            count, width = coarse(len(members)) * heads, coarse(int(packed.lengths[members].max()), 16)
            firsts[members] = slots + np.arange(len(members)) * heads * width
            widths[members] = width
            shapes.append((count, width))
            slots += count * width
        return cls(shuffle_into(packed, firsts, widths, heads, slots), shapes)

    def split(self, rows: Tensor) -> list[Tensor]:
        parts = self.shuffle.pad(rows).split([count * width for count, width in self.shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True)]


class LengthGroups:
    """Attention of each sequence in `queries` over its partner in `keys`. Planned once for all layers."""

    def __init__(self, queries: Packed, keys: Packed, heads: int, causal: bool, dtype: torch.dtype) -> None:
        longer = np.maximum(queries.lengths, keys.lengths)
        classes = np.array([coarse(length, 16) for length in longer.tolist()])
        groups = [np.flatnonzero(classes == size) for size in np.unique(classes)]
        self._queries = _Side.plan(queries, groups, heads)
        self._keys = self._queries if keys is queries else _Side.plan(keys, groups, heads)
        self._biases = []
        for members, (count, width) in zip(groups, self._keys.shapes, strict=True):
            if causal:  # padding comes last, so no real query sees it
                bias = torch.full((1, width, width), -torch.inf, dtype=dtype).triu_(1)
            else:  # filler sequences borrow a length, or their softmax would be NaN
                lengths = np.resize(keys.lengths[members], count // heads)
                bias = padding_bias(lengths, width, heads)
            self._biases.append(to_device(bias.to(dtype), keys.tokens.device))

    def __call__(self, query: Tensor, keys_values: KeysValues | None, rate: float) -> Tensor:
        assert keys_values is not None
        groups = zip(self._queries.split(query), *map(self._keys.split, keys_values), self._biases, strict=True)
        outputs = [attention(q, k, v, bias, rate).flatten(0, 1) for q, k, v, bias in groups]
        return self._queries.shuffle.unpad(torch.cat(outputs)).view_as(query)
