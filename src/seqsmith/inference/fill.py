"""Restores masked spans with a denoising model, which is held to the text around them.

Left to itself the model would write the whole line again, and might reword or reorder what was given.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from seqsmith.config import DecodingSettings
from seqsmith.inference.decoder import Decoder, SourceDecoder
from seqsmith.inference.search import Search, banned_tokens, beam_search
from seqsmith.model.batching import in_batches
from seqsmith.model.transformer import Transformer
from seqsmith.tasks.base import Task
from seqsmith.vocab import Vocabulary

_BATCH_TOKENS = 16_384
_GAP = -1


class _Template(NamedTuple):
    """The tokens that must be written, ending in EOS, with _GAP wherever 1 to `longest` others may go.

    A hypothesis's state is its place in the template, and how many tokens it has put in the gap there.
    """

    tokens: list[int]
    longest: int
    shared: list[bool]  # for each mask, whether it has no gap of its own

    def allowed(self, place: int, filled: int) -> tuple[int, bool]:
        """Return the next token of the template, and whether other tokens are allowed too."""
        if self.tokens[place] != _GAP:
            return self.tokens[place], False
        return self.tokens[place + 1], filled < self.longest

    def after(self, place: int, filled: int, token: int) -> tuple[int, int]:
        if self.tokens[place] == _GAP:
            if not filled or token != self.tokens[place + 1]:
                return place, filled + 1
            place += 1
        return min(place + 1, len(self.tokens) - 1), 0

    def spans(self, output: list[int]) -> list[list[int]]:
        spans: list[list[int]] = []
        state = 0, 0
        for token in output:
            state = self.after(*state, token)
            if state[1] == 1:
                spans.append([])
            if state[1]:
                spans[-1].append(token)
        found = iter(spans)
        return [[] if shared else next(found) for shared in self.shared]


class _HeldToTemplates:
    """A decoder that gives no probability to tokens which the templates rule out."""

    def __init__(self, decoder: Decoder, templates: list[_Template], banned: Tensor) -> None:
        self._decoder, self._banned = decoder, banned
        self._rows = [(template, (0, 0)) for template in templates]

    def advance(self, tokens: Tensor | None) -> Tensor:
        if tokens is not None:
            steps = zip(self._rows, tokens.tolist(), strict=True)
            self._rows = [(template, template.after(*state, token)) for (template, state), token in steps]
        following = self._decoder.advance(tokens)
        choices = [(*template.allowed(*state), state[1] > 0) for template, state in self._rows]
        given, free, begun = (
            torch.tensor(column, device=following.device)[:, None] for column in zip(*choices, strict=True)
        )
        gains = following.gather(1, given)
        following.index_fill_(1, self._banned, -torch.inf).masked_fill_(~free, -torch.inf)
        return following.scatter_(1, given, torch.where(begun | ~free, gains, following.gather(1, given)))

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        self._decoder.select(hypotheses, sentences)
        self._rows = [self._rows[row] for row in hypotheses.tolist()]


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
    filled = iter(in_batches(work, flat, sizes, _BATCH_TOKENS, model.device))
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
