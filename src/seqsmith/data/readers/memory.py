"""Takes a corpus that is given as Python objects, by writing it as JSON Lines and reading that as any other file."""

import glob
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager, suppress
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory, mkstemp
from typing import Any

from seqsmith.config.loading import CONFIG
from seqsmith.utils import UserError
from seqsmith.utils.files import make_folder, os_errors, sha256

FOLDER = "from-memory"  # in a run
_DATA_SETTINGS = ("train", "valid", "previous.train", "previous.valid")
_FILE_NAME = re.compile(r"[^\n]*\.[a-zA-Z][a-zA-Z0-9]{0,7}|[!-~]*[/\\*][!-~]*")

Keywords = dict[str, Any]


def _are_paths(items: list[Any]) -> bool:
    """Return whether these are names of files, even mistyped ones, and not texts."""
    if not all(isinstance(item, str) for item in items):
        return all(isinstance(item, str | PathLike) for item in items)
    if len(items) <= 2 and all(re.fullmatch(".{1,200}", item) for item in items):
        return True
    short = (item for item in items if 0 < len(item) < 4096 and "\0" not in item)
    named = sum(bool(_FILE_NAME.fullmatch(item) or os.path.lexists(item) or glob.glob(item)) for item in short)  # noqa: PTH207
    return 2 * named >= len(items)


def _rows(data: Any) -> Iterable[Any]:
    """Return the examples of a table, whichever library made it."""
    if isinstance(data, Mapping):
        columns = data.values()
        if not all(isinstance(one, Sized) and not isinstance(one, str | Mapping) for one in columns) or any(
            hasattr(one, "column_names") for one in columns
        ):
            raise UserError(
                f"a mapping of {', '.join(map(str, islice(data, 5)))} is no corpus. Give one of its splits."
            )
        if len(set(map(len, columns))) > 1:
            raise UserError(f"the columns have different lengths: {[len(one) for one in columns]}")
        return (dict(zip(data, row, strict=True)) for row in zip(*columns, strict=True))
    if hasattr(data, "itertuples"):  # pandas, which has several values for "missing"
        rows = data.astype(object).where(data.notna(), None).itertuples(index=False, name=None)
        return (dict(zip(map(str, data.columns), row, strict=True)) for row in rows)
    if hasattr(data, "iter_rows"):  # Polars
        return data.iter_rows(named=True)
    if hasattr(data, "to_batches"):  # PyArrow
        return chain.from_iterable(batch.to_pylist() for batch in data.to_batches(1024))
    two = isinstance(data, list | tuple) and len(data) == 2
    if two and all(isinstance(side, list) and len(side) > 2 for side in data):
        return _rows({"source": data[0], "target": data[1]})
    return data


def _as_record(example: Any) -> Any:
    example = example.tolist() if hasattr(example, "tolist") else example
    if not isinstance(example, list | tuple):
        return dict(example) if isinstance(example, Mapping) else example
    names = getattr(example, "_fields", ("source", "target") if len(example) == 2 else range(1, len(example) + 1))
    return dict(zip(names, example, strict=True))


def _plain(value: Any) -> Any:
    """Return a value that JSON has no form for as one that it has. What cannot be text, such as an image, is null."""
    return value.tolist() if hasattr(value, "tolist") else None


def _write(examples: Iterable[Any], folder: Path) -> Path:
    """Write a file that is named for its contents, so that the same data gives the same settings again."""
    make_folder(folder)
    with os_errors("write", folder):
        descriptor, name = mkstemp(".partial", ".seqsmith-", folder)
    partial = Path(name)
    try:
        # A lone surrogate becomes a JSON escape, so that the reader counts it.
        with open(descriptor, "w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:  # noqa: PTH123
            for example in examples:
                line = json.dumps(_as_record(example), ensure_ascii=False, default=_plain)
                with os_errors("write", folder):
                    file.write(f"{line}\n")
        path = folder / f"{sha256(partial)[:16]}.jsonl"
        with os_errors("write", path):
            return partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _replaced(keywords: Mapping[str, Any], store: Callable[[Iterable[Any]], Path]) -> Keywords:
    """Return the keywords with each corpus in memory replaced by the path that `store` gives for its examples."""

    def replaced(name: str, value: Any) -> Any:
        if name == "previous" and isinstance(value, Mapping):
            return _replaced(value, store)
        if name == "corpora" and isinstance(value, list | tuple):
            return [_replaced(corpus, store) if isinstance(corpus, Mapping) else corpus for corpus in value]
        if name not in _DATA_SETTINGS or isinstance(value, str | bytes | Path):
            return value
        if isinstance(value, PathLike):
            return Path(value)
        if not (isinstance(value, Iterable) or hasattr(value, "to_batches")):
            return value
        examples = iter(_rows(value))
        head = list(islice(examples, 100))
        return list(map(Path, chain(head, examples))) if _are_paths(head) else [store(chain(head, examples))]

    return {name: replaced(name, value) for name, value in keywords.items()}


@contextmanager
def files_for(keywords: Mapping[str, Any]) -> Iterator[Keywords]:
    """Yield the keywords with temporary files in place of the corpora in memory."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        yield _replaced(keywords, lambda examples: _write(examples, Path(scratch)))


@contextmanager
def files_in_run(keywords: Mapping[str, Any], find_run: Callable[[], Path]) -> Iterator[Keywords]:
    """Do `files_for` in a run's folder, where the files stay if the run uses them, so that it can be resumed."""
    made: list[Path] = []  # the folders and then the files that were not there before

    def store(examples: Iterable[Any]) -> Path:
        folder = find_run() / FOLDER
        made.extend(one for one in (folder.parent, folder) if not one.exists())
        before = set(folder.glob("*"))
        made.extend({path := _write(examples, folder)} - before)
        return path

    try:
        yield _replaced(keywords, store)
    finally:
        for path in reversed(made):
            with suppress(OSError):
                if path.is_dir():
                    path.rmdir()  # This fails unless it is empty.
                elif not ((config := path.parents[1] / CONFIG).exists() and path.name.encode() in config.read_bytes()):
                    path.unlink()


def without_data(keywords: Mapping[str, Any]) -> Keywords:
    """Return the keywords that say nothing about the data."""
    return {name: value for name, value in keywords.items() if name not in (*_DATA_SETTINGS, "corpora", "previous")}
