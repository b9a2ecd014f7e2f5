"""Reads monolingual text as lines or as documents, and cuts what is too long to hold into parts."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from seqsmith.data.readers.reading import Reading
from seqsmith.data.readers.record import Block, Record, in_blocks
from seqsmith.utils.lines import CHUNK, MAX_LINE, corpus_fragments

DOCUMENT_END = "]]"


def read_plain(path: Path, reading: Reading) -> Iterator[Block]:
    """Yield the lines or the documents of a text file, usable or not."""
    if reading.unit == "document":
        yield from in_blocks(_from_text(corpus_fragments(path, reading.encoding), True, reading.part))
        return
    for block in _lines(corpus_fragments(path, reading.encoding, CHUNK), reading.part):
        if reading.version == 1:
            for index in [index for index, text in enumerate(block.columns[0]) if text == DOCUMENT_END]:
                block.reject(index, "empty")
        yield block


def _lines(chunks: Iterator[str], part: int) -> Iterator[Block]:
    done = 0

    def fragments(chunk: str) -> Iterator[str]:
        """Yield a chunk's lines, and those of the next chunks if it ends inside one."""
        while chunk:
            yield from (line[0] for line in re.finditer(r".*\n|.+", chunk))
            chunk = "" if chunk[-1] == "\n" else next(chunks, "")

    for chunk in chunks:
        lines = chunk.removesuffix("\n").split("\n")
        if max(map(len, lines)) < part:
            blocks = iter([Block.of_columns(range(done + 1, done + len(lines) + 1), [lines])])
        else:
            blocks = in_blocks(_from_text(fragments(chunk), False, part, done))
        del chunk, lines  # A huge line goes on through many chunks, and each is freed in turn.
        for block in blocks:
            done = block.lines[-1]
            yield block


def as_examples(blocks: Iterable[Block], reading: Reading) -> Iterator[Block]:
    """Take each whole text as a document, or with the unit `line` each of its lines, and cut long ones into parts."""

    def examples(record: Record) -> Iterator[Record]:
        if record.fault:
            yield record
            return
        text = _record(record.line, record.texts[0], continued=False).texts[0]
        for passage in text.split("\n") if reading.unit == "line" else [text]:
            yield from in_parts(record.line, [passage], reading.part)

    for block in blocks:
        if max(map(len, block.columns[0])) <= reading.part and "\n" not in "".join(block.columns[0]):
            yield block
        else:
            yield from in_blocks(example for record in block.records() for example in examples(record))


def _from_text(fragments: Iterator[str], by_document: bool, part: int, number: int = 0) -> Iterator[Record]:
    """Yield the records of a text file, in which documents are separated by blank lines or by a line of `]]`."""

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
            yield from in_parts(number, rest_of_record(first), part)


def _separates(line: str) -> bool:
    return len(line) < MAX_LINE and line.rstrip() in ("", DOCUMENT_END)


def _record(line: int, text: str, continued: bool) -> Record:
    text = text.strip()
    if "\n" in text:  # so that CRLF and trailing spaces make no difference
        text = "\n".join(inner.rstrip() for inner in text.split("\n"))
    return Record(line, (text,), None if text else "empty", continued)


def in_parts(line: int, fragments: Iterable[str], part: int) -> Iterator[Record]:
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
