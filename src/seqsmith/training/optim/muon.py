"""The Muon optimizer, which updates each matrix with an approximately orthogonalised momentum."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from seqsmith.config.schema import OptimizerSettings
from seqsmith.distributed.strategies import Strategy, full_tensor, local_shard, shard_like

# Coefficients of x, x**3 and x**5. Each is the quintic closest to 1 (by the Remez algorithm) on the range
# that the one before leaves, starting from [0.004, 1], with 2% added at the top for bf16's rounding.
# Together they put that range within 0.15 of 1.
_QUINTICS = (
    (8.1807, -23.191, 16.5146),
    (3.9111, -2.8037, 0.5126),
    (3.3046, -2.3876, 0.4686),
    (2.3207, -1.6403, 0.3922),
)
# The root mean square of an update, for a matrix of any shape, relative to the learning rate that AdamW also uses.
_UPDATE_RMS = 0.1
_STACK_VALUES = 1 << 25  # about how many values are orthogonalised at once


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of each matrix in [count, rows, columns] close to 1."""
    if matrices.shape[1] > matrices.shape[2]:  # the transpose has the smaller Gram matrix
        return orthogonalise(matrices.mT).mT.contiguous()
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
    weights: list[Any],
    momenta: list[Tensor],
    lr: Tensor,
    momentum_rate: Tensor,
    settings: OptimizerSettings,
    strategy: Strategy,
    compute_dtype: torch.dtype,
) -> None:
    """Update the weights in place. The momenta move toward the gradients by `momentum_rate`. Rates of 0 change nothing.

    Matrices of the same shape are orthogonalised together, and the processes divide them among themselves.
    """
    # fp16 lacks the range for an unscaled gradient.
    dtype = torch.bfloat16 if compute_dtype == torch.bfloat16 else torch.float32
    decay = 1 - lr * settings.weight_decay
    by_shape = defaultdict(list)
    for weight, momentum in zip(weights, momenta, strict=True):
        grad = local_shard(weight.grad)
        grad.lerp_(local_shard(momentum).lerp_(grad, momentum_rate), settings.betas[0])  # Nesterov's look-ahead
        by_shape[weight.shape, getattr(weight, "placements", None)].append(weight)
    for (shape, _), members in by_shape.items():
        step = -lr * _UPDATE_RMS * max(shape) ** 0.5
        count = max(strategy.group.size, _STACK_VALUES // shape.numel())
        for start in range(0, len(members), count):
            chunk = members[start : start + count]
            directions = full_tensor(torch.stack([weight.grad.to(dtype) for weight in chunk]))
            updates = shard_like(strategy.scatter_map(orthogonalise, directions), chunk[0], stacked=True)
            for weight, update in zip(chunk, updates, strict=True):
                local_shard(weight).mul_(decay).addcmul_(update.to(weight.dtype), step)
