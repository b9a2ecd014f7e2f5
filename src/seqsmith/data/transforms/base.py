"""What a transform is, and what decoding returns."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from seqsmith.utils.sequences import Fields, Texts


class Translation(NamedTuple):
    text: str
    score: float  # log-probability / length ** length_penalty, summed over the parts of a line
    cut: bool = False  # whether the model had to be stopped at the length limit
    log_probability: float = 0.0


# From lines to the best translations of each, best first.
Translate = Callable[[Sequence[str]], list[list[Translation]]]


class Transform:
    """A subclass overrides the methods for the places where it acts."""

    def drop_reason(self, texts: Texts) -> str | None:
        """Return why an example is kept out of the token store, as a key of the audit's reasons, or None to keep it."""
        return None

    def augment(self, stored: list[Fields], random: np.random.Generator) -> list[Fields]:
        """Change one corpus's examples of an update. Draw only from `random`, so that resuming stays exact."""
        return stored

    def around_decoding(self, translate: Translate, lines: Sequence[str]) -> list[list[Translation]]:
        """Prepare the lines, give them to `translate`, and finish its results."""
        return translate(lines)


class LeaveOut(Transform):
    """Drops the training examples whose source, or whose only text, is in the validation data."""

    def __init__(self, first_texts: set[str]) -> None:
        self._first_texts = first_texts

    def drop_reason(self, texts: Texts) -> str | None:
        return "in_validation" if texts[0] in self._first_texts else None
