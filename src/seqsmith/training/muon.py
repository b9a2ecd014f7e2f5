"""Muon's update: momentum, made roughly orthogonal."""

from collections import defaultdict

import torch
from torch import Tensor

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


def muon(
    weights: list[Tensor],
    grads: list[Tensor],
    momenta: list[Tensor],
    lr: float,
    beta: float,
    weight_decay: float,
    dtype: torch.dtype,
) -> None:
    """One update in place. Matrices of one shape are orthogonalised together, in `dtype`."""
    by_shape = defaultdict(list)
    for weight, grad, momentum in zip(weights, grads, momenta, strict=True):
        momentum.lerp_(grad, 1 - beta)
        by_shape[weight.shape].append((weight, grad.lerp_(momentum, beta).to(dtype)))  # Nesterov's look-ahead
    for (rows, columns), members in by_shape.items():
        stacked = torch.stack([direction for _, direction in members])
        updates = orthogonalise(stacked) if rows <= columns else orthogonalise(stacked.mT).mT.contiguous()
        step = lr * _UPDATE_RMS * max(rows, columns) ** 0.5
        for (weight, _), update in zip(members, updates, strict=True):
            weight.mul_(1 - lr * weight_decay).add_(update.to(weight.dtype), alpha=-step)
