"""Runs the same functions in this process, on a process pool, or on a Dask cluster."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, BrokenExecutor, Executor, ProcessPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from seqsmith.utils.errors import UserError

Job = TypeVar("Job")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Workers:
    count: int
    executor: Executor | None  # None is this process

    def map(self, work: Callable[[Job], Result], jobs: Sequence[Job], watch: Callable[[int], None]) -> list[Result]:
        """The results in order. `watch` is called now and then with how many jobs are done."""
        if self.executor is None:
            results = []
            for job in jobs:
                results.append(work(job))
                watch(len(results))
            return results
        try:
            futures = [self.executor.submit(work, job) for job in jobs]
            while True:
                done, pending = wait(futures, timeout=1, return_when=FIRST_EXCEPTION)
                for future in done:
                    future.result()
                watch(len(done))
                if not pending:
                    return [future.result() for future in futures]
        except Exception as error:
            if isinstance(error, BrokenExecutor) or type(error).__name__ in ("KilledWorker", "CancelledError"):
                raise UserError(
                    "a worker died. Finished shards are kept: run the same command again. "
                    '(A Python script must make this call under `if __name__ == "__main__":`.)'
                ) from error
            raise


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def workers(count: int | None, scheduler: str | None) -> Iterator[Workers]:
    if scheduler:
        with _dask_client(scheduler) as client:
            yield Workers(max(1, sum(client.nthreads().values())), client.get_executor(pure=False))
    elif (count := count or available_cores()) == 1:
        yield Workers(1, None)
    else:
        # Forking spares each worker the imports, but is not safe once other threads are running.
        forks = threading.active_count() == 1 and multiprocessing.get_all_start_methods()[0] != "spawn"
        context = multiprocessing.get_context("fork" if forks else "spawn")
        before = set(multiprocessing.active_children())
        pool = ProcessPoolExecutor(count, context, initializer=_begin_worker)
        try:
            yield Workers(count, pool)
        except BaseException:
            for process in set(multiprocessing.active_children()) - before:
                process.kill()  # or an error would be reported only after the longest job
            raise
        finally:
            pool.shutdown(cancel_futures=True)


def _begin_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # a core each

    def leave_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=leave_with_parent, daemon=True).start()


def _dask_client(scheduler: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise UserError("--scheduler needs Dask: install seqsmith with its extra [dask]") from None
    try:
        return Client(scheduler, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot reach a Dask scheduler at {scheduler}: {error}") from None
