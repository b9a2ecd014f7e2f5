"""Converts between our weights and another tool's names and shapes. One map serves both import and export."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from seqsmith.utils import UserError

Rename = tuple[str, str | Callable[[re.Match[str]], str]]
Tensors = dict[str, Any]  # PyTorch tensors, typed loosely so that this module need not import torch
_NOTHING = "$^"  # a pattern that matches no name


@dataclass(frozen=True)
class WeightMap:
    """All patterns match our names. Weights that are renamed to the same name are concatenated along their rows."""

    renames: Sequence[Rename]  # regular-expression substitutions, applied in order
    transposed: str = _NOTHING  # matrices that the other tool stores transposed
    as_row: str = _NOTHING  # vectors that it stores as [1, n]
    less_one: str = _NOTHING  # gains that it stores as their difference from 1
    first_position: int = 0  # the row of its position table that holds position 0

    def name(self, ours: str) -> str:
        for pattern, replacement in self.renames:
            ours = re.sub(pattern, replacement, ours)
        return ours

    def _groups(self, names: Iterable[str]) -> dict[str, list[str]]:
        groups = defaultdict(list)
        for name in names:
            groups[self.name(name)].append(name)
        return groups

    def _storage(self, name: str, dimensions: int) -> tuple[bool, bool, bool, int]:
        """Return whether a weight is stored transposed, as a row and less one, and how many unused rows precede it."""
        transposed = dimensions == 2 and bool(re.search(self.transposed, name))
        as_row = dimensions == 1 and bool(re.search(self.as_row, name))
        skipped = self.first_position if name.endswith("position_embedding") else 0
        return transposed, as_row, bool(re.search(self.less_one, name)), skipped

    def to_theirs(self, ours: Tensors) -> Tensors:
        result = {}
        for name, members in self._groups(ours).items():
            first = ours[members[0]]
            transposed, as_row, less_one, skipped = self._storage(members[0], first.ndim)
            rows = [len(ours[member]) for member in members]
            tensor = first.new_zeros(skipped + sum(rows), *first.shape[1:])
            for place, member in zip(tensor[skipped:].split(rows), members, strict=True):
                place.copy_(ours[member])
            tensor = tensor - 1 if less_one else tensor
            result[name] = (tensor.T if transposed else tensor[None] if as_row else tensor).contiguous()
        return result

    def to_ours(self, theirs: Tensors, shapes: Mapping[str, Sequence[int]], ignored: str = _NOTHING) -> Tensors:
        """Return their tensors as our weights. A missing tensor is an error, as is an extra one unless `ignored`."""
        result, groups = Tensors(), self._groups(shapes)
        for name, members in groups.items():
            if name not in theirs:
                raise UserError(f"the tensor {name} is missing")
            first, rows = shapes[members[0]], [shapes[member][0] for member in members]
            transposed, as_row, less_one, skipped = self._storage(members[0], len(first))
            expected = (skipped + sum(rows), *first[1:])
            expected = expected[::-1] if transposed else (1, *expected) if as_row else expected
            if tuple(theirs[name].shape) != expected:
                raise UserError(f"the tensor {name} is {list(theirs[name].shape)}, and should be {list(expected)}")
            # The tensor keeps its type, so that the weights stay views of a file that is mapped into memory.
            tensor = theirs[name]
            if not tensor.is_floating_point() or tensor.itemsize < 2:
                raise UserError(f"the tensor {name} is quantised, and only plain weights can be read")
            tensor = (tensor.T if transposed else tensor[0] if as_row else tensor)[skipped:]
            parts = (tensor.float() + 1 if less_one else tensor).split(rows)
            result |= {member: part.contiguous() for member, part in zip(members, parts, strict=True)}
        if unknown := [name for name in theirs if name not in groups and not re.search(ignored, name)]:
            raise UserError(f"the tensor {min(unknown)} has no place in a model of this kind")
        return result
