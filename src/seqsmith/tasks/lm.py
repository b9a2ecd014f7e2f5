"""Language modelling: each token is predicted from those before it in its own line or document."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from seqsmith.config import Flat, Settings
from seqsmith.tasks.base import SAMPLE_DECODING, Sides, Task, even_cuts, sample_prompts
from seqsmith.utils.sequences import Example, Fields, Ints, Texts

if TYPE_CHECKING:
    from seqsmith.inference.model import TrainedModel


class LanguageModelling(Task):
    """A stored example is one window of a text, with the special tokens that fall inside it."""

    stacks, command, fields = "decoder", "generate", 1
    card = "A language model", "text-generation"

    @classmethod
    def defaults(cls, settings: Settings) -> Flat:
        decoding = {"decoding.beam": 1, "decoding.length_penalty": 1.0, "decoding.max_new_tokens": 100}
        return {"validation.metrics": list(cls.metrics)} | decoding

    def stored(self, sides: Sides) -> list[Fields]:
        """Cut the text into windows that overlap by one token, so that every token is a label once."""
        text = self.format.target(sides[0])
        return [(text[start : end + 1],) for start, end in pairwise(even_cuts(len(text) - 1, self.settings.max_length))]

    def sides(self, fields: Fields) -> list[list[int]]:
        tokens = np.asarray(fields[0][len(self.format.target_prefix) :]).tolist()
        return [[token for token in tokens if token != self.format.stop]]

    def tokens(self, last_lengths: Ints) -> Ints:
        return last_lengths - 1

    def examples(self, stored: Sequence[Fields], random: np.random.Generator) -> list[Example]:
        return [Example(None, window[:-1], window[1:]) for (window,) in stored]

    def scored(self, sides: Sides) -> list[Example]:
        """Slide the window on by half its length, so that every later token has at least that much context."""
        text, size = np.array(self.format.target(sides[0])), self.settings.max_length
        # A model whose texts have no BOS has nothing else from which to predict the first token.
        count, examples = (
            len(text) - 1,
            [] if self.format.target_prefix else [Example(None, [self.vocab.bos], text[:1])],
        )
        for done, end in pairwise([0, *range(size, count, size // 2), count] if count else []):
            start = max(0, end - size)
            rows = np.arange(done - start, end - start) if start else None
            examples.append(Example(None, text[start:end], text[done + 1 : end + 1], rows))
        return examples

    def samples(self, model: "TrainedModel", records: Sequence[Texts]) -> Iterable[tuple[str, str, str]]:
        inputs, references = sample_prompts(records, masked=False)
        return zip(inputs, references, model.generate(inputs, None, 0, **SAMPLE_DECODING), strict=True)
