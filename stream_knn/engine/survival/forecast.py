"""The second pass over a round's events, in order: fates are recorded, and open items answered.

An answer takes these steps.

1. The item's list of neighbors is the one just searched for, or the one that its track has kept.
2. Each neighbor that stayed in the stage as long becomes an observation; see `neighbors.py`.
3. A curve is fitted to those. The textbook model takes its k nearest, and stops at the plain curve.
4. The adaptive model smooths the curve, and has the stacker correct its risk.
5. Each timed target is read off the result; see `answers.py`.

Until enough items have ended, there is no curve, and the window's own answer stands. Either way, an
item that is past its due time has a risk of 1.
"""

from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.derived_labels import DEADLINE, PLAIN
from stream_knn.engine.events import EventHeader, Events
from stream_knn.engine.item_events import (
    ENDS,
    FIRST_STAGE,
    IS_CENSORED,
    LOOKS,
    MOVES,
    NOTHING,
    OPENS,
    ItemEvent,
)
from stream_knn.engine.output import NeighborOutput, TimedOutput
from stream_knn.engine.survival.admission import Plan
from stream_knn.engine.survival.answers import (
    TimedStats,
    TimedTarget,
    answer_of,
    matched,
    score_answers,
    write_from_curve,
    write_without_curve,
)
from stream_knn.engine.survival.fates import record_fate
from stream_knn.engine.survival.kaplan_meier import Curve, add_tail, fit_curve, smooth, stay_level
from stream_knn.engine.survival.listing import choose_listed, write_labels
from stream_knn.engine.survival.neighbors import (
    CurveRules,
    CurveScratch,
    Population,
    add_outstayed,
    allow_for_disruptions,
    discount_borrowed,
    find_neighbors,
    keep_list,
    weigh_plainly,
)
from stream_knn.engine.survival.spells import Spell, SpellColumns, write_point
from stream_knn.engine.survival.stages.pace import log_pace
from stream_knn.engine.survival.stages.risk_stacker import (
    log_odds_of,
    read_curve,
    stacked_risk,
    write_inputs,
)
from stream_knn.engine.survival.stages.table import Stage, Stages, slot_of
from stream_knn.engine.survival.stages.trend import scales_of
from stream_knn.engine.survival.tracks import Track, Tracks
from stream_knn.features.distance import DistanceParams
from stream_knn.index.search_batch import SearchBatch
from stream_knn.jit.basics import NONE, copy_row, fill
from stream_knn.jit.compile import Plain, kernel, spliced
from stream_knn.jit.simd import scratch
from stream_knn.prediction import FAR, TOO_FEW
from stream_knn.structs import Structs
from stream_knn.window import WindowColumns

_TRACK: Final = Track.dtype
_SPELL: Final = Spell.dtype
_BLANK_TRACK: Final = Track.new()
_FEW: Final = 5  # neighbors that say something
_SHORTEST_LIFE: Final = 1.0  # seconds; the least that a tail may be allowed


class Forecasting(NamedTuple):
    """What all the models of an engine share."""

    rules: Structs[CurveRules]
    targets: Structs[TimedTarget]
    units: Array
    plans: Structs[Plan]
    listed_answers: Array
    listed_rows: Array
    """For each prediction of a round that lists spells: its row, and theirs in the window."""


@spliced
def _recall_support(event: EventHeader, track: Track, listing: NeighborOutput) -> None:
    """The window judges an item's features when it is searched. Between, the track remembers."""
    answer, counts = event.answer, listing.counts[event.answer]
    if event.is_searched:
        track.support, track.is_far = listing.support[answer], listing.flags[answer, FAR]
    else:
        listing.support[answer], listing.flags[answer, FAR] = track.support, track.is_far
        listing.flags[answer, TOO_FEW] = True
        counts.found = counts.class_list = counts.horizon = 0
        fill(listing.distances[answer], np.inf)
        for target in range(len(listing.labels)):
            fill(listing.labels[target, answer], np.nan)
            fill(listing.slots[target, answer], NONE)


@spliced
def _begin_subject(
    stages: Stages, work: CurveScratch, item: ItemEvent, due: float, max_age: float
) -> None:
    subject = work.subject[0]
    subject.stage, subject.slot = item.stage, slot_of(stages.rows, item.stage)
    subject.stay_scale, subject.rest_scale = scales_of(stages, subject.slot, work.point)
    subject.elapsed, subject.left = item.time - item.entered, due - item.time
    subject.known_until, subject.cutoff = min(item.known_until, item.time), item.time - max_age


@spliced
def _fit(
    population: Population,
    rules: CurveRules,
    work: CurveScratch,
    curve: Curve,
    plan: Plan,
    age: float,
) -> None:
    subject = work.subject[0]
    if rules.k:
        weigh_plainly(population, rules, work)
    else:
        discount_borrowed(population, work)
    if subject.elapsed > 0 and (not subject.count if rules.k else subject.telling < _FEW):
        add_outstayed(population, work, plan)
    if not rules.k:
        allow_for_disruptions(population, work)
    fit_curve(curve, work.seen[: subject.count], subject.cutoff > -np.inf)
    if not rules.k:
        smooth(curve)
    # What has gone on for long is taken to go on for about half as long again.
    rest = population.stages.rows[subject.slot].usual_rest
    so_far = age + curve.knots[curve.shape[0].knots - 1].time
    add_tail(curve, max(so_far, rest, _SHORTEST_LIFE) / 2)
    if rules.k:
        stay_level(curve, subject.left)


