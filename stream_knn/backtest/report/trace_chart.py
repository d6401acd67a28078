"""One item's risk over its life, as inline SVG. A prediction is drawn where it could be sent."""

from collections.abc import Callable, Iterator
from html import escape
from itertools import compress
from typing import Final

import numpy as np

from stream_knn.backtest.items.thresholds import first_alerts
from stream_knn.backtest.items.traces import Story, Trace
from stream_knn.backtest.report.charts import Axis, svg_text, ticks_of
from stream_knn.backtest.report.item_text import clock_time, span
from stream_knn.config.base import SECONDS
from stream_knn.prediction import BY_ASK, BY_TIMER, TRIGGERS

_WIDTH, _HEIGHT = 480, 270
_LEFT, _RIGHT, _TOP, _BOTTOM = 44, 456, 46, 228  # the edges of the plot
_STRIP_TOP, _STRIP_HEIGHT = 4, 18  # the stages, above it
_LETTER: Final = 7  # about its width
_TITLES: Final[dict[Story, str]] = {
    "caught": "Late, and alerted in time",
    "recovered": "At risk, then recovered",
    "on time": "On time, with no alert",
    "missed": "Late, with no warning",
}
_UNITS: Final = {"days": SECONDS["d"], "hours": SECONDS["h"], "minutes": SECONDS["m"]}
_LEGEND: Final = {"a": "risk", "ask": "ask", "b": "first alert", "c": "threshold"}
# Each dot's radius and style.
_ALERT_DOT, _EVENT_DOT = (5.5, "b"), (3.5, "a")
_DOTS: Final = {BY_ASK: (3.0, "ask"), BY_TIMER: (2.0, "a")}

type _Scale = Callable[[float], float]


def trace_chart(trace: Trace) -> str:
    steps, fate = trace.steps, trace.steps["fate"][0]
    began, due, closed = float(steps["sent"][0]), float(fate["due"]), float(fate["closed_at"])
    length = max(due, closed, began + 1) - began
    name = next((name for name, unit in _UNITS.items() if length >= 3 * unit), "minutes")

    def across(time: float) -> float:
        return round(_LEFT + min(max(time - began, 0) / length, 1) * (_RIGHT - _LEFT), 1)

    parts = []
    for risk in (0, 0.25, 0.5, 0.75, 1):
        parts.append(f'<path class="grid" d="M{_LEFT} {_up(risk)}H{_RIGHT}"/>')
        parts.append(svg_text(_LEFT - 6, _up(risk) + 4, f"{risk:.0%}", "end"))
    for tick in ticks_of(Axis(""), [np.array([length / _UNITS[name]])]):
        if tick * _UNITS[name] <= length:
            x = across(began + tick * _UNITS[name])
            parts.append(svg_text(x, _BOTTOM + 16, f"{tick:g}", "middle"))
    axis = f"{name} from {clock_time(began)} UTC"
    parts.append(svg_text((_LEFT + _RIGHT) / 2, _HEIGHT - 6, axis, "middle"))
    parts.append(f'<path class="line c" d="M{_LEFT} {_up(trace.threshold)}H{_RIGHT}"/>')
    ending = "canceled" if np.isnan(fate["end"]) else "end"
    parts += _stages(trace, across, closed)
    parts += _moments([(across(due), "due", "mark"), (across(closed), ending, "ending")])
    parts += _risks(trace, across, closed)
    keys = "".join(f'<span class="key {style}">{text}</span>' for style, text in _LEGEND.items())
    title = _TITLES[trace.story]
    return (
        f'<figure class="trace"><figcaption><b>{title}</b> {escape(trace.id)}<br>'
        f"{_outcome(trace)}<br>{keys}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title}">'
        f"{''.join(parts)}</svg></figure>"
    )


def _up(risk: float) -> float:
    return round(_BOTTOM - risk * (_BOTTOM - _TOP), 1)


def _outcome(trace: Trace) -> str:
    fate, hour = trace.steps["fate"][0], SECONDS["h"]
    over, verb = fate["closed_at"] - fate["due"], "Canceled" if np.isnan(fate["end"]) else "Ended"
    text = f"{verb} {span(abs(over) / hour)} {'after' if over > 0 else 'before'} it was due."
    for sent in trace.steps["sent"][first_alerts(trace.steps, trace.threshold)].tolist():
        lead = fate["due"] - sent
        text += f" Alerted {span(abs(lead) / hour)} {'before' if lead >= 0 else 'after'}."
    return text


def _stages(trace: Trace, across: _Scale, closed: float) -> Iterator[str]:
    """A strip with a box for each stage. A name that does not fit is left to the box's tooltip."""
    entries = np.flatnonzero(trace.steps["enters"]).tolist() if trace.stages else []
    edges = [across(time) for time in (*trace.steps["sent"][entries], closed)]
    for number, at in enumerate(entries):
        x, width, name = edges[number], max(edges[number + 1] - edges[number], 1), trace.stages[at]
        tip = f"<title>{escape(name)}, from {clock_time(trace.steps['sent'][at])}</title>"
        for y, height, style in (
            (_STRIP_TOP, _STRIP_HEIGHT, "stage"),
            (_TOP, _BOTTOM - _TOP, "band"),
        ):
            box = f'x="{x}" y="{y}" width="{width:.1f}" height="{height}"'
            yield f'<rect class="{style} {"odd" if number % 2 else "even"}" {box}>{tip}</rect>'
        if (room := int(width / _LETTER)) >= min(len(name), 4):
            shown = name if len(name) <= room else f"{name[: room - 1]}…"
            yield svg_text(round(x + width / 2, 1), _STRIP_TOP + 13, shown, "middle")


def _moments(moments: list[tuple[float, str, str]]) -> Iterator[str]:
    """Two vertical lines. Their labels face away from each other, as far as there is room."""
    (left, *_), (right, *_) = moments = sorted(moments)
    second = min(right, _WIDTH - _LETTER * len(moments[1][1]) / 2)
    apart = _LETTER * (len(moments[0][1]) + len(moments[1][1]) + 2) / 2
    for (x, label, style), at in zip(moments, (min(left, second - apart), second), strict=True):
        yield f'<path class="{style}" d="M{x} {_TOP - 4}V{_BOTTOM}"/>'
        yield svg_text(at, _TOP - 8, label, "middle")


def _risks(trace: Trace, across: _Scale, closed: float) -> Iterator[str]:
    steps = trace.steps[~np.isnan(trace.steps["risk"])]
    points = [(across(sent), _up(risk)) for sent, risk in steps[["sent", "risk"]].tolist()]
    # An ask changes nothing, so the line passes it by.
    if line := list(compress(points, steps["trigger"] != BY_ASK)):
        path = "".join(f"H{x}V{y}" for x, y in line)
        yield f'<path class="line a" d="M{line[0][0]} {line[0][1]}{path}H{across(closed)}"/>'
    alerts = first_alerts(steps, trace.threshold)
    for (x, y), step, is_alert in zip(points, steps, alerts, strict=True):
        trigger = int(step["trigger"])
        radius, style = _ALERT_DOT if is_alert else _DOTS.get(trigger, _EVENT_DOT)
        tip = f"<title>{TRIGGERS[trigger]}, {clock_time(step['sent'])}: {step['risk']:.1%}</title>"
        yield f'<circle class="{style}" cx="{x}" cy="{y}" r="{radius}">{tip}</circle>'
