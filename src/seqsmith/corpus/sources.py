"""Which files make a corpus, and the records in them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from seqsmith.errors import UserError
from seqsmith.formats.tfrecord import is_tfrecord, read_id_pairs
from seqsmith.settings.schema import Settings
from seqsmith.settings.tasks import is_paired
from seqsmith.text.documents import expand, is_json, json_texts, read_texts
from seqsmith.text.lines import MAX_LINE, read_lines, refuse_overlong
from seqsmith.text.pairs import names, read_pairs
from seqsmith.text.record import Record, Texts
from seqsmith.vocab import Vocabulary

Source = tuple[Path, ...]  # one file, or the two sides of a parallel text


def find_sources(paths: Sequence[Path], settings: Settings) -> list[Source]:
    if not is_paired(settings):
        files = expand(paths)
        if records := [file for file in files if is_tfrecord(file)]:
            raise UserError(f"{records[0]} holds pairs: it needs --task denoising with --unit pair")
        return [(file,) for file in files]
    if paths and all(".tsv" in path.name.lower() or is_tfrecord(path) or path.is_dir() for path in paths):
        files = expand(paths)
        if odd := [file for file in files if not (".tsv" in file.name.lower() or is_tfrecord(file))]:
            raise UserError(
                f"{odd[0]} is not a .tsv file. Name a source and a target file, not the folder they are in."
            )
        return [(file,) for file in files]
    return [tuple(paths)] if paths else []


def read_records(source: Source, settings: Settings, vocab: Vocabulary | None) -> Iterator[Record]:
    if not is_paired(settings):
        return read_texts(source[0], settings.encoding, settings.unit, settings.text_key)
    if not is_tfrecord(source[0]):
        return read_pairs(source, settings.encoding)
    if vocab is None:
        raise UserError(f"{source[0]} holds ids: give the vocabulary that made them with --vocab.path")
    return _from_ids(source[0], vocab)


def _from_ids(path: Path, vocab: Vocabulary) -> Iterator[Record]:
    for number, pair in enumerate(read_id_pairs(path), 1):
        if outside := [token for side in pair for token in side if not 0 <= token < vocab.size]:
            raise UserError(
                f"{path}, record {number}: the id {outside[0]} is outside the vocabulary, "
                f"which has {vocab.size} entries. Is --vocab.path the one that made this file?"
            )
        sides = tuple(side[side[:1] == [vocab.bos] : len(side) - (side[-1:] == [vocab.eos])] for side in pair)
        yield Record(number, tuple(vocab.decode(sides)), None if all(sides) else "empty", tokens=sides)


_UNSCORABLE = {
    "columns": "expected two columns separated by one tab",
    "too_long": f"a line must have under {MAX_LINE:,} characters",
    "no_text": "the record has no text in its content, text or --text-key field",
    "bad_unicode": "the record has an escape that is half a character",
}


def read_test_records(paths: Sequence[Path], settings: Settings, vocab: Vocabulary, whole: bool) -> Iterator[Texts]:
    """Text to score. Leaving any out would change the result, so a record that cannot be read is an error.

    It is cut as the model's training data was, unless `whole` asks for exactly one record for each line.
    """
    found = False
    for source in find_sources(paths, settings):
        if whole and not is_paired(settings):
            records = _whole_texts(source[0], settings)
        else:
            records = read_records(source, settings, vocab)
        for record in records:
            if record.fault in _UNSCORABLE:
                raise UserError(f"{names(source)}, line {record.line}: {_UNSCORABLE[record.fault]}")
            if record.fault != "header":
                found = True
                yield record.texts
    if not (found or whole):
        raise UserError(f"{names(paths)}: there is no text to evaluate")


def _whole_texts(path: Path, settings: Settings) -> Iterator[Record]:
    if is_json(path):
        return json_texts(path, settings.encoding, settings.text_key)
    lines = refuse_overlong(read_lines(path, settings.encoding), path)
    return (Record(number, (line,)) for number, line in enumerate(lines, 1))
