"""Batches without padding: the tokens of all sequences end to end, and their lengths."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from os.path import commonprefix
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqsmith.utils.sequences import Example, Ids, Ints, concatenate, positions_within, starts_of

# The CPU math library compiles and keeps a kernel per shape, so the number of rows is rounded up.
ROW_MULTIPLE = 64
_SHARED_MULTIPLE = 16  # Models that are given prompts are large, so that a row costs more than a kernel.


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def round_to_bucket(size: int, smallest: int = 1, steps: int = 2) -> int:
    """Round up to a multiple of `smallest`, with only `steps` sizes between powers of two, so that few shapes occur."""
    return round_up(size, max(smallest, (1 << size.bit_length()) // (2 * steps)))


def to_device(values: Tensor | NDArray[Any], device: torch.device) -> Tensor:
    """Copy to the device without waiting, so that the host can prepare the next batch while a GPU works."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


@dataclass(frozen=True)
class Packed:
    """Sequences end to end, followed by filler rows that nothing attends to and no loss reads."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    lengths: Ints  # [sequences], on the host, so that planning attention never waits for the device
    bounds: tuple[Tensor, int] | None = None  # for a CUDA graph: all sequences' offsets, and a limit on their lengths

    @classmethod
    def of(cls, sequences: Sequence[Ids], device: torch.device) -> Self:
        flat, lengths = concatenate(sequences)
        count = len(flat)
        needed = count + 1 if device.type == "cuda" else count  # `VarlenAttention` needs at least one filler row
        rows = np.zeros((2, round_up(needed, ROW_MULTIPLE)), dtype=np.int64)
        rows[0, :count] = flat
        rows[1, :count] = positions_within(lengths)
        tokens, positions = to_device(rows, device)
        return cls(tokens, positions, lengths)


class SharedRows(NamedTuple):
    """Which rows of packed sequences are distinct. One repeats another if the tokens up to it are the same."""

    firsts: Tensor  # for each distinct row, where it first is in the packed rows; then filler
    filler: Tensor  # the indices of that filler
    places: Tensor  # for each packed row, the distinct row that it equals
    repeats: Tensor  # the packed rows that are not among `firsts`

    @classmethod
    def of(cls, sequences: Sequence[Ids], rows: int, device: torch.device) -> Self | None:
        """Return None if too little is shared to save any of the `rows` packed rows."""
        tokens, lengths = concatenate(sequences)
        starts, equal_to = starts_of(lengths), np.arange(rows)
        lists = [part.tolist() for part in np.split(tokens, starts[1:])]
        # In alphabetical order, a sequence shares most with the one before it.
        for before, after in pairwise(sorted(range(len(lists)), key=lists.__getitem__)):
            common = len(commonprefix([lists[before], lists[after]]))  # noqa: RUF071  (They are not paths.)
            equal_to[starts[after] :][:common] = equal_to[starts[before] :][:common]
        is_first = (equal_to == np.arange(rows)) & (equal_to < len(tokens))
        firsts = np.flatnonzero(is_first)
        if (padded := round_up(len(firsts), _SHARED_MULTIPLE)) >= rows:
            return None
        arrays = np.pad(firsts, (0, padded - len(firsts))), np.arange(len(firsts), padded)
        places = (is_first.cumsum() - 1)[equal_to]
        return cls(*(to_device(array, device) for array in (*arrays, places, np.flatnonzero(~is_first))))


@dataclass(frozen=True)
class Batch:
    source: Packed | None  # the encoder's input, in an encoder-decoder
    target: Packed  # the input of the stack that predicts
    labels: Tensor
    rows: Tensor | None  # the row that predicts each label, then filler; None if each real row has a label
    shared: SharedRows | None = None

    @classmethod
    def of(cls, examples: Sequence[Example], device: torch.device, prompts: bool = False) -> Self:
        """With `prompts`, the examples are a decoder's, and what they begin with in common is computed once."""
        sources, targets, labels, label_rows = zip(*examples, strict=True)
        source = None if sources[0] is None else Packed.of(sources, device)
        target = Packed.of(targets, device)
        flat_labels, counts = concatenate(labels)
        rows = None
        if any(given is not None for given in label_rows):
            within = [np.arange(n) if given is None else given for n, given in zip(counts, label_rows, strict=True)]
            indices = concatenate(within)[0] + starts_of(target.lengths).repeat(counts)
            rows = to_device(np.pad(indices, (0, -len(indices) % ROW_MULTIPLE)), device)
        shared = SharedRows.of(targets, len(target.tokens), device) if prompts and rows is not None else None
        return cls(source, target, to_device(flat_labels, device), rows, shared)
