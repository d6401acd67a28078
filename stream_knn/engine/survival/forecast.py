"""The second pass over a round's events, in order: fates are recorded, and open items answered.

An answer takes these steps.

1. The item's lists of neighbors are those just searched for, or those that its track has kept.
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
from stream_knn.engine.derived_labels import DEADLINE, PLAIN, resolve_label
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
    blurred_risk,
    matched,
    score_answer,
    write_deadline,
    write_duration,
    write_risk,
)
from stream_knn.engine.survival.fates import record_fate
from stream_knn.engine.survival.kaplan_meier import Curve, add_tail, fit_curve, smooth
from stream_knn.engine.survival.neighbors import (
    Neighborhood,
    allow_for_disruptions,
    choose_listed,
    discount_borrowed,
    draw_again,
    gather,
    is_telling,
    keep_list,
    weigh_plainly,
    write_listed,
)
from stream_knn.engine.survival.risk_stacker import log_odds_of, stacked_risk, write_inputs
from stream_knn.engine.survival.spells import RISK_INPUTS, SpellColumns, write_point
from stream_knn.engine.survival.stages import Stages, slot_of
from stream_knn.engine.survival.tracks import Track, Tracks
from stream_knn.engine.survival.trend import scales_of
from stream_knn.features.distance import DistanceParams
from stream_knn.index.search_batch import SearchBatch
from stream_knn.jit.basics import NONE, copy_row, fill
from stream_knn.jit.compile import Plain, kernel, spliced
from stream_knn.jit.simd import scratch
from stream_knn.prediction import FAR, TOO_FEW
from stream_knn.structs import Struct, Structs
from stream_knn.window import WindowColumns

_TRACK: Final = Track.dtype
_BLANK_TRACK: Final = Track.new()
# The adaptive model draws its lists again when it has fewer neighbors, and has lost half of them.
_THIN: Final = 32
_SHORTEST_LIFE: Final = 1.0  # seconds; the least that a tail may be allowed


class CurveRules(Struct):
    """What the config says."""

    k: int
    """The textbook model's, or 0 for the adaptive model."""
    needed: int
    """With fewer neighbors an answer is flagged, and with fewer ends ever seen there is no curve."""
    first_deadline: int
    by_distance: bool
    is_cosine: bool
    lists_neighbors: bool
    """Whether predictions list the curve's neighbors. If not, some target rests on the window's."""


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
def _find_neighbors(
    samples: WindowColumns,
    columns: SpellColumns,
    metric: DistanceParams,
    rules: CurveRules,
    work: Neighborhood,
    vector: Array,
    plan: Plan,
    usable: int,
) -> tuple[int, int, int]:
    """Gather the observations. Returns the ends of each list's, and the new `Track.usable`."""
    first = count = 0
    for attempt in range(2):
        first = count = gather(samples, columns.spells, work, plan.lo, 0, 0)
        if not rules.k:
            count = gather(samples, columns.spells, work, plan.lo, 1, first)
        if attempt or (plan.search != NONE and not work.subject[0].elapsed):
            usable = count
            break
        is_thin = count < rules.k <= usable if rules.k else count < min(_THIN, usable // 2)
        if not (is_thin or usable == NONE):
            break
        draw_again(samples, columns.spells, metric, work, vector, plan, not rules.k)
    if rules.k:
        telling = 0
        for at in range(min(count, rules.k)):
            telling += is_telling(work.subject[0], work.seen[at])
        if not telling and count:
            count = gather(samples, columns.spells, work, plan.lo, 1, 0)
        first = count = min(count, rules.k)
        weigh_plainly(
            samples, metric, work, vector, count, rules.by_distance > 0, rules.is_cosine > 0
        )
    return first, count, usable


@spliced
def _begin_subject(
    columns: SpellColumns,
    stages: Stages,
    work: Neighborhood,
    event: EventHeader,
    item: ItemEvent,
    due: float,
) -> None:
    subject = work.subject[0]
    subject.id_hash, subject.stage = event.id_hash, item.stage
    subject.slot = slot_of(stages.rows, item.stage)
    subject.stay_scale, subject.rest_scale = scales_of(stages, subject.slot, work.point)
    subject.elapsed, subject.left = item.time - item.entered, due - item.time
    subject.known_until = min(item.known_until, item.time)
    subject.cutoff = item.time - columns.status[0].max_age


@spliced
def _fit(
    samples: WindowColumns,
    columns: SpellColumns,
    stages: Stages,
    rules: CurveRules,
    work: Neighborhood,
    curve: Curve,
    count: int,
    age: float,
) -> None:
    subject, stage = work.subject[0], stages.rows[work.subject[0].slot]
    if not rules.k:
        discount_borrowed(columns.spells, work, count)
        allow_for_disruptions(samples, stages, work, count)
    fit_curve(curve, work.seen[:count], subject.cutoff > -np.inf)
    shape = curve.shape[0]
    last = curve.knots[shape.knots - 1]
    # What has gone on for long is taken to go on for about as long again.
    longest = max(age + last.time, stage.usual_rest, _SHORTEST_LIFE) / 2
    if not rules.k:
        smooth(curve)
    add_tail(curve, longest)
    if rules.k and subject.left > last.time and last.survival:  # The plain curve stays level.
        end = curve.knots[shape.knots]
        end.time, end.survival = subject.left + 1e-3, last.survival
        shape.knots += 1


@spliced
def _match_risk(
    columns: SpellColumns,
    stages: Stages,
    work: Neighborhood,
    curve: Curve,
    track: Track,
    own_row: int,
    item: ItemEvent,
    due: float,
    windows_risk: float,
    inputs: Array,
) -> float:
    """The adaptive model's risk for the first deadline. `windows_risk` is NaN unless the item is new."""
    stage = stages.rows[work.subject[0].slot]
    log_odds = log_odds_of(blurred_risk(curve, due - item.time))
    if windows_risk == windows_risk:
        track.disagreement = log_odds_of(windows_risk) - log_odds
    write_inputs(stage, log_odds, track.disagreement, inputs)
    if own_row != NONE:
        spell = columns.spells[own_row]
        spell.is_unscored, spell.log_odds = True, log_odds
        copy_row(inputs, spell.inputs[:])
    return stacked_risk(stage.risk_fit, log_odds, inputs)


@spliced
def _answer_without_curve(
    shared: Forecasting,
    stats: Structs[TimedStats],
    event: EventHeader,
    item: ItemEvent,
    starts: Array,
    earlier: Array,
    output: TimedOutput,
) -> None:
    """Write what stands unless a curve replaces it: the window's answer, now or at the query."""
    for at, target in enumerate(shared.targets):
        if target.unit == DEADLINE:
            output.timings[at, event.answer].due = starts[at]
            timing = output.timings[at, event.answer]
            timing.p10 = timing.p50 = timing.p90 = np.nan
            is_overdue = starts[at] <= item.time
            if is_overdue or not event.is_searched:
                risk = 1.0 if is_overdue else earlier[at]
                write_risk(target, stats[at].mean, risk, risk, output, at, event.answer)
        elif target.unit != PLAIN and not event.is_searched:
            answer = output.answers[at, event.answer]
            answer.value = answer.vote = earlier[at]
            answer.lower = answer.upper = np.nan
        if (
            target.unit > PLAIN
            and output.answers[at, event.answer].value < (item.time - starts[at]) / target.unit
        ):
            answer = output.answers[at, event.answer]
            answer.value = answer.vote = answer.lower = answer.upper = np.nan


@spliced
def _score(
    shared: Forecasting,
    stats: Structs[TimedStats],
    item: ItemEvent,
    starts: Array,
    first_answers: Array,
) -> None:
    """An item that closes with no outcome has a label only for the deadlines that it missed."""
    for at, target in enumerate(shared.targets):
        label = resolve_label(target.unit, starts[at], item.time)
        is_known = item.action == ENDS or (target.unit == DEADLINE and label == 1)
        if target.unit != PLAIN and label == label and is_known:
            answer = first_answers[item.item_row, at] if item.item_row != NONE else np.nan
            score_answer(stats[at], target.unit == DEADLINE, answer, label)


@kernel
def forecast_items(
    model: tuple[
        Plain[WindowColumns],
        Plain[SpellColumns],
        Plain[Stages],
        Plain[DistanceParams],
        Structs[TimedStats],
    ],
    common: tuple[Plain[Forecasting], Plain[Neighborhood], Plain[Curve], Plain[SearchBatch]],
    given: tuple[Plain[Events], Structs[ItemEvent], Array],
    span: tuple[int, int],
    kept: Plain[Tracks],
    out: tuple[Plain[NeighborOutput], Plain[TimedOutput]],
) -> int:
    """Apply the events in `span`, whose plans and searches are made. Returns how many list spells."""
    samples, columns = WindowColumns(*model[0]), SpellColumns(*model[1])
    stages, metric, stats = Stages(*model[2]), DistanceParams(*model[3]), model[4]
    shared, work, curve = Forecasting(*common[0]), Neighborhood(*common[1]), Curve(*common[2])
    searches, events, tracks = SearchBatch(*common[3]), Events(*given[0]), Tracks(*kept)
    listing, output = NeighborOutput(*out[0]), TimedOutput(*out[1])
    rules, status, subject, listed = shared.rules[0], columns.status[0], work.subject[0], 0
    own_track, inputs = scratch(_TRACK, 1), scratch(np.float64, RISK_INPUTS)
    no_answers = scratch(np.float64, len(stats))
    fill(no_answers, np.nan)
    for at in range(span[0], span[1]):
        event, item, starts = events.headers[at], given[1][at], given[2][at]
        plan, row, answer = shared.plans[at - span[0]], item.item_row, event.answer
        if item.action == NOTHING:
            continue
        if item.action != LOOKS:
            record_fate(samples, columns, stages, plan, item, starts, event.known_at, not rules.k)
        if item.action in (ENDS, IS_CENSORED) and (row != NONE or plan.own != NONE):
            _score(shared, stats, item, starts, tracks.first_answers)
        if item.action > MOVES:
            continue

        is_new = item.action == OPENS or row == NONE
        own_track[0] = _BLANK_TRACK[0] if is_new else tracks.tracks[row]
        track = own_track[0]
        due = np.nan if rules.first_deadline == NONE else starts[rules.first_deadline]
        windows_risk = np.nan
        if event.is_searched:
            track.support, track.is_far = listing.support[answer], listing.flags[answer, FAR]
            track.disagreement = 0.0 if item.has_new_features else track.disagreement
            if is_new and due > item.time:
                windows_risk = answer_of(
                    shared.targets[rules.first_deadline], output, rules.first_deadline, answer
                )
        else:
            listing.support[answer], listing.flags[answer, FAR] = track.support, track.is_far
            listing.flags[answer, TOO_FEW], listing.counts[answer].found = True, 0
            listing.counts[answer].class_list, listing.counts[answer].horizon = 0, 0
        earlier = no_answers if is_new else tracks.first_answers[row]
        _answer_without_curve(shared, stats, event, item, starts, earlier, output)

        if item.entered == item.entered:
            write_point(columns.sources, item, events.scalars[at], work.point)
            _begin_subject(columns, stages, work, event, item, due)
            subject.listed_at = plan.hi if plan.search != NONE else track.listed_at
            for which in range(2):
                if plan.search != NONE:
                    keep_list(
                        samples, subject, searches.seqs[plan.search + which, 0], work.lists[which]
                    )
                else:
                    copy_row(tracks.lists[row, which], work.lists[which])
            usable = work.lists.size if plan.search != NONE else track.usable
            first, count, track.usable = _find_neighbors(
                samples, columns, metric, rules, work, events.vectors[at], plan, usable
            )
            track.listed_at = subject.listed_at
            has_curve = plan.ends >= (1 if rules.k else rules.needed) and (
                count or subject.elapsed > 0
            )
            if has_curve:
                if rules.lists_neighbors:
                    rows = shared.listed_rows[listed]
                    found = choose_listed(
                        samples,
                        columns,
                        metric,
                        work,
                        events.vectors[at],
                        (first, count),
                        len(rows),
                        rules.k > 0,
                    )
                    write_listed(
                        samples,
                        columns.spells,
                        work,
                        shared.units,
                        rules.is_cosine > 0,
                        listing,
                        answer,
                        rows,
                    )
                    listing.counts[answer].found, listing.flags[answer, TOO_FEW] = (
                        found,
                        count < rules.needed,
                    )
                    listing.counts[answer].horizon = min(
                        plan.hi - plan.lo, listing.counts[answer].size
                    )
                    shared.listed_answers[listed], listed = answer, listed + 1
                _fit(samples, columns, stages, rules, work, curve, count, item.time - item.began)
                risk = np.nan
                if due > item.time and not rules.k:
                    own_row = NONE if plan.own == NONE else plan.own - samples.base
                    risk = _match_risk(
                        columns,
                        stages,
                        work,
                        curve,
                        track,
                        own_row,
                        item,
                        due,
                        windows_risk,
                        inputs,
                    )
                shown = matched(curve, item.time, due, risk)
                for position, target in enumerate(shared.targets):
                    if target.unit == DEADLINE:
                        write_deadline(
                            curve, shown, target, stats[position].mean, output, position, answer
                        )
                    elif target.unit != PLAIN and starts[position] == starts[position]:
                        write_duration(
                            curve, shown, target, starts[position], output, position, answer
                        )

        if item.action != LOOKS:
            tracks.tracks[row] = track
            for which in range(2):
                if track.usable == NONE:
                    fill(tracks.lists[row, which], 0)
                else:
                    copy_row(work.lists[which], tracks.lists[row, which])
            if plan.own != NONE:
                columns.spells[plan.own - samples.base].due = due
        if item.action == OPENS:
            status.first_status = item.status if item.stage == FIRST_STAGE else status.first_status
            for position, target in enumerate(shared.targets):
                tracks.first_answers[row, position] = (
                    np.nan if target.unit == PLAIN else answer_of(target, output, position, answer)
                )
    return listed
