"""The first pass over a corpus, which needs no vocabulary. It finds repeats, checks alignment and takes a sample."""

import heapq
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress, groupby
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from seqsmith.config import Settings
from seqsmith.data import cleaning
from seqsmith.data.alignment import AlignmentCheck
from seqsmith.data.readers.corpus import group_files, read_blocks
from seqsmith.data.readers.paths import FileGroup, describe_files
from seqsmith.data.readers.record import Block
from seqsmith.data.tally import SWAPPED, Tally
from seqsmith.data.text_sample import SAMPLE_CHARACTERS, Entry, Hashes, Sample, example_hashes, text_hashes
from seqsmith.data.transforms import Transform
from seqsmith.tasks import is_paired, task_of
from seqsmith.utils import UserError, log
from seqsmith.utils.console import progress_bar
from seqsmith.utils.files import FORMAT_VERSION
from seqsmith.utils.sequences import Flags, Texts
from seqsmith.vocab import Vocabulary

_FEW_BLOCKS = 32  # which take two seconds or so, too little for other processes to pay
_LOGGED = 1_000_000  # records between lines of the log


class Corpus(NamedTuple):
    """One corpus's files, and how they are read."""

    groups: list[FileGroup]
    settings: Settings
    version: int  # the format version that the run began with

    @classmethod
    def of(cls, paths: Sequence[Path], settings: Settings, version: int = FORMAT_VERSION) -> Self:
        return cls(group_files(paths, settings, version), settings, version)

    def texts(self, vocab: Vocabulary | None) -> Iterator[Texts]:
        for _, block in self.blocks(vocab):
            yield from compress(zip(*block.columns, strict=True), _usable(block))

    def blocks(self, vocab: Vocabulary | None) -> Iterator[tuple[int, Block]]:
        """Yield each block with the number of the group of files that it comes from."""
        for number, files in enumerate(self.groups):
            yield from ((number, block) for block in read_blocks(files, self.settings, vocab, self.version) if block)


class Job(NamedTuple):
    """A block of a corpus, with what cannot be seen in the block itself."""

    number: int
    group: int
    block: Block
    repeats: list[int]  # the records that are dropped because they repeat an earlier one

    def sift(self, filters: Sequence[Transform]) -> dict[int, str]:
        """Return why records cannot be trained on, by index, and mend the pairs that are swapped."""
        verdicts = _verdicts(filters, self.block.columns)
        return verdicts | dict.fromkeys(self.repeats, "repeat") | self.block.faults


def _verdicts(filters: Sequence[Transform], columns: list[list[str]]) -> dict[int, str]:
    return {index: reason for one in filters for index, reason in one.drop_reasons(columns).items()}


def _usable(block: Block) -> Flags:
    usable = np.ones(len(block), bool)
    usable[list(block.faults)] = False
    return usable


def _keys(block: Block) -> NDArray[np.uint64]:
    """Return a hash of each record. Those of a pair and of its reverse differ only in the lowest bit."""
    first, *others = (np.fromiter(map(hash, column), np.int64).view(np.uint64) for column in block.columns)
    return ((first + others[0]) << 1 | (first < others[0]) if others else first).view(np.uint64)


