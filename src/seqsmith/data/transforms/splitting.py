"""Translates a long line in parts."""

import heapq
import itertools
from collections.abc import Sequence
from itertools import chain

from seqsmith.config import DecodingSettings
from seqsmith.data.transforms.base import Transform, Translate, Translation
from seqsmith.tasks.base import Task
from seqsmith.text.sentences import halve, is_unspaced, split_sentences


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
