"""Muon's update: momentum, made roughly orthogonal."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from seqsmith.config.schema import OptimizerSettings
from seqsmith.distributed.strategies import Strategy, local, part, whole

# Coefficients of x, x**3 and x**5. Each is the quintic closest to 1 (by the Remez algorithm) on the range
# that the one before leaves, starting from [0.004, 1], with 2% added at the top for bf16's rounding.
# Together they put that range within 0.15 of 1.
_QUINTICS = (
    (8.1807, -23.191, 16.5146),
    (3.9111, -2.8037, 0.5126),
    (3.3046, -2.3876, 0.4686),
    (2.3207, -1.6403, 0.3922),
)
# The size of an update's entries, whatever the shape, relative to the rate that AdamW has beside it.
_UPDATE_RMS = 0.1
_STACK_VALUES = 1 << 25


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of [count, rows, columns] near 1, for rows <= columns."""
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-20)
    for index, (a, b, c) in enumerate(_QUINTICS):
        gram = x @ x.mT
        if index == 0:
            # The Gram matrix bounds the largest singular value far more tightly, which saves a step.
            bound = torch.linalg.matrix_norm(gram, keepdim=True).clamp(min=1e-20)
            x, gram = x.mul_(bound.rsqrt()), gram.div_(bound)
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        polynomial.diagonal(dim1=1, dim2=2).add_(a)
        x = polynomial @ x
    return x


def _orthogonalised(stack: Tensor) -> Tensor:
    return orthogonalise(stack) if stack.shape[1] <= stack.shape[2] else orthogonalise(stack.mT).mT.contiguous()


def muon(
    weights: list[Any],
    momenta: list[Tensor],
    lr: Tensor,
    pull: Tensor,
    settings: OptimizerSettings,
    layout: Strategy,
    compute_dtype: torch.dtype,
) -> None:
    """One update in place. `pull` is how far the momenta move toward the gradients; with `lr`, it may be 0.

    Matrices of one shape are orthogonalised together, and the processes each do a share of them.
    """
    # fp16 lacks the range for an unscaled gradient.
    dtype = torch.bfloat16 if compute_dtype == torch.bfloat16 else torch.float32
    alike, kept = defaultdict(list), 1 - lr * settings.weight_decay
    for weight, momentum in zip(weights, momenta, strict=True):
        grad = local(weight.grad)
        grad.lerp_(local(momentum).lerp_(grad, pull), settings.betas[0])  # Nesterov's look-ahead
        alike[weight.shape, getattr(weight, "placements", None)].append(weight)
    for (shape, _), members in alike.items():
        step, count = -lr * _UPDATE_RMS * max(shape) ** 0.5, max(layout.group.size, _STACK_VALUES // shape.numel())
        for some in (members[start : start + count] for start in range(0, len(members), count)):
            directions = whole(torch.stack([weight.grad.to(dtype) for weight in some]))
            updates = part(layout.scatter_map(_orthogonalised, directions), some[0], stacked=True)
            for weight, update in zip(some, updates, strict=True):
                local(weight).mul_(kept).addcmul_(update.to(weight.dtype), step)
