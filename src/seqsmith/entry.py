"""`train` and `continue_training`."""

from os import PathLike
from pathlib import Path
from typing import Any

from seqsmith.corpus.request import read_request
from seqsmith.dialects.eole import training as eole
from seqsmith.dialects.eole.config import is_eole
from seqsmith.settings.reading import read_mapping
from seqsmith.training.observer import Observer
from seqsmith.training.start import run_request


def train(config: str | PathLike[str] | None = None, /, **settings: Any) -> Path:
    """Train a model and return its run folder. The same call again resumes it.

    Keywords override the YAML file `config`, ours or Eole's, and have our names: `steps=1000, model={"layers": 2}`.
    """
    if config and Path(config).is_file() and is_eole(read_mapping(Path(config))):
        return eole.train(Path(config), settings)
    return run_request(read_request(config, settings), Observer())


def continue_training(
    model: str | PathLike[str], config: str | PathLike[str] | None = None, /, **settings: Any
) -> Path:
    """Train `model` further, on new data, in a new run folder. It takes the settings that `train` takes."""
    return train(config, origin=model, **settings)
