"""A summary as sentences and tables of text, for the terminal and the report alike."""

from typing import Final, NamedTuple

from stream_knn.backtest.summary import BacktestSummary, Scores, Slice, TargetSummary

# A smaller gain over a baseline is not worth running a service for.
_SLIGHT: Final = 0.02
# A lead in AUC from which a ranking can be of use even with probabilities that are not.
_USEFUL_RANKING: Final = 0.05
_MEASURES: Final = {
    "accuracy": ("Accuracy", ".2%"),
    "auc": ("AUC", ".4f"),
    "brier": ("Brier score", ".4f"),
    "mae": ("MAE", ".5g"),
    "rmse": ("RMSE", ".5g"),
}


class TextTable(NamedTuple):
    head: list[str]
    rows: list[list[str]]


def figure(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def _error_style(target: TargetSummary) -> str:
    return ".1%" if target.kind in ("class", "deadline") else ".4g"


def overview(summary: BacktestSummary) -> list[str]:
    rows = f"{summary.rows:,} rows, {summary.rejected:,} rejected"
    if summary.skipped:
        rows += f", {summary.skipped:,} matching no filter"
    disruptions = f" ({summary.disruptions:,} of a stage's pace)" * bool(summary.disruptions)
    lines = [
        f"{rows}. {summary.queries:,} queries, of which the first {summary.warm_up:,} are not "
        f"scored. {summary.learned:,} samples learned, on the {summary.index} index.",
        f"Low support: {figure(summary.low_support_rate, '.1%')} of queries. "
        f"Drift events: {summary.drift_events:,}{disruptions}.",
    ]
    if sum(summary.predictions.values()) > summary.queries or summary.unanswered:
        lines.append(
            f"Predictions by trigger: {_counts(summary.predictions)}. Updates and asks with no "
            f"answer, because their item was not open: {summary.unanswered:,}."
        )
    if summary.alerts is not None:
        lines.append(f"Alerts, with those of the warm-up: {_counts(summary.alerts)}.")
    if join := summary.join:
        lines.append(
            f"Join: {join.waiting:,} queries still waiting, {join.overdue:,} learned as overdue, "
            f"{join.expired:,} expired; {join.unmatched:,} outcomes found no query."
        )
    ends = {"canceled": join.canceled if join else 0, "forgotten": summary.forgotten}
    skipped = join.skipped_updates if join else 0
    if skipped or any(ends.values()):
        lines.append(f"Items: {_counts(ends)}. Updates and cancels skipped: {skipped:,}.")
    return lines


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items())


def score_table(target: TargetSummary) -> TextTable:
    shown = {key: each for key, each in _MEASURES.items() if getattr(target.model, key) is not None}
    return TextTable(
        [f"{target.scored:,} scored", *(title for title, _ in shown.values())],
        [
            [name.replace("_", " ")]
            + [figure(getattr(scores, key), style) for key, (_, style) in shown.items()]
            for name, scores in {"model": target.model, **target.baselines}.items()
        ],
    )


def details(target: TargetSummary) -> list[str]:
    def error(part: Slice) -> str:
        return f"{figure(part.error, _error_style(target))} on {part.scored:,}"

    lines = [f"Error: {error(target.flagged)} flagged, {error(target.unflagged)} unflagged."]
    if target.calibration_error is not None:
        lines.append(
            f"Class {target.positive!r}: predicted {figure(target.mean_predicted, '.1%')} on "
            f"average, observed {figure(target.observed_rate, '.1%')}; calibration error "
            f"{target.calibration_error:.4f}."
        )
    if target.interval_coverage is not None:
        lines.append(f"Intervals held the true value {target.interval_coverage:.1%} of the time.")
    return lines


def category_table(summary: BacktestSummary, feature: str, most: int) -> TextTable:
    values = summary.categories[feature]
    title = feature if len(values) <= most else f"{feature} (top {most} of {len(values)})"
    return TextTable(
        [title, "Queries", "Low support", *(f"Error: {name}" for name in summary.targets)],
        [
            [each.value, f"{each.queries:,}", f"{each.low_support_rate:.1%}"]
            + [figure(each.error[name], _error_style(t)) for name, t in summary.targets.items()]
            for each in values[:most]
        ],
    )


def _loss(scores: Scores) -> float | None:
    """The score that a verdict rests on; lower is better."""
    return scores.mae if scores.brier is None else scores.brier


def verdict(target: TargetSummary) -> str:
    """Whether the model beats the better baseline, in a sentence."""
    losses = {
        name: value for name, each in target.baselines.items() if (value := _loss(each)) is not None
    }
    if (own := _loss(target.model)) is None or not losses:
        return "Nothing was scored."
    best = min(losses, key=losses.__getitem__)
    measure, peer = "MAE" if target.model.brier is None else "Brier score", best.replace("_", " ")
    if own >= losses[best]:
        ranks = (target.model.auc or 0) > _USEFUL_RANKING + max(
            each.auc or 1 for each in target.baselines.values()
        )
        aside = ", though it ranks items better (AUC)" * ranks
        return f"The model does not beat the {peer} on {measure}{aside}."
    gain = 1 - own / losses[best]
    hedge = "only " if gain < _SLIGHT else ""
    return (
        f"The model's {measure} is {hedge}{gain:.1%} below that of the better baseline, the {peer}."
    )
