"""What was read from a file, what was kept, and what was dropped for which reason."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from seqsmith.console import log
from seqsmith.errors import UserError
from seqsmith.text.paths import Source
from seqsmith.text.record import Record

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
    """Of one source. Always, read = kept + all that was dropped."""

    kept: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    first_dropped: dict[str, list[int]] = field(default_factory=dict)
    sliced: int = 0
    sliced_tokens: int = 0
    examples: int = 0  # in the store: less what is held out, and one for each window
    drift: dict[str, int] | None = None
    mismatch: str | None = None
    # Of a TSV that is read as plain text: rows with quotes around both cells, and with a cell that doubles its quotes.
    wrapped: int = 0
    doubled: int = 0

    def drop(self, reason: str, line: int) -> None:
        self.dropped[reason] += 1
        if self.dropped[reason] <= LINES_NAMED:
            self.first_dropped.setdefault(reason, []).append(line)

    def count(self, record: Record) -> None:
        """For text that is taken whatever its length."""
        if record.fault and not record.continued:
            self.drop(record.fault, record.line)
        self.kept += not (record.fault or record.continued)

    def report(self) -> Audit:
        return {"read": self.kept + self.dropped.total()} | vars(self)


def combined(reports: Sequence[Audit]) -> Audit:
    totals: Audit = {name: sum(report[name] for report in reports) for name in ("read", "kept")}
    return totals | {"dropped": sum((report["dropped"] for report in reports), Counter[str]())}


def check_usable(sources: Sequence[Source], tallies: Sequence[Tally], max_length: int) -> None:
    """Losing most of a corpus means a wrong file or setting, not noise. Blank lines hold no text to lose."""
    totals, files = combined([tally.report() for tally in tallies]), [str(file) for one in sources for file in one]
    where = ", ".join(files[:4]) + ", ..." * (len(files) > 4)
    for reason, problem in UNUSABLE.items():
        if (count := totals["dropped"][reason]) > totals["kept"]:
            problem = problem.replace("--max-length", f"--max-length {max_length} tokens")
            line = next(tally.first_dropped[reason][0] for tally in tallies if reason in tally.first_dropped)
            raise UserError(f"{where}: from line {line} on, {count} of {totals['read']} records {problem}")
    if not totals["kept"]:
        raise UserError(f"{where}: the corpus is empty, or has no usable text")


def report_files(files: Sequence[Path], tallies: Sequence[Tally]) -> None:
    """For commands that read monolingual text without an audit: refuse it, or say what was dropped."""
    check_usable([(file,) for file in files], tallies, max_length=0)
    for file, tally in zip(files, tallies, strict=True):
        for finding in drops(tally.report(), paired=False):
            log.warning(f"{file}: {finding}")


def drops(report: Audit, paired: bool) -> Iterator[str]:
    for reason, count in report["dropped"].items():
        if paired or reason != "empty":  # a blank line of monolingual text is no loss
            lines = ", ".join(map(str, report["first_dropped"][reason])) + ", ..." * (count > LINES_NAMED)
            yield f"dropped {count:,} {_REASONS[reason]}, at line{'s' * (count > 1)} {lines}"
