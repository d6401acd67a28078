"""What each part of the adaptive estimator learns from one label."""

import math
from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.estimators.adaptive.anchor import learn_pulls
from stream_knn.engine.estimators.adaptive.checkpoints import NOW, History
from stream_knn.engine.estimators.adaptive.experts import (
    DISCOUNT,
    loss_of,
)
from stream_knn.engine.estimators.adaptive.forecast import BASE_MEMORY, smoothed
from stream_knn.engine.estimators.adaptive.linear import descend, evaluate
from stream_knn.engine.estimators.adaptive.nca import Gradient, add_gradient
from stream_knn.engine.estimators.adaptive.stacking import (
    AGILE,
    STEADY,
    TREND,
    refit,
    softmax,
)
from stream_knn.engine.estimators.adaptive.state import (
    AGILE_VOTE,
    ANCHORED,
    BASE_RATE,
    BLENDED,
    LAG,
    LEAD,
    LOG_BASE,
    OFFSETS,
    OWN_VOTE,
    RECENT_TREND,
    RESIDUAL,
    SEEN,
    SPREAD,
    WEIGHTS,
    Work,
)
from stream_knn.engine.estimators.level import NEWEST, OUTLIER, TINY, WILD, Level, clip, is_off
from stream_knn.features.distance import DistanceParams
from stream_knn.index.search_batch import SearchBatch
from stream_knn.jit.compile import helper, inline
from stream_knn.window import WindowColumns

LEVEL_MEMORY: Final = 200
SPREAD_MEMORY: Final = 2000
MAX_SEEN: Final = 1e6
MAX_RESIDUAL: Final = 3.0  # spreads
DRAWS: Final = 2  # the horizons that each label teaches the distance at


@inline
def _residual(forecast: Array, is_class: bool, truth: float, spread: float, out: Array) -> None:
    for column in range(len(out)):
        if is_class:
            out[column] = (column == truth) - forecast[column]
        else:
            miss = (truth - forecast[0]) / spread if spread else 0.0
            out[0] = min(max(miss, -MAX_RESIDUAL), MAX_RESIDUAL)


@helper
def learn_trend(
    history: History,
    squares: Array,
    scalars: int,
    count: int,
    is_class: bool,
    truth: float,
    work: Work,
) -> None:
    """Move the trend and its level toward a label."""
    beliefs, losses = history.beliefs[NOW], history.losses[NOW]
    terms, sizes = work.lines[0, :count], work.lines[1, :count]
    line, residual = work.rows[TREND], work.rows[RESIDUAL]
    evaluate(beliefs[WEIGHTS:], terms, sizes, line)
    for column in range(len(line)):
        beliefs[RECENT_TREND, column] += (
            line[column] - beliefs[RECENT_TREND, column]
        ) / LEVEL_MEMORY
        base = beliefs[BASE_RATE, column]
        if not is_class:
            line[column] = base + line[column] * losses[SPREAD]
        elif work.rows[LOG_BASE, column] > -np.inf or column == truth:
            line[column] += math.log(smoothed(base, losses[SEEN]))
        else:
            line[column] = -np.inf
    if is_class:
        softmax(line)
    _residual(line, is_class, truth, losses[SPREAD], residual)
    descend(beliefs[WEIGHTS:], squares, scalars, terms, sizes, residual)


@helper
def learn_base_rate(history: History, truth: float) -> None:
    rates, losses = history.beliefs[NOW, BASE_RATE], history.losses[NOW]
    losses[SEEN] = min(losses[SEEN] + 1, MAX_SEEN)
    step = 1 / min(losses[SEEN], BASE_MEMORY)
    for column in range(len(rates)):
        rates[column] += step * ((column == truth) - rates[column])


