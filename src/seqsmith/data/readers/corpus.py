"""Chooses the reader for each file of a corpus."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from seqsmith.config import Settings
from seqsmith.data.readers.documents import DOCUMENT_END, read_texts
from seqsmith.data.readers.hdf5 import read_masked_rows
from seqsmith.data.readers.pairs import read_pairs, read_quoted, read_sides
from seqsmith.data.readers.paths import FileGroup, describe_files, expand_paths, file_kind
from seqsmith.data.readers.record import Block, Record, in_blocks
from seqsmith.data.readers.tfrecord import read_id_pairs
from seqsmith.tasks import is_paired, task_of
from seqsmith.tasks.mlm import LABEL
from seqsmith.tasks.whole_words import NOTHING
from seqsmith.utils import UserError
from seqsmith.utils.files import FORMAT_VERSION
from seqsmith.utils.lines import line_lists
from seqsmith.vocab import Vocabulary

_ID_FILES = {
    "tfrecord": "pairs: it needs --task denoising with --unit pair",
    "hdf5": "masked rows: it needs --task mlm",
}


def group_files(paths: Sequence[Path], settings: Settings) -> list[FileGroup]:
    """Return the files that are read together: each file alone, or the two sides of a parallel text."""
    files, paired = expand_paths(paths), is_paired(settings)
    for file in files:
        suitable = {"tfrecord": paired, "hdf5": task_of(settings).id_files == "hdf5"}
        if not suitable.get(file_kind(file), True):
            raise UserError(f"{file} holds {_ID_FILES[file_kind(file)]}")
    if not paired or settings.quoted or all(file_kind(file) in ("tsv", "tfrecord") for file in files):
        return [(file,) for file in files]
    if any(file_kind(file) == "tfrecord" for file in files):
        raise UserError(
            f"{describe_files(paths)}: TFRecords and the sides of a parallel text go under separate `corpora`"
        )
    return [tuple(paths)]  # as given, because their order says which is the source


def read_blocks(
    files: FileGroup, settings: Settings, vocab: Vocabulary | None, version: int = FORMAT_VERSION
) -> Iterator[Block]:
    """Yield what `read_records` does, many records at a time."""
    if len(files) == 2:
        return read_sides(files, [line_lists(file, settings.encoding) for file in files])
    return in_blocks(read_records(files, settings, vocab, version))


def read_records(
    files: FileGroup, settings: Settings, vocab: Vocabulary | None, version: int = FORMAT_VERSION
) -> Iterator[Record]:
    """Read by the rules of a format version, so that a run that began with an older one finds the same text."""
    path = files[0]
    if file_kind(path) in _ID_FILES:
        if vocab is None:
            raise UserError(f"{path} holds ids: give the vocabulary that made them with --vocab.path")
        return _from_tfrecord(path, vocab) if is_paired(settings) else _from_hdf5(path, vocab)
    if is_paired(settings):
        return read_quoted(path, settings.encoding) if settings.quoted else read_pairs(files, settings.encoding)
    records = read_texts(path, settings.encoding, settings.unit, settings.text_key, task_of(settings).part_characters)
    if version == 1 and settings.unit != "document" and file_kind(path) != "json":
        return (Record(one.line, ("",), "empty") if one.texts == (DOCUMENT_END,) else one for one in records)
    return records


def _unframed(tokens: list[int], vocab: Vocabulary, path: Path, number: int) -> list[int]:
    """Return a file's ids without their BOS and EOS, after checking that this vocabulary can have made them."""
    if tokens and not 0 <= min(tokens) <= max(tokens) < vocab.size:
        odd = min(tokens) if min(tokens) < 0 else max(tokens)
        problem = f"the id {odd} is outside the vocabulary, which has {vocab.size} entries"
    elif tokens and (tokens[0], tokens[-1]) != (vocab.bos, vocab.eos):
        problem = f"it runs from the id {tokens[0]} to {tokens[-1]}, not from BOS {vocab.bos} to EOS {vocab.eos}"
    else:
        return tokens[1:-1]
    raise UserError(f"{path}, record {number}: {problem}. Is --vocab.path the one that made this file?")


def _from_tfrecord(path: Path, vocab: Vocabulary) -> Iterator[Record]:
    for number, pair in enumerate(read_id_pairs(path), 1):
        sides = tuple(_unframed(side, vocab, path, number) for side in pair)
        yield Record(number, tuple(vocab.decode(sides)), None if all(sides) else "empty", tokens=sides)


def _from_hdf5(path: Path, vocab: Vocabulary) -> Iterator[Record]:
    for number, (ids, labels) in enumerate(read_masked_rows(path), 1):
        tokens, original = (
            _unframed(row.tolist(), vocab, path, number) for row in (ids, np.where(labels < 0, ids, labels))
        )
        # The text only tells copies of a row apart from other rows, so it need not be decoded with care.
        text = b"".join([vocab.surfaces[token] for token in original]).decode(errors="replace")
        marks = np.where(labels < 0, NOTHING, labels + LABEL)[1:-1].tolist()
        yield Record(number, (text,), None if tokens else "empty", tokens=(tokens, marks))
