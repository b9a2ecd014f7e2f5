"""Runs the decoder one token at a time."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from seqsmith.config import DecodingSettings
from seqsmith.inference.cache import BeamMask, CrossAttentionCache, KVCache, Padding
from seqsmith.model.packed import Packed, to_device
from seqsmith.model.transformer import Transformer
from seqsmith.utils.sequences import Ids


class Decoder(Protocol):
    """What a search needs from a model. It starts with one hypothesis for each sentence."""

    def advance(self, tokens: Tensor | None) -> Tensor:
        """Give each hypothesis its next token, or at first none. Returns [hypotheses, vocabulary] log-probabilities."""

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        """Go on with these hypotheses, equally many for each sentence, and if given only these sentences.

        Neither method may wait for the device, except this one when it is given `sentences`.
        """


def distribution(model: Transformer, hidden: Tensor) -> Tensor:
    """Return log-probabilities in the logits' own type, where a likely token's is rounded less than its logit."""
    return functional.linear(hidden, *model.output_layer(hidden.dtype)).log_softmax(-1)


def right_aligned(sequences: Sequence[Ids], filler: int, width: int, device: torch.device) -> Tensor:
    """Return a row of `width` tokens for each sequence, with `filler` before it."""
    rows = np.full((len(sequences), width), filler, dtype=np.int64)
    for row, sequence in zip(rows, sequences, strict=True):
        row[width - len(sequence) :] = sequence
    return to_device(rows, device)


class ModelDecoder(ABC):
    model: Transformer

    @abstractmethod
    def hidden(self, tokens: Tensor | None) -> Tensor:
        """Do `advance` as far as the output layer's input."""

    @abstractmethod
    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None: ...

    def advance(self, tokens: Tensor | None) -> Tensor:
        return distribution(self.model, self.hidden(tokens))

    def penalised(self, settings: DecodingSettings, contexts: Sequence[Ids]) -> Decoder:
        """Return this decoder under any repetition penalty. A context is the start tokens and any prompt."""
        penalty = settings.repetition_penalty
        return _RepetitionPenalty(self, penalty, settings.beam > 1, contexts) if penalty and penalty != 1 else self


class _RepetitionPenalty:
    """Lowers the scores of a hypothesis's own tokens. As in transformers, a beam's scores are log-probabilities."""

    def __init__(self, decoder: ModelDecoder, penalty: float, beam: bool, contexts: Sequence[Ids]) -> None:
        self._decoder, self._penalty, self._beam = decoder, penalty, beam
        rows = right_aligned(contexts, -1, max(map(len, contexts)), decoder.model.device)
        self._seen = torch.where(rows < 0, rows[:, -1:], rows)  # A short context is filled with one of its own tokens.

    def advance(self, tokens: Tensor | None) -> Tensor:
        if tokens is not None:
            self._seen = torch.cat([self._seen, tokens[:, None]], dim=1)
        hidden = self._decoder.hidden(tokens)
        scores = functional.linear(hidden, *self._decoder.model.output_layer(hidden.dtype))
        scores = scores.log_softmax(-1) if self._beam else scores
        own = scores.gather(1, self._seen)
        scores.scatter_(1, self._seen, torch.where(own < 0, own * self._penalty, own / self._penalty))
        return scores if self._beam else scores.log_softmax(-1)

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        self._seen = self._seen[hypotheses]
        self._decoder.select(hypotheses, sentences)


class AnyStop:
    """Lets a search that knows only the first of several end tokens stop wherever the model would write any of them."""

    def __init__(self, decoder: Decoder, stops: Sequence[int], device: torch.device) -> None:
        self._decoder, self._stop, self._stops = decoder, stops[0], to_device(torch.tensor(stops), device)

    def advance(self, tokens: Tensor | None) -> Tensor:
        log_probs = self._decoder.advance(tokens)
        if len(self._stops) > 1:
            likeliest = log_probs.index_select(1, self._stops).amax(1)
            log_probs.index_fill_(1, self._stops, -torch.inf)[:, self._stop] = likeliest
        return log_probs

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        self._decoder.select(hypotheses, sentences)


