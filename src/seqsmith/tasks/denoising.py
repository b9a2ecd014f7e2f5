"""BART denoising: the text, or a pair's target, is predicted from a noised source."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from seqsmith.data.example import Example, flattened, framed
from seqsmith.data.noise import infill, permute_sentences
from seqsmith.data.store import Fields
from seqsmith.errors import UserError
from seqsmith.settings.schema import Settings
from seqsmith.settings.tasks import is_paired
from seqsmith.tasks.base import Sides, Task, even_cuts, text_seed
from seqsmith.tasks.tokens import mask_token, named_token, sentence_ends
from seqsmith.vocab import Vocabulary


class Denoising(Task):
    """A stored example is the lengths of the source's sentences, the source, and for a pair the target."""

    def __init__(self, settings: Settings, vocab: Vocabulary) -> None:
        super().__init__(settings, vocab)
        self.fields, self.room = 3 if is_paired(settings) else 2, settings.max_length - 2
        noise = settings.noise
        self.mask = mask_token(noise, vocab) if noise.infilling else None
        self._separator = named_token("separator", noise.separator_token, noise.separator_id, vocab)
        self._separated = False
        if self._separator is not None and self._separator == self.mask:
            raise UserError("the separator token is also the mask token")

    def stored(self, sides: Sides) -> list[Fields]:
        source = sides[0]
        if self._separator is None:
            ends = sentence_ends(source, self.vocab)
        else:
            ends = [end for end, token in enumerate(source[:-1], 1) if token == self._separator] + [len(source)]
        self._separated = self._separated or self._separator in source
        sentences = [end - start for start, end in pairwise([0, *ends])]
        if len(sides) == 2:
            return [(sentences, *sides)]
        # Windows end between sentences, unless one sentence is longer than a window.
        windows: list[list[int]] = []
        space = -1
        for size in (end - start for whole in sentences for start, end in pairwise(even_cuts(whole, self.room))):
            if size > space:
                windows.append([])
                space = self.room
            windows[-1].append(size)
            space -= size
        bounds = pairwise(accumulate(map(sum, windows), initial=0))
        return [(window, source[start:end]) for window, (start, end) in zip(windows, bounds, strict=True)]

    def check_corpus(self) -> None:
        if self._separator is not None and not self._separated:
            raise UserError(f"the separator token {self.vocab.piece(self._separator)!r} never occurs in the corpus")

    def examples(self, stored: Sequence[Fields], random: np.random.Generator) -> list[Example]:
        noise, bos, eos = self.settings.noise, self.vocab.bos, self.vocab.eos
        sentences, sources, *paired = zip(*stored, strict=True)
        tokens, lengths = flattened(sources)
        targets = framed(*(flattened(paired[0]) if paired else (tokens, lengths)), bos, eos)
        # Permuting comes first, as in the paper: a span may then cross from one sentence into any other.
        if noise.permutation and len(tokens):
            tokens = permute_sentences(tokens, *flattened(sentences), self._separator, random)
        if self.mask is not None:
            tokens, lengths = infill(tokens, lengths, noise.rate, noise.span, self.mask, self.room, random)
        noised = framed(tokens, lengths, bos, eos)
        return [self._pair(source, target) for source, target in zip(noised, targets, strict=True)]

    def scored(self, sides: Sides) -> list[Example]:
        examples = self.examples(self.stored(sides), np.random.default_rng(text_seed(sides)))
        # Only the last window's EOS belongs to the text.
        return [
            Example(one.source, one.target[:-1], one.labels[:-1], None if one.rows is None else one.rows[:-1])
            for one in examples[:-1]
        ] + examples[-1:]

    def sides(self, fields: Fields) -> list[list[int]]:
        return [np.asarray(field).tolist() for field in fields[1:]]

    def measure(self, stored: Sequence[Fields], examples: Sequence[Example]) -> dict[str, Any]:
        noised, _ = flattened([example.source for example in examples if example.source is not None])
        tokens, masks = sum(len(fields[1]) for fields in stored), int((noised == self.mask).sum())
        hidden = tokens - (len(noised) - 2 * len(examples) - masks)
        return {
            "masked_share": hidden / tokens,
            "tokens_per_mask": hidden / max(1, masks),
            "sentences_per_example": sum(len(fields[0]) for fields in stored) / len(stored),
        }
