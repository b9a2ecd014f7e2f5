"""Files, messages, errors and devices, for every other package."""

from seqsmith.utils.console import log
from seqsmith.utils.errors import UserError

__all__ = ["UserError", "log"]
