"""Reads corpus files as training does, without a vocabulary or a token store."""

from seqsmith.config import build
from seqsmith.data.readers.corpus import file_languages, group_files, read_records
from seqsmith.utils.files import FORMAT_VERSION


def records(*paths, version=FORMAT_VERSION, **chosen):
    settings = build(chosen)
    groups = group_files(paths, settings, version)
    return [record for files in groups for record in read_records(files, settings, None, version)]


def read(*paths, **chosen):
    return [record.texts for record in records(*paths, **chosen) if not record.fault]


def faults(*paths, **chosen):
    """The lines that are dropped, by reason."""
    lines = {}
    for record in records(*paths, **chosen):
        if record.fault:
            lines.setdefault(record.fault, []).append(record.line)
    return lines


def languages(*paths, **chosen):
    return file_languages(group_files(paths, build(chosen))[0], build(chosen))
