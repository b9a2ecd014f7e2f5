"""Starts the other processes of a run, or joins those that torchrun has started."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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

_RENDEZVOUS = "SEQSMITH_RENDEZVOUS"
_PATIENCE = timedelta(days=2)  # the others wait while the first prepares the data; a death shows at once
_GRACE = 30  # seconds for a process to notice by itself that another has died


class ProcessLost(UserError):
    def __init__(self) -> None:
        super().__init__("a process of this run has died. Run the same command again to resume.")


def launched_size() -> int:
    """How many processes torchrun, or the first process, has started."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def is_worker() -> bool:
    return launched_size() > 1 and os.environ["RANK"] != "0"


def process_count(request: Settings, stored: Settings | None = None) -> int:
    """A resumed run that is given only its folder has as many as before."""
    listed, launched = (request.device or "").count(",") + 1, launched_size()
    if launched > 1 and request.processes not in (None, launched):
        raise UserError(f"--processes is {request.processes}, and torchrun has started {launched}")
    if launched == 1 and listed > 1 and request.processes not in (None, listed):
        raise UserError(f"--processes is {request.processes}, and --device lists {listed}")
    count = launched if launched > 1 else request.processes or (listed if listed > 1 else stored and stored.processes)
    if (count or 1) == 1 and request.parallel not in (None, "data"):
        raise UserError(f"--parallel {request.parallel} would have no effect, because there is one process")
    if WINDOWS and (count or 1) > 1:
        raise UserError(f"a run on Windows has one process, not {count}. Give --processes 1, or train under WSL.")
    return count or 1


@contextmanager
def _joined(rank: int, size: int, address: str) -> Iterator[ProcessGroup]:
    distributed.init_process_group("gloo", address, _PATIENCE, size, rank)
    try:
        yield ProcessGroup(
            rank, size, int(os.environ.get("LOCAL_RANK", rank)), int(os.environ.get("LOCAL_WORLD_SIZE", size)) == size
        )
    except RuntimeError as error:
        if not isinstance(error, distributed.DistError) and "gloo" not in str(error).lower():
            raise
        raise ProcessLost from error
    finally:
        with suppress(RuntimeError):
            distributed.destroy_process_group()


@contextmanager
def following() -> Iterator[ProcessGroup]:
    if _RENDEZVOUS in os.environ:  # the first process holds the other end of stdin
        threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
        Path(os.environ[_RENDEZVOUS], os.environ["RANK"]).touch()
    address = Path(os.environ[_RENDEZVOUS], "store").as_uri() if _RENDEZVOUS in os.environ else "env://"
    with silenced(), _joined(int(os.environ["RANK"]), launched_size(), address) as group:
        yield group


@contextmanager
def leading(size: int) -> Iterator[ProcessGroup]:
    """This process is the first, so a Python caller keeps its logging, its errors and its return value."""
    if size == 1:
        yield ProcessGroup()
    elif launched_size() > 1:
        with _joined(0, size, "env://") as group:
            yield group
    else:
        with _followers(size) as address, _joined(0, size, address) as group:
            yield group


@contextmanager
def _followers(size: int) -> Iterator[str]:
    threads, ended = torch.get_num_threads(), threading.Event()
    share = threads if "OMP_NUM_THREADS" in os.environ else max(1, threads // size)
    with TemporaryDirectory() as scratch:
        # Their traffic stays on this machine, so it needs no port that others can reach.
        interfaces = [name for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if name not in os.environ]
        os.environ.update(dict.fromkeys(interfaces, "lo0" if sys.platform == "darwin" else "lo"))
        common = os.environ | {_RENDEZVOUS: scratch, "WORLD_SIZE": str(size), "OMP_NUM_THREADS": str(share)}
        followers = [
            subprocess.Popen(
                [sys.executable, "-P", "-c", "from seqsmith.training.run import run_worker; run_worker()"],
                stdin=subprocess.PIPE,
                env=common | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                start_new_session=True,  # Ctrl-C goes to the first, which tells the others
            )
            for rank in range(1, size)
        ]
        threading.Thread(target=_watch, args=(followers, ended), daemon=True).start()
        torch.set_num_threads(share)
        try:
            # A wait in the rendezvous for a process that has died could not be broken into.
            while not all(Path(scratch, str(rank)).exists() for rank in range(1, size)):
                if any(follower.poll() is not None for follower in followers):
                    raise ProcessLost
                time.sleep(0.02)
            yield Path(scratch, "store").as_uri()
        finally:
            for name in interfaces:
                del os.environ[name]
            ended.set()
            torch.set_num_threads(threads)
            for follower in followers:
                with follower:
                    follower.kill()


def _watch(followers: list[subprocess.Popen[bytes]], ended: threading.Event) -> None:
    """gloo notices a death at once. NCCL would wait on the GPU for ever, unless its groups are aborted."""
    while not ended.wait(1):
        if any(follower.poll() for follower in followers) and not ended.wait(_GRACE):
            with suppress(Exception):
                distributed.distributed_c10d._abort_process_group()
            return
