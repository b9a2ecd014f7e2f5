"""BART denoising: the text, or a pair's target, is predicted from a noised source."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from seqsmith.config import Settings
from seqsmith.config.tasks import is_paired
from seqsmith.tasks.base import Sides, Task, even_cuts, text_seed
from seqsmith.tasks.tokens import mask_token, named_token, sentence_ends
from seqsmith.utils import UserError
from seqsmith.utils.sequences import Example, Fields, Ints, flattened, framed, positions_within, starts_of
from seqsmith.vocab import Vocabulary


def permute_sentences(
    tokens: Ints, sentences: Ints, counts: Ints, separator: int | None, random: np.random.Generator
) -> Ints:
    """`sentences` holds the length of every sentence, and `counts` how many each sequence has."""
    lasts, ends = counts.cumsum() - 1, sentences.cumsum()
    # A last sentence without a separator borrows one, so that separators stay between sentences.
    borrowing = lasts[:0] if separator is None else lasts[tokens[ends[lasts] - 1] != separator]
    tokens, sentences = np.insert(tokens, ends[borrowing], separator or 0), sentences.copy()
    sentences[borrowing] += 1
    order = np.lexsort((random.random(len(sentences)), np.arange(len(counts)).repeat(counts)))
    moved = tokens[starts_of(sentences)[order].repeat(sentences[order]) + positions_within(sentences[order])]
    return np.delete(moved, sentences.cumsum()[borrowing] - 1)


def infill(
    tokens: Ints, lengths: Ints, rate: float, span: float, mask: int, limit: int, random: np.random.Generator
) -> tuple[Ints, Ints]:
    """Replace spans by one mask each; a span of length 0 inserts one. No sequence grows past `limit`.

    The number of spans is fixed first, so that they cover `rate` on average. Drawing spans until a budget
    is spent would overshoot it, or bend the Poisson law by trimming the last. Spans neither overlap nor
    touch, unless a sequence is too short to keep them apart.
    """
    counts = (lengths * rate / span + random.random(len(lengths))).astype(np.int64)
    owner = np.arange(len(lengths)).repeat(counts)

    def total(values: Ints) -> Ints:
        return np.bincount(owner, values, len(lengths)).astype(np.int64)

    sizes = random.poisson(span, len(owner))
    sizes[(lengths - total(sizes) + counts > limit)[owner] & (sizes == 0)] = 1
    covered_before = np.minimum(starts_of(sizes) - starts_of(total(sizes))[owner], lengths[owner])
    sizes = np.minimum(sizes, lengths[owner] - covered_before)
    visible = lengths - total(sizes)

    # Each span takes one of the gaps around the visible tokens. Sorted draws plus their rank are distinct.
    offsets = (starts_of(visible) + np.arange(len(lengths)))[owner]
    draws = random.integers(np.maximum(visible + 1 - counts, 0)[owner] + 1)
    gaps = np.minimum(np.sort(draws + offsets) - offsets + positions_within(counts), visible[owner])
    firsts = starts_of(lengths)[owner] + gaps + covered_before
    kept = np.delete(tokens, firsts.repeat(sizes) + positions_within(sizes))
    return np.insert(kept, starts_of(visible)[owner] + gaps, mask), visible + counts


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
