"""One Transformer layer. Hidden states are [rows, width] throughout."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from seqsmith.model.attention import Attend
from seqsmith.model.layers import LayerNorm, Linear, RMSNorm, dropout
from seqsmith.model.positions import Rotation, rotate
from seqsmith.settings.schema import ModelSettings

ACTIVATIONS: dict[str, Any] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu-tanh": partial(functional.gelu, approximate="tanh"),
    "swish": functional.silu,
}


def make_norm(shape: ModelSettings) -> nn.Module:
    return (RMSNorm if shape.norm == "rms" else LayerNorm)(shape.width, shape.norm_eps)


class Sublayer(nn.Module):
    """The residual connection, norms and dropout around `transform`, which ends in `output`."""

    def __init__(self, shape: ModelSettings, inner: int) -> None:
        super().__init__()
        self.shape = shape
        self.norm = make_norm(shape)
        self.output = Linear(inner, shape.width, shape.bias)
        self.output_norm = make_norm(shape) if shape.norm_place == "sandwich" else None

    def transform(self, x: Tensor, *context: Any) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor, *context: Any) -> Tensor:
        post = self.shape.norm_place == "post"
        change = self.output(self.transform(x if post else self.norm(x), *context))
        if self.output_norm is not None:
            change = self.output_norm(change)
        x = x + dropout(change, self.shape.dropout * self.training)
        return self.norm(x) if post else x


class Attention(Sublayer):
    def __init__(self, shape: ModelSettings) -> None:
        super().__init__(shape, shape.width)
        self._sharing = shape.heads // (shape.kv_heads or shape.heads)  # query heads for each head of keys
        self.query = Linear(shape.width, shape.width, shape.bias)
        self.key, self.value = (Linear(shape.width, shape.width // self._sharing, shape.bias) for _ in range(2))

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, self.shape.width // self.shape.heads))

    def _attend(self, attend: Attend, x: Tensor, memory: Tensor | None, rotation: Rotation | None) -> Tensor:
        query, keys_values = self._heads(self.query(x)), None
        if memory is not None:
            key = self._heads(self.key(memory))
            if rotation is not None:
                query, key = rotate(query, rotation), rotate(key, rotation)
            keys_values = key, self._heads(self.value(memory))
            if self._sharing > 1:
                keys_values = (
                    key.repeat_interleave(self._sharing, 1),
                    keys_values[1].repeat_interleave(self._sharing, 1),
                )
        return attend(query, keys_values, self.shape.attention_dropout * self.training).flatten(1)


class SelfAttention(Attention):
    def transform(self, x: Tensor, *context: Any) -> Tensor:
        attend, rotation = context
        return self._attend(attend, x, x, rotation)


class CrossAttention(Attention):
    def transform(self, x: Tensor, *context: Any) -> Tensor:
        attend, memory = context
        return self._attend(attend, x, memory, None)


class FeedForward(Sublayer):
    def __init__(self, shape: ModelSettings) -> None:
        super().__init__(shape, shape.ffn)
        self.up = Linear(shape.width, shape.ffn, shape.bias)
        self.gate = Linear(shape.width, shape.ffn, shape.bias) if shape.gated else None

    def transform(self, x: Tensor, *context: Any) -> Tensor:
        activation = ACTIVATIONS[self.shape.activation]
        inner = activation(self.up(x)) if self.gate is None else activation(self.gate(x)) * self.up(x)
        return dropout(inner, self.shape.ffn_dropout * self.training)


class Block(nn.Module):
    def __init__(self, shape: ModelSettings, cross: bool) -> None:
        super().__init__()
        self.self_attention = SelfAttention(shape)
        self.cross_attention = CrossAttention(shape) if cross else None
        self.feed_forward = FeedForward(shape)

    def forward(
        self, x: Tensor, rotation: Rotation | None, own: Attend, cross: Attend | None, memory: Tensor | None
    ) -> Tensor:
        x = self.self_attention(x, own, rotation)
        if self.cross_attention is not None:
            x = self.cross_attention(x, cross, memory)
        return self.feed_forward(x)
