"""Runs the decoder one token at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from seqsmith.data.example import Ids
from seqsmith.inference.cache import PastCache, SourceCache
from seqsmith.model.packed import Packed
from seqsmith.model.transformer import Transformer


class IncrementalDecoder:
    """Starts with one hypothesis for each source."""

    def __init__(self, model: Transformer, sources: Sequence[Ids]) -> None:
        source = Packed.of(sources, model.device)
        memory = model.encode(source)
        self._model, self._position = model, 0
        self._memory: Tensor | None = memory
        self._caches = [(PastCache(), SourceCache(source, model.shape.heads, memory)) for _ in model.decoder.blocks]

    def advance(self, tokens: Tensor) -> Tensor:
        """Give each hypothesis its next token. Returns [hypotheses, vocabulary] log-probabilities."""
        model, position = self._model, tokens.new_full((1,), self._position)
        hidden = model.decoder(model.embed_target(tokens, position), position, self._caches, self._memory)
        self._memory, self._position = None, self._position + 1
        logits = functional.linear(hidden, *model.output_layer(hidden.dtype))
        return logits.log_softmax(-1, dtype=torch.float32)

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        """Go on with these hypotheses, equally many for each sentence, and if given only these sentences."""
        for past, source in self._caches:
            past.select(hypotheses)
            if sentences is not None:
                source.select(sentences)
