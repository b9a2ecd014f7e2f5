"""Which files make a corpus, and the records in them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from seqsmith.config import Settings, given
from seqsmith.config.tasks import is_paired, refuse_foreign
from seqsmith.data.readers.documents import DOCUMENT_END, PART_CHARACTERS, json_texts, read_texts
from seqsmith.data.readers.hdf5 import read_masked_rows
from seqsmith.data.readers.pairs import quoting, read_pairs, read_quoted
from seqsmith.data.readers.paths import FileGroup, check_files, expand, kind, names
from seqsmith.data.readers.record import Record
from seqsmith.data.readers.tfrecord import read_id_pairs
from seqsmith.tasks.mlm import LABEL
from seqsmith.tasks.whole_words import NOTHING
from seqsmith.utils import UserError, log
from seqsmith.utils.lines import MAX_LINE, read_lines, refuse_overlong
from seqsmith.vocab import Vocabulary


def find_sources(paths: Sequence[Path], settings: Settings) -> list[FileGroup]:
    files, paired = expand(paths), is_paired(settings)
    for file in files:
        if kind(file) == "tfrecord" and not paired:
            raise UserError(f"{file} holds pairs: it needs --task denoising with --unit pair")
        if kind(file) == "hdf5" and settings.task != "mlm":
            raise UserError(f"{file} holds masked rows: it needs --task mlm")
    if not paired or settings.quoted or all(kind(file) in ("tsv", "tfrecord") for file in files):
        return [(file,) for file in files]
    if any(kind(file) == "tfrecord" for file in files):
        raise UserError(f"{names(paths)}: TFRecords and the sides of a parallel text go under separate `corpora`")
    return [tuple(paths)]  # as given, because their order says which is the source


def read_records(source: FileGroup, settings: Settings, vocab: Vocabulary | None) -> Iterator[Record]:
    path = source[0]
    if kind(path) in ("tfrecord", "hdf5"):
        if vocab is None:
            raise UserError(f"{path} holds ids: give the vocabulary that made them with --vocab.path")
        return _from_tfrecord(path, vocab) if is_paired(settings) else _from_hdf5(path, vocab)
    if is_paired(settings):
        return read_quoted(path, settings.encoding) if settings.quoted else read_pairs(source, settings.encoding)
    # Masked rows never span much text. Short parts let a file that is one long document have some held out.
    part = 4000 if settings.task == "mlm" else PART_CHARACTERS
    return read_texts(path, settings.encoding, settings.unit, settings.text_key, part)


def read_corpus(source: FileGroup, settings: Settings, vocab: Vocabulary | None, version: int) -> Iterator[Record]:
    """`read_records`, by the rules of the format version that the run began with, so that it can be resumed."""
    records = read_records(source, settings, vocab)
    if version > 1 or is_paired(settings) or settings.unit == "document" or kind(source[0]) == "json":
        return records
    return (Record(one.line, ("",), "empty") if one.texts == (DOCUMENT_END,) else one for one in records)


def _unframed(tokens: list[int], vocab: Vocabulary, path: Path, number: int) -> list[int]:
    """Without BOS and EOS, which like the range of ids tell whether this is the vocabulary that made them."""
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


_UNSCORABLE = {
    "columns": "expected two columns separated by one tab",
    "too_long": f"a line must have under {MAX_LINE:,} characters",
    "no_text": "the record has no text in its content, text or --text-key field",
    "bad_unicode": "the record has an escape that is half a character",
}


def test_settings(trained: Settings, typed: Settings, paths: Sequence[Path]) -> Settings:
    """Return the settings with which test files are read. How the training files were saved has no part in them."""
    files = expand(paths, say_skipped=True)
    refuse_foreign(given(typed), trained.task)
    changes = {"encoding": typed.encoding, "quoted": typed.quoted, "text_key": typed.text_key}
    settings = trained.model_copy(update=changes | {"unit": typed.unit or trained.unit})
    if typed.quoted and not is_paired(settings):
        raise UserError("--quoted would have no effect, because the examples are not pairs")
    if typed.unit == "pair" and trained.task != "denoising":
        raise UserError("--unit pair does not suit a language model, which reads lines or documents")
    if typed.text_key:
        check_files(files, typed.text_key)
    elif trained.text_key and kind(files[0]) == "json" and files[0].is_file():
        # The field that held the training text is taken if these records have it too.
        first = next(json_texts(files[0], typed.encoding, trained.text_key), None)
        settings.text_key = trained.text_key if first and first.fault != "no_text" else None
    tables = [source[0] for source in find_sources(paths, settings) if len(source) == 1 and source[0].is_file()]
    for file in tables if is_paired(settings) and typed.quoted is None else list[Path]():
        signs = [quoting(row.texts) for row in read_pairs([file], typed.encoding)] if kind(file) != "tfrecord" else []
        if any(doubled for _, doubled in signs) or sum(wrapped for wrapped, _ in signs) > 0.9 * len(signs):
            raise UserError(
                f"{file} has a spreadsheet's quotes around cells. "
                "Give --quoted to drop them, or --no-quoted if they are text."
            )
    return settings


def read_test_records(paths: Sequence[Path], settings: Settings, vocab: Vocabulary, whole: bool) -> Iterator[Record]:
    """Text to score. Leaving any out would change the result, so a record that cannot be read is an error.

    It is cut as the model's training data was, unless `whole` asks for exactly one record for each line.
    """
    found = False
    for source in find_sources(paths, settings):
        if whole and kind(source[0]) == "hdf5":
            raise UserError(f"{source[0]} holds masked rows, which can be evaluated but not scored")
        if whole and not is_paired(settings):
            records = _whole_texts(source[0], settings)
        else:
            records = read_records(source, settings, vocab)
        for record in records:
            if record.fault in _UNSCORABLE:
                raise UserError(f"{names(source)}, line {record.line}: {_UNSCORABLE[record.fault]}")
            if record.fault == "header" and not whole:
                log.warning(f"{names(source)}: left out line {record.line}, which looks like a header row")
            else:
                found = True
                yield record
    if not (found or whole):
        raise UserError(f"{names(paths)}: there is no text to evaluate")


def _whole_texts(path: Path, settings: Settings) -> Iterator[Record]:
    if kind(path) == "json":
        return json_texts(path, settings.encoding, settings.text_key)
    lines = refuse_overlong(read_lines(path, settings.encoding), path)
    return (Record(number, (line.strip(),)) for number, line in enumerate(lines, 1))
