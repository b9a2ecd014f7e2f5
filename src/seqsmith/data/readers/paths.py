"""Expanding the paths that a user gives into files, and telling a file's kind from its name and its first bytes."""

import glob
import re
import stat
from collections.abc import Sequence
from pathlib import Path

from seqsmith.data.readers.signatures import BINARY, kind_by_content
from seqsmith.utils import UserError, log
from seqsmith.utils.files import FORMAT_VERSION, is_run, os_errors

FileGroup = tuple[Path, ...]  # one file, or the two sides of a parallel text

STORE_NAME = re.compile(r"\.?[0-9a-f]{32}(\.\w+)?")  # the name of a token store, whether finished or half written

_COMPRESSED = r"(\.(gz|xz|zst|bz2))?$"
_SHARD = r"([._-]\d+(-of-\d+)?)?"  # as in c4.json.00001
# Other endings are left to the contents, because `.po` or `.ts` may as well be a language's code.
_ENDINGS = {
    "json": "json|jsonl|ndjson",
    "tsv": "tsv",
    "csv": "csv",
    "parquet": "parquet",
    "arrow": "arrow|feather",
    "tmx": "tmx",
    "xliff": "xlf|xliff|sdlxliff|mqxliff|mxliff",
    "sgml": "sgm|sgml",
    "xml": "xml",
    "html": "html|htm|xhtml",
    "office": "xlsx?|xlsm|docx?|pptx?|ods|odt|epub",
}
_KINDS = {kind: re.compile(rf"\.({ending}){_SHARD}{_COMPRESSED}", re.I) for kind, ending in _ENDINGS.items()} | {
    "tfrecord": re.compile(r"\.tfrec", re.I),  # the name may go on, as in .tfrecord-00001-of-00010
    "hdf5": re.compile(r"\.(h5|hdf5)$", re.I),
    "text": re.compile(rf"(\.txt)?{_COMPRESSED}", re.I),
}
_CERTAIN = ("tmx", "xliff", "wmt", "sgml", "lfs")  # The contents show these whatever the file is called.


def kind_by_name(path: Path) -> str:
    return next(name for name, ending in _KINDS.items() if ending.search(path.name))


def file_kind(path: Path, version: int = FORMAT_VERSION, raw: bool = False) -> str:
    """Return how a file is read, by the rules of a format version. With `raw`, every text file is plain text."""
    named = kind_by_name(path)
    if named in ("tfrecord", "hdf5"):
        return named
    if version == 1:
        known = named in ("json", "tsv") and re.search(rf"\.({_ENDINGS[named]}){_COMPRESSED}", path.name, re.I)
        return named if known else "text"
    shown = kind_by_content(path)
    if shown in BINARY:
        return named if (shown, named) == ("archive", "office") else shown
    if raw:
        return "text"
    if named == "office":  # `.doc` may also stand for documents, and what is saved as `.xls` is often a TSV.
        return shown or "text"
    return shown if shown and (named in ("text", "xml") or shown in _CERTAIN) else named


def bare_name(path: Path) -> str:
    return _KINDS[file_kind(path, version=1)].sub("", path.name, count=1)


def last_ending(path: Path) -> str:
    """Return a name's ending without its dot, such as `de` for train.de.gz."""
    return Path(re.sub(_COMPRESSED, "", path.name, flags=re.I)).suffix[1:]


def describe_files(files: Sequence[Path]) -> str:
    return (" and " if len(files) == 2 else ", ").join(map(str, files))


def expand_paths(paths: Sequence[Path], say_skipped: bool = False) -> list[Path]:
    """Return the files that paths, folders and globs stand for, each once and in a fixed order.

    Hidden files, runs and token stores are skipped unless they are named. `say_skipped` logs which were.
    """
    files: list[Path] = []
    skipped: dict[Path, str] = {}
    for path in paths:
        with os_errors("read", path):
            pattern = not path.exists() and glob.has_magic(str(path))
            matches = _matches(path, skipped) if pattern else [path]
            found = [file for match in matches for file in _walk(match, skipped)]
        if not found:
            problem = f"no file matches {path}" if pattern else f"the folder {path} holds no files"
            raise UserError(f"{problem}, except {_listed(skipped)}" if skipped else problem)
        files += found
    if skipped and say_skipped:
        log.info(f"Not read as text: {_listed(skipped)}.")
    return list(dict.fromkeys(files))


def _listed(skipped: dict[Path, str]) -> str:
    listed = [f"{path} ({reason})" for path, reason in sorted(skipped.items(), key=lambda item: item[1])]
    return ", ".join(listed if len(listed) <= 20 else [*listed[:20], f"and {len(listed) - 20} more"])


def _skips(path: Path, skipped: dict[Path, str]) -> bool:
    """Return whether a folder or a glob leaves `path` out, and if so add it to `skipped` with the reason."""
    if path.name.startswith(".seqsmith") or (STORE_NAME.fullmatch(path.name) and path.name.startswith(".")):
        return True  # a lock or the like, which holds no text
    if path.name.startswith(".") or path.name in ("desktop.ini", "Thumbs.db"):  # Windows hides these two.
        skipped[path] = "hidden"
    elif path.is_dir() and is_run(path):
        skipped[path] = "a run"
    elif STORE_NAME.fullmatch(path.name) and (path / "offsets").exists():
        skipped[path] = "a token store"
    return path in skipped


def _matches(pattern: Path, skipped: dict[Path, str]) -> list[Path]:
    """Return a glob's matches, except the runs and token stores that a wildcard matched, and what is inside them."""
    literal_parts = next(depth for depth, part in enumerate(pattern.parts) if glob.has_magic(part))
    matches = []
    for match in sorted(map(Path, glob.glob(str(pattern), recursive=True)), key=Path.as_posix):  # noqa: PTH207
        matched = (one for one in (*reversed(match.parents), match) if len(one.parts) > literal_parts)
        if not any(_skips(one, skipped) for one in matched if not one.name.startswith(".")):
            matches.append(match)
    return matches


def _walk(path: Path, skipped: dict[Path, str]) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / "dataset_dict.json").exists():
        raise UserError(f"{path} holds the splits of a Hugging Face data set. Give one, such as {path / 'train'}.")
    # Beside its data, a saved Hugging Face data set has descriptions of it and cached results.
    saved = list(path.glob("data-*.arrow")) if (path / "state.json").exists() else []
    entries = sorted(saved or path.iterdir(), key=Path.as_posix)  # Windows' paths would sort without regard to case.
    return [file for entry in entries if not _skips(entry, skipped) for file in _walk(entry, skipped)]


def check_files(paths: Sequence[Path], text_key: str | None = None) -> list[int]:
    """Check that each path is a regular file, which can be read more than once, and return their sizes."""
    if text_key and {"json", "parquet", "arrow", "csv", "tsv"}.isdisjoint(map(file_kind, paths)):
        raise UserError("--text-key would have no effect, because no file is JSON or a table")
    sizes = []
    for path in paths:
        with os_errors("read", path):
            status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            what = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or a device, which cannot be read twice"
            raise UserError(f"{path} is {what}. Give a file; it may be compressed.")
        sizes.append(status.st_size)
    return sizes
