"""Where words begin, in Chinese, in scripts with spaces, and in a mix of them."""

import re
import unicodedata
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqsmith.text.sentences import is_unspaced
from seqsmith.utils import UserError
from seqsmith.utils.lines import read_lines

Dictionary = tuple[tuple[str, int | None], ...]  # words, each with its frequency if one is given

_ENTRY = re.compile(r"(\S+)(?:\s+(\d{1,12}))?(?:\s+[a-zA-Z]+)?")  # jieba's format: word, frequency, part of speech
_OTHER, _LETTER, _SPACE, _MARK = range(1, 5)


def read_dictionary(path: Path | None) -> Dictionary:
    entries = []
    for number, line in enumerate(read_lines(path) if path else (), 1):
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
    """np.unique would import numpy.ma, which is a twentieth of the start-up."""
    return np.flatnonzero(np.bincount(points)).tolist()


@cache
def _known_kinds() -> NDArray[np.uint8]:
    """Filled in as characters are met, which is quicker than classing a million at start-up."""
    return np.zeros(0x110000, dtype=np.uint8)


def _kind(character: str) -> int:
    if character.isspace():
        return _SPACE
    if unicodedata.category(character)[0] == "M":
        return _MARK
    # Thai and its neighbours have no spaces either, and a whole clause must not pass for one word.
    unspaced = is_unspaced(character) or "\u0e00" <= character <= "\u109f" or "\u1780" <= character <= "\u17ff"
    return _LETTER if character.isalnum() and not unspaced else _OTHER


def word_starts(text: str, dictionary: Dictionary = ()) -> NDArray[np.bool_]:
    """For each character, whether a word begins there."""
    points, table = code_points(text), _known_kinds()
    for point in distinct_points(points[table[points] == 0]):
        table[point] = _kind(chr(point))
    kinds, starts, words = table[points], np.zeros(len(text), dtype=bool), _segmenter(dictionary).cut(text)
    sizes = np.fromiter(map(len, words), np.int64, len(words))
    starts[sizes.cumsum() - sizes] = True
    # jieba parts letters that are not ASCII, and combining marks, from their words.
    before, after = kinds[:-1], kinds[1:]
    starts[1:] &= ~((after == _MARK) | ((after == _LETTER) & ((before == _LETTER) | (before == _MARK))))
    return starts


def count_words(text: str) -> int:
    """What spaces part, but in Chinese what jieba parts."""
    return sum(len(_segmenter(()).cut(part)) if any(map(is_unspaced, part)) else 1 for part in text.split())
