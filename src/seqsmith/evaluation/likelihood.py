"""The likelihood that a model gives to known text, and the loss, accuracy and bits per byte that follow from it."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from seqsmith.data.readers.record import Record
from seqsmith.model.batching import in_batches
from seqsmith.model.packed import Batch
from seqsmith.model.transformer import Transformer
from seqsmith.tasks.base import Task
from seqsmith.utils import UserError
from seqsmith.utils.sequences import Example
from seqsmith.vocab import Vocabulary

MAX_SCORED_TOKENS = 4096  # on a side of a pair, unless the model was trained on more
_EXAMPLES_AT_ONCE = 10_000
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

    return in_batches(work, examples, [example.length for example in examples], _BATCH_TOKENS, model)


def likelihood(task: Task, records: Sequence[Record], scored: Sequence[Scored]) -> dict[str, float]:
    """Return the metrics. The loss is in nats per label. Bytes count line ends, but no subword marks."""
    total, labels, correct = _summed(scored)
    if not labels:
        raise UserError("there is no text to evaluate")
    loss, targets = -total / labels, [record.texts[-1] for record in records]
    scores = {"loss": loss, "perplexity": math.exp(min(loss, 700)), "accuracy": correct / labels}
    unknown_rate, lost = _unknown(task.vocab, targets)
    if "bits_per_byte" in task.metrics:
        size = sum(len(task.vocab.desegment(text).encode()) + 1 for text in targets)
        scores["bits_per_byte"] = (8 * lost - total / math.log(2)) / size
    return scores | ({"unknown_rate": unknown_rate} if unknown_rate else {})


def _unknown(vocab: Vocabulary, texts: list[str]) -> tuple[float, int]:
    """Return the share of tokens that are unknown, and how many bytes they hide from the model."""

    def size(text: str) -> int:
        return len("".join(vocab.desegment(text).replace("<unk>", "").split()).encode())

    encoded, lost = vocab.encode(texts), 0
    for text, tokens in zip(texts, encoded, strict=True):
        if vocab.unk in tokens:
            lost += max(0, size(text) - size(vocab.decode([[token for token in tokens if token != vocab.unk]])[0]))
    return vocab.unknown_rate(encoded), lost


def score_records(model: Transformer, task: Task, records: Sequence[Record], every_token: bool = False) -> list[Scored]:
    """Score each record on the labels that validation uses, or with `every_token` on all of its tokens."""
    examples_of = task.covering if every_token else task.scored
    encoded = iter(task.encode([record.texts for record in records if not record.tokens]))
    limit = model.config.max_positions or max(MAX_SCORED_TOKENS, task.settings.max_length)
    owned = ((n, one) for n, record in enumerate(records) for one in examples_of(record.tokens or next(encoded)))
    results: list[list[Scored]] = [[] for _ in records]
    while chunk := list(islice(owned, _EXAMPLES_AT_ONCE)):
        numbers, examples = zip(*chunk, strict=True)
        if long := [records[number].line for number, example in chunk if example.length > limit]:
            raise UserError(f"line {long[0]}: a pair to score may have at most {limit} tokens a side")
        for number, scored in zip(numbers, score_examples(model, examples), strict=True):
            results[number].append(scored)
    return list(map(_summed, results))


def _summed(parts: Sequence[Scored]) -> Scored:
    return Scored(*map(sum, zip(Scored(0.0, 0, 0), *parts, strict=True)))
