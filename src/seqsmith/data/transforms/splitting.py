"""Translates a text in pieces, and puts their translations into the text's layout."""

import heapq
import itertools
from collections.abc import Sequence
from functools import partial

from seqsmith.config import DecodingSettings
from seqsmith.data.transforms.base import Transform, Translate, Translation
from seqsmith.tasks.base import Task
from seqsmith.text.case import is_title
from seqsmith.text.layout import Parts, halve, refined, split_layout, unwrap_element, with_gaps
from seqsmith.text.markup import find_markup
from seqsmith.text.scripts import is_cjk
from seqsmith.text.sentences import split_sentences


class Splitting(Transform):
    """A model garbles longer input than it was trained on, and drops the layout, which it has never seen."""

    def __init__(self, task: Task, decoding: DecodingSettings, count: int) -> None:
        self._vocab, self._decoding, self._count = task.vocab.source, decoding, count
        self._longest = min(decoding.piece_length, task.position_room)
        self._abbreviations = {word.removesuffix(".") for word in decoding.abbreviations}

    def around_decoding(self, translate: Translate, lines: Sequence[str]) -> list[list[Translation]]:
        split = list(map(self._split, lines))
        lengths = self._lengths([piece for parts in split for piece in parts[1::2]])
        split = [refined(parts, partial(self._fitted, lengths)) for parts in split]
        found = iter(translate([piece for parts in split for piece in parts[1::2]]))
        return [self._joined(parts, [next(found) for _ in parts[1::2]]) for parts in split]

    def _split(self, line: str) -> Parts:
        if not line.strip():
            return [""]
        parts = split_layout(line, self._decoding.patterns) if self._decoding.protect else ["", line.strip(), ""]
        return refined(parts, self._sentences) if self._decoding.split_sentences else parts

    def _sentences(self, text: str) -> Parts:
        def inside_element(sentence: str) -> Parts:
            parts = unwrap_element(sentence, self._decoding.patterns)
            return refined(parts, self._sentences) if parts[0] else parts

        parts = with_gaps(split_sentences(text, self._abbreviations, self._decoding.patterns))
        return refined(parts, inside_element) if "<" in text else parts

    def _lengths(self, texts: list[str]) -> dict[str, int]:
        lengths = dict(zip(texts, map(len, self._vocab.encode(texts)), strict=True))
        if self._decoding.protect:
            long = [text for text in texts if lengths[text] > self._longest]
            lengths |= zip(long, map(len, self._vocab.encode(list(map(self._as_protected, long)))), strict=True)
        return lengths

    def _as_protected(self, text: str) -> str:
        """Return about what the model will be given: a short stand-in for each piece of markup, and few capitals."""
        for span in reversed(find_markup(text, self._decoding.patterns)):
            text = f"{text[: span.start]}0{text[span.end :]}"
        return text.capitalize() if text.isupper() or is_title(text) else text

    def _fitted(self, lengths: dict[str, int], text: str) -> Parts:
        """Return the text in pieces that are short enough, by halving it as often as that takes."""
        if lengths[text] <= self._longest or len(text) == 1:
            return ["", text, ""] if lengths[text] else [text]
        halves = with_gaps(halve(text, self._decoding.patterns))
        return refined(halves, partial(self._fitted, self._lengths(halves[1::2])))

    def _joined(self, parts: Parts, translations: list[list[Translation]]) -> list[Translation]:
        """Return the best ways to choose one translation of each piece. A text without pieces has one."""
        best = [Translation(parts[0], 0.0)]
        for number, choices in enumerate(translations, 1):
            source, gap = parts[2 * number - 1 : 2 * number + 1]
            gap_after = partial(_gap, source, gap) if number < len(translations) else lambda _: parts[-1]
            choices = [choice._replace(text=choice.text + gap_after(choice.text)) for choice in choices]
            best = heapq.nlargest(
                self._count, itertools.starmap(_join, itertools.product(best, choices)), key=lambda one: one.score
            )
        return best


def _gap(source: str, gap: str, translation: str) -> str:
    """Return what follows a piece's translation: the source's layout, or else a space if the script has spaces."""
    if gap not in ("", " ") or translation == source:
        return gap
    return "" if not translation or is_cjk(translation.rstrip("”’")[-1:]) else " "


def _join(left: Translation, right: Translation) -> Translation:
    return Translation(
        left.text + right.text,
        left.score + right.score,
        left.cut or right.cut,
        left.log_probability + right.log_probability,
    )
