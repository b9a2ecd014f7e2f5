"""Parses a JSON array or JSON Lines one record at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from seqsmith.utils import UserError
from seqsmith.utils.lines import CHUNK, read_fragments

MAX_RECORD = 100_000_000  # characters

# Commas between JSON records are optional, so that one parser reads both an array and JSON Lines.
_BETWEEN = re.compile(r"[\s,]*")
_DECODER = json.JSONDecoder(strict=False)  # scraped text often has raw tabs inside its strings


class _Window:
    """The part of a JSON file that is in memory, and the place up to which it has been parsed."""

    def __init__(self, fragments: Iterator[str]) -> None:
        self._fragments = fragments
        self.text, self.place, self.line = "", 0, 1

    def extend(self) -> bool:
        """Read more, and return whether there was any. The unparsed text doubles, so that retries take linear time."""
        parts = [self.text[self.place :]]
        wanted = max(CHUNK, len(self.text) - self.place)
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
    """Yield each record of a JSON array or JSON Lines file, with its first line. The file may be larger than memory."""
    window, in_array = _Window(read_fragments(path, encoding, CHUNK)), False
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
            window.move(end)
            return value
        except json.JSONDecodeError as error:
            unfinished = error.msg.startswith("Unterminated") or error.pos > len(window.text) - 16
            if unfinished and len(window.text) - window.place > MAX_RECORD:
                problem = f"a record must have under {MAX_RECORD:,} characters"
            elif unfinished and window.extend():
                continue
            else:
                detail = f"{error.msg.removesuffix(' at')} at {window.text[error.pos : error.pos + 30]!r}"
                problem = f"broken JSON in the record that begins on line {window.line}: {detail}"
                window.move(error.pos)
        except (RecursionError, ValueError):
            problem = "a record is nested too deeply, or has a huge number"
        raise UserError(f"{path}, line {window.line}: {problem}")
