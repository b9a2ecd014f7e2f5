"""BART's noise, for a whole batch at once. Sequences are laid end to end, without BOS or EOS."""

import numpy as np

from seqsmith.data.example import Ints, positions_within, starts_of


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
