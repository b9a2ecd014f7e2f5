"""A batch without padding: flat tokens, plus lengths."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from seqsmith.data.example import Example, Ids, Ints

# The CPU math library compiles and keeps a kernel per shape, so rows come in few sizes.
ROW_MULTIPLE = 64


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def positions_within(lengths: Ints) -> Ints:
    """0, 1, ... within each of several sequences laid end to end."""
    return np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)


@dataclass(frozen=True)
class Packed:
    """Sequences end to end, then a few filler rows that nothing attends to and no loss reads."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    lengths: Ints  # [sequences], on the host, so that planning attention never waits for the device

    @classmethod
    def of(cls, sequences: Sequence[Ids], device: torch.device) -> Self:
        lengths = np.array([len(sequence) for sequence in sequences], dtype=np.int64)
        count = int(lengths.sum())
        rows = np.zeros((2, round_up(count, ROW_MULTIPLE)), dtype=np.int64)
        rows[0, :count] = np.concatenate(sequences)
        rows[1, :count] = positions_within(lengths)
        tokens, positions = torch.from_numpy(rows).to(device)
        return cls(tokens, positions, lengths)


@dataclass(frozen=True)
class Batch:
    """What a task hands to the model."""

    source: Packed
    target: Packed  # the decoder's input
    labels: Tensor  # one for each real row of the target

    @classmethod
    def of(cls, examples: Sequence[Example], device: torch.device) -> Self:
        sources, targets, labels = zip(*examples, strict=True)
        flat = torch.from_numpy(np.concatenate(labels, dtype=np.int64))
        return cls(Packed.of(sources, device), Packed.of(targets, device), flat.to(device))
