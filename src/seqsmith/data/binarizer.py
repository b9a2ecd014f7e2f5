"""Writes a token store and its audit from encoded blocks, in bounded memory. An interrupted one goes on later."""

import io
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count, islice
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from seqsmith.data.audit import Coverage, Lengths, Overlap
from seqsmith.data.dataset import HASHES
from seqsmith.data.dropped import DROPPED, DroppedList
from seqsmith.data.encoder import Encoded, Encoder, Validation
from seqsmith.data.readers.paths import describe_files
from seqsmith.data.readers.record import Record
from seqsmith.data.store import StoreWriter
from seqsmith.data.survey import Corpus, Job, Survey
from seqsmith.data.tally import Audit, Tally, check_usable, combined
from seqsmith.tasks import is_paired
from seqsmith.tasks.base import Task
from seqsmith.utils import UserError, log
from seqsmith.utils.console import counting
from seqsmith.utils.workers import in_order


def _save(encoded: Encoded, path: Path) -> None:
    content = io.BytesIO()
    np.savez(content, *encoded[:-1], np.frombuffer(json.dumps(encoded.notes).encode(), np.uint8))
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content.getbuffer())


def _saved(journal: Path) -> Iterator[Encoded]:
    """Yield the blocks that an interrupted command finished, up to the first that is missing or fails its checksum."""
    with suppress(OSError, ValueError, EOFError, BadZipFile):
        for number in count():
            with np.load(io.BytesIO(Path(f"{journal}-{number}").read_bytes())) as file:
                tokens, lengths, sources, hashes, notes = file.values()
            yield Encoded(tokens, lengths, sources, hashes, json.loads(notes.tobytes()))


def _encoded(survey: Survey, encoder: Encoder, journal: Path) -> Iterator[Encoded]:
    """Yield each block of a corpus in order. Those of a large one are made on every core, and kept in `journal`."""
    settings, done = survey.corpus.settings, 0
    if survey.has_split_records and settings.overlong != "window":  # A block then depends on the one before it.
        yield from map(encoder, survey.jobs())
    elif not survey.is_large:
        yield from in_order(encoder, survey.jobs(), settings.workers or 1, settings.scheduler)
    else:
        for encoded in _saved(journal):
            yield encoded
            done += 1
        if done:
            log.info(f"An earlier command tokenised {done / survey.blocks:.0%} of the corpus. Going on from there.")
        with counting("Tokenising blocks", survey.blocks) as show:
            for encoded in in_order(encoder, islice(survey.jobs(), done, None), settings.workers, settings.scheduler):
                _save(encoded, Path(f"{journal}-{done}"))
                yield encoded
                show(done := done + 1)


class Binarizer:
    """The validation set collects in `valid`."""

    def __init__(self, task: Task) -> None:
        self._task, self._settings, self._paired = task, task.settings, is_paired(task.settings)
        sides = ("source", "target") if self._paired else ("target",)
        self._lengths = {side: Lengths(task.settings.max_length) for side in sides}
        self._coverage, self._separated = Counter[str](), False
        self.valid: list[Record] = []

    def _note(self, encoded: Encoded, tallies: list[Tally], corpus: int) -> None:
        notes, tally = encoded.notes, tallies[encoded.notes["group"]]
        tally.kept += notes["kept"]
        tally.sliced += notes["sliced"]
        tally.sliced_tokens += notes["sliced_tokens"]
        tally.examples += len(encoded.lengths) // self._task.fields
        for reason, line, _ in notes["dropped"]:
            tally.drop(reason, line)
        self.valid += [Record(line, tuple(texts), tokens=ids, corpus=corpus) for line, texts, ids in notes["valid"]]
        self._coverage.update(notes["coverage"])

    def read_valid(self, corpus: Corpus, number: int = 0) -> list[Audit]:
        """Read validation files. Monolingual text is kept whole, whatever training does with long text."""
        settings, task = self._settings, self._task
        room = task.format.room(settings.validation.max_length or settings.max_length, task.stacks)
        encoder = Encoder(task, corpus.version, "filter" if self._paired else "window", room, Validation(None))
        tallies = Survey(corpus, task.vocab, budget=0).tallies()
        for place, (group, block) in enumerate(corpus.blocks(task.vocab)):
            self._note(encoder(Job(place, group, block, [])), tallies, number)
        check_usable(corpus.groups, tallies, settings.max_length)
        return [tally.report() for tally in tallies]

    def _store(self, encoded: Encoded, store: StoreWriter, folder: Path) -> None:
        store.append(encoded.tokens, encoded.lengths)
        with (folder / HASHES).open("ab") as file:
            file.write(encoded.hashes.data)
        self._lengths["target"].add(self._task.tokens(encoded.lengths[self._task.fields - 1 :: self._task.fields]))
        if self._paired:
            self._lengths["source"].add(encoded.source_lengths + 1)
        self._separated |= encoded.notes["separated"]

    def write(
        self,
        folder: Path,
        journal: Path,
        surveys: Sequence[Survey],
        valid: Sequence[tuple[int, Corpus]],
        rules: Validation,
    ) -> Audit:
        """Write the store and return its audit. Each validation corpus comes with its training corpus's number."""
        task, settings, reports = self._task, self._settings, []
        valid_reports = [report for number, corpus in valid for report in self.read_valid(corpus, number)]
        rules = rules._replace(given=[record.texts for record in self.valid])
        overlap, store = Overlap(rules.given), StoreWriter(folder)
        dropped = DroppedList(folder / DROPPED, [files for survey in surveys for files in survey.corpus.groups])
        for number, survey in enumerate(surveys):
            groups, tallies = survey.corpus.groups, survey.tallies()
            encoder = Encoder(task, survey.corpus.version, settings.overlong, task.room, rules, survey.filters)
            for encoded in _encoded(survey, encoder, journal / str(number)):
                self._note(encoded, tallies, number)
                self._store(encoded, store, folder)
                overlap.look_in(list(map(tuple, encoded.notes["overlap"])))
                dropped.add(groups[encoded.notes["group"]], encoded.notes["dropped"])
            check_usable(groups, tallies, settings.max_length)
            if not any(tally.examples for tally in tallies):
                where = describe_files(groups[0])
                if not any(tally.kept or tally.dropped["in_validation"] for tally in tallies):
                    raise UserError(f"{where}: cleaning finds nothing but noise in it. To keep it, give --no-clean.")
                raise UserError(f"{where}: all of it is validated on. Give other --valid, or hold out less.")
            reports += [tally.report() for tally in tallies]

        if task.separator is not None and not self._separated:
            raise UserError(f"the separator token {task.vocab.piece(task.separator)!r} never occurs in the corpus")
        validation = {"examples": len(self.valid), "corpora": valid_reports, "overlap": overlap.report()}
        return combined(reports) | {
            "unit": "pair" if self._paired else settings.unit or "text",
            "held_out": len(self.valid) - len(rules.given),
            "repeats": sum(int(survey.repeats.sum()) for survey in surveys),
            "noise_examples": dropped.examples,
            "corpora": reports,
            "valid": validation | {"left_out": bool(rules.left_out)} if self.valid else None,
            "vocabulary": Coverage(task.vocab).report(self._coverage),
            "lengths": {side: lengths.report() for side, lengths in self._lengths.items()},
        }
