"""Takes back what a label taught, once it has been corrected or forgotten.

The window is right at once, but all that was fitted to the old label would stay until it faded.
That matters where it happens often or in bulk: a carrier that reports once a night has its orders
learned as late each day, and a batch in the wrong unit is sent again.
"""

import numpy as np

from stream_knn.engine.adaptive.anchor import fall_back_on_plain, shift_response
from stream_knn.engine.adaptive.blend import add_gradient, reset_fit
from stream_knn.engine.adaptive.forecast import BASE_MEMORY
from stream_knn.engine.adaptive.history import NOW, History
from stream_knn.engine.adaptive.memory import (
    BASE_RATE,
    FINAL,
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
from stream_knn.engine.adaptive.trend import descend
from stream_knn.engine.level import NEWEST, Level
from stream_knn.kernel import inner


@inner
def retract_class(
    history: History, skills: Skills, scalars: int, terms: int, old: int, new: float, work: Work
) -> None:
    """Step along the difference of the two labels' gradients, given the forecast in `work`.

    `new` is NaN for a forgotten label. The forecast stands in for it, and has no gradient.
    """
    rows, beliefs, losses = work.rows, history.beliefs[NOW], history.losses[NOW]
    difference, rates = rows[RESIDUAL], beliefs[BASE_RATE]
    step, total = 1 / max(min(losses[SEEN], BASE_MEMORY), 1), 0.0
    for column in range(len(difference)):
        is_new = column == new
        difference[column] = (is_new if new == new else rows[FINAL, column]) - (column == old)
        gain = (is_new if new == new else rates[column]) - (column == old)
        rates[column] = max(rates[column] + step * gain, 0.0)
        total += rates[column]
    for column in range(len(rates) if total else 0):
        rates[column] /= total
    sizes = work.lines[1, :terms]
    descend(beliefs[WEIGHTS:], skills.squares, scalars, work.lines[0, :terms], sizes, difference)
    if rows[LOG_BASE, old] > -np.inf and (new != new or rows[LOG_BASE, int(new)] > -np.inf):
        add_gradient(skills.fit, rows, difference)
    shift_response(skills.anchor, rows[OFFSETS:], difference, losses[SEEN], losses[LAG])


@inner
def begin_again(history: History, skills: Skills, level: Level) -> None:
    """Drop what was fitted to a number's labels, which had been far off, and go on from `level`."""
    beliefs, losses = history.beliefs[NOW], history.losses[NOW]
    beliefs[BASE_RATE], beliefs[RECENT_TREND], beliefs[WEIGHTS:] = level.center, 0.0, 0.0
    losses[SPREAD], losses[SEEN], losses[LEAD] = level.spread, min(losses[SEEN], NEWEST), 0.0
    skills.squares[:] = 0.0
    fall_back_on_plain(skills.anchor, NEWEST)
    reset_fit(skills.fit)
