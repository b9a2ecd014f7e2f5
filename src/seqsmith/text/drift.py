"""Finds the line at which the two sides of a corpus slip out of step.

A sentence and its translation have similar lengths. For each small shift of the target side, a running
sum (CUSUM) gathers evidence that the shifted lengths agree better than the given ones.
"""

from collections.abc import Sequence

import numpy as np

_REACH = 12
_SHIFTS = np.array([shift for shift in range(-_REACH, _REACH + 1) if shift])
# In units of the typical length mismatch between unrelated lines. The margin keeps merely noisy
# stretches, where no shift is right, from adding up.
_MARGIN, _THRESHOLD = 0.3, 14.0


class DriftDetector:
    def __init__(self) -> None:
        self.found: dict[str, int] | None = None
        self._carried = np.empty((0, 3))
        self._evidence = np.zeros(len(_SHIFTS))
        self._since = np.ones(len(_SHIFTS), dtype=np.int64)

    def add(self, rows: Sequence[tuple[int, int, int]]) -> None:
        """Each row is a line number and the characters of its source and its target."""
        if self.found or not rows:
            return
        table = np.concatenate([self._carried, rows])
        self._carried = table[-2 * _REACH :]
        if len(table) <= 2 * _REACH:
            return
        source, target = np.log(table[:, 1:].T + 4)
        target += np.median(source) - np.median(target)
        lines, source = table[_REACH:-_REACH, 0].astype(np.int64), source[_REACH:-_REACH]
        mismatch = np.abs(np.lib.stride_tricks.sliding_window_view(target, len(source)) - source)
        unit = max(float(mismatch[_SHIFTS + _REACH].mean()), 0.02)
        mismatch = np.minimum(mismatch / unit, 1.5)
        gains = mismatch[_REACH] - mismatch[_SHIFTS + _REACH] - _MARGIN

        sums = self._evidence[:, None] + gains.cumsum(1)
        evidence = sums - np.minimum(np.minimum.accumulate(sums, 1), 0)
        since = np.maximum.accumulate(np.where(evidence == 0, lines + 1, self._since[:, None]), 1)
        if (alarms := np.flatnonzero(evidence.max(0) > _THRESHOLD)).size:
            shift = evidence[:, alarms[0]].argmax()
            self.found = {"line": int(since[shift, alarms[0]]), "shift": int(_SHIFTS[shift])}
        self._evidence, self._since = evidence[:, -1], since[:, -1]
