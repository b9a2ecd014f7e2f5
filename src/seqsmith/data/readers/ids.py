"""Reads the files that hold token ids and not text: TFRecords of pairs, and HDF5 of masked rows."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from seqsmith.data.readers.hdf5 import read_masked_rows
from seqsmith.data.readers.record import Record
from seqsmith.data.readers.tfrecord import read_id_pairs
from seqsmith.tasks.mlm import LABEL
from seqsmith.tasks.whole_words import NOTHING
from seqsmith.utils import UserError
from seqsmith.vocab import Vocabulary

ID_FILES = {
    "tfrecord": "pairs: it needs --task denoising with --unit pair",
    "hdf5": "masked rows: it needs --task mlm",
}


def read_ids(path: Path, kind: str, vocab: Vocabulary | None) -> Iterator[Record]:
    if vocab is None:
        raise UserError(f"{path} holds ids: give the vocabulary that made them with --vocab.path")
    return _from_tfrecord(path, vocab) if kind == "tfrecord" else _from_hdf5(path, vocab)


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
