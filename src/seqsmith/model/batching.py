"""Runs work in batches of similar length, and returns the results in the original order."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from seqsmith.utils.memory import keeping_freed_memory

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_AT_ONCE = 8  # beyond which they would queue for the interpreter


def _side_by_side(work: Callable[[Item], Result], jobs: list[Item]) -> list[Result]:
    """Decoding is many small operations, which threads share out far better by the batch than by the operation."""
    threads = torch.get_num_threads()
    count = min(threads, len(jobs), _MOST_AT_ONCE)
    if count < 2:
        return list(map(work, jobs))
    pool = ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(threads // count,))
    try:
        return list(pool.map(work, jobs))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)  # which is also the default of any later thread


def in_batches(
    work: Callable[[list[Item]], Sequence[Result]],
    items: Sequence[Item],
    sizes: Sequence[int],
    budget: int,
    device: torch.device | None = None,
) -> list[Result]:
    """A batch's length times its largest size stays within `budget`, unless it is a single item.

    `device` is where PyTorch does the work, if it does.
    """
    order, start, batches = sorted(range(len(items)), key=lambda index: -sizes[index]), 0, []
    while start < len(order):
        end = start + max(1, budget // sizes[order[start]])
        batches.append([items[index] for index in order[start:end]])
        start = end
    work = torch.inference_mode()(work)
    if device and device.type == "cpu":
        with keeping_freed_memory():
            found = _side_by_side(work, batches)
    else:
        found = list(map(work, batches))
    results = dict(zip(order, (result for some in found for result in some), strict=True))
    return [results[index] for index in range(len(items))]
