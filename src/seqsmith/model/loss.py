"""The output layer's losses, in chunks of rows, so that the logits are never whole in memory."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

CHUNK_ROWS = 1024


def cross_entropy(hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, smoothing: float) -> Tensor:
    """The summed, label-smoothed cross-entropy. Rows of `hidden` past the last label are filler."""
    return _CrossEntropy.apply(hidden, weight, bias, labels, smoothing)


def _in_place(logits: Tensor) -> bool:
    return logits.device.type == "cpu" and logits.dtype != torch.float16


def _accumulated(total: Tensor | None, part: Tensor, dtype: torch.dtype) -> Tensor:
    return part.to(dtype) if total is None else total.add_(part.to(dtype))


class _CrossEntropy(torch.autograd.Function):
    """Forms each chunk's gradients while its logits are at hand, instead of keeping or recomputing them."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, smoothing: float
    ) -> Tensor:
        exact, spread = weight.dtype, smoothing / len(weight)
        total = weight.new_zeros(())
        if smoothing:  # the sum of all logits, without a pass over them
            total -= spread * (hidden[: len(labels)].sum(0, dtype=exact) @ weight.sum(0))
            total -= 0 if bias is None else spread * len(labels) * bias.sum()
        weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
        grad_hidden, grad_weight, grad_bias = torch.empty_like(hidden), None, None
        # Small probabilities underflow in fp16; bf16 has the range for them.
        wide = torch.float32 if hidden.dtype == torch.float16 else hidden.dtype
        for start in range(0, max(1, len(hidden)), CHUNK_ROWS):
            chunk = slice(start, start + CHUNK_ROWS)
            rows, real = hidden[chunk], len(labels[chunk])
            # Indexing, because gather and scatter copy a whole bf16 tensor to fp32 on a CPU.
            wanted = torch.arange(real, device=labels.device), labels[chunk]
            grad = functional.linear(rows, weight, bias)
            total += smoothing * grad[wanted].sum(dtype=exact)
            # In place where the kernel allows, which halves the memory that a chunk touches.
            grad = torch.softmax(grad, -1, out=grad) if _in_place(grad) else grad.softmax(-1, dtype=wide)
            likelihood = grad[wanted].to(exact)
            total -= likelihood.clamp(min=torch.finfo(wide).tiny).log().sum()
            if smoothing:
                grad -= spread
            grad[wanted] = (likelihood - (1 - smoothing) - spread).to(wide)
            grad[real:] = 0
            grad = grad.to(hidden.dtype)
            torch.mm(grad, weight, out=grad_hidden[chunk])
            grad_weight = _accumulated(grad_weight, grad.T @ rows, exact)
            if bias is not None:
                grad_bias = _accumulated(grad_bias, grad.sum(0), exact)
        ctx.save_for_backward(grad_hidden, grad_weight, grad_bias)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if grad is None else grad * scale for grad in ctx.saved_tensors), None, None


def log_probabilities(hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The fp32 log-probability of each label, and whether it is the likeliest token."""
    values, correct = [], []
    for rows, wanted in zip(hidden.split(CHUNK_ROWS), labels.split(CHUNK_ROWS), strict=False):
        table = functional.linear(rows, weight, bias)[: len(wanted)].log_softmax(-1, dtype=torch.float32)
        values.append(table.gather(1, wanted[:, None])[:, 0])
        correct.append(table.argmax(-1) == wanted)
    return torch.cat(values), torch.cat(correct)
