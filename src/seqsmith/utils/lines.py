"""Decoding files into lines. All text enters here, so a line means the same thing to every command."""

import codecs
import io
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO

from xopen import xopen

from seqsmith.utils.errors import UserError
from seqsmith.utils.files import os_errors

MAX_LINE = 1_000_000  # characters

# The decoder reads a block ahead, so a strict one would raise before the line with the bad bytes is reached. To report
# the right line, bad bytes are replaced by a lone surrogate, which valid text never decodes to.
_BAD_BYTES = "\udc80"
codecs.register_error("seqsmith-mark", lambda error: (_BAD_BYTES, error.end))


class Overlong(str):
    """An empty placeholder for a line of MAX_LINE characters or more, which is never held in memory."""


def read_fragments(path: Path, encoding: str | None) -> Iterator[str]:
    """Yield the text of a file, which may be compressed, as `decode_fragments` does."""
    if path.is_dir():
        raise UserError(f"{path} is a folder, and a text file is needed here")
    with os_errors("read", path):
        stream = xopen(path, "rb", threads=0)
    with stream:
        yield from decode_fragments(stream, str(path), encoding)


def decode_fragments(stream: IO[bytes], name: str, encoding: str | None) -> Iterator[str]:
    """Yield lines with their LF, without a byte-order mark. A line of over MAX_LINE characters comes in fragments."""
    text = io.TextIOWrapper(stream, encoding or "utf-8", errors="seqsmith-mark", newline="\n")
    number = 1
    try:
        fragment = text.readline(MAX_LINE + 1)
        if "\0" in fragment[:2] and len(fragment) > 2:  # UTF-16 with no byte-order mark passes for UTF-8 with NULs
            raise UnicodeError
        fragment = fragment.removeprefix("\ufeff")
        while fragment:
            if _BAD_BYTES in fragment:
                raise UnicodeError
            yield fragment
            number += fragment[-1] == "\n"
            fragment = text.readline(MAX_LINE + 1)
    except UnicodeError:
        if encoding is None:
            raise UserError(f"{name}, line {number}: this file must be saved as UTF-8") from None
        raise UserError(
            f"{name}, line {number}: this is not {encoding} text. "
            "Give the file's encoding with --encoding, such as latin-1, utf-16 or gbk."
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # each decompressor has exceptions of its own
        raise UserError(f"{name} is damaged or cut short, near line {number}: {error}") from error


def corpus_fragments(path: Path, encoding: str) -> Iterator[str]:
    """Yield what `read_fragments` does, but refuse a file whose lines end in CR alone: it would be one long line."""
    fragments = read_fragments(path, encoding)
    for first in islice(fragments, 1):
        if first[-1] != "\n" and first.count("\r") > 1:
            raise UserError(f"{path} ends its lines with CR alone. Only LF ends a line: use `tr '\\r' '\\n'` on it.")
        yield first
    yield from fragments


def whole_lines(fragments: Iterator[str]) -> Iterator[str]:
    """Yield lines without their LF or CRLF, and an `Overlong` for each that is too long. Only LF ends a line."""
    for fragment in fragments:
        if len(fragment) < MAX_LINE or fragment[-1] == "\n":
            yield fragment.rstrip("\r\n")
            continue
        for rest in fragments:
            if rest[-1] == "\n":
                break
        yield Overlong()


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Yield a file's lines. Give no encoding for files such as word lists, which are UTF-8 whatever --encoding says."""
    return whole_lines(read_fragments(path, encoding))


def refuse_overlong(lines: Iterable[str], name: Path | str) -> Iterator[str]:
    """Raise an error at an overlong line. This is for commands that answer every line, and so cannot drop one."""
    for number, line in enumerate(lines, 1):
        if isinstance(line, Overlong):
            raise UserError(f"{name}, line {number}: a line must have under {MAX_LINE:,} characters")
        yield line
