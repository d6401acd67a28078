"""A backtest as one self-contained page. Every piece of text is escaped as it is put in."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from html import escape
from importlib.resources import files
from typing import Final

import numpy as np

from stream_knn.alert import Eta
from stream_knn.backtest.auc import RiskHistogram
from stream_knn.backtest.items.traces import Trace
from stream_knn.backtest.replay import Backtest
from stream_knn.backtest.report.charts import Axis, ChartMark, Line, chart
from stream_knn.backtest.report.item_text import (
    TitledTable,
    affected,
    disruption_table,
    item_tables,
    item_verdicts,
)
from stream_knn.backtest.report.text import (
    TextTable,
    category_table,
    details,
    figure,
    overview,
    score_table,
    verdict,
)
from stream_knn.backtest.report.trace_chart import trace_chart
from stream_knn.backtest.scorers import ClassScorer
from stream_knn.backtest.summary import DriftSummary
from stream_knn.config import Target
from stream_knn.prediction import Estimate, Prediction
from stream_knn.records.times import DAY

_FULL_WIDTH: Final = 1000
_VALUES_ON_PAGE: Final = 15
_DISRUPTIONS_SHOWN: Final = 30
_WEIGHTS_SHOWN: Final = 40
_NEIGHBORS_SHOWN: Final = 5
_THRESHOLDS: Final = np.linspace(0, 1, 101)
_PERCENT_AXIS: Final = Axis("", "{:.0%}".format, 1.0)
_POLICY: Final = "default-src 'none'; style-src 'unsafe-inline'"


def render(backtest: Backtest) -> str:
    summary = backtest.summary
    title = f"Backtest of {summary.name}"
    body = [_tag("h1", title)]
    for name, target in summary.targets.items():
        sentences = " ".join([verdict(target), *item_verdicts(target)])
        body.append(_tag("p", f"{name}: {sentences}", "verdict"))
    body += [_tag("p", line) for line in overview(summary)]
    body += [_tag("p", line, "notice") for line in (*summary.notices, *map(str, summary.problems))]
    for name in summary.targets:
        body += _target(backtest, name)
    if disruptions := disruption_table(summary, _DISRUPTIONS_SHOWN):
        body.append(_titled(disruptions, "h2"))
    body += [*_support(backtest), *_weights(summary.feature_weights), *_examples(backtest)]
    style = files(__package__).joinpath("report.css").read_text("utf-8")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"{_tag('title', title)}<style>{style}</style></head><body>\n"
        + "\n".join(body)
        + "\n</body></html>\n"
    )


def _tag(name: str, text: str, style: str = "") -> str:
    attribute = f' class="{style}"' if style else ""
    return f"<{name}{attribute}>{escape(text)}</{name}>"


def _table(table: TextTable) -> str:
    head = "".join(_tag("th", cell) for cell in table.head)
    rows = "".join(f"<tr>{''.join(_tag('td', cell) for cell in row)}</tr>" for row in table.rows)
    return f"<table><tr>{head}</tr>{rows}</table>"


def _titled(part: TitledTable, heading: str = "h3") -> str:
    table = f'<div class="wide">{_table(part.table)}</div>'
    return _tag(heading, part.title) + _tag("p", part.note, "note") + table


def _side_by_side(parts: Iterable[str]) -> str:
    return f'<div class="pair">{"".join(f"<div>{part}</div>" for part in parts)}</div>'


def _target(backtest: Backtest, name: str) -> Iterator[str]:
    summary, scorer = backtest.summary.targets[name], backtest.scoreboard.scorers[name]
    yield _tag("h2", name)
    sentences = "".join(_tag("p", line) for line in details(summary))
    yield _side_by_side([_table(score_table(summary)), sentences])
    if summary.events:
        yield from map(_titled, item_tables(summary))
        yield from _traces(backtest.traces[name])
        yield _tag("h3", "Each item's first prediction")
    sums, is_class = backtest.scoreboard.periods.targets[name], isinstance(scorer, ClassScorer)
    losses, measure = (sums.squares, "Brier score") if is_class else (sums.errors, "MAE")
    means = losses / np.where(sums.scored, sums.scored, np.nan)
    names = [each.replace("_", " ") for each in ("model", *scorer.baselines)]
    disruptions = ", and purple lines disruptions" * bool(backtest.summary.disruptions)
    axis = Axis(f"{measure}; lower is better. Red dashes mark drift events{disruptions}.")
    yield _over_time(backtest, "Quality over time", dict(zip(names, means, strict=False)), axis)
    if isinstance(scorer, ClassScorer) and summary.calibration_error is not None:
        yield _side_by_side(_decisions(scorer.risks[0], backtest.engine.config.targets[name]))


def _traces(traces: list[Trace]) -> Iterator[str]:
    if traces:
        yield _tag("h3", "Risk over time")
        note = "These items were picked to show each kind of story; the tables say what is typical."
        dots = "Large dots are events, and small ones timers. An ask raises no alert."
        yield _tag("p", f"{note} {dots}", "note")
        yield _side_by_side(map(trace_chart, traces))


def _mark(event: DriftSummary) -> ChartMark:
    if event.stage is None:
        return ChartMark(
            event.query, f"Drift; moved most: {', '.join(event.features) or 'no feature'}"
        )
    where = f" in {event.stage}" * bool(event.stage)
    tip = f"Disruption{where}, for {affected(event)}: pace {figure(event.pace, '.0%')}"
    return ChartMark(event.query, tip, "mark disruption")


def _over_time(backtest: Backtest, title: str, series: dict[str, np.ndarray], axis: Axis) -> str:
    starts, total = backtest.scoreboard.period_starts, max(backtest.summary.queries, 1)
    days = (np.fmax.reduce(starts) - np.fmin.reduce(starts)) / DAY

    def label(query: float) -> str:
        start = starts[min(int(query * len(starts) / total), len(starts) - 1)]
        if np.isnan(start):
            return f"{query:,.0f}"
        return f"{datetime.fromtimestamp(start, UTC):{'%Y-%m-%d' if days > 6 else '%m-%d %H:%M'}}"

    middles = (np.arange(len(starts)) + 0.5) * total / len(starts)
    lines = [
        Line(n, middles, y, style) for (n, y), style in zip(series.items(), "abc", strict=False)
    ]
    marks = list(map(_mark, backtest.summary.drift))
    return chart(title, lines, Axis("queries, in order", label, total), axis, marks, _FULL_WIDTH)


def _decisions(risks: RiskHistogram, target: Target) -> Iterator[str]:
    predicted, observed = risks.calibration()
    ideal = np.array([0, max(predicted.max(), observed.max())])
    yield chart(
        "Calibration",
        [Line("model, in tenths", predicted, observed, "a"), Line("ideal", ideal, ideal, "c")],
        _PERCENT_AXIS._replace(title="predicted probability", top=None),
        _PERCENT_AXIS._replace(title="observed rate", top=None),
    )
    acts, threshold = risks.decisions(_THRESHOLDS), _PERCENT_AXIS._replace(title="threshold")
    rates = [
        Line("precision", _THRESHOLDS, acts.precision, "a"),
        Line("recall", _THRESHOLDS, acts.recall, "b"),
    ]
    yield chart("Acting from a threshold", rates, threshold, _PERCENT_AXIS)
    alarm, miss = (
        (target.costs.false_positive, target.costs.false_negative) if target.costs else (1, 1)
    )
    costs = alarm * acts.false_positives + miss * acts.false_negatives
    note = f"for each item, at {alarm:g} a false alarm and {miss:g} a miss"
    lowest = f"lowest at {_THRESHOLDS[costs.argmin()]:.0%}"
    yield chart("Cost", [Line(lowest, _THRESHOLDS, costs, "a")], threshold, Axis(note))
    rows = [
        [f"{_THRESHOLDS[at]:.0%}", *(_percent(each.y[at]) for each in rates), f"{costs[at]:.4g}"]
        for at in (5, *range(10, 100, 10))
    ]
    yield _table(TextTable(["Threshold", "Precision", "Recall", "Cost"], rows))


def _percent(share: float) -> str:
    return figure(None if np.isnan(share) else share, ".1%")


def _support(backtest: Backtest) -> Iterator[str]:
    summary, sums = backtest.summary, backtest.scoreboard.periods
    yield _tag("h2", "Support")
    flagged = {"flagged": sums.flagged / np.where(sums.queries, sums.queries, np.nan)}
    axis = Axis("share of queries unlike the samples", "{:.1%}".format)
    yield _over_time(backtest, "Low support over time", flagged, axis)
    tables = (category_table(summary, name, _VALUES_ON_PAGE) for name in summary.categories)
    yield _side_by_side(map(_table, tables))


def _weights(weights: dict[str, float]) -> Iterator[str]:
    if weights:
        yield _tag("h2", "Feature weights")
        yield _tag("p", "How much a difference in each feature counts, at the end of the file.")
        ranked = sorted(weights.items(), key=lambda each: -each[1])[:_WEIGHTS_SHOWN]
        rows = (
            f"<tr>{_tag('td', name)}{_tag('td', f'{weight:.3g}')}"
            f'<td><meter max="{ranked[0][1]:g}" value="{weight:g}"></meter></td></tr>'
            for name, weight in ranked
        )
        yield f"<table>{''.join(rows)}</table>"


def _examples(backtest: Backtest) -> Iterator[str]:
    if backtest.latest is None or not len(backtest.latest):
        return
    latest, (name, scorer) = backtest.latest, next(iter(backtest.scoreboard.scorers.items()))
    answers = latest.targets[name]
    figures = answers.value
    if isinstance(scorer, ClassScorer) and scorer.positive is not None:
        figures = np.where(np.isnan(figures), np.nan, answers.among([scorer.positive])[1][:, 0])
    ranked = np.argsort(figures)[: max(int(np.count_nonzero(~np.isnan(figures))), 1)]
    flagged = np.flatnonzero(latest.low_support)
    picks = [ranked[-1], ranked[len(ranked) // 2], ranked[0], *flagged[-1:]]
    predictions = latest.to_list()
    yield _tag("h2", "A few predictions")
    yield _tag(
        "p", "From the end of the file: a high, a middling and a low one, and one flagged, if any."
    )
    yield _side_by_side(_example(predictions[at]) for at in dict.fromkeys(picks))


def _example(prediction: Prediction) -> str:
    neighbors = prediction.neighbors
    lines = [f"{name}: {_estimate(each)}" for name, each in prediction.targets.items()]
    if prediction.low_support:
        lines.append(f"Low support: {', '.join(prediction.reasons)}")
    rows = zip(neighbors.ids, neighbors.distances, *neighbors.labels.values(), strict=True)
    cells = [[_label(each) for each in row] for row in rows][:_NEIGHBORS_SHOWN]
    table = _table(TextTable(["Neighbor", "Distance", *neighbors.labels], cells))
    return _tag("h3", prediction.id) + "".join(_tag("p", line) for line in lines) + table


def _estimate(estimate: Estimate) -> str:
    text = _label(estimate.value)
    if isinstance(estimate.probabilities, dict) and estimate.value is not None:
        text += f", with probability {estimate.probabilities[str(estimate.value)]:.1%}"
    if isinstance(estimate.eta, Eta):
        return f"{text}; due {estimate.due_time}, expected {estimate.eta.p50}"
    if isinstance(estimate.interval, list):
        return f"{text}, likely from {' to '.join(map(_label, estimate.interval))}"
    return text


def _label(value: str | float | None) -> str:
    return value if isinstance(value, str) else figure(value, ".4g")
