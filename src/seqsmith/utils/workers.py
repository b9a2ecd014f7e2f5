"""Running jobs in this process, on a process pool, or on a Dask cluster."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, BrokenExecutor, Executor, Future, ProcessPoolExecutor, wait
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple, TypeVar

from seqsmith.utils.errors import UserError, import_optional
from seqsmith.utils.files import WINDOWS

Job = TypeVar("Job")
Result = TypeVar("Result")

_shared: Any = None  # in a pool's process, what `workers` was given to share


class WorkerDied(UserError):
    """A worker was killed, as for lack of memory, through no fault of the input."""


class Workers(NamedTuple):
    size: int
    executor: Executor | None  # None runs the jobs in this process
    shared: Any = None  # on a cluster, the handle of what every worker was sent

    def map(self, work: Callable[[Job], Result], jobs: Sequence[Job], watch: Callable[[int], None]) -> list[Result]:
        """Return the jobs' results in order. `watch` is called now and then with the number of finished jobs."""
        if self.executor is None:
            results = []
            for job in jobs:
                results.append(work(job))
                watch(len(results))
            return results
        with _reporting_deaths():
            with _main_not_imported():  # A pool starts its processes as jobs are submitted.
                futures = [self.executor.submit(work, job) for job in jobs]
            while True:
                done, pending = wait(futures, timeout=1, return_when=FIRST_EXCEPTION)
                for future in done:
                    future.result()
                watch(len(done))
                if not pending:
                    return [future.result() for future in futures]


def in_order(
    work: Callable[[Job], Result], jobs: Iterable[Job], count: int | None, scheduler: str | None
) -> Iterator[Result]:
    """Yield the results of a stream of jobs, of which only a few are in memory. A worker is sent `work` only once."""
    with workers(count, scheduler, work) as pool, _reporting_deaths():
        if pool.executor is None:
            yield from map(work, jobs)
            return
        pending: deque[Future[Result]] = deque()
        for job in jobs:
            with _main_not_imported():  # The job goes as bytes, because Dask would search all its lists for tasks.
                pending.append(pool.executor.submit(_do_shared, pool.shared, pickle.dumps(job)))
            if len(pending) > 3 * pool.size:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _do_shared(work: Any, job: bytes) -> Any:
    return (work or _shared)(pickle.loads(job))


@contextmanager
def _reporting_deaths() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, BrokenExecutor) or "KilledWorker" in (name := type(error).__name__) or "Cancelled" in name:
            raise WorkerDied("a worker died. What was finished is kept: run the same command again.") from error
        raise


@contextmanager
def _main_not_imported() -> Iterator[None]:
    """Keep spawned processes from running the user's script again. No job needs it, and it may have no main guard."""
    main = sys.modules["__main__"]
    # multiprocessing does not import a main module whose specification has this name.
    original, main.__spec__ = main.__spec__, ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main.__spec__ = original


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def workers(count: int | None, scheduler: str | None, shared: Any = None) -> Iterator[Workers]:
    if scheduler:
        dask = import_optional("distributed", "--scheduler needs Dask: install seqsmith with its extra [dask]")
        try:
            client = dask.Client(scheduler, timeout=10, set_as_default=False)
        except (OSError, ValueError) as error:
            raise UserError(f"cannot reach a Dask scheduler at {scheduler}: {error}") from None
        with client:
            handle = shared and client.scatter([shared], broadcast=True, hash=False)[0]
            yield Workers(max(1, sum(client.nthreads().values())), client.get_executor(pure=False), handle)
    elif (count := count or available_cores()) == 1 or multiprocessing.current_process().daemon:
        yield Workers(1, None)
    else:
        # Forking spares each worker the imports, but is not safe once other threads are running.
        forks = threading.active_count() == 1 and multiprocessing.get_all_start_methods()[0] != "spawn"
        context = multiprocessing.get_context("fork" if forks else "spawn")
        before = set(multiprocessing.active_children())
        count = min(count, 61) if WINDOWS else count  # Python refuses a larger pool there.
        pool = ProcessPoolExecutor(count, context, _begin_worker, (shared,))
        try:
            yield Workers(count, pool)
        except BaseException:
            for process in set(multiprocessing.active_children()) - before:
                process.kill()  # otherwise the error would be reported only when the longest job ends
            raise
        finally:
            pool.shutdown(cancel_futures=True)


def _begin_worker(shared: Any) -> None:
    global _shared
    _shared = shared
    gc.freeze()  # Sweeping what a fork has inherited would copy all of it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # each worker has one core

    def leave_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=leave_with_parent, daemon=True).start()
