"""Tokenised examples on disk, memory-mapped, so that a corpus may be larger than memory.

An example is a fixed number of fields, such as a source and a target. `tokens` holds every field's ids
end to end, and `offsets` where each begins. Both are little-endian.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from seqsmith.utils.sequences import Fields, Ints, starts_of


def token_type(vocab_size: int) -> str:
    """Return the smallest type for the ids, leaving room for the few larger values that a task may store."""
    return "<u2" if vocab_size <= 65_000 else "<u4"


class StoreWriter:
    def __init__(self, folder: Path) -> None:
        self._tokens, self._offsets = folder / "tokens", folder / "offsets"
        self._end = 0
        self._tokens.write_bytes(b"")
        self._offsets.write_bytes(bytes(8))

    def append(self, tokens: Ints, lengths: Ints) -> None:
        """Add fields, which are given as their tokens end to end, in `token_type`, and their lengths."""
        offsets = lengths.cumsum(dtype="<i8") + self._end
        self._end += len(tokens)
        for path, array in ((self._tokens, tokens), (self._offsets, offsets)):
            with path.open("ab") as file:
                file.write(array.data)


class TokenStore:
    def __init__(self, folder: Path, vocab_size: int, fields: int) -> None:
        # The maps are viewed as plain arrays, because slicing an np.memmap is several times slower.
        self._tokens = np.asarray(np.memmap(folder / "tokens", token_type(vocab_size), "r"))
        self._offsets = np.asarray(np.memmap(folder / "offsets", "<i8", "r"))
        self._fields = fields

    def __len__(self) -> int:
        return (len(self._offsets) - 1) // self._fields

    def last_lengths(self, indices: Ints) -> Ints:
        """Return the length of each example's last field, from which its number of target tokens follows."""
        ends = (indices + 1) * self._fields
        return self._offsets[ends] - self._offsets[ends - 1]

    def take(self, indices: Ints) -> list[Fields]:
        bounds = self._offsets[indices[:, None] * self._fields + np.arange(self._fields + 1)]
        starts, ends = bounds[:, :-1].ravel().tolist(), bounds[:, 1:].ravel().tolist()
        fields = [self._tokens[start:end] for start, end in zip(starts, ends, strict=True)]
        return list(zip(*(fields[field :: self._fields] for field in range(self._fields)), strict=True))


class JoinedStores:
    """Several stores that act as one, with their examples numbered consecutively."""

    def __init__(self, stores: Sequence[TokenStore]) -> None:
        self._stores, self._sizes = stores, np.array(list(map(len, stores)))

    def __len__(self) -> int:
        return int(self._sizes.sum())

    def _parts(self, indices: Ints) -> Iterator[tuple[TokenStore, Ints, Ints]]:
        """Yield each store, the places in `indices` that belong to it, and those indices in its own numbering."""
        for store, start in zip(self._stores, starts_of(self._sizes), strict=True):
            places = np.flatnonzero((start <= indices) & (indices < start + len(store)))
            yield store, places, indices[places] - start

    def last_lengths(self, indices: Ints) -> Ints:
        lengths = np.empty_like(indices)
        for store, places, own in self._parts(indices):
            lengths[places] = store.last_lengths(own)
        return lengths

    def take(self, indices: Ints) -> list[Fields]:
        """Return the examples, grouped by store and so not in the order of `indices`."""
        return [fields for store, _, own in self._parts(indices) for fields in store.take(own)]
