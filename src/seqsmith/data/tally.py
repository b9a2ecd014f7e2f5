"""Counts the records that each file kept and dropped, and refuses a corpus of which most is lost."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from seqsmith.data.readers.paths import FileGroup
from seqsmith.data.readers.record import Record
from seqsmith.utils import UserError, log

Audit = dict[str, Any]

_REASONS = {
    "empty": "with an empty side",
    "too_long": "longer than --max-length",
    "columns": "with too few or too many columns",
    "header": "as a header or a title",
    "no_text": "with no text in a field that is read",
    "unfinished": "without a finished translation into the target language",
    "bad_unicode": "with an escape that is half a character",
    "in_validation": "that the validation data also holds",
}
# What cleaning drops. It is summed up for the whole corpus, and not warned of file by file.
NOISE = {
    "repeat": "that repeat an earlier one",
    "untranslated": "whose two sides are the same text",
    "wrong_language": "with a side in the wrong language or script",
    "stub": "with a side that is only a stub",
    "length_ratio": "whose sides differ too much in length",
    "misaligned": "whose sides are not translations of each other",
}
SWAPPED = "swapped"  # the one verdict of cleaning that mends a pair, and does not drop it
UNUSABLE = {
    "too_long": "are longer than --max-length. Raise it, or give shorter lines.",
    "columns": "have too few or too many columns. Put tabs between the columns, or give a CSV the ending .csv.",
    "no_text": "have no text in a field that is read. Name the field with --text-key, or two with --columns.",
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
    mended: int = 0  # of those that are kept

    def drop(self, reason: str, line: int) -> None:
        if reason == SWAPPED:
            self.mended += 1
            return
        self.dropped[reason] += 1
        if self.dropped[reason] <= LINES_NAMED:
            self.first_dropped.setdefault(reason, []).append(line)

    def count(self, record: Record) -> None:
        """Count a record that is kept whatever its length."""
        if record.fault and not record.continued:
            self.drop(record.fault, record.line)
        elif not record.continued:
            self.kept += 1

    def report(self) -> Audit:
        return {"read": self.kept + self.dropped.total()} | vars(self)


def combined(reports: Sequence[Audit]) -> Audit:
    totals: Audit = {name: sum(report[name] for report in reports) for name in ("read", "kept", "mended")}
    return totals | {"dropped": sum((report["dropped"] for report in reports), Counter[str]())}


def _first_few(items: Sequence[object], total: int) -> str:
    return ", ".join(map(str, items if len(items) == total else [*items, "..."]))


def file_reports(audit: Audit) -> list[Audit]:
    """Return the report on each file or pair of files, those for training first."""
    return [*audit["corpora"], *(audit["valid"]["corpora"] if audit["valid"] else [])]


def check_usable(groups: Sequence[FileGroup], tallies: Sequence[Tally], max_length: int) -> None:
    """Refuse a corpus of which most is lost, which means a wrong file or setting. Blank lines are no loss."""
    totals, files = combined([tally.report() for tally in tallies]), [str(file) for one in groups for file in one]
    where = _first_few(files[:4], len(files))
    usable = totals["kept"] + sum(totals["dropped"][reason] for reason in ("in_validation", *NOISE))
    for reason, problem in UNUSABLE.items():
        if (count := totals["dropped"][reason]) > usable:
            problem = problem.replace("--max-length", f"--max-length {max_length} tokens")
            line = next(tally.first_dropped[reason][0] for tally in tallies if reason in tally.first_dropped)
            raise UserError(f"{where}: from line {line} on, {count} of {totals['read']} records {problem}")
    if not usable:
        unfinished = f". Its units are {_REASONS['unfinished']}." if totals["dropped"]["unfinished"] else ""
        raise UserError(f"{where}: the corpus is empty, or has no usable text{unfinished}")


def report_files(files: Sequence[Path], tallies: Sequence[Tally]) -> None:
    """Refuse monolingual text that is unusable, or say what was dropped. It serves commands that have no audit."""
    check_usable([(file,) for file in files], tallies, max_length=0)
    for file, tally in zip(files, tallies, strict=True):
        for finding in drops(tally.report(), paired=False):
            log.warning(f"{file}: {finding}")


def drops(report: Audit, paired: bool) -> Iterator[str]:
    for reason, count in report["dropped"].items():
        if reason in _REASONS and (paired or reason != "empty"):  # a blank line of monolingual text is no loss
            lines = _first_few(report["first_dropped"][reason], count)
            yield f"dropped {count:,} {_REASONS[reason]}, at {'lines' if count > 1 else 'line'} {lines}"
