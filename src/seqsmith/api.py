"""`train`, `continue_training` and `dry_run`."""

from os import PathLike
from pathlib import Path
from typing import Any

from seqsmith.compat.eole import training as eole
from seqsmith.compat.eole.config import is_eole
from seqsmith.config import Settings
from seqsmith.training.callbacks import Callback
from seqsmith.training.dry_run import rehearse
from seqsmith.training.request import read_request
from seqsmith.training.run import run_request


def train(config: str | PathLike[str] | None = None, /, **settings: Any) -> Path:
    """Train a model and return its run folder. The same call again resumes it.

    Keywords override the YAML file `config`, ours or Eole's, and have our names: `steps=1000, model={"layers": 2}`.
    """
    return run_request(*_request(config, settings))


def dry_run(config: str | PathLike[str] | None = None, /, **settings: Any) -> str:
    """What `train` would start, as YAML, with the count of parameters and estimates of time and memory."""
    return rehearse(*_request(config, settings))


def _request(config: str | PathLike[str] | None, settings: dict[str, Any]) -> tuple[Settings, Callback]:
    if config and is_eole(Path(config)):
        return eole.translated(Path(config), settings)
    return read_request(config, settings), Callback()


def continue_training(
    model: str | PathLike[str], config: str | PathLike[str] | None = None, /, **settings: Any
) -> Path:
    """Train `model` further, on new data, in a new run folder. It takes the settings that `train` takes."""
    return train(config, origin=model, **settings)
