"""Turns an open item's lists of neighbors into the observations that its curve is fitted to.

A neighbor counts only if it stayed in the stage at least as long as the item has, and then for how
long it went on from there. So the lists that were drawn on entering serve every later answer, until
so few of them are left that they are drawn again from the spells that stayed so long.
"""

import math
from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.derived_labels import DEADLINE, resolve_label
from stream_knn.engine.output import NeighborOutput
from stream_knn.engine.survival.admission import Plan, list_range
from stream_knn.engine.survival.kaplan_meier import Observation
from stream_knn.engine.survival.spells import Spell, SpellColumns, take_stage
from stream_knn.engine.survival.stages import Stages, covers
from stream_knn.features.distance import DistanceParams, distance
from stream_knn.index.topk import insert_neighbor
from stream_knn.jit.basics import NONE, fill
from stream_knn.jit.compile import helper, inline, spliced
from stream_knn.structs import Struct, Structs
from stream_knn.window import WindowColumns

# A neighbor's weight is halved at this rank in its list, and at this many spells before the item.
_HALVING_RANK: Final = 16.0
_HALVING_AGE: Final = 1024.0
# Neighbors from other stages count for this much in all, beside 1 for each of the item's own stage.
_BORROWED: Final = 3.0
_TOUCHING: Final = 1e-9  # a distance that stands in for 0
_GOLDEN_FRACTION: Final = 0.618034


class Subject(Struct):
    """The item that is being answered."""

    id_hash: int
    stage: float
    slot: int
    stay_scale: float
    rest_scale: float
    elapsed: float
    """The seconds that it has been in its stage."""
    left: float
    """The seconds until its first deadline, or NaN."""
    known_until: float
    cutoff: float
    """Items that closed before this time are too old to count."""
    listed_at: int


class Neighborhood(NamedTuple):
    """Scratch for one answer."""

    subject: Structs[Subject]
    point: Array
    lists: Array
    """See `Tracks.lists`."""
    seen: Structs[Observation]
    rows: Array
    """int64: the spell behind each observation."""
    seqs: Array
    distances: Array
    """A list in the making, as long as those of a search."""


@helper
def _measure(
    samples: WindowColumns, metric: DistanceParams, point: Array, vector: Array, row: int
) -> float:
    return distance(metric, point, vector, samples.scalars[row], samples.vectors[row])


@inline
def _observe(subject: Subject, spell: Spell, out: Observation) -> bool:
    """Write how long a spell went on from where the item is. False if it did not get so far."""
    is_peer = spell.stage == subject.stage
    left = spell.left
    end = (
        spell.closed
        if spell.closed < np.inf
        else max(subject.known_until, spell.entered if left == np.inf else left)
    )
    left = min(left, end)
    stay = (left - spell.entered) * (subject.stay_scale / spell.stay_scale if is_peer else 1.0)
    rest = (end - left) * (subject.rest_scale / spell.rest_scale if is_peer else 1.0)
    out.time, out.has_ended = stay - subject.elapsed + rest, spell.has_ended
    out.since = out.time - (end - subject.cutoff) if spell.entered < subject.cutoff else -np.inf
    return stay >= subject.elapsed and spell.closed >= subject.cutoff and not spell.is_gone


@helper
def keep_list(samples: WindowColumns, subject: Subject, seqs: Array, out: Array) -> None:
    """Store a search's result. An item's own spells are no neighbors of it."""
    count = 0
    for seq in seqs[: len(out)]:
        if seq != NONE and samples.headers[seq - samples.base].id_hash != subject.id_hash:
            out[count], count = subject.listed_at - seq, count + 1
    fill(out[count:], 0)


@spliced
def draw_again(
    samples: WindowColumns,
    spells: Structs[Spell],
    metric: DistanceParams,
    work: Neighborhood,
    vector: Array,
    plan: Plan,
    is_adaptive: bool,
) -> None:
    """Draw both lists by measuring every spell that stayed long enough."""
    subject, seqs, distances = work.subject[0], work.seqs, work.distances
    subject.listed_at = plan.hi
    for which in range(2):
        start, stop = list_range(plan, which == 1, is_adaptive)
        fill(seqs, NONE)
        fill(distances, np.inf)
        for row in range(stop - 1 - samples.base, start - 1 - samples.base, -1):
            if _observe(subject, spells[row], work.seen[0]):
                length = _measure(samples, metric, work.point, vector, row)
                if length < distances[-1]:
                    insert_neighbor(seqs, distances, row + samples.base, length)
        keep_list(samples, subject, seqs, work.lists[which])


@helper
def gather(
    samples: WindowColumns,
    spells: Structs[Spell],
    work: Neighborhood,
    lo: int,
    which: int,
    count: int,
) -> int:
    """Add one list's usable neighbors, nearest first, after `count` others. Returns the new count."""
    subject, first = work.subject[0], count
    for back in work.lists[which]:
        seq = subject.listed_at - np.int64(back)
        if back and seq >= lo and _observe(subject, spells[seq - samples.base], work.seen[count]):
            work.rows[count] = seq - samples.base
            work.seen[count].weight = 1 / (
                (1 + (count - first) / _HALVING_RANK) * math.sqrt(1 + back / _HALVING_AGE)
            )
            count += 1
    return count


