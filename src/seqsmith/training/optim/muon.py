"""The Muon optimizer, which updates each matrix with an approximately orthogonalised momentum."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.sgd import sgd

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
# About how many values are orthogonalised at once. This bounds the memory that a step needs.
_STACK_VALUES, _CPU_STACK_VALUES = 1 << 26, 1 << 24


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring the singular values of each matrix in [count, rows, columns] close to 1, computing in `dtype`."""
    # A gradient may be outside the range of fp16, but nothing after this division is.
    x = (matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-20)).to(dtype)
    for index, (a, b, c) in enumerate(_QUINTICS):
        gram = x @ x.mT
        if index == 0:
            # The Gram matrix bounds the largest singular value far more tightly, which saves a step.
            bound = torch.linalg.matrix_norm(gram, keepdim=True).clamp(min=1e-4)
            x, gram = x.mul_(bound.rsqrt()), gram.div_(bound)
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        polynomial.diagonal(dim1=1, dim2=2).add_(a)
        x = polynomial @ x
    return x


def _is_tall(matrix: Tensor) -> bool:
    return matrix.shape[0] > matrix.shape[1]


def _wide(matrix: Tensor) -> Tensor:
    """Return the matrix or its transpose, whichever has the smaller Gram matrix."""
    return matrix.mT if _is_tall(matrix) else matrix


class MuonStack:
    """Matrices that have one shape once the tall ones are transposed. A step costs as many operations as for one."""

    def __init__(self, weights: Mapping[str, Any], strategy: Strategy, dtype: torch.dtype) -> None:
        """`dtype` is the type to orthogonalise in."""
        self._strategy, self._dtype = strategy, dtype
        names = sorted(weights, key=lambda name: _is_tall(weights[name]))
        self._weights = [weights[name] for name in names]
        self._first_tall = sum(not _is_tall(weight) for weight in self._weights)
        self._momenta = torch.zeros_like(torch.stack([_wide(weight.detach()) for weight in self._weights]))
        # Checkpoints hold these views, which have the shapes of the weights.
        self.momenta = {
            name: self._momenta[index].mT if _is_tall(weights[name]) else self._momenta[index]
            for index, name in enumerate(names)
        }

    def _directions(self, beta: float, skip: Tensor | None) -> Tensor:
        """Move the momenta toward the gradients, and return Nesterov's look-ahead."""
        stack = torch.stack([_wide(weight.grad) for weight in self._weights])
        grads, momenta = local_shard(stack), local_shard(self._momenta)
        if skip is not None:  # A momentum that moves toward itself stays exactly as it is.
            torch.where(skip, momenta, grads, out=grads)
        grads.lerp_(momenta.lerp_(grads, 1 - beta), beta)
        # bf16 has the range of fp32, so it can halve the data before the processes gather it.
        return full_tensor(stack.bfloat16() if self._dtype == torch.bfloat16 else stack)

    def step(self, lr: float, settings: OptimizerSettings, skip: Tensor | None, **kernel: Any) -> None:
        """Update the weights in place. `kernel` has the options for PyTorch's optimizer, which must skip too."""
        directions = self._directions(settings.betas[0], skip)
        whole = self._strategy.scatter_map(partial(orthogonalise, dtype=self._dtype), directions)
        stack = shard_like(whole, self._momenta)
        # The fused kernel needs each update to have the type and the layout of its weight.
        parts = [part for part in (stack[: self._first_tall], stack[self._first_tall :].mT) if len(part)]
        updates = [part.to(torch.float32, memory_format=torch.contiguous_format).contiguous() for part in parts]
        size = _UPDATE_RMS * whole.shape[2] ** 0.5
        sgd(
            [local_shard(weight) for weight in self._weights],
            [update for part in updates for update in part],
            [],
            lr=lr * size,
            weight_decay=settings.weight_decay / size,
            momentum=0.0,
            dampening=0.0,
            nesterov=False,
            maximize=False,
            **kernel,
        )


def muon_stacks(weights: Mapping[str, Any], strategy: Strategy, dtype: torch.dtype) -> Iterator[MuonStack]:
    """Divide the weights into stacks, by their shape and by how they are sharded."""
    alike = defaultdict(list)
    for name, weight in weights.items():
        wide = _wide(weight.detach())
        alike[wide.shape, getattr(wide, "placements", None)].append(name)
    values = _CPU_STACK_VALUES if strategy.device.type == "cpu" else _STACK_VALUES
    for (shape, _), names in alike.items():
        count = max(strategy.group.size, values // shape.numel())
        for start in range(0, len(names), count):
            yield MuonStack({name: weights[name] for name in names[start : start + count]}, strategy, dtype)
