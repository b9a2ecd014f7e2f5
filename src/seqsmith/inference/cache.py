"""Keys and values kept between decoding steps. Rows are hypotheses, a sentence's beam side by side."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from seqsmith.model.attention import Attend, KeysValues, Padder, attention
from seqsmith.model.packed import Packed, coarse, round_up
from seqsmith.model.transformer import Transformer


class Padding:
    """Lays flat rows out as [sequences, heads, slots, head size]. `bias` hides the empty slots."""

    def __init__(self, packed: Packed, heads: int, dtype: torch.dtype) -> None:
        count, width = len(packed.lengths), coarse(int(packed.lengths.max()), 16)
        self._shape = count, heads, width
        firsts, widths = np.arange(count) * heads * width, np.full(count, width)
        self._shuffle = Padder(packed, firsts, widths, heads, count * heads * width)
        bias = torch.from_numpy(np.where(np.arange(width) < packed.lengths[:, None, None, None], 0, -np.inf))
        self.bias = bias.to(dtype).to(packed.tokens.device).repeat(1, heads, 1, 1)

    def __call__(self, keys_values: KeysValues) -> list[Tensor]:
        return [self._shuffle.pad(rows).unflatten(0, self._shape) for rows in keys_values]


def _by_head(rows: Tensor, sentences: int) -> Tensor:
    """From [hypotheses, heads, size] to [sentences, heads, beam, size]."""
    return rows.unflatten(0, (sentences, -1)).transpose(1, 2)


class _Cache:
    def __init__(self) -> None:
        self._kept: list[Tensor] = []  # keys and values, each [sentences, heads, slots, head size]

    def select(self, sentences: Tensor) -> None:
        self._kept = [kept.index_select(0, sentences) for kept in self._kept]

    def _attend(self, query: Tensor, bias: Tensor) -> Tensor:
        by_head = _by_head(query, len(bias))
        key, value = (kept.flatten(0, 1) for kept in self._kept)
        output = attention(by_head.flatten(0, 1), key, value, bias.flatten(0, 1))
        return output.view(by_head.shape).transpose(1, 2).flatten(0, 1)


class BeamMask:
    """Which of its sentence's slots each hypothesis descends from. All layers share it.

    In a narrow beam, keys and values stay in the slots where they were written, because moving them as the beam is
    reordered would cost more than attending to the whole beam's and hiding most. That cost grows with the square of
    the beam, so in a wide one each hypothesis gets slots of its own, as if it were a sentence.
    """

    _WIDEST_SHARED = 32  # hypotheses
    _GROWTH = 32  # slots at a time, so that few shapes occur

    def __init__(self, model: Transformer, sentences: int) -> None:
        self.sentences, self._heads, self.fresh = sentences, model.config.heads, slice(0, 0)
        self._hidden = self.bias = torch.empty(sentences, 0, dtype=model.dtype, device=model.device)
        self._wide = False

    def _own(self, count: int) -> Tensor:
        """[count, count]: each hypothesis of a beam sees only itself."""
        return self._hidden.new_full((count, count), -torch.inf).fill_diagonal_(0)

    def restart(self, padding: Padding) -> None:
        """From a prompt for each hypothesis."""
        prompts = padding.bias[:, 0].unflatten(0, (self.sentences, -1))  # [sentences, beam, 1, slots]
        self._hidden = (prompts + self._own(prompts.shape[1])[:, :, None]).flatten(2).flatten(0, 1)
        self.fresh = slice(0, self._hidden.shape[1])

    def advance(self) -> None:
        """Give each hypothesis a new slot."""
        beam, slots = len(self._hidden) // self.sentences, self._hidden.shape[1]
        self.fresh = slice(self.fresh.stop, self.fresh.stop + beam)
        if self.fresh.stop > slots:
            room = round_up(self.fresh.stop + slots // 8, self._GROWTH) - slots
            self._hidden = functional.pad(self._hidden, (0, room), value=-torch.inf)
        by_sentence = self._hidden.unflatten(0, (self.sentences, beam))
        by_sentence[:, :, self.fresh] = self._own(beam)
        self.bias = by_sentence[:, None].repeat(1, self._heads, 1, 1)

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> Tensor | None:
        """Go on with these hypotheses. Returns the rows that the caches must keep, or None if they stay as they are."""
        count = self.sentences if sentences is None else len(sentences)
        self._wide = self._wide or len(hypotheses) > self._WIDEST_SHARED * count
        rows = hypotheses // (len(self._hidden) // self.sentences) if self._wide else sentences
        self._hidden = self._hidden.index_select(0, hypotheses)
        self.sentences = self.sentences if rows is None else len(rows)
        return rows


class KVCache(_Cache):
    """Self-attention over each hypothesis's prompt, if it has one, and the tokens that it has produced."""

    def __init__(self, beam_mask: BeamMask) -> None:
        super().__init__()
        self._beam_mask = beam_mask

    def recording(self, attend: Attend, padding: Padding) -> Attend:
        """Attention for whole prompts, which leaves their keys and values here."""

        def record(query: Tensor, keys_values: KeysValues | None, rate: float) -> Tensor:
            assert keys_values is not None
            self._kept = [_by_head(kept, self._beam_mask.sentences).flatten(2, 3) for kept in padding(keys_values)]
            return attend(query, keys_values, rate)

        return record

    def __call__(self, query: Tensor, keys_values: KeysValues | None, rate: float) -> Tensor:
        assert keys_values is not None
        bias, fresh = self._beam_mask.bias, self._beam_mask.fresh
        self._kept = self._kept or [query.new_empty(*bias.shape[:2], 0, query.shape[2])] * 2
        if room := bias.shape[3] - self._kept[0].shape[2]:
            self._kept = [functional.pad(kept, (0, 0, 0, room)) for kept in self._kept]
        for kept, new in zip(self._kept, keys_values, strict=True):
            kept[:, :, fresh] = _by_head(new, len(bias))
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
            self._kept = self._padding(keys_values)
        return self._attend(query, self._bias)
