"""Reads the files that `score` and `evaluate` are given. How the training files were saved has no part in that."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from seqsmith.config import Flat, Settings, updated
from seqsmith.config.checks import refuse_other_tasks
from seqsmith.data.readers.corpus import group_files, read_records
from seqsmith.data.readers.documents import json_texts
from seqsmith.data.readers.pairs import read_pairs
from seqsmith.data.readers.paths import check_files, describe_files, expand_paths, file_kind
from seqsmith.data.readers.record import Record
from seqsmith.data.tally import Tally, looks_quoted
from seqsmith.tasks import check_task, is_paired
from seqsmith.utils import UserError, log
from seqsmith.utils.lines import MAX_LINE, read_lines, refuse_overlong
from seqsmith.vocab import Vocabulary

TEST_SETTINGS = ("encoding", "text_key", "quoted", "unit")
_UNSCORABLE = {
    "columns": "expected two columns separated by one tab",
    "too_long": f"a line must have under {MAX_LINE:,} characters",
    "no_text": "the record has no text in its content, text or --text-key field",
    "bad_unicode": "the record has an escape that is half a character",
}


def reading_settings(trained: Settings, chosen: Flat, paths: Sequence[Path]) -> Settings:
    """Return the model's settings with the user's choices for these files, which are among `TEST_SETTINGS`."""
    files = expand_paths(paths, say_skipped=True)
    refuse_other_tasks(chosen, trained.task)
    settings = updated(trained, {"encoding": None, "quoted": None, "text_key": None} | chosen)
    check_task(settings)
    if settings.quoted and not is_paired(settings):
        raise UserError("--quoted would have no effect, because the examples are not pairs")
    if settings.text_key:
        check_files(files, settings.text_key)
    elif trained.text_key and file_kind(files[0]) == "json" and files[0].is_file():
        # The field that held the training text is taken if these records have it too.
        first = next(json_texts(files[0], settings.encoding, trained.text_key), None)
        if first and first.fault != "no_text":
            settings = updated(settings, {"text_key": trained.text_key})
    if is_paired(settings) and "quoted" not in chosen:
        for file, *others in group_files(paths, settings):
            if not others and file.is_file() and file_kind(file) != "tfrecord":
                _refuse_quotes(file, settings.encoding)
    return settings


def _refuse_quotes(file: Path, encoding: str) -> None:
    rows = [row.texts for row in read_pairs([file], encoding)]
    tally = Tally(kept=len(rows))
    tally.count_quotes(rows)
    if looks_quoted(tally.report()):
        raise UserError(f"{file} has a spreadsheet's quotes. Give --quoted to drop them, or --no-quoted to keep them.")


def read_test_records(paths: Sequence[Path], settings: Settings, vocab: Vocabulary, whole: bool) -> Iterator[Record]:
    """Yield the text to score. Leaving any out would change the result, so a record that cannot be read is an error.

    It is cut as the model's training data was, unless `whole` asks for exactly one record for each line.
    """
    found = False
    for files in group_files(paths, settings):
        if whole and file_kind(files[0]) == "hdf5":
            raise UserError(f"{files[0]} holds masked rows, which can be evaluated but not scored")
        if whole and not is_paired(settings):
            records = _whole_texts(files[0], settings)
        else:
            records = read_records(files, settings, vocab)
        for record in records:
            if record.fault in _UNSCORABLE:
                raise UserError(f"{describe_files(files)}, line {record.line}: {_UNSCORABLE[record.fault]}")
            if record.fault == "header" and not whole:
                log.warning(f"{describe_files(files)}: left out line {record.line}, which looks like a header row")
            else:
                found = True
                yield record
    if not (found or whole):
        raise UserError(f"{describe_files(paths)}: there is no text to evaluate")


def _whole_texts(path: Path, settings: Settings) -> Iterator[Record]:
    if file_kind(path) == "json":
        return json_texts(path, settings.encoding, settings.text_key)
    lines = refuse_overlong(read_lines(path, settings.encoding), path)
    return (Record(number, (line.strip(),)) for number, line in enumerate(lines, 1))
