"""The registry of formats: which reader each kind of file has, and what to do about the kinds that have none."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from seqsmith.data.readers.cells import one_line
from seqsmith.data.readers.columns import choose_columns
from seqsmith.data.readers.conversations import read_conversations
from seqsmith.data.readers.documents import as_examples, read_plain
from seqsmith.data.readers.fields import Records
from seqsmith.data.readers.pairs import read_sides
from seqsmith.data.readers.paths import file_kind, kind_by_name
from seqsmith.data.readers.po import po_units
from seqsmith.data.readers.reading import Reading
from seqsmith.data.readers.record import Block, Record, in_blocks, in_records
from seqsmith.data.readers.sgml import read_segments, read_sgml_pairs, sgml_languages
from seqsmith.data.readers.subtitles import read_subtitles
from seqsmith.data.readers.tables import Table
from seqsmith.data.readers.units import Unit, Units
from seqsmith.data.readers.xml import tmx_units, wmt_units, xliff_units
from seqsmith.text.conversations import is_conversation
from seqsmith.utils import UserError
from seqsmith.utils.lines import Overlong, line_lists

WITH_COLUMNS: dict[str, type[Table] | type[Records]] = {
    "tsv": Table,
    "csv": Table,
    "json": Records,
    "parquet": Records,
    "arrow": Records,
}
WITH_UNITS: dict[str, Callable[[Path, str], Iterator[Unit]]] = {
    "tmx": lambda path, _: tmx_units(path),  # XML declares its own encoding.
    "xliff": lambda path, _: xliff_units(path),
    "wmt": lambda path, _: wmt_units(path),
    "po": po_units,
}
_AS_TEXT = "Extract its text, or give --raw to learn the markup itself."
_UNREAD = {
    "office": "a spreadsheet or an office document. Save it as CSV or as plain text.",
    "archive": "an archive, such as ZIP or tar. Unpack it, and give the files in it.",
    "pdf": "a PDF. Extract its text, for example with pdftotext.",
    "sqlite": "an SQLite database. Export the table as CSV.",
    "mo": "a compiled gettext catalogue. Give its PO file, which msgunfmt can make.",
    "pickle": "a pickle or a NumPy array. Save the text as JSON Lines.",
    "lfs": "only Git LFS's pointer to a file. Fetch the file itself with `git lfs pull`.",
    "image": "an image, not text.",
    "html": f"an HTML page. {_AS_TEXT}",
    "xml": f"XML, but not TMX, XLIFF, or a test set of WMT or NIST. {_AS_TEXT}",
}


def readable_kind(path: Path, reading: Reading) -> str:
    """Return a file's kind, or refuse a file that has no reader."""
    kind = file_kind(path, reading.version, reading.raw)
    if kind in _UNREAD:
        named = f" ({path.suffix[1:].upper()})" if kind_by_name(path) == "office" else ""
        raise UserError(f"{path}{named} is {_UNREAD[kind]}")
    if kind == "subtitles" and reading.paired:
        raise UserError(
            f"{path} holds subtitles, which are monolingual text: cues in two languages do not match one to one. "
            "Align them with another tool, or train on them with --task lm."
        )
    return kind


def open_file(path: Path, reading: Reading) -> Table | Records | Units:
    """Open a file that has columns, fields or translation units. Plain text is taken for a table."""
    kind = readable_kind(path, reading)
    if kind in WITH_UNITS:
        return Units(path, WITH_UNITS[kind](path, reading.encoding), reading)
    if reading.version == 1 and reading.paired:
        kind = "tsv"
    return WITH_COLUMNS.get(kind, Table)(path, kind, reading)


def is_plain(path: Path, reading: Reading) -> bool:
    """Return whether a file's monolingual text is simply its lines, as it also is in a TSV with nothing but text."""
    kind = readable_kind(path, reading)
    if kind != "tsv" or reading.version == 1 or not path.is_file():
        return kind in ("text", "tsv")
    columns = Table(path, kind, reading).columns
    chosen = reading.columns or any(column.name for column in columns)
    return not chosen and all(column.has_words for column in columns)


def whole_texts(path: Path, reading: Reading) -> Iterator[Block]:
    """Yield the monolingual texts of a file that is not plain text, however long they are."""
    kind = readable_kind(path, reading)
    if kind == "subtitles":
        return in_blocks(read_subtitles(path, replace(reading, unit=None)))
    if kind == "sgml":
        segments = read_segments(path, reading.encoding)
        return in_blocks(Record(one.line, (one.text,), None if one.text else "empty") for one in segments)
    return open_file(path, reading).blocks()


