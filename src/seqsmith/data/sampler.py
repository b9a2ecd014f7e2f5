"""Choosing the examples of each update.

The store is divided into streams, such as one for each corpus. Each is endless: one shuffled epoch after
another. The streams are interleaved by weight, and an update takes the next examples that fit its token
budget. Nothing here knows about devices or micro-batches, and the only state is how far each stream has
been read, so resuming is immediate.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from seqsmith.utils.sequences import Ints, positions_within, starts_of

_UInt64s = NDArray[Any]  # holds uint64, but NumPy's type hints lose track of that in arithmetic
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2**64 / the golden ratio


def _scramble(x: _UInt64s) -> _UInt64s:
    for _ in range(2):
        x = (x ^ (x >> 31)) * _GOLDEN
    return x ^ (x >> 29)


def shuffled(positions: Ints, sizes: Ints, keys: _UInt64s) -> Ints:
    """Return the example at each position of a stream of the given size. Every epoch has a fresh permutation.

    The permutation is computed (a Feistel network, repeated until the result is in range) and not
    stored, so it needs no memory however large the corpus.
    """
    epochs, values = (part.astype(np.uint64) for part in np.divmod(positions, sizes))
    keys = _scramble(_scramble(epochs + 1) ^ keys)
    halves = np.maximum(2, (np.frexp(sizes - 1)[1] + 1) // 2).astype(np.uint64)  # half the bits of the largest index
    pending = np.arange(len(values))
    while len(pending):
        key, half = keys[pending], halves[pending]
        mask = (1 << half) - 1
        left, right = values[pending] >> half, values[pending] & mask
        for turn in range(6):
            left, right = right, left ^ (_scramble(key + (right << 3) + turn) & mask)
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= sizes[pending]]
    return values.astype(np.int64)


class Stream(NamedTuple):
    size: int  # in examples, which in the store follow those of the stream before
    weight: float


class Draw(NamedTuple):
    indices: Ints
    cursor: list[int]  # where the next update starts


class Sampler:
    def __init__(self, streams: Sequence[Stream], tokens: Callable[[Ints], Ints], batch_tokens: int, seed: int) -> None:
        """`tokens` returns the number of target tokens in the example at each of the given indices."""
        self._tokens, self._batch_tokens = tokens, batch_tokens
        self._sizes, weights = map(np.array, zip(*streams, strict=True))
        self._bounds = weights.cumsum()[:-1] / weights.sum()
        self._keys = np.random.SeedSequence(seed).generate_state(len(streams), np.uint64)
        self._lookahead = 64  # examples; it doubles until it covers an update

    def _upcoming(self, cursor: Ints, count: int) -> tuple[Ints, Ints]:
        """Return the stream and the index of each of the next `count` examples."""
        # Multiples of the golden ratio spread evenly, so every batch has close to the stated mix.
        turns = np.arange(cursor.sum(), cursor.sum() + count, dtype=np.uint64) * _GOLDEN / 2.0**64
        streams = np.searchsorted(self._bounds, turns, side="right")
        positions = cursor[streams]
        positions[streams.argsort(kind="stable")] += positions_within(np.bincount(streams))
        return streams, starts_of(self._sizes)[streams] + shuffled(positions, self._sizes[streams], self._keys[streams])

    def draw(self, cursor: Sequence[int]) -> Draw:
        """Return the update that starts at `cursor`. It has at least one example, even if that exceeds the budget."""
        while True:
            streams, indices = self._upcoming(np.array(cursor), self._lookahead)
            count = max(1, int(np.searchsorted(self._tokens(indices).cumsum(), self._batch_tokens, side="right")))
            if count < self._lookahead:
                return Draw(indices[:count], (np.bincount(streams[:count], minlength=len(cursor)) + cursor).tolist())
            self._lookahead *= 2
