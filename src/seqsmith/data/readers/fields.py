"""Reads the records of JSON, Parquet and Arrow files, whose fields may be nested."""

from collections.abc import Iterator, Sequence
from itertools import chain, groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

from seqsmith.data.readers.arrow import arrow_batches, arrow_values
from seqsmith.data.readers.cells import as_text, cell_block
from seqsmith.data.readers.columns import (
    MAX_COLUMNS,
    SAMPLE_ROWS,
    TARGET_NAME,
    TEXT_KEYS,
    Column,
    choose_columns,
    languages_of,
)
from seqsmith.data.readers.delimited import batched
from seqsmith.data.readers.json_stream import read_json_records
from seqsmith.data.readers.reading import Reading
from seqsmith.data.readers.record import Block
from seqsmith.utils.lines import CHUNK

_MOST_DEPTH, _MOST_ITEMS = 8, 8  # how far fields are looked for in nested objects, and in a list

Field = tuple[str | int, ...]  # the keys and indexes that lead to a value
Numbered = Iterator[tuple[int, Any]]


class Records:
    """It can be read once, because a JSON file may be a pipe."""

    def __init__(self, path: Path, kind: str, reading: Reading) -> None:
        self._path, self._kind, self._reading = path, kind, reading
        rest = _from_json(path, reading) if kind == "json" else _from_arrow(path, kind)
        samples: dict[Field, list[str]] = {}
        head, size = [], 0
        by_usual_key = reading.take == "text" and not reading.columns
        for line, record in islice(rest, SAMPLE_ROWS):
            head.append((line, record))
            for field, text in _leaves(record):
                if field in samples or len(samples) <= MAX_COLUMNS:
                    samples.setdefault(field, []).append(text[:1000].strip())
                size += len(text)
            if size > 4 * CHUNK or (by_usual_key and any((key,) in samples for key in TEXT_KEYS)):
                # With the usual key for text there is no field to choose, and sampling would slow down small files.
                break
        self._records, self._fields, self._empty = chain(head, rest), list(samples), not head
        self.columns = [
            Column(_name(field), values + [""] * (len(head) - len(values))) for field, values in samples.items()
        ]

    def choose(self) -> list[int]:
        return choose_columns(self._path, self.columns, self._reading)

    def languages(self) -> list[str]:
        return [] if self._empty else languages_of(self.columns, self.choose())

    def _choose_fields(self) -> list[list[Field]]:
        """Return the fields that may hold each text, in order of preference."""
        reading, names = self._reading, [column.name.lower() for column in self.columns]
        if reading.version == 1 and not reading.paired:
            return [[(key,) for key in reading.columns or TEXT_KEYS]]
        usual = [self._fields[names.index(key)] for key in TEXT_KEYS if key in names]
        if reading.take == "text":
            chooses = len(reading.languages) == 1 and not usual
        else:
            chooses = reading.paired or not usual or any(map(TARGET_NAME.fullmatch, names))
        if reading.paired or (any(self._fields) and (reading.columns or chooses)):
            return [[self._fields[place]] for place in self.choose()]
        return [[*((key,) for key in TEXT_KEYS), *usual]]

    def blocks(self) -> Iterator[Block]:
        if self._empty:
            return
        chosen, reading = self._choose_fields(), self._reading
        listed = any(TARGET_NAME.fullmatch(str(key)) for key in chosen[-1][0][-1:])
        for lines, columns in self._json_columns(chosen) if self._kind == "json" else self._arrow_columns(chosen):
            yield cell_block(lines, columns, reading, listed)

    def _json_columns(self, chosen: list[list[Field]]) -> Iterator[tuple[Sequence[int], list[list[Any]]]]:
        numbered = ((line, [self._cell(record, fields) for fields in chosen]) for line, record in self._records)
        for lines, rows in batched(numbered):
            yield lines, list(map(list, zip(*rows, strict=True)))

    def _cell(self, record: Any, fields: Sequence[Field]) -> Any:
        """Return the value of the first of the fields that a record has, or None. In a pair, null is an empty side."""
        if isinstance(record, str) and not self._reading.paired and fields[0]:
            return record
        for field in fields:
            try:
                value = record
                for key in field:
                    value = None if isinstance(value, str) else value[key]
            except (LookupError, TypeError):
                continue
            if value is None and self._reading.paired:
                return ""
            return None if self._reading.version == 1 and not isinstance(value, str) else value
        return None

    def _arrow_columns(self, chosen: list[list[Field]]) -> Iterator[tuple[Sequence[int], list[list[Any]]]]:
        # Every record has the same fields, so whole columns are taken at once.
        fields = [next((field for field in some if field in self._fields), None) for some in chosen]
        names = [str(field[0]) for field in fields if field]
        for lines, batch in arrow_batches(self._path, self._kind, list(dict.fromkeys(names)) or None):
            columns = []
            for field in fields:
                values, rest = arrow_values(self._path, batch, field) if field else ([None] * len(lines), ())
                if rest or (self._reading.paired and None in values):
                    values = [self._cell(value, [rest]) for value in values]
                columns.append(values)
            yield lines, columns

    def records(self) -> Numbered:
        return self._records


def _name(field: Field) -> str:
    return ".".join(key if isinstance(key, str) else str(key + 1) for key in field)


def _leaves(value: Any, field: Field = ()) -> Iterator[tuple[Field, str]]:
    """Yield each field of a record that is not an object, with its value as text."""
    text = as_text(value) if field or isinstance(value, str) else None
    if text is not None or not isinstance(value, dict | list):
        yield field, text or (str(value) if isinstance(value, int | float) else "")
    elif len(field) < _MOST_DEPTH:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value[:_MOST_ITEMS]):
            yield from _leaves(item, (*field, key))


def _from_arrow(path: Path, kind: str) -> Numbered:
    for lines, batch in arrow_batches(path, kind):
        for start in range(0, len(lines), 64):  # Only the first few may be wanted.
            yield from zip(lines[start:], arrow_values(path, batch.slice(start, 64), ())[0], strict=False)


def _from_json(path: Path, reading: Reading) -> Numbered:
    records = read_json_records(path, reading.encoding)
    head = list(islice(records, 2))
    if reading.version > 1 and len(head) == 1 and (inner := _unwrapped(head[0][1])):
        return enumerate(inner, 1)
    if reading.paired and len(head) == 2 and head[0][0] == head[1][0] and not isinstance(head[0][1], dict | list):
        # The parser takes the lines of `["a", "b"]` for one array after another.
        lines = groupby(chain(head, records), itemgetter(0))
        return ((line, [value for _, value in islice(values, _MOST_ITEMS)]) for line, values in lines)
    return chain(head, records)


def _unwrapped(whole: Any) -> list[Any] | None:
    """Return the records that a file's one object holds: in a list, by their keys, or column by column."""
    if not isinstance(whole, dict) or any(isinstance(whole.get(key), str) for key in TEXT_KEYS):
        return None
    values = list(whole.values())
    lists = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict | list)]
    if len(lists) == 1 and "messages" not in whole:
        return lists[0]
    if len(values) > 1 and all(isinstance(value, dict) for value in values):
        if not all(key.isdecimal() for key in values[0]):
            return values
        return [{name: column.get(key) for name, column in whole.items()} for key in values[0]]
    if all(isinstance(value, list) for value in values) and len(set(map(len, values))) == 1 and not lists:
        return [dict(zip(whole, row, strict=True)) for row in zip(*values, strict=True)]
    return None
