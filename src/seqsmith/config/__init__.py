"""Every setting, declared once, and how the ones that a user leaves out are chosen."""

from seqsmith.config.fields import Role
from seqsmith.config.schema import DecodingSettings, ModelSettings, ResolvedSettings, Settings
from seqsmith.config.values import Flat, build, everything, fill_in, flag, flatten, given, select, updated, validate

__all__ = ["DecodingSettings", "Flat", "ModelSettings", "ResolvedSettings", "Role", "Settings"]
__all__ += ["build", "everything", "fill_in", "flag", "flatten", "given", "select", "updated", "validate"]
