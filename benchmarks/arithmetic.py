"""Prints the device's bf16 matrix rate, and the operations that training takes for each target token."""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from seqsmith.api import read_request
from seqsmith.data.dataset import Loader
from seqsmith.model.transformer import Transformer
from seqsmith.training.plan import plan_start
from seqsmith.training.run_folder import RunFolder


def matrix_rate(device: str) -> float:
    size, best = 1024 if device == "cpu" else 8192, float("inf")
    matrix = torch.randn(size, size, device=device).bfloat16()
    for _ in range(10):
        began = time.perf_counter()
        [matrix @ matrix for _ in range(5)][-1][0, 0].item()
        best = min(best, time.perf_counter() - began)
    return 5 * 2 * size**3 / best


def work_per_token(plan) -> float:
    """Of the weight matrices alone: two operations for each use of a weight, forward, and four backward."""
    with torch.device("meta"):
        model = Transformer(plan.settings.model, plan.dataset.vocab.size)
    examples = Loader(plan.dataset, 100_000, 1).load().examples
    source, target, labels = (sum(len(one[side]) for one in examples if one[side] is not None) for side in range(3))
    uses = model.embedding.numel() * labels
    for name in model.hidden_matrices():
        on_source = name.startswith("encoder") or "cross_attention.key" in name or "cross_attention.value" in name
        rows = labels if name.startswith("output") else source if on_source and source else target
        uses += model.get_parameter(name).numel() * rows
    return 6 * uses / target


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        request, callbacks = read_request(sys.argv[1], {"validation.held_out": 0})
        plan = plan_start(request, None, RunFolder(Path(scratch)), callbacks)
        print(matrix_rate(plan.settings.device), work_per_token(plan))
