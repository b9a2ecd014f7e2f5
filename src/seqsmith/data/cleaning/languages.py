"""Tells a side's language from the other side's and from any third, by character trigrams counted in the corpus."""

import numpy as np
from numpy.typing import NDArray

from seqsmith.data.cleaning.words import MIX, SCRIPTS, Hashes, Pairs, sums
from seqsmith.utils.sequences import Flags

_BITS = 18  # of a trigram's hash
_USUAL_SCRIPT = 0.15  # A side is written in each script that has this share of its texts.


def _trigrams(pairs: Pairs, side: int) -> Hashes:
    """Return a hash of each letter with its neighbours, or 0 if it is no letter or its word is on both sides."""
    words = pairs.sides[side]
    # A Chinese character says as much as three letters, and its trigrams would nearly all be new.
    around = (np.roll(words.characters, 1) * MIX + np.roll(words.characters, -1)) * MIX * (words.widths > 2)
    own = np.append(False, ~pairs.shared[side]).repeat(np.diff(words.starts, prepend=0, append=len(around)))
    return ((around + words.characters) * MIX >> 32 - _BITS) * (own & (words.scripts > 0))


class Languages:
    def __init__(self, pairs: Pairs, usable: Flags) -> None:
        """Learn from those of the pairs that are `usable`. Most of them must be sound."""
        self._commonness, self._scripts, frequencies = [], [], []
        for side, words in enumerate(pairs.sides):
            trigrams = _trigrams(pairs, side) * usable.repeat(words.sizes)
            counts = np.bincount(trigrams, minlength=1 << _BITS)
            counts[0] = 0
            others = np.maximum(counts - 1, 0)  # A text must not count as evidence for itself.
            # The share of the text whose trigrams are no commoner than this one is evenly spread in every language,
            # so one threshold suits them all.
            below = np.bincount(counts, counts).cumsum() / max(1, counts.sum())
            self._commonness.append(np.log(below[others] + 0.01).astype(np.float32))
            self._commonness[-1][0] = 0
            frequencies.append(np.log(others / max(1, counts.sum()) + 2e-5))
            weights = (trigrams > 0) / np.maximum(1, sums(trigrams > 0, words.sizes)).repeat(words.sizes)
            shares = np.bincount(words.scripts, weights, SCRIPTS)
            self._scripts.append(shares >= _USUAL_SCRIPT * shares.sum())
        self._leaning = np.clip(frequencies[0] - frequencies[1], -3, 3).astype(np.float32)

    def measure(self, pairs: Pairs, side: int) -> NDArray[np.float64]:
        """Return four rows with a figure for each text.

        They are its letters, and as means over those: whether they are in the side's script, how common their trigrams
        are on this side, and how much commoner than on the other side.
        """
        words, trigrams = pairs.sides[side], _trigrams(pairs, side).astype(np.intp)
        letters = trigrams > 0
        values = (
            self._scripts[side].take(words.scripts) & letters,
            self._commonness[side].take(trigrams),
            self._leaning.take(trigrams),
        )
        count = sums(letters, words.sizes)
        script, commonness, leaning = (sums(some, words.sizes) / np.maximum(1, count) for some in values)
        return np.array([count, script, commonness, -leaning if side else leaning])