def read_files(files: Sequence[Path], reading: Reading) -> Iterator[Block]:
    """Yield the records of one file, or of the two sides of a parallel text, usable or not."""
    path, kinds = files[0], {readable_kind(file, reading) for file in files}
    if not reading.paired:
        if kinds == {"subtitles"} and reading.unit == "document":
            return in_blocks(read_subtitles(path, reading))
        if is_plain(path, reading):
            return read_plain(path, reading)
        return as_examples(whole_texts(path, reading), reading)
    if kinds == {"sgml"}:
        return in_blocks(read_sgml_pairs(files, reading))
    if len(files) == 1 and reading.prompts and first_conversation(path, reading):
        return in_blocks(read_conversations(read_raw_records(path, reading.encoding)))
    if len(files) == 1:
        return open_file(path, reading).blocks()
    return read_sides(files, [_side(file, side, "text" in kinds, reading) for side, file in enumerate(files)])


def _side(path: Path, side: int, beside_text: bool, reading: Reading) -> Iterator[list[str]]:
    """Yield the texts of one side, many at a time. Beside plain text, a line that looks like JSON or a row is text."""
    reading = replace(reading, take="text", columns=reading.columns[side:][:1], languages=reading.languages[side:][:1])
    only_looks_structured = beside_text and kind_by_name(path) == "text" and file_kind(path) in ("json", "tsv", "csv")
    if reading.version == 1 or only_looks_structured or is_plain(path, reading):
        yield from line_lists(path, reading.encoding)
        return
    for block in whole_texts(path, reading):
        texts = []
        for line, (text,), fault, *_ in block.records():
            if fault in ("columns", "no_text"):
                raise UserError(f"{path}, line {line}: this has no text to pair. Name its column with --columns.")
            if fault != "header":
                texts.append(Overlong() if fault == "too_long" else text if reading.prompts else one_line(text))
        if texts:
            yield texts


def first_conversation(path: Path, reading: Reading) -> dict[str, Any] | None:
    """Return the first of the opening records that is a conversation or a prompt, unless --columns names others."""
    if path.is_file() and file_kind(path, raw=reading.raw) in WITH_COLUMNS and not reading.columns:
        with suppress(UserError):  # A broken file is left to the usual reader, which explains it.
            records = (record for _, record in islice(read_raw_records(path, reading.encoding), 10))
            return next(filter(is_conversation, records), None)
    return None


def holds_pairs(path: Path, reading: Reading) -> bool:
    """Return whether a file holds pairs, and not just one side of a parallel text."""
    kind = readable_kind(path, reading)
    if reading.version == 1:
        return kind not in ("text", "json")
    if kind not in WITH_COLUMNS or not path.is_file():
        return kind not in ("text", "sgml")
    if reading.prompts and first_conversation(path, reading):
        return True
    columns = WITH_COLUMNS[kind](path, kind, reading).columns
    if reading.columns:
        try:
            return len(set(choose_columns(path, columns, reading))) > 1
        except UserError:
            return False
    # One side has a single text, perhaps beside ids and labels. Of just two columns, either may be as short as a label.
    wordy = [column for column in columns if column.has_words]
    return len(wordy) != 1 and (len(columns) == 2 or sum(column.is_text for column in wordy) != 1)


def own_languages(files: Sequence[Path], reading: Reading) -> list[str]:
    """Return the languages of the pairs as the files name them, which may be not at all."""
    kinds = {readable_kind(file, reading) for file in files}
    if kinds == {"sgml"}:
        return sgml_languages(files, reading.encoding)
    return open_file(files[0], reading).languages() if len(files) == 1 else []


def read_texts(path: Path, encoding: str, unit: str | None, key: str | None) -> Iterator[Record]:
    """Yield a record for each line or document of one file, usable or not."""
    return in_records(read_files([path], Reading("text", encoding, (key,) if key else (), unit=unit)))


def read_raw_records(path: Path, encoding: str = "utf-8") -> Iterator[tuple[int, Any]]:
    """Yield each record of a JSON, Parquet or Arrow file, or each row of a table as a dict, with its line or row."""
    reading = Reading("text", encoding)
    if (kind := readable_kind(path, reading)) not in WITH_COLUMNS:
        raise UserError(f"{path} has no named fields. Give JSON, CSV, TSV, Parquet or Arrow.")
    return WITH_COLUMNS[kind](path, kind, reading).records()
