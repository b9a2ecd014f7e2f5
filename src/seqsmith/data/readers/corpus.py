"""Reads a corpus by a run's settings: which files go together, and the records that they hold."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from seqsmith.config import Settings, fill_in
from seqsmith.data.readers.columns import TEXT_KEYS, is_known_name, language_of
from seqsmith.data.readers.formats import (
    WITH_COLUMNS,
    first_conversation,
    holds_pairs,
    own_languages,
    read_files,
    readable_kind,
)
from seqsmith.data.readers.ids import ID_FILES, read_ids
from seqsmith.data.readers.paths import FileGroup, describe_files, expand_paths, file_kind, last_ending
from seqsmith.data.readers.reading import Reading
from seqsmith.data.readers.record import Block, Record, in_blocks, in_records
from seqsmith.tasks import task_of
from seqsmith.text.languages import parse
from seqsmith.utils import UserError
from seqsmith.utils.files import FORMAT_VERSION
from seqsmith.vocab import Vocabulary


def with_unit_of_records(request: Settings) -> Settings:
    """Make a language model's examples pairs, if two columns are named, or its records hold prompts and no text."""
    if request.unit or task_of(request).command != "generate":
        return request
    for corpus in request.all_corpora if request.train else request.corpora:
        reading = Reading.of(request.of_corpus(corpus))
        record = first_conversation(expand_paths(corpus.train)[0], reading)
        if len(reading.columns) == 2 or (record and record.keys().isdisjoint(TEXT_KEYS)):
            return fill_in(request, {"unit": "pair"})
    return request


def group_files(paths: Sequence[Path], settings: Settings, version: int = FORMAT_VERSION) -> list[FileGroup]:
    """Return the files that are read together: each file alone, or the two sides of a parallel text."""
    files, reading = expand_paths(paths), Reading.of(settings, version)
    kinds = [readable_kind(file, reading) for file in files]
    suitable = {"tfrecord": reading.paired, "hdf5": task_of(settings).id_files == "hdf5"}
    for file, kind in zip(files, kinds, strict=True):
        if not suitable.get(kind, True):
            raise UserError(f"{file} holds {ID_FILES[kind]}")
    if not reading.paired or reading.quoted or len(files) == len(paths) <= 1:
        return [(file,) for file in files]
    if len(paths) == 2 and "tfrecord" not in kinds and _are_sides(paths, files, kinds, reading):
        return [tuple(paths)]  # as given, because their order says which is the source
    if "text" in kinds and "tfrecord" in kinds:
        raise UserError(
            f"{describe_files(paths)}: TFRecords and the sides of a parallel text go under separate `corpora`"
        )
    if "text" in kinds and len(files) > 1:
        raise UserError(
            f"pairs come from a source and a target file, or from files that each hold pairs, and "
            f"{files[kinds.index('text')]} is plain text. Name the two sides one after the other. "
            "Several corpora go under `corpora` in a YAML file."
        )
    return [(file,) for file in files]


def _are_sides(paths: Sequence[Path], files: Sequence[Path], kinds: Sequence[str], reading: Reading) -> bool:
    if "text" in kinds or set(paths) != set(files):
        return "text" in kinds
    # Lines may have tabs of their own, as after a speaker or a title. Names such as train.en and train.de then decide.
    named = {ending for ending in map(last_ending, files) if language_of(ending) or is_known_name(ending)}
    return (len(named) == 2 and set(kinds) == {"tsv"}) or not any(holds_pairs(file, reading) for file in files)


def read_blocks(
    files: FileGroup, settings: Settings, vocab: Vocabulary | None, version: int = FORMAT_VERSION
) -> Iterator[Block]:
    """Read by the rules of a format version, so that a run that began with an older one finds the same text."""
    if (kind := file_kind(files[0], version)) in ID_FILES:
        return in_blocks(read_ids(files[0], kind, vocab))
    return read_files(files, Reading.of(settings, version))


def read_records(
    files: FileGroup, settings: Settings, vocab: Vocabulary | None, version: int = FORMAT_VERSION
) -> Iterator[Record]:
    """Yield the records of `read_blocks` one by one."""
    return in_records(read_blocks(files, settings, vocab, version))


def file_languages(files: FileGroup, settings: Settings) -> list[str]:
    """Return the codes of the source's and the target's language, or nothing unless the files name both."""
    reading = Reading.of(settings)
    if not reading.paired or reading.prompts or file_kind(files[0]) in ID_FILES:
        return []
    codes = [language_of(name) or "" for name in own_languages(files, reading)]
    if len(codes) != 2 or not all(codes):
        return []
    # A region is kept only to tell the sides apart, so that en-US in one file and en-GB in the next are both read.
    first, second = map(parse, codes)
    parts = 3 if first.code == second.code else 2
    return ["-".join(filter(None, language[:parts])) for language in (first, second)]


def refuse_idle_settings(files: Sequence[Path], settings: Settings) -> None:
    """Refuse settings about reading that contradict each other, or that none of these files has a use for."""
    if settings.text_key and settings.columns:
        raise UserError("--text-key and --columns both name the field that holds the text: give one of them")
    if settings.raw and (settings.text_key or settings.columns):
        raise UserError("--raw reads plain lines, so --columns and --text-key would have no effect")
    lone_table = len(files) == 1 and Reading.of(settings).paired and file_kind(files[0]) == "text"
    if (settings.text_key or settings.columns) and not (lone_table or WITH_COLUMNS.keys() & map(file_kind, files)):
        name = "--text-key" if settings.text_key else "--columns"
        raise UserError(f"{name} would have no effect, because no file is JSON or a table")
