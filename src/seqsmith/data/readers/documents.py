"""Reading monolingual text as lines or documents, from text, JSON and JSON Lines files."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from seqsmith.data.readers.paths import file_kind
from seqsmith.data.readers.record import Record
from seqsmith.utils import UserError
from seqsmith.utils.lines import MAX_LINE, corpus_fragments, read_fragments

DOCUMENT_END = "]]"
TEXT_KEYS = ("content", "text")
# Longer text is handed on in parts, so that no line or document has to fit in memory.
PART_CHARACTERS = 100_000
MAX_RECORD = 100_000_000  # characters in a JSON record

_SURROGATE = re.compile("[\ud800-\udfff]")
# Commas between JSON records are optional, so that one parser reads both an array and JSON Lines.
_BETWEEN = re.compile(r"[\s,]*")
_DECODER = json.JSONDecoder(strict=False)  # scraped text often has raw tabs inside its strings
_BLOCK = 1 << 20


def read_texts(
    path: Path, encoding: str, unit: str | None, key: str | None, part: int = PART_CHARACTERS
) -> Iterator[Record]:
    """Yield a record for each line or document, usable or not. By default, text gives lines and JSON documents."""
    if file_kind(path) != "json":
        yield from _from_text(corpus_fragments(path, encoding), unit == "document", part)
        return
    for record in json_texts(path, encoding, key):
        if record.fault:
            yield record
        else:
            passages = record.texts[0].split("\n") if unit == "line" else record.texts
            for passage in passages:
                yield from _parts(record.line, [passage], part)


def json_texts(path: Path, encoding: str, key: str | None) -> Iterator[Record]:
    """Yield the whole text of each JSON record. A record is a string, or an object with a text field."""
    for line, text in read_json_records(path, encoding):
        if isinstance(text, dict):
            keys = [key] if key else TEXT_KEYS
            text = next((text[name] for name in keys if name in text), None)
        if not isinstance(text, str):
            yield Record(line, ("",), "no_text")
        elif _SURROGATE.search(text):  # half an escaped emoji, which UTF-8 cannot hold
            yield Record(line, ("",), "bad_unicode")
        else:
            yield _record(line, text, continued=False)


def _from_text(fragments: Iterator[str], by_document: bool, part: int) -> Iterator[Record]:
    """Yield the records of a text file, in which documents are separated by blank lines or by a line of `]]`."""
    number = 0

    def rest_of_record(fragment: str) -> Iterator[str]:
        nonlocal number
        yield fragment
        while by_document or fragment[-1] != "\n":
            starts_line = fragment[-1] == "\n"
            if not (fragment := next(fragments, "")):
                return
            number += starts_line
            if starts_line and _separates(fragment):
                return
            yield fragment

    for first in fragments:
        number += 1
        if not by_document and len(first) <= part:
            yield _record(number, first, continued=False)
        elif not (by_document and _separates(first)):
            yield from _parts(number, rest_of_record(first), part)


def _separates(line: str) -> bool:
    return len(line) < MAX_LINE and line.rstrip() in ("", DOCUMENT_END)


def _record(line: int, text: str, continued: bool) -> Record:
    text = text.strip()
    if "\n" in text:  # so that CRLF and trailing spaces make no difference
        text = "\n".join(inner.rstrip() for inner in text.split("\n"))
    return Record(line, (text,), None if text else "empty", continued)


def _parts(line: int, fragments: Iterable[str], part: int) -> Iterator[Record]:
    """Yield one text as records of at most `part` characters, cut at a line end, a space or `。` where possible."""
    held: list[str] = []
    size, continued = 0, False
    for fragment in fragments:
        held.append(fragment)
        if (size := size + len(fragment)) > part:
            text, start = "".join(held), 0
            while len(text) - start > part:
                low, high = start + part // 2, start + part
                cut = next((place + 1 for mark in "\n 。" if (place := text.rfind(mark, low, high)) > 0), high)
                yield _record(line, text[start:cut], continued)
                start, continued = cut, True
            held, size = [text[start:]], len(text) - start
    yield _record(line, "".join(held), continued)


class _Window:
    """The part of a JSON file that is in memory, and the place up to which it has been parsed."""

    def __init__(self, fragments: Iterator[str]) -> None:
        self._fragments = fragments
        self.text, self.place, self.line = "", 0, 1

    def extend(self) -> bool:
        """Read more, and return whether there was any. The unparsed text doubles, so that retries take linear time."""
        parts = [self.text[self.place :]]
        wanted = max(_BLOCK, len(self.text) - self.place)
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
