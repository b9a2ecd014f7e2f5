"""Monolingual text: lines or documents, from text, JSON and JSON Lines files."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from seqsmith.data.readers.json_records import read_json_records
from seqsmith.data.readers.paths import kind
from seqsmith.data.readers.record import Record
from seqsmith.utils.lines import MAX_LINE, corpus_fragments

DOCUMENT_END = "]]"
TEXT_KEYS = ("content", "text")
# Longer text is handed on in parts, so that no line or document has to fit in memory.
PART_CHARACTERS = 100_000

_SURROGATE = re.compile("[\ud800-\udfff]")


def read_texts(
    path: Path, encoding: str, unit: str | None, key: str | None, part: int = PART_CHARACTERS
) -> Iterator[Record]:
    """A record for each line or document, usable or not. `unit` defaults by the kind of file."""
    if kind(path) != "json":
        yield from _from_text(corpus_fragments(path, encoding), unit == "document", part)
        return
    for record in json_texts(path, encoding, key):
        if record.fault:
            yield record
        else:
            for passage in record.texts[0].split("\n") if unit == "line" else record.texts:
                yield from _parts(record.line, [passage], part)


def json_texts(path: Path, encoding: str, key: str | None) -> Iterator[Record]:
    """The whole text of each record, which is a string or an object that has one."""
    for line, text in read_json_records(path, encoding):
        if isinstance(text, dict):
            text = next((text[name] for name in ([key] if key else TEXT_KEYS) if name in text), None)
        if not isinstance(text, str):
            yield Record(line, ("",), "no_text")
        elif _SURROGATE.search(text):  # half an escaped emoji, which UTF-8 cannot hold
            yield Record(line, ("",), "bad_unicode")
        else:
            yield _record(line, text, continued=False)


def _from_text(fragments: Iterator[str], by_document: bool, part: int) -> Iterator[Record]:
    """Documents are separated by blank lines, or by a line of `]]`."""
    number = 0

    def onward(fragment: str) -> Iterator[str]:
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
            yield from _parts(number, onward(first), part)


def _separates(line: str) -> bool:
    return len(line) < MAX_LINE and line.rstrip() in ("", DOCUMENT_END)


def _record(line: int, text: str, continued: bool) -> Record:
    text = text.strip()
    if "\n" in text:  # so that CRLF and trailing spaces make no difference
        text = "\n".join(inner.rstrip() for inner in text.split("\n"))
    return Record(line, (text,), None if text else "empty", continued)


def _parts(line: int, fragments: Iterable[str], part: int) -> Iterator[Record]:
    """One text, cut where it must be at a line end or a space."""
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
