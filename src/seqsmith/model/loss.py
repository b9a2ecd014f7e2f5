"""The output layer's losses, in chunks of rows, so that the logits are never whole in memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

CHUNK_ROWS = 1024
_ACCELERATOR_LOGITS = 1 << 27  # in a chunk: enough to keep it busy

# From logits, their labels and the smoothing, to the summed loss and its gradient. Later rows are filler.
ChunkLoss = Callable[[Tensor, Tensor, float], tuple[Tensor, Tensor]]


def chunk_rows(device: torch.device, vocab_size: int) -> int:
    return CHUNK_ROWS * (1 if device.type == "cpu" else max(1, _ACCELERATOR_LOGITS // vocab_size // CHUNK_ROWS))


def chunk_loss(logits: Tensor, labels: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    """The plain form, which a compiler turns into one kernel. Filler rows have the label -1."""
    table, real = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32)), labels[:, None] >= 0
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    wanted = is_label.to(table.dtype) * (1 - smoothing) + smoothing / logits.shape[1]
    return -(table * wanted * real).sum(), ((table.exp() - wanted) * real).to(logits.dtype)


def _chunk_loss_in_place(logits: Tensor, labels: Tensor, smoothing: float, exact: torch.dtype) -> Tensor:
    """For a CPU, where each pass over the logits counts. The loss lacks the term in the sum of all logits."""
    spread = smoothing / logits.shape[1]
    # Indexing, because gather and scatter copy a whole bf16 tensor to fp32.
    wanted = torch.arange(len(labels), device=labels.device), labels
    total = smoothing * logits[wanted].sum(dtype=exact)
    likelihood = torch.softmax(logits, -1, out=logits)[wanted].to(exact)
    if smoothing:
        logits -= spread
    logits[wanted] = (likelihood - (1 - smoothing) - spread).to(logits.dtype)
    logits[len(labels) :] = 0
    return total - likelihood.clamp(min=torch.finfo(logits.dtype).tiny).log().sum()


def cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, smoothing: float, form: ChunkLoss = chunk_loss
) -> Tensor:
    """The summed, label-smoothed cross-entropy. Rows of `hidden` past the last label are filler."""
    return _CrossEntropy.apply(hidden, weight, bias, labels, smoothing, form)


def _accumulated(total: Tensor | None, part: Tensor, dtype: torch.dtype) -> Tensor:
    return part.to(dtype) if total is None else total.add_(part.to(dtype))


class _CrossEntropy(torch.autograd.Function):
    """Forms each chunk's gradients while its logits are at hand, instead of keeping or recomputing them."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, smoothing: float, form: ChunkLoss
    ) -> Tensor:
        exact, total, size = weight.dtype, weight.new_zeros(()), chunk_rows(hidden.device, len(weight))
        # Small probabilities underflow in fp16; bf16 has the range for them.
        in_place = hidden.device.type == "cpu" and hidden.dtype != torch.float16 and form is chunk_loss
        if not in_place:
            labels = functional.pad(labels, (0, len(hidden) - len(labels)), value=-1)
        elif smoothing:  # the sum of all logits, without a pass over them
            total -= smoothing * (hidden[: len(labels)].sum(0, dtype=exact) @ weight.mean(0))
            total -= 0 if bias is None else smoothing * len(labels) * bias.mean()
        weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
        grad_hidden, grad_weight, grad_bias = torch.empty_like(hidden), None, None
        for start in range(0, max(1, len(hidden)), size):
            chunk = slice(start, start + size)
            grad = hidden[chunk] @ weight.T
            if bias is not None:  # on a CPU, quicker than a product that starts from a copy of it
                grad += bias
            if in_place:
                total += _chunk_loss_in_place(grad, labels[chunk], smoothing, exact)
            else:
                part, grad = form(grad, labels[chunk], smoothing)
                total += part
            torch.mm(grad, weight, out=grad_hidden[chunk])
            grad_weight = _accumulated(grad_weight, grad.T @ hidden[chunk], exact)
            if bias is not None:
                grad_bias = _accumulated(grad_bias, grad.sum(0), exact)
        ctx.save_for_backward(grad_hidden, grad_weight, grad_bias)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if grad is None else grad.mul_(scale) for grad in ctx.saved_tensors), None, None, None


def log_probabilities(hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The fp32 log-probability of each label, and whether it is the likeliest token."""
    values, correct = [], []
    for rows, wanted in zip(hidden.split(CHUNK_ROWS), labels.split(CHUNK_ROWS), strict=False):
        table = functional.linear(rows, weight, bias)[: len(wanted)].log_softmax(-1, dtype=torch.float32)
        values.append(table.gather(1, wanted[:, None])[:, 0])
        correct.append(table.argmax(-1) == wanted)
    return torch.cat(values), torch.cat(correct)
