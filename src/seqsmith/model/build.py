"""Builds a model: constructs it, adapts or freezes it, sets its weights, parallelises and compiles it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from seqsmith.config import ModelSettings
from seqsmith.config.schema import LoraSettings
from seqsmith.model.lora import TRAINED_ROWS, add_adapters, initial_weight, is_trained
from seqsmith.model.transformer import VOCABULARY_TENSORS, Sublayer, Transformer
from seqsmith.utils import UserError


class Placement:
    """Puts a model's weights on one device. The parallel strategies are subclasses that spread them over several."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def split_layers(self, model: Transformer) -> None:
        """Split the layers among the processes. This is called before the blocks are wrapped and compiled."""

    def place(self, model: Transformer) -> None:
        model.to(self.device)


def build_model(
    config: ModelSettings,
    vocab_sizes: tuple[int, int],
    dtype: torch.dtype,
    placement: Placement,
    weights: Mapping[str, Tensor] | None = None,
    *,
    training: bool = False,
    lora: LoraSettings | None = None,
    freeze: Sequence[str] = (),
    recompute: bool = False,
    compile: bool = False,
) -> Transformer:
    """Return a model that computes in `dtype`. `vocab_sizes` are those of the target and of the source.

    Without `weights` it is initialised from PyTorch's generator, on the CPU, so that a seed gives the same weights on
    every device. A model for training keeps its own copy of the weights, in fp32 unless they are LoRA's base. One for
    inference casts them once.
    """
    model = Transformer.on_meta_device(config, *vocab_sizes, dtype)
    if lora and lora.rank:
        add_adapters(model, lora, weights or {})
    if freeze:
        _freeze(model, freeze)
    base_type = dtype if not training or (lora and lora.rank) else torch.float32
    _set_weights(model, weights, base_type, copy=training)
    if not training:
        model.eval().requires_grad_(False)
    placement.split_layers(model)
    for block in model.blocks():
        forward = _compiled(block.forward) if compile else block.forward
        if recompute:  # This must be the outer wrapper, because the compiler does not look inside it.
            forward = partial(checkpoint, forward, use_reentrant=False)
        if compile or recompute:
            block.forward = forward  # type: ignore[method-assign]
    if compile:
        model.chunk_loss = _compiled(model.chunk_loss)
    placement.place(model)
    for module in model.modules():
        if isinstance(module, Sublayer) and not training:
            module.projection.store()
    return model


def _set_weights(model: Transformer, weights: Mapping[str, Tensor] | None, base_type: torch.dtype, copy: bool) -> None:
    shapes = {name: weight.shape for name, weight in model.state_dict().items()}
    if weights is None:
        values = {name: torch.empty(shape, dtype=base_type) for name, shape in shapes.items() if not is_trained(name)}
    else:
        values = {
            name: one.to(torch.float32 if is_trained(name) else base_type, copy=copy) for name, one in weights.items()
        }
    missing = [name for name in shapes if is_trained(name) and name not in values]
    model.load_state_dict(values | {name: initial_weight(name, shapes[name]) for name in missing}, assign=True)
    if weights is None:
        model.initialise()


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile for inputs of any size. Rates stay constants, or each would enter the graph as a tensor on the CPU."""
    compiled = torch.compile(function, dynamic=True)
    return torch._dynamo.config.patch(specialize_float=True)(compiled)


def _freeze(model: Transformer, parts: Sequence[str]) -> None:
    weights = dict(model.named_parameters())
    for wanted in parts:
        modules = VOCABULARY_TENSORS if wanted == "embeddings" else [wanted]
        prefixes = tuple(f"{module}." for module in modules)
        if not (names := [name for name in weights if f"{name.removeprefix(TRAINED_ROWS)}.".startswith(prefixes)]):
            stacks = ", ".join(name for name in ("encoder", "decoder") if hasattr(model, name))
            raise UserError(
                f"--freeze {wanted} is no part of this model, which has embeddings, {stacks}, and their parts"
            )
        for name in names:
            weights[name].requires_grad_(False)
    if not any(weight.requires_grad for weight in weights.values()):
        raise UserError("--freeze leaves nothing to train")
