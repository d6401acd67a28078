"""Takes each probe through the adaptive estimator, for one target: forecast, answer, learn."""

import math
from typing import Final, NamedTuple

import numpy as np

from stream_knn.batch import Array
from stream_knn.engine.adaptive.blend import (
    AGILE,
    BASE,
    COEFFICIENTS,
    LEVEL,
    STEADY,
    TREND,
    add_evidence,
    refit,
    softmax,
)
from stream_knn.engine.adaptive.drift import watch_horizons
from stream_knn.engine.adaptive.experts import (
    DISCOUNT,
    cast_votes,
    first_steady,
    gather_labels,
    loss_of,
    mix_agile,
    mix_steady,
)
from stream_knn.engine.adaptive.history import NOW, History, save_before, slot_as_of
from stream_knn.engine.adaptive.metric import Gradient, add_gradient
from stream_knn.engine.adaptive.trend import descend, evaluate, list_terms
from stream_knn.engine.answers import Sheet
from stream_knn.engine.events import copy_row
from stream_knn.engine.verdict import (
    BAND,
    ERROR,
    MIDDLE,
    MIN_ERRORS,
    OUTLIER,
    Record,
    Rule,
    decide,
    score_class,
    score_number,
    unit_of,
    write_interval,
    write_shares,
)
from stream_knn.features.geometry import Geometry
from stream_knn.index.probes import NONE, SLOT, TARGETS, TEACHES, TICK, UNTIL, Probes
from stream_knn.index.table import mix
from stream_knn.index.window import Rows
from stream_knn.kernel import inline, inner, kernel
from stream_knn.prediction import HORIZON, SIZE, TOO_FEW, VALUE, VOTE

# Rows of `History.beliefs`; the trend's weights follow.
BASE_RATE: Final = 0  # each class's share, or a number's mean
RECENT_TREND: Final = 1
WEIGHTS: Final = 2

# Entries of `History.losses`, from the end; each expert's loss comes first.
SEEN: Final = -1
SPREAD: Final = -2  # of a number's labels
LAG: Final = -3  # the mean number of samples learned between a query and its label
LEAD: Final = -4  # how much better than the blend the agile mix alone has lately done

# Rows of `Work.rows`; the evidence comes first.
_AGILE_VOTE: Final = 5
_STEADY_VOTE: Final = 6
_BLENDED: Final = 7
_FINAL: Final = 8
_OWN_VOTE: Final = 9
_RESIDUAL: Final = 10
_BASE: Final = 11
WORK_ROWS = 12

BASE_MEMORY: Final = 20_000
LEVEL_MEMORY: Final = 200
LAG_MEMORY: Final = 2000
# The trend counts for half once it has seen this many labels.
TREND_TRIAL: Final = 300
# Half of the trend's level is discounted as old news where labels lag by this many samples.
STALE: Final = 1000
# The share of the base rate in a vote, so that a unanimous one is finite evidence.
AGILE_DOUBT: Final = 0.04
STEADY_DOUBT: Final = 0.2
# The agile mix overrules the blend once it leads by this much, as it does just after a change.
OVERRULE: Final = 2.0
MAX_SEEN: Final = 1e6
MAX_RESIDUAL: Final = 3.0  # spreads
DRAWS: Final = 2  # the horizons that each label teaches the distance at


class Work(NamedTuple):
    """Scratch space, shared by all models."""

    votes: Array
    """[experts, columns]"""
    rows: Array
    """[WORK_ROWS, columns]"""
    labels: Array
    """[horizons + 2, k]"""
    lines: Array
    """[4, enough for any of: terms, experts, a gradient]"""
    square: Array
    """[PIECES, PIECES]"""
    drifts: Array
    """int64 [probes]: the horizon that each probe saw a collapse to, or NONE."""


class Skills(NamedTuple):
    """What one target has learned, beside its history."""

    fit: Array
    squares: Array
    watch: Array
    """See `drift`; empty for all but the first target."""
    horizon: Array
    """[1]: the latest effective horizon."""