class SourceDecoder(ModelDecoder):
    """Decodes with an encoder-decoder. `start` has the tokens that the decoder is given first."""

    def __init__(self, model: Transformer, sources: Sequence[Ids], start: Sequence[int]) -> None:
        source = Packed.of(sources, model.device)
        padding = Padding(source, model)
        self.model, self._position = model, 0
        self._start = [source.tokens.new_full((len(sources),), token) for token in start]
        self._memory: Tensor | None = model.encode(source)
        self._beam_mask = BeamMask(model, len(sources))
        self._caches = [(KVCache(self._beam_mask), CrossAttentionCache(padding)) for _ in model.decoder.blocks]

    def hidden(self, tokens: Tensor | None) -> Tensor:
        for fed in self._start if tokens is None else [tokens]:
            self._beam_mask.advance()
            hidden = self.model.decode(fed, fed.new_full((1,), self._position), self._caches, self._memory)
            self._memory, self._position = None, self._position + 1
        return hidden

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        rows = self._beam_mask.select(hypotheses, sentences)
        for past, source in self._caches:
            if rows is not None:
                past.select(rows)
            if sentences is not None:
                source.select(sentences)


class PromptDecoder(ModelDecoder):
    """Decodes with a language model. A hypothesis that outgrows `window` starts again from its latter half."""

    def __init__(self, model: Transformer, prompts: Sequence[list[int]], window: int) -> None:
        self.model, self._window = model, window
        self._lengths = np.array([len(prompt) for prompt in prompts])  # the same for all hypotheses of a sentence
        self._contexts = right_aligned(prompts, 0, self._lengths.max(), model.device)
        self._positions = self._contexts.new_empty(0)  # that of each hypothesis's last token
        self._beam_mask = BeamMask(model, len(prompts))
        self._caches = [KVCache(self._beam_mask) for _ in model.decoder.blocks]

    def hidden(self, tokens: Tensor | None) -> Tensor:
        if tokens is not None:
            self._contexts = torch.cat([self._contexts[:, -self._window :], tokens[:, None]], dim=1)
            self._lengths += 1
        if tokens is None or self._lengths.max() > self._window:
            return self._read_contexts()
        self._positions += 1
        self._beam_mask.advance()
        attends = [(past, None) for past in self._caches]
        return self.model.decode(tokens, self._positions, attends)

    def _read_contexts(self) -> Tensor:
        """Fill the caches from the whole contexts, and return the hidden state of each one's last token."""
        model, (rows, width) = self.model, self._contexts.shape
        self._lengths[self._lengths > self._window] = self._window // 2
        lengths = self._lengths.repeat(rows // len(self._lengths))
        # Only the device knows the tokens, so the host packs their places in `_contexts`.
        ends = width * np.arange(1, rows + 1)
        places = Packed.of(list(map(np.arange, ends - lengths, ends)), model.device)
        prompts = replace(places, tokens=self._contexts.flatten()[places.tokens])
        attend, padding = model.plan_attention(prompts, prompts, causal=True), Padding(prompts, model)
        self._beam_mask.restart(padding)
        attends = [(past.recording(attend, padding), None) for past in self._caches]
        lasts = to_device(lengths.cumsum() - 1, model.device)
        self._positions = prompts.positions[lasts]
        return model.decode(prompts.tokens, prompts.positions, attends)[lasts]

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        self._contexts, self._positions = self._contexts[hypotheses], self._positions[hypotheses]
        if sentences is not None:
            self._lengths = self._lengths[sentences.tolist()]
        if (rows := self._beam_mask.select(hypotheses, sentences)) is not None:
            for past in self._caches:
                past.select(rows)
