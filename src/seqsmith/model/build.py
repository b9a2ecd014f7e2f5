"""Builds a model: constructs it, loads or initialises its weights, freezes parts, parallelises and compiles it."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from seqsmith.config import ModelSettings
from seqsmith.model.transformer import VOCABULARY_TENSORS, Transformer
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
    freeze: Sequence[str] = (),
    recompute: bool = False,
    compile: bool = False,
) -> Transformer:
    """Return a model that computes in `dtype`. `vocab_sizes` are those of the target and of the source.

    Without `weights` it is initialised from PyTorch's generator, on the CPU, so that a seed gives the same weights on
    every device. A model for training keeps its own fp32 copy of the weights, and one for inference casts them once.
    """
    if training:
        model = Transformer(config, vocab_sizes[0], dtype, vocab_sizes[1])
    else:
        model = Transformer.on_meta_device(config, *vocab_sizes, dtype).eval().requires_grad_(False)
    if weights is None:
        model.initialise()
    elif training:
        model.load_state_dict(weights)
    else:
        model.load_state_dict({name: weight.to(dtype) for name, weight in weights.items()}, assign=True)
    if freeze:
        _freeze(model, freeze)
    placement.split_layers(model)
    for block in model.blocks():
        if recompute:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)  # type: ignore[method-assign]
        if compile:
            block.compile(dynamic=True)
    if compile:
        model.chunk_loss = torch.compile(model.chunk_loss, dynamic=True)
    placement.place(model)
    return model


def _freeze(model: Transformer, parts: Sequence[str]) -> None:
    weights = dict(model.named_parameters())
    for wanted in parts:
        modules = VOCABULARY_TENSORS if wanted == "embeddings" else [wanted]
        prefixes = tuple(f"{module}." for module in modules)
        if not (names := [name for name in weights if f"{name}.".startswith(prefixes)]):
            stacks = ", ".join(name for name in ("encoder", "decoder") if hasattr(model, name))
            raise UserError(
                f"--freeze {wanted} is no part of this model, which has embeddings, {stacks}, and their parts"
            )
        for name in names:
            weights[name].requires_grad_(False)
    if not any(weight.requires_grad for weight in weights.values()):
        raise UserError("--freeze leaves nothing to train")
