"""The arithmetic that training takes, and the rate at which a device can do it."""

import time
from collections.abc import Sequence

import torch

from seqsmith.model.transformer import Transformer
from seqsmith.utils.sequences import Example


def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Return the most operations a second that products of square matrices reach."""
    best, size = 0.0, 128
    while size <= 8192:
        matrix, seconds = torch.randn(size, size, device=device).to(dtype), float("inf")
        for _ in range(5):
            began = time.perf_counter()
            (matrix @ matrix @ matrix)[0, 0].item()
            seconds = min(seconds, time.perf_counter() - began)
        best, size = max(best, 4 * size**3 / seconds), 2 * size
        if seconds > 0.02:
            break
    return best


def training_operations(model: Transformer, examples: Sequence[Example]) -> int:
    """Count the operations of the weight matrices alone: for each use of a weight, two forward and four backward."""
    source = sum(len(example.source) for example in examples if example.source is not None)
    target, labels = sum(len(one.target) for one in examples), sum(len(one.labels) for one in examples)
    uses = model.embedding.numel() * labels
    for name in model.hidden_matrices():
        on_source = name.startswith("encoder") or "cross_attention.key" in name or "cross_attention.value" in name
        rows = labels if name.startswith("output") else source if on_source and source else target
        uses += model.get_parameter(name).numel() * rows
    return 6 * uses
