"""Whole-word masking, for a whole batch at once. Rows are laid end to end, without CLS or SEP."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from seqsmith.data.example import Ints, positions_within, starts_of

Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Masking:
    rate: float
    mask: int
    ordinary: Ints  # the ids that may stand in at random
    most: int  # chosen in one row

    def choose(self, starts: Flags, lengths: Ints, random: np.random.Generator) -> Ints:
        """The places of the tokens to predict, in order. `starts` marks each word's first token.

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
