"""Puts an audit into words, and refuses data that would give a poor model."""

from collections.abc import Iterable, Iterator

from seqsmith.data.readers.paths import describe_files
from seqsmith.data.tally import NOISE, UNUSABLE, Audit, drops, file_reports
from seqsmith.utils import UserError

_MISMATCHES = {
    "copied": "its source and its target are the same text. Was one file given for both sides?",
    "sorted source": "its source is in sorted order and its target is not, so the lines no longer belong together.",
    "sorted target": "its target is in sorted order and its source is not, so the lines no longer belong together.",
    "unrelated": "the lengths of its sources and its targets are unrelated, so the lines seem not to belong together.",
}
# The shares of a file's lines, or of a side's tokens, past which a fault is more than noise.
_MOST_SLIPPED, _MOST_UNREADABLE, _MOST_EMPTY, _MOST_UNKNOWN = 0.01, 0.1, 0.8, 0.25
_MUCH_NOISE = 0.1  # past which a file gets a warning


def summary(audit: Audit) -> Iterator[str]:
    unit = audit["unit"]
    blank = f" ({audit['dropped']['empty']:,} were blank)" if unit != "pair" and "empty" in audit["dropped"] else ""
    held_out = f"; {audit['held_out']:,} are held out for validation" if audit["held_out"] else ""
    yield f"Data: read {audit['read']:,} {unit}s and kept {audit['kept']:,}{blank}{held_out}."
    yield from cleaning_summary(audit)
    for side, lengths in audit["lengths"].items():
        yield f"  {side}: {lengths['tokens']:,} tokens, median length {lengths['median']}, longest {lengths['max']}"
    yield f"  vocabulary: {audit['vocabulary']['size']:,} entries"
    if valid := audit["valid"]:
        yield f"  validation: {valid['examples']:,} {unit}s"


def cleaning_summary(audit: Audit) -> Iterator[str]:
    """Yield a line for each kind of noise that was found. The audit of a run of format version 1 has none."""
    for reason, words in NOISE.items():
        if count := audit["dropped"].get(reason):
            yield f"  dropped {count:,} {words}"
    if mended := audit.get("mended"):
        yield f"  mended {mended:,} whose sides were swapped"
    if kept := audit.get("repeats", 0) * ("repeat" not in audit["dropped"]):
        yield f"  kept {kept:,} that repeat an earlier one, which --clean would drop"


def findings(audit: Audit) -> Iterator[str]:
    """Yield a warning for each thing that the user should look at."""
    valid, vocabulary = audit["valid"], audit["vocabulary"]
    yield from file_findings(file_reports(audit), audit["unit"] == "pair")
    if not valid:
        yield "nothing is held out and there is no --valid, so the run is not validated"
    elif not valid["left_out"] and (shared := [f"{n} of its {kind}" for kind, n in valid["overlap"].items() if n]):
        yield f"the scores are not on unseen text: the training data holds the validation data, {', '.join(shared)}"
    if vocabulary["unknown_rate"]:
        worst = ", ".join(f"{character!r} ({n})" for character, n in vocabulary["unknown_characters"].items())
        yield f"{vocabulary['unknown_rate']:.3%} of tokens are unknown to the vocabulary: {worst}".removesuffix(": ")
    if vocabulary["altered_rate"]:
        yield f"the vocabulary changes more than white space in {vocabulary['altered_rate']:.1%} of sampled lines"


def file_findings(reports: Iterable[Audit], paired: bool) -> Iterator[str]:
    for report in reports:
        yield from (f"{describe_files(report['files'])}: {finding}" for finding in _in_files(report, paired))


def _in_files(report: Audit, paired: bool) -> Iterator[str]:
    if not (report["kept"] or report["dropped"].keys() & {"in_validation", "repeat"}):
        yield "nothing in it can be used"
    yield from drops(report, paired)
    noise = sum(report["dropped"].get(name, 0) for name in NOISE if name != "repeat")
    if noise > _MUCH_NOISE * report["read"]:
        yield f"cleaning dropped {noise / report['read']:.0%} of it. If those pairs are sound, train with --no-clean."
    if report["sliced"]:
        yield f"sliced {report['sliced']:,} to --max-length, which leaves out {report['sliced_tokens']:,} tokens"
    if report["drift"] or report["mismatch"]:
        yield _misalignment(report)


def _misalignment(report: Audit) -> str:
    if not (drift := report["drift"]):
        return _MISMATCHES[report["mismatch"]]
    return (
        f"the sides drift apart near line {drift['line']}, and about {drift['lines']:,} pairs do not match. "
        f"The {'target' if drift['shift'] < 0 else 'source'} seems to lack {abs(drift['shift'])} line(s) there."
    )


def refuse_unsound(audit: Audit, length_chosen: bool) -> None:
    """Refuse data that would give a poor model. If the user chose --max-length, what it drops is no fault."""
    escape = "To train on it as it is, give --no-strict."
    for report in file_reports(audit):
        where, dropped = describe_files(report["files"]), report["dropped"]
        if report["mismatch"] or (report["drift"] and report["drift"]["lines"] > _MOST_SLIPPED * report["read"]):
            raise UserError(f"{where}: {_misalignment(report)} {escape}")
        # Blank lines between the pairs are normal, so only a file in which nearly every pair lacks a side is refused.
        if audit["unit"] == "pair" and (count := dropped.get("empty", 0)) > _MOST_EMPTY * report["read"]:
            raise UserError(f"{where}: {count} of {report['read']} pairs have an empty side. {escape}")
        for reason, problem in UNUSABLE.items():
            count = 0 if reason == "too_long" and length_chosen else dropped.get(reason, 0)
            if count > max(4, _MOST_UNREADABLE * report["read"]):
                line = report["first_dropped"][reason][0]
                raise UserError(f"{where}: from line {line} on, {count} of {report['read']} records {problem} {escape}")
    for unknown, tokens in audit["vocabulary"]["unknown_by_side"]:
        if unknown > max(20, _MOST_UNKNOWN * tokens):
            worst = ", ".join(map(repr, audit["vocabulary"]["unknown_characters"]))
            raise UserError(
                f"{unknown / tokens:.0%} of the tokens are unknown to the vocabulary, most often {worst}. Segment the "
                f"text as the vocabulary expects, give another, or grow a continued model's with --add-tokens. {escape}"
            )
