"""split and mask."""

import seqsmith
from seqsmith.cli.options import with_flags
from seqsmith.settings.reading import Flat
from seqsmith.shards.options import MaskSettings, SplitSettings


@with_flags(SplitSettings.model_fields)
def split(*, settings: Flat) -> None:
    """Write JSON, JSON Lines or text documents as balanced shards of a sentence per line."""
    seqsmith.split(**settings)


@with_flags(MaskSettings.model_fields)
def mask(*, settings: Flat) -> None:
    """Write sentence shards as whole-word-masked HDF5, as ColossalAI's trainer reads it."""
    seqsmith.mask(**settings)
