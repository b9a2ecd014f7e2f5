"""Attention over packed sequences: a variable-length kernel where there is one, and padded bins elsewhere."""

from bisect import bisect_left, insort
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from seqsmith.model.layers import RelativeBias, dropout
from seqsmith.model.packed import Packed, round_to_bucket, to_device
from seqsmith.utils import log
from seqsmith.utils.errors import first_line
from seqsmith.utils.sequences import Ints, positions_within, starts_of

KeysValues = tuple[Tensor, Tensor]
# An attention function, which decides the keys that each query sees. It takes the queries, the keys and values (None
# if a cache already holds them) and the dropout rate. All tensors are [rows, heads, head size]. Keys and values may
# have fewer heads than the queries, and each then serves a group of adjacent query heads.
Attend = Callable[[Tensor, KeysValues | None, float], Tensor]

_MIN_BIN_WIDTH = 32  # one SIMD vector of bf16; a softmax over fewer values is slower
_PADDING = -1


def ungrouped(keys_values: KeysValues, query: Tensor) -> KeysValues:
    """Repeat the heads of grouped keys and values, so that each head of `query` has its own."""
    key, value = keys_values
    repeats = query.shape[1] // key.shape[1]
    return keys_values if repeats == 1 else (key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1))


def attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, rate: float = 0.0) -> Tensor:
    """Attend over padded tensors: `query` is [batch, q, size], `key` and `value` are [batch, k, size]."""
    if not (query.is_cpu or (query.is_mps and rate)):  # Apple's fused kernel has no dropout.
        query, key, value, bias = (tensor.unsqueeze(-3) for tensor in (query, key, value, bias))
        # Recent GPUs would prefer cuDNN, which builds a graph for every new shape, and most batches have one.
        # `sdpa_kernel` could also rule it out, but takes 20 microseconds, which a decoding step would feel.
        cudnn_allowed = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(False)
        try:
            return functional.scaled_dot_product_attention(query, key, value, bias, rate).squeeze(-3)
        finally:
            torch.backends.cuda.enable_cudnn_sdp(cudnn_allowed)
    # On a CPU the fused kernel's backward pass is ten times slower than these products in bf16.
    weights = torch.baddbmm(bias, query, key.mT, alpha=query.shape[-1] ** -0.5).softmax(-1)
    return dropout(weights, rate) @ value


def _flash(query: Tensor, keys_values: KeysValues, bounds: tuple[Any, ...], rate: float, causal: bool) -> Tensor:
    """Call the kernel that `varlen_attn` wraps. That function has no dropout, and may choose cuDNN instead."""
    key, value = ungrouped(keys_values, query) if torch.version.hip else keys_values  # AMD has kernels of its own.
    return torch.ops.aten._flash_attention_forward.default(query, key, value, *bounds, rate, causal, False)[0]


