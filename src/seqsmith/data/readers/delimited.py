"""Splits the lines of a CSV or TSV file into cells, and tells whether a TSV's quotes are text."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from seqsmith.utils import UserError
from seqsmith.utils.lines import CHUNK, MAX_LINE, Overlong

Row = list[str]  # An overlong line has no cells.

# A cell that is quoted as a spreadsheet would quote it, or else a quote and the rest of its cell.
_QUOTE = re.compile(r'"(?:(?<![^\t\n]")(?P<cell>(?:[^"]++|"")*+)"(?= *+(?:[\t\r\n]|\Z))|[^\t\n]*)')
_TWO_SPEAKERS = re.compile(r'(?<=[.!?…。！？])""(?=[^\s"])')  # as in "Yes.""No."
_ENOUGH_QUOTES = 200


class Dialect(NamedTuple):
    delimiter: str
    quoted: bool
    strict: bool = False  # whether a line that breaks the rules of quoting is dropped. If not, its quotes are text.

    def rows(self, lines: Iterable[str], path: Path, first: int = 1) -> Iterator[tuple[int, Row]]:
        """Yield each row with the number of the line on which it begins."""
        numbered = enumerate(lines, first)
        for number, line in numbered:
            if self.quoted and '"' in line:
                yield number, self._quoted_row(line, numbered, f"{path}, line {number}")
            else:
                yield number, [] if isinstance(line, Overlong) else line.split(self.delimiter)

    def _quoted_row(self, first: str, following: Iterator[tuple[int, str]], where: str) -> Row:
        size = 0

        def lines() -> Iterator[str]:
            nonlocal size
            for _, line in chain([(0, first)], following):
                size += len(line) + 1
                if size > MAX_LINE or isinstance(line, Overlong):
                    return
                yield (line.rstrip("\r ") if line.rstrip("\r ").endswith('"') else line.rstrip("\r")) + "\n"

        usual = csv.field_size_limit(MAX_LINE)  # The limit belongs to the whole process, so it is put back.
        try:
            spaced = self.delimiter != "\t"
            return next(csv.reader(lines(), delimiter=self.delimiter, skipinitialspace=spaced, strict=True))
        except csv.Error as error:
            if size > len(first) + 1 or "end of data" in str(error):
                raise UserError(
                    f"{where}: a quote opens a cell, and is not closed at the end of one within {MAX_LINE:,} "
                    "characters. If the quotes in this file are text, give --no-quoted."
                ) from None
            if '\\"' in first and not self.strict:  # Spark and MySQL escape a quote with a backslash.
                with suppress(csv.Error):
                    return next(csv.reader([first], delimiter=self.delimiter, escapechar="\\", strict=True))
            return [first] if self.strict or '\\"' in first else first.split(self.delimiter)
        finally:
            csv.field_size_limit(usual)


def batched(rows: Iterator[tuple[int, list[Any]]]) -> Iterator[tuple[list[int], list[list[Any]]]]:
    """Yield many rows at a time, with the numbers of their lines."""
    numbers, held, size = [], [], 0
    for number, row in rows:
        numbers.append(number)
        held.append(row)
        if (size := size + sum(map(len, map(str, row))) + 8 * len(row) + 8) > CHUNK:
            yield numbers, held
            numbers, held, size = [], [], 0
    if held:
        yield numbers, held


def has_quoting(chunks: Iterable[str], tabs: int) -> bool:
    """Return whether a TSV, whose lines should have this many tabs, is quoted as a spreadsheet quotes it.

    A spreadsheet quotes every cell that holds a quote, so each other quote speaks for plain text. A cell with doubled
    quotes, or one that mends lines with the wrong number of tabs, speaks for quoting. Quotes that are merely around a
    cell may be dialogue, unless they are around all text, or around exactly the cells with commas, as Excel has it.
    """
    signs: Counter[str] = Counter()
    around: Counter[str] = Counter()
    for chunk in chunks:
        for found in _QUOTE.finditer(chunk):
            signs[_sign(found, tabs)] += 1
        if not (signs["quoting"] or signs["text"]):
            bare, lines = _QUOTE.sub("", chunk), chunk.count("\n")
            with_bare_text = len(re.findall(r"[^\W\d_].*", bare)) if '"' in chunk else lines
            around.update(commas=bare.count(","), lines=lines, bare=with_bare_text)
        if signs.total() >= _ENOUGH_QUOTES:
            break
    if signs["quoting"] or signs["text"]:
        return signs["quoting"] > signs["text"]
    if signs.total() > 4 and around["bare"] <= max(1, 0.1 * around["lines"]):
        return True
    return bool(signs["comma"]) and not signs["needless"] and not around["commas"]


def _sign(found: re.Match[str], tabs: int) -> str:
    cell, text = found["cell"], found.string
    if cell is None:
        return "text"
    if "\t" in cell or "\n" in cell:
        start, end = text.rfind("\n", 0, found.start()) + 1, text.find("\n", found.end()) + 1 or len(text)
        lines = filter(str.strip, text[start:end].split("\n"))
        return "text" if all(line.count("\t") == tabs for line in lines) else "quoting"
    if '"' in cell:
        return "quoting" if '"' in _TWO_SPEAKERS.sub("", cell) else "text"
    return "comma" if "," in cell else "needless"
