"""Which words translate which, learnt from the pairs themselves with IBM model 1 in both directions."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from seqsmith.utils.sequences import Ints, positions_within, starts_of

Side = tuple[Ints, Ints]  # the ids of one side's words or tokens end to end, and how many each text has
Floats = NDArray[np.float32]

# A candidate link is packed into one integer for sorting: two ids, a place in the sources, and a place in the target.
_ID_BITS, _PLACE_BITS, _OFFSET_BITS = 17, 22, 7
_MOST_CANDIDATES = 12_000_000  # which bounds the time and the memory. The pairs after them are not learnt from.
_ITERATIONS = 3
_UNALIGNED = 0.02  # what a word's links compete with, so that a word may have no translation


class Links(NamedTuple):
    """Occurrences of words that may translate each other, as places in the two sides' ids."""

    source: Ints
    target: Ints
    weights: Floats  # the probability of each link
    pairs: NDArray[np.bool_]  # which pairs were aligned


class Lexicon(NamedTuple):
    """Each id's likeliest translations, best first. Where it has fewer, the probability is 0."""

    translations: Ints  # [ids, most]
    probabilities: Floats  # [ids, most]

    @classmethod
    def learn(cls, source: Side, target: Side, most: int = 4) -> Self:
        links = align(source, target)
        counts = np.bincount(source[0][links.pairs.repeat(source[1])], minlength=source[0].max(initial=0) + 1)
        return cls.of(source[0][links.source], target[0][links.target], links.weights, counts, most)

    @classmethod
    def of(cls, words: Ints, translations: Ints, weights: Floats, counts: Ints, most: int) -> Self:
        """Sum the weights of linked ids. `counts` says how often each id occurs, and rare ids are trusted less."""
        keys, inverse = np.unique(words.astype(np.int64) << 32 | translations, return_inverse=True)
        totals = np.bincount(inverse, weights)
        order = np.lexsort((-totals, keys >> 32))
        keys, totals = keys[order], totals[order]
        ranks = positions_within(np.bincount(keys >> 32))
        keys, totals, ranks = keys[ranks < most], totals[ranks < most], ranks[ranks < most]
        lexicon = cls(np.zeros((len(counts), most), np.int64), np.zeros((len(counts), most), np.float32))
        lexicon.translations[keys >> 32, ranks] = keys & 0xFFFFFFFF
        lexicon.probabilities[keys >> 32, ranks] = totals / (counts[keys >> 32] + 1)
        return lexicon


def _by_frequency(ids: Ints) -> tuple[Ints, Floats]:
    """Number the ids from the commonest on, and return those numbers and each one's count."""
    _, inverse, counts = np.unique(ids, return_inverse=True, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    return np.minimum(order.argsort(), (1 << _ID_BITS) - 1)[inverse], counts[order].astype(np.float32)


def align(source: Side, target: Side) -> Links:
    """Link the words of each pair. Two words that occur together only once are never linked."""
    lengths = source[1], target[1]
    pairs = np.maximum(*lengths) < 1 << _OFFSET_BITS
    pairs &= ((lengths[0] * lengths[1] * pairs).cumsum() <= _MOST_CANDIDATES) & (lengths[0].cumsum() < 1 << _PLACE_BITS)
    rows, columns = (np.flatnonzero(pairs.repeat(some)) for some in lengths)
    (words, word_counts), (others, other_counts) = _by_frequency(source[0][rows]), _by_frequency(target[0][columns])
    widths, firsts = (some.repeat(lengths[0] * pairs) for some in (lengths[1], starts_of(lengths[1] * pairs)))

    place_bits = _PLACE_BITS + _OFFSET_BITS
    packed = (words << (_ID_BITS + place_bits) | np.arange(len(rows)) << _OFFSET_BITS).repeat(widths)
    offsets = positions_within(widths)
    packed |= offsets
    offsets += firsts.repeat(widths)
    packed |= (others << place_bits)[offsets]
    del offsets
    packed.sort()
    starts = np.flatnonzero(np.diff(packed >> place_bits, prepend=-1))
    sizes = np.diff(starts, append=len(packed))
    keys = packed[starts] >> place_bits
    own, other = word_counts[keys >> _ID_BITS], other_counts[keys & (1 << _ID_BITS) - 1]
    # The first estimate is how much more often two words occur together than chance has them do.
    counts = np.minimum(sizes - own * other * len(packed) / max(1, len(rows) * len(columns)), np.minimum(own, other))
    likely = (sizes > 1) & (counts > 0.005 * np.maximum(own, other))
    packed, sizes, own, other, counts = packed[likely.repeat(sizes)], *(x[likely] for x in (sizes, own, other, counts))

    row = packed >> _OFFSET_BITS & (1 << _PLACE_BITS) - 1
    column = firsts[row] + (packed & (1 << _OFFSET_BITS) - 1)
    weights = np.zeros(0)
    for _ in range(_ITERATIONS if len(packed) else 0):
        forward, backward = (counts / (own + 1)).repeat(sizes), (counts / (other + 1)).repeat(sizes)
        forward /= (np.bincount(column, forward) + _UNALIGNED)[column]
        backward /= (np.bincount(row, backward) + _UNALIGNED)[row]
        # A link needs both directions' support, which keeps a rare word from collecting all of its sentence's words.
        weights = np.sqrt(forward * backward)
        counts = np.add.reduceat(weights, starts_of(sizes))
    strong = weights > 0.1
    return Links(rows[row[strong]], columns[column[strong]], weights[strong].astype(np.float32), pairs)
