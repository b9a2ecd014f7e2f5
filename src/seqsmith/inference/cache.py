"""Keys and values kept between decoding steps. Rows are hypotheses, a sentence's beam side by side."""

import numpy as np
import torch
from torch import Tensor

from seqsmith.model.attention import KeysValues, attention, coarse, padding_bias, shuffle_into
from seqsmith.model.packed import Packed


class PastCache:
    """Self-attention over the tokens that each hypothesis has produced so far."""

    _GROWTH = 16  # slots at a time, so that few shapes occur

    def __init__(self) -> None:
        self._kept: list[Tensor] = []  # keys and values, each [rows, heads, slots, head size]
        self._length = 0

    def select(self, rows: Tensor) -> None:
        self._kept = [kept.index_select(0, rows) for kept in self._kept]

    def __call__(self, query: Tensor, keys_values: KeysValues | None, rate: float) -> Tensor:
        assert keys_values is not None
        if self._length % self._GROWTH == 0:
            room = [query.new_zeros(*query.shape[:2], self._GROWTH, query.shape[2]) for _ in keys_values]
            self._kept = [torch.cat(parts, 2) for parts in zip(self._kept, room, strict=True)] if self._kept else room
        for kept, new in zip(self._kept, keys_values, strict=True):
            kept[:, :, self._length] = new
        self._length += 1
        key, value = (kept.flatten(0, 1) for kept in self._kept)
        bias = query.new_zeros(1, 1, key.shape[1])
        bias[..., self._length :] = -torch.inf
        return attention(query.flatten(0, 1)[:, None], key, value, bias).view_as(query)


class SourceCache:
    """Cross-attention. A sentence's keys are projected once, and its whole beam shares them."""

    def __init__(self, source: Packed, heads: int, like: Tensor) -> None:
        count, width = len(source.lengths), coarse(int(source.lengths.max()), 16)
        self._shape = count, heads, width
        firsts, widths = np.arange(count) * heads * width, np.full(count, width)
        self._shuffle = shuffle_into(source, firsts, widths, heads, count * heads * width)
        self._bias = padding_bias(source.lengths, width, heads, like).unflatten(0, (count, heads))
        self._kept: list[Tensor] = []

    def select(self, sentences: Tensor) -> None:
        self._bias, *self._kept = (kept.index_select(0, sentences) for kept in (self._bias, *self._kept))

    def __call__(self, query: Tensor, keys_values: KeysValues | None, rate: float) -> Tensor:
        if keys_values is not None:
            self._kept = [self._shuffle.pad(rows).unflatten(0, self._shape) for rows in keys_values]
        by_head = query.unflatten(0, (len(self._bias), -1)).transpose(1, 2)  # [sentences, heads, beam, size]
        key, value = (kept.flatten(0, 1) for kept in self._kept)
        output = attention(by_head.flatten(0, 1), key, value, self._bias.flatten(0, 1))
        return output.view_as(by_head).transpose(1, 2).flatten(0, 1)
