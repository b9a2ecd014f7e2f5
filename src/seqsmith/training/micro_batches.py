"""How an update's examples are divided among processes and passes, and how large a pass may be."""

import heapq
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from seqsmith.config import Settings
from seqsmith.model.loss import chunk_rows
from seqsmith.model.packed import Batch
from seqsmith.model.transformer import Transformer
from seqsmith.utils import UserError
from seqsmith.utils.devices import DTYPES
from seqsmith.utils.sequences import Example

PROBE_TOKENS = 2048
_HEADROOM = 1.25  # for what the backward pass makes on the way, and for an allocator's gaps


class OutOfMemoryAlone(Exception):
    """One process ran out of memory where the others cannot be told. Its argument is a size of pass to try."""


def shares_of(examples: Sequence[Example], count: int) -> list[Sequence[Example]]:
    """The longest first, each to the lightest share. A few tokens too many would cost one process a block of rows."""
    if count == 1:
        return [examples]
    shares, loads = [list[Example]() for _ in range(count)], [(0, 0, rank) for rank in range(count)]
    for example in sorted(examples, key=lambda example: (len(example.target), example.length), reverse=True):
        targets, sources, rank = loads[0]
        shares[rank].append(example)
        source = 0 if example.source is None else len(example.source)
        heapq.heapreplace(loads, (targets + len(example.target), sources + source, rank))
    return list(shares)


def micro_batches(examples: Sequence[Example], tokens: int) -> list[list[Example]]:
    """Parts of at most `tokens` target tokens, or of one example. Similar lengths go together."""
    parts: list[list[Example]] = []
    room = 0
    for example in sorted(examples, key=lambda example: len(example.target)):
        if len(example.target) > room:
            parts.append([])
            room = tokens
        parts[-1].append(example)
        room -= len(example.target)
    return parts


def halved(examples: Sequence[Example], tokens: int, processes: int, step: int) -> int:
    """The size of pass to try after running out of memory."""
    if len(micro_batches(examples, tokens)) == len(examples):
        raise UserError(
            f"out of memory at update {step}, even with one example at a time. "
            "Give --recompute, lower --max-length, or choose a smaller model."
        )
    return max(1, min(tokens, sum(len(example.target) for example in examples) // processes) // 2)


def _kept_bytes(settings: Settings, layers: tuple[int, int], batch: Batch) -> int:
    """What a forward pass through so many encoder and decoder layers keeps for the backward pass, less weights."""
    shape = settings.model.model_copy(update={"layers": layers[0], "decoder_layers": layers[1]})
    model = Transformer(shape, 1, DTYPES[settings.precision]).to(batch.labels.device)
    weights = {size for weight in model.parameters() for size in (weight.shape, weight.shape[::-1])}
    kept: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> Tensor:
        # A window into something far larger is a dropout mask on a CPU, which costs nothing.
        if tensor.shape not in weights and tensor.untyped_storage().nbytes() < 8 * tensor.nbytes:
            kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model.hidden(batch)
    return sum(tensor.untyped_storage().nbytes() for tensor in kept.values())


def fitted_tokens(
    settings: Settings, vocab_size: int, examples: Sequence[Example], device: torch.device, budget: int
) -> int:
    """The most target tokens that a pass can take in `budget` bytes, measured on a few layers and `examples`."""
    blank = [
        Example(*(None if ids is None else np.zeros(len(ids), dtype=np.int64) for ids in one[:3]), one.rows)  # type: ignore[call-arg, arg-type]
        for one in examples
    ]
    shape, batch, value = settings.model, Batch.of(blank, device), DTYPES[settings.precision].itemsize
    one, *two = (_kept_bytes(settings, layers, batch) for layers in ((1, 1), (2, 1), (1, 2)))
    counts = shape.layers, shape.decoder_layers or shape.layers
    if settings.recompute:  # one block at a time is whole, and each keeps its input
        rows = len(batch.target.tokens) + (len(batch.source.tokens) if batch.source else 0)
        kept = one + max(counts) * rows * shape.width * value
    else:
        kept = one + sum((count - 1) * (more - one) for count, more in zip(counts, two, strict=True))
    per_token = _HEADROOM * kept / sum(len(example.target) for example in examples)
    # A chunk of logits grows with the pass until it is full. Uncompiled, an accelerator has fp32 copies of it.
    logits = vocab_size * (value if device.type == "cpu" else 2 * value if settings.compile else 16)
    full = chunk_rows(device, vocab_size)
    return max(1, int(max(budget / (per_token + logits), (budget - full * logits) / per_token)))
