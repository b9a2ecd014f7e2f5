"""The audit of a corpus: what was kept and dropped, its lengths, and what the vocabulary loses. It is data.json."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from seqsmith.data.readers.pairs import quoting_signs
from seqsmith.data.readers.paths import FileGroup
from seqsmith.data.readers.record import Record
from seqsmith.tasks.base import Sides
from seqsmith.utils import UserError, log
from seqsmith.utils.sequences import Ints, Texts
from seqsmith.vocab import Vocabulary
from seqsmith.vocab.lists import ListVocabulary
from seqsmith.vocab.paired import sides_of

Audit = dict[str, Any]

_REASONS = {
    "empty": "with an empty side",
    "too_long": "longer than --max-length",
    "columns": "without exactly two tab-separated columns",
    "header": "that is a header row",
    "no_text": "with no text in its content, text or --text-key field",
    "bad_unicode": "with an escape that is half a character",
    "in_validation": "that the validation data also holds",
}
UNUSABLE = {
    "too_long": "are longer than --max-length. Raise it, or give shorter lines.",
    "columns": "do not have two tab-separated columns. Give a source and a target file, or a two-column TSV.",
    "no_text": "have no text in a content or text field. Name the field with --text-key.",
}
LINES_NAMED = 5


@dataclass
class Tally:
    """The counts for one file or one pair of files. What was read is always what was kept plus what was dropped."""

    kept: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    first_dropped: dict[str, list[int]] = field(default_factory=dict)
    sliced: int = 0
    sliced_tokens: int = 0
    examples: int = 0  # in the store, which has none that are held out, and one for each window of a long text
    drift: dict[str, int] | None = None
    mismatch: str | None = None
    # In a TSV that is read as plain text: the rows with quotes around both cells, and those with doubled quotes.
    wrapped: int = 0
    doubled: int = 0

    def drop(self, reason: str, line: int) -> None:
        self.dropped[reason] += 1
        if self.dropped[reason] <= LINES_NAMED:
            self.first_dropped.setdefault(reason, []).append(line)

    def count(self, record: Record) -> None:
        """Count a record that is kept whatever its length."""
        if record.fault and not record.continued:
            self.drop(record.fault, record.line)
        elif not record.continued:
            self.kept += 1

    def count_quotes(self, rows: Iterable[Texts]) -> None:
        for wrapped, doubled in map(quoting_signs, rows):
            self.wrapped += wrapped
            self.doubled += doubled

    def report(self) -> Audit:
        return {"read": self.kept + self.dropped.total()} | vars(self)


def combined(reports: Sequence[Audit]) -> Audit:
    totals: Audit = {name: sum(report[name] for report in reports) for name in ("read", "kept")}
    return totals | {"dropped": sum((report["dropped"] for report in reports), Counter[str]())}


def _first_few(items: Sequence[object], total: int) -> str:
    return ", ".join(map(str, items if len(items) == total else [*items, "..."]))


def file_reports(audit: Audit) -> list[Audit]:
    """Return the report on each file or pair of files, those for training first."""
    return [*audit["corpora"], *(audit["valid"]["corpora"] if audit["valid"] else [])]


def looks_quoted(report: Audit) -> bool:
    """Return whether a TSV that was read as plain text has a spreadsheet's quotes."""
    return report["doubled"] > 0 or report["wrapped"] > 0.9 * report["read"]


def check_usable(groups: Sequence[FileGroup], tallies: Sequence[Tally], max_length: int) -> None:
    """Refuse a corpus of which most is lost, which means a wrong file or setting. Blank lines are no loss."""
    totals, files = combined([tally.report() for tally in tallies]), [str(file) for one in groups for file in one]
    where, usable = _first_few(files[:4], len(files)), totals["kept"] + totals["dropped"]["in_validation"]
    for reason, problem in UNUSABLE.items():
        if (count := totals["dropped"][reason]) > usable:
            problem = problem.replace("--max-length", f"--max-length {max_length} tokens")
            line = next(tally.first_dropped[reason][0] for tally in tallies if reason in tally.first_dropped)
            raise UserError(f"{where}: from line {line} on, {count} of {totals['read']} records {problem}")
    if not usable:
        raise UserError(f"{where}: the corpus is empty, or has no usable text")


def report_files(files: Sequence[Path], tallies: Sequence[Tally]) -> None:
    """Refuse monolingual text that is unusable, or say what was dropped. It serves commands that have no audit."""
    check_usable([(file,) for file in files], tallies, max_length=0)
    for file, tally in zip(files, tallies, strict=True):
        for finding in drops(tally.report(), paired=False):
            log.warning(f"{file}: {finding}")


