"""A survival curve from weighted times, some of them censored (Kaplan and Meier, 1958).

Over an item's neighbors this is Beran's estimator. Beyond its last time the curve goes on as an
exponential tail, so that every quantile exists, even if no neighbor has ended.
"""

import math
from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.jit.basics import fill
from stream_knn.jit.compile import helper, inline, spliced
from stream_knn.structs import Struct, Structs

_NEGLIGIBLE: Final = 1e-9  # of probability
_SHORTEST_TAIL: Final = 1e-3  # of the time so far, for a curve whose times are all equal


class Observation(Struct):
    time: float
    """How long it went on, at least 0."""
    has_ended: bool
    is_telling: bool
    """Whether it says anything of a deadline: it has ended, or has gone on too long."""
    weight: float
    since: float
    """It could have been seen only if it lasted beyond this time (left truncation)."""


class Knot(Struct):
    time: float
    survival: float


class Shape(Struct):
    knots: int
    is_smooth: bool
    """Whether the curve runs straight between its knots. If not, it steps at each."""
    tail: float
    """The mean length of the tail."""
    effective: float
    """The count of equally weighted observations that would be as certain."""


class Curve(NamedTuple):
    """The chance of going on beyond each time. The first knot is at time 0."""

    shape: Structs[Shape]
    knots: Structs[Knot]
    keys: Array
    order: Array
    """Scratch: int32, one for each observation."""


def new_curve(observations: int) -> Curve:
    return Curve(Shape.new(), Knot.empty(observations + 4), *np.empty((2, observations), np.int32))


@spliced
def _sort(seen: Structs[Observation], keys: Array, order: Array) -> None:
    """List the observations by time, with ends first on a tie.

    Counting the smaller keys runs on whole vectors, and so beats a sort for lists of this length.
    """
    for at, each in enumerate(seen):
        keys[at] = np.float32(each.time).view(np.int32) | 1
        keys[at] -= each.has_ended
    fill(order, -1)
    for at in range(len(keys)):
        rank, key = np.int32(0), keys[at]
        for other in range(len(keys)):
            rank = np.int32(rank + (keys[other] < key))
        place = int(rank)
        while order[place] >= 0:
            place += 1
        order[place] = at


@helper
def fit_curve(curve: Curve, seen: Structs[Observation], is_truncated: bool) -> None:
    """Make the plain step curve, with a last knot at the longest time. It has no tail yet."""
    shape, knots, order = curve.shape[0], curve.knots, curve.order[: len(seen)]
    _sort(seen, curve.keys[: len(seen)], order)
    at_risk = squares = time = 0.0
    for each in seen:
        at_risk += each.weight
    count, knots[0].time, knots[0].survival = 1, 0.0, 1.0
    survival = 1.0
    for at in order:
        each = seen[at]
        time = max(time, each.time)
        if each.has_ended:
            unseen = 0.0
            for other in seen[: len(seen) * is_truncated]:
                unseen += other.weight * (other.since > each.time)
            drop = survival * each.weight / max(at_risk - unseen, each.weight)
            survival = survival - drop if survival - drop > _NEGLIGIBLE else 0.0
            knots[count].time, knots[count].survival = time, survival
            count, squares = count + 1, squares + drop * drop
        at_risk -= each.weight
    if time > knots[count - 1].time and survival:
        knots[count].time, knots[count].survival = time, survival
        count += 1
    shape.knots, shape.is_smooth, shape.tail = count, False, 0.0
    # What is left is taken to be spread over as many observations as would fit it.
    shape.effective = min((1 - survival) / squares, len(seen)) if squares else len(seen)


@spliced
def smooth(curve: Curve) -> None:
    """Run through the middle of each step, and leave room for a time beyond those seen.

    For n equal weights that puts the ith time at i / (n + 1), as Weibull's plotting positions do.
    """
    shape, before = curve.shape[0], 1.0
    for knot in curve.knots[1 : shape.knots]:
        middle, before = (before + knot.survival) / 2, knot.survival
        knot.survival = (middle * shape.effective + 0.5) / (shape.effective + 1)
    shape.is_smooth = True


@spliced
def add_tail(curve: Curve, longest: float) -> None:
    """Go on at the rate at which the curve's second half fell, with a mean of at most `longest`."""
    shape = curve.shape[0]
    last = curve.knots[shape.knots - 1]
    halfway = (1 + last.survival) / 2
    shape.tail = longest
    if 0 < last.survival < 1:
        fitted = (last.time - time_at(curve, halfway)) / math.log(halfway / last.survival)
        shape.tail = min(max(fitted, _SHORTEST_TAIL * longest), longest)


@spliced
def stay_level(curve: Curve, until: float) -> None:
    """Begin the tail no sooner than this. The plain estimate stays level beyond its last time."""
    shape = curve.shape[0]
    last, end = curve.knots[shape.knots - 1], curve.knots[shape.knots]
    if until >= last.time and last.survival:
        end.time, end.survival = np.nextafter(until, np.inf), last.survival
        shape.knots += 1


@inline
def _between(first: Knot, second: Knot, time: float) -> float:
    share = (time - first.time) / (second.time - first.time)
    return first.survival + share * (second.survival - first.survival)


@helper
def survival_at(curve: Curve, time: float) -> float:
    shape, knots = curve.shape[0], curve.knots
    low, high = 0, shape.knots
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if knots[middle].time <= time else (low, middle)
    if high == shape.knots:
        return knots[low].survival * math.exp((knots[low].time - time) / max(shape.tail, 1e-300))
    return _between(knots[low], knots[high], time) if shape.is_smooth else knots[low].survival


@helper
def time_at(curve: Curve, survival: float) -> float:
    """The first time at which the curve is at or below a level, which lies between 0 and 1."""
    shape, knots = curve.shape[0], curve.knots
    low, high = 0, shape.knots
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (
            (middle, high) if knots[middle].survival > survival + _NEGLIGIBLE else (low, middle)
        )
    before = knots[low]
    if high == shape.knots:
        return before.time + shape.tail * math.log(before.survival / survival)
    after = knots[high]
    share = (before.survival - survival) / (before.survival - after.survival)
    return (
        before.time + min(share, 1.0) * (after.time - before.time)
        if shape.is_smooth
        else after.time
    )
