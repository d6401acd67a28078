"""Takes back what a label taught, once it has been corrected or, for a number, forgotten.

The window is right at once, but all that was fitted to the old label would stay until it faded.
That matters where it happens often or in bulk: a carrier that reports once a night has its orders
learned as late each day, and a batch in the wrong unit is sent again.

A forgotten class has no other label to step toward, and what it taught is left to fade.
"""

import numpy as np

from stream_knn.engine.estimators.adaptive.anchor import fall_back_on_plain, shift_response
from stream_knn.engine.estimators.adaptive.checkpoints import NOW, History
from stream_knn.engine.estimators.adaptive.forecast import BASE_MEMORY
from stream_knn.engine.estimators.adaptive.linear import descend
from stream_knn.engine.estimators.adaptive.stacking import add_gradient, reset_fit
from stream_knn.engine.estimators.adaptive.state import (
    BASE_RATE,
    LAG,
    LEAD,
    LOG_BASE,
    OFFSETS,
    RECENT_TREND,
    RESIDUAL,
    SEEN,
    SPREAD,
    WEIGHTS,
    Skills,
    Work,
)
from stream_knn.engine.estimators.level import NEWEST, Level
from stream_knn.jit.compile import helper


@helper
def retract_class(
    history: History, skills: Skills, scalars: int, terms: int, old: int, new: int, work: Work
) -> None:
    """Step along the difference of the two labels' gradients, given the forecast in `work`."""
    rows, beliefs, losses = work.rows, history.beliefs[NOW], history.losses[NOW]
    difference, rates = rows[RESIDUAL], beliefs[BASE_RATE]
    difference[:] = 0.0
    difference[new], difference[old] = 1.0, -1.0
    moved = min(1 / max(min(losses[SEEN], BASE_MEMORY), 1), rates[old])
    rates[new], rates[old] = rates[new] + moved, rates[old] - moved
    sizes = work.lines[1, :terms]
    descend(beliefs[WEIGHTS:], skills.squares, scalars, work.lines[0, :terms], sizes, difference)
    if min(rows[LOG_BASE, old], rows[LOG_BASE, new]) > -np.inf:
        add_gradient(skills.fit, rows, difference)
    shift_response(skills.anchor, rows[OFFSETS:], difference, losses[SEEN], losses[LAG])


@helper
def begin_again(history: History, skills: Skills, level: Level) -> None:
    """Drop what was fitted to a number's labels, which had been far off, and go on from `level`."""
    beliefs, losses = history.beliefs[NOW], history.losses[NOW]
    beliefs[BASE_RATE], beliefs[RECENT_TREND], beliefs[WEIGHTS:] = level.center, 0.0, 0.0
    losses[SPREAD], losses[SEEN], losses[LEAD] = level.spread, min(losses[SEEN], NEWEST), 0.0
    skills.squares[:] = 0.0
    fall_back_on_plain(skills.anchor, NEWEST)
    reset_fit(skills.fit)
