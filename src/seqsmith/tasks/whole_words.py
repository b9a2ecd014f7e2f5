"""Whole-word masking, for the mlm task and the `mask` command: finding words, cutting rows and choosing words."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from seqsmith.text import first_release
from seqsmith.text.sentences import split_sentences
from seqsmith.text.words import Dictionary, word_starts
from seqsmith.utils.sequences import Ints, positions_within, starts_of
from seqsmith.vocab import Vocabulary

# What a token begins.
NOTHING, WORD, SENTENCE = range(3)


Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Masking:
    rate: float
    mask: int
    ordinary: Ints  # the ids that may stand in at random
    most: int  # the most tokens to choose in one row

    def choose(self, starts: Flags, lengths: Ints, random: np.random.Generator) -> Ints:
        """Return the places of the tokens to predict, in order. `starts` marks each word's first token.

        The rate is applied to a row's number of words, so a long word is as likely to be chosen as a
        short one, and the same share of tokens is chosen on average. Filling a budget of tokens would
        favour short words, which always fit. Every row gets at least one word.
        """
        firsts = np.flatnonzero(starts)
        sizes = np.diff(firsts, append=len(starts))
        firsts, sizes = firsts[sizes <= self.most], sizes[sizes <= self.most]
        rows = np.arange(len(lengths)).repeat(lengths)[firsts]
        order = (rows + random.random(len(rows), dtype=np.float32)).argsort()
        shuffled = sizes[order]
        before = starts_of(shuffled) - starts_of(np.bincount(rows, sizes, len(lengths)).astype(np.int64))[rows]
        words = np.bincount(rows, minlength=len(lengths))
        quota = np.maximum(1, np.floor(words * self.rate + random.random(len(lengths))))
        taken = np.sort(order[(positions_within(words) < quota[rows]) & (before + shuffled <= self.most)])
        return firsts[taken].repeat(sizes[taken]) + positions_within(sizes[taken])

    def apply(self, tokens: Ints, chosen: Ints, random: np.random.Generator) -> Ints:
        """Of the chosen tokens 80% become the mask, 10% a random token, and 10% stay."""
        draws, noised = random.random(len(chosen)), tokens.copy()
        noised[chosen[draws < 0.8]] = self.mask
        swapped = chosen[draws >= 0.9]
        noised[swapped] = random.choice(self.ordinary, len(swapped))
        return noised


def marked_tokens(
    texts: Sequence[str], vocab: Vocabulary, dictionary: Dictionary, lines_are_sentences: bool, old_rules: bool = False
) -> tuple[Ints, Ints, Ints]:
    """Return the texts' tokens end to end, a mark for what each token begins, and how many tokens each text has.

    A token that straddles two words makes them one, so a word is never masked in part.
    """
    text, tokens, places, lengths = vocab.locate(texts)
    begins = np.append(word_starts(text, dictionary, old_rules), True)[places] & (np.diff(places, prepend=-1) > 0)
    begins &= ~vocab.continuations[tokens]
    begins[1:] &= ~vocab.is_space[tokens[:-1]]  # a space that is a token by itself goes with the word after it

    lines, split = text.split("\n"), first_release.split_sentences if old_rules else split_sentences
    sentences = lines if lines_are_sentences else [one for line in lines for one in split(line + "\n")]
    sizes = np.fromiter(map(len, sentences), np.int64, len(sentences)) + lines_are_sentences
    # A sentence's first token may hold the space before it.
    spaces = np.fromiter((len(one) - len(one.rstrip()) for one in sentences), np.int64, len(sentences))
    firsts = np.searchsorted(places, sizes.cumsum() - spaces - lines_are_sentences)
    firsts = firsts[firsts < len(tokens)]
    marks = begins.astype(np.int64)
    marks[firsts[begins[firsts]]] = SENTENCE
    marks[starts_of(lengths)[lengths > 0]] = SENTENCE
    return tokens, marks, lengths


def row_bounds(marks: Ints, room: int) -> list[int]:
    """Cut one text into rows of at most `room` tokens: between sentences if it can, or else between words."""
    bounds = [0]
    while (start := bounds[-1]) + room < len(marks):
        # The last of the strongest boundaries in reach.
        bounds.append(start + room - int(marks[start + room : start : -1].argmax()))
    return [*bounds, len(marks)] if len(marks) else bounds


def row_lengths(marks: Ints, lengths: Ints, room: int) -> Ints:
    """Return the lengths of the rows into which several texts, laid end to end, are cut. No row spans two texts."""
    texts = (marks[start:end] for start, end in pairwise([0, *lengths.cumsum().tolist()]))
    return np.array([end - start for text in texts for start, end in pairwise(row_bounds(text, room))], dtype=np.int64)


def masking(vocab: Vocabulary, mask: int, rate: float, most: int) -> Masking:
    return Masking(rate, mask, np.delete(np.arange(vocab.size), [mask, *vocab.controls]), most)
