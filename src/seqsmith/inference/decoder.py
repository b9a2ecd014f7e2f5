"""Runs the decoder one token at a time."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from seqsmith.inference.cache import BeamMask, CrossAttentionCache, KVCache, Padding
from seqsmith.model.packed import Packed
from seqsmith.model.transformer import Transformer
from seqsmith.utils.sequences import Ids


class Decoder(Protocol):
    """What a search needs from a model. It starts with one hypothesis for each sentence."""

    def advance(self, tokens: Tensor | None) -> Tensor:
        """Give each hypothesis its next token, or at first none. Returns [hypotheses, vocabulary] log-probabilities."""

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        """Go on with these hypotheses, equally many for each sentence, and if given only these sentences."""


def distribution(model: Transformer, hidden: Tensor) -> Tensor:
    """Return log-probabilities in the logits' own type, where a likely token's is rounded less than its logit."""
    return functional.linear(hidden, *model.output_layer(hidden.dtype)).log_softmax(-1)


class SourceDecoder:
    """Decodes with an encoder-decoder. `start` has the tokens that the decoder is given first."""

    def __init__(self, model: Transformer, sources: Sequence[Ids], start: Sequence[int]) -> None:
        source = Packed.of(sources, model.device)
        padding = Padding(source, model.config.heads, model.dtype)
        self._model, self._position = model, 0
        self._start = [source.tokens.new_full((len(sources),), token) for token in start]
        self._memory: Tensor | None = model.encode(source)
        self._beam_mask = BeamMask(model, len(sources))
        self._caches = [(KVCache(self._beam_mask), CrossAttentionCache(padding)) for _ in model.decoder.blocks]

    def advance(self, tokens: Tensor | None) -> Tensor:
        for fed in self._start if tokens is None else [tokens]:
            self._beam_mask.advance()
            hidden = self._model.decode(fed, fed.new_full((1,), self._position), self._caches, self._memory)
            self._memory, self._position = None, self._position + 1
        return distribution(self._model, hidden)

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        rows = self._beam_mask.select(hypotheses, sentences)
        for past, source in self._caches:
            if rows is not None:
                past.select(rows)
            if sentences is not None:
                source.select(sentences)


class PromptDecoder:
    """Decodes with a language model. A hypothesis that outgrows `window` starts again from its latter half."""

    def __init__(self, model: Transformer, prompts: Sequence[list[int]], window: int) -> None:
        self._model, self._window, self._contexts = model, window, list(prompts)
        self._beam_mask = BeamMask(model, len(prompts))
        self._caches = [KVCache(self._beam_mask) for _ in model.decoder.blocks]

    def advance(self, tokens: Tensor | None) -> Tensor:
        model, window = self._model, self._window
        if tokens is not None:
            self._contexts = [[*context, token] for context, token in zip(self._contexts, tokens.tolist(), strict=True)]
            if max(map(len, self._contexts)) <= window:
                self._beam_mask.advance()
                positions = tokens.new_tensor([len(context) - 1 for context in self._contexts])
                return distribution(model, model.decode(tokens, positions, [(past, None) for past in self._caches]))
        self._contexts = [context[-(window // 2) :] if len(context) > window else context for context in self._contexts]
        prompts = Packed.of(self._contexts, model.device)
        groups, padding = (
            model.plan_attention(prompts, prompts, causal=True),
            Padding(prompts, model.config.heads, model.dtype),
        )
        self._beam_mask.restart(padding)
        attends = [(past.recording(groups, padding), None) for past in self._caches]
        lasts = torch.from_numpy(prompts.lengths.cumsum() - 1).to(model.device)
        return distribution(model, model.decode(prompts.tokens, prompts.positions, attends)[lasts])

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        self._contexts = [self._contexts[row] for row in hypotheses.tolist()]
        if (rows := self._beam_mask.select(hypotheses, sentences)) is not None:
            for past in self._caches:
                past.select(rows)
