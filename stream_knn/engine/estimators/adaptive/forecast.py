"""From the votes and the trend to one calibrated figure."""

import math
from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.estimators.adaptive.anchor import list_offsets, pull
from stream_knn.engine.estimators.adaptive.checkpoints import History
from stream_knn.engine.estimators.adaptive.experts import PER_HORIZON
from stream_knn.engine.estimators.adaptive.fallback import FALLBACK
from stream_knn.engine.estimators.adaptive.stacking import (
    AGILE,
    BASE,
    COEFFICIENTS,
    LEVEL,
    STEADY,
    TREND,
    add_evidence,
    softmax,
)
from stream_knn.engine.estimators.adaptive.state import (
    AGILE_VOTE,
    ANCHORED,
    BASE_RATE,
    BLENDED,
    FINAL,
    LEAD,
    LOG_BASE,
    OFFSETS,
    OWN_VOTE,
    RECENT_TREND,
    SEEN,
    SPREAD,
    STEADY_VOTE,
    Skills,
    Work,
)
from stream_knn.jit.compile import helper, inline

BASE_MEMORY: Final = 20_000
# The trend counts for half once it has seen this many labels.
TREND_TRIAL: Final = 300
# Half of the trend's level is discounted as old news where labels lag by this many samples.
STALE: Final = 1000
# The share of the base rate in a vote, so that a unanimous one is finite evidence.
AGILE_DOUBT: Final = 0.04
STEADY_DOUBT: Final = 0.2
# The agile mix overrules the blend once it leads by this much, as it does just after a change.
OVERRULE: Final = 2.0


@inline
def smoothed(share: float, seen: float) -> float:
    seen = min(seen, BASE_MEMORY)
    return (share * seen + 0.5) / (seen + 1)


@helper
def weigh_evidence(
    history: History, slot: int, lag: float, is_class: bool, debuts: Array, tick: int, work: Work
) -> None:
    """Express the votes as offsets from the base rate. The trend is in place already."""
    beliefs, losses, rows = history.beliefs[slot], history.losses[slot], work.rows
    for column in range(rows.shape[1]):
        base = beliefs[BASE_RATE, column]
        trust = losses[SEEN] / (losses[SEEN] + TREND_TRIAL)
        rows[TREND, column] -= beliefs[RECENT_TREND, column] * lag / (lag + STALE)
        rows[TREND, column] *= trust
        rows[LEVEL, column] = beliefs[RECENT_TREND, column] * trust
        if not is_class:
            per_spread = 1 / losses[SPREAD] if losses[SPREAD] else 0.0
            for piece, vote in ((AGILE, AGILE_VOTE), (STEADY, STEADY_VOTE)):
                rows[piece, column] = (rows[vote, column] - base) * per_spread
            rows[BASE, column], rows[LOG_BASE, column] = 0.0, 0.0
        elif debuts[column] > tick:
            rows[:AGILE_VOTE, column], rows[LOG_BASE, column] = 0.0, -np.inf
        else:
            base = smoothed(base, losses[SEEN])
            rows[BASE, column] = rows[LOG_BASE, column] = math.log(base)
            agile, steady = rows[AGILE_VOTE, column] / base, rows[STEADY_VOTE, column] / base
            rows[AGILE, column] = math.log(agile * (1 - AGILE_DOUBT) + AGILE_DOUBT)
            rows[STEADY, column] = math.log(steady * (1 - STEADY_DOUBT) + STEADY_DOUBT)


@helper
def blend_figures(
    history: History,
    slot: int,
    skills: Skills,
    first: int,
    is_class: bool,
    median: float,
    work: Work,
) -> None:
    """Blend the evidence into the final figure, and give each horizon its share of the votes."""
    rows, losses, by_horizon = work.rows, history.losses[slot], work.lines[2]
    blended, horizons, fit = rows[BLENDED], len(work.labels) - 2, skills.fit
    for column in range(len(blended)):
        blended[column] = rows[LOG_BASE, column]
    add_evidence(fit, rows, blended)
    if is_class:
        softmax(blended)
    else:
        blended[0] = history.beliefs[slot, BASE_RATE, 0] + blended[0] * losses[SPREAD]
    list_offsets(work.votes[-PER_HORIZON:], median, is_class, blended, rows[OFFSETS:])
    pull(skills.anchor, rows[OFFSETS:], blended, rows[ANCHORED])
    # The blend earns its say: until it has seen some labels, the neighbors' vote stands.
    overruled = 1 / (1 + math.exp(2 * (OVERRULE - losses[LEAD])))
    overruled = max(overruled, 1 / (1 + (losses[SEEN] / 20) ** 2))
    if not (is_class or losses[SPREAD]):  # it has no unit to weigh the evidence in
        overruled = 1.0
    agile, steady = max(fit[COEFFICIENTS, AGILE], 0.01), max(fit[COEFFICIENTS, STEADY], 0.01)
    steadiness = (1 - overruled) * steady / (agile + steady)
    for column in range(len(blended)):
        vote = rows[AGILE_VOTE, column]
        rows[FINAL, column] = vote + (1 - overruled) * (rows[ANCHORED, column] - vote)
        rows[OWN_VOTE, column] = vote + steadiness * (rows[STEADY_VOTE, column] - vote)
    for horizon in range(horizons):
        share = (horizon >= first) / (horizons - first)
        by_horizon[horizon] += steadiness * (share - by_horizon[horizon])


@helper
def fall_back(work: Work, share: float, seen: float) -> None:
    """Give the fallback for strays its share of a class forecast, and rule no class out."""
    final, own, bases = work.rows[FINAL], work.rows[OWN_VOTE], work.rows[LOG_BASE]
    by_horizon, horizons, known = work.lines[2], len(work.labels) - 2, 0
    for column in range(len(final)):
        final[column] += share * (work.votes[FALLBACK, column] - final[column])
        own[column] += share * (work.votes[FALLBACK, column] - own[column])
        known += bases[column] > -np.inf
    doubt = max(1 / (seen + 3), share * AGILE_DOUBT)
    for column in range(len(final)):
        final[column] += doubt * (1 / known - final[column]) * (bases[column] > -np.inf)
    for horizon in range(horizons):
        by_horizon[horizon] += share * ((horizon == horizons - 1) - by_horizon[horizon])


@inline
def neighbors_deviation(labels: Array, by_horizon: Array, center: float) -> float:
    """The neighbors' mean absolute deviation, over the horizons in use."""
    deviation = 0.0
    for horizon in range(len(labels)):
        total, count = 0.0, 0
        for label in labels[horizon]:
            if label == label:
                total += abs(label - center)
                count += 1
        deviation += by_horizon[horizon] * total / max(count, 1)
    return deviation


@inline
def effective_horizon(horizons: Array, shares: Array, size: int) -> int:
    """The geometric mean of the horizons, each by its share of the vote."""
    total = 0.0
    for horizon in range(len(horizons)):
        total += shares[horizon] * math.log(max(1, min(horizons[horizon], size)))
    return round(math.exp(total))
