"""Tokenised examples on disk, memory-mapped, so that a corpus may be larger than memory.

An example is a fixed number of fields, such as a source and a target. `NAME.tokens` holds every field's
ids end to end, without BOS or EOS, and `NAME.offsets` where each begins. Both are little-endian.
"""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from seqsmith.data.example import Ints

Fields = tuple[NDArray[np.integer], ...]


def _token_type(vocab_size: int) -> str:
    return "<u2" if vocab_size <= 1 << 16 else "<u4"


class StoreWriter:
    def __init__(self, stem: Path, vocab_size: int) -> None:
        self._tokens, self._offsets = stem.with_suffix(".tokens"), stem.with_suffix(".offsets")
        self._type, self._end = _token_type(vocab_size), 0
        self._tokens.write_bytes(b"")
        self._offsets.write_bytes(bytes(8))

    def append(self, examples: Sequence[Sequence[Sequence[int]]]) -> None:
        fields = list(chain.from_iterable(examples))
        tokens = np.fromiter(chain.from_iterable(fields), self._type)
        offsets = np.fromiter(map(len, fields), "<i8").cumsum() + self._end
        self._end += len(tokens)
        for path, array in ((self._tokens, tokens), (self._offsets, offsets)):
            with path.open("ab") as file:
                file.write(array.data)


class TokenStore:
    def __init__(self, stem: Path, vocab_size: int, fields: int) -> None:
        # Plain arrays over the maps: slicing np.memmap itself is several times slower.
        self._tokens = np.asarray(np.memmap(stem.with_suffix(".tokens"), _token_type(vocab_size), "r"))
        self._offsets = np.asarray(np.memmap(stem.with_suffix(".offsets"), "<i8", "r"))
        self._fields = fields

    def __len__(self) -> int:
        return (len(self._offsets) - 1) // self._fields

    def target_tokens(self, indices: Ints) -> Ints:
        """How many labels each example has: its last field, and EOS."""
        ends = (indices + 1) * self._fields
        return self._offsets[ends] - self._offsets[ends - 1] + 1

    def __getitem__(self, index: int) -> Fields:
        bounds = self._offsets[index * self._fields : (index + 1) * self._fields + 1].tolist()
        return tuple(self._tokens[bounds[field] : bounds[field + 1]] for field in range(self._fields))
