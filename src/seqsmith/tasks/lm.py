"""Language modelling: each token is predicted from those before it in its own line or document."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from seqsmith.config import Settings
from seqsmith.tasks.base import Sides, Task, even_cuts
from seqsmith.utils.sequences import Example, Fields, Ints
from seqsmith.vocab import Vocabulary


class LanguageModelling(Task):
    fields = 1

    def __init__(self, settings: Settings, vocab: Vocabulary) -> None:
        super().__init__(settings, vocab)
        self.room = settings.max_length - 1

    def stored(self, sides: Sides) -> list[Fields]:
        """Windows share one token, so each token is a label once. BOS and EOS mark the text's real ends only."""
        text = [self.vocab.bos, *sides[0], self.vocab.eos]
        return [(text[start : end + 1],) for start, end in pairwise(even_cuts(len(text) - 1, self.settings.max_length))]

    def sides(self, fields: Fields) -> list[list[int]]:
        return [[token for token in np.asarray(fields[0][1:]).tolist() if token != self.vocab.eos]]

    def tokens(self, last_lengths: Ints) -> Ints:
        return last_lengths - 1

    def examples(self, stored: Sequence[Fields], random: np.random.Generator) -> list[Example]:
        return [Example(None, window[:-1], window[1:]) for (window,) in stored]

    def scored(self, sides: Sides) -> list[Example]:
        """A window slides on by half its length, so every later token has at least that much context."""
        text, size = np.array([self.vocab.bos, *sides[0], self.vocab.eos]), self.settings.max_length
        count, examples = len(text) - 1, []
        for done, end in pairwise([0, *range(size, count, size // 2), count]):
            start = max(0, end - size)
            rows = np.arange(done - start, end - start) if start else None
            examples.append(Example(None, text[start:end], text[done + 1 : end + 1], rows))
        return examples
