"""The Transformer: its sublayers, blocks and stacks, embeddings and output layer. Hidden states are [rows, width]."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from seqsmith.config import ModelSettings
from seqsmith.model import loss
from seqsmith.model.attention import Attend, BinnedAttention, VarlenAttention, has_varlen
from seqsmith.model.layers import (
    RELATIVE_BUCKETS,
    DropoutRates,
    JointProjection,
    LayerNorm,
    Linear,
    RelativeBias,
    RMSNorm,
    Rotation,
    dropout,
    relative_buckets,
    sinusoids,
)
from seqsmith.model.packed import Batch, Packed, to_device
from seqsmith.model.prefixes import SharingAttention

ACTIVATIONS: dict[str, Any] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu-tanh": partial(functional.gelu, approximate="tanh"),
    "swish": functional.silu,
}
VOCABULARY_TENSORS = ("embedding", "source_embedding", "output_embedding", "output_bias")  # a row for each token
ACROSS_HEADS = ("query_norm.weight", "key_norm.weight", "relative_positions")  # weights that serve several heads
Attends = Sequence[tuple[Attend, Attend | None]]  # the self-attention and the cross-attention of each block

# The "small" initialisation, tuned on validation loss. Standard deviations are relative to 1 / sqrt(fan-in).
_EMBEDDING_STD, _MATRIX_STD, _OUTPUT_GAIN = 0.3, 0.6, 0.5


def _table(rows: int, width: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(rows, width))


def _selected(states: Tensor, rows: Tensor | None) -> Tensor:
    return states if rows is None else states.index_select(0, rows)


def _make_norm(config: ModelSettings) -> nn.Module:
    return (RMSNorm if config.norm == "rms" else LayerNorm)(config.width, config.norm_eps)


class Sublayer(nn.Module):
    """The residual connection, norms, output projection and dropout around a subclass's `transform`."""

    transform: Callable[..., Tensor]
    projection: JointProjection  # the linear layers that read the same input

    def __init__(self, config: ModelSettings, rates: DropoutRates, inner: int) -> None:
        super().__init__()
        self.config, self.rates = config, rates
        self.norm = _make_norm(config)
        self.output = Linear(inner, config.width, config.bias)
        self.output_norm = _make_norm(config) if config.norm_place == "sandwich" else None

    def forward(self, x: Tensor, *context: Any) -> Tensor:
        post_norm = self.config.norm_place == "post"
        change = self.output(self.transform(x if post_norm else self.norm(x), *context))
        if self.output_norm is not None:
            change = self.output_norm(change)
        x = x + dropout(change, self.rates.dropout if self.training else 0.0)
        return self.norm(x) if post_norm else x


class Attention(Sublayer):
    def __init__(self, config: ModelSettings, rates: DropoutRates, cross: bool) -> None:
        size, bias = config.head_width, config.bias or config.qkv_bias
        super().__init__(config, rates, size * config.heads)
        self.cross = cross
        self._head_shape = (-1, size)
        key_width = size * (config.kv_heads or config.heads)
        self.query = Linear(config.width, size * config.heads, bias)
        self.key = Linear(config.width, key_width, bias)
        self.value = Linear(config.width, key_width, bias)
        if config.qk_norm and not cross:
            self.query_norm, self.key_norm = RMSNorm(size, config.norm_eps), RMSNorm(size, config.norm_eps)
        self.projection = JointProjection([self.key, self.value] if cross else [self.query, self.key, self.value])

    def transform(self, x: Tensor, attend: Attend, rotary: Rotation | None, memory: Tensor | None = None) -> Tensor:
        """Attend from `x` to itself, or in cross-attention to `memory`, which is None once `attend` has cached it."""
        if not self.cross:
            projected = self.projection(x)
        else:
            projected = [self.query(x)] if memory is None else [self.query(x), *self.projection(memory)]
        query, *keys_values = (part.unflatten(1, self._head_shape) for part in projected)
        rate = self.rates.attention_dropout if self.training else 0.0
        if self.config.unscaled_attention:  # This cancels the division that every attention kernel makes.
            query = query * self.config.head_width**0.5
        if not keys_values:
            return attend(query, None, rate).flatten(1)
        key, value = keys_values
        if self.config.qk_norm and not self.cross:
            query = self.query_norm(query.flatten(0, 1)).view_as(query)
            key = self.key_norm(key.flatten(0, 1)).view_as(key)
        if rotary is not None:
            query, key = rotary.apply(query), rotary.apply(key)
        return attend(query, (key, value), rate).flatten(1)


class FeedForward(Sublayer):
    def __init__(self, config: ModelSettings, rates: DropoutRates) -> None:
        super().__init__(config, rates, config.ffn)
        self.up = Linear(config.width, config.ffn, config.bias)
        self.gate = Linear(config.width, config.ffn, config.bias) if config.gated else None
        self.projection = JointProjection([self.up] if self.gate is None else [self.gate, self.up])

    def transform(self, x: Tensor) -> Tensor:
        projected = self.projection(x)
        inner = ACTIVATIONS[self.config.activation](projected[0])
        if self.gate is not None:
            inner = inner * projected[1]
        return dropout(inner, self.rates.ffn_dropout if self.training else 0.0)


