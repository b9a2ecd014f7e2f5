"""Keys and values kept between decoding steps. Rows are hypotheses, a sentence's beam side by side."""

import numpy as np
import torch
from torch import Tensor

from seqsmith.model.attention import Attend, KeysValues, attention, coarse, padding_bias, shuffle_into
from seqsmith.model.packed import Packed


class Padding:
    """Lays flat rows out as [sequences, heads, slots, head size]. `bias` hides the empty slots."""

    def __init__(self, packed: Packed, heads: int, dtype: torch.dtype) -> None:
        count, width = len(packed.lengths), coarse(int(packed.lengths.max()), 16)
        self._shape = count, heads, width
        firsts, widths = np.arange(count) * heads * width, np.full(count, width)
        self._shuffle = shuffle_into(packed, firsts, widths, heads, count * heads * width)
        self.bias = (
            padding_bias(packed.lengths, width, heads).to(packed.tokens.device, dtype).unflatten(0, (count, heads))
        )

    def __call__(self, keys_values: KeysValues) -> list[Tensor]:
        return [self._shuffle.pad(rows).unflatten(0, self._shape) for rows in keys_values]


class PastCache:
    """Self-attention over each hypothesis's prompt, if it has one, and the tokens that it has produced."""

    _GROWTH = 16  # slots at a time, so that few shapes occur

    def __init__(self) -> None:
        self._kept: list[Tensor] = []  # keys and values, each [rows, heads, slots, head size]
        self._prompt_bias: Tensor | None = None
        self._length = 0

    def recording(self, attend: Attend, padding: Padding) -> Attend:
        """Attention for whole prompts, which leaves their keys and values here."""

        def record(query: Tensor, keys_values: KeysValues | None, rate: float) -> Tensor:
            assert keys_values is not None
            self._kept, self._prompt_bias, self._length = padding(keys_values), padding.bias, padding.bias.shape[-1]
            return attend(query, keys_values, rate)

        return record

    def select(self, rows: Tensor) -> None:
        self._kept = [kept.index_select(0, rows) for kept in self._kept]
        if self._prompt_bias is not None:
            self._prompt_bias = self._prompt_bias.index_select(0, rows)

    def __call__(self, query: Tensor, keys_values: KeysValues | None, rate: float) -> Tensor:
        assert keys_values is not None
        if self._length % self._GROWTH == 0:
            room = [query.new_zeros(*query.shape[:2], self._GROWTH, query.shape[2]) for _ in keys_values]
            self._kept = [torch.cat(parts, 2) for parts in zip(self._kept, room, strict=True)] if self._kept else room
        for kept, new in zip(self._kept, keys_values, strict=True):
            kept[:, :, self._length] = new
        self._length += 1
        key, value = (kept.flatten(0, 1) for kept in self._kept)
        bias = query.new_zeros(1 if self._prompt_bias is None else len(key), 1, key.shape[1])
        bias[..., self._length :] = -torch.inf
        if self._prompt_bias is not None:
            bias[..., : self._prompt_bias.shape[-1]] = self._prompt_bias.flatten(0, 1)
        return attention(query.flatten(0, 1)[:, None], key, value, bias).view_as(query)


class SourceCache:
    """Cross-attention. A sentence's keys are projected once, and its whole beam shares them."""

    def __init__(self, padding: Padding) -> None:
        self._padding, self._bias = padding, padding.bias
        self._kept: list[Tensor] = []

    def select(self, sentences: Tensor) -> None:
        self._bias, *self._kept = (kept.index_select(0, sentences) for kept in (self._bias, *self._kept))

    def __call__(self, query: Tensor, keys_values: KeysValues | None, rate: float) -> Tensor:
        if keys_values is not None:
            self._kept = self._padding(keys_values)
        by_head = query.unflatten(0, (len(self._bias), -1)).transpose(1, 2)  # [sentences, heads, beam, size]
        key, value = (kept.flatten(0, 1) for kept in self._kept)
        output = attention(by_head.flatten(0, 1), key, value, self._bias.flatten(0, 1))
        return output.view_as(by_head).transpose(1, 2).flatten(0, 1)
