"""Runs work in batches of similar length, and returns the results in the original order."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import TypeVar

import torch

from seqsmith.model.transformer import Transformer
from seqsmith.utils import UserError
from seqsmith.utils.devices import is_out_of_memory
from seqsmith.utils.memory import keeping_freed_memory

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_THREADS = 8  # more would only queue for Python's interpreter lock
_MAX_GROWTH = 32  # an accelerator's batch is at most this many of a CPU's, because a larger one mixes more lengths
_MAX_HEADS = 49_152  # in a batch; CUDA's attention takes 65,535 at once, and batches are padded by up to a quarter
_LOGIT_BYTES = 32  # sampling by top-p has sorted fp32 copies of the logits, and their indices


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


def free_memory(device: torch.device) -> int | None:
    """Return how many more bytes PyTorch can use on an accelerator, or None for a CPU or if that is not known."""
    if device.type == "cuda":
        kept_for_reuse = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + kept_for_reuse
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return None


def _items_that_fit(model: Transformer, size: int, rows: int, free: int) -> int:
    """Estimate how many items of `size` tokens and `rows` rows of logits fit in half of the `free` bytes."""
    config = model.config
    # Each layer caches a key and a value, for an output of twice the size. One layer's activations exist at a time.
    cached = 4 * (config.decoder_layers or config.layers) * config.width
    token_bytes = (cached + 8 * config.width + 3 * config.ffn) * model.dtype.itemsize
    count = max(1, free // 2 // (size * token_bytes + rows * len(model.embedding) * _LOGIT_BYTES))
    # It is rounded down to a power of two, so that a small change in free memory seldom changes the batches.
    return min(1 << (count.bit_length() - 1), _MAX_HEADS // (rows * config.heads))


def _halving(work: Callable[[list[Item]], Sequence[Result]], batch: list[Item]) -> Sequence[Result]:
    """Do the work, in halves if it runs out of memory."""
    try:
        with torch.inference_mode():
            return work(batch)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    # The retry is outside the handler, whose traceback keeps the failed batch's tensors alive.
    if len(batch) == 1:
        raise UserError(
            "out of memory, even for one line at a time. Try shorter lines, a smaller --beam or another --device."
        )
    half = len(batch) // 2
    return [*_halving(work, batch[:half]), *_halving(work, batch[half:])]


def in_batches(
    work: Callable[[list[Item]], Sequence[Result]],
    items: Sequence[Item],
    sizes: Sequence[int],
    budget: int,
    model: Transformer | None = None,
    rows: int = 1,
) -> list[Result]:
    """Return the result of `work` for each item. `model` does the work; without one, `work` has its own threads.

    On a CPU, the number of items in a batch times their largest size stays within `budget`, unless there is only one.
    On an accelerator it follows the free memory, in which each item has its size in tokens and `rows` rows of logits.
    """
    order = sorted(range(len(items)), key=lambda index: -sizes[index])
    free = free_memory(model.device) if model else None
    start, batches = 0, []
    while start < len(order):
        size = sizes[order[start]]
        count = budget // size
        if model and free is not None:
            count = min(_MAX_GROWTH * budget // size, _items_that_fit(model, size, rows, free))
        end = start + max(1, count)
        batches.append([items[index] for index in order[start:end]])
        start = end
    work = partial(_halving, work)
    if model and model.device.type == "cpu":
        with keeping_freed_memory():
            found = _map_in_threads(work, batches)
    else:
        found = list(map(work, batches))
    results = dict(zip(order, chain.from_iterable(found), strict=True))
    return [results[index] for index in range(len(items))]
