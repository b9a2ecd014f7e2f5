"""Lets another tool's command follow a run, to write the files that its scripts read."""

from pathlib import Path
from typing import Any

from seqsmith.checkpoint import Checkpoint
from seqsmith.config import Flat, Settings
from seqsmith.data.dataset import Dataset
from seqsmith.training.state import TrainingState


class Callback:
    """Only the first process calls it."""

    def sized(self, settings: Settings, dataset: Dataset) -> Flat:
        """Settings that could not be worked out before the corpus was read."""
        return {}

    def began(self, settings: Settings, dataset: Dataset, state: TrainingState, history: list[dict[str, Any]]) -> None:
        """`history` is what metrics.jsonl holds so far."""

    def recorded(self, record: dict[str, Any], state: TrainingState) -> None:
        pass

    def translations(self, state: TrainingState) -> Path | None:
        """Where the translations of this validation go, if not into the run folder."""
        return None

    def saved(self, checkpoint: Checkpoint) -> None:
        pass
