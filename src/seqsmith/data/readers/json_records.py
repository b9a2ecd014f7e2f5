"""Streams the records of a JSON array or a JSON Lines file, so that it may be larger than memory."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from seqsmith.utils import UserError
from seqsmith.utils.lines import read_fragments

MAX_RECORD = 100_000_000  # characters

# Commas between records are optional, which is all that tells an array from JSON Lines.
_BETWEEN = re.compile(r"[\s,]*")
_DECODER = json.JSONDecoder(strict=False)  # scraped text often has raw tabs inside its strings
_BLOCK = 1 << 20


class _Window:
    """The part of the file that is in memory."""

    def __init__(self, fragments: Iterator[str]) -> None:
        self._fragments = fragments
        self.text, self.place, self.line = "", 0, 1

    def extend(self) -> bool:
        """At least doubles what is unread, so that parsing a long record again and again stays linear."""
        parts, wanted = [self.text[self.place :]], max(_BLOCK, len(self.text) - self.place)
        for fragment in self._fragments:
            parts.append(fragment)
            if (wanted := wanted - len(fragment)) <= 0:
                break
        if len(parts) > 1:
            self.text, self.place = "".join(parts), 0
        return len(parts) > 1

    def move(self, place: int) -> None:
        self.line += self.text.count("\n", self.place, place)
        self.place = place

    def next_character(self) -> str:
        while True:
            self.move(_BETWEEN.match(self.text, self.place).end())  # type: ignore[union-attr]
            if self.place < len(self.text) or not self.extend():
                return self.text[self.place : self.place + 1]


def read_json_records(path: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    """Each record with the line on which it begins."""
    window, in_array = _Window(read_fragments(path, encoding)), False
    while character := window.next_character():
        if character == ("]" if in_array else "["):
            in_array = not in_array
            window.move(window.place + 1)
        else:
            yield window.line, _parse(window, path)
    if in_array:
        raise UserError(f"{path}, line {window.line}: broken JSON: the file ends before its array does")


def _parse(window: _Window, path: Path) -> Any:
    while True:
        try:
            value, end = _DECODER.raw_decode(window.text, window.place)
        except json.JSONDecodeError as error:
            unfinished = error.msg.startswith("Unterminated") or error.pos > len(window.text) - 16
            if unfinished and len(window.text) - window.place > MAX_RECORD:
                raise UserError(
                    f"{path}, line {window.line}: a record must have under {MAX_RECORD:,} characters"
                ) from None
            if unfinished and window.extend():
                continue
            begun = window.line
            window.move(error.pos)
            raise UserError(
                f"{path}, line {window.line}: broken JSON in the record that begins on line {begun}: "
                f"{error.msg.removesuffix(' at')} at {window.text[error.pos : error.pos + 30]!r}"
            ) from None
        except (RecursionError, ValueError):
            raise UserError(
                f"{path}, line {window.line}: a record is nested too deeply, or has a huge number"
            ) from None
        window.move(end)
        return value
