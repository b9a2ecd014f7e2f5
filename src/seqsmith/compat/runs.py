"""What the dialects share in running: devices, links and the printed settings."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from seqsmith.checkpoint import saved_steps
from seqsmith.config import Flat, Settings
from seqsmith.config.loading import read_run_config, to_yaml
from seqsmith.data.dataset import Dataset
from seqsmith.training.callbacks import Callback
from seqsmith.training.state import TrainingState
from seqsmith.utils import UserError, log
from seqsmith.utils.files import link_atomic, link_target, make_folder


def gpus(numbers: Sequence[Any], on_cpu: str) -> str:
    """As a value of the setting `device`."""
    if not all(str(number).isdecimal() for number in numbers):
        raise UserError(f"GPUs are given by their numbers, not as {' '.join(map(str, numbers))}")
    count = torch.cuda.device_count()
    if missing := [number for number in numbers if int(number) >= count]:
        raise UserError(f"GPU {missing[0]} was asked for, and this machine has {count}. To run on the CPU, {on_cpu}.")
    return ",".join(f"cuda:{number}" for number in numbers)


def link(path: Path, target: Path) -> None:
    """What is there already stays, unless it is a link."""
    if link_target(path) or not path.exists():
        make_folder(path.parent)
        link_atomic(path, os.path.relpath(target.resolve(), path.parent.resolve()))


class Dialect(Callback):
    def began(self, settings: Settings, dataset: Dataset, state: TrainingState, history: list[dict[str, Any]]) -> None:
        self.settings, self.dataset, self.history = settings, dataset, history
        log.info(f"This amounts to `seqsmith train` with these settings:\n{to_yaml(settings).rstrip()}")


def stored_settings(run: Path) -> Flat:
    """Return the settings of the run at this place, which are empty if there is none to resume."""
    return read_run_config(run) if saved_steps(run / "checkpoints") else {}


def as_begun(run: Path) -> Flat | None:
    """How the run at this place was started, if there is one to resume."""
    stored, names = stored_settings(run), ("origin", "replay", "reset", "keep_schedule", "schedule.offset", "skip")
    return {name: stored[name] for name in names if name in stored} if stored else None


def decay_of_all_weights(name: str, decay: float, run: Path) -> Flat:
    """Return the optimizer settings for a decay that, as in Marian and Eole, acts on biases and norms too.

    Without decay, adam is the same as adamw. A run that began by decaying only its matrices goes on that way.
    """
    stored = stored_settings(run)
    if not decay or (stored and "optimizer.decay_vectors" not in stored):
        return {"name": "adamw", "weight_decay": decay}
    return {"name": name, "weight_decay": decay, "decay_vectors": True}


def resumes(model: str | None, run: Path) -> bool:
    """Naming one of a run's own checkpoints is how the other tools resume it."""
    if model and not Path(model).exists() and Path(model).resolve().is_relative_to(run.resolve()):
        raise UserError(f"{model} does not exist")
    return bool(model) and as_begun(run) is not None and Path(str(model)).resolve().is_relative_to(run.resolve())
