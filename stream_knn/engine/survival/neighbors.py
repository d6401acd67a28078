"""Turns an open item's list of neighbors into the observations that its curve is fitted to.

A neighbor counts only if it stayed in the stage at least as long as the item has, and then for how
long it went on from there. So the list that was drawn on entering serves every later answer, until
so little of it is left that it is drawn again, from the spells that stayed so long.
"""

import math
from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.survival.admission import Plan, list_range
from stream_knn.engine.survival.kaplan_meier import Observation
from stream_knn.engine.survival.spells import Spell
from stream_knn.engine.survival.stages.table import GOING_ON, Stages, covers
from stream_knn.features.distance import DistanceParams, distance
from stream_knn.index.topk import insert_neighbor
from stream_knn.jit.basics import NONE, fill
from stream_knn.jit.compile import helper, inline, spliced
from stream_knn.jit.simd import prefetch
from stream_knn.structs import Struct, Structs
from stream_knn.window import WindowColumns

# The adaptive model halves a neighbor's weight at this rank, and nearly does at this age in spells.
_HALVING_RANK: Final = 20.0
_FADING_AGE: Final = 256.0
# It draws a list again once it has lost half of those that say something,
# from so many of the newest spells that will do.
_MAX_MEASURED: Final = 128
# Neighbors from other stages count for this much in all, beside 1 for each of the item's own stage.
_BORROWED: Final = 3.0
MAX_OUTSTAYED: Final = 16
_OUTSTAYED_WEIGHT: Final = 1 / 8  # of the heaviest true neighbor's
_OVERLOOKED: Final = 1e-3  # of a weight
_TOUCHING: Final = 1e-9  # a distance that stands in for 0
_GOLDEN_FRACTION: Final = 0.618034


class CurveRules(Struct):
    """What the config says."""

    k: int
    """The textbook model's, or 0 for the adaptive model."""
    needed: int
    """With fewer neighbors an answer is flagged."""
    first_deadline: int
    by_distance: bool
    is_cosine: bool
    lists_neighbors: bool
    """Whether predictions list the curve's neighbors. If not, some target rests on the window's."""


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
    borrows: bool
    """Whether its stage is so rare that spells of other stages count too."""
    listed_at: int
    count: int
    telling: int
    """Of its observations, and of those that say something of its deadline."""


class CurveScratch(NamedTuple):
    """Scratch for one answer."""

    subject: Structs[Subject]
    point: Array
    vector: Array
    neighbors: Array
    """See `Tracks.lists`."""
    seen: Structs[Observation]
    rows: Array
    """int64: the spell behind each observation."""
    seqs: Array
    distances: Array
    """The results of two searches, as in `SearchBatch`."""


class Population(NamedTuple):
    """What neighbors are drawn from."""

    samples: WindowColumns
    spells: Structs[Spell]
    metric: DistanceParams
    stages: Stages


@helper
def measure(
    samples: WindowColumns, metric: DistanceParams, point: Array, vector: Array, row: int
) -> float:
    return distance(metric, point, vector, samples.scalars[row], samples.vectors[row])


@inline
def _observe(subject: Subject, spell: Spell, out: Observation) -> bool:
    """Write how long a spell went on from where the item is. False if it did not get so far."""
    is_peer, end = spell.stage == subject.stage, spell.closed
    if end == np.inf:
        end = max(subject.known_until, spell.entered if spell.left == np.inf else spell.left)
    left = min(spell.left, end)
    stay = (left - spell.entered) * (subject.stay_scale / spell.stay_scale if is_peer else 1.0)
    rest = (end - left) * (subject.rest_scale / spell.rest_scale if is_peer else 1.0)
    out.time, out.has_ended = stay - subject.elapsed + rest, spell.has_ended
    out.is_telling = spell.has_ended or end > spell.due or out.time >= subject.left
    out.since = out.time - (end - subject.cutoff) if spell.entered < subject.cutoff else -np.inf
    is_alike = (is_peer or subject.borrows > 0) and stay >= subject.elapsed
    return is_alike and spell.closed >= subject.cutoff and not spell.is_gone


