"""LoRA (Hu et al., 2021): the model's weights stay as they are, and a low-rank change to each matrix is trained.

The weights of such a model are those of its base, `LAYER.adapter.a` and `LAYER.adapter.b` for each layer that is
adapted, and `trained_rows.TABLE` for the last rows of a table, which belong to tokens that the base did not have.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from seqsmith.config.schema import LoraSettings
from seqsmith.model.layers import Linear, dropout
from seqsmith.model.transformer import VOCABULARY_TENSORS, Transformer
from seqsmith.utils import UserError

TRAINED_ROWS = "trained_rows."


class Adapter(nn.Module):
    """Adds `scale * b @ a` to a linear layer's matrix, without ever forming that product."""

    def __init__(self, layer: Linear, settings: LoraSettings) -> None:
        super().__init__()
        self.scale, self.rate = settings.scale, settings.dropout
        self.a = nn.Parameter(torch.empty(settings.rank, layer.in_features, device="meta"))
        self.b = nn.Parameter(torch.empty(layer.out_features, settings.rank, device="meta"))

    def forward(self, layer: Linear, x: Tensor) -> Tensor:
        """Apply the layer, with its change."""
        if not (self.training and self.rate):
            return _Adapted.apply(x, layer.weight, layer.bias, self.a, self.b, self.scale)
        inner = dropout(x, self.rate) @ self.a.to(x.dtype).T
        return Linear.forward(layer, x).addmm_(inner, self.b.to(x.dtype).T, alpha=self.scale)


class _Adapted(torch.autograd.Function):
    """Adds the adapter's products into the layer's own in both passes, which autograd would make apart and then sum."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float) -> Tensor:
        a, b, ctx.scale = a.to(x.dtype), b.to(x.dtype), scale
        inner = functional.linear(x, a).mul_(scale)
        ctx.save_for_backward(x, weight, a, b, inner)
        return functional.linear(x, weight, bias).addmm_(inner, b.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, a, b, inner = ctx.saved_tensors
        grad_inner = (grad @ b).mul_(ctx.scale)
        grad_x = (grad @ weight).addmm_(grad_inner, a) if ctx.needs_input_grad[0] else None
        return grad_x, None, None, grad_inner.T @ x, grad.T @ inner, None


def is_trained(name: str) -> bool:
    """Return whether a weight belongs to the adapters, and not to the base."""
    return ".adapter." in name or name.startswith(TRAINED_ROWS)


def _target_of(layer: str) -> str:
    return "down" if layer.endswith("feed_forward.output") else layer.rpartition(".")[2]


def add_adapters(model: Transformer, settings: LoraSettings, weights: Mapping[str, Tensor]) -> None:
    """Freeze a model that is on the meta device, and give it adapters. `weights` say which rows are trained."""
    model.requires_grad_(False)
    layers = {name: one for name, one in model.named_modules() if isinstance(one, Linear) and ".blocks." in name}
    present = set(map(_target_of, layers))
    if absent := set(settings.targets) - present - {"all", "embeddings"}:
        raise UserError(
            f"--lora.targets {absent.pop()} is no part of this model, which has {', '.join(sorted(present))}"
        )
    for name, layer in layers.items():
        if "all" in settings.targets or _target_of(name) in settings.targets:
            layer.adapter = Adapter(layer, settings)
            layer.forward = partial(layer.adapter, layer)  # type: ignore[method-assign]
    for name in VOCABULARY_TENSORS:
        rows = getattr(model, name) if "embeddings" in settings.targets else weights.get(TRAINED_ROWS + name)
        if rows is not None:
            model.trained_rows[name] = nn.Parameter(torch.empty(rows.shape, device="meta"))


def initial_weight(name: str, shape: torch.Size) -> Tensor:
    """Start an adapter as PEFT does, so that rates and alphas mean the same. With `b` at zero it changes nothing."""
    bound = shape[-1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound) if name.endswith(".a") else torch.zeros(shape)


def with_rows_merged(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the weights with the trained rows put into their tables."""
    result = dict(weights)
    for name in VOCABULARY_TENSORS:
        if (rows := result.pop(TRAINED_ROWS + name, None)) is not None:
            result[name] = torch.cat([result[name][: -len(rows)], rows])
    return result


def merged(weights: Mapping[str, Tensor], scale: float, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return the weights of an ordinary model that computes the same. Only one matrix at a time is in fp32."""
    result = {}
    for name, weight in with_rows_merged(weights).items():
        adapter = name.removesuffix("weight") + "adapter"
        if f"{adapter}.a" in weights:
            result[name] = torch.addmm(
                weight.float(), weights[f"{adapter}.b"], weights[f"{adapter}.a"], alpha=scale
            ).to(dtype)
        elif not is_trained(name):
            result[name] = weight.to(dtype)
    return result
