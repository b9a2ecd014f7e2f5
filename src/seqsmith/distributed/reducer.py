"""Sums gradients over the processes, a bucket at a time, while the backward pass goes on.

It does the work of PyTorch's DistributedDataParallel, which cannot be used again once a backward pass has failed
part way. Here buckets always go in one order, so a process that runs out of memory can still send the rest.
"""

import mmap
import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed, nn

from seqsmith.distributed.group import ProcessGroup

_BUCKET_VALUES = 1 << 21


def _lay_gradients(weights: list[nn.Parameter], flat: Tensor) -> None:
    for weight, grad in zip(weights, flat.split([weight.numel() for weight in weights]), strict=True):
        weight.grad = grad.view_as(weight)


class Reducer:
    def __init__(self, weights: list[nn.Parameter], device_group: Any) -> None:
        self._device_group, self._members = device_group, list[list[nn.Parameter]]([[]])
        for weight in reversed(weights):  # about the order in which their gradients are ready
            if sum(map(Tensor.numel, self._members[-1])) >= _BUCKET_VALUES:
                self._members.append([])
            self._members[-1].append(weight)
            weight.register_post_accumulate_grad_hook(partial(self._ready, len(self._members) - 1))
        self._buckets = [members[0].new_zeros(sum(map(Tensor.numel, members))) for members in self._members]
        for members, bucket in zip(self._members, self._buckets, strict=True):
            _lay_gradients(members, bucket)
        self._awaited: list[int] = []
        self._sent: list[Any] = []

    def clear(self) -> None:
        self._awaited, self._sent = [], []
        for bucket in self._buckets:
            bucket.zero_()

    def arm(self) -> None:
        """The next backward pass is the last of the update."""
        self._awaited = list(map(len, self._members))

    def _ready(self, bucket: int, weight: Tensor) -> None:
        if self._awaited:
            self._awaited[bucket] -= 1
            while len(self._sent) < len(self._buckets) and not self._awaited[len(self._sent)]:
                self._send()

    def _send(self) -> None:
        self._sent.append(
            distributed.all_reduce(self._buckets[len(self._sent)], group=self._device_group, async_op=True)
        )

    def finish(self) -> None:
        while len(self._sent) < len(self._buckets):
            self._send()
        for sending in self._sent:
            sending.wait()


class MemoryReducer:
    """Sums in shared memory, so that the CPU processes of one machine need not copy gradients through sockets."""

    def __init__(self, weights: list[nn.Parameter], group: ProcessGroup, rows: Tensor) -> None:
        self._group, self._own = group, rows[group.rank]
        self._share = rows.tensor_split(group.size, dim=1)[group.rank]
        _lay_gradients(weights, self._own)

    def clear(self) -> None:
        self._own.zero_()

    def arm(self) -> None:
        pass

    def finish(self) -> None:
        self._group.barrier()
        total, *others = self._share
        for other in others:
            total += other
        for other in others:
            other.copy_(total)
        self._group.barrier()


def _shared_rows(group: ProcessGroup, count: int) -> Tensor | None:
    """Return a [processes, count] tensor in memory that all processes map, or None if any of them cannot."""
    size, mark = 4 * group.size * count, group.broadcast(lambda: f"seqsmith-{os.urandom(8).hex()}")
    descriptor = os.memfd_create(mark) if group.rank == 0 and hasattr(os, "memfd_create") else None
    if descriptor is not None:
        os.ftruncate(descriptor, size)
    path, memory = Path(group.broadcast(lambda: f"/proc/{os.getpid()}/fd/{descriptor}")), None
    with suppress(OSError):
        if mark in str(path.readlink()):  # on another machine the path is something else, or nothing
            with path.open("r+b") as file:
                memory = mmap.mmap(file.fileno(), size)
    apart = group.largest(memory is None)
    if descriptor is not None:
        os.close(descriptor)
    return None if apart else torch.frombuffer(memory, dtype=torch.float32).view(group.size, count)


def reducer_for(weights: list[nn.Parameter], group: ProcessGroup, device_group: Any) -> Reducer | MemoryReducer:
    rows = _shared_rows(group, sum(map(Tensor.numel, weights))) if weights[0].is_cpu and group.one_machine else None
    return Reducer(weights, device_group) if rows is None else MemoryReducer(weights, group, rows)
