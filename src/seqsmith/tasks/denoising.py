"""BART denoising: the text, or a pair's target, is predicted from a noised source."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from seqsmith.config import Flat, Settings
from seqsmith.tasks.base import SAMPLE_DECODING, Sides, Task, even_cuts, mask_token, named_token, sample_prompts
from seqsmith.text import first_release
from seqsmith.text.sentences import split_sentences
from seqsmith.utils import UserError
from seqsmith.utils.sequences import Example, Fields, Ints, Texts, concatenate, positions_within, starts_of
from seqsmith.vocab import Vocabulary

if TYPE_CHECKING:
    from seqsmith.inference.model import TrainedModel


def sentence_ends(tokens: list[int], vocab: Vocabulary, old_rules: bool = False) -> list[int]:
    """Return the number of tokens after which each sentence ends. A line feed ends a sentence too.

    The text is rebuilt from the ids, so that it is tokenised only once, and so that files of ids work too.
    """
    surfaces = [vocab.surfaces[token] for token in tokens]
    split = first_release.split_sentences if old_rules else split_sentences
    places, done = [], 0
    for line in b"".join(surfaces).decode(errors="surrogateescape").split("\n"):
        for sentence in split(line)[:-1]:
            # The space after a sentence belongs to the next one's first token.
            places.append(done + len(sentence.rstrip().encode(errors="surrogateescape")))
            done += len(sentence.encode(errors="surrogateescape"))
            line = line[len(sentence) :]
        done += len(line.encode(errors="surrogateescape")) + 1
        places.append(done)
    ends = np.searchsorted(np.cumsum(list(map(len, surfaces))), places[:-1]) + 1
    return sorted({*ends.tolist(), len(tokens)})


def permute_sentences(
    tokens: Ints, sentences: Ints, counts: Ints, separator: int | None, random: np.random.Generator
) -> Ints:
    """Shuffle each sequence's sentences. `sentences` has their lengths, and `counts` how many each sequence has."""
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

    stacks, command, id_files, source_bos = "encoder-decoder", "fill", "tfrecord", True
    card = "A denoising model", None
    units = (*Task.units, "pair")

    @classmethod
    def defaults(cls, settings: Settings) -> Flat:
        chosen: Flat = {"max_length": 256, "validation.metrics": ["loss", "accuracy"], "noise.permutation": True}
        chosen |= {"decoding.beam": 4, "decoding.length_penalty": 1.0, "decoding.max_new_tokens": 16}
        if settings.noise.infilling is not False:
            chosen |= {"noise.infilling": True, "noise.rate": 0.3, "noise.span": 3.0}
        return chosen

    def __init__(self, settings: Settings, vocab: Vocabulary) -> None:
        super().__init__(settings, vocab)
        self.fields = 3 if settings.unit == "pair" else 2
        noise = settings.noise
        self.mask = mask_token(noise, vocab) if noise.infilling else None
        self.separator = named_token("separator", noise.separator_token, noise.separator_id, vocab)
        if self.separator is not None and self.separator == self.mask:
            raise UserError("the separator token is also the mask token")

    def stored(self, sides: Sides) -> list[Fields]:
        source = sides[0]
        if self.separator is None:
            ends = sentence_ends(source, self.vocab, self.settings.noise.old_boundaries)
        else:
            ends = [end for end, token in enumerate(source[:-1], 1) if token == self.separator] + [len(source)]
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

    def examples(self, stored: Sequence[Fields], random: np.random.Generator) -> list[Example]:
        noise = self.settings.noise
        sentences, sources, *paired = zip(*stored, strict=True)
        tokens, lengths = concatenate(sources)
        targets = concatenate(paired[0]) if paired else (tokens, lengths)
        # Permuting comes first, as in the paper: a span may then cross from one sentence into any other.
        if noise.permutation and len(tokens):
            tokens = permute_sentences(tokens, *concatenate(sentences), self.separator, random)
        if self.mask is not None:
            tokens, lengths = infill(tokens, lengths, noise.rate, noise.span, self.mask, self.room, random)
        return self.format.pairs((tokens, lengths), targets)

    def scored(self, sides: Sides) -> list[Example]:
        examples = super().scored(sides)
        # Only the last window's EOS belongs to the text.
        return [
            Example(one.source, one.target[:-1], one.labels[:-1], None if one.rows is None else one.rows[:-1])
            for one in examples[:-1]
        ] + examples[-1:]

    def sides(self, fields: Fields) -> list[list[int]]:
        return [np.asarray(field).tolist() for field in fields[1:]]

    def samples(self, model: "TrainedModel", records: Sequence[Texts]) -> Iterable[tuple[str, str, str]]:
        inputs, references = sample_prompts(records if self.mask is not None else [], masked=True)
        return zip(inputs, references, model.fill(inputs, **SAMPLE_DECODING) if inputs else [], strict=True)

    def measure(self, stored: Sequence[Fields], examples: Sequence[Example]) -> dict[str, Any]:
        noised, _ = concatenate([example.source for example in examples if example.source is not None])
        tokens, masks = sum(len(fields[1]) for fields in stored), int((noised == self.mask).sum())
        hidden = tokens - (len(noised) - 2 * len(examples) - masks)
        return {
            "masked_share": hidden / tokens,
            "tokens_per_mask": hidden / max(1, masks),
            "sentences_per_example": sum(len(fields[0]) for fields in stored) / len(stored),
        }
