"""The types of an example, and arithmetic on sequences that are concatenated into one array."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]
Ids = Sequence[int] | NDArray[np.integer]
Texts = tuple[str, ...]  # a line or a document; or a source and a target
Fields = tuple[Ids, ...]  # an example as the token store holds it


class Example(NamedTuple):
    source: Ids | None  # for an encoder-decoder, the encoder's input
    target: Ids  # the input of the stack that predicts: the decoder, or a lone encoder
    labels: Ids
    rows: Ints | None = None  # which rows of the input predict the labels, if not all

    @property
    def length(self) -> int:
        return max(len(side) for side in (self.source, self.target) if side is not None)


def starts_of(lengths: Ints) -> Ints:
    """Return the index at which each sequence begins in their concatenation."""
    return lengths.cumsum() - lengths


def positions_within(lengths: Ints) -> Ints:
    """Return each element's position within its own sequence: lengths [2, 3] give [0, 1, 0, 1, 2]."""
    return np.arange(lengths.sum()) - starts_of(lengths).repeat(lengths)


def gather(values: Ints, starts: Ints, lengths: Ints) -> Ints:
    """Return the runs of values that have these starts and lengths, end to end."""
    return values.take((starts - starts_of(lengths)).repeat(lengths) + np.arange(lengths.sum()))


def end_to_end(sequences: Sequence[Ids]) -> tuple[Ints, Ints]:
    """Do what `concatenate` does, more quickly if the sequences are lists, and also if there are none."""
    return np.fromiter(chain.from_iterable(sequences), np.int64), np.fromiter(map(len, sequences), np.int64)


def concatenate(sequences: Sequence[Ids]) -> tuple[Ints, Ints]:
    """Return the concatenated sequences and their lengths."""
    lengths = np.fromiter(map(len, sequences), np.int64, len(sequences))
    return np.concatenate(sequences, dtype=np.int64, casting="unsafe"), lengths  # NumPy takes an empty list for floats
