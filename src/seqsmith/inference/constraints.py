"""The decoding settings that forbid tokens: a minimum length, no repeated n-grams, and banned pieces."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from seqsmith.config import DecodingSettings
from seqsmith.inference.decoder import right_aligned
from seqsmith.inference.search import Forbid
from seqsmith.model.packed import to_device
from seqsmith.utils import log
from seqsmith.vocab import Vocabulary

_NO_TOKEN = -1

# Takes [rows, length] tokens, with _NO_TOKEN before a short text. Returns tokens that each row forbids, or _NO_TOKEN.
_Rule = Callable[[Tensor], Tensor]


def banned_sequences(settings: DecodingSettings, vocab: Vocabulary) -> list[list[int]]:
    """Return `banned_pieces` as token ids. The end token alone is never banned, because every output needs it."""
    sequences = []
    for entry in settings.banned_pieces:
        pieces = entry.split() if vocab.find(entry) is None else [entry]
        tokens = [token for token in map(vocab.find, pieces) if token is not None]
        if len(tokens) < len(pieces):
            log.warning(f"--banned-pieces {entry!r} has no effect, because it is not made of the vocabulary's pieces")
        elif tokens not in ([], [vocab.eos]):
            sequences.append(tokens)
    return sequences


def _repeats(size: int, text: Tensor) -> Tensor:
    """Return the tokens that would repeat an n-gram of this size."""
    if text.shape[1] <= size:
        return text[:, :0]
    # An n-gram counts only if a token precedes it, because the start token may be the same as the end token.
    ngrams, counts = text[:, 1:].unfold(1, size, 1), text[:, :-size] != _NO_TOKEN
    matches = (ngrams[:, :, :-1] == ngrams[:, -1:, 1:]).all(2)
    return torch.where(matches & counts, ngrams[:, :, -1], _NO_TOKEN)


def _completions(runs: list[list[int]], device: torch.device) -> _Rule:
    """Return the rule that finds the tokens which would complete one of these runs of two or more tokens."""
    longest = max(map(len, runs))
    # The runs are sorted by their last token but one, so that a text is compared with only a few of a long list.
    table = right_aligned(sorted(runs, key=lambda run: run[-2]), _NO_TOKEN, longest, device)
    keys = table[:, -2].contiguous()
    offsets = torch.arange(max(Counter(run[-2] for run in runs).values()), device=device)

    def rule(text: Tensor) -> Tensor:
        places = torch.searchsorted(keys, text[:, -1:].contiguous()) + offsets
        beginnings, lasts = table[places.clamp_(max=len(runs) - 1)].split([longest - 1, 1], dim=2)
        matches = ((beginnings == text[:, None, 1 - longest :]) | (beginnings == _NO_TOKEN)).all(2)
        return torch.where(matches, lasts[:, :, 0], _NO_TOKEN)

    return rule


def make_forbid(
    settings: DecodingSettings, banned: list[list[int]], eos: int, contexts: Sequence[list[int]], device: torch.device
) -> Forbid | None:
    """Return the search's `forbid` function, or None if it needs none. A context is the start tokens and any prompt."""
    size = settings.no_repeat_ngram_size
    if not (size or banned or settings.min_length or settings.min_new_tokens):
        return None
    fewest = [settings.fewest_new_tokens(len(context)) for context in contexts]
    minimum, highest_minimum = to_device(torch.tensor(fewest), device), max(fewest)
    singles = to_device(torch.tensor([run[0] for run in banned if len(run) == 1], dtype=torch.long), device)
    padded = right_aligned(contexts, _NO_TOKEN, max(map(len, [*contexts, *banned])), device)
    rules: list[_Rule] = [partial(_repeats, size)] if size else []
    if runs := [run for run in banned if len(run) > 1]:
        rules.append(_completions(runs, device))

    def forbid(log_probs: Tensor, sentences: Tensor, written: Tensor) -> None:
        log_probs.index_fill_(1, singles, -torch.inf)
        if written.shape[1] < highest_minimum:
            log_probs[:, eos].masked_fill_(minimum[sentences] > written.shape[1], -torch.inf)
        if rules:
            text = torch.cat([padded.index_select(0, sentences), written], dim=1)
            _rule_out(log_probs, torch.cat([rule(text) for rule in rules], dim=1), eos)

    return forbid


def _rule_out(log_probs: Tensor, tokens: Tensor, eos: int) -> None:
    """Give each row's `tokens` no probability."""
    # Leaving out the entries of _NO_TOKEN would wait for the device. They point at EOS, which is then restored.
    ending = log_probs[:, eos].masked_fill((tokens == eos).any(1), -torch.inf)
    starts = torch.arange(0, log_probs.numel(), log_probs.shape[1], device=tokens.device)
    cells = tokens.masked_fill_(tokens == _NO_TOKEN, eos) + starts[:, None]
    log_probs.view(-1).index_fill_(0, cells.flatten(), -torch.inf)  # A CPU's scatter would copy bf16 to fp32.
    log_probs[:, eos] = ending
