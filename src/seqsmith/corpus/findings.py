"""An audit in words."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from seqsmith.console import log
from seqsmith.corpus.audit import LINES_NAMED, Audit, Tally, check_usable
from seqsmith.text.paths import names

_REASONS = {
    "empty": "with an empty side",
    "too_long": "longer than --max-length",
    "columns": "without exactly two tab-separated columns",
    "header": "that is a header row",
    "no_text": "with no text in its content, text or --text-key field",
    "bad_unicode": "with an escape that is half a character",
}


def summary(audit: Audit) -> Iterator[str]:
    unit = audit["unit"]
    blank = f" ({audit['dropped']['empty']:,} were blank)" if unit != "pair" and "empty" in audit["dropped"] else ""
    held_out = f"; {audit['held_out']:,} are held out for validation" if audit["held_out"] else ""
    yield f"Data: read {audit['read']:,} {unit}s and kept {audit['kept']:,}{blank}{held_out}."
    for side, lengths in audit["lengths"].items():
        yield f"  {side}: {lengths['tokens']:,} tokens, median length {lengths['median']}, longest {lengths['max']}"
    yield f"  vocabulary: {audit['vocabulary']['size']:,} entries"
    if valid := audit["valid"]:
        yield f"  validation: {valid['examples']:,} {unit}s"


def findings(audit: Audit) -> Iterator[str]:
    """What the user should look at."""
    valid, vocabulary = audit["valid"], audit["vocabulary"]
    for report in [*audit["corpora"], *(valid["corpora"] if valid else [])]:
        yield from (f"{names(report['files'])}: {finding}" for finding in _in_files(report, audit["unit"] == "pair"))
    if not valid:
        yield "nothing is held out and there is no --valid, so the run is not validated"
    elif shared := [f"{count} of its {kind}" for kind, count in valid["overlap"].items() if count]:
        yield f"validation overlaps the training data, which also holds {', '.join(shared)}"
    if vocabulary["unknown_rate"]:
        worst = ", ".join(f"{character!r} ({n})" for character, n in vocabulary["unknown_characters"].items())
        yield f"{vocabulary['unknown_rate']:.3%} of tokens are unknown to the vocabulary" + f": {worst}" * bool(worst)
    if vocabulary["altered_rate"]:
        yield f"the vocabulary changes more than white space in {vocabulary['altered_rate']:.1%} of sampled lines"


def report_files(files: Sequence[Path], tallies: Sequence[Tally]) -> None:
    """For commands that read monolingual text without an audit: refuse it, or say what was dropped."""
    check_usable([(file,) for file in files], tallies, max_length=0)
    for file, tally in zip(files, tallies, strict=True):
        for finding in _drops(tally.report(), paired=False):
            log.warning(f"{file}: {finding}")


def _drops(report: Audit, paired: bool) -> Iterator[str]:
    for reason, count in report["dropped"].items():
        if paired or reason != "empty":  # a blank line of monolingual text is no loss
            lines = ", ".join(map(str, report["first_dropped"][reason])) + ", ..." * (count > LINES_NAMED)
            yield f"dropped {count:,} {_REASONS[reason]}, at line{'s' * (count > 1)} {lines}"


def _in_files(report: Audit, paired: bool) -> Iterator[str]:
    if not report["kept"]:
        yield "nothing in it can be used"
    yield from _drops(report, paired)
    if report["sliced"]:
        yield f"sliced {report['sliced']:,} to --max-length, which leaves out {report['sliced_tokens']:,} tokens"
    if drift := report["drift"]:
        side = "target" if drift["shift"] < 0 else "source"
        yield (
            f"the sides drift apart near line {drift['line']}. "
            f"The {side} seems to lack {abs(drift['shift'])} line(s) there."
        )
