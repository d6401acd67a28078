"""A stage's *pace*: the exits that were seen in a recent period, over those that were expected.

It shows a disruption long before any item is late. Each spell that was in the stage during the
period is expected to have left with a chance that follows from how long it had stayed. An exit
counts when it was reported, so that a carrier that reports once a night has a steady habit.
"""

import math
from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.survival.kaplan_meier import Curve, Observation, fit_curve, time_at
from stream_knn.engine.survival.spells import Spell
from stream_knn.engine.survival.stages.table import STAY_KNOTS, Stage
from stream_knn.jit.compile import helper, inline, kernel
from stream_knn.structs import Structs

# A spell that has outstayed this share of the others is stuck. Its exit, if it comes, is taken
# to have been expected, so that a backlog that clears brings the pace back.
_STUCK: Final = 0.9
_PRIOR_EXITS: Final = 10.0


@kernel
def fit_stays(
    spells: Structs[Spell], now: float, seen: Structs[Observation], curve: Curve, stays: Array
) -> None:
    """Write `Stage.stays` from some of a stage's spells. `seen` and `curve` are scratch."""
    for at, spell in enumerate(spells):
        each = seen[at]
        each.has_ended, each.weight = spell.seen_leaving <= now, 1.0
        each.time = (
            max(
                min(spell.seen_leaving, spell.closed if spell.left == np.inf else now, now)
                - spell.entered,
                0.0,
            )
            / spell.stay_scale
        )
    fit_curve(curve, seen, False)
    lowest = curve.knots[curve.shape[0].knots - 1].survival
    for at in range(STAY_KNOTS):
        level = 1 - (at + 0.5) / STAY_KNOTS
        stays[at] = time_at(curve, level) if level >= lowest else np.inf


@inline
def _share_gone(stage: Stage, stay: float) -> float:
    """The share of spells that leave within this stay, as far as that is known."""
    passed = 0
    for at in range(STAY_KNOTS):
        passed += stage.stays[at] <= stay
    if passed == STAY_KNOTS or stage.stays[passed] == np.inf:
        return max(passed - 0.5, 0.0) / STAY_KNOTS
    if not passed:  # nothing says that any leave sooner than the first knot
        return 0.0
    low, high = stage.stays[passed - 1], stage.stays[passed]
    return float(passed - 0.5 + (stay - low) / (high - low)) / STAY_KNOTS


@helper
def exits_of(spell: Spell, stage: Stage, start: float, stop: float) -> tuple[float, float]:
    """Whether a spell was seen to leave in a period, and the chance that it would."""
    until = min(stop, spell.closed) if spell.left == np.inf else stop
    if spell.is_gone or spell.seen_leaving <= start or until <= max(start, spell.entered):
        return 0.0, 0.0
    before = _share_gone(stage, (start - spell.entered) / spell.stay_scale)
    seen = 1.0 * (spell.seen_leaving <= stop)
    if before > _STUCK:
        return seen, seen
    after = _share_gone(stage, (until - spell.entered) / spell.stay_scale)
    return seen, (after - before) / (1 - before)


@inline
def log_pace(stage: Stage) -> float:
    return math.log((stage.seen + _PRIOR_EXITS) / (stage.expected + _PRIOR_EXITS))
