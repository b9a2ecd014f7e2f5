"""What the other tools' training commands share: common settings, devices, links, and finding a run to resume."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from seqsmith.checkpoint import saved_steps
from seqsmith.config import Flat
from seqsmith.config.loading import read_run_config, to_yaml
from seqsmith.config.values import FIELDS, tasks_of
from seqsmith.training.callbacks import Callback, Run
from seqsmith.utils import UserError, log
from seqsmith.utils.files import link_atomic, link_target, make_folder

# Our defaults that the other tools do not have, switched off. Every one of their training commands gets these,
# and marian-decoder gets those about decoding.
_COMMON: Flat = {
    "strict": False,
    "clean": False,
    "slots": False,
    "validation.protect": False,
    "raw": True,
}
COMMON_DECODING = {name.removeprefix("decoding."): value for name, value in _COMMON.items() if "decoding." in name}
COMMON_DECODING["protect"] = False  # It is not saved with a run, whose model `seqsmith translate` still protects.


def common_settings(task: str, run: Path) -> Flat:
    """Return those of the common settings that serve this task. A run that began without one goes on without it."""
    stored = stored_settings(run)
    return {
        name: value
        for name, value in _COMMON.items()
        if task in tasks_of(name) and (not stored or name in stored or value == FIELDS[name].default)
    }


def gpus(numbers: Sequence[Any], on_cpu: str) -> str:
    """Return GPU numbers as a value of the setting `device`. `on_cpu` says how this tool is told to use the CPU."""
    if not all(str(number).isdecimal() for number in numbers):
        raise UserError(f"GPUs are given by their numbers, not as {' '.join(map(str, numbers))}")
    count = torch.cuda.device_count()
    if missing := [number for number in numbers if int(number) >= count]:
        raise UserError(f"GPU {missing[0]} was asked for, and this machine has {count}. To run on the CPU, {on_cpu}.")
    return ",".join(f"cuda:{number}" for number in numbers)


def link(path: Path, target: Path) -> None:
    """Make a link, unless something that is not a link is in its place."""
    if link_target(path) or not path.exists():
        make_folder(path.parent)
        target, folder = target.resolve(), path.parent.resolve()
        link_atomic(path, os.path.relpath(target, folder) if target.drive == folder.drive else str(target))


class CompatCallback(Callback):
    """Writes the files that another tool's users expect. This base prints the settings that they asked for."""

    def on_start(self, run: Run) -> None:
        log.info(f"This amounts to `seqsmith train` with these settings:\n{to_yaml(run.settings).rstrip()}")


def stored_settings(run: Path) -> Flat:
    """Return the settings of the run at this place, which are empty if there is none to resume."""
    return read_run_config(run) if saved_steps(run / "checkpoints") else {}


def as_begun(run: Path) -> Flat | None:
    """Return the settings that say where the run at this place started from, or None if there is none to resume."""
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
    """Return whether `model` is one of the run's own checkpoints, which is how the other tools resume a run."""
    if model and not Path(model).exists() and Path(model).resolve().is_relative_to(run.resolve()):
        raise UserError(f"{model} does not exist")
    return bool(model) and as_begun(run) is not None and Path(str(model)).resolve().is_relative_to(run.resolve())