@cache
def has_varlen(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Return whether flash attention's variable-length kernel can be used."""
    if device.type != "cuda" or dtype == torch.float32 or head_size % 8 or head_size > 128:
        return False
    with torch.cuda.device(device):  # PyTorch answers for the current GPU.
        batch = torch.zeros(1, 2, 2, head_size, dtype=dtype, device=device)
        question = torch.backends.cuda.SDPAParams(batch, batch, batch, None, 0.0, False, False)
        if not torch.backends.cuda.can_use_flash_attention(question):
            return False
        rows, offsets = batch[0], torch.tensor([0, 2], dtype=torch.int32, device=device)
        try:
            _flash(rows, (rows, rows), (offsets, offsets, 2, 2), 0.0, True)
        except (RuntimeError, AttributeError) as error:
            log.warning(f"using slower attention, because flash attention fails on {device}: {first_line(error)}")
            return False
    return True


def _offsets_and_max_length(packed: Packed) -> tuple[Tensor, int]:
    if packed.bounds is not None:
        return packed.bounds
    # The filler rows count as one more sequence, because the kernel leaves rows outside any sequence unset.
    offsets = np.concatenate([[0], packed.lengths.cumsum(), [len(packed.tokens)]], dtype=np.int32)
    # The length is at least 2: compiled code is specialised on a size of 1, and on sizes that it first sees equal.
    return to_device(offsets, packed.tokens.device), max(2, int(np.diff(offsets).max()))


class VarlenAttention:
    """Flash attention of each sequence in `queries` over the matching sequence in `keys`."""

    def __init__(self, queries: Packed, keys: Packed, causal: bool) -> None:
        query_offsets, max_query = of_queries = _offsets_and_max_length(queries)
        key_offsets, max_key = of_queries if keys is queries else _offsets_and_max_length(keys)
        self._bounds, self._causal = (query_offsets, key_offsets, max_query, max_key), causal

    def __call__(self, query: Tensor, keys_values: KeysValues | None, rate: float) -> Tensor:
        assert keys_values is not None
        return _flash(query, keys_values, self._bounds, rate, self._causal)


class Gather(torch.autograd.Function):
    """Each vector moves to one place, so the backward pass is a gather too, and not autograd's slow scatter-add."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, holes: Tensor | None, inverse: tuple[Tensor, Tensor]) -> Tensor:
        ctx.inverse = inverse
        moved = x.index_select(0, index)
        return moved if holes is None else moved.index_fill_(0, holes, 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        index, holes = ctx.inverse
        return grad.index_select(0, index).index_fill_(0, holes, 0), None, None, None


class Padder:
    """Pads and unpads. Head h of sequence i begins at the slot `starts[i] + h * widths[i]`."""

    def __init__(self, packed: Packed, starts: Ints, widths: Ints, heads: int, slots: int) -> None:
        lengths, device = packed.lengths, packed.tokens.device
        by_token = np.stack([starts.repeat(lengths) + positions_within(lengths), widths.repeat(lengths)])
        # The indices for every head are made on the device, because a GPU would otherwise wait for the host.
        first_head, step = to_device(by_token[:, :, None], device)
        places = (first_head + step * torch.arange(heads, device=device)).flatten()
        rows, real = torch.arange(len(packed.tokens) * heads, device=device), len(places)
        origins = places.new_full((slots,), -1).scatter_(0, places, rows[:real])
        # Told their number, CUDA finds the empty slots without a wait. Other accelerators may lack that kernel.
        static = device.type in ("cpu", "cuda", "meta")
        empty = (origins < 0).nonzero_static(size=int(slots) - real) if static else (origins < 0).nonzero()
        # Each direction has the index that gathers its vectors, and the destinations that get nothing.
        self._to_slots = origins.clamp_(min=0), empty.flatten()
        self._to_rows = functional.pad(places, (0, len(rows) - real)), rows[real:]

    def pad(self, rows: Tensor) -> Tensor:
        """Turn [rows, heads, size] into [slots, size]. Padding is not zeroed, because it is masked or never read."""
        return Gather.apply(rows.flatten(0, 1), self._to_slots[0], None, self._to_rows)

    def unpad(self, slots: Tensor) -> Tensor:
        """Turn [slots, size] into [rows * heads, size], with zeros in the filler rows."""
        return Gather.apply(slots, *self._to_rows, self._to_slots)


def _assign_bins(lengths: Ints, share_bins: bool) -> tuple[Ints, Ints]:
    """Return each sequence's bin, and the bins' widths in falling order. The method is best-fit decreasing."""
    bins = np.empty_like(lengths)
    widths: list[int] = []
    open_bins: list[tuple[int, int]] = []  # (room left, bin), sorted
    order, shortest = np.argsort(-lengths, kind="stable"), int(lengths.min())
    for sequence, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        if (place := bisect_left(open_bins, (length, 0))) < len(open_bins):
            room, chosen = open_bins.pop(place)
        else:
            room, chosen = round_to_bucket(length, _MIN_BIN_WIDTH), len(widths)
            widths.append(room)
        bins[sequence] = chosen
        if share_bins and room - length >= shortest:
            insort(open_bins, (room - length, chosen))
    return bins, np.array(widths)


class _Buckets:
    """Pads the queries, or the keys, into buckets. A bucket holds the bins of one width, and some empty ones."""

    def __init__(self, packed: Packed, bins: Ints, buckets: list[Ints], heads: int) -> None:
        lengths, order = packed.lengths, bins.argsort(kind="stable")
        filled = np.bincount(bins, lengths).astype(np.int64)  # the tokens in each bin
        offsets = np.empty_like(bins)  # where each sequence begins in its bin
        offsets[order] = starts_of(lengths[order]) - starts_of(filled)[bins[order]]
        shapes = [
            (round_to_bucket(len(one), steps=4), round_to_bucket(int(filled[one].max()), _MIN_BIN_WIDTH))
            for one in buckets
        ]
        sizes = np.prod(shapes, axis=1)
        counts = np.array([len(bucket) for bucket in buckets])
        bin_widths = np.repeat([width for _, width in shapes], counts)
        bin_starts = starts_of(sizes).repeat(counts) + bin_widths * positions_within(counts)
        self.padder = Padder(packed, bin_starts[bins] * heads + offsets, bin_widths[bins], heads, sizes.sum() * heads)
        self._sizes = (sizes * heads).tolist()
        owners = np.full(sizes.sum(), _PADDING, dtype=np.int32)
        taken = (bin_starts[bins] + offsets).repeat(lengths) + positions_within(lengths)
        owners[taken] = np.arange(len(bins)).repeat(lengths)
        parts = to_device(owners, packed.tokens.device).split(sizes.tolist())
        # For each bucket, [bins, width]: the sequence that each slot belongs to.
        self.owners = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        self._widths = [width for _, width in shapes]

    def pad(self, rows: Tensor) -> list[Tensor]:
        """Return a tensor of [bins * heads, width, head size] for each bucket."""
        slots = self.padder.pad(rows)
        parts = slots.split(self._sizes) if len(self._sizes) > 1 else [slots]  # a split copies the gradient
        return [part.unflatten(0, (-1, width)) for part, width in zip(parts, self._widths, strict=True)]


class BinnedAttention:
    """Attention of each sequence in `queries` over the matching sequence in `keys`, planned once for all layers.

    Sequences are padded into bins of a few widths, so a random batch costs about as much as a sorted one. With
    `share_bins`, short sequences fill the room that others leave, and their rounding then depends on their place.
    """

    def __init__(
        self,
        queries: Packed,
        keys: Packed,
        heads: int,
        causal: bool,
        dtype: torch.dtype,
        share_bins: bool,
        relative: RelativeBias | None = None,
        group: int = 1,
    ) -> None:
        """The `group` of query heads that share a key head attend as further rows of queries."""
        bins, widths = _assign_bins(np.maximum(queries.lengths, keys.lengths), share_bins)
        buckets = np.split(np.arange(len(widths)), np.flatnonzero(np.diff(widths)) + 1)
        self._queries = _Buckets(queries, bins, buckets, heads)
        self._keys = self._queries if keys is queries and group == 1 else _Buckets(keys, bins, buckets, heads // group)
        self._biases = []
        for query_owners, key_owners in zip(self._queries.owners, self._keys.owners, strict=True):
            bias = key_owners.new_zeros(1, 1, 1, dtype=dtype)
            if causal:
                bias = bias.new_full((1, key_owners.shape[1], key_owners.shape[1]), -torch.inf).triu_(1)
            if share_bins or not causal:  # otherwise the padding comes last, and the causal mask already hides it
                owner = query_owners[:, :, None] if share_bins else query_owners[:, :1, None]
                # A padding query sees every key, because its softmax would otherwise be NaN.
                masked = (owner != key_owners[:, None]) & (owner != _PADDING)
                bias = torch.where(masked, -torch.inf, bias).repeat_interleave(heads, 0)
            if relative is not None:  # A sequence's slots are adjacent, so their offsets are those of its positions.
                slots = torch.arange(key_owners.shape[1], device=bias.device)
                bias = relative.at(slots - slots[:, None], dtype).repeat(len(key_owners), 1, 1) + bias
            if group > 1 and len(bias) == 1:
                bias = bias.repeat(1, group, 1)
            elif group > 1:
                bias = bias.expand(-1, query_owners.shape[1], -1).unflatten(0, (-1, group)).flatten(1, 2)
            self._biases.append(bias)

    def __call__(self, query: Tensor, keys_values: KeysValues | None, rate: float) -> Tensor:
        assert keys_values is not None
        keys, values = map(self._keys.pad, keys_values)
        buckets = zip(self._queries.pad(query), keys, values, self._biases, strict=True)
        outputs = [
            attention(q.view(len(k), -1, k.shape[2]), k, v, bias, rate).flatten(0, 1) for q, k, v, bias in buckets
        ]
        return self._queries.padder.unpad(torch.cat(outputs) if len(outputs) > 1 else outputs[0]).view_as(query)
