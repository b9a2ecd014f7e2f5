"""Computes once what several sequences of a batch begin with, such as a system message or an instruction.

In a decoder, a token's states depend only on the tokens before it. So the layers are given each distinct beginning
once, and only attention, which is a small part of the work, sees the sequences whole.
"""

from torch import Tensor

from seqsmith.model.attention import Attend, Gather, KeysValues
from seqsmith.model.packed import SharedRows


class SharingAttention:
    """Wraps the attention function of the whole sequences, so that it takes and returns the distinct rows."""

    def __init__(self, attend: Attend, shared: SharedRows) -> None:
        self._attend, self._shared = attend, shared

    def __call__(self, query: Tensor, keys_values: KeysValues | None, rate: float) -> Tensor:
        assert keys_values is not None
        firsts, filler, places, repeats = self._shared
        # A repeated row's output is not used, so its query gets no gradient. Its key and value do.
        query = Gather.apply(query, places, None, (firsts, filler))
        key, value = (rows.index_select(0, places) for rows in keys_values)
        return Gather.apply(self._attend(query, (key, value), rate), firsts, None, (places, repeats))
