"""How a finished model is laid out over the processes. Nothing in the model knows of it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed

from seqsmith.distributed.group import ProcessGroup
from seqsmith.distributed.reducer import reducer_for
from seqsmith.model.build import Placement
from seqsmith.model.transformer import Transformer


def is_sharded(tensor: Tensor) -> bool:
    return any(placement.is_shard() for placement in getattr(tensor, "placements", ()))


def local(tensor: Any) -> Tensor:
    """This process's part, which shares its memory."""
    return tensor.to_local() if hasattr(tensor, "placements") else tensor


def whole(tensor: Any) -> Tensor:
    """Collective, if the tensor is sharded."""
    return tensor.full_tensor() if hasattr(tensor, "placements") else tensor


def part(entire: Tensor, like: Any, stacked: bool = False) -> Tensor:
    """What this process holds of a tensor that is laid out as `like`, or of a stack of such."""
    if not is_sharded(like):
        return entire
    mesh, dim = like.device_mesh, like.placements[0].dim + stacked
    start = min(entire.shape[dim], mesh.get_local_rank() * -(-entire.shape[dim] // mesh.size()))
    return entire.narrow(dim, start, local(like).shape[dim - stacked])


class Strategy(Placement):
    """One process. Subclasses change what more of them call for."""

    shares_batch = True  # each process takes other examples
    survives_oom = True  # a process can give up a pass and still make the collectives that the others wait in
    loss_factor = 1  # undoes a mean over the processes

    def __init__(self, device: torch.device, group: ProcessGroup) -> None:
        super().__init__(device)
        self.group = group
        if group.size > 1:
            self._wire: Any = distributed.new_group(backend=distributed.get_default_backend_for_device(device))

    def _mesh(self) -> Any:
        from torch.distributed.device_mesh import DeviceMesh

        return DeviceMesh.from_group(self._wire, self.device.type)

    def begin_update(self, model: Transformer) -> None:
        model.zero_grad()

    def before_last_pass(self) -> None:
        pass

    def end_update(self, model: Transformer) -> None:
        """Leaves the gradients of the whole update. It is also called after a pass was given up."""

    def summed(self, value: Tensor) -> Tensor:
        if self.group.size > 1:
            distributed.all_reduce(value, group=self._wire)
        return value

    def norm(self, grads: list[Tensor]) -> Tensor:
        copied, sharded = ([local(grad) for grad in grads if is_sharded(grad) == kind] for kind in (False, True))
        norm = torch.nn.utils.get_total_norm(copied).to(self.device)
        return (norm**2 + self.summed(torch.nn.utils.get_total_norm(sharded) ** 2)).sqrt() if sharded else norm

    def scatter_map(self, work: Callable[[Tensor], Tensor], stack: Tensor) -> Tensor:
        """`work` of a stack that every process has, each doing a share."""
        size = self.group.size
        if size == 1:
            return work(stack)
        share = -(-len(stack) // size)
        results, own = stack.new_empty(share * size, *stack.shape[1:]), stack[share * self.group.rank :][:share]
        done = stack.new_zeros(share, *stack.shape[1:])
        if len(own):
            done[: len(own)] = work(own)
        distributed.all_gather(list(results.split(share)), done, self._wire)
        return results[: len(stack)]


class _DataParallel(Strategy):
    def place(self, model: Transformer) -> None:
        super().place(model)
        self._reducer = reducer_for([one for one in model.parameters() if one.requires_grad], self.group, self._wire)

    def begin_update(self, model: Transformer) -> None:
        self._reducer.clear()

    def before_last_pass(self) -> None:
        self._reducer.arm()

    def end_update(self, model: Transformer) -> None:
        self._reducer.finish()


class _FullyShardedDataParallel(Strategy):
    """Gradients are reduced in every pass. Kept until the last, they would be whole in each process's memory."""

    survives_oom = False

    def place(self, model: Transformer) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        self.loss_factor, mesh = self.group.size, self._mesh()
        narrow = MixedPrecisionPolicy(model.dtype, torch.float32, cast_forward_inputs=False)
        for block in model.blocks():
            fully_shard(block, mesh=mesh, mp_policy=narrow)
        fully_shard(model, mesh=mesh)


class _TensorParallel(Strategy):
    """Each process has some of the heads, and some of each feed-forward layer."""

    shares_batch = survives_oom = False

    def split_layers(self, model: Transformer) -> None:
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        mesh = self._mesh()
        model.local_heads //= self.group.size
        for block in model.blocks():
            linear = (name for name, module in block.named_modules() if isinstance(module, torch.nn.Linear))
            plan: Any = {name: RowwiseParallel() if name.endswith("output") else ColwiseParallel() for name in linear}
            parallelize_module(block, mesh, plan, src_data_rank=None)

    def end_update(self, model: Transformer) -> None:
        if self.device.type == "cpu":
            return
        # A GPU adds in no fixed order, so the copies of what is not split would drift apart.
        for weight in model.parameters():
            if weight.grad is not None and not is_sharded(weight):
                self.summed(local(weight.grad)).div_(self.group.size)


def choose_strategy(name: str, device: torch.device, group: ProcessGroup) -> Strategy:
    kinds = {"data": _DataParallel, "fsdp": _FullyShardedDataParallel, "tensor": _TensorParallel}
    return (kinds[name] if group.size > 1 else Strategy)(device, group)
