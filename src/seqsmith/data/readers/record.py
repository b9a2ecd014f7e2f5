"""The record that every reader of a corpus yields."""

from typing import Literal, NamedTuple

Fault = Literal["empty", "too_long", "columns", "header", "no_text", "bad_unicode"]


class Record(NamedTuple):
    line: int
    texts: tuple[str, ...]  # a line or a document; or a source and a target
    fault: Fault | None = None  # why it cannot be trained on
    continued: bool = False  # whether it continues the record before it, whose text was too long to hold whole
    tokens: tuple[list[int], ...] | None = None  # the ids, for a file that holds ids and not text
    corpus: int = 0  # in a validation set, the number of the corpus that it belongs to
