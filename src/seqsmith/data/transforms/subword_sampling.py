"""Shows the model many segmentations of a word."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import compress

import numpy as np

from seqsmith.data.transforms.base import Transform
from seqsmith.tasks import is_paired
from seqsmith.tasks.base import Task
from seqsmith.utils import UserError
from seqsmith.utils.sequences import Fields, Ids, Ints, concatenate, starts_of
from seqsmith.vocab import Vocabulary
from seqsmith.vocab.base import BYTE_OF


class SubwordSampling(Transform):
    """Splits tokens at random into two smaller ones that spell the same text, and may split those again.

    Like BPE-dropout, it shows the model many segmentations of a word. It works on ids, whatever the tokenizer.
    """

    def __init__(self, rates: Sequence[float], task: Task) -> None:
        """`rates` are the source's and the target's."""
        # A language model's window has its special tokens in it, and one token that is only a label.
        self._rates, self._longest = rates, task.room if is_paired(task.settings) else task.settings.max_length + 1
        self._splits = [_splits(vocab) for vocab in (task.vocab.source, task.vocab)]
        if not any(counts.any() for _, counts in self._splits):
            raise UserError("--subword-sampling would have no effect, because no piece is made of two other pieces")

    def augment(self, stored: list[Fields], random: np.random.Generator) -> list[Fields]:
        columns = zip(zip(*stored, strict=True), self._rates, self._splits, strict=False)
        return list(
            zip(*(self._sampled(column, rate, *splits, random) for column, rate, splits in columns), strict=True)
        )

    def _sampled(
        self, sequences: Sequence[Ids], rate: float, halves: Ints, counts: Ints, random: np.random.Generator
    ) -> list[Ids]:
        tokens, lengths = concatenate(sequences)
        owners, firsts = np.arange(len(lengths)).repeat(lengths), starts_of(counts)
        undecided = np.ones(len(tokens), dtype=bool)
        while (split := undecided & (counts[tokens] > 0) & (random.random(len(tokens)) < rate)).any():
            chosen = halves[firsts[tokens[split]] + random.integers(counts[tokens[split]])]
            copies = 1 + split
            tokens, owners, undecided = tokens.repeat(copies), owners.repeat(copies), split.repeat(copies)
            tokens[undecided] = chosen.ravel()
        sampled = np.split(tokens, np.bincount(owners, minlength=len(lengths)).cumsum()[:-1])
        return [new if len(new) <= self._longest else old for old, new in zip(sequences, sampled, strict=True)]


@lru_cache(maxsize=2)
def _splits(vocab: Vocabulary) -> tuple[Ints, Ints]:
    """Return every pair of tokens that spells another token, in that token's order, and how many each token has."""
    texts, spelling = {}, defaultdict[bytes, list[int]](list)
    for token, (piece, surface) in enumerate(zip(vocab.pieces, vocab.surfaces, strict=True)):
        if surface and token not in vocab.controls and piece not in BYTE_OF:
            texts[token] = surface.strip()
            spelling[texts[token]].append(token)
    found = [
        (token, left, right)
        for token, text in texts.items()
        for cut in range(len(text))
        for left, right in itertools.product(spelling.get(text[:cut], ()), spelling.get(text[cut:], ()))
    ]
    # Each format marks spaces in its own way, so a pair is kept if it decodes as the token does, between other tokens.
    whole = vocab.decode([[token, token, token] for token, _, _ in found])
    halved = vocab.decode([[token, left, right, token] for token, left, right in found])
    same = np.array(list(compress(found, map(str.__eq__, whole, halved))), dtype=np.int64).reshape(-1, 3)
    return same[:, 1:], np.bincount(same[:, 0], minlength=vocab.size)
