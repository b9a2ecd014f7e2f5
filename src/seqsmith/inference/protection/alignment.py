"""Finds the words of a translation that stand for a part of its source, with any model.

The translation is scored with and without that part. The words that lose most of their probability are its own.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from seqsmith.model.batching import in_batches
from seqsmith.model.packed import Batch
from seqsmith.model.transformer import Transformer
from seqsmith.tasks.base import Task
from seqsmith.text.slots import WORD
from seqsmith.utils.sequences import Example, starts_of

Losses = NDArray[np.float64]  # for each word of a translation, in nats

_BATCH_TOKENS = 4096
_MOST_LOSS = 8.0  # Beyond this a word is simply not expected, and a long one would outweigh all others.


def word_losses(model: Transformer, task: Task, questions: Sequence[tuple[str, str, str]]) -> list[Losses]:
    """Each question is a source, that source without some part, and the translation."""

    def work(batch: list[Example]) -> list[Losses]:
        values = model.log_probabilities(Batch.of(batch, model.device))[0].cpu().numpy()
        return np.split(values, np.cumsum([len(example.labels) for example in batch])[:-1])

    pairs = list(dict.fromkeys((source, target) for *sources, target in questions for source in sources))
    sides = [[side[: task.position_room] for side in pair] for pair in task.encode(pairs)]
    examples = [task.scored(pair)[0] for pair in sides]
    scores = dict(
        zip(pairs, in_batches(work, examples, [one.length for one in examples], _BATCH_TOKENS, model), strict=True)
    )
    tokens = {target: pair[1] for (_, target), pair in zip(pairs, sides, strict=True)}

    def losses(whole: str, partial: str, target: str) -> Losses:
        # Tokens are matched with words by counting bytes other than spaces, which each vocabulary marks in its own way.
        sizes = np.array([len(task.vocab.surfaces[token].replace(b" ", b"")) for token in tokens[target]], dtype=int)
        bounds = np.cumsum([len(part.replace(" ", "").encode()) for part in WORD.split(target)])
        change = (scores[whole, target] - scores[partial, target])[: len(sizes)]
        parts = np.bincount(bounds.searchsorted(starts_of(sizes), side="right"), change, len(bounds))
        return parts[1 : len(bounds) : 2].clip(0, _MOST_LOSS)

    return [losses(*question) for question in questions]


def weighed(losses: Losses, free: NDArray[np.bool_], expected: float) -> Losses:
    """Favour the words near the `expected` place, from 0 to 1, and rule out those that are not `free`."""
    distances = np.abs((np.arange(len(losses)) + 0.5) / len(losses) - expected)
    return np.where(free, (losses + 0.1) * (1 - 0.6 * distances), -np.inf)


def best_run(without: Losses, alone: Losses, length: int) -> tuple[int, int]:
    """Return the first and the last word of the translation of a part that has `length` words.

    Its words have high losses `without` it, and low ones when the part is `alone`. The constants were chosen on
    Multi30k's validation set.
    """
    worth = without / without.max() - 0.6 * alone / _MOST_LOSS
    runs = (
        (first, last) for first in range(len(worth)) for last in range(first, min(len(worth), first + 2 * length + 1))
    )
    return max(runs, key=lambda run: worth[run[0] : run[1] + 1].sum() - 0.8 * max(0, run[1] + 1 - run[0] - length))
