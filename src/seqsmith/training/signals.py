"""Turns Ctrl-C, Ctrl-Break, SIGTERM, a hang-up and the loss of stderr into a request to save and stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from seqsmith.distributed.group import ProcessGroup
from seqsmith.utils.console import stderr_lost
from seqsmith.utils.errors import SIGPIPE, Interrupted

# Only Windows has SIGBREAK, and it has no SIGHUP.
_SIGNALS = [one for one in signal.Signals if one.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")]


class StopRequest:
    def __init__(self, group: ProcessGroup) -> None:
        self._group = group
        self.signal_number: int | None = None
        self._at_once = False

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # Schedulers repeat SIGTERM, and still want the save. A second Ctrl-C means now.
        if number == self.signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal_number = number
        if self._at_once:
            self.check()

    def check(self) -> None:
        """Raise Interrupted, in every process, if any of them has been asked to stop."""
        if number := self._group.all_max(self.signal_number or (SIGPIPE if stderr_lost.is_set() else 0)):
            self._at_once = False
            raise Interrupted(number)

    @contextmanager
    def listening(self) -> Iterator[None]:
        main = threading.current_thread() is threading.main_thread()  # No other thread may set a handler.
        # `nohup` asks for a hang-up to be ignored.
        heard = [one for one in _SIGNALS if one.name != "SIGHUP" or signal.getsignal(one) != signal.SIG_IGN]
        previous = {number: signal.signal(number, self._handle) for number in heard if main}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Let a signal interrupt this block at once if there is one process. Use it for work that changes nothing."""
        self._at_once = self._group.size == 1
        try:
            self.check()
            yield
        finally:
            self._at_once = False
