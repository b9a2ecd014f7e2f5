"""The likeliest tokens for each mask, from a masked language model."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from seqsmith.inference.decoder import distribution
from seqsmith.inference.search import banned_tokens, top_k
from seqsmith.model.batching import in_batches
from seqsmith.model.packed import Batch
from seqsmith.model.transformer import Transformer
from seqsmith.tasks.base import Task
from seqsmith.utils.sequences import Example

_BATCH_TOKENS = 4096


class Candidate(NamedTuple):
    text: str  # with a space before it if the token begins a word that is written with one
    probability: float


def candidates(
    model: Transformer, task: Task, lines: Sequence[list[str]], mask: int, count: int
) -> list[list[list[Candidate]]]:
    """Return the `count` likeliest tokens for each mask of each line. A line is given as the texts around its masks."""
    vocab = task.vocab
    banned = torch.cat([banned_tokens(vocab, model.device, True), torch.tensor([vocab.eos, mask], device=model.device)])
    windows = [_windows(parts, task, mask) for parts in lines]

    def work(batch: list[Example]) -> list[list[list[Candidate]]]:
        packed = Batch.of(batch, model.device)
        table = distribution(model, model.hidden(packed))[: len(packed.labels)].index_fill_(1, banned, -torch.inf)
        values, tokens = top_k(table, min(count, vocab.size - len(set(banned.tolist()))))
        ranked = (
            list(map(Candidate, vocab.decode_after([[token] for token in row]), shares))
            for row, shares in zip(tokens.tolist(), values.float().exp().tolist(), strict=True)
        )
        return [[next(ranked) for _ in example.labels] for example in batch]

    flat = [example for some in windows for example in some]
    most_masks = max((len(example.labels) for example in flat), default=1)
    found = iter(in_batches(work, flat, [example.length for example in flat], _BATCH_TOKENS, model, most_masks))
    return [[ranked for _ in some for ranked in next(found)] for some in windows]


def _windows(parts: list[str], task: Task, mask: int) -> list[Example]:
    """Cut a long line into windows, so that each mask lies in the middle half of one where that is possible."""
    vocab, room = task.vocab, task.room
    tokens, places = vocab.encode([parts[0].rstrip()])[0], []
    for part in parts[1:]:
        places.append(len(tokens))
        tokens += [mask, *vocab.encode_after(part.rstrip())]
    stride, groups = max(1, room // 2), dict[int, list[int]]()
    for place in places:
        start = max(0, min(place // stride * stride - stride // 2, len(tokens) - room))
        groups.setdefault(start, []).append(place - start + len(task.format.source_prefix))
    return [
        Example(None, task.format.source(tokens[start : start + room]), [mask] * len(rows), np.array(rows))
        for start, rows in groups.items()
    ]
