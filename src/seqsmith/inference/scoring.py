"""The probability that a model gives to known labels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from seqsmith.data.example import Example
from seqsmith.inference.batching import in_batches
from seqsmith.model.packed import Batch
from seqsmith.model.transformer import Transformer

_BATCH_TOKENS = 4096


class Scored(NamedTuple):
    log_probability: float  # in nats, summed over the labels
    labels: int
    correct: int  # labels that were the model's first choice


def score_examples(model: Transformer, examples: Sequence[Example]) -> list[Scored]:
    def work(batch: list[Example]) -> list[Scored]:
        values, correct = model.log_probabilities(Batch.of(batch, model.device))
        counts = np.array([len(example.labels) for example in batch])
        owners = np.arange(len(batch)).repeat(counts)
        sums = np.bincount(owners, values.cpu().numpy(), len(batch))
        hits = np.bincount(owners[correct.cpu().numpy()], minlength=len(batch))
        return list(map(Scored, sums.tolist(), counts.tolist(), hits.tolist()))

    return in_batches(work, examples, [example.length for example in examples], _BATCH_TOKENS, model.device)
