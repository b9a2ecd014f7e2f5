"""Continues prompts: greedily, with a beam, or by sampling."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from seqsmith.config import DecodingSettings
from seqsmith.config.checks import check_decoding
from seqsmith.inference.constraints import banned_sequences, make_forbid
from seqsmith.inference.decoder import PromptDecoder
from seqsmith.inference.search import Sample, Search, banned_tokens, beam_search, top_k
from seqsmith.model.batching import in_batches
from seqsmith.model.packed import to_device
from seqsmith.model.transformer import Transformer
from seqsmith.tasks.base import Task

_BATCH_TOKENS = 32_768  # cached, over all hypotheses


def sampler(settings: DecodingSettings, uniforms: Tensor) -> Sample:
    """Sample by temperature, top-k and top-p. `uniforms` is [sentences, steps], so no draw depends on the batch."""

    def sample(following: Tensor, sentences: Tensor, step: int) -> tuple[Tensor, Tensor]:
        values, tokens = following, torch.arange(following.shape[1], device=following.device).expand_as(following)
        if settings.top_k:
            values, tokens = top_k(following, settings.top_k)
        elif settings.top_p:
            values, tokens = following.sort(descending=True)
        shares = (values / (settings.temperature or 1)).softmax(-1)
        if settings.top_p:
            shares.masked_fill_(shares.cumsum(-1) - shares >= settings.top_p, 0)
        bounds = shares.cumsum(-1)
        # The draw is above 0 and at most the total, so it never lands on a token whose share is 0.
        places = torch.searchsorted(bounds, (1 - uniforms[sentences, step, None]) * bounds[:, -1:])
        places.clamp_(max=bounds.shape[1] - 1)  # in case of NaN, which the search then reports
        return values.gather(1, places), tokens.gather(1, places)

    return sample


def generate(
    model: Transformer, task: Task, prompts: Sequence[str], settings: DecodingSettings, seeds: Sequence[Sequence[int]]
) -> list[str]:
    """Return each prompt with its continuation. If a prompt is too long for the model, the model sees its end."""
    vocab, window, stop = task.vocab, task.settings.max_length, task.format.stop
    check_decoding(settings)
    banned, new = banned_tokens(vocab, model.device, one_line=False), settings.max_new_tokens
    search = Search(stop, banned, settings.beam, settings.length_penalty, may_be_empty=True, free_cut=True)
    sequences = banned_sequences(settings, vocab)
    encoded = list(map(task.format.prompt, vocab.encode(prompts)))
    # A prompt that must be cut is cut short enough for its continuation to fit.
    contexts = [tokens if len(tokens) <= window else tokens[-max(window // 2, window - new) :] for tokens in encoded]

    def work(indices: list[int]) -> list[list[int]]:
        draws = [np.random.default_rng(seeds[index]).random(new + 1, dtype=np.float32) for index in indices]
        sample = sampler(settings, to_device(np.stack(draws), model.device)) if settings.samples else None
        whole = [encoded[index] for index in indices]
        decoder = PromptDecoder(model, [contexts[index] for index in indices], window).penalised(settings, whole)
        forbid = make_forbid(settings, sequences, stop, whole, model.device)
        return [ranked[0].tokens for ranked in beam_search(decoder, [new] * len(indices), search, sample, forbid)]

    sizes = [min(len(context) + new, window) * settings.beam for context in contexts]
    continuations = vocab.decode_after(
        in_batches(work, range(len(prompts)), sizes, _BATCH_TOKENS, model, settings.beam)
    )
    return [(prompt + continuation).strip() for prompt, continuation in zip(prompts, continuations, strict=True)]