@helper
def learn_mean(history: History, truth: float, level: Level, spike: float) -> bool:
    """Move a number's mean and spread toward a label. True if they begin again from `level`."""
    mean, losses = history.beliefs[NOW, BASE_RATE], history.losses[NOW]
    losses[SEEN] = min(losses[SEEN] + 1, MAX_SEEN)
    if is_off(losses[SPREAD], losses[SEEN], level) and (level.spread or not spike):
        mean[0], losses[SPREAD] = level.center, level.spread
        losses[SEEN] = min(losses[SEEN], NEWEST)
        return True
    step = 1 / min(losses[SEEN], BASE_MEMORY)
    surprise = clip(truth - mean[0], OUTLIER * max(losses[SPREAD], spike))
    mean[0] += step * surprise
    losses[SPREAD] += (abs(surprise) - losses[SPREAD]) * max(step, 1 / SPREAD_MEMORY)
    losses[SPREAD] *= losses[SPREAD] > TINY
    return False


@helper
def learn_mixes(
    history: History,
    slot: int,
    fit: Array,
    is_class: bool,
    truth: float,
    error: float,
    lag: float,
    work: Work,
) -> None:
    """Score the experts and the blend by what they said, and leave each expert's loss in a line."""
    losses, rows, residual = history.losses[NOW], work.rows, work.rows[RESIDUAL]
    for expert in range(len(work.votes)):
        loss = work.lines[3, expert] = loss_of(work.votes[expert], is_class, truth, error)
        losses[expert] = DISCOUNT * losses[expert] + loss
    lead = loss_of(rows[ANCHORED], is_class, truth, error)
    lead -= loss_of(rows[AGILE_VOTE], is_class, truth, error)
    losses[LEAD] = DISCOUNT * losses[LEAD] + lead / (1 + lag * (1 - DISCOUNT))
    # A class that is new, or a wild label among the neighbors, says nothing about the blend.
    is_tame = max(abs(rows[STEADY, 0]), abs(rows[AGILE, 0])) < WILD
    if rows[LOG_BASE, int(truth)] > -np.inf if is_class else is_tame:
        _residual(rows[BLENDED], is_class, truth, history.losses[slot, SPREAD], residual)
        refit(fit, rows, rows[BLENDED, : len(residual) * is_class], residual, lag, work.square)


@helper
def learn_anchor(
    anchor: Array,
    is_class: bool,
    truth: float,
    shift: float,
    error: float,
    losses: Array,
    work: Work,
) -> None:
    """`shift` is what a number's answer adds to its anchored figure, and `error` a usual miss."""
    anchored, residual = work.rows[ANCHORED], work.rows[RESIDUAL]
    if is_class:
        _residual(anchored, True, truth, 0.0, residual)
    else:
        residual[0] = np.sign(truth - anchored[0] - shift)
    unit = 1.0 if is_class else max(error, TINY)
    learn_pulls(anchor, work.rows[OFFSETS:], residual, unit, losses[SEEN], losses[LAG])


@helper
def learn_distance(
    geometry: DistanceParams,
    gradient: Gradient,
    rows: WindowColumns,
    probes: SearchBatch,
    probe: int,
    is_class: bool,
    truth: float,
    spread: float,
    work: Work,
) -> None:
    """Add the gradient at a few horizons, evenly spaced by their share of the vote.

    Drawn at random, they would make every later gain depend on whether one record had come.
    """
    residual, by_horizon = work.rows[RESIDUAL], work.lines[2]
    merits, soft, horizons = work.labels[-2], work.labels[-1], len(probes.horizons)
    total = work.lines[3, : gradient.sums.shape[1]]
    _residual(work.rows[OWN_VOTE], is_class, truth, spread, residual)
    total[:] = 0.0
    mark = 0.5 / DRAWS
    for horizon in range(horizons):
        mark -= by_horizon[horizon]
        if mark < 0:
            mark %= 1 / DRAWS
            for place in range(len(merits)):
                label = merits[place] = work.labels[horizon, place]
                if label == label and is_class:
                    merits[place] = residual[int(label)]
                elif label == label:
                    offset = (label - work.rows[OWN_VOTE, 0]) / spread if spread else 0.0
                    merits[place] = residual[0] * min(max(offset, -MAX_RESIDUAL), MAX_RESIDUAL)
            add_gradient(
                geometry,
                gradient.frame,
                rows,
                probes,
                probe,
                horizon,
                merits,
                soft,
                work.lines[4],
                total,
            )
    for at in range(len(total)):
        gradient.sums[0, at] += total[at]
        gradient.sums[1, at] += total[at] * total[at]
