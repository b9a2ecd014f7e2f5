"""Runs work in batches of similar length, and returns the results in the original order."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import TypeVar

import torch

from seqsmith.utils.memory import keeping_freed_memory

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_THREADS = 8  # more would only queue for Python's interpreter lock


def _map_in_threads(work: Callable[[Item], Result], jobs: list[Item]) -> list[Result]:
    """Give each thread whole batches. Decoding is many small operations, which divide poorly among threads."""
    threads = torch.get_num_threads()
    count = min(threads, len(jobs), _MAX_THREADS)
    if count < 2:
        return list(map(work, jobs))
    pool = ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(threads // count,))
    try:
        return list(pool.map(work, jobs))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)  # the pool's setting would otherwise be the default of later threads


def in_batches(
    work: Callable[[list[Item]], Sequence[Result]],
    items: Sequence[Item],
    sizes: Sequence[int],
    budget: int,
    device: torch.device | None = None,
) -> list[Result]:
    """Return the result of `work` for each item. `device` is where PyTorch does the work, or None if it does not.

    The number of items in a batch times their largest size stays within `budget`, unless there is only one item.
    """
    order = sorted(range(len(items)), key=lambda index: -sizes[index])
    start, batches = 0, []
    while start < len(order):
        end = start + max(1, budget // sizes[order[start]])
        batches.append([items[index] for index in order[start:end]])
        start = end
    work = torch.inference_mode()(work)
    if device and device.type == "cpu":
        with keeping_freed_memory():
            found = _map_in_threads(work, batches)
    else:
        found = list(map(work, batches))
    results = dict(zip(order, chain.from_iterable(found), strict=True))
    return [results[index] for index in range(len(items))]
