"""Tokenises records into a token store and audits them on the way, in bounded memory."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from seqsmith.data.alignment import AlignmentCheck
from seqsmith.data.audit import Coverage, Lengths, Overlap
from seqsmith.data.dataset import HASHES
from seqsmith.data.readers.corpus import read_records
from seqsmith.data.readers.paths import FileGroup, describe_files
from seqsmith.data.readers.record import Record
from seqsmith.data.store import StoreWriter
from seqsmith.data.tally import Audit, Tally, check_usable, combined
from seqsmith.data.text_sample import example_hashes
from seqsmith.data.transforms import LeaveOut, Transform, training_transforms
from seqsmith.tasks import is_paired
from seqsmith.tasks.base import Sides, Task
from seqsmith.utils import UserError

_CHUNK_CHARACTERS = 1 << 20

Kept = list[tuple[Record, Sides]]


def _chunks(records: Iterator[Record]) -> Iterator[list[Record]]:
    chunk, size = [], 0
    for record in records:
        chunk.append(record)
        size += sum(map(len, record.texts)) + 16
        if size > _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    yield chunk


class Binarizer:
    """`version` is the format version that the run began with. The validation set collects in `valid`."""

    def __init__(self, task: Task, version: int) -> None:
        self._task, self._settings, self._version = task, task.settings, version
        self._paired = is_paired(task.settings)
        sides = ("source", "target") if self._paired else ("target",)
        self._lengths = {side: Lengths(task.settings.max_length) for side in sides}
        self._coverage = Coverage(task.vocab)
        self.valid: list[Record] = []

    def _encode(self, files: FileGroup, tally: Tally, overlong: str, room: int) -> Iterator[Kept]:
        """Yield the records that are kept, with their ids, a chunk at a time. Everything is counted in `tally`."""
        alignment, fitted = AlignmentCheck(), True
        for chunk in _chunks(read_records(files, self._settings, self._task.vocab, self._version)):
            texts = [record.texts for record in chunk if not record.tokens]
            if self._paired:
                alignment.add(chunk)
                if len(files) == 1 and not self._settings.quoted:
                    tally.count_quotes(texts)
            encoded = self._task.encode(texts)
            self._coverage.add(texts, encoded)
            upcoming, kept = iter(encoded), Kept()
            for record in chunk:
                sides = record.tokens or next(upcoming)
                excess = sum(max(0, len(side) - room) for side in sides[: len(record.texts)])
                # A record that was read in parts is counted at its first part, and is sliced or dropped from the
                # first part that is too long.
                counted = record.continued and (overlong == "window" or not fitted)
                fitted = not (excess or counted)
                if counted:
                    if overlong == "slice":
                        tally.sliced_tokens += len(sides[0])
                    elif overlong == "window" and sides[0]:
                        kept.append((record, sides))
                elif record.fault or not all(sides):
                    tally.drop(record.fault or "empty", record.line)
                elif excess and overlong == "filter":
                    tally.drop("too_long", record.line)
                else:
                    tally.kept += 1
                    if excess and overlong == "slice":
                        tally.sliced += 1
                        tally.sliced_tokens += excess
                        sides = [side[:room] for side in sides]
                    kept.append((record, sides))
            yield kept
        if self._paired:
            tally.drift, mismatch = alignment.report()
            # Only a translation is bound to differ from its source, and to have a length that follows the source's.
            tally.mismatch = mismatch if self._task.command == "translate" else None

    def read_valid(self, groups: Sequence[FileGroup]) -> list[Audit]:
        """Read the validation set. Monolingual text is kept whole, whatever training does with long text."""
        tallies, settings = [Tally() for _ in groups], self._settings
        room = self._task.format.room(settings.validation.max_length or settings.max_length, self._task.stacks)
        for files, tally in zip(groups, tallies, strict=True):
            for kept in self._encode(files, tally, "filter" if self._paired else "window", room):
                self.valid += [record for record, _ in kept]
        if groups:
            check_usable(groups, tallies, settings.max_length)
        return [tally.report() for tally in tallies]

    def _to_train_on(self, kept: Kept, tally: Tally, held_out: set[str], transforms: list[Transform]) -> Kept:
        """Move what is held out to the validation set, drop what a transform drops, and return the rest."""
        trained = []
        for record, sides in kept:
            if record.texts[0] in held_out:
                self.valid.append(record)
                continue
            for transform in transforms:
                if reason := transform.drop_reason(record.texts):
                    if not record.continued:
                        tally.kept -= 1
                        tally.drop(reason, record.line)
                    break
            else:
                trained.append((record, sides))
        return trained

    def _store(self, kept: Kept, store: StoreWriter, folder: Path) -> int:
        examples = [fields for _, sides in kept for fields in self._task.stored(sides)]
        store.append(examples)
        with (folder / HASHES).open("ab") as file:
            file.write(example_hashes(record.texts for record, _ in kept).data)
        self._lengths["target"].add(self._task.tokens(np.array([len(one[-1]) for one in examples], dtype=np.int64)))
        if self._paired:
            self._lengths["source"].add(np.array([len(sides[0]) + 1 for _, sides in kept], dtype=np.int64))
        return len(examples)

    def write(
        self,
        folder: Path,
        corpora: list[list[FileGroup]],
        valid: list[FileGroup],
        held_out: set[str],
        left_out: set[str],
    ) -> Audit:
        """Write the store and return its audit. `held_out` and `left_out` name examples by their first texts."""
        valid_reports, reports = self.read_valid(valid), []
        overlap, store = Overlap([record.texts for record in self.valid]), StoreWriter(folder, self._task.id_range)
        for corpus, groups in zip(self._settings.all_corpora, corpora, strict=True):
            tallies = [Tally() for _ in groups]
            transforms = [LeaveOut(left_out), *training_transforms(self._task, corpus)]
            for files, tally in zip(groups, tallies, strict=True):
                for kept in self._encode(files, tally, self._settings.overlong, self._task.room):
                    overlap.look_in([record.texts for record, _ in kept])
                    tally.examples += self._store(self._to_train_on(kept, tally, held_out, transforms), store, folder)
            check_usable(groups, tallies, self._settings.max_length)
            if not any(tally.examples for tally in tallies):
                where = describe_files(groups[0])
                raise UserError(f"{where}: all of it is validated on. Give other --valid, or hold out less.")
            reports += [tally.report() for tally in tallies]

        self._task.check_corpus()
        validation = {"examples": len(self.valid), "corpora": valid_reports, "overlap": overlap.report()}
        return combined(reports) | {
            "unit": "pair" if self._paired else self._settings.unit or "text",
            "held_out": 0 if valid else len(self.valid),
            "corpora": reports,
            "valid": validation | {"left_out": bool(left_out)} if self.valid else None,
            "vocabulary": self._coverage.report(),
            "lengths": {side: lengths.report() for side, lengths in self._lengths.items()},
        }
