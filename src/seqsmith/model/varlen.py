"""Attention by flash attention's variable-length kernel, which reads flat rows as they are."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from seqsmith.model.attention import KeysValues
from seqsmith.model.packed import Packed, to_device


@cache
def has_varlen(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    if device.type != "cuda" or dtype == torch.float32 or head_size % 8 or head_size > 128:
        return False
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device) >= (8, 0)


def _bounds(packed: Packed) -> tuple[Tensor, int]:
    """The filler rows are one more sequence, because the kernel leaves rows outside any sequence unset."""
    offsets = np.concatenate([[0], packed.lengths.cumsum(), [len(packed.tokens)]], dtype=np.int32)
    # Compiled code is specialised on a size of 1, and on two sizes being equal when it first sees them.
    return to_device(offsets, packed.tokens.device), max(2, int(np.diff(offsets).max()))


class Varlen:
    """Attention of each sequence in `queries` over its partner in `keys`. It has no dropout."""

    def __init__(self, queries: Packed, keys: Packed, causal: bool) -> None:
        from torch.nn.attention import varlen  # which takes a second to import

        self._kernel, self._window = varlen.varlen_attn, (-1, 0 if causal else -1)
        self._query_offsets, self._longest_query = own = _bounds(queries)
        self._key_offsets, self._longest_key = own if keys is queries else _bounds(keys)

    def __call__(self, query: Tensor, keys_values: KeysValues | None, rate: float) -> Tensor:
        assert keys_values is not None
        bounds = self._query_offsets, self._key_offsets, self._longest_query, self._longest_key
        output = self._kernel(query, keys_values[0], keys_values[1], *bounds, window_size=self._window)
        assert isinstance(output, Tensor)
        return output
