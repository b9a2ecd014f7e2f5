"""A fair sample of a corpus of any size, in bounded memory."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter
from typing import Self

import numpy as np
from numpy.typing import NDArray

from seqsmith.utils.sequences import Texts

SAMPLE_CHARACTERS = 20_000_000
_LEAST_SIZE = 80  # A shorter example counts as this many characters, because it takes about as much memory.

Hashes = NDArray[np.uint32]


def text_hashes(texts: Iterable[str]) -> Hashes:
    # CRC is linear, so without the product, lines that differ by one word would get related hashes.
    return np.fromiter(map(zlib.crc32, map(str.encode, texts)), "<u4") * np.uint32(0x9E3779B1)


def example_hashes(examples: Iterable[Texts]) -> Hashes:
    return text_hashes(map("\t".join, examples))


def up_to(characters: int, examples: Iterable[Texts]) -> Iterator[Texts]:
    """Yield the first examples, until they have about this many characters."""
    for texts in examples:
        yield texts
        if (characters := characters - sum(map(len, texts))) <= 0:
            return


@dataclass(slots=True)
class Entry:
    rank: int
    texts: Texts
    size: int
    copies: int = 1  # how many examples have its first text


class Sample:
    """The examples whose first text has the lowest hashes, so that neither a seed nor the order of lines matters.

    Of several with one first text, it keeps the one that hashes lowest as a whole. Keeping the first would show only
    one language of a corpus that translates the same sources into several.
    """

    def __init__(self, budget: int = SAMPLE_CHARACTERS, count_repeats: bool = True) -> None:
        self.examples = self.characters = 0  # of the whole corpus
        self._budget, self._held = budget, 0  # in characters
        self._count_repeats = count_repeats
        self._limit = 1 << 32  # examples with this hash or a higher one are not kept
        self._entries: dict[str, Entry] = {}

    @classmethod
    def of(cls, examples: Iterable[Texts], budget: int = SAMPLE_CHARACTERS) -> Self:
        sample, remaining = cls(budget), iter(examples)
        while chunk := list(islice(remaining, 100)):
            sample.add(list(zip(*chunk, strict=True)))
        return sample

    def add(self, columns: Sequence[Sequence[str]]) -> None:
        """Add examples that are given by column."""
        self.examples += len(columns[0])
        self.characters += sum(sum(map(len, column)) for column in columns)
        ranks = text_hashes(columns[0]).astype(np.int64)
        places = np.flatnonzero(ranks < self._limit).tolist()
        chosen = zip(*(map(column.__getitem__, places) for column in columns), strict=True)
        for rank, texts in zip(ranks[places].tolist(), chosen, strict=True):
            if entry := self._entries.get(texts[0]):
                entry.copies += self._count_repeats or texts != entry.texts
                if texts != entry.texts and np.less(*example_hashes((texts, entry.texts))):
                    entry.texts = texts
            else:
                self._entries[texts[0]] = entry = Entry(rank, texts, max(_LEAST_SIZE, sum(map(len, texts))))
                self._held += entry.size
        if self._held > 1.25 * self._budget:
            self.ranked()

    def ranked(self) -> list[Entry]:
        """Drop the highest hashes until the sample fits its budget, and return the rest in order."""
        entries = sorted(self._entries.values(), key=attrgetter("rank"))
        entries.sort(key=attrgetter("rank", "texts"))  # This only breaks ties, and would be slow as the one sort.
        while self._held > self._budget and len(entries) > 1:
            dropped = entries.pop()
            del self._entries[dropped.texts[0]]
            self._held -= dropped.size
            self._limit = dropped.rank
        return entries

    def within(self, characters: int) -> Iterator[Texts]:
        """Yield a smaller sample, of about this many characters."""
        return up_to(characters, self)

    def __iter__(self) -> Iterator[Texts]:
        return (entry.texts for entry in self.ranked())
