"""Starts the workers of a run, which are all processes but rank 0, or joins those that torchrun or srun has started."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import distributed

from seqsmith.config import Settings
from seqsmith.distributed.group import ProcessGroup
from seqsmith.utils import UserError
from seqsmith.utils.console import silenced
from seqsmith.utils.files import WINDOWS

_RENDEZVOUS = "SEQSMITH_RENDEZVOUS"  # names the folder where rank 0 meets the workers that it has started
_TIMEOUT = timedelta(days=2)  # long, because workers wait while rank 0 prepares the data; a death is noticed at once
_GRACE = 30  # seconds for a process to notice by itself that another has died


class ProcessLost(UserError):
    def __init__(self) -> None:
        super().__init__("a process of this run has died. Run the same command again to resume.")


def _launch_variables() -> Mapping[str, str]:
    """Return the environment with torchrun's variables, or the same variables made from srun's.

    The tasks of srun may be separate runs, so they form one only if they have been told where to meet.
    """
    given = os.environ
    if "RANK" in given or not given.keys() >= {"SLURM_STEP_NUM_TASKS", "MASTER_ADDR", "MASTER_PORT"}:
        return given
    size = given["SLURM_STEP_NUM_TASKS"]
    return {
        "RANK": given["SLURM_PROCID"],
        "WORLD_SIZE": size,
        # With --gpus-per-task 1 each task sees only its own GPU.
        "LOCAL_RANK": "0" if torch.cuda.device_count() == 1 else given["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": str(int(size) // int(given["SLURM_STEP_NUM_NODES"])),
    }


def launched_size() -> int:
    """Return the number of processes in the run that torchrun, srun or rank 0 has launched, or 1 if there is none."""
    variables = _launch_variables()
    return int(variables.get("WORLD_SIZE", 1)) if "RANK" in variables else 1


def is_worker() -> bool:
    return launched_size() > 1 and _launch_variables()["RANK"] != "0"


def process_count(request: Settings, stored: Settings | None = None) -> int:
    """Return how many processes to train with. By default a resumed run has as many as before."""
    launched, listed = launched_size(), (request.device or "").count(",") + 1
    launcher = "torchrun" if "RANK" in os.environ else "srun"
    for count, origin in ((launched, f"{launcher} has started"), (listed, "--device lists")):
        if count > 1:
            if request.processes not in (None, count):
                raise UserError(f"--processes is {request.processes}, and {origin} {count}")
            return count
    count = request.processes or (stored and stored.processes) or 1
    if count == 1 and request.parallel not in (None, "data"):
        raise UserError(f"--parallel {request.parallel} would have no effect, because there is one process")
    return count


@contextmanager
def _joined(rank: int, size: int, address: str) -> Iterator[ProcessGroup]:
    distributed.init_process_group("gloo", address, _TIMEOUT, size, rank)
    try:
        yield ProcessGroup(rank, size, int(_launch_variables().get("LOCAL_RANK", rank)))
    except RuntimeError as error:
        if not isinstance(error, distributed.DistError) and "gloo" not in str(error).lower():
            raise
        raise ProcessLost from error
    finally:
        with suppress(RuntimeError):
            distributed.destroy_process_group()


@contextmanager
def join_as_worker() -> Iterator[ProcessGroup]:
    """Join the process group as a worker."""
    address = "env://"
    if folder := os.environ.get(_RENDEZVOUS):
        # Exit when rank 0 does. It holds the other end of stdin, so the read returns only then.
        threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
        Path(folder, os.environ["RANK"]).touch()
        address = Path(folder, "store").as_uri()
    with silenced(), _joined(int(_launch_variables()["RANK"]), launched_size(), address) as group:
        yield group


@contextmanager
def launch(size: int) -> Iterator[ProcessGroup]:
    """Form the process group with this process as rank 0, so that a Python caller keeps its logs, errors and result."""
    if size == 1:
        yield ProcessGroup()
        return
    if WINDOWS:
        raise UserError(f"a run on Windows has one process, not {size}. Give --processes 1, or train under WSL.")
    workers = nullcontext("env://") if launched_size() > 1 else _started_workers(size)
    with workers as address, _joined(0, size, address) as group:
        yield group


@contextmanager
def _started_workers(size: int) -> Iterator[str]:
    """Start ranks 1 and up on this machine, yield the rendezvous address, and kill them at the end."""
    threads, ended = torch.get_num_threads(), threading.Event()
    threads_each = threads if "OMP_NUM_THREADS" in os.environ else max(1, threads // size)
    with TemporaryDirectory() as scratch:
        # Use the loopback interface, so that no port is open to other machines.
        interfaces = [name for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if name not in os.environ]
        os.environ.update(dict.fromkeys(interfaces, "lo0" if sys.platform == "darwin" else "lo"))
        common = os.environ | {_RENDEZVOUS: scratch, "WORLD_SIZE": str(size), "OMP_NUM_THREADS": str(threads_each)}
        workers = [
            subprocess.Popen(
                [sys.executable, "-P", "-c", "from seqsmith.training.run import run_worker; run_worker()"],
                stdin=subprocess.PIPE,
                env=common | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                start_new_session=True,  # Ctrl-C reaches only rank 0, which tells the workers
            )
            for rank in range(1, size)
        ]
        threading.Thread(target=_watch, args=(workers, ended), daemon=True).start()
        torch.set_num_threads(threads_each)
        try:
            # Wait for the workers here, because the rendezvous cannot be interrupted if one of them has died.
            while not all(Path(scratch, str(rank)).exists() for rank in range(1, size)):
                if any(worker.poll() is not None for worker in workers):
                    raise ProcessLost
                time.sleep(0.02)
            yield Path(scratch, "store").as_uri()
        finally:
            for name in interfaces:
                del os.environ[name]
            ended.set()
            torch.set_num_threads(threads)
            for worker in workers:
                with worker:
                    worker.kill()


def _watch(workers: list[subprocess.Popen[bytes]], ended: threading.Event) -> None:
    """Abort the process groups if a worker dies. gloo notices a death by itself, but NCCL would wait for ever."""
    while not ended.wait(1):
        if any(worker.poll() for worker in workers) and not ended.wait(_GRACE):
            with suppress(Exception):
                distributed.distributed_c10d._abort_process_group()
            return