def drops(report: Audit, paired: bool) -> Iterator[str]:
    for reason, count in report["dropped"].items():
        if paired or reason != "empty":  # a blank line of monolingual text is no loss
            lines = _first_few(report["first_dropped"][reason], count)
            yield f"dropped {count:,} {_REASONS[reason]}, at {'lines' if count > 1 else 'line'} {lines}"


class Overlap:
    """Counts how much of the validation data the training data also holds."""

    def __init__(self, valid: Sequence[Texts]) -> None:
        paired = any(len(texts) == 2 for texts in valid)
        self._parts = (
            {"pairs": slice(2), "sources": slice(1), "targets": slice(1, 2)} if paired else {"texts": slice(1)}
        )
        self._unseen = {kind: {texts[part] for texts in valid} for kind, part in self._parts.items()}
        self._sizes = {kind: len(unseen) for kind, unseen in self._unseen.items()}

    def look_in(self, training: Sequence[Texts]) -> None:
        for kind, part in self._parts.items():
            self._unseen[kind].difference_update(texts[part] for texts in training)

    def report(self) -> dict[str, int]:
        return {kind: self._sizes[kind] - len(unseen) for kind, unseen in self._unseen.items()}


class Lengths:
    """A histogram of the tokens in each sequence, EOS included."""

    def __init__(self, max_length: int) -> None:
        self._counts = np.zeros(max_length + 1, dtype=np.int64)

    def add(self, lengths: Ints) -> None:
        np.add.at(self._counts, lengths, 1)

    def report(self) -> Audit:
        counts = np.trim_zeros(self._counts, "b")
        tokens = int(counts @ np.arange(len(counts)))
        median, long = np.searchsorted(counts.cumsum(), counts.sum() * np.array([0.5, 0.999])).tolist()
        return {
            "tokens": tokens,
            "median": median,
            "p99.9": long,
            "max": len(counts) - 1,
            "histogram": counts.tolist(),
        }


class Coverage:
    """Measures what a vocabulary loses of the text: unknown tokens, and text that does not decode to itself."""

    _ROUND_TRIPS = 2000

    def __init__(self, vocab: Vocabulary) -> None:
        self._vocab = vocab
        self._tokens, self._unknown = [0, 0], [0, 0]  # of the source, or the only text, and of the target
        self._tried = self._altered = 0
        self._lacking: Counter[str] = Counter()
        self._is_unknown = cache(lambda side, character: side.unk in side.encode([character])[0])

    def add(self, records: Sequence[Texts], encoded: Sequence[Sides]) -> None:
        sides = self._vocab.source, self._vocab
        columns = zip(sides, zip(*records, strict=True), zip(*encoded, strict=True), strict=False)
        for side, (vocab, texts, sequences) in enumerate(columns):
            self._add(side, vocab, texts, sequences)

    def _add(self, side: int, vocab: Vocabulary, texts: Sequence[str], sequences: Sequence[list[int]]) -> None:
        self._tokens[side] += sum(map(len, sequences))
        if (unk := vocab.unk) is not None:
            for text, tokens in zip(texts, sequences, strict=True):
                if unk in tokens:
                    self._unknown[side] += tokens.count(unk)
                    self._lacking.update(self._lacked(vocab, text))
        decoded = vocab.decode(sequences[: self._ROUND_TRIPS // 2] if self._tried < self._ROUND_TRIPS else [])
        self._tried += len(decoded)
        self._altered += sum(
            "".join(back.split()) != "".join(text.split()) for back, text in zip(decoded, texts, strict=False)
        )

    def _lacked(self, vocab: Vocabulary, text: str) -> list[str]:
        """Return what is unknown in the text: whole tokens for a word list, and characters for other vocabularies."""
        own = sides_of(vocab)[1]
        if isinstance(own, ListVocabulary):
            return own.missing(text)
        return [character for character in text if self._is_unknown(own, character)]

    def report(self) -> Audit:
        return {
            "size": self._vocab.size,
            "unknown_rate": sum(self._unknown) / max(1, sum(self._tokens)),
            "unknown_by_side": list(zip(self._unknown, self._tokens, strict=True)),
            "unknown_characters": dict(self._lacking.most_common(10)),
            "altered_rate": self._altered / max(1, self._tried),
        }
