"""Atomic writes, checksums that detect later damage, locks, and which files belong to a run."""

import gc
import hashlib
import json
import os
import shlex
import shutil
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from seqsmith.utils.errors import UserError

WINDOWS = os.name == "nt"
FORMAT_VERSION = 2  # of runs and checkpoints
CHECKSUMS = "SHA256SUMS"
LEDGER = ".seqsmith"  # in a run folder: the names of the files and folders that the run wrote, one a line
RUN_FILES = (
    *("config.yaml", "data.json", "metrics.jsonl", "train.log", "valid.output", "samples.jsonl", "report.html"),
    *("dropped.jsonl", "checkpoints", "tensorboard", "previous"),
)


class Damaged(UserError):
    """A folder that `atomic_folder` wrote no longer matches its checksums."""


@contextmanager
def os_errors(verb: str, path: Path | str) -> Iterator[None]:
    """Turn a missing file, a full disk and the like into a message with the path and the reason."""
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot {verb} {path}: {error.strerror or error}") from error


def command_words(command: str) -> list[str]:
    """Split a command as a POSIX shell does, except that on Windows a backslash belongs to a path."""
    lexer = shlex.shlex(command, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", "" if WINDOWS else "\\"
    return list(lexer)


def read_small(path: Path, what: str, megabytes: int) -> bytes:
    """Read a whole file. The size limit gives a quick error if a corpus is passed by mistake."""
    with os_errors("read", path), path.open("rb") as file:
        # The file is read in blocks, because a single read would allocate memory for the whole limit.
        content = b"".join(islice(iter(lambda: file.read(1 << 20), b""), megabytes + 1))
    if len(content) > megabytes << 20:
        raise UserError(f"{path} is too large for {what}: the limit is {megabytes} MB")
    return content


def read_json_lines(path: Path) -> list[Any]:
    """Return the records of a run's log, if it exists. Lines that are damaged or were cut short are skipped."""
    records = []
    with os_errors("read", path):
        lines = path.read_bytes().splitlines() if path.exists() else []
    for line in lines:
        with suppress(ValueError):
            records.append(json.loads(line))
    return [record for record in records if isinstance(record, dict) and isinstance(record.get("step"), int)]


def append_json_lines(path: Path, records: Iterable[Any]) -> None:
    with os_errors("write", path), path.open("a", encoding="utf-8", newline="\n") as file:
        file.write("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))


def make_folder(path: Path) -> None:
    with os_errors("write", path):
        path.mkdir(parents=True, exist_ok=True)


def sha256(path: Path) -> str:
    with os_errors("read", path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync(path: Path) -> None:
    """Put a file, or a folder's list of names, on disk. Windows does this only for a file that is open for writing."""
    if WINDOWS and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if WINDOWS else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _rename(old: Path, new: Path) -> None:
    """Rename a file or a folder. Windows refuses while a file is open, as in a virus scanner, so that is waited for."""
    for seconds in (0.01, 0.1, 0.5, 1, 3) if WINDOWS else ():
        with suppress(PermissionError):
            old.replace(new)
            return
        gc.collect()  # A model that is no longer used may still map its file.
        time.sleep(seconds)
    old.replace(new)


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


@contextmanager
def atomic_file(path: Path, partial: Path) -> Iterator[Path]:
    """Yield `partial` to be written, and rename it to `path` once all of it is on disk."""
    with os_errors("write", path):
        try:
            yield partial
            sync(partial)
            _rename(partial, path)
        finally:
            partial.unlink(missing_ok=True)


def write_atomic(path: Path, content: bytes | str) -> None:
    with atomic_file(path, _partial(path)) as partial:
        partial.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


def link_atomic(path: Path, target: str) -> None:
    """Make `path` a link to the folder `target`, or else a file that holds the target's path.

    It is a file on a disk without links, and on Windows, where a link needs a privilege and cannot be replaced.
    """
    partial = _partial(path)
    with os_errors("write", path):
        with suppress(OSError):
            path.rmdir()  # On Windows this removes a link that came from another system, and spares its target.
        if path.is_dir() and not path.is_symlink():  # a copy that followed links leaves a folder here
            if path.resolve().name != path.name:  # Wine shows a link as a folder, and would delete its target.
                return
            remove_folder(path)
        partial.unlink(missing_ok=True)
        if not WINDOWS:
            with suppress(OSError):
                partial.symlink_to(target)
        if not partial.is_symlink():
            partial.write_bytes(os.fsencode(Path(target).as_posix()))
        _rename(partial, path)


def link_target(path: Path) -> Path | None:
    """Return a link's target, or None. Archives and some disks replace a link by a file with its path, which counts."""
    if path.is_symlink():
        return path.parent / path.readlink()
    with suppress(OSError, ValueError):
        if path.is_file() and 0 < path.stat().st_size < 1024:
            target = path.parent / os.fsdecode(path.read_bytes())
            if target.is_dir() or target.parent.name == "checkpoints":
                return target
    return None


@contextmanager
def file_lock(lock: Path, refusal: str | None = None) -> Iterator[None]:
    """Hold a lock that is freed however the process ends. If it is taken, raise `refusal` if given, or else wait."""
    from filelock import FileLock, Timeout

    held = FileLock(lock, blocking=not refusal)
    with os_errors("write", lock):
        try:
            held.acquire()
        except Timeout:
            raise UserError(refusal) from None
    try:
        yield
    finally:
        held.release()


def written_by_run(folder: Path) -> set[str]:
    """Return the names of the files and folders in `folder` that a run wrote there."""
    with suppress(OSError, ValueError):
        if names := (folder / LEDGER).read_text("utf-8").split():
            return set(names)
    # A run of format version 1 has no ledger, and a copy of a run may have lost its hidden files.
    saved = any(folder.glob("checkpoints/step-*/checkpoint.json"))
    has_events = any(folder.glob("tensorboard/events.out.tfevents.*.seqsmith"))
    if has_events or (saved and (folder / "metrics.jsonl").exists()):
        return {name for name in RUN_FILES if (folder / name).exists()}
    return {"checkpoints"} if saved else set()


def is_run(folder: Path) -> bool:
    return not written_by_run(folder).isdisjoint(("config.yaml", "checkpoints"))


def require_empty_folder(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"--out {out} exists, and would be overwritten")


def check_output(output: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse, before any work is done, an --output that cannot be written or is one of the inputs by any name."""
    if output.is_dir() or not output.parent.is_dir():
        raise UserError(f"--output {output} must be a file in a folder that exists")
    if output.exists() and not output.is_file():
        raise UserError(f"--output {output} must be an ordinary file")
    if output.exists() and any(path.exists() and path.samefile(output) for path in inputs):
        raise UserError(f"--output {output} is also the input, which is never overwritten")


def remove_folder(path: Path) -> None:
    """Delete a folder. It is renamed first, so that a half-deleted folder is never found under the old name."""
    doomed = path.with_name(f".{path.name}.removed")
    shutil.rmtree(doomed, ignore_errors=True)
    _rename(path, doomed)
    shutil.rmtree(doomed, ignore_errors=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a temporary folder to fill. Once all of it is on disk, it gets checksums and is renamed to `path`."""
    partial = _partial(path)
    shutil.rmtree(partial, ignore_errors=True)
    try:
        with os_errors("write", path):
            partial.mkdir(parents=True)
            yield partial
            files = sorted(partial.iterdir())
            (partial / CHECKSUMS).write_bytes("".join(f"{sha256(file)}  {file.name}\n" for file in files).encode())
            for written in (*files, partial / CHECKSUMS, partial):
                sync(written)
            if path.exists():
                remove_folder(path)
            _rename(partial, path)
            sync(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def recorded_checksums(folder: Path) -> dict[str, str]:
    """Return the checksums that `atomic_folder` wrote, by file name."""
    try:
        lines = (folder / CHECKSUMS).read_text(encoding="ascii").split("\n")
        recorded = {name: digest for digest, name in (line.split("  ") for line in lines if line)}
    except (FileNotFoundError, ValueError):
        recorded = {}
    if not recorded:
        raise Damaged(f"{folder} is damaged: {CHECKSUMS} is missing or unreadable")
    return recorded


def verify(folder: Path, skip: Collection[str] = ()) -> dict[str, str]:
    """Check a folder's files, except those in `skip`, against its checksums, and return those."""
    recorded = recorded_checksums(folder)
    present = {file.name for file in folder.iterdir() if file.is_file()}
    for name, digest in recorded.items():
        if name not in skip and (name not in present or sha256(folder / name) != digest):
            problem = "does not match its checksum" if name in present else "is missing"
            raise Damaged(f"{folder} is damaged: {name} {problem}")
    return recorded


def is_intact(folder: Path) -> bool:
    try:
        return bool(verify(folder))
    except (Damaged, OSError):
        return False
