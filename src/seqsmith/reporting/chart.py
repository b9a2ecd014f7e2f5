"""Line charts, as inline SVG."""

import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

COLOURS = ("#1f6feb", "#d1570a", "#1a7f37", "#a040c0", "#c4302b", "#0a8a8a", "#7a6a00", "#57606a")
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 440, 250, 52, 16, 10, 40
_MOST_POINTS = 500


class Series(NamedTuple):
    name: str
    points: Sequence[tuple[float, float]]
    colour: str
    dashed: bool = False


def _ticks(low: float, high: float, whole: bool) -> list[float]:
    """Round numbers, from at or below `low` to at or above `high`."""
    rough = (high - low or abs(high) or 1) / 5
    power = 10 ** math.floor(math.log10(rough))
    step = max(whole, next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough))
    first = math.floor(low / step)
    return [number * step for number in range(first, max(first + 1, math.ceil(high / step)) + 1)]


def _label(value: float) -> str:
    unit, size = next(((unit, size) for unit, size in (("M", 1e6), ("k", 1e3)) if abs(value) >= size), ("", 1))
    return f"{value / size:.4g}{unit}"


def chart(title: str, across: str, lines: Sequence[Series], from_zero: bool = False, marks: bool = True) -> str:
    """Nothing, if there is nothing to draw."""
    lines = [line._replace(points=[point for point in line.points if math.isfinite(sum(point))]) for line in lines]
    if not (lines := [line for line in lines if line.points]):
        return ""
    xs, ys = zip(*(point for line in lines for point in line.points), strict=True)
    columns, rows = _ticks(0, max(xs), whole=True), _ticks(0 if from_zero else min(ys), max(ys), whole=False)

    def x(value: float) -> float:
        return round(_LEFT + (_WIDTH - _LEFT - _RIGHT) * value / columns[-1], 1)

    def y(value: float) -> float:
        return round(_TOP + (_HEIGHT - _TOP - _BOTTOM) * (rows[-1] - value) / (rows[-1] - rows[0]), 1)

    parts = [f'<text x="{x(columns[-1] / 2)}" y="{_HEIGHT - 4}" text-anchor="middle">{escape(across)}</text>']
    for value in rows:
        parts.append(f'<path class="grid" d="M{_LEFT} {y(value)}H{_WIDTH - _RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(value) + 4}" text-anchor="end">{_label(value)}</text>')
    parts += [f'<text x="{x(one)}" y="{_HEIGHT - 23}" text-anchor="middle">{_label(one)}</text>' for one in columns]
    for line in lines:
        points = [*line.points[: -1 : 1 + len(line.points) // _MOST_POINTS], line.points[-1]]
        path, dashes = " ".join(f"{x(a)},{y(b)}" for a, b in points), ' stroke-dasharray="5 4"' * line.dashed
        parts.append(f'<polyline points="{path}" stroke="{line.colour}"{dashes}/>')
        for a, b in (points if len(points) <= 40 else points[-1:]) * marks:
            tip = f"<title>{escape(line.name)}: {b:.4g} at {a:,.0f}</title>"
            parts.append(f'<circle cx="{x(a)}" cy="{y(b)}" r="3" fill="{line.colour}">{tip}</circle>')
    key = "".join(
        f'<span style="color:{line.colour}">{"╍╍" if line.dashed else "━━"} {escape(line.name)}</span> '
        for line in lines * (len(lines) > 1)
    )
    drawing = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
    return f"<figure><figcaption>{escape(title)}</figcaption>{drawing}<p>{key}</p></figure>"
