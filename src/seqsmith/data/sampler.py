"""Which examples make each update.

Each corpus is an endless stream: one shuffled epoch after another. The streams are interleaved by
weight, and an update takes the next examples that fit its token budget. Nothing here knows about devices
or micro-batches, and the only state is how far each stream has been read, so resuming is immediate.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from seqsmith.data.example import Ints
from seqsmith.data.store import Fields, TokenStore

_Words = NDArray[np.uint64]
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2**64 / the golden ratio


def _scramble(x: _Words) -> _Words:
    for _ in range(2):
        x = (x ^ (x >> np.uint64(31))) * _GOLDEN
    return x ^ (x >> np.uint64(29))


def shuffled(positions: Ints, size: int, key: int) -> Ints:
    """The example at each stream position: a fresh permutation of range(size) for every epoch.

    The permutation is computed (a Feistel network, repeated until the result is in range) and not
    stored, so it needs no memory however large the corpus.
    """
    epochs, values = np.divmod(positions.astype(np.uint64), np.uint64(size))
    keys = _scramble(_scramble(epochs + np.uint64(1)) ^ np.uint64(key))
    half = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    pending = np.arange(len(values))
    while len(pending):
        left, right = values[pending] >> half, values[pending] & mask
        for turn in range(6):
            left, right = (
                right,
                left ^ (_scramble(keys[pending] + (right << np.uint64(3)) + np.uint64(turn)) & mask),
            )
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


class Draw(NamedTuple):
    examples: list[Fields]
    cursor: list[int]  # where the next update starts


class Sampler:
    def __init__(self, stores: Sequence[TokenStore], weights: Sequence[float], batch_tokens: int, seed: int) -> None:
        self._stores, self._batch_tokens = stores, batch_tokens
        self._bounds = np.cumsum(weights)[:-1] / sum(weights)
        self._keys = np.random.SeedSequence(seed).generate_state(len(stores), np.uint64).tolist()
        self._guess = 64

    def _upcoming(self, cursor: Sequence[int], count: int) -> tuple[Ints, Ints, Ints]:
        """The corpus, index and target tokens of the next `count` examples."""
        # Multiples of the golden ratio spread evenly, so every batch has close to the stated mix.
        turns = np.arange(sum(cursor), sum(cursor) + count, dtype=np.uint64) * _GOLDEN / 2.0**64
        corpora = np.searchsorted(self._bounds, turns, side="right")
        indices, tokens = np.empty((2, count), dtype=np.int64)
        for corpus, store in enumerate(self._stores):
            places = np.flatnonzero(corpora == corpus)
            indices[places] = shuffled(cursor[corpus] + np.arange(len(places)), len(store), self._keys[corpus])
            tokens[places] = store.target_tokens(indices[places])
        return corpora, indices, tokens

    def draw(self, cursor: Sequence[int]) -> Draw:
        """The update that starts at `cursor`. It has at least one example, however long that is."""
        while True:
            corpora, indices, tokens = self._upcoming(cursor, self._guess)
            count = max(1, int(np.searchsorted(tokens.cumsum(), self._batch_tokens, side="right")))
            if count < self._guess:
                break
            self._guess *= 2
        chosen = zip(corpora[:count].tolist(), indices[:count].tolist(), strict=True)
        taken = np.bincount(corpora[:count], minlength=len(self._stores))
        return Draw([self._stores[corpus][index] for corpus, index in chosen], (taken + cursor).tolist())
