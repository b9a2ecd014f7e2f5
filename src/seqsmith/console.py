"""Messages and progress for people, on stderr. `logging.getLogger("seqsmith").setLevel(...)` quiets both."""

import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger("seqsmith")

# File names and corpus text end up in messages, and must not be able to drive the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


class _Stderr(logging.Handler):
    """Looks sys.stderr up each time, because the progress bar redirects it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)


log.addHandler(_Stderr())
log.setLevel(logging.INFO)
log.propagate = False


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


@contextmanager
def progress_bar(total: int) -> Iterator[Callable[[int, str], None]]:
    """Yields a function of the work done and a status. Without a terminal the log lines are enough."""
    if not (sys.stderr.isatty() and log.isEnabledFor(logging.INFO)):
        yield lambda done, status: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    columns = BarColumn(bar_width=20), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, refresh_per_second=2, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total)
        yield lambda done, status: bar.update(task, completed=done, description=status)
