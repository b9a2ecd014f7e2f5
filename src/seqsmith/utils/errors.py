"""Exceptions that end a command early and are not bugs."""

import importlib
from textwrap import shorten
from typing import Any

SIGPIPE = 13  # Windows has no such signal, but a closed pipe gives the same exit status there.


class UserError(Exception):
    """A problem that the user can fix. Its message is shown without a traceback."""


def first_line(error: BaseException) -> str:
    """Return the start of a library's error message, short enough to quote in one of ours."""
    return shorten(str(error).strip().partition("\n")[0], 200, placeholder="...") or type(error).__name__


def import_optional(module: str, message: str) -> Any:
    """Import a library that only some users need. If it is not installed, raise a UserError with `message`."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UserError(message) from None


class Interrupted(KeyboardInterrupt):
    """A signal stopped training, and the run was saved first."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


class Diverged(UserError):
    """Training has diverged, so the weights are useless and must not be saved."""

    def __str__(self) -> str:
        return (
            f"training has diverged: {self.args[0]}. Earlier checkpoints are kept. "
            "Start a run with a lower --optimizer.lr or a longer --schedule.warmup."
        )
