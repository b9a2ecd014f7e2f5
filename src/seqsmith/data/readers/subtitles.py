"""Reads the words of SRT, WebVTT and ASS subtitles, one cue at a time."""

import re
from collections.abc import Iterator
from pathlib import Path

from seqsmith.data.readers.cells import one_line, unescaped
from seqsmith.data.readers.documents import in_parts
from seqsmith.data.readers.reading import Reading
from seqsmith.data.readers.record import Record
from seqsmith.utils import UserError
from seqsmith.utils.lines import MAX_LINE, read_lines, refuse_overlong

TIME_LINE = re.compile(r"\s*(\d+:)?\d+:\d\d[,.]\d+\s*-->")
_STYLE = re.compile(r"</?[A-Za-z][^<>]*>|<\d[\d:.]*>|\{\\[^{}]*\}")


def _cues(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Yield each cue's line number and text. Notes, styles and the names of cues are left out."""
    start, held, size = 0, list[str](), 0
    for number, line in enumerate(refuse_overlong(read_lines(path, encoding), path), 1):
        if (timed := TIME_LINE.match(line)) or (held and not line.strip()):
            if timed and held and held[-1].strip().isdecimal():  # the next cue's number, with no blank line before it
                held.pop()
            if start:
                yield start, "\n".join(held)
            start, held, size = number if timed else 0, [], 0
        elif start and line.strip():
            held.append(line)
            if (size := size + len(line)) >= MAX_LINE:
                raise UserError(f"{path}, line {start}: a subtitle must have under {MAX_LINE:,} characters")
        elif line.startswith("Dialogue:") and not re.search(r"\\p[1-9]", line):  # ASS, in which \p1 begins a drawing
            yield number, re.sub(r"\\[Nnh]", " ", re.sub(r"\{[^{}]*\}", "", line.split(",", 9)[-1]))
    if start:
        yield start, "\n".join(held)


def read_subtitles(path: Path, reading: Reading) -> Iterator[Record]:
    """Yield each cue as one line. With the unit `document`, the file is one document of those lines."""
    cues = ((line, one_line(unescaped(_STYLE.sub("", text)))) for line, text in _cues(path, reading.encoding))
    if reading.unit != "document":
        yield from (Record(line, (text,), None if text else "empty") for line, text in cues)
    else:
        yield from in_parts(1, (f"{text}\n" for _, text in cues if text), reading.part)
