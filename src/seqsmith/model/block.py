"""One Transformer layer. Hidden states are [rows, width] throughout."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from seqsmith.config import ModelSettings
from seqsmith.model.attention import Attend
from seqsmith.model.layers import DropoutRates, LayerNorm, Linear, RMSNorm, Rotation, dropout, rotate

ACTIVATIONS: dict[str, Any] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu-tanh": partial(functional.gelu, approximate="tanh"),
    "swish": functional.silu,
}


def make_norm(config: ModelSettings) -> nn.Module:
    return (RMSNorm if config.norm == "rms" else LayerNorm)(config.width, config.norm_eps)


class Sublayer(nn.Module):
    """The residual connection, norms and dropout around `transform`, which ends in `output`."""

    def __init__(self, config: ModelSettings, rates: DropoutRates, inner: int) -> None:
        super().__init__()
        self.config, self.rates = config, rates
        self.norm = make_norm(config)
        self.output = Linear(inner, config.width, config.bias)
        self.output_norm = make_norm(config) if config.norm_place == "sandwich" else None

    def transform(self, x: Tensor, *context: Any) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor, *context: Any) -> Tensor:
        post = self.config.norm_place == "post"
        change = self.output(self.transform(x if post else self.norm(x), *context))
        if self.output_norm is not None:
            change = self.output_norm(change)
        x = x + dropout(change, self.rates.dropout * self.training)
        return self.norm(x) if post else x


class Attention(Sublayer):
    def __init__(self, config: ModelSettings, rates: DropoutRates) -> None:
        super().__init__(config, rates, config.width)
        self._sharing = config.heads // (config.kv_heads or config.heads)  # query heads for each head of keys
        self.query = Linear(config.width, config.width, config.bias)
        self.key, self.value = (Linear(config.width, config.width // self._sharing, config.bias) for _ in range(2))

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, self.config.width // self.config.heads))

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
        return attend(query, keys_values, self.rates.attention_dropout * self.training).flatten(1)


class SelfAttention(Attention):
    def transform(self, x: Tensor, *context: Any) -> Tensor:
        attend, rotation = context
        return self._attend(attend, x, x, rotation)


class CrossAttention(Attention):
    def transform(self, x: Tensor, *context: Any) -> Tensor:
        attend, memory = context
        return self._attend(attend, x, memory, None)


class FeedForward(Sublayer):
    def __init__(self, config: ModelSettings, rates: DropoutRates) -> None:
        super().__init__(config, rates, config.ffn)
        self.up = Linear(config.width, config.ffn, config.bias)
        self.gate = Linear(config.width, config.ffn, config.bias) if config.gated else None

    def transform(self, x: Tensor, *context: Any) -> Tensor:
        activation = ACTIVATIONS[self.config.activation]
        inner = activation(self.up(x)) if self.gate is None else activation(self.gate(x)) * self.up(x)
        return dropout(inner, self.rates.ffn_dropout * self.training)


class Block(nn.Module):
    def __init__(self, config: ModelSettings, rates: DropoutRates, cross: bool) -> None:
        super().__init__()
        self.self_attention = SelfAttention(config, rates)
        self.cross_attention = CrossAttention(config, rates) if cross else None
        self.feed_forward = FeedForward(config, rates)

    def forward(
        self, x: Tensor, rotation: Rotation | None, own: Attend, cross: Attend | None, memory: Tensor | None
    ) -> Tensor:
        x = self.self_attention(x, own, rotation)
        if self.cross_attention is not None:
            x = self.cross_attention(x, cross, memory)
        return self.feed_forward(x)
