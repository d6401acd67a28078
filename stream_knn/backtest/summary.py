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


class DriftSummary(Struct):
    query: int
    """The number of queries that came before it."""
    time: float | None
    key: str | None
    horizon: int
    features: list[str]


class BacktestSummary(Struct, kw_only=True):
    name: str
    rows: int
    rejected: int
    skipped: int
    queries: int
    warm_up: int
    """The first queries, which are answered but not scored."""
    learned: int
    index: str
    targets: dict[str, TargetSummary]
    low_support_rate: float | None
    categories: dict[str, list[CategorySummary]]
    join: JoinSummary | None
    drift_events: int
    drift: list[DriftSummary]
    feature_weights: dict[str, float]
    problems: list[Problem]
    notices: list[str]
