"""Reads a CSV or TSV file. Its first rows show its delimiter, its header and its columns."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, compress, count, islice, repeat
from operator import itemgetter
from pathlib import Path

from seqsmith.data.readers.cells import cell_block
from seqsmith.data.readers.columns import (
    MAX_COLUMNS,
    SAMPLE_ROWS,
    Column,
    choose_columns,
    is_english_and_other,
    is_known_name,
    is_words,
    language_of,
    languages_of,
)
from seqsmith.data.readers.delimited import Dialect, Row, batched, has_quoting
from seqsmith.data.readers.reading import Reading
from seqsmith.data.readers.record import Block, Fault
from seqsmith.data.readers.signatures import first_bytes
from seqsmith.utils import UserError
from seqsmith.utils.lines import CHUNK, corpus_fragments, line_lists

_LANGUAGES = (
    "arabic|chinese|czech|dutch|english|finnish|french|german|hindi|italian|japanese|korean|polish|portuguese"
    "|russian|spanish|swedish|turkish|ukrainian|ar|cs|de|en|es|fi|fr|hi|it|ja|ko|nl|pl|pt|ru|sv|tr|uk|zh"
    "|ara|ces|deu|eng|fra|ita|jpn|kor|nld|por|rus|spa|zho"
)
# Format version 1 knew a header by these names alone, so they cannot change.
_COMMON_NAME = re.compile(
    rf"(source|target|src|tgt|trg|input|output|text|translation|reference|{_LANGUAGES})"
    r"([ _-](text|sentence|[a-z]{2}))?",
    re.IGNORECASE,
)
_MOST_TITLES = 20
_BARS, _NO_DELIMITER = " ||| ", "\x1f"

Numbered = list[tuple[int, Row]]


class Table:
    """It can be read once, because the file may be a pipe."""

    def __init__(self, path: Path, kind: str, reading: Reading) -> None:
        self._path, self._reading = path, reading
        self._fixed = reading.raw or reading.version == 1  # two columns, with a tab between them
        self._any_end = not self._fixed and kind != "text" and _ends_rows_with_cr(path)
        chunks = line_lists(path, reading.encoding, self._any_end)
        head = next(chunks, [])
        self._chunks = chain([head], chunks) if head else chunks
        self._dialect = self._find_dialect(head, kind)
        sample = self._sample(head, self._dialect)
        self.header, rows = self._split_header(sample)
        end = rows[0][0] if rows else len(head) + 1
        self._titles = [line for line, _ in sample if line < end and self.header]  # the lines down to the header

        body = [row for _, row in rows]
        self._width = _usual_width(body, 1 + reading.paired)
        if self.header and self._width == len(self.header) + 1 and not is_words(body[0][0] if body else "a"):
            self.header.insert(0, "")  # R gives its row numbers no name, and no cell in the header.
        self._width = 2 if self._fixed else min(len(self.header) or self._width, MAX_COLUMNS + 1)
        if self._width == 1 and self._dialect.delimiter != "\t":
            self._dialect = self._dialect._replace(delimiter=_NO_DELIMITER)
        body = [row + [""] * (self._width - len(row)) for row in body if not any(row[self._width :])]
        names = self.header if self.header and not self._fixed else [""] * self._width
        self.columns = [Column(name, [row[place] for row in body]) for place, name in enumerate(names[: self._width])]

    def _sample(self, head: list[str], dialect: Dialect) -> Numbered:
        """Return the first rows that are not empty, with their cells stripped."""
        rows: Numbered = []
        with suppress(UserError):  # The head may end inside a cell.
            for number, row in islice(dialect.rows(head, self._path), SAMPLE_ROWS):
                if any(cells := [cell.strip() for cell in row]):
                    rows.append((number, cells))
        return rows

    def _find_dialect(self, head: list[str], kind: str) -> Dialect:
        quoted = self._reading.quoted
        if self._fixed or (quoted and kind != "csv"):
            return Dialect("\t", bool(quoted), strict=self._fixed)
        tabs = [line.count("\t") for line in head[:SAMPLE_ROWS] if line.strip()]
        has_bars = 2 * sum(_BARS in line for line in head[:SAMPLE_ROWS]) > len(tabs)
        if sum(map(bool, tabs)) > (0.5 * len(tabs) if kind == "csv" or has_bars else 0):
            if quoted is None:
                again = corpus_fragments(self._path, self._reading.encoding, CHUNK, self._any_end)
                chunks = again if self._path.is_file() else ["\n".join(head)]
                quoted = has_quoting(chunks, max(tabs[0], Counter(filter(None, tabs)).most_common(1)[0][0]))
            return Dialect("\t", quoted)

        # Prose has commas too, so only a file that is known to be a table may be split at them.
        others = [Dialect(delimiter, quoted is not False) for delimiter in ("" if kind == "text" else ";|,")]
        shares = {one: self._regularity(head, one) for one in (Dialect(_BARS, False), *others)}
        best = max(shares, key=shares.__getitem__)
        if shares[best] >= (0.5 if kind == "csv" else 0.8):
            return best
        if kind != "csv":
            return Dialect("\t", False)
        # Lines of prose that were saved under this ending have commas here and there, and no header of two names.
        rows = [row for _, row in self._sample(head, others[-1])]
        if 0.1 * len(rows) < sum(len(row) == 1 for row in rows) < 0.95 * len(rows) and not _has_common_names(rows[0]):
            return Dialect(_NO_DELIMITER, bool(quoted))
        return others[-1]

    def _regularity(self, head: list[str], dialect: Dialect) -> float:
        """Return the share of the first rows that have the usual number of cells, which must be two or more."""
        rows = [row for _, row in self._sample(head, dialect)]
        if not rows or (len(rows[0]) == 1 and is_known_name(rows[0][0]) and " " not in rows[0][0]):
            return 0
        return list(map(len, rows)).count(_usual_width(rows, 2)) / len(rows)

    def _split_header(self, rows: Numbered) -> tuple[Row, Numbered]:
        """Return the header, which is empty if there is none, and the rows below it."""
        if self._reading.raw and not self._reading.quoted:
            return [], rows
        if self._fixed:
            rows = [(number, row[:2]) for number, row in rows if all(row[:2]) and row[1:] and not any(row[2:])]
        filled = [sum(map(bool, row)) for _, row in rows]
        for index, (number, row) in enumerate(rows[: 1 if self._fixed else _MOST_TITLES]):
            # Only titles come before a header. One with as many cells has no sentence, and an empty row sets it off.
            wide = [cell for place in range(index) if filled[place] >= filled[index] for cell in rows[place][1]]
            if wide and (rows[index - 1][0] == number - 1 or any(map(_is_sentence, filter(None, wide)))):
                continue
            below = rows[index + 1 :]
            if filled[index] == 1 and max(filled) > 1 and (self._reading.paired or len(row) > 1):
                continue
            if self._reading.quoted or _has_common_names(row):
                found = not index or max(filled[:index]) == 1 or _has_common_names(row)
            else:
                found = not self._fixed and _is_header(row, [cells for _, cells in below], self._reading, index == 0)
            if found:
                while below and _has_common_names(below[0][1]):  # such as languages under `source` and `target`
                    del below[0]
                return row, below
        return [], rows

    def choose(self) -> list[int]:
        return [0, 1] if self._fixed else choose_columns(self._path, self.columns, self._reading)

    def languages(self) -> list[str]:
        return languages_of(self.columns, self.choose())

    def blocks(self) -> Iterator[Block]:
        chosen = self.choose()
        if self._dialect.quoted:
            blocks = self._from_rows(self._dialect.rows(chain.from_iterable(self._chunks), self._path), chosen)
        else:
            blocks = self._from_lines(chosen)
        for block in blocks:
            for line in self._titles:
                for index in range(bisect_left(block.lines, line), bisect_right(block.lines, line)):
                    block.faults[index] = "header"
            yield block

    def _from_lines(self, chosen: list[int]) -> Iterator[Block]:
        """Split many lines with one call, unless one of them has too few or too many cells."""
        first, delimiter, width = 1, self._dialect.delimiter, self._width
        for lines in self._chunks:
            regular = set(map(str.count, lines, repeat(delimiter))) == {width - 1}
            if regular and width > 1 and len(chosen) == 1 + self._reading.paired:
                cells = delimiter.join(lines).split(delimiter)
                yield Block.of_columns(range(first, first + len(lines)), (cells[place::width] for place in chosen))
            else:
                yield from self._from_rows(self._dialect.rows(lines, self._path, first), chosen)
            first += len(lines)

    def _from_rows(self, numbered: Iterator[tuple[int, Row]], chosen: list[int]) -> Iterator[Block]:
        for lines, rows in batched(numbered):
            faults = self._blank_irregular(lines, rows, needed=max(chosen) + 1)
            columns = [list(map(itemgetter(place), rows)) for place in chosen]
            if self._fixed:  # Format version 1 kept the white space around a line break.
                columns = [[cell.replace("\n", " ") for cell in column] for column in columns]
            block = cell_block(lines, columns, self._reading)
            for line, fault in faults.items():
                block.reject(bisect_left(block.lines, line), fault)
            yield block

    def _blank_irregular(self, lines: Sequence[int], rows: list[Row], needed: int) -> dict[int, Fault]:
        """Replace the rows that have too few or too many cells by empty ones, and return their faults by line."""
        faults: dict[int, Fault] = {}
        blank = [""] * self._width
        for index in compress(count(), map(self._width.__ne__, map(len, rows))):
            row = rows[index]
            if len(row) < needed or any(map(str.strip, row[self._width :])):
                rows[index] = blank
                if not row or any(map(str.strip, row)):
                    faults[lines[index]] = "columns" if row else "too_long"
        return faults

    def records(self) -> Iterator[tuple[int, dict[str, str]]]:
        """Yield each row's cells by the names of their columns, or without a header by their numbers."""
        names = [column.name or str(number) for number, column in enumerate(self.columns, 1)]
        for line, row in self._dialect.rows(chain.from_iterable(self._chunks), self._path):
            if line not in self._titles and (not row or any(map(str.strip, row))):
                regular = not any(map(str.strip, row[self._width :]))
                yield line, dict(zip(names, map(str.strip, row), strict=False)) if regular else {}


