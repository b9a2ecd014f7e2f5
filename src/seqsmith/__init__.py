"""Raw text in, a trained Transformer out."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from seqsmith.utils import UserError

if TYPE_CHECKING:
    from seqsmith.api import continue_training, dry_run, train
    from seqsmith.checkpoint.average import average
    from seqsmith.compat.colossalai.mask import mask
    from seqsmith.compat.colossalai.split import split
    from seqsmith.convert.export import export
    from seqsmith.inference.model import TrainedModel, load
    from seqsmith.reporting.page import report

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
    "TrainedModel": "inference.model",
    "load": "inference.model",
    "train": "api",
    "continue_training": "api",
    "dry_run": "api",
    "average": "checkpoint.average",
    "export": "convert.export",
    "report": "reporting.page",
    "split": "compat.colossalai.split",
    "mask": "compat.colossalai.mask",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'seqsmith' has no attribute {name!r}")
    return getattr(import_module(f"seqsmith.{_HOMES[name]}"), name)
