"""One example as the model sees it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Ids = Sequence[int] | NDArray[np.integer]


class Example(NamedTuple):
    source: Ids
    target: Ids  # the decoder's input
    labels: Ids
