"""Sums gradients over the processes, a bucket at a time, while the backward pass goes on.

It does the work of PyTorch's DistributedDataParallel, which cannot be used again once a backward pass has failed
part way. Here buckets always go in one order, so a process that runs out of memory can still send the rest.
"""

from functools import partial
from typing import Any

from torch import Tensor, distributed, nn

_BUCKET_VALUES = 1 << 21


class Reducer:
    def __init__(self, weights: list[nn.Parameter], wire: Any) -> None:
        self._wire, self._members = wire, list[list[nn.Parameter]]([[]])
        for weight in reversed(weights):  # about the order in which their gradients are ready
            if sum(map(Tensor.numel, self._members[-1])) >= _BUCKET_VALUES:
                self._members.append([])
            self._members[-1].append(weight)
            weight.register_post_accumulate_grad_hook(partial(self._ready, len(self._members) - 1))
        self._buckets = [members[0].new_zeros(sum(map(Tensor.numel, members))) for members in self._members]
        for members, bucket in zip(self._members, self._buckets, strict=True):
            for weight, grad in zip(members, bucket.split([weight.numel() for weight in members]), strict=True):
                weight.grad = grad.view_as(weight)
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
        self._sent.append(distributed.all_reduce(self._buckets[len(self._sent)], group=self._wire, async_op=True))

    def finish(self) -> None:
        while len(self._sent) < len(self._buckets):
            self._send()
        for sending in self._sent:
            sending.wait()