class Survey:
    """It keeps about ten bytes for each record, beside the sample."""

    def __init__(
        self, corpus: Corpus, vocab: Vocabulary | None, budget: int = SAMPLE_CHARACTERS, seen: Hashes | None = None
    ) -> None:
        """`seen` has the sorted hashes of the examples that a continued model has been trained on."""
        self.corpus, self._vocab, settings = corpus, vocab, corpus.settings
        self.sample = Sample(budget, count_repeats=not settings.clean)
        self.unseen = self.sample if seen is None else Sample(budget, count_repeats=not settings.clean)
        self.seen_sources = array("I")  # the hashes of the first texts of the examples that are in `seen`
        self.blocks = 0
        self.has_split_records = False  # whether a record goes on from one block into the next
        self._keys, checks = array("Q"), [AlignmentCheck() for _ in corpus.groups if is_paired(settings)]
        with progress_bar(None) as show:
            for group, block in corpus.blocks(vocab):
                self._add(block, seen)
                if checks:
                    checks[group].add(block)
                show(len(self._keys), "records read")
                if len(self._keys) % _LOGGED < len(block):
                    log.info(f"Read {len(self._keys) // _LOGGED * _LOGGED:,} records.")
        self._alignment = [check.report() for check in checks]

    def _add(self, block: Block, seen: Hashes | None) -> None:
        self.blocks += 1
        self.has_split_records |= 0 in block.continued
        usable, columns = _usable(block), block.columns
        self._keys.frombytes((_keys(block) * usable).tobytes())
        if block.faults:
            columns = [list(compress(column, usable.tolist())) for column in columns]
        self.sample.add(columns)
        if seen is not None:
            hashes = example_hashes(zip(*columns, strict=True))
            known = seen.take(seen.searchsorted(hashes), mode="clip") == hashes
            self.unseen.add([list(compress(column, ~known)) for column in columns])
            self.seen_sources.frombytes(text_hashes(compress(columns[0], known)).tobytes())

    def tallies(self) -> list[Tally]:
        """Return a new tally for each group of files, with what is wrong with its alignment."""
        tallies, translates = [Tally() for _ in self.corpus.groups], task_of(self.corpus.settings).translates
        for tally, (drift, mismatch) in zip(tallies, self._alignment, strict=False):
            # Only a translation is bound to differ from its source, and to have a length that follows the source's.
            tally.drift, tally.mismatch = drift, mismatch if translates else None
        return tallies

    @property
    def is_large(self) -> bool:
        return self.blocks > _FEW_BLOCKS

    @cached_property
    def cleaner(self) -> cleaning.Cleaner | None:
        settings = self.corpus.settings
        if not (settings.clean and task_of(settings).translates):
            return None
        return cleaning.Cleaner.learn(list(self.sample.within(cleaning.SAMPLE_CHARACTERS)))

    @property
    def filters(self) -> list[Transform]:
        """The transforms that keep some of this corpus out of the token store."""
        return [self.cleaner] if self.cleaner else []

    @cached_property
    def repeats(self) -> Flags:
        """For each record, whether it repeats an earlier one. So does a swapped pair that would be mended into one."""
        keys = np.frombuffer(self._keys, np.uint64)
        direction_bits = 1 if self.cleaner and self.cleaner.sides_differ else 0
        repeats: Flags = keys != 0  # An unusable record has the key 0.
        parts = keys.view(np.uint8)[3::8] % 16
        for part in range(16):  # Sorting all keys at once would take three times their memory.
            places = np.flatnonzero(parts == part)
            repeats[places[np.unique(keys[places] >> direction_bits, return_index=True)[1]]] = False
        return repeats

    @property
    def kept_share(self) -> float:
        """About how much of the corpus cleaning keeps."""
        repeats = int(self.repeats.sum()) if self.corpus.settings.clean else 0
        return (1 - repeats / max(1, self.sample.examples)) * (self.cleaner.kept_share if self.cleaner else 1)

    def jobs(self) -> Iterator[Job]:
        """Read the corpus again."""
        done = 0
        for number, (group, block) in enumerate(self.corpus.blocks(self._vocab)):
            repeats = self.repeats[done : done + len(block)] & self.corpus.settings.clean
            yield Job(number, group, block, np.flatnonzero(repeats).tolist())
            done += len(block)
        if done != len(self._keys):
            where = describe_files(self.corpus.groups[0])
            raise UserError(f"{where}: this corpus changed while it was being read. Run the command again.")

    def cleaned(self, sample: Sample) -> Iterator[Entry]:
        """Yield the entries of one of this corpus's samples that cleaning keeps, mended, in their order."""
        entries = sample.ranked()
        for start in range(0, len(entries), 2000):
            chunk = entries[start : start + 2000]
            columns = list(map(list, zip(*(entry.texts for entry in chunk), strict=True)))
            verdicts = _verdicts(self.filters, columns)
            for index, entry in enumerate(chunk):
                if index not in verdicts:
                    yield entry
                elif verdicts[index] == SWAPPED:
                    yield replace(entry, texts=entry.texts[::-1])


def hold_out(surveys: Sequence[Survey], count: int) -> set[str]:
    """Return the first texts of at most `count` examples that no model has been trained on.

    All examples with one first text are held out together, so that none of them is trained on.
    """
    samples: list[Iterable[Entry]] = [survey.cleaned(survey.unseen) for survey in surveys]
    ranked, chosen = heapq.merge(*samples, key=lambda entry: (entry.rank, entry.texts[0])), []
    for first, entries in groupby(ranked if count else [], lambda entry: entry.texts[0]):
        if (copies := sum(entry.copies for entry in entries)) <= count:
            chosen.append(first)
            if not (count := count - copies):
                break
    seen = np.concatenate([np.frombuffer(survey.seen_sources, np.uint32) for survey in surveys])
    return set(compress(chosen, ~np.isin(text_hashes(chosen), seen)))
