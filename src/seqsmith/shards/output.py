"""A folder of shards, each of which appears whole or not at all, and is never made twice."""

import json
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from seqsmith.console import log, progress_bar
from seqsmith.errors import UserError
from seqsmith.files import exclusive, make_folder, os_errors, sync, write_atomic

# Our own files stay in one hidden folder, because other tools take every file here for a shard.
_PRIVATE = ".seqsmith-shards"


@contextmanager
def writing_shard(path: Path) -> Iterator[Path]:
    # A name of its own each time: a cluster may run one job twice at once.
    partial = path.parent / _PRIVATE / "partial" / uuid.uuid4().hex
    with os_errors("write", path):
        try:
            yield partial
            sync(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def shard_folder(folder: Path, suffix: str, settings: dict[str, Any], origins: Mapping[str, str]) -> Iterator[set[str]]:
    """Yields the names of the shards still to be made. `origins` has a digest of each shard's input, by name."""
    private = folder / _PRIVATE
    make_folder(private)
    with exclusive(private / "lock", f"another command is still writing to {folder}"):
        manifest, present = private / "manifest.json", {path.name for path in folder.glob(f"*{suffix}")}
        try:
            earlier = json.loads(manifest.read_bytes())
        except (FileNotFoundError, ValueError):
            earlier = {"settings": settings, "origins": {}}
        changed = [f"--{name} {old}" for name, old in earlier["settings"].items() if settings.get(name) != old]
        for name in sorted(present):
            if changed or name not in origins or earlier["origins"].get(name) != origins[name]:
                how = f"with {', '.join(changed)}" if changed else "from other input"
                raise UserError(f"{folder / name} was made {how}. Nothing was changed: give another --output_path.")
        write_atomic(manifest, json.dumps({"settings": settings, "origins": origins}, indent=1))
        shutil.rmtree(private / "partial", ignore_errors=True)
        (private / "partial").mkdir(exist_ok=True)
        if present:
            log.info(f"Skipping {len(present)} of {len(origins)} shards, which are finished.")
        try:
            yield origins.keys() - present
        finally:
            shutil.rmtree(private / "partial", ignore_errors=True)


@contextmanager
def counting(what: str, total: int) -> Iterator[Callable[[int], None]]:
    """Shows how many are done: on a bar, or without a terminal in a line for each tenth."""
    tenths = 0

    def update(done: int) -> None:
        nonlocal tenths
        show(done, what)
        if total and done * 10 // total > tenths:
            tenths = done * 10 // total
            log.info(f"{what}: {done}/{total}")

    with progress_bar(total) as show:
        yield update