@spliced
def _stack(
    stage: Stage, log_odds: tuple[float, float], windows_risk: float, track: Track, spell: Spell
) -> float:
    """The adaptive model's risk. The spell keeps its inputs, to be scored once it has fallen due.

    `windows_risk` is NaN unless the item is new.
    """
    if windows_risk == windows_risk:
        track.disagreement = log_odds_of(windows_risk) - log_odds[0]
    write_inputs(log_odds, track.disagreement, log_pace(stage), spell.inputs[:])
    spell.is_unscored, spell.log_odds = True, log_odds[0]
    return stacked_risk(stage.risk_fit, log_odds[0], spell.inputs[:])


@kernel
def forecast_items(
    model: tuple[
        Plain[WindowColumns],
        Plain[SpellColumns],
        Plain[Stages],
        Plain[DistanceParams],
        Structs[TimedStats],
    ],
    common: tuple[Plain[Forecasting], Plain[CurveScratch], Plain[Curve], Plain[SearchBatch]],
    given: tuple[Plain[Events], Structs[ItemEvent], Array],
    span: tuple[int, int],
    kept: Plain[Tracks],
    out: tuple[Plain[NeighborOutput], Plain[TimedOutput]],
) -> int:
    """Apply the events in `span`, which are planned. Returns how many predictions list spells."""
    samples, columns, stats = WindowColumns(*model[0]), SpellColumns(*model[1]), model[4]
    stages, metric = Stages(*model[2]), DistanceParams(*model[3])
    population = Population(samples, columns.spells, metric, stages)
    shared, work, curve = Forecasting(*common[0]), CurveScratch(*common[1]), Curve(*common[2])
    searches, events, tracks = SearchBatch(*common[3]), Events(*given[0]), Tracks(*kept)
    listing, output = NeighborOutput(*out[0]), TimedOutput(*out[1])
    rules, status, subject, listed = shared.rules[0], columns.status[0], work.subject[0], 0
    # An ask must change nothing, so each answer works on a copy of the track.
    copies, spare_spell = scratch(_TRACK, 1), scratch(_SPELL, 1)[0]
    track, no_answers = copies[0], scratch(np.float64, len(stats))
    fill(no_answers, np.nan)
    for at in range(span[0], span[1]):
        event, item, starts = events.headers[at], given[1][at], given[2][at]
        plan, row, answer = shared.plans[at - span[0]], item.item_row, event.answer
        is_new = item.action == OPENS or row == NONE
        first_answers = no_answers if is_new else tracks.first_answers[row]
        if item.action > LOOKS:
            record_fate(samples, columns, stages, plan, item, starts, event.known_at, not rules.k)
        if item.action in (ENDS, IS_CENSORED) and (row != NONE or plan.own != NONE):
            score_answers(shared.targets, stats, item, starts, first_answers)
        if item.action == NOTHING or item.action > MOVES:
            continue

        copies[0] = _BLANK_TRACK[0] if is_new else tracks.tracks[row]
        track.disagreement = 0.0 if item.has_new_features else track.disagreement
        _recall_support(event, track, listing)
        write_without_curve(shared.targets, stats, event, item.time, starts, first_answers, output)
        due, windows_risk = np.nan, np.nan
        if rules.first_deadline != NONE:
            due = starts[rules.first_deadline]
            windows_risk = (
                answer_of(DEADLINE, output, rules.first_deadline, answer) if is_new else np.nan
            )
        spell = spare_spell if plan.own == NONE else columns.spells[plan.own - samples.base]
        spell.due, has_curve = due, item.entered == item.entered and plan.ends > 0
        fill(work.neighbors, 0)

        if has_curve:
            write_point(columns.sources, item, events.scalars[at], work.point)
            copy_row(events.vectors[at], work.vector)
            _begin_subject(stages, work, item, due, status.max_age)
            subject.id_hash, subject.listed_at = event.id_hash, track.listed_at
            if plan.search == NONE:
                copy_row(tracks.lists[row], work.neighbors)
            else:
                subject.listed_at, track.usable = plan.hi, len(work.neighbors)
                found = searches.seqs[plan.search :], searches.distances[plan.search :]
                keep_list(samples, subject, found, not rules.k, work.neighbors)
            track.usable = find_neighbors(population, rules, work, plan, track.usable)
            track.listed_at = subject.listed_at
            # Young open neighbors say nothing. But it is news if none stayed as long as this item.
            is_informed = subject.telling or (due != due if subject.count else subject.elapsed > 0)
            has_curve = is_informed > 0 and (rules.k > 0 or plan.ends >= rules.needed)

        if has_curve and rules.lists_neighbors:
            rows, counts = shared.listed_rows[listed], listing.counts[answer]
            counts.found = choose_listed(
                population, rules, work, columns.sources, rows, listing.distances[answer]
            )
            write_labels(
                population, shared.units, subject.known_until, rows[: counts.found], listing, answer
            )
            counts.horizon = min(plan.hi - plan.lo, counts.size)
            listing.flags[answer, TOO_FEW] = subject.count < rules.needed
            shared.listed_answers[listed], listed = answer, listed + 1
        if has_curve:
            _fit(population, rules, work, curve, plan, item.time - item.began)
            risk = np.nan
            if due > item.time and not rules.k:
                log_odds = read_curve(curve, due - item.time)
                risk = _stack(stages.rows[subject.slot], log_odds, windows_risk, track, spell)
            shown = matched(curve, item.time, due, risk)
            write_from_curve(shared.targets, stats, curve, shown, starts, output, answer)

        if item.action != LOOKS:
            tracks.tracks[row] = track
            copy_row(work.neighbors, tracks.lists[row])
        if item.action == OPENS:
            status.first_status = item.status if item.stage == FIRST_STAGE else status.first_status
            for position, unit in enumerate(shared.units):
                first = np.nan if unit == PLAIN else answer_of(unit, output, position, answer)
                tracks.first_answers[row, position] = first
    return listed
