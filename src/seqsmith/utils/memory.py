"""Measuring this process's memory, and making glibc keep what is freed while a model computes.

By default glibc hands large blocks back to the kernel, and every update or decoding step faults them in again.
"""

import ctypes
import os
import platform
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -2, -3, -4  # from malloc.h
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: 2**31 - 1, _TOP_PAD: 64 << 20}
# The earlier options cannot be restored exactly: glibc does not report them, and stops adapting its two thresholds once
# any option is set. These are its defaults, with thresholds from the range within which it would adapt them.
_USUAL = {_MMAP_MAX: 65_536, _MMAP_THRESHOLD: 1 << 20, _TRIM_THRESHOLD: 2 << 20, _TOP_PAD: 128 << 10}

_lock = threading.Lock()
_users = 0


def peak_memory() -> int:
    """Return the most memory that this process has held, in bytes."""
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def machine_memory() -> int:
    """Return the bytes of memory that this machine has, or this container if it has a lower limit."""
    if sys.platform == "win32":
        import psutil

        return psutil.virtual_memory().total
    installed, container = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text("ascii").strip() if container.exists() else "max"
    return min(installed, int(limit)) if limit.isdecimal() else installed


def _set_options(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        for option, value in options.items():
            library.mallopt(option, value)
        if options is _USUAL:
            library.malloc_trim(0)


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Keep freed memory inside this block. It is given back when the last such block in the process ends."""
    global _users
    with _lock:
        _users += 1
        if _users == 1:
            _set_options(_KEEPING)
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _set_options(_USUAL)
