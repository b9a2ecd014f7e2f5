"""Attention over flat rows, where there is no kernel for it: sequences are packed into bins of a few widths.

So a random batch costs about what a sorted one would, and everything else runs on real tokens only.
"""

from bisect import bisect_left, insort
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from seqsmith.model.attention import KeysValues, Padder, attention
from seqsmith.model.packed import Packed, coarse, to_device
from seqsmith.utils.sequences import Ints, positions_within, starts_of

_NARROWEST = 32  # a vector of bf16. A softmax over fewer is slower.
_SPARE = -1


def _bins(lengths: Ints, shared: bool) -> tuple[Ints, Ints]:
    """Each sequence's bin, and the bins' widths, widest first. The longest goes first, where it fits most tightly."""
    bins, widths, rooms = np.empty_like(lengths), list[int](), list[tuple[int, int]]()
    order = np.argsort(-lengths, kind="stable")
    for sequence, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        if (place := bisect_left(rooms, (length, 0))) < len(rooms):
            room, chosen = rooms.pop(place)
        else:
            room, chosen = coarse(length, _NARROWEST), len(widths)
            widths.append(room)
        bins[sequence] = chosen
        if shared:
            insort(rooms, (room - length, chosen))
    return bins, np.array(widths)


class _Side:
    """How the queries, or the keys, lie in the groups. A group is the bins of one width, and some empty ones."""

    def __init__(self, packed: Packed, bins: Ints, groups: list[Ints], heads: int) -> None:
        lengths, order = packed.lengths, bins.argsort(kind="stable")
        filled, starts = np.bincount(bins, lengths).astype(np.int64), np.empty_like(bins)
        starts[order] = starts_of(lengths[order]) - starts_of(filled)[bins[order]]
        self._heads = heads
        self._shapes = [(coarse(len(some), steps=4), coarse(int(filled[some].max()), _NARROWEST)) for some in groups]
        ends = [0, *accumulate(count * width for count, width in self._shapes)]
        widths = np.repeat([width for _, width in self._shapes], list(map(len, groups)))
        firsts = np.concatenate(
            [end + widths[some] * (some - some[0]) for end, some in zip(ends, groups, strict=False)]
        )
        self.shuffle = Padder(packed, firsts[bins] * heads + starts, widths[bins], heads, ends[-1] * heads)
        owners = np.full(ends[-1], _SPARE, dtype=np.int32)
        taken = (firsts[bins] + starts).repeat(lengths) + positions_within(lengths)
        owners[taken] = np.arange(len(bins)).repeat(lengths)
        parts = to_device(owners, packed.tokens.device).split(np.diff(ends).tolist())
        self.owners = [part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def split(self, rows: Tensor) -> list[Tensor]:
        """For each group, [bins * heads, width, head size]."""
        slots, sizes = self.shuffle.pad(rows), [count * self._heads * width for count, width in self._shapes]
        parts = slots.split(sizes) if len(sizes) > 1 else [slots]  # whose gradient would be copied
        return [part.unflatten(0, (-1, width)) for part, (_, width) in zip(parts, self._shapes, strict=True)]


class BinnedAttention:
    """Attention of each sequence in `queries` over its partner in `keys`. Planned once for all layers.

    If bins are `shared`, short sequences fill the room that others leave, and their rounding depends on where.
    """

    def __init__(
        self, queries: Packed, keys: Packed, heads: int, causal: bool, dtype: torch.dtype, shared: bool
    ) -> None:
        bins, widths = _bins(np.maximum(queries.lengths, keys.lengths), shared)
        groups = np.split(np.arange(len(widths)), np.flatnonzero(np.diff(widths)) + 1)
        self._queries = _Side(queries, bins, groups, heads)
        self._keys = self._queries if keys is queries else _Side(keys, bins, groups, heads)
        self._biases = []
        for asking, asked in zip(self._queries.owners, self._keys.owners, strict=True):
            bias = asked.new_zeros(1, 1, 1, dtype=dtype)
            if causal:
                bias = bias.new_full((1, asked.shape[1], asked.shape[1]), -torch.inf).triu_(1)
            if shared or not causal:  # or else spare slots come last, and are hidden already
                asking = asking[:, : None if shared else 1, None]
                # A spare query sees every key, or its softmax would be NaN.
                foreign = (asking != asked[:, None]) & (asking != _SPARE)
                bias = torch.where(foreign, -torch.inf, bias).repeat_interleave(heads, 0)
            self._biases.append(bias)

    def __call__(self, query: Tensor, keys_values: KeysValues | None, rate: float) -> Tensor:
        assert keys_values is not None
        groups = zip(self._queries.split(query), *map(self._keys.split, keys_values), self._biases, strict=True)
        outputs = [attention(q, k, v, bias, rate).flatten(0, 1) for q, k, v, bias in groups]
        return self._queries.shuffle.unpad(torch.cat(outputs) if len(outputs) > 1 else outputs[0]).view_as(query)
