"""Raw text in, a trained Transformer out."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from seqsmith.api import (
    average,
    check,
    continue_training,
    dry_run,
    export,
    grow_vocab,
    inspect,
    load,
    mask,
    report,
    split,
    train,
    train_vocab,
)
from seqsmith.utils import UserError

if TYPE_CHECKING:
    from seqsmith.inference.model import TrainedModel
    from seqsmith.training.callbacks import Callback

__all__ = ["Callback", "TrainedModel", "UserError", "average", "check", "continue_training", "dry_run", "export"]
__all__ += ["grow_vocab", "inspect", "load", "mask", "report", "split", "train", "train_vocab"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """Import a class on first use, because PyTorch takes a second to load and most commands never need it."""
    if home := {"Callback": "training.callbacks", "TrainedModel": "inference.model"}.get(name):
        return getattr(import_module(f"seqsmith.{home}"), name)
    raise AttributeError(f"module 'seqsmith' has no attribute {name!r}")