def _ends_rows_with_cr(path: Path) -> bool:
    """Return whether rows end in CR alone, as in Excel's "CSV (Macintosh)". An LF is then a break within a cell."""
    start = first_bytes(path).replace(b"\0", b"") if path.is_file() else b""
    return b"\r\n" not in start and start.count(b"\r") > max(1, 2 * start.count(b"\n"))


def _usual_width(rows: Iterable[Row], least: int) -> int:
    widths = Counter(len(row) for row in rows if len(row) >= least)
    return max(sorted(widths), key=widths.__getitem__, default=least)


def _has_common_names(row: Row) -> bool:
    names = list(filter(None, row))
    return len(set(names)) == len(names) > 1 and all(map(_COMMON_NAME.fullmatch, names))


def _is_sentence(cell: str) -> bool:
    return len(cell) > 60 or cell[-1] in "!?。" or (cell[-1] == "." and len(cell) > 4)


def _is_header(row: Row, below: list[Row], reading: Reading, is_first: bool) -> bool:
    names = list(filter(None, row))
    wanted = {name.casefold() for name in reading.columns if not name.isdecimal()}
    if wanted and wanted <= {name.casefold() for name in names}:
        return True
    if any(map(_is_sentence, names)):
        return False
    if row == ["0", "1"] and below and all(map(is_words, below[0])):  # pandas numbers the columns that have no names.
        return True
    # A name, or an empty first cell, above numbers or addresses.
    for place, name in enumerate(row[:MAX_COLUMNS]):
        values = [cells[place] for cells in below[:50] if cells[place:] and cells[place]]
        named = is_words(name) or is_known_name(name) or (place == 0 and not name)
        if named and len(row) > 1 and len(values) >= 0.9 * len(below[:50]) > 0 and not any(map(is_words, values)):
            return True
    if len(names) == 1:
        return is_first and (is_known_name(names[0]) or (len(names[0]) > 3 and bool(language_of(names[0]))))
    # A column may also hold the code of each row's language.
    names = [name for place, name in enumerate(row) if name and not (below and below[0][place : place + 1] == [name])]
    if len(set(map(str.casefold, names))) < 2 or any(map(str.isdecimal, names)):
        return False
    roles = sum(map(is_known_name, names))
    languages = {code.lower() for name in names if not is_known_name(name) and (code := language_of(name))}
    # Short words such as "no" and "non" are also codes, so one language must be a common one or be named in full.
    of_languages = filter(language_of, names)
    certain = roles or any(_COMMON_NAME.fullmatch(name) or len(name.encode()) > 3 for name in of_languages)
    return bool(certain and roles + len(languages) >= 2) or is_english_and_other(names)
