"""Steps that act on text, at three places: as the token store is built, as a batch is loaded, and around decoding."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import chain, compress
from typing import NamedTuple

import numpy as np

from seqsmith.config import DecodingSettings
from seqsmith.config.schema import CorpusSettings
from seqsmith.tasks import is_paired
from seqsmith.tasks.base import Task
from seqsmith.text.sentences import halve, is_unspaced, split_sentences
from seqsmith.utils import UserError
from seqsmith.utils.sequences import Fields, Ids, Ints, Texts, concatenate, starts_of
from seqsmith.vocab import Vocabulary
from seqsmith.vocab.base import BYTE_OF


class Translation(NamedTuple):
    text: str
    score: float  # log-probability / length ** length_penalty, summed over the parts of a line
    cut: bool = False  # whether the model had to be stopped at the length limit
    log_probability: float = 0.0


# From lines to the best translations of each, best first.
Translate = Callable[[Sequence[str]], list[list[Translation]]]


class Transform:
    """A subclass overrides the methods for the places where it acts."""

    def drop_reason(self, texts: Texts) -> str | None:
        """Return why an example is kept out of the token store, as a key of the audit's reasons, or None to keep it."""
        return None

    def augment(self, stored: list[Fields], random: np.random.Generator) -> list[Fields]:
        """Change one corpus's examples of an update. Draw only from `random`, so that resuming stays exact."""
        return stored

    def around_decoding(self, translate: Translate, lines: Sequence[str]) -> list[list[Translation]]:
        """Prepare the lines, give them to `translate`, and finish its results."""
        return translate(lines)


class LeaveOut(Transform):
    """Drops the training examples whose source, or whose only text, is in the validation data."""

    def __init__(self, first_texts: set[str]) -> None:
        self._first_texts = first_texts

    def drop_reason(self, texts: Texts) -> str | None:
        return "in_validation" if texts[0] in self._first_texts else None


class SubwordSampling(Transform):
    """Splits tokens at random into two smaller ones that spell the same text, and may split those again.

    Like BPE-dropout, it shows the model many segmentations of a word. It works on ids, whatever the tokenizer.
    """

    def __init__(self, rate: float, task: Task) -> None:
        # A language model's window has its special tokens in it, and one token that is only a label.
        self._rate, self._longest = rate, task.room if is_paired(task.settings) else task.settings.max_length + 1
        self._splits = [_splits(vocab) for vocab in (task.vocab.source, task.vocab)]
        if not any(counts.any() for _, counts in self._splits):
            raise UserError("--subword-sampling would have no effect, because no piece is made of two other pieces")

    def augment(self, stored: list[Fields], random: np.random.Generator) -> list[Fields]:
        columns = zip(zip(*stored, strict=True), self._splits, strict=False)
        return list(zip(*(self._sampled(column, *splits, random) for column, splits in columns), strict=True))

    def _sampled(self, sequences: Sequence[Ids], halves: Ints, counts: Ints, random: np.random.Generator) -> list[Ids]:
        tokens, lengths = concatenate(sequences)
        owners, firsts = np.arange(len(lengths)).repeat(lengths), starts_of(counts)
        undecided = np.ones(len(tokens), dtype=bool)
        while (split := undecided & (counts[tokens] > 0) & (random.random(len(tokens)) < self._rate)).any():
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


class Splitting(Transform):
    """Translates a line in parts and joins the results, because a model garbles longer input than it was trained on."""

    def __init__(self, task: Task, decoding: DecodingSettings, count: int) -> None:
        self._vocab, self._by_sentence, self._count = task.vocab.source, decoding.split_sentences, count
        self._longest = min(decoding.piece_length, task.position_room)

    def around_decoding(self, translate: Translate, lines: Sequence[str]) -> list[list[Translation]]:
        split = [split_sentences(line) if self._by_sentence else [line] for line in lines]
        fitted = iter(self._fitted([sentence.strip() for sentences in split for sentence in sentences]))
        parts = [[part for _ in sentences for part in next(fitted)] for sentences in split]
        found = iter(translate(list(chain(*parts))))
        return [self._joined([next(found) for _ in some]) for some in parts]

    def _fitted(self, texts: list[str]) -> list[list[str]]:
        """Return each text as parts that are short enough, by halving it as often as that takes."""
        fitted = []
        for text, tokens in zip(texts, self._vocab.encode(texts), strict=True):
            if len(tokens) > self._longest and len(text) > 1:
                fitted.append(list(chain(*self._fitted([half.strip() for half in halve(text)]))))
            else:
                fitted.append([text] if tokens else [])
        return fitted

    def _joined(self, parts: list[list[Translation]]) -> list[Translation]:
        """Return the best ways to choose one translation of each part. A blank line has one, which is empty."""
        best = [Translation("", 0.0)]
        for choices in parts:
            best = heapq.nlargest(
                self._count, itertools.starmap(_join, itertools.product(best, choices)), key=lambda one: one.score
            )
        return best


def _join(left: Translation, right: Translation) -> Translation:
    spaced = left.text and right.text and not is_unspaced(left.text.rstrip("”’")[-1:])
    text = f"{left.text} {right.text}" if spaced else left.text + right.text
    return Translation(
        text, left.score + right.score, left.cut or right.cut, left.log_probability + right.log_probability
    )


def training_transforms(task: Task, corpus: CorpusSettings | None) -> list[Transform]:
    """Return the transforms that a corpus's own settings, or else the run's, ask for."""
    own = corpus.subword_sampling if corpus else None
    rate = task.settings.subword_sampling if own is None else own
    return [SubwordSampling(rate, task)] if rate else []


def decoding_transforms(task: Task, decoding: DecodingSettings, count: int) -> list[Transform]:
    """Return the transforms around decoding, the outermost first. `count` is how many translations a line gets."""
    return [Splitting(task, decoding, count)]
