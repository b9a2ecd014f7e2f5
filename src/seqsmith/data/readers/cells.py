"""Turns the cells that were chosen from a table or from records into a block."""

import html
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from seqsmith.data.readers.reading import Reading
from seqsmith.data.readers.record import Block, Record
from seqsmith.utils.lines import MAX_LINE

_SURROGATE = re.compile("[\ud800-\udfff]")  # half an escaped emoji, which UTF-8 cannot hold


def one_line(text: str) -> str:
    """Replace each line break, with the white space around it, by a space."""
    return " ".join(filter(None, map(str.strip, text.split("\n")))) if "\n" in text else text.strip()


def unescaped(text: str) -> str:
    """Decode entities such as `&amp;`. Without its semicolon an entity is text, as in `?a=1&copy=2`."""
    return re.sub(r"&#?\w{1,10};", lambda entity: html.unescape(entity[0]), text)


def as_text(value: Any) -> str | None:
    """Return a value as text, or None if it is not text. A list is taken for the sentences or words of one text."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return " ".join(value)
    return value if isinstance(value, str) else None


def _number_as_text(cell: Any) -> Any:
    if isinstance(cell, float) and math.isnan(cell):  # This is how pandas writes a missing value.
        return ""
    return str(cell) if isinstance(cell, int | float) else cell


def cell_block(lines: Sequence[int], columns: list[list[Any]], reading: Reading, listed: bool = False) -> Block:
    """`listed` says that a list in the place of a target holds alternatives."""
    if len(columns) == 1 + reading.paired and all(map(_is_plain, columns)):
        return Block.of_columns(lines, columns)
    rows = zip(lines, zip(*columns, strict=True), strict=True)
    return Block.of_records([one for line, cells in rows for one in records_of(line, cells, reading, listed)])


def _is_plain(column: list[Any]) -> bool:
    """Return whether every cell is one short line of valid text, at far less cost than looking at each."""
    try:
        joined = "".join(column)
        joined.encode()
    except (TypeError, UnicodeEncodeError):
        return False
    return "\n" not in joined and (len(joined) < MAX_LINE or max(map(len, column)) < MAX_LINE)


def records_of(line: int, cells: Sequence[Any], reading: Reading, listed: bool = False) -> Iterator[Record]:
    """Yield a record for each text, or else a pair for each target. None stands for a cell that is missing."""
    if not reading.paired:
        yield from (checked_record(line, [as_text(cell)]) for cell in [cell for cell in cells if cell] or cells[:1])
        return
    source, *others = map(_number_as_text, cells)
    targets = [one for cell in others for one in (cell if listed and isinstance(cell, list) else [cell])]
    for target in [one for one in targets if one and str(one).strip()] or targets[:1] or [""]:
        texts = [text if reading.prompts else text and one_line(text) for text in map(as_text, (source, target))]
        too_long = max(len(text or "") for text in texts) >= MAX_LINE
        yield Record(line, ("", ""), "too_long") if too_long else checked_record(line, texts)


def checked_record(line: int, texts: Sequence[str | None]) -> Record:
    found = tuple(text.strip() for text in texts if text is not None)
    if len(found) < len(texts):
        return Record(line, ("",) * len(texts), "no_text")
    if any(map(_SURROGATE.search, found)):
        return Record(line, ("",) * len(texts), "bad_unicode")
    return Record(line, found, None if all(found) else "empty")
