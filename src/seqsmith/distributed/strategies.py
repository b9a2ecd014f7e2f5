"""The parallel strategies: data, FSDP and tensor. Each is applied to a model that is written for one device."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed

from seqsmith.distributed.group import ProcessGroup
from seqsmith.distributed.reducer import Reducer
from seqsmith.model.build import Placement
from seqsmith.model.transformer import ACROSS_HEADS, Transformer


def is_sharded(tensor: Tensor) -> bool:
    return any(placement.is_shard() for placement in getattr(tensor, "placements", ()))


def local_shard(tensor: Any) -> Tensor:
    """Return this process's shard of the tensor, as a view."""
    return tensor.to_local() if hasattr(tensor, "placements") else tensor


def full_tensor(tensor: Any) -> Tensor:
    """Return the full tensor. If it is sharded, all processes must call this together."""
    return tensor.full_tensor() if hasattr(tensor, "placements") else tensor


def shard_like(entire: Tensor, like: Any) -> Tensor:
    """Return this process's shard of `entire`, sharded as `like` is."""
    if not is_sharded(like):
        return entire
    mesh, dim = like.device_mesh, like.placements[0].dim
    start = min(entire.shape[dim], mesh.get_local_rank() * math.ceil(entire.shape[dim] / mesh.size()))
    return entire.narrow(dim, start, local_shard(like).shape[dim])


class Strategy(Placement):
    """The strategy for a single process, and the base class of the parallel ones."""

    splits_batch = True  # the batch is split among the processes
    survives_oom = True  # a process that runs out of memory can still join the collectives that the others wait in
    loss_factor = 1  # multiplies the loss, where gradients are averaged over the processes instead of summed

    def __init__(self, device: torch.device, group: ProcessGroup) -> None:
        super().__init__(device)
        self.group = group
        if group.size > 1:
            self._device_group: Any = distributed.new_group(backend=distributed.get_default_backend_for_device(device))

    def _mesh(self) -> Any:
        from torch.distributed.device_mesh import DeviceMesh

        return DeviceMesh.from_group(self._device_group, self.device.type)

    def begin_update(self, model: Transformer) -> None:
        model.zero_grad()

    def before_last_micro_batch(self) -> None:
        """Prepare for the last micro-batch of the update."""

    def end_update(self, model: Transformer) -> None:
        """Finish combining the processes' gradients. This is also called after running out of memory."""

    def all_reduce(self, value: Tensor) -> Tensor:
        if self.group.size > 1:
            distributed.all_reduce(value, group=self._device_group)
        return value

    def norm(self, grads: list[Tensor]) -> Tensor:
        """Return the norm of all gradients together, including the shards that other processes hold."""
        sharded = [local_shard(grad) for grad in grads if is_sharded(grad)]
        # The norm of no tensors is a scalar on the CPU. It stays there, because copying it would wait for the device.
        norm = torch.nn.utils.get_total_norm([local_shard(grad) for grad in grads if not is_sharded(grad)])
        return (norm**2 + self.all_reduce(torch.nn.utils.get_total_norm(sharded) ** 2)).sqrt() if sharded else norm

    def scatter_map(self, work: Callable[[Tensor], Tensor], stack: Tensor) -> Tensor:
        """Split a stack that every process has among the processes, apply `work`, and gather the results."""
        size = self.group.size
        if size == 1:
            return work(stack)
        share = math.ceil(len(stack) / size)
        results = stack.new_empty(share * size, *stack.shape[1:])
        own_results = stack.new_zeros(share, *stack.shape[1:])
        if len(own := stack[share * self.group.rank :][:share]):
            own_results[: len(own)] = work(own)
        distributed.all_gather(list(results.split(share)), own_results, self._device_group)
        return results[: len(stack)]


class _DataParallel(Strategy):
    def place(self, model: Transformer) -> None:
        super().place(model)
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        self._reducer = Reducer(trained, self._device_group)

    def begin_update(self, model: Transformer) -> None:
        self._reducer.clear()

    def before_last_micro_batch(self) -> None:
        self._reducer.arm()

    def end_update(self, model: Transformer) -> None:
        self._reducer.finish()


class _FullyShardedDataParallel(Strategy):
    """Reduces the gradients after every micro-batch, because each process would otherwise hold them unsharded."""

    survives_oom = False

    def place(self, model: Transformer) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        self.loss_factor, mesh = self.group.size, self._mesh()
        precision = MixedPrecisionPolicy(model.dtype, torch.float32, cast_forward_inputs=False)
        for block in model.blocks():
            fully_shard(block, mesh=mesh, mp_policy=precision)
        fully_shard(model, mesh=mesh)


class _TensorParallel(Strategy):
    """Splits the attention heads and the feed-forward layers among the processes."""

    splits_batch = survives_oom = False

    def split_layers(self, model: Transformer) -> None:
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        mesh = self._mesh()
        model.local_heads //= self.group.size
        model.first_head = model.local_heads * self.group.rank
        for block in model.blocks():
            linear = (name for name, module in block.named_modules() if isinstance(module, torch.nn.Linear))
            plan: Any = {name: RowwiseParallel() if name.endswith("output") else ColwiseParallel() for name in linear}
            parallelize_module(block, mesh, plan, src_data_rank=None)

    def end_update(self, model: Transformer) -> None:
        for name, weight in model.named_parameters():
            if weight.grad is None or is_sharded(weight):
                continue
            if name.endswith(ACROSS_HEADS):  # Each process has the gradient from its own heads only.
                self.all_reduce(weight.grad)
            elif self.device.type != "cpu":  # A GPU adds in no fixed order, so the copies would drift apart.
                self.all_reduce(local_shard(weight.grad)).div_(self.group.size)


def choose_strategy(name: str, device: torch.device, group: ProcessGroup) -> Strategy:
    kinds = {"data": _DataParallel, "fsdp": _FullyShardedDataParallel, "tensor": _TensorParallel}
    return (kinds[name] if group.size > 1 else Strategy)(device, group)
