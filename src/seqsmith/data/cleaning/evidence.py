"""Weighs whether the two sides of a pair translate each other, by a lexicon that is learnt from the corpus."""

import numpy as np
from numpy.typing import NDArray

from seqsmith.data.cleaning.words import SLOTS, Pairs, Words, sums
from seqsmith.data.lexicon import Lexicon, align
from seqsmith.utils.sequences import Flags, Ints

# A pair is judged by a lexicon that is learnt without its own fold, or its rare words would always seem to match.
_FOLDS = 5
_MOST = 4  # translations of a word
_TRUST = 0.85  # the share of a pair's words that are expected to be translated as the lexicon says
_BITS = 20  # of a stem's hash, by which it is numbered


def _folds(source: Words) -> Ints:
    return sums(source.slots & 255, source.counts).astype(np.int64) % _FOLDS


class Evidence:
    def __init__(self, pairs: Pairs, usable: Flags) -> None:
        self._numbers, self._slots, self._gains, self._misses = [], [], [], []
        ids, slots, shared = [], [], []
        for side, words in enumerate(pairs.sides):
            chosen = usable.repeat(words.counts)
            stems, inverse = np.unique(words.stems[chosen] >> 32 - _BITS, return_inverse=True)
            self._numbers.append(np.zeros(1 << _BITS, np.int32))
            self._numbers[-1][stems] = np.arange(1, len(stems) + 1)  # A stem that was never seen has the number 0.
            ids.append(inverse + 1)
            slots.append(np.append(0, stems * SLOTS >> _BITS))
            shared.append(pairs.shared[side][chosen])
        lengths = [words.counts[usable] for words in pairs.sides]
        links, folds = align((ids[0], lengths[0]), (ids[1], lengths[1])), _folds(pairs.sides[0])[usable]

        for side, places, other_places in ((0, links.source, links.target), (1, links.target, links.source)):
            own, other, size = ids[side], ids[1 - side], len(slots[side])
            chance = (np.bincount(slots[1 - side][other], minlength=SLOTS) + 1) / (len(other) + SLOTS)
            seen, copied = np.bincount(own, minlength=size), np.bincount(own, shared[side], size)
            rare_copied = copied[seen == 1].sum() / max(1, (seen == 1).sum())

            # Each fold's words get their own numbers, and are counted in the other folds.
            word_folds, aligned = folds.repeat(lengths[side]), links.pairs.repeat(lengths[side])
            lexicons, counts = [], []
            for fold in range(_FOLDS):
                outside = word_folds[places] != fold
                counts.append(np.bincount(own[aligned & (word_folds != fold)], minlength=size))
                linked = own[places[outside]], other[other_places[outside]], links.weights[outside]
                lexicons.append(Lexicon.of(*linked, counts[-1], _MOST))
            translations, probabilities = map(np.concatenate, zip(*lexicons, strict=True))
            probabilities *= _TRUST / np.maximum(1, probabilities.sum(1, keepdims=True))
            # What is left of a rare word's probability goes to the word itself, as for a name or a number.
            itself = _TRUST * rare_copied / (np.concatenate(counts) + 1)
            self._slots.append(slots[1 - side][translations].T.astype(np.uint16))
            gains = np.column_stack([probabilities / chance[slots[1 - side][translations]], itself * SLOTS / 2])
            self._gains.append(gains.T.astype(np.float32))
            self._misses.append(np.maximum(1 - _TRUST, 1 - probabilities.sum(1) - itself).astype(np.float32))

    def weigh(self, pairs: Pairs) -> NDArray[np.float64]:
        """Return the log of how much likelier each pair's words are if it is a translation than if it is not."""
        total, folds = np.zeros(len(pairs.sides[0].counts)), _folds(pairs.sides[0])
        for side, (words, other) in enumerate((pairs.sides, pairs.sides[::-1])):
            firsts = folds * (len(self._misses[side]) // _FOLDS)
            ids = self._numbers[side].take(words.stems >> 32 - _BITS) + firsts.repeat(words.counts)
            gains = self._gains[side][-1].take(ids) * pairs.shared[side]
            for slots, gain in zip(self._slots[side], self._gains[side], strict=False):
                gains += gain.take(ids) * other.has(words, slots.take(ids))
            gains /= np.maximum(1, other.counts).astype(np.float32).repeat(words.counts)
            total += sums(np.log(self._misses[side].take(ids) + gains), words.counts)
        return total / 2
