"""Reads a test set in which a source may have several references."""

from collections.abc import Sequence
from pathlib import Path

from seqsmith.config import Flat, Settings, updated
from seqsmith.data.readers.corpus import group_files
from seqsmith.data.readers.record import Record
from seqsmith.data.test_sets import read_test_records, reading_settings
from seqsmith.tasks import is_paired
from seqsmith.vocab import Vocabulary


def read_test_set(paths: Sequence[Path], trained: Settings, reading: Flat, vocab: Vocabulary) -> list[Record]:
    """Return the records to evaluate on. For pairs, a record's texts are a source and all of its references.

    References come from several files after the source, or from one with tabs between them, as sacreBLEU takes them.
    """

    def read(files: Sequence[Path]) -> list[Record]:
        return list(read_test_records(files, reading_settings(trained, reading, files), vocab, whole=False))

    own = dict.fromkeys(("encoding", "columns", "quoted", "raw")) | reading
    if len(paths) < 2 or not is_paired(trained) or len(group_files(paths[:2], updated(trained, own))[0]) < 2:
        return read(paths)
    first, *others = (_split_at_tabs(read([paths[0], reference])) for reference in paths[1:])
    more = [{record.line: record.texts[1:] for record in records} for records in others]
    return [
        record._replace(
            texts=with_references(*record.texts, *(text for some in more for text in some.get(record.line, ())))
        )
        for record in first
    ]


def with_references(source: str, *references: str) -> tuple[str, ...]:
    """Return a record's texts. An empty reference stands for one that this line lacks, unless it has no other."""
    return source, *([text.strip() for text in references if text.strip()] or [""])


def _split_at_tabs(records: list[Record]) -> list[Record]:
    """Split the references at their tabs, if most of them have a tab that their source lacks."""
    pairs = [record.texts[:2] for record in records if all(record.texts)]
    if 2 * sum("\t" in reference and "\t" not in source for source, reference in pairs) < len(pairs):
        return records
    return [record._replace(texts=(record.texts[0], *"\t".join(record.texts[1:]).split("\t"))) for record in records]
