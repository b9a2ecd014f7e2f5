"""Bytes to lines. All text enters here, so a line means the same thing to every command."""

import codecs
import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from xopen import xopen

from seqsmith.errors import UserError
from seqsmith.files import os_errors

MAX_LINE = 1_000_000  # characters

# Decoding works a block ahead of the lines. Marking bad bytes, where strict decoding would raise, keeps
# the line number. Valid text never decodes to a lone surrogate.
_BAD_BYTES = "\udc80"
codecs.register_error("seqsmith-mark", lambda error: (_BAD_BYTES, error.end))


class Overlong(str):
    """Stands for a line of more than MAX_LINE characters, which is never held in memory."""


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """The lines of a file, which may be compressed."""
    if path.is_dir():
        raise UserError(f"{path} is a folder, and a text file is needed here")
    with os_errors("read", path):
        stream = xopen(path, "rb", threads=0)
    with stream:
        yield from decode_lines(stream, str(path), encoding)


def decode_lines(stream: IO[bytes], name: str, encoding: str) -> Iterator[str]:
    """Only LF ends a line. A CR before it and a byte-order mark are not part of the text."""
    text = io.TextIOWrapper(stream, encoding, errors="seqsmith-mark", newline="\n")
    number = 1
    try:
        while line := text.readline(MAX_LINE + 1):
            # UTF-16 without a mark is valid UTF-8, full of NULs.
            if _BAD_BYTES in line or (number == 1 and "\0" in line[:2] and len(line) > 2):
                raise UnicodeError
            if len(line) > MAX_LINE and not line.endswith("\n"):
                while line and not line.endswith("\n"):
                    line = text.readline(MAX_LINE)
                yield Overlong()
            elif number > 1 or (line := line.removeprefix("\ufeff")):
                yield line.rstrip("\r\n")
            number += 1
    except UnicodeError:
        raise UserError(
            f"{name}, line {number}: this is not {encoding} text. "
            "Give the file's encoding with --encoding, such as latin-1, utf-16 or gbk."
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # each decompressor has exceptions of its own
        raise UserError(f"{name} is damaged or cut short, near line {number}: {error}") from error


def refuse_overlong(lines: Iterable[str], name: Path | str) -> Iterator[str]:
    """For commands that answer every line, and so cannot drop one."""
    for number, line in enumerate(lines, 1):
        if isinstance(line, Overlong):
            raise UserError(f"{name}, line {number}: a line may hold at most {MAX_LINE:,} characters")
        yield line
