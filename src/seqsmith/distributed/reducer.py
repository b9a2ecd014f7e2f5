"""Sums gradients over the processes, in a way that survives one of them running out of memory."""

from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.nn.parallel import DistributedDataParallel

_BUCKET_VALUES = 1 << 21


class _Weights(nn.ParameterList):
    """Stands in for the model, so that DistributedDataParallel's forward pass computes nothing and cannot fail."""

    def __call__(self) -> None:
        pass


def _sum_bucket(device_group: Any, bucket: GradBucket) -> torch.futures.Future[Tensor]:
    work = distributed.all_reduce(bucket.buffer(), group=device_group, async_op=True)
    return work.get_future().then(lambda summed: summed.value()[0])


class Reducer:
    """Sums with DistributedDataParallel, a bucket at a time, during the update's last backward pass.

    It needs exactly one gradient for every weight, or the other processes wait for ever. So if the pass fails part
    way, `finish` supplies zeros for the weights that it did not reach.
    """

    def __init__(self, weights: list[nn.Parameter], device_group: Any) -> None:
        self._weights = weights[::-1]  # about the order in which their gradients are ready
        self._ddp = DistributedDataParallel(
            _Weights(weights),
            process_group=device_group,
            init_sync=False,
            bucket_cap_mb=_BUCKET_VALUES * 4 / 2**20,
            gradient_as_bucket_view=True,
        )
        self._ddp.register_comm_hook(device_group, _sum_bucket)  # by default it would average
        self._armed, self._reached = False, set[Tensor]()
        for weight in weights:
            weight.register_post_accumulate_grad_hook(self._reached.add)
        # It rearranges its buckets after its first update. Two empty updates get that over with, so that it happens
        # while memory is free, and so that a resumed run rounds its sums as an unbroken one does.
        self.finish()
        self.finish()

    def clear(self) -> None:
        torch._foreach_zero_([weight.grad for weight in self._weights if weight.grad is not None])

    def arm(self) -> None:
        """Make the next backward pass the one that sums the gradients."""
        self._ddp()
        self._armed = True
        self._reached.clear()

    def finish(self) -> None:
        if not self._armed:
            self.arm()
        for weight in self._weights:
            if weight not in self._reached:
                weight.backward(weight.new_zeros(()).expand_as(weight))
        self._armed = False
