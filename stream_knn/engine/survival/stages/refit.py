"""Fits the stages afresh from the spells in the window. Only the stackers carry over."""

from typing import Any, Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.survival.kaplan_meier import Observation, new_curve
from stream_knn.engine.survival.spells import STAGE, SpellWindow
from stream_knn.engine.survival.stages.disruptions import active
from stream_knn.engine.survival.stages.pace import fit_stays
from stream_knn.engine.survival.stages.relevance import correlations
from stream_knn.engine.survival.stages.table import (
    REST,
    STAY,
    Disruption,
    Stage,
    Stages,
    TrendColumn,
)
from stream_knn.engine.survival.stages.trend import fit_trends, rescale_spells
from stream_knn.features.encoding import FeatureEncoding
from stream_knn.features.geometries import DISCRETE
from stream_knn.features.scaling import Scales
from stream_knn.jit.basics import NONE

MAX_STAGES: Final = 16
_MIN_ENDED: Final = 50  # spells, for a stage to be fitted
_ENOUGH: Final = 2048  # of a stage's newest spells, for its stays and for the features' weights
_BUCKETS: Final = 64, 2048  # the fewest and the most, for the categories' effects
# Added to a time before its logarithm is taken, as a share of the usual time. Without it the
# difference between a second and a minute would count for more than that between a day and a week.
_OFFSET: Final = 0.1
_OFTEN: Final = 0.1  # of spells must have a part at all, for it to have a trend
_PERIOD_SPELLS: Final = 64  # a pace is taken over a usual stay, but at least over so many entries
_WEIGHED_STAGES: Final = 3  # the commonest, which set the features' weights


def no_stages(encoding: FeatureEncoding) -> Stages:
    return _blank(np.empty(0), TrendColumn.new(len(encoding.scalar_features), comparison=NONE), 1)


def _blank(codes: Array, columns: Any, buckets: int) -> Stages:
    rows = Stage.new(len(codes) + 1, code=np.append(np.nan, codes))
    slopes = np.zeros((len(rows), 2, 2 * len(columns) + 1))
    return Stages(rows, columns, slopes, np.zeros((len(rows), 2, buckets)), Disruption.new(0))


def _trend_columns(encoding: FeatureEncoding, scales: Scales) -> Any:
    features = encoding.scalar_features
    spread = scales.spread[features]
    is_stage = np.array(encoding.names, object)[features] == STAGE
    comparisons = np.where(is_stage, NONE, encoding.comparisons[features])
    return TrendColumn.new(
        len(features),
        comparison=comparisons,
        center=np.where(comparisons == DISCRETE, 0.0, scales.center[: len(features)]),
        multiplier=np.divide(1.0, spread, out=np.zeros(len(features)), where=spread > 0),
        period=encoding.periods[features],
    )


def refit_stages(
    encoding: FeatureEncoding, window: SpellWindow, scales: Scales, old: Stages, now: float
) -> tuple[Stages, Array]:
    """Returns the new stages, and how much each feature should weigh in the distance."""
    spells, points = window.spells[window.span], window.samples.scalars[window.span]
    is_live = spells["is_gone"] == 0
    has_ended = is_live & (spells["has_ended"] != 0)
    codes, counts = np.unique(spells["stage"][has_ended], return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:MAX_STAGES]
    codes = codes[commonest[counts[commonest] >= _MIN_ENDED]]
    columns = _trend_columns(encoding, scales)
    buckets = int(np.clip(1 << (window.live // 2).bit_length(), *_BUCKETS))
    stages = _blank(codes, columns, buckets if DISCRETE in columns["comparison"] else 1)
    stages = _carry_over(old, stages)

    members = [is_live & (spells["stage"] == code) for code in codes]
    ended = [np.flatnonzero(each & has_ended) for each in members]
    for slot, rows in enumerate(ended, 1):
        _fit_times(stages, slot, spells[rows], points[rows])
    rescale_spells(stages, spells, points)
    for slot, is_member in enumerate(members, 1):
        _fit_pace(stages, slot, spells, points, is_member, now)

    found, id_hashes = np.zeros(len(encoding.names)), window.samples.headers["id_hash"][window.span]
    for rows in ended[:_WEIGHED_STAGES]:
        rows = rows[-_ENOUGH:]
        rows = rows[id_hashes[rows].argsort(kind="stable")]
        stay, rest = _parts(some := spells[rows])
        times = stay / some["stay_scale"] + rest / some["rest_scale"]
        found += len(rows) * correlations(encoding, points[rows], times)
    return stages, found / found.mean() if ended else found + 1


def _carry_over(old: Stages, stages: Stages) -> Stages:
    slots = {code: slot for slot, code in enumerate(stages.rows["code"].tolist()) if slot}
    fits, old_fits = stages.rows["risk_fit"], old.rows["risk_fit"]
    fits[:] = old_fits[0]
    for slot, code in enumerate(old.rows["code"].tolist()):
        if code in slots:
            fits[slots[code]] = old_fits[slot]
            for name in ("seen", "expected"):
                stages.rows[name][slots[code]] = old.rows[name][slot]
    disruptions = old.disruptions[np.flatnonzero(np.isin(old.disruptions["stage"], list(slots)))]
    disruptions["slot"] = [slots[code] for code in disruptions["stage"].tolist()]
    return stages._replace(disruptions=disruptions)


def _parts(ended: Any) -> tuple[Array, Array]:
    return ended["left"] - ended["entered"], ended["closed"] - ended["left"]


def _fit_times(stages: Stages, slot: int, ended: Any, points: Array) -> None:
    parts = dict(zip((STAY, REST), _parts(ended), strict=True))
    # A mean that one wrong time cannot sway.
    usual = {part: np.minimum(each, np.quantile(each, 0.98)).mean() for part, each in parts.items()}
    stages.rows["usual_stay"][slot], stages.rows["usual_rest"][slot] = usual[STAY], usual[REST]
    logs = {
        part: np.log(each + _OFFSET * usual[part])
        for part, each in parts.items()
        if np.count_nonzero(each) > _OFTEN * len(each)
    }
    fit_trends(stages, slot, points, logs)


def _fit_pace(
    stages: Stages, slot: int, spells: Any, points: Array, is_member: Array, now: float
) -> None:
    """What is expected of a stage must not come from the items that are now held up in it."""
    stages.rows["spells"][slot] = np.count_nonzero(is_member)
    is_watched = is_member & (spells["seen_leaving"] > -np.inf)
    for stage, column, code in active(stages.disruptions):
        if stage == stages.rows["code"][slot] and column != NONE:
            is_watched &= (points[:, column] != code) | (spells["left"] < np.inf)
    watched = spells[np.flatnonzero(is_watched)[-_ENOUGH:]]
    if np.count_nonzero(watched["seen_leaving"] <= now) >= _MIN_ENDED:
        scratch = Observation.empty(len(watched)), new_curve(len(watched))
        fit_stays(watched, now, *scratch, stages.rows["stays"][slot])
        early, late = np.quantile(watched["entered"], (0.25, 0.75))
        between = 2 * (late - early) / len(watched)
        stages.rows["period"][slot] = max(stages.rows["usual_stay"][slot], _PERIOD_SPELLS * between)