@inner
def _weigh_evidence(
    history: History, slot: int, lag: float, is_class: bool, debuts: Array, tick: int, work: Work
) -> None:
    """Express the votes as offsets from the base rate. The trend is in place already."""
    beliefs, losses, rows = history.beliefs[slot], history.losses[slot], work.rows
    for column in range(rows.shape[1]):
        base = np.float64(beliefs[BASE_RATE, column])
        trust = losses[SEEN] / (losses[SEEN] + TREND_TRIAL)
        rows[TREND, column] -= beliefs[RECENT_TREND, column] * lag / (lag + STALE)
        rows[TREND, column] *= trust
        rows[LEVEL, column] = beliefs[RECENT_TREND, column] * trust
        if not is_class:
            per_spread = 1 / losses[SPREAD] if losses[SPREAD] else 0.0
            for piece, vote in ((AGILE, _AGILE_VOTE), (STEADY, _STEADY_VOTE)):
                rows[piece, column] = (rows[vote, column] - base) * per_spread
            rows[BASE, column], rows[_BASE, column] = 0.0, 0.0
        elif debuts[column] > tick:
            rows[:_AGILE_VOTE, column], rows[_BASE, column] = 0.0, -np.inf
        else:
            base = _smoothed(base, losses[SEEN])
            rows[BASE, column] = rows[_BASE, column] = math.log(base)
            agile, steady = rows[_AGILE_VOTE, column] / base, rows[_STEADY_VOTE, column] / base
            rows[AGILE, column] = math.log(agile * (1 - AGILE_DOUBT) + AGILE_DOUBT)
            rows[STEADY, column] = math.log(steady * (1 - STEADY_DOUBT) + STEADY_DOUBT)


@inline
def _smoothed(share: float, seen: float) -> float:
    seen = min(seen, BASE_MEMORY)
    return (share * seen + 0.5) / (seen + 1)


@inner
def _forecast(
    history: History, slot: int, fit: Array, first: int, is_class: bool, work: Work
) -> None:
    """Blend the evidence into the final figure, and give each horizon its share of the votes."""
    rows, losses, by_horizon = work.rows, history.losses[slot], work.lines[2]
    blended, horizons = rows[_BLENDED], len(work.labels) - 2
    for column in range(len(blended)):
        blended[column] = rows[_BASE, column]
    add_evidence(fit, rows, blended)
    if is_class:
        softmax(blended)
    else:
        blended[0] = history.beliefs[slot, BASE_RATE, 0] + blended[0] * losses[SPREAD]
    # The blend earns its say: until it has seen some labels, the neighbors' vote stands.
    overruled = 1 / (1 + math.exp(2 * (OVERRULE - losses[LEAD])))
    overruled = max(overruled, 1 / (1 + (losses[SEEN] / 20) ** 2))
    agile, steady = max(fit[COEFFICIENTS, AGILE], 0.01), max(fit[COEFFICIENTS, STEADY], 0.01)
    steadiness = (1 - overruled) * steady / (agile + steady)
    known = 0
    for column in range(len(blended)):
        vote = rows[_AGILE_VOTE, column]
        rows[_FINAL, column] = blended[column] + overruled * (vote - blended[column])
        rows[_OWN_VOTE, column] = vote + steadiness * (rows[_STEADY_VOTE, column] - vote)
        known += rows[_BASE, column] > -np.inf
    for column in range(len(blended) * is_class):  # no class is ever ruled out
        if rows[_BASE, column] > -np.inf:
            rows[_FINAL, column] += (1 / known - rows[_FINAL, column]) / (losses[SEEN] + 3)
    for horizon in range(horizons):
        share = (horizon >= first) / (horizons - first)
        by_horizon[horizon] += steadiness * (share - by_horizon[horizon])


@inline
def _deviation(labels: Array, by_horizon: Array, center: float) -> float:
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
def _residual(forecast: Array, is_class: bool, truth: float, spread: float, out: Array) -> None:
    for column in range(len(out)):
        if is_class:
            out[column] = (column == truth) - forecast[column]
        else:
            miss = (truth - forecast[0]) / spread if spread else 0.0
            out[0] = min(max(miss, -MAX_RESIDUAL), MAX_RESIDUAL)


