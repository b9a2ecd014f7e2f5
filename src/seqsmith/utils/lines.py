"""Decoding files into lines. All text enters here, so a line means the same thing to every command."""

import codecs
import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from xopen import xopen

from seqsmith.utils.errors import UserError
from seqsmith.utils.files import atomic_file, os_errors

MAX_LINE = 1_000_000  # characters
CHUNK = 1 << 19  # characters decoded at once. It is under MAX_LINE, so only a chunk's last line can be overlong.

# The decoder reads a block ahead, so a strict one would raise before the line with the bad bytes is reached. To report
# the right line, bad bytes are replaced by a lone surrogate, which valid text never decodes to.
_BAD_BYTES = "\udc80"
codecs.register_error("seqsmith-mark", lambda error: (_BAD_BYTES, error.end))


class Overlong(str):
    """An empty placeholder for a line of MAX_LINE characters or more, which is never held in memory."""


def open_bytes(path: Path) -> IO[bytes]:
    """Open a file that may be compressed."""
    if path.is_dir():
        raise UserError(f"{path} is a folder, and a text file is needed here")
    with os_errors("read", path):
        return xopen(path, "rb", threads=0)


def write_output(path: Path, chunks: Iterable[bytes]) -> None:
    """Write a file that is compressed if its name says so, and that appears only when it is whole."""
    with atomic_file(path, path.with_name(f".partial.{path.name}")) as partial, xopen(partial, "wb", threads=0) as file:
        file.writelines(chunks)


def read_fragments(path: Path, encoding: str | None, size: int = 0, any_end: bool = False) -> Iterator[str]:
    """Yield the text of a file, which may be compressed, as `decode_fragments` does."""
    with open_bytes(path) as stream:
        yield from decode_fragments(stream, str(path), encoding, size, any_end)


def decode_fragments(
    stream: IO[bytes], name: str, encoding: str | None, size: int = 0, any_end: bool = False
) -> Iterator[str]:
    """Yield lines with their LF, without a byte-order mark. A line of over MAX_LINE characters comes in fragments.

    With `size`, that many characters come at once, together with the rest of the line in which they end.
    With `any_end`, a lone CR ends a line too.
    """
    text = io.TextIOWrapper(stream, encoding or "utf-8", errors="seqsmith-mark", newline=None if any_end else "\n")
    number = 1
    try:
        fragment = text.read(size) + text.readline(MAX_LINE + 1)
        if "\0" in fragment[:2] and len(fragment) > 2:  # UTF-16 with no byte-order mark passes for UTF-8 with NULs
            raise UnicodeError
        fragment = fragment.removeprefix("\ufeff")
        while fragment:
            if (place := fragment.find(_BAD_BYTES)) >= 0:
                number += fragment.count("\n", 0, place)
                raise UnicodeError
            yield fragment
            number += fragment.count("\n")
            fragment = text.read(size) + text.readline(MAX_LINE + 1)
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


def corpus_fragments(path: Path, encoding: str, size: int = 0, any_end: bool = False) -> Iterator[str]:
    """Yield what `read_fragments` does, but refuse a file whose lines end in CR alone: it would be one long line."""
    for number, fragment in enumerate(read_fragments(path, encoding, size, any_end)):
        if not number and "\n" not in fragment and fragment.count("\r") > 1:
            raise UserError(f"{path} ends its lines with CR alone. Only LF ends a line: use `tr '\\r' '\\n'` on it.")
        yield fragment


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


def line_lists(path: Path, encoding: str, any_end: bool = False) -> Iterator[list[str]]:
    """Yield a corpus file's lines many at a time, which is much faster. They lose their LF, and keep any CR."""
    skipping = False
    for chunk in corpus_fragments(path, encoding, CHUNK, any_end):
        lines = chunk.split("\n")
        unfinished = lines.pop()
        if skipping:
            if not lines:
                continue
            del lines[0]
        if unfinished:
            lines.append(unfinished)
        skipping = len(unfinished) >= MAX_LINE
        if lines:
            if len(lines[-1]) >= MAX_LINE:
                lines[-1] = Overlong()
            yield lines


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Yield a file's lines. Give no encoding for files such as word lists, which are UTF-8 whatever --encoding says."""
    return whole_lines(read_fragments(path, encoding))


def refuse_overlong(lines: Iterable[str], name: Path | str) -> Iterator[str]:
    """Raise an error at an overlong line. This is for commands that answer every line, and so cannot drop one."""
    for number, line in enumerate(lines, 1):
        if isinstance(line, Overlong):
            raise UserError(f"{name}, line {number}: a line must have under {MAX_LINE:,} characters")
        yield line
