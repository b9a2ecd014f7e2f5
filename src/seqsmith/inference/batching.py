"""Runs work in batches of similar length, and returns the results in the original order."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_batches(
    work: Callable[[list[Item]], Sequence[Result]], items: Sequence[Item], sizes: Sequence[int], budget: int
) -> list[Result]:
    """A batch's length times its largest size stays within `budget`, unless it is a single item."""
    order = sorted(range(len(items)), key=lambda index: -sizes[index])
    results: dict[int, Result] = {}
    while len(results) < len(order):
        start = len(results)
        batch = order[start : start + max(1, budget // sizes[order[start]])]
        results.update(zip(batch, work([items[index] for index in batch]), strict=True))
    return [results[index] for index in range(len(items))]
