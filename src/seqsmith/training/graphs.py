"""Replays a small model's forward and backward pass as a CUDA graph, which is one launch instead of hundreds.

A graph has fixed shapes, so batches are padded to a few. Each graph must first reproduce an ordinary pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import astuple
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from seqsmith.config import Settings
from seqsmith.model.attention import has_varlen
from seqsmith.model.packed import ROW_MULTIPLE, Batch, Packed, round_to_bucket, to_device
from seqsmith.model.transformer import Transformer
from seqsmith.utils import log
from seqsmith.utils.devices import DTYPES, seed_generators
from seqsmith.utils.errors import first_line
from seqsmith.utils.sequences import Example

MOST_WORK = 10**11  # rows times parameters, above which a pass is taken to be bound by arithmetic
_MOST_GRAPHS = 16
_SHORTEST_BOUND = 64  # on the length of a sequence
Replay = Callable[[], list[Tensor]]  # It returns the summed loss, and then the gradients.


def can_capture(settings: Settings, device: torch.device) -> bool:
    flash = has_varlen(device, DTYPES[settings.precision], settings.model.head_width)
    return flash and settings.model.positions != "relative" and settings.processes == 1 and not settings.recompute


def uses_graphs(settings: Settings, device: torch.device) -> bool:
    # Before 2.14, PyTorch does not undo all that a failed capture has done to its allocator, so the user must ask.
    recovers = torch.__version__ >= "2.14" and not torch.version.hip
    wanted = settings.cuda_graphs if "cuda_graphs" in settings.model_fields_set else recovers
    return wanted and can_capture(settings, device)


def padded(examples: Sequence[Example], device: torch.device) -> Batch:
    """Return the batch with coarse sizes. Its filler rows have no label, and form sequences that are never empty."""
    batch = Batch.of(examples, torch.device("cpu"))
    sides = [side.lengths for side in (batch.source, batch.target) if side is not None]
    longest = round_to_bucket(int(np.max(sides)), _SHORTEST_BOUND, steps=1)
    fillers = (1 << len(examples).bit_length()) - len(examples)
    tokens = np.sum(sides, axis=1).tolist()
    while (rows := round_to_bucket(max(tokens) + fillers, ROW_MULTIPLE)) - min(tokens) > fillers * longest:
        fillers += len(examples) + fillers  # This doubles the number of sequences.

    def pad(values: Tensor, filler: int = 0) -> Tensor:
        return to_device(functional.pad(values, (0, rows - len(values)), value=filler), device)

    def pack(side: Packed) -> Packed:
        ends = side.lengths.cumsum()
        filler_ends = ends[-1] + (rows - ends[-1]) * np.arange(1, fillers + 1) // fillers
        offsets = to_device(np.concatenate([[0], ends, filler_ends], dtype=np.int32), device)
        return Packed(pad(side.tokens), pad(side.positions), side.lengths, (offsets, longest))

    source = None if batch.source is None else pack(batch.source)
    return Batch(source, pack(batch.target), pad(batch.labels, -1), None if batch.rows is None else pad(batch.rows))


def _inputs(batch: Batch) -> list[Tensor]:
    tensors = [batch.labels] if batch.rows is None else [batch.labels, batch.rows]
    for side in (batch.source, batch.target):
        if side is not None and side.bounds is not None:
            tensors += [side.tokens, side.positions, side.bounds[0]]
    return tensors


def _capture(work: Replay, shared: dict[str, Any]) -> Replay:
    """Record `work`. The graphs share a stream and their memory, so a replay's results last only until the next."""
    stream = shared.setdefault("stream", torch.cuda.Stream())
    pool = shared.setdefault("pool", torch.cuda.graph_pool_handle())
    graph, usual = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    stream.wait_stream(usual)
    with torch.cuda.stream(stream):  # This also restores the usual stream, which a failed capture does not.
        work()  # Compiling and the libraries' first allocations cannot be captured.
        with torch.cuda.graph(graph, pool, stream):
            outputs = work()
    usual.wait_stream(stream)

    def replay() -> list[Tensor]:
        graph.replay()
        return outputs

    return replay


class GraphedPasses:
    """Makes the pass of an update that has only one, on one process."""

    def __init__(self, model: Transformer, label_smoothing: float) -> None:
        self._model, self._smoothing, self._failed = model, label_smoothing, False
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._most_tokens = MOST_WORK // sum(weight.numel() for weight in model.parameters())
        self._scale = torch.ones((), device=model.device)
        self._graphs: dict[object, tuple[Batch, Replay]] = {}
        self._shared: dict[str, Any] = {}

    def _eager(self, batch: Batch) -> list[Any]:
        self._model.zero_grad()
        loss = self._model(batch, self._smoothing)
        (loss * self._scale).backward()
        return [loss.detach(), *(weight.grad for weight in self._weights)]

    def _pass(self, graph: tuple[Batch, Replay] | None, batch: Batch, seed: int) -> list[Tensor]:
        seed_generators(seed, self._model.device)
        if graph is None:
            return self._eager(batch)
        for fixed, values in zip(_inputs(graph[0]), _inputs(batch), strict=True):
            fixed.copy_(values)
        return graph[1]()

    def _checked_graph(self, examples: Sequence[Example], batch: Batch, seed: int) -> tuple[Batch, Replay]:
        """Capture on another batch and seed, so that whatever the graph has wrongly fixed shows as a difference."""
        fixed = padded(examples[::-1], self._model.device)
        fixed.target.tokens.zero_()
        self._scale.fill_(1 / 16)  # The update's own scale may overflow in fp16.
        seed_generators(seed + 1, self._model.device)
        graph = fixed, _capture(partial(self._eager, fixed), self._shared)
        replayed, expected = self._pass(graph, batch, seed), self._pass(None, batch, seed)
        errors = torch.stack([(ours - theirs).norm() for ours, theirs in zip(replayed, expected, strict=True)])
        sizes = torch.stack([tensor.norm() for tensor in expected])
        # A GPU adds in no fixed order, and a gradient that should be zero consists of that rounding.
        if not (errors <= 0.02 * sizes + 0.001 * sizes[1:].norm()).all():
            raise RuntimeError("a replay did not give the loss and the gradients of an ordinary pass")
        return graph

    def run(self, examples: Sequence[Example], scale: Tensor, seed: int) -> Tensor | None:
        """Leave the gradients in the model and return the summed loss, or return None if the caller must do so."""
        if self._failed or sum(example.length for example in examples) > self._most_tokens:
            return None
        try:
            batch = padded(examples, self._model.device)
            longest = batch.target.bounds and batch.target.bounds[1]
            shape = *map(len, _inputs(batch)), longest, astuple(self._model.rates)
            if shape not in self._graphs and len(self._graphs) < _MOST_GRAPHS:
                self._graphs[shape] = self._checked_graph(examples, batch, seed)
            self._scale.copy_(scale)
            # Without a graph the batch is still padded, so that dropout does not depend on which shapes came first.
            loss, *grads = self._pass(self._graphs.get(shape), batch, seed)
        except RuntimeError as error:
            log.warning(f"training without CUDA graphs, which is slower: {first_line(error)}")
            self._failed, self._graphs = True, {}
            self._model.zero_grad()
            return None
        for weight, grad in zip(self._weights, grads, strict=True):
            weight.grad = grad
        return loss.clone()
