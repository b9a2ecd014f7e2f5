"""The folder that a run owns: its lock, its log and its checkpoints."""

import json
import logging
import os
import shutil
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from seqsmith.checkpoint import Checkpoint, first_intact, read_state, saved_steps
from seqsmith.config import Settings
from seqsmith.config.loading import CONFIG, to_yaml
from seqsmith.data.dataset import Dataset
from seqsmith.data.dropped import DROPPED
from seqsmith.data.readers.paths import STORE_NAME, expand_paths
from seqsmith.data.replay import PREVIOUS
from seqsmith.utils import UserError, log
from seqsmith.utils.console import printable
from seqsmith.utils.files import (
    LEDGER,
    RUN_FILES,
    atomic_file,
    file_lock,
    is_run,
    link_atomic,
    make_folder,
    os_errors,
    remove_folder,
    write_atomic,
    written_by_run,
)
from seqsmith.vocab import FILENAMES


class _LogFile(logging.Handler):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self.setFormatter(logging.Formatter("[%(asctime)s] %(message)s", "%Y-%m-%d %H:%M:%S"))
        thread = threading.get_ident()
        self.addFilter(lambda record: record.thread == thread)  # another thread may be training another run

    def emit(self, record: logging.LogRecord) -> None:
        # The same line is on stderr, and a full disk is reported by the writes that matter.
        with suppress(OSError), self._path.open("a", encoding="utf-8", newline="\n") as file:
            file.write(printable(self.format(record)) + "\n")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints, self.tokens = path / "checkpoints", path / "tokens"
        self._limit_file = path / ".micro-batch-tokens"
        self._log_file = _LogFile(path / "train.log")

    def own(self, *names: str) -> None:
        """Record that the run writes these files. One that exists, and that the run did not write, is refused."""
        written = self._refuse_foreign(names)
        if not (written.issuperset(names) and (self.path / LEDGER).exists()):
            write_atomic(self.path / LEDGER, "".join(f"{name}\n" for name in sorted(written.union(names))))

    def file(self, name: str) -> Path:
        """Return the path of a file that the run is about to write."""
        self.own(name)
        return self.path / name

    def _refuse_foreign(self, names: Iterable[str]) -> set[str]:
        written = written_by_run(self.path)
        for name in names:
            if name not in written and os.path.lexists(self.path / name):
                raise UserError(
                    f"{self.path / name} would be overwritten, and no run wrote it. Move it, or give another --out."
                )
        return written

    def check_inputs(self, paths: Sequence[Path]) -> None:
        """Refuse a run folder that would overwrite the data, or hide it from a command that reads the folder above."""
        here, new, written = self.path.resolve(), not is_run(self.path), written_by_run(self.path)
        for file in expand_paths(paths):
            if file.resolve().is_relative_to(here):
                inner = file.resolve().relative_to(here).parts
                # Files that are named one by one may lie in a folder of the run, or in the working folder.
                harmless = file in paths and (len(inner) > 1 or here == Path.cwd().resolve())
                if inner[0] in written or (new and not harmless):
                    raise UserError(
                        f"--out {self.path} holds the data, such as {file}. Give the run a folder of its own."
                    )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder against other runs."""
        for folder in self.path.resolve().parents:
            if folder.name in (*RUN_FILES, "tokens") and is_run(folder.parent):
                raise UserError(f"--out {self.path} lies in {folder}, which that run may clear")
        if not is_run(self.path):
            self._refuse_foreign(RUN_FILES)
        make_folder(self.path)
        with file_lock(self.path / f"{LEDGER}.lock", f"--out {self.path} belongs to a run that is still going"):
            try:
                yield
            finally:
                log.removeHandler(self._log_file)
                # A continued run that could not begin leaves no copy of the old data behind.
                if not is_run(self.path) and PREVIOUS in written_by_run(self.path) and (self.path / PREVIOUS).exists():
                    remove_folder(self.path / PREVIOUS)

    def micro_batch_limit(self) -> int | None:
        """Return the micro-batch size that a process left here when it ran out of memory alone, if one did."""
        text = self._limit_file.read_text("utf-8") if self._limit_file.exists() else ""
        return int(text) if text.isdecimal() else None

    def limit_micro_batch(self, tokens: int) -> None:
        write_atomic(self._limit_file, str(tokens))

    def newest(self) -> Checkpoint | None:
        saved = list(saved_steps(self.checkpoints).values())
        return first_intact(saved, for_training=True) if saved else None

    def begin(self, settings: Settings, dataset: Dataset, step: int) -> None:
        """Make the first writes, once it is certain that this command may go on from `step`."""
        copy, vocab = self.path / dataset.vocab.filename, dataset.vocab.data
        if not (copy.is_file() and copy.read_bytes() == vocab):
            write_atomic(self.file(copy.name), vocab)
        self.own(CONFIG, "data.json", "train.log", "metrics.jsonl", "tensorboard", "checkpoints")
        log.addHandler(self._log_file)
        write_atomic(self.path / CONFIG, to_yaml(settings))
        write_atomic(self.path / "data.json", json.dumps(dataset.audit, indent=1, ensure_ascii=False))
        dropped, listed = dataset.folders[0] / DROPPED, self.path / DROPPED
        if dropped.stat().st_size or DROPPED in written_by_run(self.path):
            with atomic_file(self.file(DROPPED), listed.with_name(f".{DROPPED}.partial")) as partial:
                shutil.copyfile(dropped, partial)
        with os_errors("write", self.path):
            for name in written_by_run(self.path).intersection(FILENAMES) - {copy.name}:
                (self.path / name).unlink(missing_ok=True)  # of an attempt that ended before its first save
            # What killed processes left half-written, and stores of files that have since been saved otherwise.
            stores = (path for path in self.tokens.glob("*") if STORE_NAME.fullmatch(path.name))
            for stale in (
                *self.checkpoints.glob(".step-*.partial"),
                *self.checkpoints.glob(".step-*.removed"),
                *stores,
            ):
                if stale.is_dir() and stale not in dataset.folders:
                    shutil.rmtree(stale)
            for later, path in saved_steps(self.checkpoints).items():
                if later > step:  # damaged, or the run would have resumed from it
                    shutil.rmtree(path.with_name(f"damaged-{path.name}"), ignore_errors=True)
                    path.rename(path.with_name(f"damaged-{path.name}"))

    def tidy(self, best: int | None, keep: int) -> None:
        """Point `last` and `best`, then prune. A kept checkpoint keeps its own best, in case it is resumed.

        A checkpoint that the clock or a signal called for is kept only until one of the usual ones follows it, so
        that every run of one command ends with the same checkpoints.
        """
        saved = saved_steps(self.checkpoints)
        states, last = {step: read_state(path) for step, path in saved.items()}, max(saved)
        usual = [step for step in saved if not states[step].get("interim")]
        kept = usual[: keep or None] + [step for step in saved if step > max(usual, default=-1)][:2]
        link_atomic(self.checkpoints / "last", saved[last].name)
        link_atomic(self.checkpoints / "best", saved[best if best in saved else last].name)
        wanted = {*kept, best, *(states[step].get("best_step") for step in kept)}
        with os_errors("prune", self.checkpoints):
            for step in saved.keys() - wanted:
                with suppress(PermissionError):  # On Windows another program may be reading it. The next save retries.
                    remove_folder(saved[step])
