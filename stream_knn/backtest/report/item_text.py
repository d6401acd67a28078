"""The tables of items that are followed: their events and stages, alerts and disruptions."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Final, NamedTuple

from stream_knn.backtest.report.text import TextTable, figure
from stream_knn.backtest.summary import BacktestSummary, DriftSummary, GroupSummary, TargetSummary

_EVENT_TITLES: Final = {"first": "first events", "later": "later events", "timers": "timers"}
# From the largest: each unit's name and its length in hours.
_UNITS: Final = (("d", 24.0), ("h", 1.0), ("min", 1 / 60), ("s", 1 / 3600))


class TitledTable(NamedTuple):
    title: str
    note: str
    table: TextTable


def span(hours: float | None) -> str:
    """A length of time, in the largest unit of which it holds two."""
    if hours is None:
        return "-"
    name, unit = next((each for each in _UNITS if abs(hours) >= 2 * each[1]), _UNITS[-1])
    return f"{hours / unit:,.1f} {name}"


def clock_time(seconds: float | None) -> str:
    return "-" if seconds is None else f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M}"


def item_verdicts(target: TargetSummary) -> Iterator[str]:
    """What following the items adds to their first prediction, in a sentence or two."""
    if later := (target.events or {}).get("later"):
        own, best = (
            later.model.brier or 0,
            min(each.brier or 0 for each in later.baselines.values()),
        )
        yield (
            f"At later events, its Brier score is {1 - own / best:.1%} below the better baseline's."
            if own < best
            else "At later events, it does not beat the better baseline on Brier score."
        )
    for each in target.thresholds or ():
        if each.configured and each.alerts:
            yield (
                f"Alerts from a risk of {_share(each.threshold)} catch "
                f"{figure(each.recall, '.0%')} of the late items, and "
                f"{figure(each.precision, '.0%')} of them are right. "
                f"Their median lead is {span(each.median_lead_hours)}."
            )


def _share(threshold: float) -> str:
    return f"{threshold * 100:.3g}%"


def item_tables(target: TargetSummary) -> Iterator[TitledTable]:
    groups = [(_EVENT_TITLES[name], each) for name, each in (target.events or {}).items()]
    if not groups:
        return
    groups += [(f"stage {name}", each) for name, each in (target.stages or {}).items()]
    yield TitledTable(
        "Risk",
        "Later events are updates and asks. The baselines are each stage's running late rate, and "
        "the promise, which gives no risk until it is broken.",
        TextTable(
            ["", "Scored", "Late", "AUC", "Stage AUC", "Brier", "Stage Brier", "Promise Brier"],
            [[name, *_risk_cells(each)] for name, each in groups],
        ),
    )
    yield TitledTable(
        "ETA",
        "The mean error of p50, beside that of each stage's running median and of the promise. "
        "p90 should hold 90% of the time, and p10 to p90 80%.",
        TextTable(
            ["", "Error", "Stage error", "Promise error", "p90 held", "p10-p90 held"],
            [[name, *_eta_cells(each)] for name, each in groups],
        ),
    )
    if target.thresholds:
        rows = [
            [
                f"{_share(each.threshold)}{' (configured)' * each.configured}",
                f"{each.alerts:,}",
                f"{each.right:,}",
                figure(each.precision, ".1%"),
                figure(each.recall, ".1%"),
                span(each.median_lead_hours),
                f"{each.after_deadline:,}",
            ]
            for each in target.thresholds
        ]
        yield TitledTable(
            "Alerts",
            "The scored items that would get an at-risk alert, those of them that were late, and "
            "how long before the deadline their first alert could be sent. An alert is too late "
            "if the outcome that fired its timer came after the deadline.",
            TextTable(
                [
                    "Threshold",
                    "Alerts",
                    "Right",
                    "Share right",
                    "Late caught",
                    "Median lead",
                    "Too late",
                ],
                rows,
            ),
        )


def _risk_cells(group: GroupSummary) -> list[str]:
    model, stage, promise = group.model, group.baselines["stage_rate"], group.baselines["promise"]
    return [
        f"{group.scored:,}",
        f"{group.late_rate:.1%}",
        *(figure(each.auc, ".3f") for each in (model, stage)),
        *(figure(each.brier, ".4f") for each in (model, stage, promise)),
    ]


def _eta_cells(group: GroupSummary) -> list[str]:
    model = group.model
    return [
        *(span(each.eta_error_hours) for each in (model, *group.baselines.values())),
        *(figure(each, ".1%") for each in (model.p90_coverage, model.interval_coverage)),
    ]


def disruption_table(summary: BacktestSummary, most: int) -> TitledTable | None:
    rows = [
        [
            clock_time(each.time),
            each.stage or "-",
            affected(each),
            figure(each.pace, ".0%"),
        ]
        for each in summary.drift
        if each.stage is not None
    ][:most]
    if not rows:
        return None
    part = f" (first {len(rows)} of {summary.disruptions:,})" * (len(rows) < summary.disruptions)
    return TitledTable(
        f"Disruptions{part}",
        "The pace is the items that left a stage, as a share of those that were expected to.",
        TextTable(["Time (UTC)", "Stage", "Affected", "Pace"], rows),
    )


def affected(disruption: DriftSummary) -> str:
    parts = [] if disruption.key is None else [f"key {disruption.key}"]
    parts += [f"{name} = {disruption.category or '(unnamed)'}" for name in disruption.features]
    return ", ".join(parts) or "all items"
