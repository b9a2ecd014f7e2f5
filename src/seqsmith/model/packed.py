"""A batch without padding: flat tokens, plus lengths."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqsmith.utils.sequences import Example, Ids, Ints, concatenate, positions_within, starts_of

# The CPU math library compiles and keeps a kernel per shape, so rows come in few sizes.
ROW_MULTIPLE = 64


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def coarse(size: int, smallest: int = 1, steps: int = 2) -> int:
    """Round up to one of `steps` sizes in each doubling, in multiples of `smallest`, so that few shapes occur."""
    return round_up(size, max(smallest, (1 << size.bit_length()) // (2 * steps)))


def to_device(values: Tensor | NDArray[Any], device: torch.device) -> Tensor:
    """From pinned memory the copy is queued, so the host prepares the next batch while a GPU works on this one."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


@dataclass(frozen=True)
class Packed:
    """Sequences end to end, then filler rows that nothing attends to and no loss reads. On CUDA there is always one."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    lengths: Ints  # [sequences], on the host, so that planning attention never waits for the device

    @classmethod
    def of(cls, sequences: Sequence[Ids], device: torch.device) -> Self:
        flat, lengths = concatenate(sequences)
        count = len(flat)
        rows = np.zeros((2, round_up(count + (device.type == "cuda"), ROW_MULTIPLE)), dtype=np.int64)
        rows[0, :count] = flat
        rows[1, :count] = positions_within(lengths)
        tokens, positions = to_device(rows, device)
        return cls(tokens, positions, lengths)


@dataclass(frozen=True)
class Batch:
    """What a task hands to the model."""

    source: Packed | None  # what it attends to
    target: Packed  # the input of the stack that predicts
    labels: Tensor
    rows: Tensor | None  # the row that predicts each label, then filler; None if each real row has a label

    @classmethod
    def of(cls, examples: Sequence[Example], device: torch.device) -> Self:
        sources, targets, labels, chosen = zip(*examples, strict=True)
        source, target = None if sources[0] is None else Packed.of(sources, device), Packed.of(targets, device)
        (flat, counts), rows = concatenate(labels), None
        if any(some is not None for some in chosen):
            within, _ = concatenate(
                [np.arange(n) if some is None else some for n, some in zip(counts, chosen, strict=True)]
            )
            padded = np.pad(within + starts_of(target.lengths).repeat(counts), (0, -len(flat) % ROW_MULTIPLE))
            rows = to_device(padded, device)
        return cls(source, target, to_device(flat, device), rows)
