"""Masked language modelling with whole-word masks."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from seqsmith.config import Settings
from seqsmith.tasks.base import Sides, Task, text_seed
from seqsmith.tasks.tokens import mask_token
from seqsmith.tasks.whole_words import NOTHING, SENTENCE, marked_tokens, masking, row_bounds
from seqsmith.text.words import read_dictionary
from seqsmith.utils.sequences import Example, Fields, Ints, Texts, flattened, framed, starts_of
from seqsmith.vocab import Vocabulary

RATE = 0.15
# In a row that was masked beforehand, a chosen token's mark is this plus its original id.
LABEL = SENTENCE + 1


class MaskedLanguageModelling(Task):
    """A text's sides, and a stored row's fields, are its tokens and a mark for each.

    In a row that is to be masked afresh, marks say what each token begins, and the first is SENTENCE.
    In one that was masked beforehand they are NOTHING or labels.
    """

    fields = 2
    labels_every_token = False

    def __init__(self, settings: Settings, vocab: Vocabulary) -> None:
        super().__init__(settings, vocab)
        self.room, self.mask = settings.max_length - 2, mask_token(settings.noise, vocab)
        self._masking = masking(vocab, self.mask, settings.noise.rate or RATE, most=self.room)
        self._dictionary = read_dictionary(settings.noise.dictionary)

    def encode(self, records: Sequence[Texts]) -> list[Sides]:
        tokens, marks, lengths = marked_tokens([text for (text,) in records], self.vocab, self._dictionary, False)
        bounds = pairwise([0, *lengths.cumsum().tolist()])
        return [(tokens[start:end].tolist(), marks[start:end].tolist()) for start, end in bounds]

    def stored(self, sides: Sides) -> list[Fields]:
        tokens, marks = sides
        fresh = marks[:1] == [SENTENCE]
        cuts = np.array(marks) if fresh else (np.array(marks) == NOTHING).astype(np.int64)  # not inside a masked word
        rows = [(tokens[start:end], marks[start:end]) for start, end in pairwise(row_bounds(cuts, self.room))]
        if fresh:
            return [(tokens, [SENTENCE, *marks[1:]]) for tokens, marks in rows]
        return list(rows)

    def sides(self, fields: Fields) -> list[list[int]]:
        tokens, marks = (np.asarray(field, dtype=np.int64) for field in fields)
        return [np.where(marks >= LABEL, marks - LABEL, tokens).tolist()]

    def tokens(self, last_lengths: Ints) -> Ints:
        return last_lengths + 2

    def examples(self, stored: Sequence[Fields], random: np.random.Generator) -> list[Example]:
        (tokens, lengths), (marks, _) = map(flattened, zip(*stored, strict=True))
        firsts = starts_of(lengths)
        fresh, begins = (marks[firsts] == SENTENCE).repeat(lengths), marks != NOTHING
        begins[firsts] = True
        chosen = self._masking.choose(begins, lengths, random)
        chosen = chosen[fresh[chosen]]
        marks[chosen] = tokens[chosen] + LABEL
        inputs = framed(self._masking.apply(tokens, chosen, random), lengths, self.vocab.bos, self.vocab.eos)

        places = np.flatnonzero(marks >= LABEL)
        rows, labels = places + 1 - firsts.repeat(lengths)[places], marks[places] - LABEL
        bounds = pairwise([*np.searchsorted(places, firsts).tolist(), len(places)])
        return [Example(None, row, labels[a:b], rows[a:b]) for row, (a, b) in zip(inputs, bounds, strict=True)]

    def scored(self, sides: Sides) -> list[Example]:
        """Masked as in training, and always alike."""
        return self.examples(stored, np.random.default_rng(text_seed(sides))) if (stored := self.stored(sides)) else []

    def covering(self, sides: Sides) -> Iterator[Example]:
        """Each word is masked in turn, which gives the pseudo-log-likelihood."""
        for tokens, marks in self.stored(sides):
            row = np.array([self.vocab.bos, *tokens, self.vocab.eos])
            for start, end in pairwise([*(np.flatnonzero(marks) + 1).tolist(), len(row) - 1]):
                masked = row.copy()
                masked[start:end] = self.mask
                yield Example(None, masked, row[start:end], np.arange(start, end))

    def measure(self, stored: Sequence[Fields], examples: Sequence[Example]) -> dict[str, Any]:
        chosen = sum(len(example.labels) for example in examples)
        return {"masked_share": chosen / sum(len(tokens) for tokens, _ in stored)}
