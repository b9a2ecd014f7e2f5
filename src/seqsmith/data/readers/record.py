"""What every reader of a corpus yields."""

from typing import Literal, NamedTuple

from seqsmith.utils.sequences import Texts

Fault = Literal["empty", "too_long", "columns", "header", "no_text", "bad_unicode"]


class Record(NamedTuple):
    line: int
    texts: Texts  # a line or a document; or a source and a target
    fault: Fault | None = None  # why it cannot be trained on
    continued: bool = False  # it is a later part of the record before it, which was too long to hold
    tokens: tuple[list[int], ...] | None = None  # if the file holds ids