@inner
def _learn_trend(
    history: History,
    squares: Array,
    scalars: int,
    count: int,
    is_class: bool,
    truth: float,
    work: Work,
) -> None:
    """Move the trend, the level and the base rate toward a label."""
    beliefs, losses = history.beliefs[NOW], history.losses[NOW]
    terms, sizes = work.lines[0, :count], work.lines[1, :count]
    line, residual = work.rows[TREND], work.rows[_RESIDUAL]
    evaluate(beliefs[WEIGHTS:], terms, sizes, line)
    for column in range(len(line)):
        beliefs[RECENT_TREND, column] += (
            line[column] - beliefs[RECENT_TREND, column]
        ) / LEVEL_MEMORY
        base = np.float64(beliefs[BASE_RATE, column])
        if not is_class:
            line[column] = base + line[column] * losses[SPREAD]
        elif work.rows[_BASE, column] > -np.inf or column == truth:
            line[column] += math.log(_smoothed(base, losses[SEEN]))
        else:
            line[column] = -np.inf
    if is_class:
        softmax(line)
    _residual(line, is_class, truth, losses[SPREAD], residual)
    descend(beliefs[WEIGHTS:], squares, scalars, terms, sizes, residual)
    losses[SEEN] = min(losses[SEEN] + 1, MAX_SEEN)
    step = 1 / min(losses[SEEN], BASE_MEMORY)
    for column in range(len(line)):
        surprise = ((column == truth) if is_class else truth) - beliefs[BASE_RATE, column]
        if not is_class and losses[SEEN] > 1:
            if losses[SPREAD] and losses[SEEN] > MIN_ERRORS:
                limit = OUTLIER * losses[SPREAD]
                surprise = min(max(surprise, -limit), limit)
            losses[SPREAD] += (abs(surprise) - losses[SPREAD]) * max(step, 1 / 2000)
        beliefs[BASE_RATE, column] += step * surprise


