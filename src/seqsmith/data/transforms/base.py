"""What a transform is, and what decoding returns."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from seqsmith.utils.sequences import Fields


class Translation(NamedTuple):
    text: str
    score: float  # log-probability / length ** length_penalty, summed over the parts of a line
    cut: bool = False  # whether the model had to be stopped at the length limit
    log_probability: float = 0.0


# From lines to the best translations of each, best first.
Translate = Callable[[Sequence[str]], list[list[Translation]]]


class Transform:
    """A subclass overrides the methods for the places where it acts."""

    def drop_reasons(self, columns: Sequence[list[str]]) -> dict[int, str]:
        """Given many examples by column, return why some are kept out of the token store, by their indices."""
        return {}

    def augment(self, stored: list[Fields], random: np.random.Generator) -> list[Fields]:
        """Change one corpus's examples of an update. Draw only from `random`, so that resuming stays exact."""
        return stored

    def around_decoding(self, translate: Translate, lines: Sequence[str]) -> list[list[Translation]]:
        """Prepare the lines, give them to `translate`, and finish its results."""
        return translate(lines)
