"""Log messages and progress bars, on stderr. `logging.getLogger("seqsmith").setLevel(...)` quiets both."""

import logging
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_public = logging.getLogger("seqsmith")
stderr_lost = threading.Event()  # set when a message could not be written, as when `| head` has exited

# File names and corpus text end up in messages, so their control characters must not reach the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


class _Stderr(logging.Handler):
    """A handler that looks up sys.stderr for each message, because the progress bar redirects it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        try:
            print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)
        except OSError:
            stderr_lost.set()


class _Log(logging.Logger):
    """A logger whose own handlers, such as a run's log file, get every message, however quiet the public logger is."""

    def isEnabledFor(self, level: int) -> bool:
        return True

    def handle(self, record: logging.LogRecord) -> None:
        for handler in self.handlers:
            handler.handle(record)
        if _public.isEnabledFor(record.levelno):
            _public.handle(record)


log = _Log("seqsmith")
_public.addHandler(_Stderr())
_public.setLevel(_public.level or logging.INFO)
_public.propagate = False


@contextmanager
def silenced() -> Iterator[None]:
    """Print nothing inside this block."""
    level = _public.level
    _public.setLevel(logging.ERROR)
    try:
        yield
    finally:
        _public.setLevel(level)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


@contextmanager
def progress_bar(total: int | None) -> Iterator[Callable[[int, str], None]]:
    """Yield a function that takes the amount done and a status text. The bar is drawn only on a terminal."""
    if not (sys.stderr.isatty() and _public.isEnabledFor(logging.INFO)):
        yield lambda done, status: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    columns = BarColumn(bar_width=20), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    console = Console(stderr=True)
    bar = Progress(*columns, console=console, transient=True, refresh_per_second=2, redirect_stdout=False)
    task = bar.add_task("", total=total)
    bar.start()
    try:
        yield lambda done, status: bar.update(task, completed=done, description=status)
    finally:
        with suppress(OSError):  # the terminal may have been closed
            bar.stop()


@contextmanager
def counting(what: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that shows how many are done: on a progress bar, and in a log line for each tenth."""
    tenths = 0

    def update(done: int) -> None:
        nonlocal tenths
        show(done, what)
        if total and done * 10 // total > tenths:
            tenths = done * 10 // total
            log.info(f"{what}: {done}/{total}")

    with progress_bar(total) as show:
        yield update
