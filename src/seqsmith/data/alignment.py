"""Checking that the two sides of a parallel corpus belong together, from the lengths of their lines.

A sentence and its translation have similar lengths, so the lengths of the two sides are correlated. Where they stop
being correlated, and shifting one side restores the correlation, lines have been lost or added.
"""

from array import array
from itertools import pairwise
from operator import eq
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqsmith.data.readers.record import Block

_BLOCK = 40  # lines whose correlation is measured together
_REACH = 2000  # the largest shift that is tried, in lines
_MOST_SEARCHES = 200
_FEWEST_PAIRS = 200  # that are needed to judge the corpus as a whole
_ORDER_LINES = 100_000  # that are enough to see whether a side is sorted
_SCALE = 16  # a length is kept in one byte, as its logarithm times this

Floats = NDArray[np.floating[Any]]


def _correlation(x: Floats, y: Floats) -> Floats:
    """Return Pearson's correlation along the last axis. It is near 0 for values that hardly vary."""
    x, y = x - x.mean(-1, keepdims=True), y - y.mean(-1, keepdims=True)
    return (x * y).mean(-1) / np.sqrt((x * x).mean(-1) * (y * y).mean(-1) + 1)


class AlignmentCheck:
    """Collects two bytes for each pair of a corpus, and then says what is wrong with its alignment."""

    def __init__(self) -> None:
        self._lengths = array("B")
        self._copies = 0
        self._ascending = [0, 0]  # for each side, the lines that sort after the line before them
        self._ordered = 0  # the lines that have been looked at for that

    def add(self, block: Block) -> None:
        """Add the next records. Unusable ones are included, so that an index gives a line number."""
        if len(self._lengths) < 2 * _ORDER_LINES:
            self._ordered += len(block)
            for side, column in enumerate(block.columns):
                starts = (text[:12].casefold() for text in column)
                self._ascending[side] += sum(before <= after for before, after in pairwise(starts))
        sizes = np.column_stack([np.fromiter(map(len, column), np.int64) for column in block.columns])
        self._lengths.frombytes((_SCALE * np.log(sizes + 4)).astype(np.uint8).tobytes())
        self._copies += sum(map(eq, *block.columns)) - int((sizes.max(1) == 0).sum())

    def report(self) -> tuple[dict[str, int] | None, str | None]:
        """Return the first place where the sides slip apart, or else what is wrong with the corpus as a whole."""
        source, target = np.frombuffer(self._lengths, np.uint8).reshape(-1, 2).T
        drift = _drift(source, target)
        return drift, None if drift else self._mismatch(source, target)

    def _mismatch(self, source: NDArray[np.uint8], target: NDArray[np.uint8]) -> str | None:
        count = len(source)
        if self._copies > 0.95 * count:
            return "copied"
        x, y = (side[:: 1 + count // 100_000].astype(np.float32) for side in (source, target))
        # Lengths say nothing if they hardly vary, or if one side is much the shorter, as a summary or a label is.
        if count < _FEWEST_PAIRS or min(x.std(), y.std()) < 0.2 * _SCALE or abs(x.mean() - y.mean()) > 1.4 * _SCALE:
            return None
        correlation = _correlation(x, y)
        in_order = [lines > 0.85 * self._ordered for lines in self._ascending]
        if correlation < 0.25 and in_order[0] != in_order[1]:
            return "sorted source" if in_order[0] else "sorted target"
        return "unrelated" if correlation < 0.1 and count >= 5 * _FEWEST_PAIRS else None


def _drift(source: NDArray[np.uint8], target: NDArray[np.uint8]) -> dict[str, int] | None:
    """Find uncorrelated stretches that a shift explains. Return the first's line and shift, and their total size."""
    blocks = [side[: len(side) // _BLOCK * _BLOCK].reshape(-1, _BLOCK) for side in (source, target)]
    parts = zip(*(np.array_split(side, 1 + len(side) // 10_000) for side in blocks), strict=True)
    weak = np.concatenate([_correlation(x.astype(np.float32), y.astype(np.float32)) for x, y in parts]) < 0.4
    stretches = np.flatnonzero(np.diff(weak, prepend=False, append=False)).reshape(-1, 2) * _BLOCK
    longest = sorted(stretches.tolist(), key=lambda stretch: stretch[0] - stretch[1])[:_MOST_SEARCHES]
    slips = []
    for start, end in sorted(longest):
        # The first lines of a stretch may be the very ones whose translations are lost.
        if shift := _shift(source, target, start, end) or _shift(source, target, (start + end) // 2, end):
            slips.append((start, end, shift))
    if not slips:
        return None
    start, _, shift = slips[0]
    # The slip begins where the side that lacks lines starts to match the shifted other side better than the unshifted.
    lacking, other = (source, target) if shift > 0 else (target, source)
    lines = np.arange(max(0, start - 2 * _BLOCK), min(len(source), start + 2 * _BLOCK))
    own, unshifted = lacking[lines].astype(np.float32), other[lines].astype(np.float32)
    own += unshifted.mean() - own.mean()
    shifted = other.take(lines + abs(shift), mode="clip")
    first = lines[(np.abs(own - unshifted) - np.abs(own - shifted)).cumsum().argmin()]
    return {"line": int(first) + 2, "shift": shift, "lines": sum(end - start for start, end, _ in slips)}


def _shift(source: NDArray[np.uint8], target: NDArray[np.uint8], start: int, end: int) -> int:
    """Return how many lines later the translations of these source lines come, or 0 if they are not found."""
    size, low = min(end - start, 5 * _BLOCK), max(0, start - _REACH)
    if size < 2 * _BLOCK:
        return 0
    windows = np.lib.stride_tricks.sliding_window_view(target[low : start + size + _REACH].astype(np.float32), size)
    # Differences between neighbours are compared, because whole documents can have long or short lines.
    scores = _correlation(np.diff(source[start : start + size].astype(np.float32)), np.diff(windows))
    shifts = np.arange(len(scores)) + low - start
    # If several shifts are equally good, as in text that repeats, the smallest is taken.
    best = (scores - 1e-5 * np.abs(shifts)).argmax()
    return int(shifts[best]) if scores[best] > max(5.5 / size**0.5, scores[start - low] + 0.25) else 0
