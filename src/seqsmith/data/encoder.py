"""Cleans and tokenises one block of records. This is the part of preparation that other processes can do."""

from collections.abc import Container, Iterable, Sequence
from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np

from seqsmith.data.audit import Coverage
from seqsmith.data.readers.record import Block
from seqsmith.data.store import token_type
from seqsmith.data.survey import Job
from seqsmith.data.tally import SWAPPED
from seqsmith.data.text_sample import Hashes, example_hashes
from seqsmith.data.transforms import Transform
from seqsmith.tasks.base import Sides, Task
from seqsmith.utils.sequences import Flags, Ints, Texts, end_to_end, gather, starts_of


class Encoded(NamedTuple):
    """What a block adds to the token store and to the audit."""

    tokens: Ints  # those of every field of every example, in the store's type
    lengths: Ints  # of the fields
    source_lengths: Ints  # of the records' first texts
    hashes: Hashes  # of the records
    notes: dict[str, Any]  # which can be written as JSON


class Validation(NamedTuple):
    """How the validation data bears on the training data. Examples are named by their first texts."""

    held_out: Container[str] | None  # None stands for everything, when the validation files themselves are read.
    left_out: Container[str] = frozenset()
    given: Sequence[Texts] = ()  # the examples of the validation files


class Encoder:
    def __init__(
        self,
        task: Task,
        version: int,
        overlong: str,
        room: int,
        validation: Validation,
        filters: Sequence[Transform] = (),
    ) -> None:
        self._task, self._overlong, self._room, self._filters = task, overlong, room, filters
        self._held_out, self._left_out = validation.held_out, validation.left_out
        self._validated = [set(column) for column in zip(*validation.given, strict=True)]
        # Format version 1 tokenised whole lines, and a unigram model may break a tie otherwise in a lone word.
        self._in_bulk = task.stores_sides and version > 1
        self._coverage = Coverage(task.vocab)
        self._fitted = True  # whether all of the latest record was short enough, if it goes on in the next block

    def __call__(self, job: Job) -> Encoded:
        block, task = job.block, self._task
        reasons = job.sift(self._filters)
        sides, flat = self._tokenise(block)
        lengths = np.array([some for _, some in flat])
        fitting = np.minimum(lengths, self._room)
        # The sides of a prompted task share one sequence, so only the task can tell whether they fit.
        excess = (
            np.array([task.excess(one, self._room) for one in sides]) if task.prompted else (lengths - fitting).sum(0)
        )
        measured = () if block.tokens else flat
        coverage = self._coverage.measure(block.columns, measured, _except(reasons, block), round_trips=not job.number)

        if self._overlong == "filter":
            reasons |= dict.fromkeys(np.flatnonzero(excess).tolist(), "too_long")
        reasons |= dict.fromkeys(np.flatnonzero(lengths.min(0) == 0).tolist(), "empty") | block.faults
        mended = {index: reasons.pop(index) for index in list(reasons) if reasons[index] == SWAPPED}
        counted = self._counted(block, excess)
        kept = _except(reasons, block) & (counted | (self._overlong == "window"))
        overlap = self._overlap(block, kept)
        held_out = kept & (True if self._held_out is None else _among(block.columns[0], self._held_out))
        left_out = kept & ~held_out & _among(block.columns[0], self._left_out)
        reasons |= dict.fromkeys(np.flatnonzero(left_out).tolist(), "in_validation")
        trained = kept & ~held_out & ~left_out

        slicing = self._overlong == "slice"
        tokens, sizes = self._stored(sides, flat, fitting if slicing else lengths, trained)
        listed = sorted((index, why) for index, why in (mended | reasons).items() if counted[index])
        valid = np.flatnonzero(held_out).tolist()
        notes = {
            "group": job.group,
            "kept": int((kept & counted & ~left_out).sum()),
            "sliced": int((kept & (excess > 0)).sum()) if slicing else 0,
            "sliced_tokens": int(excess[kept].sum() + lengths[0, ~counted].sum()) if slicing else 0,
            "dropped": [(why, *_record(block, index)) for index, why in listed],
            "valid": [(*_record(block, index), block.tokens and block.tokens[index]) for index in valid],
            "overlap": overlap,
            "coverage": coverage,
            "separated": task.separator is not None and task.separator in flat[0][0],
        }
        hashes = example_hashes(compress(zip(*block.columns, strict=True), trained.tolist()))
        sources = (fitting if slicing else lengths)[0, trained]
        return Encoded(tokens.astype(token_type(task.id_range)), sizes, sources, hashes, notes)

    def _tokenise(self, block: Block) -> tuple[Sequence[Sides], list[tuple[Ints, Ints]]]:
        """Return each record's sides, unless the task needs none, and each column's tokens end to end."""
        if self._in_bulk and not block.tokens:
            vocabs = self._task.vocab.source, self._task.vocab
            return [], [vocab.encode_end_to_end(column) for vocab, column in zip(vocabs, block.columns, strict=False)]
        sides = block.tokens or self._task.encode(list(zip(*block.columns, strict=True)))
        return sides, [end_to_end([one[side] for one in sides]) for side in range(len(block.columns))]

    def _counted(self, block: Block, excess: Ints) -> Flags:
        """Return which records count as read.

        With `window`, a text that was read in parts counts once. Otherwise its parts count up to the first that is too
        long, and the rest are left out.
        """
        counted = np.ones(len(block), bool)
        for index in sorted(block.continued):
            fitted = counted[index - 1] and not excess[index - 1] if index else self._fitted
            counted[index] = self._overlong != "window" and fitted
        self._fitted = counted[-1] and not excess[-1]
        return counted

    def _overlap(self, block: Block, kept: Flags) -> list[Texts]:
        """Return the examples that have a side in common with the validation files."""
        found = [_among(column, known) for column, known in zip(block.columns, self._validated, strict=False)]
        return [_record(block, index)[1] for index in np.flatnonzero(kept & np.any(found, 0)).tolist()]

    def _stored(
        self, sides: Sequence[Sides], flat: list[tuple[Ints, Ints]], lengths: Ints, chosen: Flags
    ) -> tuple[Ints, Ints]:
        """Return the fields of the chosen records end to end, and their lengths. Each side is cut to `lengths`."""
        if sides:
            records: Iterable[Sides] = compress(sides, chosen.tolist())
            if self._overlong == "slice":
                records = (self._task.sliced(one, self._room) for one in records)
            return end_to_end(list(chain.from_iterable(chain.from_iterable(map(self._task.stored, records)))))
        tokens, whole = map(np.concatenate, zip(*flat, strict=True))
        starts, sizes = (some.reshape(len(flat), -1).T[chosen].ravel() for some in (starts_of(whole), lengths))
        return gather(tokens, starts, sizes), sizes


def _record(block: Block, index: int) -> tuple[int, Texts]:
    return block.lines[index], tuple([column[index] for column in block.columns])


def _except(reasons: dict[int, str], block: Block) -> Flags:
    flags = np.ones(len(block), bool)
    flags[list(reasons)] = False
    return flags


def _among(texts: Sequence[str], known: Container[str]) -> Flags:
    return np.fromiter(map(known.__contains__, texts), bool, len(texts)) if known else np.zeros(len(texts), bool)
