"""A fair sample of a corpus of any size, in bounded memory."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

SAMPLE_CHARACTERS = 20_000_000

Hashes = NDArray[np.uint32]


def _hash(text: str) -> int:
    # CRC is linear, so lines that differ by one word would otherwise get related hashes.
    return zlib.crc32(text.encode()) * 0x9E3779B1 & 0xFFFFFFFF


def example_hashes(examples: Iterable[tuple[str, ...]]) -> Hashes:
    return np.fromiter(map(_hash, map("\t".join, examples)), "<u4")


@dataclass(slots=True)
class _Entry:
    rank: int
    texts: tuple[str, ...]
    copies: int = 1


class Sample:
    """The examples whose first text has the lowest hashes, so that neither a seed nor the order of lines matters."""

    def __init__(self, budget: int = SAMPLE_CHARACTERS) -> None:
        self.examples = self.characters = 0  # of the whole corpus
        self._budget, self._held = budget, 0  # in characters
        self._limit = 1 << 32  # examples with this hash or a higher one are not kept
        self._entries: dict[str, _Entry] = {}

    @classmethod
    def of(cls, examples: Iterable[tuple[str, ...]], budget: int = SAMPLE_CHARACTERS) -> Self:
        sample = cls(budget)
        for texts in examples:
            sample.add(*texts)
        return sample

    def add(self, *texts: str) -> None:
        size = sum(map(len, texts))
        self.examples += 1
        self.characters += size
        rank = _hash(texts[0])
        if rank >= self._limit:
            return
        if entry := self._entries.get(texts[0]):
            entry.copies += 1
            return
        self._entries[texts[0]] = _Entry(rank, texts)
        self._held += size
        if self._held > 1.25 * self._budget:
            self._ranked()

    def _ranked(self) -> list[_Entry]:
        """Drop the highest hashes until the sample fits its budget, and return the rest in order."""
        entries = sorted(self._entries.values(), key=lambda entry: (entry.rank, entry.texts))
        while self._held > self._budget and len(entries) > 1:
            dropped = entries.pop()
            del self._entries[dropped.texts[0]]
            self._held -= sum(map(len, dropped.texts))
            self._limit = dropped.rank
        return entries

    def hold_out(self, count: int) -> set[str]:
        """Return the first texts of at most `count` examples. Copies are held out together, so none is trained on."""
        chosen = set()
        for entry in self._ranked():
            if entry.copies <= count:
                chosen.add(entry.texts[0])
                count -= entry.copies
        return chosen

    def within(self, characters: int) -> Iterator[tuple[str, ...]]:
        """Yield a smaller sample, of about this many characters."""
        for texts in self:
            yield texts
            if (characters := characters - sum(map(len, texts))) <= 0:
                return

    def __iter__(self) -> Iterator[tuple[str, ...]]:
        return (entry.texts for entry in self._ranked())
