"""The folder that a run owns: its lock, its log and its checkpoints."""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from seqsmith.checkpoint import CONFIG, MANIFEST, Checkpoint, first_intact, saved_steps
from seqsmith.console import log, printable
from seqsmith.corpus.dataset import Dataset
from seqsmith.errors import UserError
from seqsmith.files import exclusive, link_atomic, make_folder, os_errors, remove_folder, write_atomic
from seqsmith.settings.reading import to_yaml
from seqsmith.settings.schema import Settings
from seqsmith.text.paths import OWN_FOLDER
from seqsmith.vocab import FILENAMES

_OURS = (
    *(
        "config.yaml",
        "data.json",
        "metrics.jsonl",
        "train.log",
        "valid.output",
        "samples.jsonl",
        "report.html",
        *FILENAMES,
    ),
    *("checkpoints", "tensorboard", "tokens", "previous"),
)


class _LogFile(logging.Handler):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self.setFormatter(logging.Formatter("[%(asctime)s] %(message)s", "%Y-%m-%d %H:%M:%S"))

    def emit(self, record: logging.LogRecord) -> None:
        # The same line is on stderr, and a full disk is reported by the writes that matter.
        with suppress(OSError), self._path.open("a", encoding="utf-8") as file:
            file.write(printable(self.format(record)) + "\n")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints, self.tokens = path / "checkpoints", path / "tokens"
        self.previous = path / "previous"
        self.smaller_passes = path / ".micro-batch-tokens"  # left by a process that ran out of memory alone
        self._log_file = _LogFile(path / "train.log")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Holds the folder against other runs."""
        for folder in self.path.resolve().parents:
            if folder.name in _OURS and (folder.parent / OWN_FOLDER).exists():
                raise UserError(f"--out {self.path} lies in {folder}, which that run may clear")
        ours = (self.path / OWN_FOLDER).exists() or any(self.checkpoints.glob(f"step-*/{MANIFEST}"))
        if not ours and (taken := [name for name in _OURS if (self.path / name).exists()]):
            raise UserError(f"--out {self.path} is not a run, and its {taken[0]} would be overwritten")
        make_folder(self.path)
        with exclusive(self.path / OWN_FOLDER, f"--out {self.path} belongs to a run that is still going"):
            try:
                yield
            finally:
                log.removeHandler(self._log_file)

    def newest(self) -> Checkpoint | None:
        saved = list(saved_steps(self.checkpoints).values())
        return first_intact(saved, for_training=True) if saved else None

    def begin(self, settings: Settings, dataset: Dataset, step: int) -> None:
        """The first writes, made once it is certain that this command may go on from `step`."""
        log.addHandler(self._log_file)
        write_atomic(self.path / CONFIG, to_yaml(settings))
        write_atomic(self.path / "data.json", json.dumps(dataset.audit, indent=1, ensure_ascii=False))
        write_atomic(self.path / dataset.vocab.filename, dataset.vocab.data)
        with os_errors("write", self.path):
            for name in set(FILENAMES) - {dataset.vocab.filename}:
                (self.path / name).unlink(missing_ok=True)
            # What killed processes left half-written, and stores of files that have since been saved otherwise.
            for stale in (*self.checkpoints.glob(".step-*"), *self.tokens.glob("*")):
                if stale.is_dir() and stale not in dataset.folders:
                    shutil.rmtree(stale)
            for later, path in saved_steps(self.checkpoints).items():
                if later > step:  # damaged, or the run would have resumed from it
                    shutil.rmtree(path.with_name(f"damaged-{path.name}"), ignore_errors=True)
                    path.rename(path.with_name(f"damaged-{path.name}"))

    def tidy(self, best: int | None, keep: int) -> None:
        """Point `last` and `best`, then prune. A kept checkpoint keeps its own best, in case it is resumed."""
        saved = saved_steps(self.checkpoints)
        newest = list(saved)[: keep or None]
        link_atomic(self.checkpoints / "last", saved[newest[0]].name)
        link_atomic(self.checkpoints / "best", saved[best if best in saved else newest[0]].name)
        wanted = {*newest, best}
        for step in newest[1:] if keep else ():
            with suppress(OSError, ValueError, KeyError):
                wanted.add(json.loads((saved[step] / MANIFEST).read_bytes())["state"]["best_step"])
        with os_errors("prune", self.checkpoints):
            for step in saved.keys() - wanted:
                remove_folder(saved[step])
