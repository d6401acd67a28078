"""What a backtest found. `replay --json` prints a `BacktestSummary` as it is."""

from msgspec import Struct

from stream_knn.records.rejections import Problem


class Scores(Struct, omit_defaults=True):
    """How well one predictor did. A score that does not apply is left out."""

    accuracy: float | None = None
    auc: float | None = None
    brier: float | None = None
    mae: float | None = None
    rmse: float | None = None


class Slice(Struct):
    """Some of the scored predictions, and their error: the share that was wrong, or the MAE."""

    scored: int
    error: float | None


class CurveScores(Struct, omit_defaults=True):
    """How well one predictor gave the risk and the ETA."""

    auc: float | None = None
    brier: float | None = None
    eta_error_hours: float | None = None
    """The mean absolute error of `p50`."""
    p90_coverage: float | None = None
    interval_coverage: float | None = None
    """The share of the ends that lay from `p10` to `p90`."""


class GroupSummary(Struct):
    """The scores of some of a deadline target's predictions."""

    scored: int
    late_rate: float
    model: CurveScores
    baselines: dict[str, CurveScores]


class ThresholdSummary(Struct):
    """What `watch.alert_at` would do at one value. Each item counts once, with its first alert."""

    threshold: float
    configured: bool
    alerts: int
    right: int
    precision: float | None
    recall: float | None
    """The share of the late items that got an alert."""
    median_lead_hours: float | None
    after_deadline: int
    """The alerts whose timer lay before the due time, but was fired only after it."""


class TargetSummary(Struct, kw_only=True, omit_defaults=True):
    kind: str
    scored: int
    model: Scores
    baselines: dict[str, Scores]
    flagged: Slice
    unflagged: Slice
    positive: str | None = None
    """With two classes, the one whose probability is scored."""
    mean_predicted: float | None = None
    """Its mean probability, over queries with and without an outcome."""
    observed_rate: float | None = None
    calibration_error: float | None = None
    interval_coverage: float | None = None
    events: dict[str, GroupSummary] | None = None
    """For a deadline: the `first` events, the `later` ones and the `timers`, if any was scored."""
    stages: dict[str, GroupSummary] | None = None
    """The first and the later events by their status, in the order of an item's life."""
    thresholds: list[ThresholdSummary] | None = None
    """Only for the target that is watched, or would be."""


class CategorySummary(Struct):
    value: str
    queries: int
    low_support_rate: float
    error: dict[str, float | None]


class JoinSummary(Struct):
    waiting: int
    overdue: int
    expired: int
    unmatched: int
    canceled: int
    skipped_updates: int
    timers: int


class DriftSummary(Struct):
    query: int
    """The number of queries that came before it."""
    time: float | None
    key: str | None
    horizon: int
    features: list[str]
    stage: str | None
    """None unless it is a disruption; see `DriftEvent`."""
    category: str | None
    pace: float | None


class BacktestSummary(Struct, kw_only=True):
    name: str
    rows: int
    rejected: int
    skipped: int
    queries: int
    """One for each item: a repeated query is not counted."""
    warm_up: int
    """The first items, which are answered but not scored."""
    predictions: dict[str, int]
    """By their trigger."""
    unanswered: int
    """Updates and asks that got no prediction, because their item was not open."""
    forgotten: int
    alerts: dict[str, int] | None
    """By their change; None without `[watch]`."""
    learned: int
    index: str
    targets: dict[str, TargetSummary]
    low_support_rate: float | None
    categories: dict[str, list[CategorySummary]]
    join: JoinSummary | None
    drift_events: int
    disruptions: int
    """They are among the drift events."""
    drift: list[DriftSummary]
    feature_weights: dict[str, float]
    problems: list[Problem]
    notices: list[str]
