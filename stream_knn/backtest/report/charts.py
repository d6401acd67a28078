"""Line charts as inline SVG, so that a report needs no script and no plotting library."""

from collections.abc import Callable, Sequence
from html import escape
from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array

_HEIGHT: Final = 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 36, 10, 42  # margins, with room for the labels
_AXIS_STEPS: Final = 5


class Line(NamedTuple):
    name: str
    x: Array
    y: Array
    style: str
    """A class of the report's style sheet."""


class ChartMark(NamedTuple):
    """A vertical line, with a tooltip."""

    x: float
    tip: str
    style: str = "mark"


class Axis(NamedTuple):
    title: str
    label: Callable[[float], str] = "{:.4g}".format
    top: float | None = None
    """Where the axis ends; by default at a round number above the data."""


def chart(
    title: str,
    lines: Sequence[Line],
    x_axis: Axis,
    y_axis: Axis,
    marks: Sequence[ChartMark] = (),
    width: int = 480,
) -> str:
    """Axes start at zero."""
    x_ticks = ticks_of(x_axis, [line.x for line in lines])
    y_ticks = ticks_of(y_axis, [line.y for line in lines])
    right, bottom = width - _RIGHT, _HEIGHT - _BOTTOM

    def across(x: float) -> str:
        return f"{_LEFT + x / x_ticks[-1] * (right - _LEFT):.1f}"

    def up(y: float) -> str:
        return f"{bottom - y / y_ticks[-1] * (bottom - _TOP):.1f}"

    parts = []
    for y in y_ticks:
        parts.append(f'<path class="grid" d="M{_LEFT} {up(y)}H{right}"/>')
        parts.append(svg_text(_LEFT - 6, float(up(y)) + 4, y_axis.label(y), "end"))
    parts += [svg_text(across(x), bottom + 16, x_axis.label(x), "middle") for x in x_ticks]
    parts.append(svg_text((_LEFT + right) / 2, _HEIGHT - 6, x_axis.title, "middle"))
    parts += [
        f'<path class="{kind}" d="M{across(x)} {_TOP}V{bottom}"><title>{escape(tip)}</title></path>'
        for x, tip, kind in marks
    ]
    for line in reversed(lines):
        points = [f"{across(x)} {up(y)}" for x, y in zip(line.x, line.y, strict=True) if y == y]
        if points:  # The closing "h0" makes a single point visible.
            parts.append(f'<path class="line {line.style}" d="M{"L".join(points)}h0"/>')
    keys = "".join(f'<span class="key {each.style}">{escape(each.name)}</span>' for each in lines)
    return (
        f"<figure><figcaption><b>{escape(title)}</b> {escape(y_axis.title)}<br>{keys}</figcaption>"
        f'<svg viewBox="0 0 {width} {_HEIGHT}" role="img" aria-label="{escape(title)}">'
        f"{''.join(parts)}</svg></figure>"
    )


def svg_text(x: float | str, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'


def ticks_of(axis: Axis, series: list[Array]) -> list[float]:
    if axis.top:
        return [axis.top * tick / _AXIS_STEPS for tick in range(_AXIS_STEPS + 1)]
    highest = max(float(np.fmax.reduce(each, initial=0)) for each in series) or 1.0
    power = 10 ** np.floor(np.log10(highest / _AXIS_STEPS))
    step = next(
        power * each for each in (1, 2, 2.5, 5, 10, 20) if power * each * _AXIS_STEPS >= highest
    )
    return [step * tick for tick in range(int(np.ceil(highest / step)) + 1)]
