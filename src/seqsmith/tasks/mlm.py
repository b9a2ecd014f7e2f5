"""Masked language modelling with whole-word masks."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from seqsmith.config import Flat, Settings
from seqsmith.tasks.base import Sides, Task, mask_token, sample_prompts
from seqsmith.tasks.whole_words import NOTHING, SENTENCE, marked_tokens, masking, row_bounds
from seqsmith.text.words import read_dictionary
from seqsmith.utils.sequences import Example, Fields, Ints, Texts, concatenate, starts_of
from seqsmith.vocab import Vocabulary

if TYPE_CHECKING:
    from seqsmith.inference.model import TrainedModel

RATE = 0.15
# In a row that was masked beforehand, a chosen token's mark is this plus its original id.
LABEL = SENTENCE + 1


class MaskedLanguageModelling(Task):
    """A stored example is a row of tokens, and a mark for each of them.

    In a row that is masked afresh in each update, a mark says what its token begins, and the first mark is SENTENCE.
    In a row that was masked beforehand, a mark is NOTHING or a label.
    """

    stacks, command, id_files, source_bos, fields = "encoder", "fill", "hdf5", True, 2
    card = "A masked language model", "fill-mask"
    metrics = ("loss", "perplexity", "accuracy")  # Bits per byte would need every token to be predicted.
    part_characters = 4000  # With short parts, some of a file that is one long document can be held out.

    @classmethod
    def defaults(cls, settings: Settings) -> Flat:
        return {"unit": "document", "max_length": 128, "noise.rate": RATE, "validation.metrics": ["loss", "accuracy"]}

    def __init__(self, settings: Settings, vocab: Vocabulary) -> None:
        super().__init__(settings, vocab)
        self.mask = mask_token(settings.noise, vocab)
        self._masking = masking(vocab, self.mask, settings.noise.rate, most=self.room)
        self._dictionary = read_dictionary(settings.noise.dictionary)

    def encode(self, records: Sequence[Texts]) -> list[Sides]:
        texts, old_rules = [text for (text,) in records], self.settings.noise.old_boundaries
        tokens, marks, lengths = marked_tokens(texts, self.vocab, self._dictionary, False, old_rules)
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
        (tokens, lengths), (marks, _) = map(concatenate, zip(*stored, strict=True))
        firsts = starts_of(lengths)
        fresh, begins = (marks[firsts] == SENTENCE).repeat(lengths), marks != NOTHING
        begins[firsts] = True
        chosen = self._masking.choose(begins, lengths, random)
        chosen = chosen[fresh[chosen]]
        marks[chosen] = tokens[chosen] + LABEL
        inputs = self.format.sources(self._masking.apply(tokens, chosen, random), lengths)

        places = np.flatnonzero(marks >= LABEL)
        rows, labels = places + len(self.format.source_prefix) - firsts.repeat(lengths)[places], marks[places] - LABEL
        bounds = pairwise([*np.searchsorted(places, firsts).tolist(), len(places)])
        return [Example(None, row, labels[a:b], rows[a:b]) for row, (a, b) in zip(inputs, bounds, strict=True)]

    def covering(self, sides: Sides) -> Iterator[Example]:
        """Mask each word in turn, which gives the pseudo-log-likelihood."""
        for tokens, marks in self.stored(sides):
            row = np.array(self.format.source(tokens))
            bounds = np.append(np.flatnonzero(marks), len(tokens)) + len(self.format.source_prefix)
            for start, end in pairwise(bounds.tolist()):
                masked = row.copy()
                masked[start:end] = self.mask
                yield Example(None, masked, row[start:end], np.arange(start, end))

    def samples(self, model: "TrainedModel", records: Sequence[Texts]) -> Iterable[tuple[str, str, str]]:
        inputs, references = sample_prompts(records, masked=True)
        return zip(inputs, references, model.fill(inputs), strict=True)

    def measure(self, stored: Sequence[Fields], examples: Sequence[Example]) -> dict[str, Any]:
        chosen = sum(len(example.labels) for example in examples)
        return {"masked_share": chosen / sum(len(tokens) for tokens, _ in stored)}
