"""The HTML report of one or more runs. All text that comes from a run is escaped where it is inserted."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from itertools import cycle, pairwise
from os import PathLike
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from seqsmith.config import Flat, build
from seqsmith.config.loading import read_yaml, shareable
from seqsmith.data.findings import summary
from seqsmith.evaluation.metrics import ranking
from seqsmith.utils import UserError
from seqsmith.utils.console import duration
from seqsmith.utils.files import read_json_lines, read_small, write_atomic, written_by_run

REPORT, SAMPLES = "report.html", "samples.jsonl"
COLOURS = ("#1f6feb", "#d1570a", "#1a7f37", "#a040c0", "#c4302b", "#0a8a8a", "#7a6a00", "#57606a")
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 440, 250, 52, 16, 10, 40  # a chart's size and margins
_MOST_POINTS = 500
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


class _Series(NamedTuple):
    name: str
    points: Sequence[tuple[float, float]]
    colour: str
    dashed: bool = False


def _ticks(low: float, high: float, whole: bool) -> list[float]:
    """Return round numbers for an axis, from at or below `low` to at or above `high`. `whole` asks for integers."""
    rough = (high - low or abs(high) or 1) / 5
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    step = max(1, step) if whole else step
    first = math.floor(low / step)
    return [number * step for number in range(first, max(first + 1, math.ceil(high / step)) + 1)]


def _label(value: float) -> str:
    for unit, size in (("M", 1e6), ("k", 1e3)):
        if abs(value) >= size:
            return f"{value / size:.4g}{unit}"
    return f"{value:.4g}"


def _chart(title: str, x_label: str, lines: Sequence[_Series], from_zero: bool = False, marks: bool = True) -> str:
    """Return a line chart as inline SVG, or an empty string if there are no points to draw."""
    lines = [line._replace(points=[point for point in line.points if math.isfinite(sum(point))]) for line in lines]
    if not (lines := [line for line in lines if line.points]):
        return ""
    xs, ys = zip(*(point for line in lines for point in line.points), strict=True)
    columns, rows = _ticks(0, max(xs), whole=True), _ticks(0 if from_zero else min(ys), max(ys), whole=False)

    def x(value: float) -> float:
        return round(_LEFT + (_WIDTH - _LEFT - _RIGHT) * value / columns[-1], 1)

    def y(value: float) -> float:
        return round(_TOP + (_HEIGHT - _TOP - _BOTTOM) * (rows[-1] - value) / (rows[-1] - rows[0]), 1)

    parts = [f'<text x="{x(columns[-1] / 2)}" y="{_HEIGHT - 4}" text-anchor="middle">{escape(x_label)}</text>']
    for value in rows:
        parts.append(f'<path class="grid" d="M{_LEFT} {y(value)}H{_WIDTH - _RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(value) + 4}" text-anchor="end">{_label(value)}</text>')
    parts += [f'<text x="{x(one)}" y="{_HEIGHT - 23}" text-anchor="middle">{_label(one)}</text>' for one in columns]
    key = ""
    for line in lines:
        points = [*line.points[: -1 : 1 + len(line.points) // _MOST_POINTS], line.points[-1]]
        path = " ".join(f"{x(a)},{y(b)}" for a, b in points)
        dashes = ' stroke-dasharray="5 4"' if line.dashed else ""
        parts.append(f'<polyline points="{path}" stroke="{line.colour}"{dashes}/>')
        if marks:
            marked = points if len(points) <= 40 else points[-1:]
            for a, b in marked:
                tip = f"<title>{escape(line.name)}: {b:.4g} at {a:,.0f}</title>"
                parts.append(f'<circle cx="{x(a)}" cy="{y(b)}" r="3" fill="{line.colour}">{tip}</circle>')
        if len(lines) > 1:
            key += f'<span style="color:{line.colour}">{"╍╍" if line.dashed else "━━"} {escape(line.name)}</span> '
    drawing = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
    return f"<figure><figcaption>{escape(title)}</figcaption>{drawing}<p>{key}</p></figure>"


class _Run(NamedTuple):
    name: str
    colour: str
    settings: Flat
    audit: dict[str, Any]
    records: list[dict[str, Any]]
    samples: list[dict[str, Any]]

    def of(self, kind: str) -> list[dict[str, Any]]:
        """Return the records of `train`, or of the validation set with this name."""
        return [record for record in self.records if record.get("set", record["kind"]) == kind]


def _read(path: Path, name: str, colour: str) -> _Run:
    if not (path / "metrics.jsonl").exists():
        raise UserError(f"{path} is not a run: it has no metrics.jsonl")
    audit = json.loads(read_small(path / "data.json", "an audit", megabytes=256))
    records, samples = (read_json_lines(path / file) for file in ("metrics.jsonl", SAMPLES))
    # The page may be passed on, so it names files without their folders.
    validation_corpora = audit["valid"]["corpora"] if audit["valid"] else []
    for corpus in (*audit["corpora"], *validation_corpora):
        for file in corpus["files"]:
            # The run may come from another platform, and Windows' paths know both separators.
            audit["warnings"] = [warning.replace(file, PureWindowsPath(file).name) for warning in audit["warnings"]]
    return _Run(name, colour, shareable(build(read_yaml(path / "config.yaml"))), audit, records, samples)


def _row(cells: Iterable[object], tag: str = "td", kind: str = "") -> str:
    return f'<tr class="{kind}">' + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"


def _overview(runs: list[_Run]) -> Iterator[str]:
    yield "<table>" + _row(("Run", "Task", "Updates", "Training time", "Best validation"), "th")
    for run in runs:
        last = [{"step": 0, "seconds": 0}, *run.of("train")][-1]
        metric = run.settings["validation.metrics"][0]
        best = ""
        if valid := run.of("valid"):
            record = max(valid, key=lambda record: ranking(record, metric))
            best = f"{metric} {record[metric]:.4g} at update {record['step']:,}"
        steps = f"{last['step']:,} of {run.settings['steps']:,}"
        yield _row((run.name, run.settings["task"], steps, duration(last["seconds"]), best))
    yield "</table>"


def _curves(runs: list[_Run]) -> Iterator[str]:
    def lines(value: str, *kinds: str) -> list[_Series]:
        found = []
        for run in runs:
            for kind in kinds:
                name = run.name
                if kind != "train" and run.of("previous"):
                    name += ", old data" if kind == "previous" else ", new data"
                points = [(record["step"], record[value]) for record in run.of(kind) if value in record]
                found.append(_Series(name, points, run.colour, dashed=kind == "previous"))
        return found

    yield _chart("Training loss", "update", lines("loss", "train"))
    for metric in dict.fromkeys(["loss", *(name for run in runs for name in run.settings["validation.metrics"])]):
        yield _chart(f"Validation {metric}", "update", lines(metric, "valid", "previous"))
    yield _chart("Learning rate", "update", lines("lr", "train"), from_zero=True)
    speeds = []
    for run in runs:
        spans = pairwise([{"tokens": 0, "seconds": 0}, *run.of("train")])
        points = [(b["step"], (b["tokens"] - a["tokens"]) / max(1e-9, b["seconds"] - a["seconds"])) for a, b in spans]
        speeds.append(_Series(run.name, points, run.colour))
    yield _chart("Target tokens per second", "update", speeds, from_zero=True)
    yield _chart("Gradient norm", "update", lines("grad_norm", "train"), from_zero=True)


def _data(run: _Run) -> Iterator[str]:
    yield "<pre>" + escape("\n".join(summary(run.audit))) + "</pre>"
    yield from (f'<p class="warning">Warning: {escape(warning)}</p>' for warning in run.audit["warnings"])
    for reason, examples in run.audit.get("noise_examples", {}).items():
        yield "<table>" + _row((f"Dropped: {reason.replace('_', ' ')}", *list(examples[0])[4:]), "th")
        yield "".join(_row((f"{one['file']}, line {one['line']}", *list(one.values())[4:])) for one in examples)
        yield "</table>"
    yield '<div class="charts">'
    for side, lengths in run.audit["lengths"].items():
        counts = lengths["histogram"]
        width = 1 + len(counts) // 60
        edges = range(0, len(counts), width)
        bars = [(edge + end, sum(counts[edge : edge + width])) for edge in edges for end in (0, width)]
        outline = _Series("examples", [(0, 0), *bars, (bars[-1][0], 0)], run.colour)
        yield _chart(f"Examples by {side} length", "tokens", [outline], from_zero=True, marks=False)
    yield "</div>"


def _samples(run: _Run) -> Iterator[str]:
    steps = sorted({sample["step"] for sample in run.samples})
    shown = steps[:: -1 - len(steps) // (_MOST_SAMPLED_STEPS + 1)]
    texts = list(dict.fromkeys((sample["input"], sample["reference"]) for sample in run.samples))
    # In format version 1, a continued run's fourth sample is from the old data, which is not this run's to show.
    for given, reference in texts[:3]:
        outputs = {one["step"]: one["output"] for one in run.samples if one["input"] == given and one["step"] in shown}
        yield "<table>" + _row(("input", given), "th") + _row(("reference", reference))
        yield "".join(map(_row, outputs.items())) + "</table>"


def _settings(runs: list[_Run]) -> Iterator[str]:
    yield "<table>" + _row(("Setting", *(run.name for run in runs)), "th")
    for name in dict.fromkeys(name for run in runs for name in run.settings):
        values = [run.settings.get(name, "") for run in runs]
        shown = [", ".join(map(str, value)) if isinstance(value, list) else value for value in values]
        yield _row((name, *shown), kind="differs" if any(value != values[0] for value in values) else "")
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
                which = f": {escape(run.name)}" if len(runs) > 1 else ""
                yield from (f"<h2>{heading}{which}</h2>", *parts)
    yield from ("<h2>Settings</h2>", *_settings(runs), "</html>")


def report(runs: Sequence[str | PathLike[str]], out: str | PathLike[str] | None = None) -> Path:
    """Write the report and return its path: by default report.html, in a single run or else in the working folder."""
    paths = [Path(run) for run in ([runs] if isinstance(runs, str | PathLike) else runs)]
    if not paths:
        raise UserError("give a run folder")
    names = [path.resolve().name for path in paths]
    if len(set(names)) < len(names):
        names = [f"{name} ({number})" for number, name in enumerate(names, 1)]
    try:
        page = "\n".join(_page(list(map(_read, paths, names, cycle(COLOURS)))))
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
