"""Takes each probe through the adaptive estimator, for one target: forecast, answer, learn."""

from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.estimators.adaptive.anchor import median_of
from stream_knn.engine.estimators.adaptive.checkpoints import NOW, History, save_before, slot_as_of
from stream_knn.engine.estimators.adaptive.drift import watch_horizons
from stream_knn.engine.estimators.adaptive.experts import (
    cast_votes,
    first_steady,
    gather_labels,
    mix_agile,
    mix_steady,
)
from stream_knn.engine.estimators.adaptive.fallback import FALLBACK, note_closeness, strayness
from stream_knn.engine.estimators.adaptive.forecast import (
    blend_figures,
    effective_horizon,
    fall_back,
    neighbors_deviation,
    weigh_evidence,
)
from stream_knn.engine.estimators.adaptive.lessons import (
    learn_anchor,
    learn_base_rate,
    learn_distance,
    learn_mean,
    learn_mixes,
    learn_trend,
)
from stream_knn.engine.estimators.adaptive.linear import evaluate, list_terms
from stream_knn.engine.estimators.adaptive.nca import Gradient
from stream_knn.engine.estimators.adaptive.outliers import tame
from stream_knn.engine.estimators.adaptive.reach import draw_back, reach_of
from stream_knn.engine.estimators.adaptive.retraction import begin_again, retract_class
from stream_knn.engine.estimators.adaptive.stacking import TREND
from stream_knn.engine.estimators.adaptive.state import (
    AGILE_VOTE,
    FINAL,
    LAG,
    LEAD,
    OWN_VOTE,
    SEEN,
    SPREAD,
    STEADY_VOTE,
    WEIGHTS,
    Skills,
    Work,
)
from stream_knn.engine.estimators.conformal import (
    check_level,
    check_retraction,
    confine,
    limits_of,
    score_number,
    shift_to_median,
    usual_error,
    write_number,
)
from stream_knn.engine.estimators.decision import (
    BAND,
    BASELINE_LOSS,
    ERROR,
    LEVEL_SINCE,
    SPIKE,
    Record,
    Rule,
    decide,
    score_class,
    write_shares,
)
from stream_knn.engine.estimators.level import NEWEST
from stream_knn.engine.events import copy_row
from stream_knn.engine.output import OutputColumns
from stream_knn.features.distance import DistanceParams
from stream_knn.index.search_batch import (
    LATE_BY,
    NONE,
    OWN,
    RETRACTS,
    SLOT,
    TARGETS,
    TEACHES,
    TICK,
    UNTIL,
    SearchBatch,
)
from stream_knn.jit.compile import kernel
from stream_knn.prediction import HORIZON, SIZE, TOO_FEW, VALUE, VOTE
from stream_knn.window import WindowColumns

LAG_MEMORY: Final = 2000


