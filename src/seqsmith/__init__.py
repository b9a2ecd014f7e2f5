"""Raw text in, a trained Transformer out."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from seqsmith.api import (
        average,
        check,
        clean,
        compare,
        continue_training,
        dry_run,
        export,
        grow_vocab,
        inspect,
        load,
        mask,
        report,
        split,
        split_sentences,
        train,
        train_vocab,
    )
    from seqsmith.inference.model import TrainedModel
    from seqsmith.training.callbacks import Callback
    from seqsmith.utils import UserError

__all__ = ["Callback", "TrainedModel", "UserError", "average", "check", "continue_training", "dry_run", "export"]
__all__ += ["compare", "grow_vocab", "inspect", "load", "mask", "report", "split", "split_sentences", "train"]
__all__ += ["clean", "train_vocab"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """Import a name on first use, because PyTorch takes a second to load and most commands never need it."""
    if name not in __all__:
        raise AttributeError(f"module 'seqsmith' has no attribute {name!r}")
    classes = {"Callback": "training.callbacks", "TrainedModel": "inference.model", "UserError": "utils"}
    return getattr(import_module(f"seqsmith.{classes.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__
