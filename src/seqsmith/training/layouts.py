"""How a finished model is laid out over the processes. Nothing in the model knows of it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed
from torch.utils.checkpoint import checkpoint

from seqsmith.model.block import Block
from seqsmith.model.transformer import Transformer
from seqsmith.settings.schema import Settings
from seqsmith.training.group import Group
from seqsmith.training.reducer import reducer_for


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


def _blocks(model: Transformer) -> Iterator[Block]:
    return (module for module in model.modules() if isinstance(module, Block))


class Layout:
    """One process. Subclasses change what more of them call for."""

    shares_batch = True  # each process takes other examples
    survives_oom = True  # a process can give up a pass and still make the collectives that the others wait in
    loss_factor = 1  # undoes a mean over the processes

    def __init__(self, model: Transformer, settings: Settings, device: torch.device, group: Group) -> None:
        self.model, self.group, self._device = model, group, device
        if group.size > 1:
            self._wire: Any = distributed.new_group(backend=distributed.get_default_backend_for_device(device))
        self._split_layers()
        for block in _blocks(model):
            if settings.recompute:
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)  # type: ignore[method-assign]
            if settings.compile:
                block.compile(dynamic=True)
        if settings.compile:
            model.chunk_loss = torch.compile(model.chunk_loss, dynamic=True)
        self._place()

    def _split_layers(self) -> None:
        pass

    def _place(self) -> None:
        self.model.to(self._device)

    def _mesh(self) -> Any:
        from torch.distributed.device_mesh import DeviceMesh

        return DeviceMesh.from_group(self._wire, self._device.type)

    def begin_update(self) -> None:
        self.model.zero_grad()

    def before_last_pass(self) -> None:
        pass

    def end_update(self) -> None:
        """Leaves the gradients of the whole update. It is also called after a pass was given up."""

    def summed(self, value: Tensor) -> Tensor:
        if self.group.size > 1:
            distributed.all_reduce(value, group=self._wire)
        return value

    def norm(self, grads: list[Tensor]) -> Tensor:
        copied, sharded = ([local(grad) for grad in grads if is_sharded(grad) == kind] for kind in (False, True))
        norm = torch.nn.utils.get_total_norm(copied).to(self._device)
        return (norm**2 + self.summed(torch.nn.utils.get_total_norm(sharded) ** 2)).sqrt() if sharded else norm

    def shared_out(self, work: Callable[[Tensor], Tensor], stack: Tensor) -> Tensor:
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


class _Data(Layout):
    def _place(self) -> None:
        super()._place()
        self._reducer = reducer_for(
            [one for one in self.model.parameters() if one.requires_grad], self.group, self._wire
        )

    def begin_update(self) -> None:
        self._reducer.clear()

    def before_last_pass(self) -> None:
        self._reducer.arm()

    def end_update(self) -> None:
        self._reducer.finish()


class _FullySharded(Layout):
    """Gradients are reduced in every pass. Kept until the last, they would be whole in each process's memory."""

    survives_oom = False

    def _place(self) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        self.loss_factor, mesh = self.group.size, self._mesh()
        narrow = MixedPrecisionPolicy(self.model.dtype, torch.float32, cast_forward_inputs=False)
        for block in _blocks(self.model):
            fully_shard(block, mesh=mesh, mp_policy=narrow)
        fully_shard(self.model, mesh=mesh)


class _Tensor(Layout):
    """Each process has some of the heads, and some of each feed-forward layer."""

    shares_batch = survives_oom = False

    def _split_layers(self) -> None:
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        mesh = self._mesh()
        self.model.local_heads //= self.group.size
        for block in _blocks(self.model):
            linear = (name for name, module in block.named_modules() if isinstance(module, torch.nn.Linear))
            plan: Any = {name: RowwiseParallel() if name.endswith("output") else ColwiseParallel() for name in linear}
            parallelize_module(block, mesh, plan, src_data_rank=None)

    def end_update(self) -> None:
        if self._device.type == "cpu":
            return
        # A GPU adds in no fixed order, so the copies of what is not split would drift apart.
        for weight in self.model.parameters():
            if weight.grad is not None and not is_sharded(weight):
                self.summed(local(weight.grad)).div_(self.group.size)


def lay_out(model: Transformer, settings: Settings, device: torch.device, group: Group) -> Layout:
    kind = {"fsdp": _FullySharded, "tensor": _Tensor}.get(settings.parallel, _Data) if group.size > 1 else Layout
    return kind(model, settings, device, group)
