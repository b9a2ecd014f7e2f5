"""Continues prompts, or answers them: greedily, with a beam, or by sampling."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from seqsmith.config import DecodingSettings
from seqsmith.config.checks import check_decoding
from seqsmith.data.transforms import Translation
from seqsmith.inference.constraints import banned_sequences, make_forbid
from seqsmith.inference.decoder import AnyStop, PromptDecoder
from seqsmith.inference.search import Hypothesis, Sample, Search, banned_tokens, beam_search, top_k
from seqsmith.model.batching import in_batches
from seqsmith.model.packed import to_device
from seqsmith.model.transformer import Transformer
from seqsmith.tasks.base import Task
from seqsmith.tasks.chat_template import chat_template
from seqsmith.text.conversations import Conversation
from seqsmith.utils import UserError

_BATCH_TOKENS = 32_768  # cached, over all hypotheses

Seeds = Sequence[Sequence[int]]  # one for each prompt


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


def _window(task: Task) -> int:
    """Return the most tokens that the model can take at once."""
    return max(task.settings.max_length, task.settings.model.context_length or 0)


def _continue(
    model: Transformer,
    task: Task,
    prompts: Sequence[list[int]],
    limits: Sequence[int],
    stops: Sequence[int],
    settings: DecodingSettings,
    seeds: Seeds,
) -> list[Hypothesis]:
    """Return the best continuation of each prompt. If a prompt is too long for the model, the model sees its end."""
    check_decoding(settings)
    window, new, device = _window(task), settings.max_new_tokens, model.device
    banned, sequences = banned_tokens(task.vocab, device, False, stops[0]), banned_sequences(settings, task.vocab)
    search = Search(stops[0], banned, settings.beam, settings.length_penalty, may_be_empty=True, free_cut=True)
    # A prompt that must be cut is cut short enough for its continuation to fit.
    contexts = [tokens if len(tokens) <= window else tokens[-max(window // 2, window - new) :] for tokens in prompts]

    def work(indices: list[int]) -> list[Hypothesis]:
        draws = [np.random.default_rng(seeds[index]).random(new + 1, dtype=np.float32) for index in indices]
        sample = sampler(settings, to_device(np.stack(draws), device)) if settings.samples else None
        whole = [prompts[index] for index in indices]
        decoder = PromptDecoder(model, [contexts[index] for index in indices], window).penalised(settings, whole)
        forbid = make_forbid(settings, sequences, stops[0], whole, device)
        found = beam_search(
            AnyStop(decoder, stops, device), [limits[index] for index in indices], search, sample, forbid
        )
        return [ranked[0] for ranked in found]

    sizes = [min(len(context) + new, window) * settings.beam for context in contexts]
    return in_batches(work, range(len(prompts)), sizes, _BATCH_TOKENS, model, settings.beam)


def generate(
    model: Transformer, task: Task, prompts: Sequence[str], settings: DecodingSettings, seeds: Seeds
) -> list[str]:
    """Return each prompt with its continuation."""
    encoded = [task.format.prompt(tokens) or [task.vocab.bos] for tokens in task.vocab.encode(prompts)]
    found = _continue(
        model, task, encoded, [settings.max_new_tokens] * len(prompts), task.format.stops, settings, seeds
    )
    continuations = task.vocab.decode_after([one.tokens for one in found])
    return [(prompt + continuation).strip() for prompt, continuation in zip(prompts, continuations, strict=True)]


def answer(
    model: Transformer, task: Task, questions: Sequence[Conversation], settings: DecodingSettings, seeds: Seeds
) -> list[Translation]:
    """Return the answer to each conversation, which the model's chat template frames. An empty one has none."""
    template, window = chat_template(task.settings.model.chat_template, task.vocab), _window(task)
    asked = [n for n, one in enumerate(questions) if one["messages"] and one["messages"][-1]["content"]]
    prompts = template.prompts([questions[number] for number in asked])
    if (longest := max(map(len, prompts), default=0)) >= window:  # Cutting it would cut the template's markers too.
        raise UserError(f"a prompt has {longest:,} tokens, and this model takes {window:,} with the answer")
    limits = [min(settings.max_new_tokens, window - len(tokens)) for tokens in prompts]
    stops = task.format.ending_with(template.stop).stops
    found = _continue(model, task, prompts, limits, stops, settings, [seeds[number] for number in asked])
    texts = task.vocab.decode_after([one.tokens for one in found])
    answers = {
        n: Translation(text.strip(), one.score, one.cut) for n, text, one in zip(asked, texts, found, strict=True)
    }
    return [answers.get(number, Translation("", 0.0)) for number in range(len(questions))]
