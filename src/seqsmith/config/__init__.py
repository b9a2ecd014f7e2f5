"""Every setting, declared once, and how the ones that a user leaves out are chosen."""

from seqsmith.config.loading import Flat, build, everything, flag, flatten, given, read_yaml, validate
from seqsmith.config.schema import DecodingSettings, ModelSettings, Settings

__all__ = [
    "DecodingSettings",
    "Flat",
    "ModelSettings",
    "Settings",
    "build",
    "everything",
    "flag",
    "flatten",
    "given",
    "read_yaml",
    "validate",
]
