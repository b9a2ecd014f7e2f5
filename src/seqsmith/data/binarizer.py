"""Records to a token store, audited on the way, in bounded memory."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from seqsmith.config.tasks import is_paired
from seqsmith.data.alignment import AlignmentCheck
from seqsmith.data.audit import Audit, Coverage, Lengths, Overlap, Tally, check_usable, combined
from seqsmith.data.readers import read_corpus
from seqsmith.data.readers.pairs import quoting
from seqsmith.data.readers.paths import FileGroup, names
from seqsmith.data.readers.record import Record
from seqsmith.data.sample import example_hashes
from seqsmith.data.store import StoreWriter
from seqsmith.tasks import Task
from seqsmith.tasks.base import Sides
from seqsmith.utils import UserError

HASHES = "hashes"  # beside the tokens: a hash of each example that is trained on
_CHUNK_CHARACTERS = 1 << 20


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
    def __init__(self, task: Task, version: int) -> None:
        self._version = version
        self._task, self._settings, self._vocab = task, task.settings, task.vocab
        self._paired = is_paired(task.settings)
        self._lengths = {side: Lengths(task.settings.max_length) for side in ["source"] * self._paired + ["target"]}
        self._losses = Coverage(task.vocab)
        self.valid: list[Record] = []

    def _encode(
        self, source: FileGroup, tally: Tally, overlong: str, room: int
    ) -> Iterator[list[tuple[Record, Sides]]]:
        """What is kept, a chunk at a time."""
        alignment, fitted = AlignmentCheck(), True
        plain_tsv = self._paired and len(source) == 1 and not self._settings.quoted
        for chunk in _chunks(read_corpus(source, self._settings, self._vocab, self._version)):
            if self._paired:
                alignment.add(chunk)
            plain = [record.texts for record in chunk if not record.tokens]
            for wrapped, doubled in map(quoting, plain if plain_tsv else ()):
                tally.wrapped, tally.doubled = tally.wrapped + wrapped, tally.doubled + doubled
            encoded = self._task.encode(plain)
            self._losses.add(plain, encoded)
            upcoming, kept = iter(encoded), list[tuple[Record, Sides]]()
            for record in chunk:
                sides = record.tokens or next(upcoming)
                excess = sum(max(0, len(side) - room) for side in sides[: len(record.texts)])
                # A record is counted at its first part, and is sliced or dropped from the first that is too long.
                later = record.continued and (overlong == "window" or not fitted)
                fitted = not (excess or later)
                if later:
                    tally.sliced_tokens += len(sides[0]) * (overlong == "slice")
                    if overlong == "window" and sides[0]:
                        kept.append((record, sides))
                elif record.fault or not all(sides):
                    tally.drop(record.fault or "empty", record.line)
                elif excess and overlong == "filter":
                    tally.drop("too_long", record.line)
                else:
                    tally.kept += 1
                    if excess and overlong == "slice":
                        tally.sliced, tally.sliced_tokens = tally.sliced + 1, tally.sliced_tokens + excess
                        sides = [side[:room] for side in sides]
                    kept.append((record, sides))
            yield kept
        if self._paired:
            tally.drift, mismatch = alignment.report()
            tally.mismatch = mismatch if self._settings.task == "translation" else None

    def read_valid(self, sources: Sequence[FileGroup]) -> list[Audit]:
        """Monolingual text is scored whole, whatever training does with its length."""
        tallies, settings = [Tally() for _ in sources], self._settings
        room = self._task.room + (settings.validation.max_length or settings.max_length) - settings.max_length
        for source, tally in zip(sources, tallies, strict=True):
            for kept in self._encode(source, tally, "filter" if self._paired else "window", room):
                self.valid += [record for record, _ in kept]
        if sources:
            check_usable(sources, tallies, self._settings.max_length)
        return [tally.report() for tally in tallies]

    def _store(self, kept: list[tuple[Record, Sides]], store: StoreWriter) -> int:
        examples = [fields for _, sides in kept for fields in self._task.stored(sides)]
        store.append(examples)
        self._lengths["target"].add(self._task.tokens(np.array([len(one[-1]) for one in examples], dtype=np.int64)))
        if self._paired:
            self._lengths["source"].add(np.array([len(sides[0]) + 1 for _, sides in kept], dtype=np.int64))
        return len(examples)

    def write(
        self,
        folder: Path,
        corpora: Sequence[list[FileGroup]],
        valid: list[FileGroup],
        held_out: set[str],
        left_out: set[str],
    ) -> Audit:
        """Records whose first text is in `held_out` join `self.valid`, and those in `left_out` are dropped."""
        valid_reports, reports = self.read_valid(valid), []
        overlap, store = Overlap([record.texts for record in self.valid]), StoreWriter(folder, self._task.id_range)
        for sources in corpora:
            tallies = [Tally() for _ in sources]
            for source, tally in zip(sources, tallies, strict=True):
                for kept in self._encode(source, tally, self._settings.overlong, self._task.room):
                    overlap.look_in([record.texts for record, _ in kept])
                    trained = []
                    for record, sides in kept:
                        if record.texts[0] in held_out:
                            self.valid.append(record)
                        elif record.texts[0] not in left_out:
                            trained.append((record, sides))
                        elif not record.continued:
                            tally.kept -= 1
                            tally.drop("in_validation", record.line)
                    tally.examples += self._store(trained, store)
                    with (folder / HASHES).open("ab") as file:
                        file.write(example_hashes(record.texts for record, _ in trained).data)
            if not any(tally.examples for tally in tallies) and any(one.dropped["in_validation"] for one in tallies):
                raise UserError(
                    f"{names(sources[0])}: the validation data holds all of it, so none is left to train on"
                )
            check_usable(sources, tallies, self._settings.max_length)
            if not any(tally.examples for tally in tallies):
                raise UserError(f"{names(sources[0])}: all of it was held out. Give --valid, or hold out less.")
            reports += [tally.report() for tally in tallies]

        self._task.check_corpus()
        validation = {"examples": len(self.valid), "corpora": valid_reports, "overlap": overlap.close()}
        validation["left_out"] = bool(left_out)
        return combined(reports) | {
            "unit": "pair" if self._paired else self._settings.unit or "text",
            "held_out": 0 if valid else len(self.valid),
            "corpora": reports,
            "valid": validation if self.valid else None,
            "vocabulary": self._losses.close(),
            "lengths": {side: lengths.close() for side, lengths in self._lengths.items()},
        }
