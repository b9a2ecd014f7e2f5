"""Finds the token stores that earlier commands made, so that a corpus is prepared only once.

A store lies where its command put it: in a run, under --cache, or for `inspect` and --dry-run in the user's cache
folder. A note in that folder, which holds no text, leads from a request to the store and to what was chosen for it.
"""

import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from platformdirs import user_cache_path

from seqsmith.config import Flat
from seqsmith.data.readers.paths import STORE_NAME
from seqsmith.utils import UserError, log
from seqsmith.utils.files import CHECKSUMS, Damaged, atomic_folder, remove_folder, verify, write_atomic

_MOST_STORES, _DAYS = 3, 7  # that the user's cache folder keeps, and for how long
_NOTE_DAYS = 90


def user_folder() -> Path:
    return user_cache_path("seqsmith") / "prepared"


@contextmanager
def folder_without_run() -> Iterator[Path]:
    """Yield the user's cache folder with its older stores removed, or a temporary one if it cannot be written."""
    folder = user_folder()
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        stores = [path for path in folder.iterdir() if STORE_NAME.fullmatch(path.name)]
        for place, path in enumerate(sorted(stores, key=_age)):
            # A hidden one is being written, or was interrupted.
            if _age(path) > _DAYS or (place >= _MOST_STORES and not path.name.startswith(".")):
                shutil.rmtree(path)
    if os.access(folder, os.W_OK):
        yield folder
    else:
        with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            yield Path(scratch)


def _age(path: Path) -> float:
    return (time.time() - path.stat().st_mtime) / 86_400


def checksums_if_intact(store: Path) -> dict[str, str] | None:
    try:
        return verify(store) if store.exists() else None
    except Damaged as damage:
        log.warning(f"{damage}. Tokenising again.")
        return None


def recall(key: str, cache: Path | None) -> tuple[Path, Flat] | None:
    """Return the store that was made for a request, if it is still there, and the settings that were chosen for it."""
    for folder in filter(None, (cache, user_folder())):
        with suppress(OSError, ValueError):
            store, chosen = json.loads((folder / ".seqsmith-notes" / key).read_bytes())
            if (folder / store / CHECKSUMS).exists():
                return folder / store, chosen
    return None


def remember(key: str, store: Path, chosen: Flat, cache: Path | None) -> None:
    """Leave the note that `recall` reads. It only saves time, so a folder that cannot be written is no error."""
    notes = (cache or user_folder()) / ".seqsmith-notes"
    with suppress(OSError, UserError):
        (cache or user_folder()).mkdir(0o700, parents=True, exist_ok=True)
        notes.mkdir(exist_ok=True)
        write_atomic(notes / key, json.dumps([store.name if store.parent == notes.parent else str(store), chosen]))
        for note in notes.iterdir():
            if _age(note) > _NOTE_DAYS:
                note.unlink()


def adopt(found: Path, store: Path) -> None:
    """Give `store` the files of an equal store: as links on the same disk, and otherwise as copies."""
    with atomic_folder(store) as partial:
        for file in found.iterdir():
            if file.name != CHECKSUMS:
                try:
                    os.link(file, partial / file.name)
                except OSError:
                    shutil.copyfile(file, partial / file.name)
    if found.parent == user_folder():
        with suppress(OSError):
            remove_folder(found)
