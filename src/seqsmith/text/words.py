"""Finding where words begin, in Chinese, in scripts with spaces, and in a mix of them."""

import re
import unicodedata
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqsmith.text import first_release
from seqsmith.text.scripts import JOINER, is_cjk, is_in, is_unspaced
from seqsmith.utils import UserError
from seqsmith.utils.lines import read_lines

Dictionary = tuple[tuple[str, int | None], ...]  # words, each with its frequency if one is given

_ENTRY = re.compile(r"(\S+)(?:\s+(\d{1,12}))?(?:\s+[a-zA-Z]+)?")  # jieba's format: word, frequency, part of speech
_OTHER, _LETTER, _SPACE, _MARK = range(1, 5)
# Each code point's kind, by today's rules and the first release's, or 0 until it is met, so that the start-up is quick.
_KINDS = np.zeros((2, 0x110000), dtype=np.uint8)


def read_dictionary(path: Path | None) -> Dictionary:
    if path is None:
        return ()
    entries = []
    for number, line in enumerate(read_lines(path), 1):
        if entry := _ENTRY.fullmatch(line.strip()):
            entries.append((entry[1], int(entry[2]) if entry[2] else None))
        elif line.strip():
            raise UserError(f"{path}, line {number}: expected a word, and perhaps its frequency and part of speech")
    return tuple(entries)


@lru_cache(maxsize=2)
def _segmenter(dictionary: Dictionary) -> Any:
    import rjieba

    if not dictionary:
        return rjieba
    segmenter = rjieba.Jieba()
    for word, frequency in dictionary:
        segmenter.add_word(word, frequency, None)
        if frequency is None and segmenter.cut(word) != [word]:
            raise UserError(f"the dictionary's {word!r} cannot be one word: jieba never joins some of its characters")
    return segmenter


def code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def distinct_points(points: NDArray[np.uint32]) -> list[int]:
    """Return the distinct values in order. np.unique would import numpy.ma, which adds 5% to the start-up."""
    return np.flatnonzero(np.bincount(points)).tolist()


def _kind(character: str, old_rules: bool) -> int:
    if character.isspace():
        return _SPACE
    if unicodedata.category(character)[0] == "M" or (is_in(JOINER, character) and not old_rules):
        return _MARK
    # Thai and its neighbours have no spaces either, and a whole clause must not pass for one word.
    unspaced = first_release.stands_alone(character) if old_rules else is_unspaced(character)
    return _LETTER if character.isalnum() and not unspaced else _OTHER


def word_starts(text: str, dictionary: Dictionary = (), old_rules: bool = False) -> NDArray[np.bool_]:
    """Return for each character whether a word begins there."""
    points, known = code_points(text), _KINDS[int(old_rules)]
    for point in distinct_points(points[known[points] == 0]):
        known[point] = _kind(chr(point), old_rules)
    words = _segmenter(dictionary).cut(text)
    sizes = np.fromiter(map(len, words), np.int64, len(words))
    starts = np.zeros(len(text), dtype=bool)
    starts[sizes.cumsum() - sizes] = True
    # jieba splits non-ASCII letters, combining marks and joiners from their words, so they are joined again.
    kinds = known[points]
    before, after = kinds[:-1], kinds[1:]
    starts[1:] &= ~((after == _MARK) | ((after == _LETTER) & ((before == _LETTER) | (before == _MARK))))
    return starts


def count_words(text: str) -> int:
    """Count the words between spaces, and in Chinese those that jieba finds."""
    return sum(len(_segmenter(()).cut(part)) if any(map(is_cjk, part)) else 1 for part in text.split())
