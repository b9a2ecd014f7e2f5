"""The output layer and its loss, computed in chunks of rows so that the logits are never all in memory at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

CHUNK_ROWS = 1024
_ACCELERATOR_LOGITS = 1 << 27  # the logits in a chunk that is large enough to keep an accelerator busy
_LARGE_VOCABULARY = 1 << 15
_FP16_LIMIT = 2**15  # about half of the largest value

# Takes [rows, vocabulary] logits, their labels and the label smoothing. Returns the summed loss and its gradient.
ChunkLoss = Callable[[Tensor, Tensor, float], tuple[Tensor, Tensor]]


def chunk_rows(device: torch.device, vocab_size: int) -> int:
    return CHUNK_ROWS * (1 if device.type == "cpu" else max(1, _ACCELERATOR_LOGITS // vocab_size // CHUNK_ROWS))


def chunk_loss(logits: Tensor, labels: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    """The straightforward `ChunkLoss`, which the compiler fuses into one kernel. Filler rows have the label -1."""
    log_probs = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
    real = labels[:, None] >= 0
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    target = is_label.to(log_probs.dtype) * (1 - smoothing) + smoothing / logits.shape[1]
    return -(log_probs * target * real).sum(), ((log_probs.exp() - target) * real).to(logits.dtype)


def _chunk_loss_in_place(logits: Tensor, labels: Tensor, smoothing: float, sum_dtype: torch.dtype) -> Tensor:
    """Overwrite `logits` with their gradient, and return the loss without its term in the sum of all logits."""
    spread = smoothing / logits.shape[1]
    # Plain indexing is used, because gather and scatter copy a whole bf16 tensor to fp32.
    at_labels = torch.arange(len(labels), device=labels.device), labels
    total = smoothing * logits[at_labels].sum(dtype=sum_dtype)
    likelihood = torch.softmax(logits, -1, out=logits)[at_labels].to(sum_dtype)
    if smoothing:
        logits -= spread
    logits[at_labels] = (likelihood - (1 - smoothing) - spread).to(logits.dtype)
    logits[len(labels) :] = 0
    return total - likelihood.clamp(min=torch.finfo(logits.dtype).tiny).log().sum()


def cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, smoothing: float, form: ChunkLoss = chunk_loss
) -> Tensor:
    """Return the summed, label-smoothed cross-entropy. Rows of `hidden` past the last label are filler."""
    return _CrossEntropy.apply(hidden, weight, bias, labels, smoothing, form)


def _accumulated(total: Tensor | None, part: Tensor, dtype: torch.dtype) -> Tensor:
    return part.to(dtype) if total is None else total.add_(part.to(dtype))


class _CrossEntropy(torch.autograd.Function):
    """Computes each chunk's gradients in the forward pass, so that its logits need not be kept or recomputed."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, smoothing: float, form: ChunkLoss
    ) -> Tensor:
        sum_dtype = torch.promote_types(weight.dtype, torch.float32)  # Frozen weights are in the compute type.
        total, (_, trains_weight, trains_bias, *_) = weight.new_zeros((), dtype=sum_dtype), ctx.needs_input_grad
        size = chunk_rows(hidden.device, len(weight))
        # On a CPU every pass over the logits is costly. In fp16, though, small probabilities would underflow in place.
        in_place = hidden.device.type == "cpu" and hidden.dtype != torch.float16 and form is chunk_loss
        if not in_place:
            labels = functional.pad(labels, (0, len(hidden) - len(labels)), value=-1)
        elif smoothing:  # add the term in the sum of all logits, which needs no pass over them
            total -= smoothing * (hidden[: len(labels)].sum(0, dtype=sum_dtype) @ weight.mean(0, dtype=sum_dtype))
            total -= 0 if bias is None else smoothing * len(labels) * bias.mean(dtype=sum_dtype)
        weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
        # The weight's gradient sums each feature over the rows, with factors up to 1. In fp16 a large feature would
        # overflow there, whatever the loss scale, so it is shrunk for that product.
        shrunk, shrinkage = hidden, None
        if hidden.dtype == torch.float16:
            shrinkage = (hidden.abs().sum(0, dtype=sum_dtype) / _FP16_LIMIT).clamp_(min=1)
            shrunk = (hidden / shrinkage).to(hidden.dtype)
        grad_hidden, grad_weight, grad_bias = torch.empty_like(hidden), None, None
        for start in range(0, max(1, len(hidden)), size):
            chunk = slice(start, start + size)
            grad = hidden[chunk] @ weight.T
            if bias is not None:  # on a CPU this is faster than addmm, which first copies the bias to every row
                grad += bias
            if in_place:
                total += _chunk_loss_in_place(grad, labels[chunk], smoothing, sum_dtype)
            else:
                part, grad = form(grad, labels[chunk], smoothing)
                total += part
            torch.mm(grad, weight, out=grad_hidden[chunk])
            if trains_weight:
                grad_weight = _accumulated(grad_weight, grad.T @ shrunk[chunk], sum_dtype)
            if trains_bias:
                grad_bias = _accumulated(grad_bias, grad.sum(0), sum_dtype)
        if shrinkage is not None and grad_weight is not None:
            grad_weight *= shrinkage
        ctx.save_for_backward(grad_hidden, grad_weight, grad_bias)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if grad is None else grad.mul_(scale) for grad in ctx.saved_tensors), None, None, None


def log_probabilities(hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the fp32 log-probability of each label, and whether each label is the likeliest token."""
    values, correct = [], []
    # The fp32 copies of a large vocabulary's logits would take more of a CPU's memory than training does.
    size = CHUNK_ROWS // 4 if hidden.is_cpu and len(weight) > _LARGE_VOCABULARY else CHUNK_ROWS
    for rows, targets in zip(hidden.split(size), labels.split(size), strict=False):
        log_probs = functional.linear(rows, weight, bias)[: len(targets)].log_softmax(-1, dtype=torch.float32)
        values.append(log_probs.gather(1, targets[:, None])[:, 0])
        correct.append(log_probs.argmax(-1) == targets)
    return torch.cat(values), torch.cat(correct)
