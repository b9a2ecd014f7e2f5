"""An audit in words."""

from collections.abc import Iterator

from seqsmith.text.paths import names
from seqsmith.text.tally import Audit, drops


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


def _in_files(report: Audit, paired: bool) -> Iterator[str]:
    if not report["kept"]:
        yield "nothing in it can be used"
    yield from drops(report, paired)
    if report["sliced"]:
        yield f"sliced {report['sliced']:,} to --max-length, which leaves out {report['sliced_tokens']:,} tokens"
    if report["doubled"] or report["wrapped"] > 0.9 * report["read"]:
        yield "it has a spreadsheet's quotes around cells, which are kept as text. To drop them, give --quoted."
    if drift := report["drift"]:
        side = "target" if drift["shift"] < 0 else "source"
        yield (
            f"the sides drift apart near line {drift['line']}. "
            f"The {side} seems to lack {abs(drift['shift'])} line(s) there."
        )
