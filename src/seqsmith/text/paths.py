"""From the paths that a user gives to files, and what a file's name says about it."""

import glob
import re
import stat
from collections.abc import Sequence
from pathlib import Path

from seqsmith.errors import UserError
from seqsmith.files import os_errors

Source = tuple[Path, ...]  # one file, or the two sides of a parallel text

# Marks a folder that seqsmith writes to, such as a run. If one lies among the data, it is not data.
OWN_FOLDER = ".seqsmith"

_COMPRESSED = r"(\.(gz|xz|zst|bz2))?$"
_KINDS = {
    "json": re.compile(rf"\.(json|jsonl|ndjson){_COMPRESSED}", re.IGNORECASE),
    "tsv": re.compile(rf"\.tsv{_COMPRESSED}", re.IGNORECASE),
    "tfrecord": re.compile(r"\.tfrec", re.IGNORECASE),  # which may go on as .tfrecord-00001-of-00010
    "hdf5": re.compile(r"\.(h5|hdf5)$", re.IGNORECASE),
    "text": re.compile(rf"(\.txt)?{_COMPRESSED}", re.IGNORECASE),
}


def kind(path: Path) -> str:
    return next(name for name, ending in _KINDS.items() if ending.search(path.name))


def bare_name(path: Path) -> str:
    return _KINDS[kind(path)].sub("", path.name, count=1)


def names(files: Sequence[Path]) -> str:
    return (" and " if len(files) == 2 else ", ").join(map(str, files))


def expand(paths: Sequence[Path]) -> list[Path]:
    """Files, the visible files under folders, and the matches of globs: each once, in a fixed order."""
    files: list[Path] = []
    for path in paths:
        with os_errors("read", path):
            pattern = not path.exists() and glob.has_magic(str(path))
            found = [file for match in (_matches(path) if pattern else [path]) for file in _under(match)]
        if not found:
            raise UserError(f"no file matches {path}" if pattern else f"the folder {path} holds no files")
        files += found
    return list(dict.fromkeys(files))


def _matches(pattern: Path) -> list[Path]:
    literal = next(depth for depth, part in enumerate(pattern.parts) if glob.has_magic(part))
    matches = map(Path, sorted(glob.glob(str(pattern), recursive=True)))  # noqa: PTH207
    return [
        match
        for match in matches
        if not any((one / OWN_FOLDER).exists() for one in (match, *match.parents) if len(one.parts) > literal)
    ]


def _under(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    inner = (entry for entry in sorted(path.iterdir()) if entry.name[0] != "." and not (entry / OWN_FOLDER).exists())
    return [file for entry in inner for file in _under(entry)]


def check_files(paths: Sequence[Path], text_key: str | None) -> list[int]:
    """For files that are read more than once. Returns their sizes."""
    if text_key and "json" not in map(kind, paths):
        raise UserError("--text-key would have no effect, because no file is named .json or .jsonl")
    sizes = []
    for path in paths:
        with os_errors("read", path):
            status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            what = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or a device, which cannot be read twice"
            raise UserError(f"{path} is {what}. Give a file; it may be compressed.")
        sizes.append(status.st_size)
    return sizes