@inner
def _learn_mixes(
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
    losses, rows, residual = history.losses[NOW], work.rows, work.rows[_RESIDUAL]
    for expert in range(len(work.votes)):
        loss = work.lines[3, expert] = loss_of(work.votes[expert], is_class, truth, error)
        losses[expert] = DISCOUNT * losses[expert] + loss
    lead = loss_of(rows[_BLENDED], is_class, truth, error)
    lead -= loss_of(rows[_AGILE_VOTE], is_class, truth, error)
    losses[LEAD] = DISCOUNT * losses[LEAD] + lead / (1 + lag * (1 - DISCOUNT))
    if not is_class or rows[_BASE, int(truth)] > -np.inf:
        _residual(rows[_BLENDED], is_class, truth, history.losses[slot, SPREAD], residual)
        refit(fit, rows, rows[_BLENDED, : len(residual) * is_class], residual, lag, work.square)


@inner
def _learn_distance(
    geometry: Geometry,
    gradient: Gradient,
    rows: Rows,
    probes: Probes,
    probe: int,
    is_class: bool,
    truth: float,
    spread: float,
    work: Work,
) -> None:
    """Add the gradient at a few horizons, drawn by their share of the vote."""
    residual, by_horizon = work.rows[_RESIDUAL], work.lines[2]
    merits, soft, horizons = work.labels[-2], work.labels[-1], len(probes.horizons)
    total = work.lines[3, : gradient.sums.shape[1]]
    _residual(work.rows[_OWN_VOTE], is_class, truth, spread, residual)
    total[:] = 0.0
    mark = (mix(probes.plan[probe, TEACHES]) >> 8 & 1023) / 1024 / DRAWS
    for horizon in range(horizons):
        mark -= by_horizon[horizon]
        if mark < 0:
            mark %= 1 / DRAWS
            for place in range(len(merits)):
                label = merits[place] = work.labels[horizon, place]
                if label == label and is_class:
                    merits[place] = residual[int(label)]
                elif label == label:
                    offset = (label - work.rows[_OWN_VOTE, 0]) / spread if spread else 0.0
                    merits[place] = residual[0] * min(max(offset, -MAX_RESIDUAL), MAX_RESIDUAL)
            add_gradient(
                geometry, gradient.frame, rows, probes, probe, horizon, merits, soft, total
            )
    for at in range(len(total)):
        gradient.sums[0, at] += total[at]
        gradient.sums[1, at] += total[at] * total[at]


@kernel
def step_all(
    rows: Rows,
    probes: Probes,
    count: int,
    rule: Rule,
    record: Record,
    debuts: Array,
    history: History,
    skills: Skills,
    basis: Array,
    geometry: Geometry,
    gradient: Gradient,
    work: Work,
    sheet: Sheet,
    figures: Array,
) -> int:
    """Handle the probes in order. Returns the number of drift events, which are in `work.drifts`."""
    is_class, known, horizons = rule.is_class, debuts[rule.target], len(probes.horizons)
    labels, by_horizon = work.labels[:horizons], work.lines[2, :horizons]
    final, own, drifts = work.rows[_FINAL], work.rows[_OWN_VOTE], 0
    for probe in range(count):
        plan = probes.plan[probe]
        answer, teaches = plan[SLOT], plan[TARGETS] >> rule.target & 1
        work.drifts[probe] = NONE
        if answer == NONE and not teaches:
            continue
        truth = rows.labels[plan[TEACHES] - rows.base, rule.target] if teaches else np.nan
        slot = slot_as_of(history, plan[UNTIL])
        lag = history.losses[NOW, LAG]
        gather_labels(rows, probes.seqs[probe], rule.target, labels)
        if not cast_votes(labels, is_class, work.votes):
            if answer != NONE:
                figures[answer], sheet.flags[answer, TOO_FEW] = np.nan, True
                sheet.counts[answer, HORIZON] *= rule.target > 0
            continue
        mix_agile(work.votes, history.losses[slot], work.rows[_AGILE_VOTE], by_horizon)
        first = first_steady(probes.horizons, lag)
        mix_steady(work.votes, first, work.rows[_STEADY_VOTE])
        weights = history.beliefs[slot, WEIGHTS:]
        terms = list_terms(basis, probes.scalars[probe], len(weights), work.lines[0], work.lines[1])
        evaluate(weights, work.lines[0, :terms], work.lines[1], work.rows[TREND])
        _weigh_evidence(history, slot, lag, is_class, known, plan[TICK], work)
        _forecast(history, slot, skills.fit, first, is_class, work)

        value, unit, band = final[0], 0.0, history.losses[slot, LEAD - BAND : LEAD]
        if not is_class:
            unit = unit_of(band, value, _deviation(labels, by_horizon, value))
            value += unit * band[MIDDLE]
        if answer != NONE:
            out = figures[answer]
            if is_class:
                out[VALUE] = decide(rule, record.rates, final, labels[-1, :1])
                write_shares(final, known, plan[TICK], out[1:])
                write_shares(own, known, plan[TICK], out[1 + len(own) :])
            else:
                out[VALUE], out[VOTE] = value, own[0]
                write_interval(band, final[0], unit, out)
            if rule.target == 0:
                size = sheet.counts[answer, SIZE]
                sheet.counts[answer, HORIZON] = _effective(probes.horizons, by_horizon, size)
        if not teaches:
            continue

        seq = plan[TEACHES]
        save_before(history, seq)
        error, seen = band[ERROR], history.losses[NOW, SEEN]
        history.losses[NOW, LAG] += (seq - plan[UNTIL] - lag) / min(seen + 1, LAG_MEMORY)
        _learn_mixes(history, slot, skills.fit, is_class, truth, error, lag, work)
        if rule.target == 0:
            work.drifts[probe] = watch_horizons(skills.watch, work.lines[3])
            drifts += work.drifts[probe] != NONE
            for horizon in range(horizons):
                skills.horizon[horizon] = by_horizon[horizon]
            if gradient.sums.shape[1] > 1:
                spread = np.float64(history.losses[slot, SPREAD])
                _learn_distance(
                    geometry, gradient, rows, probes, probe, is_class, truth, spread, work
                )
        if is_class:
            score_class(record, final, int(truth))
        else:
            score_number(rule, record, band, lag, final[0], unit, value, truth)
            copy_row(record.band, history.losses[NOW, LEAD - BAND : LEAD])
        _learn_trend(history, skills.squares, len(basis[0]), terms, is_class, truth, work)
    return drifts


@inline
def _effective(horizons: Array, shares: Array, size: int) -> int:
    """The geometric mean of the horizons, each by its share of the vote."""
    total = 0.0
    for horizon in range(len(horizons)):
        total += shares[horizon] * math.log(max(1, min(horizons[horizon], size)))
    return round(math.exp(total))
