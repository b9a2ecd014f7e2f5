"""Embeddings, stacks of blocks and the output layer."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from seqsmith.model import loss
from seqsmith.model.attention import Attend, LengthGroups
from seqsmith.model.block import Block, Sublayer, make_norm
from seqsmith.model.layers import Linear, dropout
from seqsmith.model.packed import Batch, Packed
from seqsmith.model.positions import rotation, sinusoids
from seqsmith.settings.schema import ModelSettings

# For the small initialisation, chosen on validation loss. Sizes are relative to 1 / sqrt(inputs).
_EMBEDDING_SIZE, _MATRIX_SIZE, _OUTPUT_GAIN = 0.3, 0.6, 0.5


class Stack(nn.Module):
    def __init__(self, shape: ModelSettings, layers: int, cross: bool) -> None:
        super().__init__()
        self.shape = shape
        self.blocks = nn.ModuleList(Block(shape, cross) for _ in range(layers))
        self.norm = nn.Identity() if shape.norm_place == "post" else make_norm(shape)

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        attends: Sequence[tuple[Attend, Attend | None]],
        memory: Tensor | None = None,
    ) -> Tensor:
        """`attends` has the self-attention and the cross-attention of each block."""
        shape = self.shape
        turn = rotation(positions, shape.width // shape.heads, x.dtype) if shape.positions == "rotary" else None
        for block, (own, cross) in zip(self.blocks, attends, strict=True):
            x = block(x, turn, own, cross, memory)
        return self.norm(x)


class Transformer(nn.Module):
    """Its weights are unset until `initialise` or `load_state_dict`. It computes in `dtype`."""

    def __init__(self, shape: ModelSettings, vocab_size: int, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.shape, self.dtype = shape, dtype

        def table(own: bool) -> nn.Parameter | None:
            return nn.Parameter(torch.empty(vocab_size, shape.width)) if own else None

        # A tied matrix is stored once, so every tensor has exactly one name.
        self.embedding = nn.Parameter(torch.empty(vocab_size, shape.width))
        self.source_embedding = table(shape.tied != "all")
        self.output_embedding = table(shape.tied == "none")
        self.output_bias = nn.Parameter(torch.zeros(vocab_size)) if shape.output_bias else None
        self.encoder = Stack(shape, shape.layers, cross=False)
        self.decoder = Stack(shape, shape.decoder_layers or shape.layers, cross=True)

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    def output_layer(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        weight = self.embedding if self.output_embedding is None else self.output_embedding
        return weight.to(dtype), None if self.output_bias is None else self.output_bias.to(dtype)

    def frozen(self, dtype: torch.dtype | None = None, weights: Mapping[str, Tensor] | None = None) -> "Transformer":
        """A copy for inference, with its own or the given weights already in the type that it computes in."""
        with torch.device("meta"):
            copy = Transformer(self.shape, len(self.embedding), dtype or self.dtype)
        cast = {name: weight.to(copy.dtype) for name, weight in (weights or self.state_dict()).items()}
        copy.load_state_dict(cast, assign=True)
        return copy.eval().requires_grad_(False)

    def hidden_matrices(self) -> set[str]:
        return {f"{name}.weight" for name, module in self.named_modules() if isinstance(module, Linear)}

    @torch.no_grad()
    def initialise(self) -> None:
        xavier = self.shape.init == "xavier"
        for name, weight in self.named_parameters():
            if name.endswith("bias"):
                weight.zero_()
            elif weight.ndim == 2 and xavier:
                nn.init.xavier_uniform_(weight)
            elif weight.ndim == 2:
                weight.normal_(std=(_EMBEDDING_SIZE if "embedding" in name else _MATRIX_SIZE) * weight.shape[1] ** -0.5)
        for module in self.modules():
            if isinstance(module, Sublayer) and not xavier:
                if module.output_norm is None:
                    module.output.weight.zero_()
                else:
                    nn.init.constant_(module.output_norm.get_parameter("weight"), _OUTPUT_GAIN)

    def _embed(self, vectors: Tensor, positions: Tensor) -> Tensor:
        shape = self.shape
        x = vectors.float() * shape.width**0.5
        if shape.positions != "rotary":
            x = x + sinusoids(positions, shape.width, marian=shape.positions == "sinusoidal-marian")
        return dropout(x.to(self.dtype), shape.dropout * self.training)

    def embed_target(self, tokens: Tensor, positions: Tensor) -> Tensor:
        vectors = functional.embedding(tokens, self.embedding)
        return self._embed(vectors * (positions > 0)[:, None] if self.shape.zero_start else vectors, positions)

    def encode(self, source: Packed) -> Tensor:
        table = self.embedding if self.source_embedding is None else self.source_embedding
        x = self._embed(functional.embedding(source.tokens, table), source.positions)
        own = LengthGroups(source, source, self.shape.heads, causal=False, like=x)
        return self.encoder(x, source.positions, [(own, None)] * len(self.encoder.blocks))

    def hidden(self, batch: Batch) -> Tensor:
        """The state that predicts each label, then the filler rows."""
        target, heads = batch.target, self.shape.heads
        memory = self.encode(batch.source)
        x = self.embed_target(target.tokens, target.positions)
        own = LengthGroups(target, target, heads, causal=True, like=x)
        cross = LengthGroups(target, batch.source, heads, causal=False, like=x)
        return self.decoder(x, target.positions, [(own, cross)] * len(self.decoder.blocks), memory)

    def forward(self, batch: Batch, label_smoothing: float = 0.0) -> Tensor:
        """The loss, summed over the labels."""
        output_layer = self.output_layer(self.embedding.dtype)  # uncast, so that its gradient sums in fp32
        return loss.cross_entropy(self.hidden(batch), *output_layer, batch.labels, label_smoothing)

    def log_probabilities(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return loss.log_probabilities(self.hidden(batch), *self.output_layer(self.dtype), batch.labels)
