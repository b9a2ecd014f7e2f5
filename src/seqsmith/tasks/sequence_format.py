"""The special tokens around a source and a target. Training, decoding and exports all take them from here."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from seqsmith.config import ModelSettings
from seqsmith.utils import UserError
from seqsmith.utils.sequences import Example, Ints
from seqsmith.vocab import Vocabulary


@dataclass(frozen=True)
class SequenceFormat:
    """A source is an encoder's input. A target is what a decoder writes, after it has been given the prefix."""

    source_prefix: tuple[int, ...]
    source_suffix: tuple[int, ...]
    target_prefix: tuple[int, ...]
    stop: int  # ends every target, and so stops decoding
    other_stops: tuple[int, ...] = ()  # at which a language model's decoding stops too

    @classmethod
    def of(cls, model: ModelSettings, vocab: Vocabulary, source_bos: bool) -> Self:
        """Return the format that a model's saved settings and vocabulary define. `source_bos` is the task's own way."""
        source_prefix = (vocab.source.bos,) if source_bos or model.source_bos else ()
        target_prefix = (vocab.eos, vocab.bos) if model.eos_start else (vocab.bos,)
        if unknown := [piece for piece in model.stop_pieces if vocab.find(piece) is None]:
            raise UserError(f"--model.stop-pieces {unknown[0]!r} is not a token of the vocabulary")
        others = tuple(vocab.find(piece) or 0 for piece in model.stop_pieces)
        return cls(source_prefix, (vocab.source.eos,), () if model.no_bos else target_prefix, vocab.eos, others)

    @property
    def stops(self) -> list[int]:
        return list(dict.fromkeys([self.stop, *self.other_stops]))

    def ending_with(self, stop: int) -> Self:
        """Return this format with another token at the end of each target. Its own still stop decoding."""
        return replace(self, stop=stop, other_stops=tuple(self.stops))

    def source(self, tokens: Iterable[int]) -> list[int]:
        return [*self.source_prefix, *tokens, *self.source_suffix]

    def prompt(self, tokens: Iterable[int]) -> list[int]:
        """Return the beginning of a target, which a decoder is to continue."""
        return [*self.target_prefix, *tokens]

    def target(self, tokens: Iterable[int]) -> list[int]:
        return [*self.target_prefix, *tokens, self.stop]

    def sources(self, tokens: Ints, lengths: Ints) -> list[Ints]:
        """Do `source` for a whole batch, whose tokens are laid end to end."""
        return _framed(tokens, lengths, self.source_prefix, self.source_suffix)

    def pairs(self, sources: tuple[Ints, Ints], targets: tuple[Ints, Ints]) -> list[Example]:
        """Return an encoder-decoder's examples. Each side is given as its tokens end to end, and their lengths."""
        given, examples = len(self.target_prefix), []
        for source, target in zip(
            self.sources(*sources), _framed(*targets, self.target_prefix, (self.stop,)), strict=True
        ):
            # The prefix is given to the decoder and never predicted, so only its last row has a label.
            rows = np.arange(given - 1, len(target) - 1) if given > 1 else None
            examples.append(Example(source, target[:-1], target[given:], rows))
        return examples

    def room(self, max_length: int, stacks: str) -> int:
        """Return how many tokens of text fit in the input of each of these stacks."""
        added = {"encoder": len(self.source_prefix) + len(self.source_suffix), "decoder": len(self.target_prefix)}
        return max_length - max(added[stack] for stack in stacks.split("-"))


class PromptFormat(SequenceFormat):
    """A language model's. The source with its prefix and suffix is a prompt, and the target follows in one sequence."""

    def pairs(self, sources: tuple[Ints, Ints], targets: tuple[Ints, Ints]) -> list[Example]:
        examples = []
        for prompt, answer in zip(self.sources(*sources), _framed(*targets, (), (self.stop,)), strict=True):
            tokens = np.concatenate([prompt, answer[:-1]])
            examples.append(Example(None, tokens, answer, np.arange(len(prompt) - 1, len(tokens))))
        return examples

    def room(self, max_length: int, stacks: str) -> int:
        """Return how many tokens of source and target fit together."""
        return max_length - len(self.source_prefix) - len(self.source_suffix)


def _framed(tokens: Ints, lengths: Ints, prefix: Sequence[int], suffix: Sequence[int]) -> list[Ints]:
    ends = (lengths + len(prefix) + len(suffix)).cumsum()
    starts = ends - lengths - len(prefix) - len(suffix)
    result = np.full(ends[-1], -1)
    result[starts[:, None] + np.arange(len(prefix))] = prefix
    result[ends[:, None] + np.arange(-len(suffix), 0)] = suffix
    result[result < 0] = tokens
    return [result[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
