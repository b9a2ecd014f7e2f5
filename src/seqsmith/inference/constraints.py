"""The decoding settings that forbid tokens: a minimum length, no repeated n-grams, and banned pieces."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from seqsmith.config import DecodingSettings
from seqsmith.inference.decoder import right_aligned
from seqsmith.inference.search import Forbid
from seqsmith.model.packed import to_device
from seqsmith.utils import log
from seqsmith.vocab import Vocabulary

_NO_TOKEN = -1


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


def make_forbid(
    settings: DecodingSettings, banned: list[list[int]], eos: int, contexts: Sequence[list[int]], device: torch.device
) -> Forbid | None:
    """Return the search's `forbid` function, or None if it needs none. A context is the start tokens and any prompt."""
    size = settings.no_repeat_ngram_size
    if not (size or banned or settings.min_length or settings.min_new_tokens):
        return None
    fewest = to_device(torch.tensor([settings.fewest_new_tokens(len(context)) for context in contexts]), device)
    # There is a table for each length of banned sequence, with a column for each sequence.
    tables = [
        to_device(torch.tensor(list(some)).T.contiguous(), device) for _, some in groupby(sorted(banned, key=len), len)
    ]
    padded = right_aligned(contexts, _NO_TOKEN, max([*map(len, contexts), *map(len, banned)]), device)

    def forbid(log_probs: Tensor, sentences: Tensor, written: Tensor) -> None:
        text = torch.cat([padded[sentences], written], dim=1)
        found = [torch.where(fewest[sentences, None] > written.shape[1], eos, _NO_TOKEN)]
        found += [_completions(text, table) for table in tables]
        if size and text.shape[1] > size:
            # An n-gram counts only if a token precedes it, because the start token may be the same as the end token.
            ngrams = text[:, 1:].unfold(1, size, 1).mT
            found.append(_completions(text, ngrams).masked_fill_(text[:, :-size] == _NO_TOKEN, _NO_TOKEN))
        tokens = torch.cat(found, dim=1)
        # Leaving out the entries without a token would wait for the device. They point at EOS, which is then restored.
        ending = log_probs[:, eos].masked_fill((tokens == eos).any(1), -torch.inf)
        starts = torch.arange(0, log_probs.numel(), log_probs.shape[1], device=device)
        cells = tokens.masked_fill_(tokens == _NO_TOKEN, eos) + starts[:, None]
        log_probs.view(-1).index_fill_(0, cells.flatten(), -torch.inf)  # A CPU's scatter would copy bf16 to fp32.
        log_probs[:, eos] = ending

    return forbid


def _completions(text: Tensor, sequences: Tensor) -> Tensor:
    """Return [rows, count]: the last token of each sequence, if the row's text ends with all of its other tokens.

    `sequences` is [length, count], or [rows, length, count] if each row has its own.
    """
    tail = text[:, text.shape[1] - sequences.shape[-2] + 1 :, None]
    return torch.where((tail == sequences[..., :-1, :]).all(1), sequences[..., -1, :], _NO_TOKEN)
