"""What is learned for each common stage. All the rare ones share the first row, which has none."""

from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.survival.stages.risk_stacker import RiskFit
from stream_knn.jit.basics import NONE
from stream_knn.jit.compile import inline
from stream_knn.structs import Struct, Structs

STAY_KNOTS: Final = 32

# The two parts of a spell, which each have a trend.
STAY: Final = 0
REST: Final = 1


# The states of a disruption. Only the first has any effect.
GOING_ON: Final = 0
HABITUAL: Final = 1
OVER: Final = 2  # Long periods still show it.


class Stage(Struct):
    code: float = np.nan
    spells: int
    usual_stay: float
    usual_rest: float
    """Mean seconds: in the stage, and from leaving it to the end."""
    stays: Array = np.full(STAY_KNOTS, np.inf)
    """Evenly spaced quantiles of the stay, over `Spell.stay_scale`; infinite where not reached."""
    period: float
    """The seconds over which its pace is taken; 0 if it has none."""
    seen: float
    expected: float
    """The exits from it in the last period."""
    risk_fit: RiskFit


class Disruption(Struct):
    """A fall in one stage's pace, for all its items or for those of one category."""

    stage: float
    slot: int
    column: int = NONE
    code: float
    state: int
    pace: float
    delay: float
    """The seconds that it is expected to add."""
    period: float
    """The seconds over which it was found."""
    since: float
    until: float
    """About when it began and, unless it is GOING_ON, when to forget it."""


class TrendColumn(Struct):
    """How one scalar column of a spell's point enters the trend."""

    comparison: int
    """NONE for the stage itself."""
    center: float
    multiplier: float
    period: float


class Stages(NamedTuple):
    rows: Structs[Stage]
    columns: Structs[TrendColumn]
    slopes: Array
    """float64 [stages, 2, 2 * scalars + 1]: for STAY and REST, one for each term."""
    effects: Array
    """float64 [stages, 2, buckets]: those of the categories, by a hash of each."""
    disruptions: Structs[Disruption]


@inline
def slot_of(rows: Structs[Stage], code: float) -> int:
    for slot in range(1, len(rows)):
        if rows[slot].code == code:
            return slot
    return 0


@inline
def covers(disruption: Disruption, point: Array) -> bool:
    return disruption.column == NONE or bool(point[disruption.column] == disruption.code)
