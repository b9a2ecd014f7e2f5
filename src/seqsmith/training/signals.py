"""Turns SIGTERM and Ctrl-C into a request to stop at a point where the run can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from seqsmith.errors import Interrupted

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopRequest:
    def __init__(self) -> None:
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
        if self.signal_number is not None:
            self._at_once = False
            raise Interrupted(self.signal_number)

    @contextmanager
    def listening(self) -> Iterator[None]:
        main = threading.current_thread() is threading.main_thread()  # no other may set a handler
        previous = {number: signal.signal(number, self._handle) for number in _SIGNALS if main}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """For long work that changes nothing, and so can be abandoned at any point."""
        self._at_once = True
        try:
            self.check()
            yield
        finally:
            self._at_once = False
