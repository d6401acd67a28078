"""The notes that say what a backtest's figures do and do not show."""

from collections.abc import Iterator
from typing import Final

from stream_knn.backtest.summary import TargetSummary
from stream_knn.backtest.timeline import Timeline
from stream_knn.engine import Engine

# With fewer scored predictions, an accuracy is uncertain by several points.
_FEW_SCORED: Final = 200
# Fewer lost labels than this share of the queries are not worth a notice.
_NOTABLE_SHARE: Final = 0.02


def notices(timeline: Timeline, targets: dict[str, TargetSummary], engine: Engine) -> list[str]:
    on_scores = _on_scores(timeline, targets, engine.stats().overdue)
    return [*_on_timing(timeline), *on_scores, *_on_settings(timeline, engine)]


def _on_settings(timeline: Timeline, engine: Engine) -> Iterator[str]:
    stats, many = engine.stats(), _NOTABLE_SHARE * timeline.items
    if min(stats.expired, stats.unmatched + stats.early) > many:
        yield (
            f"{stats.expired:,} queries expired, and outcomes came that found none. If outcomes "
            "take that long, raise join.max_age or join.size, or the slowest are never learned."
        )
    if stats.untuned > many:
        yield (
            f"{stats.untuned:,} labels came after the window of their query had gone, so the "
            "model was tuned as if they had come sooner. Raise window.size or window.max_age."
        )
    if engine.config.deadlines and engine.config.watch is None:
        yield (
            "There are no timers, because the config has no [watch], so the alerts that are "
            "counted come from queries and updates alone. Add an empty [watch] table to score "
            "open items as time passes."
        )
    targets = engine.config.targets.items()
    for (name, target), classes in zip(targets, timeline.truth.classes, strict=True):
        if target.cutoff and classes and not target.positive_among(classes):
            yield (
                f"{name}: the threshold had no effect, because no class is {target.positive!r}. "
                f"Set targets.{name}.positive."
            )


def _on_timing(timeline: Timeline) -> Iterator[str]:
    reader = timeline.reader
    time, label_time = reader.schema.time_field, reader.schema.label_time_field
    if not reader.timed:
        yield f"The file has no {time!r} column, so rows were taken in file order."
    if reader.itemized and not (reader.timed and reader.label_timed):
        yield (
            "Labels were taken as instant: each was learned straight after its own query. If "
            "yours arrive later, this flatters the result; give the time of each row and of its "
            f"label as fields.time and fields.label_time (now {time!r} and {label_time!r})."
        )
    elif timeline.early_labels:
        yield (
            f"{timeline.early_labels:,} of {timeline.labels:,} labels were known no later than "
            f"their own query, which flatters the result. Check that {label_time!r} is when the "
            "outcome became known."
        )


def _on_scores(
    timeline: Timeline, targets: dict[str, TargetSummary], overdue: int
) -> Iterator[str]:
    for name, target in targets.items():
        if not target.scored:
            yield f"{name}: nothing was scored, because no query after the warm-up has an outcome."
        elif target.scored < _FEW_SCORED:
            yield f"{name}: only {target.scored:,} predictions were scored; figures are rough."
        if target.kind == "deadline" and overdue and timeline.unended:
            yield (
                f"{name}: items that never got an outcome are learned as late once overdue, but "
                "are not scored, so the predicted risk may exceed the observed rate."
            )
