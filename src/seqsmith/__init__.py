"""Raw text in, a trained Transformer out."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from seqsmith.errors import UserError

if TYPE_CHECKING:
    from seqsmith.averaging import average
    from seqsmith.entry import continue_training, dry_run, train
    from seqsmith.exporting.export import export
    from seqsmith.reporting.page import report
    from seqsmith.shards.mask import mask
    from seqsmith.shards.split import split
    from seqsmith.trained import TrainedModel, load

__all__ = [
    "TrainedModel",
    "UserError",
    "average",
    "continue_training",
    "dry_run",
    "export",
    "load",
    "mask",
    "report",
    "split",
    "train",
]
__version__ = "0.1.0"

# Imported on first use, because PyTorch takes a second to load and most commands never need it.
_HOMES = {
    "TrainedModel": "trained",
    "load": "trained",
    "train": "entry",
    "continue_training": "entry",
    "dry_run": "entry",
    "average": "averaging",
    "export": "exporting.export",
    "report": "reporting.page",
    "split": "shards.split",
    "mask": "shards.mask",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'seqsmith' has no attribute {name!r}")
    return getattr(import_module(f"seqsmith.{_HOMES[name]}"), name)
