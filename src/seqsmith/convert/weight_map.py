"""Our weights under another tool's names and in its layout. One map serves both directions."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from seqsmith.utils import UserError

Rename = tuple[str, str | Callable[[re.Match[str]], str]]
Tensors = dict[str, Any]  # of PyTorch, which this file need not load


@dataclass(frozen=True)
class WeightMap:
    """Weights of ours that get the same name are joined along their rows. The patterns match our names."""

    renames: Sequence[Rename]  # applied in turn
    transposed: str | None = None
    as_row: str | None = None  # vectors that are kept as [1, n]
    less_one: str | None = None  # gains that are kept as their difference from 1
    first_position: int = 0  # the row of a position table at which positions begin

    def name(self, ours: str) -> str:
        for pattern, replacement in self.renames:
            ours = re.sub(pattern, replacement, ours)
        return ours

    def _groups(self, names: Iterable[str]) -> dict[str, list[str]]:
        groups = defaultdict(list)
        for name in names:
            groups[self.name(name)].append(name)
        return groups

    def _traits(self, name: str, dimensions: int) -> tuple[bool, bool, bool, int]:
        transposed, as_row, less_one = (
            bool(pattern and re.search(pattern, name)) for pattern in (self.transposed, self.as_row, self.less_one)
        )
        skipped = self.first_position * name.endswith("position_embedding")
        return transposed and dimensions == 2, as_row and dimensions == 1, less_one, skipped

    def theirs(self, ours: Tensors) -> Tensors:
        result = {}
        for name, members in self._groups(ours).items():
            first = ours[members[0]]
            transposed, as_row, less_one, skipped = self._traits(members[0], first.ndim)
            rows = [len(ours[member]) for member in members]
            tensor = first.new_zeros(skipped + sum(rows), *first.shape[1:])
            for place, member in zip(tensor[skipped:].split(rows), members, strict=True):
                place.copy_(ours[member])
            tensor = tensor - 1 if less_one else tensor
            result[name] = (tensor.T if transposed else tensor[None] if as_row else tensor).contiguous()
        return result

    def ours(self, theirs: Tensors, shapes: Mapping[str, Sequence[int]], ignored: str = "$^") -> Tensors:
        """Every tensor must be accounted for, so that no layer is left random and none is dropped unseen."""
        result, groups = Tensors(), self._groups(shapes)
        for name, members in groups.items():
            if name not in theirs:
                raise UserError(f"the tensor {name} is missing")
            first, rows = shapes[members[0]], [shapes[member][0] for member in members]
            transposed, as_row, less_one, skipped = self._traits(members[0], len(first))
            expected = (skipped + sum(rows), *first[1:])
            expected = expected[::-1] if transposed else (1, *expected) if as_row else expected
            if tuple(theirs[name].shape) != expected:
                raise UserError(f"the tensor {name} is {list(theirs[name].shape)}, and should be {list(expected)}")
            tensor = theirs[name].float()
            tensor = (tensor.T if transposed else tensor[0] if as_row else tensor)[skipped:]
            parts = (tensor + 1 if less_one else tensor).split(rows)
            result |= {member: part.contiguous() for member, part in zip(members, parts, strict=True)}
        if unknown := [name for name in theirs if name not in groups and not re.search(ignored, name)]:
            raise UserError(f"the tensor {min(unknown)} has no place in a model of this kind")
        return result
