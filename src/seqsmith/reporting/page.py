"""What the page says. Every text from a run is escaped where it is put in."""

import json
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from seqsmith.config import Flat, build
from seqsmith.config.loading import read_yaml, shareable
from seqsmith.data.findings import summary
from seqsmith.evaluation.metrics import ranking
from seqsmith.reporting.chart import COLOURS, Series, chart
from seqsmith.utils import UserError
from seqsmith.utils.console import duration
from seqsmith.utils.files import read_json_lines, read_small, write_atomic, written_by_run

REPORT, SAMPLES = "report.html", "samples.jsonl"
_MOST_SAMPLED_STEPS = 8
_MARK = '<meta name="generator" content="seqsmith">'
_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1380px; margin: 2em auto; padding: 0 1em }
h1, td, th { overflow-wrap: anywhere } h2 { margin-top: 1.6em }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(340px, 1fr)); gap: 0.5em 1.5em }
figure, figure p { margin: 0; font-size: 13px } figure span { display: inline-block; margin-right: 0.7em }
figcaption { font-size: 15px; font-weight: 600 }
svg text { font-size: 12px; fill: currentColor } .grid { stroke: #8884 } polyline { fill: none; stroke-width: 1.8 }
table { border-collapse: collapse; margin-bottom: 1em } .warning, .differs { background: #e8b00030 }
td, th { text-align: left; vertical-align: top; padding: 3px 14px 3px 6px; border-bottom: 1px solid #8884 }
td:first-child, th:first-child { min-width: 5.5em } pre { white-space: pre-wrap; font: inherit }
</style>"""


class _Run(NamedTuple):
    name: str
    colour: str
    settings: Flat
    audit: dict[str, Any]
    records: list[dict[str, Any]]
    samples: list[dict[str, Any]]

    def of(self, kind: str) -> list[dict[str, Any]]:
        """`train`, or a validation set's name."""
        return [record for record in self.records if record.get("set", record["kind"]) == kind]


def _read(path: Path, name: str, colour: str) -> _Run:
    if not (path / "metrics.jsonl").exists():
        raise UserError(f"{path} is not a run: it has no metrics.jsonl")
    audit = json.loads(read_small(path / "data.json", "an audit", megabytes=256))
    records, samples = (read_json_lines(path / file) for file in ("metrics.jsonl", SAMPLES))
    # The page may be passed on, so it names files without their folders.
    for corpus in (*audit["corpora"], *(audit["valid"]["corpora"] if audit["valid"] else ())):
        for file in corpus["files"]:
            audit["warnings"] = [warning.replace(file, Path(file).name) for warning in audit["warnings"]]
    return _Run(name, colour, shareable(build(read_yaml(path / "config.yaml"))), audit, records, samples)


def _row(cells: Iterable[object], tag: str = "td", kind: str = "") -> str:
    return f'<tr class="{kind}">' + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"


def _overview(runs: list[_Run]) -> Iterator[str]:
    yield "<table>" + _row(("Run", "Task", "Updates", "Training time", "Best validation"), "th")
    for run in runs:
        last, metric, best = (
            [{"step": 0, "seconds": 0}, *run.of("train")][-1],
            run.settings["validation.metrics"][0],
            "",
        )
        if valid := run.of("valid"):
            record = max(valid, key=lambda record: ranking(record, metric))
            best = f"{metric} {record[metric]:.4g} at update {record['step']:,}"
        steps = f"{last['step']:,} of {run.settings['steps']:,}"
        yield _row((run.name, run.settings["task"], steps, duration(last["seconds"]), best))
    yield "</table>"


def _curves(runs: list[_Run]) -> Iterator[str]:
    def lines(value: str, *kinds: str) -> list[Series]:
        found = []
        for run in runs:
            for kind in kinds:
                domain = {"valid": "new data", "previous": "old data"}.get(kind, "") * bool(run.of("previous"))
                points = [(record["step"], record[value]) for record in run.of(kind) if value in record]
                found.append(
                    Series(", ".join(filter(None, (run.name, domain))), points, run.colour, kind == "previous")
                )
        return found

    yield chart("Training loss", "update", lines("loss", "train"))
    for metric in dict.fromkeys(["loss", *(name for run in runs for name in run.settings["validation.metrics"])]):
        yield chart(f"Validation {metric}", "update", lines(metric, "valid", "previous"))
    yield chart("Learning rate", "update", lines("lr", "train"), from_zero=True)
    speeds = []
    for run in runs:
        spans = pairwise([{"tokens": 0, "seconds": 0}, *run.of("train")])
        points = [(b["step"], (b["tokens"] - a["tokens"]) / max(1e-9, b["seconds"] - a["seconds"])) for a, b in spans]
        speeds.append(Series(run.name, points, run.colour))
    yield chart("Target tokens per second", "update", speeds, from_zero=True)
    yield chart("Gradient norm", "update", lines("grad_norm", "train"), from_zero=True)


def _data(run: _Run) -> Iterator[str]:
    yield "<pre>" + escape("\n".join(summary(run.audit))) + "</pre>"
    yield from (f'<p class="warning">Warning: {escape(warning)}</p>' for warning in run.audit["warnings"])
    yield '<div class="charts">'
    for side, lengths in run.audit["lengths"].items():
        counts, width = lengths["histogram"], 1 + len(lengths["histogram"]) // 60
        edges = range(0, len(counts), width)
        bars = [(edge + end, sum(counts[edge : edge + width])) for edge in edges for end in (0, width)]
        outline = Series("examples", [(0, 0), *bars, (bars[-1][0], 0)], run.colour)
        yield chart(f"Examples by {side} length", "tokens", [outline], from_zero=True, marks=False)
    yield "</div>"


def _samples(run: _Run) -> Iterator[str]:
    steps = sorted({sample["step"] for sample in run.samples})
    shown = steps[:: -1 - len(steps) // (_MOST_SAMPLED_STEPS + 1)]
    texts = list(dict.fromkeys((sample["input"], sample["reference"]) for sample in run.samples))
    # In format version 1, a continued run's fourth sample is from the old data, which is not this run's to show.
    for given, reference in texts[:3]:
        own = (sample for sample in run.samples if sample["input"] == given and sample["step"] in shown)
        yield "<table>" + _row(("input", given), "th") + _row(("reference", reference))
        yield "".join(_row(pair) for pair in {sample["step"]: sample["output"] for sample in own}.items()) + "</table>"


def _settings(runs: list[_Run]) -> Iterator[str]:
    yield "<table>" + _row(("Setting", *(run.name for run in runs)), "th")
    for name in dict.fromkeys(name for run in runs for name in run.settings):
        values = [run.settings.get(name, "") for run in runs]
        shown = [", ".join(map(str, value)) if isinstance(value, list) else value for value in values]
        yield _row((name, *shown), kind="differs" * any(value != values[0] for value in values))
    yield "</table>"


def _page(runs: list[_Run]) -> Iterator[str]:
    title = escape(", ".join(run.name for run in runs))
    yield from (
        _HEAD.replace("<style>", f"{_MARK}<style>"),
        f"<title>{title}</title><h1>{title}</h1>",
        *_overview(runs),
    )
    yield from ('<h2>Curves</h2><div class="charts">', *_curves(runs), "</div>")
    for heading, section in (("Data", _data), ("Sample outputs, by update", _samples)):
        for run in runs:
            if parts := list(section(run)):
                yield from (f"<h2>{heading}{f': {escape(run.name)}' * (len(runs) > 1)}</h2>", *parts)
    yield from ("<h2>Settings</h2>", *_settings(runs), "</html>")


def report(runs: Sequence[str | PathLike[str]], out: str | PathLike[str] | None = None) -> Path:
    """Write the page and return its path: by default report.html in the run, or for several in the working folder."""
    paths = [Path(run) for run in ([runs] if isinstance(runs, str | PathLike) else runs)]
    if not paths:
        raise UserError("give a run folder")
    names = [path.resolve().name for path in paths]
    names = names if len(set(names)) == len(names) else [f"{name} ({n})" for n, name in enumerate(names, 1)]
    try:
        page = "\n".join(
            _page([_read(*run, COLOURS[n % len(COLOURS)]) for n, run in enumerate(zip(paths, names, strict=True))])
        )
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(f"the records of {', '.join(map(str, paths))} are damaged ({error!r})") from None
    target = Path(out or (paths[0] / REPORT if len(paths) == 1 else REPORT))
    own = target == paths[0] / REPORT and REPORT in written_by_run(paths[0])
    if target.is_file() and target.stat().st_size and not own:
        with target.open("rb") as file:
            if _MARK.encode() not in file.read(1000):
                raise UserError(f"{target} exists and is not a report, so it is not overwritten")
    write_atomic(target, page)
    return target