class Block(nn.Module):
    def __init__(self, config: ModelSettings, rates: DropoutRates, cross: bool) -> None:
        super().__init__()
        self.self_attention = Attention(config, rates, cross=False)
        self.cross_attention = Attention(config, rates, cross=True) if cross else None
        self.feed_forward = FeedForward(config, rates)

    def forward(
        self,
        x: Tensor,
        rotary: Rotation | None,
        attend: Attend,
        cross_attend: Attend | None,
        memory: Tensor | None,
        rows: Tensor | None = None,
    ) -> Tensor:
        """Return the states of all rows, or only of `rows`."""
        x = self.self_attention(x, attend, rotary)
        if self.cross_attention is not None:
            x = self.cross_attention(x, cross_attend, None, memory)
        return self.feed_forward(_selected(x, rows))


class Stack(nn.Module):
    """An encoder or a decoder. It turns token embeddings into hidden states, both [rows, width]."""

    def __init__(self, config: ModelSettings, rates: DropoutRates, layers: int, cross: bool) -> None:
        super().__init__()
        self.config, self.rates = config, rates
        self.position_embedding = _table(config.max_positions, config.width) if config.positions == "learned" else None
        self.relative_positions = _table(RELATIVE_BUCKETS, config.heads) if config.positions == "relative" else None
        self.embedding_norm = _make_norm(config) if config.embedding_norm else nn.Identity()
        self.blocks = nn.ModuleList(Block(config, rates, cross) for _ in range(layers))
        self.norm = nn.Identity() if config.norm_place == "post" else _make_norm(config)

    def forward(
        self,
        vectors: Tensor,
        positions: Tensor,
        dtype: torch.dtype,
        attends: Attends,
        memory: Tensor | None = None,
        rows: Tensor | None = None,
    ) -> Tensor:
        """Return the states of all rows, or only of `rows`, which spares the others the last feed-forward layer."""
        config = self.config
        rotary = None
        x = vectors.float() * config.width**0.5 if config.scale_embeddings else vectors.float()
        if config.positions == "rotary":
            rotary = Rotation.at(positions, config, dtype)
        elif self.position_embedding is not None:
            x = x + functional.embedding(positions, self.position_embedding)
        elif self.relative_positions is None:
            x = x + sinusoids(positions, config.width, config.positions)
        x = dropout(self.embedding_norm(x).to(dtype), self.rates.dropout if self.training else 0.0)
        for block, (attend, cross_attend) in zip(self.blocks, attends, strict=True):
            x = block(x, rotary, attend, cross_attend, memory, rows if block is self.blocks[-1] else None)
        return self.norm(x)


class OutputTransform(nn.Module):
    def __init__(self, config: ModelSettings) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[config.activation]
        self.dense, self.norm = Linear(config.width, config.width, config.bias), _make_norm(config)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.activation(self.dense(x)))


