"""What the engine reports about itself."""

import msgspec
import numpy as np

from stream_knn.structs import Struct, Structs


class Counters(Struct):
    """The counts in `Stats` that each model keeps. They outlast all that it has learned."""

    learned: int
    corrected: int
    forgotten: int
    too_old: int
    untuned: int
    drift_events: int


def add_counters(total: Structs[Counters], more: Structs[Counters]) -> None:
    total.view(np.int64)[:] += more.view(np.int64)


class Quality(msgspec.Struct, frozen=True):
    """Recent error on labelled samples, each scored as of its own `time`.

    The loss is the Brier score of a class target or the absolute error of a number. The baseline
    predicts the running class rates, or the running mean.
    """

    scored: int
    loss: float
    baseline_loss: float


class DriftEvent(msgspec.Struct, frozen=True):
    """The model stopped trusting its older samples or, if it names a stage, a pace has fallen."""

    key: str | None
    learned: int
    time: float | None
    horizon: int
    features: list[str]
    """The features whose recent values moved most; empty if only the labels changed. For a pace,
    the category feature that is affected, if only one of its values is."""
    stage: str | None = None
    """Empty for a stage with no status."""
    category: str | None = None
    pace: float | None = None
    """The items that left the stage lately, over those that were expected to."""


class Stats(msgspec.Struct, frozen=True, kw_only=True):
    """Counts are totals over all keys, since the model began."""

    size: int
    learned: int
    corrected: int
    forgotten: int
    too_old: int
    """Samples that were already past `window.max_age` when they came."""
    untuned: int
    """Samples scored against a later window than that of their `time`, which had mostly gone."""
    models: int
    horizon: int
    """The effective horizon, averaged over keys."""
    waiting: int
    """Queries waiting for an outcome, and not yet overdue."""
    past_due: int
    """Items that are overdue, and still open."""
    at_risk: int
    """Open items whose last alert was `at_risk`."""
    updated: int
    early_updates: int
    """Updates and cancels waiting for a query."""
    skipped_updates: int
    """Those that were for a closed item, or whose query never came."""
    canceled: int
    timers: int
    early: int
    """Outcomes waiting for a query."""
    overdue: int
    """Deadlines learned as missed before the outcome came."""
    expired: int
    """Queries that left the join without an outcome."""
    unmatched: int
    """Outcomes that left the join without a query, or met theirs past a limit."""
    drift_events: int
    paces: dict[str, float]
    """For each common stage, by its status: its recent exits, over those that were expected."""
    disruptions: int
    """Those that are going on."""
    recall: float | None
    index: str
    clock: float | None
    quality: dict[str, Quality]
