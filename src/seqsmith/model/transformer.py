"""Embeddings, stacks of blocks and the output layer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from seqsmith.config import ModelSettings
from seqsmith.model import loss
from seqsmith.model.attention import Attend, VarlenAttention, has_varlen
from seqsmith.model.bins import BinnedAttention
from seqsmith.model.block import ACTIVATIONS, Block, Sublayer, make_norm
from seqsmith.model.layers import DropoutRates, Linear, dropout, rotation, sinusoids
from seqsmith.model.packed import Batch, Packed

VOCABULARY_TENSORS = ("embedding", "source_embedding", "output_embedding", "output_bias")  # a row for each token
Attends = Sequence[tuple[Attend, Attend | None]]  # the self-attention and the cross-attention of each block

# For the small initialisation, chosen on validation loss. Sizes are relative to 1 / sqrt(inputs).
_EMBEDDING_SIZE, _MATRIX_SIZE, _OUTPUT_GAIN = 0.3, 0.6, 0.5


def _table(rows: int, width: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(rows, width))


def _labelled(states: Tensor, batch: Batch) -> Tensor:
    return states if batch.rows is None else states.index_select(0, batch.rows)


class Stack(nn.Module):
    """From token vectors to hidden states."""

    def __init__(self, config: ModelSettings, rates: DropoutRates, layers: int, cross: bool) -> None:
        super().__init__()
        self.config, self.rates = config, rates
        self.position_embedding = _table(config.max_positions, config.width) if config.positions == "learned" else None
        self.embedding_norm = make_norm(config) if config.embedding_norm else nn.Identity()
        self.blocks = nn.ModuleList(Block(config, rates, cross) for _ in range(layers))
        self.norm = nn.Identity() if config.norm_place == "post" else make_norm(config)

    def forward(
        self, vectors: Tensor, positions: Tensor, dtype: torch.dtype, attends: Attends, memory: Tensor | None = None
    ) -> Tensor:
        config, turn = self.config, None
        x = vectors.float() * config.width**0.5 if config.scale_embeddings else vectors.float()
        if config.positions == "rotary":
            turn = rotation(positions, config.width // config.heads, config.rope_base, dtype)
        elif self.position_embedding is not None:
            x = x + functional.embedding(positions, self.position_embedding)
        else:
            x = x + sinusoids(positions, config.width, config.positions)
        x = dropout(self.embedding_norm(x).to(dtype), self.rates.dropout * self.training)
        for block, (own, cross) in zip(self.blocks, attends, strict=True):
            x = block(x, turn, own, cross, memory)
        return self.norm(x)


class OutputTransform(nn.Module):
    def __init__(self, config: ModelSettings) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[config.activation]
        self.dense, self.norm = Linear(config.width, config.width, config.bias), make_norm(config)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.activation(self.dense(x)))


class Transformer(nn.Module):
    """Its weights are unset until `initialise` or `load_state_dict`. It computes in `dtype`."""

    def __init__(
        self, config: ModelSettings, vocab_size: int, dtype: torch.dtype = torch.float32, source_size: int | None = None
    ) -> None:
        super().__init__()
        self.config, self.dtype, self.source_size = config, dtype, source_size or vocab_size
        self.rates = DropoutRates(config.dropout, config.attention_dropout, config.ffn_dropout)
        self.local_heads = config.heads  # fewer, once processes share the layers out
        self.chunk_loss = loss.chunk_loss  # which may be replaced by its compiled form
        both = config.stacks == "encoder-decoder"
        # A tied matrix is stored once, so every tensor has exactly one name.
        self.embedding = _table(vocab_size, config.width)
        self.source_embedding = _table(self.source_size, config.width) if both and config.tied != "all" else None
        self.output_embedding = _table(vocab_size, config.width) if config.tied == "none" else None
        self.output_bias = nn.Parameter(torch.empty(vocab_size)) if config.output_bias else None
        if config.stacks != "decoder":
            self.encoder = Stack(config, self.rates, config.layers, cross=False)
        if config.stacks != "encoder":
            self.decoder = Stack(config, self.rates, config.decoder_layers or config.layers, cross=both)
        self.output_transform = OutputTransform(config) if config.output_transform else nn.Identity()

    @classmethod
    def on_meta_device(
        cls, config: ModelSettings, vocab_size: int, source_size: int, dtype: torch.dtype = torch.float32
    ) -> "Transformer":
        """Its weights have shapes, and take no memory."""
        with torch.device("meta"):
            return cls(config, vocab_size, dtype, source_size)

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    def output_layer(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        weight = self.embedding if self.output_embedding is None else self.output_embedding
        return weight.to(dtype), None if self.output_bias is None else self.output_bias.to(dtype)

    def hidden_matrices(self) -> set[str]:
        return {f"{name}.weight" for name, module in self.named_modules() if isinstance(module, Linear)}

    def blocks(self) -> list[Block]:
        return [module for module in self.modules() if isinstance(module, Block)]

    @torch.no_grad()
    def initialise(self) -> None:
        init, hidden = self.config.init, self.hidden_matrices()
        for name, weight in self.named_parameters():
            if weight.ndim == 1:
                weight.fill_(not name.endswith("bias"))
            elif init == "xavier":
                nn.init.xavier_uniform_(weight)
            elif init == "normal":
                weight.normal_(std=self.config.init_std)
            elif init == "uniform":
                weight.uniform_(-1, 1).mul_(self.config.init_std * 3**0.5)
            else:
                weight.normal_(std=(_MATRIX_SIZE if name in hidden else _EMBEDDING_SIZE) * weight.shape[1] ** -0.5)
        for module in self.modules():
            if isinstance(module, Sublayer) and init == "small":
                if module.output_norm is None:
                    module.output.weight.zero_()
                else:
                    module.output_norm.get_parameter("weight").fill_(_OUTPUT_GAIN)

    @property
    def uses_varlen(self) -> bool:
        dropping = self.training and self.rates.attention_dropout
        return not dropping and has_varlen(self.device, self.dtype, self.config.width // self.config.heads)

    def groups(self, queries: Packed, keys: Packed, causal: bool) -> Attend:
        if self.uses_varlen:
            return VarlenAttention(queries, keys, causal)
        return BinnedAttention(queries, keys, self.local_heads, causal, self.dtype, shared=self.training)

    def encode(self, source: Packed) -> Tensor:
        table = self.embedding if self.source_embedding is None else self.source_embedding
        attends = [(self.groups(source, source, causal=False), None)] * len(self.encoder.blocks)
        return self.encoder(functional.embedding(source.tokens, table), source.positions, self.dtype, attends)

    def decode(self, tokens: Tensor, positions: Tensor, attends: Attends, memory: Tensor | None = None) -> Tensor:
        vectors = functional.embedding(tokens, self.embedding)
        if self.config.zero_start:
            vectors = vectors * (positions > 0)[:, None]
        return self.output_transform(self.decoder(vectors, positions, self.dtype, attends, memory))

    def hidden(self, batch: Batch) -> Tensor:
        """The state that predicts each label, then filler rows."""
        source, target, memory, cross = batch.source, batch.target, None, None
        if self.config.stacks == "encoder":
            return self.output_transform(_labelled(self.encode(target), batch))
        if source is not None:
            memory, cross = self.encode(source), self.groups(target, source, causal=False)
        attends = [(self.groups(target, target, causal=True), cross)] * len(self.decoder.blocks)
        return _labelled(self.decode(target.tokens, target.positions, attends, memory), batch)

    def forward(self, batch: Batch, label_smoothing: float = 0.0) -> Tensor:
        """The loss, summed over the labels."""
        output_layer = self.output_layer(self.embedding.dtype)  # uncast, so that its gradient sums in fp32
        return loss.cross_entropy(self.hidden(batch), *output_layer, batch.labels, label_smoothing, self.chunk_loss)

    def log_probabilities(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return loss.log_probabilities(self.hidden(batch), *self.output_layer(self.dtype), batch.labels)