@spliced
def weigh_plainly(
    samples: WindowColumns,
    metric: DistanceParams,
    work: Neighborhood,
    vector: Array,
    count: int,
    by_distance: bool,
    is_cosine: bool,
) -> None:
    """Weigh equally, or by 1 / distance. Neighbors at distance 0 then leave the others next to none."""
    for at in range(count):
        length = (
            _measure(samples, metric, work.point, vector, work.rows[at]) if by_distance else 1.0
        )
        work.seen[at].weight = 1 / max(length * length if is_cosine else length, _TOUCHING)


@spliced
def discount_borrowed(spells: Structs[Spell], work: Neighborhood, count: int) -> None:
    """Let a rare stage borrow from the others, but not be outvoted by them for long."""
    stage, borrowed = work.subject[0].stage, 0
    for row in work.rows[:count]:
        borrowed += spells[row].stage != stage
    for at in range(count if borrowed > _BORROWED else 0):
        work.seen[at].weight *= (
            1.0 if spells[work.rows[at]].stage == stage else _BORROWED / borrowed
        )


@spliced
def allow_for_disruptions(
    samples: WindowColumns, stages: Stages, work: Neighborhood, count: int
) -> None:
    """Delay the item for each disruption on its way, and overlook those that it is no part of.

    How long one will last is unknown, so the delay is spread exponentially over the neighbors.
    """
    own, delay = stages.rows[work.subject[0].slot], 0.0
    for each in stages.disruptions:
        other = stages.rows[each.slot]
        if not covers(each, work.point):
            for at in range(count if each.delay else 0):
                work.seen[at].weight *= (
                    1e-3 if covers(each, samples.scalars[work.rows[at]]) else 1.0
                )
        elif each.stage == own.code:
            delay += each.delay
        elif other.usual_stay + other.usual_rest < own.usual_stay + own.usual_rest:
            delay += each.delay * min(1.0, other.spells / own.spells)
    for at in range(count if delay else 0):
        added = -delay * math.log(1 - (0.5 + at * _GOLDEN_FRACTION) % 1)
        work.seen[at].time += added
        work.seen[at].since += added


@inline
def is_telling(subject: Subject, each: Observation) -> bool:
    """An open neighbor says little until it has gone on for longer than the item may."""
    return bool(each.has_ended) or each.time >= subject.left


@spliced
def choose_listed(
    samples: WindowColumns,
    columns: SpellColumns,
    metric: DistanceParams,
    work: Neighborhood,
    vector: Array,
    ends: tuple[int, int],
    listed: int,
    lists_all: bool,
) -> int:
    """Put the nearest of the observations in `work.seqs`, as rows, and return how many there are.

    `ends` are those of the two lists' observations. A difference in stage adds no distance here.
    """
    subject, found, peers = work.subject[0], 0, 0
    for at in range(ends[1]):
        peers += columns.spells[work.rows[at]].stage == subject.stage and is_telling(
            subject, work.seen[at]
        )
    fill(work.seqs, NONE)
    fill(work.distances, np.inf)
    for which in range(2):
        taken = 0
        for at in range(ends[0] * which, ends[which]):
            stage = columns.spells[work.rows[at]].stage
            is_apt = is_telling(subject, work.seen[at]) and (
                stage == subject.stage or peers < listed
            )
            if taken < listed and (lists_all or is_apt):
                if stage != subject.stage:
                    take_stage(columns.sources, work.point, stage)
                length = _measure(samples, metric, work.point, vector, work.rows[at])
                if stage != subject.stage:
                    take_stage(columns.sources, work.point, subject.stage)
                insert_neighbor(
                    work.seqs[: -(-listed // 8) * 8], work.distances, work.rows[at], length
                )
                taken += 1
        found += taken
    return min(found, listed)


@spliced
def write_listed(
    samples: WindowColumns,
    spells: Structs[Spell],
    work: Neighborhood,
    units: Array,
    is_cosine: bool,
    output: NeighborOutput,
    answer: int,
    rows: Array,
) -> None:
    """An open neighbor has no label, unless it has missed that deadline."""
    for place in range(len(rows)):
        is_found, length = work.seqs[place] != NONE, work.distances[place]
        row = rows[place] = max(work.seqs[place], 0)
        output.distances[answer, place] = length * length / 2 if is_cosine else length
        for target, unit in enumerate(units):
            label = np.nan
            if is_found:
                spell, start = spells[row], samples.labels[row, target]
                known = spell.closed if spell.closed < np.inf else work.subject[0].known_until
                if spell.has_ended or (unit == DEADLINE and known > start):
                    label = resolve_label(unit, start, known)
            output.labels[target, answer, place] = label
            output.slots[target, answer, place] = (
                int(label) if label == label and unit == DEADLINE else NONE
            )