@helper
def keep_list(
    samples: WindowColumns, subject: Subject, found: tuple[Array, Array], merges: bool, out: Array
) -> None:
    """Store two searches' results: merged by distance, or else one in each half of the list.

    An item's own spells are no neighbors of it.
    """
    (seqs, distances), length, first, second = found, len(out) // 2, 0, 0
    for place in range(len(out)):
        is_first = second == length or (
            first < length and not (merges and distances[1, 0, second] < distances[0, 0, first])
        )
        seq = seqs[0, 0, first] if is_first else seqs[1, 0, second]
        first, second = first + is_first, second + (not is_first)
        is_other = seq != NONE and samples.headers[seq - samples.base].id_hash != subject.id_hash
        out[place] = subject.listed_at - seq if is_other else 0


@spliced
def _draw_again(population: Population, work: CurveScratch, plan: Plan, is_adaptive: bool) -> None:
    samples, subject = population.samples, work.subject[0]
    subject.listed_at = plan.hi
    for which in range(2):
        seqs, distances, peers = work.seqs[which, 0], work.distances[which, 0], 0
        start, stop = list_range(plan, which == 1, is_adaptive)
        fill(seqs, NONE)
        fill(distances, np.inf)
        for row in range(stop - 1 - samples.base, start - 1 - samples.base, -1):
            spell = population.spells[row]
            is_peer = spell.stage == subject.stage
            if (is_peer or seqs[-1] == NONE) and _observe(subject, spell, work.seen[0]):
                length = measure(samples, population.metric, work.point, work.vector, row)
                if length < distances[-1]:
                    insert_neighbor(seqs, distances, row + samples.base, length)
                peers += is_peer
                if is_adaptive and peers == _MAX_MEASURED:
                    break
    keep_list(samples, subject, (work.seqs, work.distances), is_adaptive, work.neighbors)


@inline
def _weight(rank: int, age: int) -> float:
    root = math.sqrt(1 + age / _FADING_AGE)
    return 1 / ((1 + rank / _HALVING_RANK) * root * math.sqrt(root))


@helper
def _gather(
    spells: Structs[Spell],
    bounds: tuple[int, int, int],
    subject: Subject,
    neighbors: Array,
    seen: Structs[Observation],
    rows: Array,
) -> None:
    """Observe the usable neighbors, nearest first. `bounds` are the window's base, lo and hi."""
    count = subject.telling = 0
    for back in neighbors:
        prefetch(spells, subject.listed_at - np.int64(back) - bounds[0])
    for back in neighbors:
        seq = subject.listed_at - np.int64(back)
        is_held = back > 0 and bounds[1] <= seq < bounds[2]
        if is_held and _observe(subject, spells[seq - bounds[0]], seen[count]):
            rows[count] = seq - bounds[0]
            seen[count].weight = _weight(count, back)
            subject.telling += seen[count].is_telling
            count += 1
    subject.count = count


@inline
def _take_nearest(subject: Subject, seen: Structs[Observation], k: int) -> None:
    for each in seen[k : subject.count]:
        subject.telling -= each.is_telling
    subject.count = min(subject.count, k)


@inline
def _is_rare(spells: Structs[Spell], stage: float, needed: int) -> bool:
    for spell in spells:
        needed -= spell.stage == stage and spell.has_ended and not spell.is_gone
        if needed <= 0:
            return False
    return True


@spliced
def find_neighbors(
    population: Population, rules: CurveRules, work: CurveScratch, plan: Plan, usable: int
) -> int:
    """Fill in the observations. Takes `Track.usable`, and returns what that is now."""
    subject, bounds = work.subject[0], (population.samples.base, plan.lo, plan.hi)
    half = len(work.neighbors) // 2
    subject.borrows = _is_rare(
        population.spells[plan.lo - bounds[0] : plan.hi - bounds[0]], subject.stage, rules.needed
    )
    nearest = work.neighbors[: half if rules.k else 2 * half]
    _gather(population.spells, bounds, subject, nearest, work.seen, work.rows)
    is_new = plan.search != NONE and not subject.elapsed
    is_thin = subject.count < rules.k <= usable if rules.k else subject.telling < usable // 2
    if (is_thin and (rules.k or not is_new)) or usable == NONE:
        _draw_again(population, work, plan, not rules.k)
        _gather(population.spells, bounds, subject, nearest, work.seen, work.rows)
        is_new = True
    if is_new:
        usable = subject.count if rules.k else subject.telling
    if rules.k:
        _take_nearest(subject, work.seen, rules.k)
        if subject.count and not subject.telling:
            _gather(population.spells, bounds, subject, work.neighbors[half:], work.seen, work.rows)
            _take_nearest(subject, work.seen, rules.k)
    return usable


