"""The KV caches for decoding. Each row is a hypothesis, and the hypotheses of one sentence are adjacent.

Grouped keys and values are cached as they are. The query heads that share a key head attend as further rows of queries.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from seqsmith.model.attention import Attend, KeysValues, Padder, attention
from seqsmith.model.packed import Packed, round_to_bucket, round_up, to_device
from seqsmith.model.transformer import Transformer


class Padding:
    """Pads packed keys and values to [sequences, key heads, slots, head size]. `bias` masks the padding."""

    def __init__(self, packed: Packed, model: Transformer) -> None:
        heads = model.config.kv_heads or model.config.heads
        count, width = len(packed.lengths), round_to_bucket(int(packed.lengths.max()), 16)
        self._shape = count, heads, width
        starts, widths = np.arange(count) * heads * width, np.full(count, width)
        self._padder = Padder(packed, starts, widths, heads, count * heads * width)
        bias = torch.from_numpy(np.where(np.arange(width) < packed.lengths[:, None, None, None], 0, -np.inf))
        self.bias = to_device(bias.to(model.dtype), model.device).repeat(1, heads, 1, 1)

    def __call__(self, keys_values: KeysValues) -> list[Tensor]:
        return [self._padder.pad(rows).unflatten(0, self._shape) for rows in keys_values]


def _by_head(rows: Tensor, sentences: int) -> Tensor:
    """Reshape [hypotheses, heads, size] to [sentences, heads, beam, size]."""
    return rows.unflatten(0, (sentences, -1)).transpose(1, 2)


class _Cache:
    def __init__(self) -> None:
        self._cached: list[Tensor] = []  # keys and values, each [sentences, key heads, slots, head size]

    def select(self, sentences: Tensor) -> None:
        self._cached = [cached.index_select(0, sentences) for cached in self._cached]

    def _attend(self, query: Tensor, bias: Tensor) -> Tensor:
        by_head = _by_head(query, len(bias))
        key, value = (cached.flatten(0, 1) for cached in self._cached)
        output = attention(by_head.reshape(len(key), -1, query.shape[2]), key, value, bias.flatten(0, 1))
        return output.reshape(by_head.shape).transpose(1, 2).flatten(0, 1)


class BeamMask:
    """The attention mask that shows each hypothesis only the cache slots of its own ancestors. All layers share it.

    In a narrow beam, keys and values stay in the slots where they were written, because reordering them with the beam
    would cost more than attending to the whole beam's slots and masking most. That attention grows with the square of
    the beam size, so in a wide beam each hypothesis gets its own slots, as if it were a sentence.
    """

    _WIDEST_SHARED = 32  # hypotheses
    _GROWTH = 32  # slots at a time, so that few shapes occur

    def __init__(self, model: Transformer, sentences: int) -> None:
        self.sentences, self._key_heads = sentences, model.config.kv_heads or model.config.heads
        self._group = model.config.heads // self._key_heads  # the query heads that share a key head
        self.new_slots = slice(0, 0)  # the slots that the current step writes
        # `_mask` is [hypotheses, slots], and `bias` is the same mask as [sentences, key heads, group * beam, slots].
        self._mask = self.bias = torch.empty(sentences, 0, dtype=model.dtype, device=model.device)
        self._wide = False
        self._relative = model.relative_bias(causal=True)  # Only encoder-decoders have one, and they have no prompts.
        self._ages = torch.empty(0, dtype=torch.long, device=model.device)  # the steps since each slot was written

    def restart(self, padding: Padding) -> None:
        """Start again, with each hypothesis seeing only its own prompt."""
        prompts = padding.bias[:, 0].unflatten(0, (self.sentences, -1))  # [sentences, beam, 1, slots]
        own = prompts.new_full((prompts.shape[1],) * 2, -torch.inf).fill_diagonal_(0)
        self._mask = (prompts + own[:, :, None]).flatten(2).flatten(0, 1)
        self.new_slots = slice(0, self._mask.shape[1])

    def advance(self) -> None:
        """Give each hypothesis a new slot."""
        beam, slots = len(self._mask) // self.sentences, self._mask.shape[1]
        self.new_slots = slice(self.new_slots.stop, self.new_slots.stop + beam)
        if self.new_slots.stop > slots:
            room = round_up(self.new_slots.stop + slots // 8, self._GROWTH) - slots
            self._mask = functional.pad(self._mask, (0, room), value=-torch.inf)
        by_sentence = self._mask.unflatten(0, (self.sentences, beam))
        by_sentence[:, :, self.new_slots].diagonal(dim1=1, dim2=2).zero_()
        self.bias = by_sentence[:, None].repeat(1, self._key_heads, self._group, 1)
        if self._relative is not None:
            self._ages = functional.pad(self._ages + 1, (0, beam))
            offsets = functional.pad(-self._ages, (0, self._mask.shape[1] - len(self._ages)))
            by_head = self._relative.at(offsets, self.bias.dtype).view(self._key_heads, self._group, 1, -1)
            self.bias.unflatten(2, (self._group, beam)).add_(by_head)

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> Tensor | None:
        """Keep only these hypotheses. Return the rows that the caches must keep, or None if they need no change."""
        count = self.sentences if sentences is None else len(sentences)
        self._wide = self._wide or len(hypotheses) > self._WIDEST_SHARED * count
        rows = hypotheses // (len(self._mask) // self.sentences) if self._wide else sentences
        self._mask = self._mask.index_select(0, hypotheses)
        self.sentences = self.sentences if rows is None else len(rows)
        return rows


class KVCache(_Cache):
    """Self-attention over each hypothesis's prompt, if it has one, and the tokens that it has produced."""

    def __init__(self, beam_mask: BeamMask) -> None:
        super().__init__()
        self._beam_mask = beam_mask

    def recording(self, attend: Attend, padding: Padding) -> Attend:
        """Wrap `attend` so that it also fills this cache with the keys and values of whole prompts."""

        def record(query: Tensor, keys_values: KeysValues | None, rate: float) -> Tensor:
            assert keys_values is not None
            padded = padding(keys_values)
            self._cached = [_by_head(cached, self._beam_mask.sentences).flatten(2, 3) for cached in padded]
            return attend(query, keys_values, rate)

        return record

    def __call__(self, query: Tensor, keys_values: KeysValues | None, rate: float) -> Tensor:
        assert keys_values is not None
        bias, new_slots = self._beam_mask.bias, self._beam_mask.new_slots
        self._cached = self._cached or [query.new_empty(*bias.shape[:2], 0, query.shape[2])] * 2
        if room := bias.shape[3] - self._cached[0].shape[2]:
            self._cached = [functional.pad(cached, (0, 0, 0, room)) for cached in self._cached]
        for cached, new in zip(self._cached, keys_values, strict=True):
            cached[:, :, new_slots] = _by_head(new, len(bias))
        return self._attend(query, bias)


class CrossAttentionCache(_Cache):
    """Cross-attention. A sentence's keys are projected once, and its whole beam shares them."""

    def __init__(self, padding: Padding) -> None:
        super().__init__()
        self._padding, self._bias = padding, padding.bias

    def select(self, sentences: Tensor) -> None:
        super().select(sentences)
        self._bias = self._bias.index_select(0, sentences)

    def __call__(self, query: Tensor, keys_values: KeysValues | None, rate: float) -> Tensor:
        if keys_values is not None:
            self._cached = self._padding(keys_values)
        return self._attend(query, self._bias)
