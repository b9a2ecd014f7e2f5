"""Lines in, lines out: in large batches when input is waiting, and at once when it is not."""

import errno
import os
import queue
import sys
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

from seqsmith.utils import UserError
from seqsmith.utils.lines import decode_fragments, read_lines, refuse_overlong, whole_lines

_BATCH_LINES, _BATCH_CHARACTERS = 4096, 4 << 20
_PATIENCE = 0.005  # seconds to wait for one more line


def input_batches(path: Path | None, encoding: str) -> Iterator[list[str]]:
    """If a line cannot be read, those before it are still answered."""
    name = str(path or "standard input")
    waiting: queue.Queue[str | Exception | None] = queue.Queue(_BATCH_LINES)

    def read() -> None:
        try:
            # A reader of its own: Python cannot shut down while a thread is blocked on sys.stdin.
            with open(0, "rb", closefd=False) as stdin:
                lines = read_lines(path, encoding) if path else whole_lines(decode_fragments(stdin, name, encoding))
                for line in refuse_overlong(lines, name):
                    waiting.put(line)
            waiting.put(None)
        except Exception as error:
            waiting.put(error)

    threading.Thread(target=read, daemon=True).start()
    batch: list[str] = []
    size = 0
    while True:
        try:
            item = waiting.get(timeout=_PATIENCE if batch else None)
        except queue.Empty:
            size = _BATCH_CHARACTERS
        else:
            if not isinstance(item, str):
                break
            batch.append(item)
            size += len(item)
        if len(batch) == _BATCH_LINES or size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
    if item is not None:
        raise item


def write_lines(lines: Iterable[str]) -> None:
    text = "".join(f"{line}\n" for line in lines)
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would complain again at exit
        if error.errno in (errno.EPIPE, errno.EINVAL):  # as with `| head`, for which Windows gives the second
            raise BrokenPipeError from error
        raise UserError(f"cannot write to standard output: {error.strerror}") from None
