"""Finds the pairs that are not translations, by what it learns from a sample of the same corpus."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from seqsmith.data.cleaning.copies import Copies
from seqsmith.data.cleaning.evidence import Evidence
from seqsmith.data.cleaning.languages import Languages
from seqsmith.data.cleaning.words import Pairs
from seqsmith.data.tally import SWAPPED
from seqsmith.data.transforms import Transform
from seqsmith.utils.sequences import Flags, Texts

SAMPLE_CHARACTERS = 4_000_000

_FEWEST_PAIRS = 100  # from which anything can be learnt
# A source that begins with a language tag belongs to a corpus of many languages, in which none is the wrong one.
_TAGGED = re.compile(r">>\S+<<|<2\w+>|__\w+__")

Figures = NDArray[np.float64]


class Cleaner(Transform):
    """Every threshold is relative to the sample, so no language needs to be known, and doubt keeps a pair."""

    @classmethod
    def learn(cls, sample: Sequence[Texts]) -> "Cleaner | None":
        """Return a cleaner, or None if the sample is too small to tell noise from the rest."""
        if len(sample) < _FEWEST_PAIRS or sum(bool(_TAGGED.match(source)) for source, _ in sample) > len(sample) / 2:
            return None
        sources, targets = map(list, zip(*sample, strict=True))
        pairs = Pairs(sources, targets)
        usable = ~pairs.same & (np.minimum(*(side.counts for side in pairs.sides)) > 0)
        return cls(sources, targets, pairs, usable) if usable.sum() >= _FEWEST_PAIRS else None

    def __init__(self, sources: list[str], targets: list[str], pairs: Pairs, usable: Flags) -> None:
        # Below this, a text's trigrams are rare. A usual text has -1, give or take more in a smaller sample.
        self._rare = -1.65 - 10 / np.sqrt(usable.sum())
        # The languages are learnt twice, the second time without what the first found.
        for _ in range(2):
            self._languages = Languages(pairs, usable)
            measures = self._measure(pairs)
            # Grammar correction, or a corpus of both directions, has the same languages on both sides.
            self.sides_differ = bool(np.median(measures[:, 3, usable]) > 0.5)
            usable &= ~self._wrong_language(measures) & ~self._unusual(measures)
        source, target = (side.lengths[usable] for side in pairs.sides)
        ratio = float(np.median(target / source))
        self._scales = max(1, ratio), max(1, 1 / ratio)  # which put both sides' lengths in the longer one's letters
        imbalance = self._imbalance(pairs)
        # This estimates the standard deviation from a median, which noise hardly moves.
        self._spread = max(0.1, 1.5 * float(np.median(imbalance[usable])))
        usable &= ~self._absurd(imbalance)
        self._evidence = Evidence(pairs, usable)
        # Numbers differ in a few sound pairs. Where they do in many, lists and prices were aligned by their layout.
        numbered = usable & pairs.sides[0].digits.any(1) & pairs.sides[1].digits.any(1)
        self._checks_numbers = pairs.numbers_conflict[numbered].sum() > max(10, 0.08 * numbered.sum())
        self._copies = Copies(compress(zip(sources, targets, strict=True), usable))

        # Pairs that are surely wrong show how such pairs score: each source with another's target of its length.
        chosen = np.flatnonzero(usable)[:10_000]
        chosen = chosen[pairs.sides[1].lengths[chosen].argsort(kind="stable")]
        wrong = Pairs([sources[index] for index in chosen], [targets[index] for index in np.roll(chosen, 1)])
        self._threshold = _threshold(self._score(pairs, measures)[usable], self._score(wrong, self._measure(wrong)))

        # A target that recurs and is mostly dropped, such as an error message, needs more evidence wherever it occurs.
        self._stock: set[str] = set()
        verdicts = self.drop_reasons([sources[:], targets[:]])
        dropped = Counter(targets[index] for index, reason in verdicts.items() if reason != SWAPPED)
        counts, self.kept_share = Counter(targets), 1 - dropped.total() / len(targets)
        self._stock = {text for text, count in dropped.items() if count >= max(5, counts[text] / 2)}

    def _measure(self, pairs: Pairs) -> Figures:
        return np.array([self._languages.measure(pairs, side) for side in (0, 1)])

    def _wrong_language(self, measures: Figures) -> Flags:
        """Return which pairs have a side in another script, or in the other side's language."""
        letters, script, _, leaning = measures.swapaxes(0, 1)
        leans = self.sides_differ & (leaning * np.sqrt(letters) < -3) & (leaning < -0.4) & (letters >= 10)
        return (leans | ((letters >= 8) & (script < 0.1))).any(0)

    def _unusual(self, measures: Figures) -> Flags:
        """Return which pairs have a side whose trigrams are rare, as in a third language."""
        letters, _, commonness, _ = measures.swapaxes(0, 1)
        return ((letters >= 20) & (commonness < self._rare - 3 / np.sqrt(letters + 1))).any(0)

    def _lengths(self, pairs: Pairs) -> Figures:
        return np.array([side.lengths * scale for side, scale in zip(pairs.sides, self._scales, strict=True)])

    def _imbalance(self, pairs: Pairs) -> Figures:
        """Return the log of the longer side's length over the shorter's. Short texts may differ more."""
        return np.abs(np.subtract(*np.log(self._lengths(pairs) + 10)))

    def _absurd(self, imbalance: Figures) -> Flags:
        return imbalance > max(np.log(2.1), 4.5 * self._spread)

    def _score(self, pairs: Pairs, measures: Figures) -> Figures:
        """Return the log odds that each pair is a translation: by its words, less for odd lengths and spelling."""
        odd_length = np.clip(self._imbalance(pairs) / self._spread - 2, 0, 4)
        odd_spelling = np.clip((self._rare - measures[:, 2]) * np.sqrt(measures[:, 0]), 0, 4).max(0)
        return self._evidence.weigh(pairs) - odd_length - odd_spelling

    def drop_reasons(self, columns: Sequence[list[str]]) -> dict[int, str]:
        """A pair whose sides are swapped gets the verdict SWAPPED, and is mended in the lists."""
        sources, targets = columns
        verdicts, score, measures = self._examine(sources, targets)
        backwards = self.sides_differ & (measures[:, 3].sum(0) < -0.6) & (measures[:, 3] <= 0).all(0)
        if places := np.flatnonzero(backwards).tolist():
            remaining, turned, _ = self._examine(*([side[index] for index in places] for side in (targets, sources)))
            for number in np.flatnonzero(turned > score[places] + 1).tolist():
                index = places[number]
                verdicts[index] = remaining.get(number, SWAPPED)
                if verdicts[index] == SWAPPED:
                    sources[index], targets[index] = targets[index], sources[index]
        return verdicts

    def _examine(self, sources: list[str], targets: list[str]) -> tuple[dict[int, str], Figures, Figures]:
        """Return the verdicts on the pairs as they stand, with their scores and measures."""
        pairs = Pairs(sources, targets)
        measures, lengths = self._measure(pairs), self._lengths(pairs)
        score, absurd = self._score(pairs, measures), self._absurd(self._imbalance(pairs))
        unrelated, foreign = score < self._threshold, self._wrong_language(measures)
        if self._threshold > -np.inf:
            unrelated |= np.fromiter(map(self._stock.__contains__, targets), bool) & (score < 3)
            foreign |= self._unusual(measures) & (score < 0)
        rules = {
            "stub": (absurd | unrelated) & (lengths.min(0) <= 12) & (lengths.max(0) > 2 * lengths.min(0)),
            "wrong_language": foreign,
            "length_ratio": absurd,
            "misaligned": unrelated | (pairs.numbers_conflict & self._checks_numbers),
        }
        reasons, applies = list(rules), np.array(list(rules.values())) & ~pairs.same
        places = np.flatnonzero(applies.any(0)).tolist()
        verdicts = {index: reasons[first] for index, first in zip(places, applies[:, places].argmax(0), strict=True)}
        copies = np.flatnonzero(pairs.same & self.sides_differ).tolist()
        untranslated = (index for index in copies if self._copies.is_untranslated(sources[index], targets[index]))
        return verdicts | dict.fromkeys(untranslated, "untranslated"), score, measures


def _threshold(real: Figures, wrong: Figures) -> float:
    """Return the score below which a pair is more often wrong than right, given the scores of wrong pairs."""
    if (real > np.quantile(wrong, 0.99)).mean() < 0.4:  # The lexicon is too poor, or these are not translations.
        return -np.inf
    # Hardly any translation scores as low as the lower half of the wrong pairs, so that shows their share. A few
    # may be there by chance.
    low = (real < np.median(wrong)).sum()
    share = np.clip(2 * (low - 2 * np.sqrt(low)) / len(real), 0, 1)
    candidates = np.arange(-6, -0.9, 0.25)
    below_real, below_wrong = (np.searchsorted(np.sort(some), candidates) / len(some) for some in (real, wrong))
    dropped_noise = share * below_wrong
    return float(candidates[(dropped_noise - 0.5 * (below_real - dropped_noise)).argmax()])
