"""Lets a program follow a run, for example to send its metrics to an experiment tracker."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seqsmith.config import Flat, ResolvedSettings, Settings
from seqsmith.config.loading import shareable
from seqsmith.data.dataset import Dataset
from seqsmith.training.state import TrainingState


@dataclass(frozen=True)
class Run:
    """The run that a callback is told about."""

    settings: ResolvedSettings
    dataset: Dataset
    state: TrainingState
    history: list[dict[str, Any]]  # the lines of metrics.jsonl so far

    @property
    def path(self) -> Path:
        return self.settings.out

    @property
    def step(self) -> int:
        """The number of updates so far, which is above 0 at the start of a resumed run."""
        return self.state.step

    @property
    def config(self) -> Flat:
        """Every setting by its dotted name, with files by their names alone."""
        return shareable(self.settings)


class Callback:
    """Override the methods that you need. With several processes, only rank 0 calls them."""

    def on_start(self, run: Run) -> None:
        """The run is about to make its first update, or its first since it was resumed."""

    def on_metrics(self, run: Run, metrics: dict[str, float]) -> None:
        """There are new figures for `run.step`, under names such as `train/loss` and `valid/bleu`."""

    def on_save(self, run: Run, checkpoint: Path) -> None:
        """A checkpoint has been written. A resumed run also reports the checkpoint that it starts from."""

    def on_end(self, run: Run) -> None:
        """The run has finished. This is not called after an error or a signal."""

    def choose_settings(self, settings: Settings, dataset: Dataset) -> Flat:
        """Return settings that depend on the corpus. The other tools' commands use it to turn epochs into updates."""
        return {}

    def translations_path(self, run: Run) -> Path | None:
        """Return where this validation's translations go, if not into the run folder."""
        return None
