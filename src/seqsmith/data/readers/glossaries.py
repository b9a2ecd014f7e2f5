"""Reads a glossary: terms with their translations."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from seqsmith.data.readers.columns import is_known_name, language_of
from seqsmith.data.readers.formats import read_files, readable_kind
from seqsmith.data.readers.json_stream import read_json_records
from seqsmith.data.readers.reading import Reading
from seqsmith.data.readers.record import in_records
from seqsmith.utils import UserError


def read_term_pairs(
    path: Path, languages: Sequence[str] = (), columns: Sequence[str] = (), encoding: str = "utf-8"
) -> Iterator[tuple[int, str, str]]:
    """Yield a glossary's line numbers, terms and translations, from any format that holds pairs."""
    reading = Reading("pair", encoding, tuple(columns), tuple(languages))
    if readable_kind(path, reading) == "json" and (terms := _mapping(path, encoding)):
        yield from ((number, term.strip(), one.strip()) for number, (term, one) in enumerate(terms.items(), 1))
        return
    for line, texts, fault, *_ in in_records(read_files([path], reading)):
        if fault is None:
            yield line, texts[0], texts[1]
        elif fault not in ("header", "unfinished") and (fault != "empty" or any(texts)):
            raise UserError(f"{path}, line {line}: expected a term and its translation")


def _mapping(path: Path, encoding: str) -> dict[str, str] | None:
    """Return a JSON file's one object, if it maps terms to translations and is not a record with named fields."""
    records = [record for _, record in islice(read_json_records(path, encoding), 2)]
    if len(records) != 1 or not isinstance(whole := records[0], dict):
        return None
    named = len(whole) > 1 and all(is_known_name(key) or language_of(key) for key in whole)
    return whole if not named and all(isinstance(value, str) for value in whole.values()) else None
