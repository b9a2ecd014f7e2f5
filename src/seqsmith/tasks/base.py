"""What the trainer needs from an objective."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from seqsmith.config import Settings
from seqsmith.utils.sequences import Example, Fields, Ints, Texts
from seqsmith.vocab import Vocabulary

Sides = Sequence[list[int]]  # one text's ids, or a source's and a target's


class Task(ABC):
    fields: int  # of a stored example
    room: int  # the most tokens of text in an example
    labels_every_token = True

    def __init__(self, settings: Settings, vocab: Vocabulary) -> None:
        self.settings, self.vocab = settings, vocab
        self.id_range = max(vocab.size, vocab.source.size)

    def encode(self, records: Sequence[Texts]) -> list[Sides]:
        columns = zip((self.vocab.source, self.vocab), zip(*records, strict=True), strict=False)
        return list(zip(*(vocab.encode(column) for vocab, column in columns), strict=True))

    @abstractmethod
    def sides(self, fields: Fields) -> list[list[int]]:
        """The ids of a stored example's text, or of its source and its target."""

    @abstractmethod
    def stored(self, sides: Sides) -> list[Fields]:
        """What goes into the token store for a record: one example, or one for each window of a long text."""

    def tokens(self, last_lengths: Ints) -> Ints:
        """How many target tokens examples have, given the lengths of their last fields."""
        return last_lengths + 1

    @abstractmethod
    def examples(self, stored: Sequence[Fields], random: np.random.Generator) -> list[Example]:
        """What the model is trained on."""

    @abstractmethod
    def scored(self, sides: Sides) -> list[Example]:
        """The examples on which a record is evaluated. Always the same ones, and no token is a label twice."""

    def _pair(self, source: Ints, target: Ints) -> Example:
        """`target` runs from BOS to EOS."""
        if self.settings.model.eos_start:
            return Example(source, np.roll(target, 1), target[1:], np.arange(1, len(target)))
        return Example(source, target[:-1], target[1:])

    def covering(self, sides: Sides) -> Iterable[Example]:
        """Examples in which every token is a label once, so that they sum to the record's log-probability."""
        return self.scored(sides)

    def check_corpus(self) -> None:
        """Called once the whole corpus has been stored, to refuse settings that turned out to do nothing."""
        return

    def measure(self, stored: Sequence[Fields], examples: Sequence[Example]) -> dict[str, Any]:
        """Figures about the noise in some examples."""
        return {}


def text_seed(sides: Sides) -> int:
    """A text seeds its own noise for evaluation, so its score is the same in any run, batch and file."""
    return zlib.crc32(np.array(sides[0], dtype="<u4").tobytes())


def even_cuts(length: int, limit: int) -> list[int]:
    """Bounds of the fewest windows of at most `limit`. They are equal, so the last is not a scrap."""
    count = max(1, -(-length // limit))
    return [length * index // count for index in range(count + 1)]
