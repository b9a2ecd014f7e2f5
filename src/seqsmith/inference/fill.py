"""Restores masked spans with a denoising model, which is held to the text around them.

Left to itself the model would write the whole line again, and might reword or reorder what was given.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqsmith.config import DecodingSettings
from seqsmith.inference.decoder import Decoder, SourceDecoder
from seqsmith.inference.search import Search, banned_tokens, beam_search
from seqsmith.model.batching import in_batches
from seqsmith.model.packed import to_device
from seqsmith.model.transformer import Transformer
from seqsmith.tasks.base import Task
from seqsmith.utils.sequences import concatenate, starts_of
from seqsmith.vocab import Vocabulary

_BATCH_TOKENS = 16_384
_GAP = -1


class _Template(NamedTuple):
    """The tokens that must be written, ending in EOS, with _GAP wherever 1 to `longest` others may go."""

    tokens: list[int]
    longest: int
    shared: list[bool]  # for each mask, whether it has no gap of its own

    def spans(self, output: list[int]) -> list[list[int]]:
        """Return what the output has for each mask. A gap ends where the token that follows it is first written."""
        spans, start, output = [], 0, [*output, self.tokens[-1]]
        for token, following in pairwise(self.tokens):
            end = start + 1
            if token == _GAP:
                end = output.index(following, end)
                spans.append(output[start:end])
            start = end
        found = iter(spans)
        return [[] if shared else next(found) for shared in self.shared]


class _HeldToTemplates:
    """A decoder that gives no probability to tokens which the templates rule out.

    A hypothesis's state is its place in the joined templates, and how many tokens it has put in the gap there.
    """

    def __init__(self, decoder: Decoder, templates: list[_Template], banned: Tensor) -> None:
        self._decoder, self._banned = decoder, banned
        tokens, lengths = concatenate([template.tokens for template in templates])
        is_gap = tokens == _GAP
        given = np.arange(len(tokens)) + is_gap
        room = is_gap * np.repeat([template.longest for template in templates], lengths)
        onward = np.minimum(given + 1, (lengths.cumsum() - 1).repeat(lengths))
        # For each place: the template's next token, how many others may come before it, and the place after it.
        self._table = to_device(np.stack([tokens[given], room, onward], axis=1), banned.device)
        self._place = to_device(starts_of(lengths), banned.device)
        self._filled = torch.zeros_like(self._place)

    def advance(self, tokens: Tensor | None) -> Tensor:
        if tokens is not None:
            given, room, onward = self._table[self._place].unbind(1)
            in_gap = (room > 0) & ((self._filled == 0) | (tokens != given))
            self._place, self._filled = torch.where(in_gap, self._place, onward), (self._filled + 1) * in_gap
        following = self._decoder.advance(tokens)
        given, room, _ = self._table[self._place].split(1, dim=1)
        held, begun = self._filled[:, None] >= room, self._filled[:, None] > 0
        gains = following.gather(1, given)
        following.index_fill_(1, self._banned, -torch.inf).masked_fill_(held, -torch.inf)
        return following.scatter_(1, given, torch.where(begun | held, gains, following.gather(1, given)))

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        self._decoder.select(hypotheses, sentences)
        self._place, self._filled = self._place[hypotheses], self._filled[hypotheses]


def infill(
    model: Transformer, task: Task, lines: Sequence[list[str]], mask: int, settings: DecodingSettings
) -> list[list[str]]:
    """Return the text for each mask of each line. A line is given as the texts around its masks."""
    vocab, start, stop = task.vocab, task.format.prompt([]), task.format.stop
    extra = torch.tensor([stop, mask], device=model.device)
    banned = torch.cat([banned_tokens(vocab, model.device, one_line=True), extra])
    search = Search(stop, banned[:0], settings.beam, settings.length_penalty)
    window = task.settings.max_length + 1 - len(start)
    templates = [_templates(parts, vocab, stop, window, settings.max_new_tokens) for parts in lines]

    def work(batch: list[_Template]) -> list[list[str]]:
        sources = [task.format.source(mask if token == _GAP else token for token in one.tokens[:-1]) for one in batch]
        decoder = _HeldToTemplates(SourceDecoder(model, sources, start), batch, banned)
        found = beam_search(decoder, [window - 1] * len(batch), search)
        return [vocab.decode_after(one.spans(ranked[0].tokens)) for one, ranked in zip(batch, found, strict=True)]

    flat = [template for some in templates for template in some]
    sizes = [(len(template.tokens) + 16) * settings.beam for template in flat]
    filled = iter(in_batches(work, flat, sizes, _BATCH_TOKENS, model, settings.beam))
    return [[span for _ in some for span in next(filled)] for some in templates]


def _templates(parts: list[str], vocab: Vocabulary, stop: int, window: int, longest: int) -> list[_Template]:
    """Return a template for each stretch of the line with a mask. Its spans get a quarter of the window."""
    (tokens,) = vocab.encode([parts[0].rstrip()])
    for part in parts[1:]:
        tokens += [_GAP, *vocab.encode_after(part.rstrip())]
    size, templates = max(1, (window - 2) * 3 // 4), []
    count = -(-len(tokens) // size)
    for start, end in pairwise(len(tokens) * index // max(1, count) for index in range(count + 1)):
        stretch = tokens[start:end]
        # Masks with no token between them share one span, which the first gets.
        shared = [before == _GAP for before, token in pairwise([stop, *stretch]) if token == _GAP]
        stretch = [token for before, token in pairwise([stop, *stretch]) if not before == token == _GAP]
        if gaps := stretch.count(_GAP):
            space = (window - 1 - len(stretch) + gaps) // gaps
            templates.append(_Template([*stretch, stop], min(longest, space), shared))
    return templates