class Transformer(nn.Module):
    """A model that computes in `dtype`. Its weights are unset until `initialise` or `load_state_dict` is called."""

    def __init__(
        self, config: ModelSettings, vocab_size: int, dtype: torch.dtype = torch.float32, source_size: int | None = None
    ) -> None:
        super().__init__()
        self.config, self.dtype, self.source_size = config, dtype, source_size or vocab_size
        self.rates = DropoutRates(config.dropout, config.attention_dropout, config.ffn_dropout)
        self.local_heads, self.first_head = config.heads, 0  # those in this process; tensor parallelism splits them
        self.chunk_loss = loss.chunk_loss  # `build_model` may replace it with a compiled version
        both = config.stacks == "encoder-decoder"
        # A tied matrix is stored once, so every tensor has exactly one name.
        self.embedding = _table(vocab_size, config.width)
        own_source = both and config.tied in ("output", "none")
        self.source_embedding = _table(self.source_size, config.width) if own_source else None
        self.output_embedding = _table(vocab_size, config.width) if config.tied in ("input", "none") else None
        self.output_bias = nn.Parameter(torch.empty(vocab_size)) if config.output_bias else None
        self.trained_rows = nn.ParameterDict()  # under LoRA: by table, what is trained in place of its last rows
        if config.stacks != "decoder":
            self.encoder = Stack(config, self.rates, config.layers, cross=False)
        if config.stacks != "encoder":
            self.decoder = Stack(config, self.rates, config.decoder_layers or config.layers, cross=both)
        self.output_transform = OutputTransform(config) if config.output_transform else nn.Identity()

    @classmethod
    def on_meta_device(
        cls, config: ModelSettings, vocab_size: int, source_size: int, dtype: torch.dtype = torch.float32
    ) -> "Transformer":
        """Return a model whose weights have shapes but take no memory."""
        with torch.device("meta"):
            return cls(config, vocab_size, dtype, source_size)

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    def _rows(self, name: str) -> Tensor:
        """Return one of the VOCABULARY_TENSORS, with any rows that are trained apart from it."""
        table, rows = getattr(self, name), self.trained_rows.get(name)
        return table if rows is None else torch.cat([table[: -len(rows)], rows.to(table.dtype)])

    def output_layer(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        weight = self._rows("embedding" if self.output_embedding is None else "output_embedding")
        return weight.to(dtype), None if self.output_bias is None else self._rows("output_bias").to(dtype)

    def hidden_matrices(self) -> set[str]:
        """Return the names of the linear layers' weights. Embeddings and the output layer are not among them."""
        return {f"{name}.weight" for name, module in self.named_modules() if isinstance(module, Linear)}

    def blocks(self) -> list[Block]:
        return [module for module in self.modules() if isinstance(module, Block)]

    @torch.no_grad()
    def initialise(self) -> None:
        init, hidden = self.config.init, self.hidden_matrices()
        for name, weight in self.named_parameters():
            if weight.ndim == 1:
                weight.fill_(0 if name.endswith("bias") else 1)
            elif init == "xavier":
                nn.init.xavier_uniform_(weight)
            elif init == "normal":
                weight.normal_(std=self.config.init_std)
            elif init == "uniform":
                weight.uniform_(-1, 1).mul_(self.config.init_std * 3**0.5)
            else:
                weight.normal_(std=(_MATRIX_STD if name in hidden else _EMBEDDING_STD) * weight.shape[1] ** -0.5)
        for module in self.modules():
            if isinstance(module, Sublayer) and init == "small":
                if module.output_norm is None:
                    module.output.weight.zero_()
                else:
                    module.output_norm.get_parameter("weight").fill_(_OUTPUT_GAIN)

    def relative_bias(self, causal: bool) -> RelativeBias | None:
        """Return the position bias of the decoder's self-attention, or if not `causal` of the encoder's, if any."""
        if self.config.positions != "relative":
            return None
        table = (self.decoder if causal else self.encoder).get_parameter("relative_positions")
        buckets = to_device(relative_buckets(causal), self.device)
        return RelativeBias(functional.embedding(buckets, table.narrow(1, self.first_head, self.local_heads)))

    def plan_attention(self, queries: Packed, keys: Packed, causal: bool) -> Attend:
        """Return the attention function for these sequences, which all layers of a stack can share."""
        relative = self.relative_bias(causal) if queries is keys else None
        if relative is None and has_varlen(self.device, self.dtype, self.config.head_width):
            return VarlenAttention(queries, keys, causal)
        group = self.config.heads // (self.config.kv_heads or self.config.heads)
        return BinnedAttention(queries, keys, self.local_heads, causal, self.dtype, self.training, relative, group)

    def encode(self, source: Packed) -> Tensor:
        table = self._rows("embedding" if self.source_embedding is None else "source_embedding")
        attends = [(self.plan_attention(source, source, causal=False), None)] * len(self.encoder.blocks)
        return self.encoder(functional.embedding(source.tokens, table), source.positions, self.dtype, attends)

    def decode(
        self,
        tokens: Tensor,
        positions: Tensor,
        attends: Attends,
        memory: Tensor | None = None,
        rows: Tensor | None = None,
    ) -> Tensor:
        vectors = functional.embedding(tokens, self._rows("embedding"))
        if self.config.zero_start:
            vectors = vectors * (positions > 0)[:, None]
        states = self.output_transform(self.decoder(vectors, positions, self.dtype, attends, memory, rows))
        return states * self.config.width**-0.5 if self.config.scale_output else states

    def hidden(self, batch: Batch) -> Tensor:
        """Return [rows, width]: the hidden state that predicts each label, followed by filler rows."""
        source, target = batch.source, batch.target
        if self.config.stacks == "encoder":
            return self.output_transform(_selected(self.encode(target), batch.rows))
        tokens, positions, rows, layers = target.tokens, target.positions, batch.rows, len(self.decoder.blocks)
        attend = self.plan_attention(target, target, causal=True)
        if source is not None:
            attends = [(attend, self.plan_attention(target, source, causal=False))] * layers
            return _selected(self.decode(tokens, positions, attends, self.encode(source)), rows)
        if shared := batch.shared:
            tokens, positions, rows = tokens[shared.firsts], positions[shared.firsts], _selected(shared.places, rows)
            attend = SharingAttention(attend, shared)
        return self.decode(tokens, positions, [(attend, None)] * layers, rows=rows)

    def forward(self, batch: Batch, label_smoothing: float = 0.0) -> Tensor:
        """Return the loss, summed over the labels."""
        output_layer = self.output_layer(self.embedding.dtype)  # not cast, so that its gradient is summed in fp32
        return loss.cross_entropy(self.hidden(batch), *output_layer, batch.labels, label_smoothing, self.chunk_loss)

    def log_probabilities(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return loss.log_probabilities(self.hidden(batch), *self.output_layer(self.dtype), batch.labels)
