"""Attention over padded sequences, and the moves between those and flat rows."""

from functools import cache
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from seqsmith.model.layers import dropout
from seqsmith.model.packed import Packed, to_device
from seqsmith.utils.sequences import Ints, positions_within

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


class Padder:
    """Moves vectors from flat rows into padded slots and back."""

    def __init__(self, packed: Packed, firsts: Ints, widths: Ints, heads: int, slots: int) -> None:
        """Sequence i begins at the slot firsts[i], and for each further head widths[i] later."""
        lengths, device = packed.lengths, packed.tokens.device
        places = (firsts.repeat(lengths) + positions_within(lengths))[:, None]
        places = (places + widths.repeat(lengths)[:, None] * np.arange(heads)).ravel()
        rows = np.arange(len(places))
        self._to_slots = self._gather(rows, places, slots, device)
        self._to_rows = self._gather(places, rows, len(packed.tokens) * heads, device)

    @staticmethod
    def _gather(origin: Ints, destination: Ints, size: int, device: torch.device) -> tuple[Tensor, Tensor]:
        index = np.full(size, -1)
        index[destination] = origin
        holes = np.flatnonzero(index < 0)
        return to_device(index.clip(0), device), to_device(holes, device)

    def pad(self, rows: Tensor) -> Tensor:
        """Spare slots hold stray copies: as keys they are hidden, and as queries nothing reads their result."""
        return _Move.apply(rows.flatten(0, 1), (self._to_slots[0], None), self._to_rows)

    def unpad(self, slots: Tensor) -> Tensor:
        """Filler rows are zero."""
        return _Move.apply(slots, self._to_rows, self._to_slots)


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


@cache
def has_varlen(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    if device.type != "cuda" or dtype == torch.float32 or head_size % 8 or head_size > 128:
        return False
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device) >= (8, 0)


def _bounds(packed: Packed) -> tuple[Tensor, int]:
    """The filler rows are one more sequence, because the kernel leaves rows outside any sequence unset."""
    offsets = np.concatenate([[0], packed.lengths.cumsum(), [len(packed.tokens)]], dtype=np.int32)
    # Compiled code is specialised on a size of 1, and on two sizes being equal when it first sees them.
    return to_device(offsets, packed.tokens.device), max(2, int(np.diff(offsets).max()))


class VarlenAttention:
    """Attention of each sequence in `queries` over its partner in `keys`. It has no dropout."""

    def __init__(self, queries: Packed, keys: Packed, causal: bool) -> None:
        from torch.nn.attention import varlen  # which takes a second to import

        self._kernel, self._window = varlen.varlen_attn, (-1, 0 if causal else -1)
        self._query_offsets, self._longest_query = own = _bounds(queries)
        self._key_offsets, self._longest_key = own if keys is queries else _bounds(keys)

    def __call__(self, query: Tensor, keys_values: KeysValues | None, rate: float) -> Tensor:
        assert keys_values is not None
        bounds = self._query_offsets, self._key_offsets, self._longest_query, self._longest_key
        output = self._kernel(query, keys_values[0], keys_values[1], *bounds, window_size=self._window)
        assert isinstance(output, Tensor)
        return output
