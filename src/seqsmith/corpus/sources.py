"""Which files make a corpus, and the records in them."""

import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from seqsmith.errors import UserError
from seqsmith.files import os_errors
from seqsmith.formats.hdf5 import is_hdf5, read_masked_rows
from seqsmith.formats.tfrecord import is_tfrecord, read_id_pairs
from seqsmith.settings.schema import Settings
from seqsmith.settings.tasks import is_paired
from seqsmith.tasks.mlm import LABEL
from seqsmith.tasks.words import NOTHING
from seqsmith.text.documents import expand, is_json, json_texts, read_texts
from seqsmith.text.lines import MAX_LINE, read_lines, refuse_overlong
from seqsmith.text.pairs import names, read_pairs
from seqsmith.text.record import Record
from seqsmith.vocab import Vocabulary

Source = tuple[Path, ...]  # one file, or the two sides of a parallel text


def find_sources(paths: Sequence[Path], settings: Settings) -> list[Source]:
    if not is_paired(settings):
        files = expand(paths)
        if records := [file for file in files if is_tfrecord(file)]:
            raise UserError(f"{records[0]} holds pairs: it needs --task denoising with --unit pair")
        if settings.task != "mlm" and (masked := [file for file in files if is_hdf5(file)]):
            raise UserError(f"{masked[0]} holds masked rows: it needs --task mlm")
        return [(file,) for file in files]
    if paths and all(".tsv" in path.name.lower() or is_tfrecord(path) or path.is_dir() for path in paths):
        files = expand(paths)
        if odd := [file for file in files if not (".tsv" in file.name.lower() or is_tfrecord(file))]:
            raise UserError(
                f"{odd[0]} is not a .tsv file. Name a source and a target file, not the folder they are in."
            )
        return [(file,) for file in files]
    if len(paths) > 1 and any(map(is_tfrecord, paths)):
        raise UserError(f"{names(paths)}: TFRecords and the sides of a parallel text go under separate `corpora`")
    return [tuple(paths)] if paths else []


def check_files(paths: Sequence[Path], text_key: str | None) -> list[int]:
    """For files that are read more than once. Returns their sizes."""
    if text_key and not any(map(is_json, paths)):
        raise UserError("--text-key would have no effect, because no file is named .json or .jsonl")
    sizes = []
    for path in paths:
        with os_errors("read", path):
            status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or a device, which cannot be read twice"
            raise UserError(f"{path} is {kind}. Give a file; it may be compressed.")
        sizes.append(status.st_size)
    return sizes


def read_records(source: Source, settings: Settings, vocab: Vocabulary | None) -> Iterator[Record]:
    path = source[0]
    if is_tfrecord(path) or is_hdf5(path):
        if vocab is None:
            raise UserError(f"{path} holds ids: give the vocabulary that made them with --vocab.path")
        return _from_tfrecord(path, vocab) if is_paired(settings) else _from_hdf5(path, vocab)
    if is_paired(settings):
        return read_pairs(source, settings.encoding)
    return read_texts(path, settings.encoding, settings.unit, settings.text_key)


def _check_ids(tokens: list[int], vocab: Vocabulary, path: Path, number: int) -> None:
    if tokens and not 0 <= min(tokens) <= max(tokens) < vocab.size:
        raise UserError(
            f"{path}, record {number}: the id {min(tokens) if min(tokens) < 0 else max(tokens)} is outside the "
            f"vocabulary, which has {vocab.size} entries. Is --vocab.path the one that made this file?"
        )


def _from_tfrecord(path: Path, vocab: Vocabulary) -> Iterator[Record]:
    for number, pair in enumerate(read_id_pairs(path), 1):
        _check_ids(pair[0] + pair[1], vocab, path, number)
        sides = tuple(side[side[:1] == [vocab.bos] : len(side) - (side[-1:] == [vocab.eos])] for side in pair)
        yield Record(number, tuple(vocab.decode(sides)), None if all(sides) else "empty", tokens=sides)


def _from_hdf5(path: Path, vocab: Vocabulary) -> Iterator[Record]:
    for number, (ids, labels) in enumerate(read_masked_rows(path), 1):
        tokens, original = ids.tolist(), np.where(labels < 0, ids, labels).tolist()
        _check_ids(tokens + original, vocab, path, number)
        # The text only tells copies of a row apart from other rows, so it need not be decoded with care.
        text = b"".join([vocab.surfaces[token] for token in original]).decode(errors="replace")
        marks = np.where(labels < 0, NOTHING, labels + LABEL).tolist()
        yield Record(number, (text,), None if tokens else "empty", tokens=(tokens, marks))


_UNSCORABLE = {
    "columns": "expected two columns separated by one tab",
    "too_long": f"a line must have under {MAX_LINE:,} characters",
    "no_text": "the record has no text in its content, text or --text-key field",
    "bad_unicode": "the record has an escape that is half a character",
}


def read_test_records(paths: Sequence[Path], settings: Settings, vocab: Vocabulary, whole: bool) -> Iterator[Record]:
    """Text to score. Leaving any out would change the result, so a record that cannot be read is an error.

    It is cut as the model's training data was, unless `whole` asks for exactly one record for each line.
    """
    found = False
    for source in find_sources(paths, settings):
        if whole and is_hdf5(source[0]):
            raise UserError(f"{source[0]} holds masked rows, which can be evaluated but not scored")
        if whole and not is_paired(settings):
            records = _whole_texts(source[0], settings)
        else:
            records = read_records(source, settings, vocab)
        for record in records:
            if record.fault in _UNSCORABLE:
                raise UserError(f"{names(source)}, line {record.line}: {_UNSCORABLE[record.fault]}")
            if record.fault != "header":
                found = True
                yield record
    if not (found or whole):
        raise UserError(f"{names(paths)}: there is no text to evaluate")


def _whole_texts(path: Path, settings: Settings) -> Iterator[Record]:
    if is_json(path):
        return json_texts(path, settings.encoding, settings.text_key)
    lines = refuse_overlong(read_lines(path, settings.encoding), path)
    return (Record(number, (line,)) for number, line in enumerate(lines, 1))