@kernel
def step_all(
    rows: WindowColumns,
    probes: SearchBatch,
    count: int,
    rule: Rule,
    record: Record,
    debuts: Array,
    history: History,
    skills: Skills,
    basis: Array,
    geometry: DistanceParams,
    gradient: Gradient,
    work: Work,
    sheet: OutputColumns,
    figures: Array,
) -> int:
    """Handle the probes in order. Returns the number of drift events in `work.drifts`."""
    is_class, known, horizons = rule.is_class, debuts[rule.target], len(probes.horizons)
    labels, by_horizon = work.labels[:horizons], work.lines[2, :horizons]
    final, own, drifts = work.rows[FINAL], work.rows[OWN_VOTE], 0
    for probe in range(count):
        plan = probes.plan[probe]
        answer, teaches = plan[SLOT], plan[TARGETS] >> rule.target & 1
        work.drifts[probe] = NONE
        if answer == NONE and not teaches:
            continue
        retracts = plan[RETRACTS] != NONE
        if retracts and not is_class:
            level = check_retraction(rows, plan, rule, record, work.labels[-1])
            if not np.isnan(level.center):
                begin_again(history, skills, level)
                copy_row(record.band, history.losses[NOW, LEAD - BAND : LEAD])
            continue
        taught = plan[OWN] if retracts else plan[TEACHES]
        truth = rows.labels[taught - rows.base, rule.target] if taught != NONE else np.nan
        if retracts and np.isnan(truth):
            continue
        slot = slot_as_of(history, plan[UNTIL])
        lag = history.losses[NOW, LAG]
        gather_labels(rows, probes.seqs[probe], probes.horizons, rule.target, labels)
        is_pocket = not is_class and tame(labels, probes.seqs[probe], history, slot, record)
        if not cast_votes(labels, is_class, work.votes):
            if answer != NONE:
                figures[answer], sheet.flags[answer, TOO_FEW] = np.nan, True
                sheet.counts[answer, HORIZON] *= rule.target > 0
            continue
        mix_agile(work.votes, history.losses[slot], work.rows[AGILE_VOTE], by_horizon)
        first = first_steady(probes.horizons, lag)
        mix_steady(work.votes, first, work.rows[STEADY_VOTE])
        weights = history.beliefs[slot, WEIGHTS:]
        terms = list_terms(basis, probes.scalars[probe], len(weights), work.lines[0], work.lines[1])
        evaluate(weights, work.lines[0, :terms], work.lines[1], work.rows[TREND])
        weigh_evidence(history, slot, lag, is_class, known, plan[TICK], work)
        median = np.nan if is_class else median_of(labels[-1], work.labels[-1])
        blend_figures(history, slot, skills, first, is_class, median, work)

        if is_class:
            loss = history.losses[slot, len(work.votes) + FALLBACK]
            baseline_loss = record.figures[BASELINE_LOSS]
            share = strayness(skills.closeness, probes.distances[probe], loss, baseline_loss)
            fall_back(work, share, history.losses[slot, SEEN])
        if retracts:
            old = int(rows.labels[plan[RETRACTS] - rows.base, rule.target])
            retract_class(history, skills, len(basis[0]), terms, old, int(truth), work)
            continue

        value, deviation, to_median, limits = final[0], 0.0, 0.0, (0.0, 0.0)
        band = history.losses[slot, LEAD - BAND : LEAD]
        if not is_class:
            reach = reach_of(labels[-1], median, work.rows[AGILE_VOTE, 0], band[ERROR])
            value = work.votes[FALLBACK, 0] if is_pocket else draw_back(value, median, reach)
            final[0] = value
            deviation = neighbors_deviation(labels, by_horizon, value)
            limits = limits_of(record, labels[-1])
            to_median = shift_to_median(band, value, deviation)
            value = confine(draw_back(value + to_median, median, reach), limits)
        if answer != NONE:
            out = figures[answer]
            if is_class:
                out[VALUE] = decide(rule, record.rates, final, labels[-1, :1])
                write_shares(final, known, plan[TICK], out[1:])
                write_shares(own, known, plan[TICK], out[2:])
            else:
                out[VALUE], out[VOTE] = value, own[0]
                write_number(band, final[0], deviation, limits, out)
            if rule.target == 0:
                size = sheet.counts[answer, SIZE]
                sheet.counts[answer, HORIZON] = effective_horizon(probes.horizons, by_horizon, size)
        if not teaches:
            continue

        seq = plan[TEACHES]
        save_before(history, seq)
        error, seen = usual_error(record, band), history.losses[NOW, SEEN]
        history.losses[NOW, LAG] += (plan[LATE_BY] - lag) / min(seen + 1, LAG_MEMORY)
        note_closeness(skills.closeness, probes.distances[probe], seen)
        learn_mixes(history, slot, skills.fit, is_class, truth, error, lag, work)
        learn_anchor(skills.anchor, is_class, truth, to_median, error, history.losses[NOW], work)
        if rule.target == 0:
            work.drifts[probe] = watch_horizons(skills.watch, work.lines[3])
            drifts += work.drifts[probe] != NONE
            for horizon in range(horizons):
                skills.horizon[horizon] = by_horizon[horizon]
            if gradient.sums.shape[1] > 1:
                spread = history.losses[slot, SPREAD]
                learn_distance(
                    geometry, gradient, rows, probes, probe, is_class, truth, spread, work
                )
        learn_trend(history, skills.squares, len(basis[0]), terms, is_class, truth, work)
        if is_class:
            score_class(record, final, int(truth))
            learn_base_rate(history, truth)
        else:
            level = check_level(rows, plan, rule.target, record, truth, work.labels[-1])
            score_number(rule, record, band, lag, final[0], deviation, value, truth)
            copy_row(record.band, history.losses[NOW, LEAD - BAND : LEAD])
            if learn_mean(history, truth, level, record.figures[SPIKE]) and level.spread:
                record.figures[LEVEL_SINCE] = seq - NEWEST
    return drifts
