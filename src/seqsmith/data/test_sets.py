"""Reads the files that `score` and `evaluate` are given. How the training files were saved has no part in that."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from seqsmith.config import Flat, Settings, fill_in, given, updated
from seqsmith.config.checks import refuse_other_tasks
from seqsmith.data.readers.corpus import group_files, read_records, refuse_idle_settings
from seqsmith.data.readers.formats import WITH_COLUMNS, is_plain, read_files, whole_texts
from seqsmith.data.readers.ids import ID_FILES
from seqsmith.data.readers.paths import FileGroup, describe_files, expand_paths, file_kind
from seqsmith.data.readers.reading import Reading
from seqsmith.data.readers.record import Record, in_records
from seqsmith.tasks import check_task, is_paired
from seqsmith.text.languages import match
from seqsmith.utils import UserError, log
from seqsmith.utils.lines import MAX_LINE, read_lines, refuse_overlong
from seqsmith.vocab import Vocabulary

TEST_SETTINGS = ("encoding", "columns", "languages", "text_key", "quoted", "raw", "unit")
_UNSCORABLE = {
    "columns": "the row has too few or too many columns",
    "too_long": f"a line must have under {MAX_LINE:,} characters",
    "no_text": "the record has no text in a field that is read. Name the field with --text-key, or two with --columns.",
    "bad_unicode": "the record has an escape that is half a character",
}
_LEFT_OUT = {"header": "a header or a title", "unfinished": "a unit without a finished translation"}


def reading_settings(trained: Settings, chosen: Flat, paths: Sequence[Path]) -> Settings:
    """Return the model's settings with the user's choices for these files, which are among `TEST_SETTINGS`."""
    files = expand_paths(paths, say_skipped=True)
    refuse_other_tasks(chosen, trained.task)
    settings = updated(trained, dict.fromkeys(("encoding", "columns", "text_key", "quoted", "raw")) | chosen)
    if len(pairs := trained.model.language_pairs) == 1 and is_paired(settings):
        settings = fill_in(settings, {"languages": list(pairs[0])})
    check_task(settings)
    if settings.quoted and not is_paired(settings):
        raise UserError("--quoted would have no effect, because the examples are not pairs")
    refuse_idle_settings(files, settings)
    # The columns that held the training text are taken if this file has them too, and the user asks for no others.
    fields = {name: value for name, value in given(trained).items() if name in ("columns", "text_key")}
    same_languages = all(match(one, [own]) for one, own in zip(settings.languages, trained.languages, strict=False))
    if fields and same_languages and not (settings.columns or settings.text_key) and files[0].is_file():
        kind, inherited = file_kind(files[0], raw=settings.raw), updated(settings, fields)
        if kind in WITH_COLUMNS:
            with suppress(UserError):
                WITH_COLUMNS[kind](files[0], kind, Reading.of(inherited)).choose()
                return inherited
    return settings


def read_test_records(paths: Sequence[Path], settings: Settings, vocab: Vocabulary, whole: bool) -> Iterator[Record]:
    """Yield the text to score. Leaving any out would change the result, so a record that cannot be read is an error.

    With `whole`, there is exactly one record for each line, text or pair. Otherwise text is cut as the model's
    training data was, and a source's record has all of its references.
    """
    found = False
    for files in group_files(paths, settings):
        left_out: dict[str, list[int]] = {}
        for record in _records(files, settings, vocab, whole):
            if record.fault in _UNSCORABLE:
                raise UserError(f"{describe_files(files)}, line {record.line}: {_UNSCORABLE[record.fault]}")
            if record.fault in _LEFT_OUT and not whole:
                left_out.setdefault(_LEFT_OUT[record.fault], []).append(record.line)
            else:
                found = True
                yield record
        for what, (first, *others) in left_out.items():
            more = f", and {len(others):,} more" if others else ""
            log.warning(f"{describe_files(files)}: left out line {first}, which is {what}{more}")
    if not (found or whole):
        raise UserError(f"{describe_files(paths)}: there is no text to evaluate")


def _records(files: FileGroup, settings: Settings, vocab: Vocabulary, whole: bool) -> Iterator[Record]:
    path, reading = files[0], Reading.of(settings)
    if whole and file_kind(path) == "hdf5":
        raise UserError(f"{path} holds masked rows, which can be evaluated but not scored")
    if whole and not reading.paired:
        if not is_plain(path, reading):
            return in_records(whole_texts(path, reading))
        lines = refuse_overlong(read_lines(path, settings.encoding), path)
        return (Record(number, (line.strip(),)) for number, line in enumerate(lines, 1))
    if whole or not reading.paired or file_kind(path) in ID_FILES:
        return read_records(files, settings, vocab)
    return _with_all_references(in_records(read_files(files, replace(reading, take="references"))))


def _with_all_references(pairs: Iterator[Record]) -> Iterator[Record]:
    """Join the pairs that a record with several targets has given."""
    for _, group in groupby(pairs, lambda pair: (pair.line, pair.texts[0], pair.fault)):
        first, *others = group
        yield first._replace(texts=(*first.texts, *(other.texts[1] for other in others)))
