"""Communication among the processes of a run. A single process is a group of size one."""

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
    """All processes must call each method together. The methods use gloo on the CPU, so they never wait for a GPU."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0  # the rank among the processes of this machine

    def all_gather(self, work: Callable[[], Result]) -> list[Result]:
        """Call `work` in every process and return all results. A `UserError` in any process is raised in all."""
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
        """Call `work` on rank 0 only, as for writing a file, and return its result in every process."""
        results: list[Any] = self.all_gather(lambda: None if self.rank else work())
        return results[0]

    def scatter_map(self, work: Callable[[Sequence[Item]], Sequence[Result]], items: Sequence[Item]) -> list[Result]:
        """Split the items among the processes, apply `work`, and gather the results in the items' order."""
        parts = self.all_gather(lambda: work(items[self.rank :: self.size]))
        return [parts[index % self.size][index // self.size] for index in range(len(items))]

    def all_max(self, value: int) -> int:
        """Return the maximum of `value` over all processes."""
        if self.size == 1:
            return value
        distributed.all_reduce(shared := torch.tensor(value), distributed.ReduceOp.MAX)
        return int(shared)