@spliced
def weigh_plainly(population: Population, rules: CurveRules, work: CurveScratch) -> None:
    """Weigh equally, or by 1 / distance, where any at distance 0 leave the others next to none."""
    for at in range(work.subject[0].count):
        length = 1.0
        if rules.by_distance:
            length = measure(
                population.samples, population.metric, work.point, work.vector, work.rows[at]
            )
        work.seen[at].weight = 1 / max(length * length if rules.is_cosine else length, _TOUCHING)


@spliced
def discount_borrowed(population: Population, work: CurveScratch) -> None:
    """Let a rare stage borrow from the others, but not be outvoted by them for long."""
    subject, borrowed = work.subject[0], 0
    for row in work.rows[: subject.count]:
        borrowed += population.spells[row].stage != subject.stage
    for at in range(subject.count if borrowed > _BORROWED else 0):
        if population.spells[work.rows[at]].stage != subject.stage:
            work.seen[at].weight *= _BORROWED / borrowed


@spliced
def add_outstayed(population: Population, work: CurveScratch, plan: Plan) -> None:
    """For an item that has outstayed nearly all its stage, make do with some that left sooner.

    It is taken to overrun each by up to as much again, and then to have its rest of the way.
    """
    subject, base, draw, weight = work.subject[0], population.samples.base, 0.5, 0.0
    for seen in work.seen[: subject.count]:
        weight = max(weight, seen.weight)
    weight, end = (weight or 1.0) * _OUTSTAYED_WEIGHT, subject.count + MAX_OUTSTAYED
    for row in range(plan.mature - 1 - base, plan.lo - 1 - base, -1):
        spell, seen = population.spells[row], work.seen[subject.count]
        if spell.stage != subject.stage or spell.is_gone or not spell.has_ended:
            continue
        stay = (spell.left - spell.entered) * subject.stay_scale / spell.stay_scale
        if stay < subject.elapsed and spell.closed >= subject.cutoff:
            rest = (spell.closed - spell.left) * subject.rest_scale / spell.rest_scale
            seen.time, seen.since = draw * (subject.elapsed - stay) + rest, -np.inf
            seen.has_ended, seen.weight, work.rows[subject.count] = True, weight, row
            draw = (draw + _GOLDEN_FRACTION) % 1
            subject.count += 1
            if subject.count == end:
                break


@spliced
def allow_for_disruptions(population: Population, work: CurveScratch) -> None:
    """Delay the item for each disruption on its way, and overlook those that it is no part of.

    How long one will last is unknown, so the neighbors get from none to twice the delay.
    """
    stages, count = population.stages, work.subject[0].count
    own, delay = stages.rows[work.subject[0].slot], 0.0
    for each in stages.disruptions:
        other = stages.rows[each.slot]
        if not covers(each, work.point):
            for at in range(count if each.state == GOING_ON else 0):
                if covers(each, population.samples.scalars[work.rows[at]]):
                    work.seen[at].weight *= _OVERLOOKED
        elif each.stage == own.code:
            delay += each.delay
        elif other.usual_stay + other.usual_rest < own.usual_stay + own.usual_rest:
            delay += each.delay * min(1.0, other.spells / own.spells)
    draw = 0.5
    for seen in work.seen[: count if delay else 0]:
        if seen.has_ended:  # Those that are still open may be in the disruption already.
            seen.time += 2 * delay * draw
            seen.since += 2 * delay * draw
            draw = (draw + _GOLDEN_FRACTION) % 1
