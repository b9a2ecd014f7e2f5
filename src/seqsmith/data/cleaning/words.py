"""Many texts at once as arrays of characters and words, so that cleaning needs no Python work for each line."""

import re
import unicodedata
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqsmith.text.scripts import is_cjk, is_in, is_unspaced
from seqsmith.utils.sequences import Flags, Ints, starts_of

Hashes = NDArray[np.uint32]

SLOTS = 4096  # in the table that says which words a text has. Words that share a slot are taken for each other.
SCRIPTS = 256
MIX = np.uint32(0x9E3779B1)
_STEM = 5  # A word is known by this many letters, so that its inflected forms count as one.
# Translators convert English times and measures, so their numbers rightly differ.
_CONVERTED = re.compile(r"\d[ -]?([ap]\.?m|miles?|mph|yards?|feet|foot|ft|inch(es)?|pounds?|lbs?|acres?|°F)\b", re.I)

# A character is described by one number: its lower-case form in the low 21 bits, and above them its script and the
# width of a stem that starts with it. What is no part of a word is 0, and a digit has the script 0.
_UNKNOWN, _SCRIPT_SHIFT, _WIDTH_SHIFT = 0xFFFFFFFF, 21, 29
_DESCRIPTIONS = np.full(0x110000, _UNKNOWN, np.uint32)


def _describe(character: str) -> int:
    if character.isdecimal():
        return _STEM << _WIDTH_SHIFT | ord(str(int(character)))
    if not is_in(r"[\p{Letter}\p{Mark}--\p{Variation_Selector}]", character):
        return 0
    letter = unicodedata.normalize("NFKC", character).strip().lower()[:1] or character
    # A character's name begins with its script. Japanese mixes three scripts, which therefore count as one.
    name = "CJK" if is_cjk(letter) else unicodedata.name(letter, "?").split()[0]
    width = 1 if name == "CJK" else 2 if name == "HANGUL" else 3 if is_unspaced(letter) else _STEM
    return width << _WIDTH_SHIFT | 1 + zlib.crc32(name.encode()) % (SCRIPTS - 1) << _SCRIPT_SHIFT | ord(letter)


def sums(values: NDArray[Any], sizes: Ints) -> NDArray[np.float64]:
    """Return the sum of each of the consecutive runs of values that have these sizes."""
    totals = np.zeros(len(sizes))
    totals[sizes > 0] = np.add.reduceat(values, starts_of(sizes)[sizes > 0], dtype=np.float32)
    return totals


class Words:
    """One side of some pairs. In a script without spaces, a word starts at every character."""

    def __init__(self, texts: Sequence[str]) -> None:
        joined = " ".join([*texts, " " * _STEM])
        codes = np.frombuffer(joined.encode("utf-32-le"), "<u4")
        described = _DESCRIPTIONS.take(codes)
        if described.max() == _UNKNOWN:
            for code in np.flatnonzero(np.bincount(codes[described == _UNKNOWN])).tolist():
                _DESCRIPTIONS[code] = _describe(chr(code))
            described = _DESCRIPTIONS.take(codes)
        self.sizes = np.fromiter(map(len, texts), np.int64, len(texts)) + 1  # in characters, with the space after each
        self.characters = described[: self.sizes.sum()]
        self.scripts = (self.characters >> _SCRIPT_SHIFT).astype(np.uint8)
        self.widths = widths = (self.characters >> _WIDTH_SHIFT).astype(np.uint8)

        begins = widths != np.roll(widths, 1)
        begins |= (widths == 1) | (widths == 3)
        self.starts = np.flatnonzero(begins & (widths > 0))
        self.counts = np.diff(self.starts.searchsorted(self.sizes.cumsum()), prepend=0)  # the words of each text
        self.lengths = sums(widths > 0, self.sizes)  # the letters and digits of each text
        letters = self.characters * (self.scripts > 0)
        letters *= (letters + np.roll(letters, 1) * MIX) * MIX >> 8
        self.checksums = np.add.reduceat(letters, starts_of(self.sizes), dtype=np.uint32)
        # How often each text has each digit from 1 to 9. Zeros come and go with the way that a number is written.
        places = np.flatnonzero(self.characters - np.uint32(_describe("1")) < 9)
        cells = self.sizes.cumsum().searchsorted(places) * 9 + (self.characters[places] - _describe("1"))
        self.digits = np.bincount(cells, minlength=9 * len(texts)).reshape(-1, 9)

        width, inside = widths[self.starts], np.ones(len(self.starts), bool)
        self.stems: Hashes = np.zeros(len(self.starts), np.uint32)
        for offset in range(_STEM):
            character = described[offset:].take(self.starts)
            inside &= (character >> _WIDTH_SHIFT == width) & (offset < width)
            self.stems = (self.stems ^ self.stems >> 15) * MIX + character * inside
        self.stems *= MIX
        self.slots = self.stems >> 20
        # Each text has a row of bits, one for each slot.
        self.rows = (np.arange(len(texts)) * (SLOTS // 8)).repeat(self.counts)
        self._table = np.zeros(len(texts) * SLOTS // 8, np.uint8)
        np.bitwise_or.at(self._table, self.rows + (self.slots >> 3), (1 << (self.slots & 7)).astype(np.uint8))

    def has(self, other: "Words", slots: NDArray[np.integer]) -> Flags:
        """For each word of the other side of the same pairs, return whether its pair has a word in that slot here."""
        return (self._table.take(other.rows + (slots >> 3)) >> (slots & 7).astype(np.uint8) & 1).view(bool)


class Pairs:
    """Both sides of some pairs, and which of their words stand on the other side too, as names and numbers do."""

    def __init__(self, sources: Sequence[str], targets: Sequence[str]) -> None:
        self.sides = source, target = Words(sources), Words(targets)
        # Whether the two sides have the same letters, whatever their case, numbers and punctuation.
        self.same = source.checksums == target.checksums
        surplus = source.digits - target.digits
        self.numbers_conflict = (surplus.max(1) > 0) & (surplus.min(1) < 0)
        for index in np.flatnonzero(self.numbers_conflict).tolist():
            self.numbers_conflict[index] = not _CONVERTED.search(f"{sources[index]} {targets[index]}")
        self.shared = target.has(source, source.slots), source.has(target, target.slots)
