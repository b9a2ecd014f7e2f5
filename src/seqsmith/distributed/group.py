"""The processes of a run, as the host sees them. One process is a group of one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import distributed

from seqsmith.utils import UserError

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class ProcessGroup:
    """Every method is collective. They go over gloo, and so never wait for a device."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0  # on this machine
    one_machine: bool = True

    def all_gather(self, work: Callable[[], Result]) -> list[Result]:
        """Each process's result. A user's error in any of them is raised in all."""
        if self.size == 1:
            return [work()]
        results: list[Any] = [None] * self.size
        try:
            own: Result | UserError = work()
        except UserError as error:
            own = error
        distributed.all_gather_object(results, own)
        for result in results:
            if isinstance(result, UserError):
                raise result
        return results

    def broadcast(self, work: Callable[[], Result]) -> Result:
        """For what only one process may do, such as writing."""
        results: list[Any] = self.all_gather(lambda: None if self.rank else work())
        return results[0]

    def scatter_map(self, work: Callable[[Sequence[Item]], Sequence[Result]], items: Sequence[Item]) -> list[Result]:
        """A result for each item, in order. Each item goes to one process."""
        parts = self.all_gather(lambda: work(items[self.rank :: self.size]))
        return [parts[index % self.size][index // self.size] for index in range(len(items))]

    def wait(self) -> None:
        self.largest(0)

    def largest(self, value: int) -> int:
        if self.size == 1:
            return value
        distributed.all_reduce(shared := torch.tensor(value), distributed.ReduceOp.MAX)
        return int(shared)
