"""The allowed lateness: how long past its deadline an item waits before it is learned as late.

It is zero until outcomes have shown a habit of coming long after later ones, as from a carrier that
reports once a night. Learning those items as late each day, only to correct them each night, would
teach the model a pattern that is not there. One incident is no habit, and a habit that ends lapses.
"""

import math
from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.jit.compile import helper, inline

# Places in a `lateness`. A reversal is an overdue item that its outcome showed to be on time.
ALLOWED: Final = 0
_REVERSALS: Final = 1  # among about the last `_MEMORY` overdue items
_LOG_USUAL: Final = 2  # the mean logarithm of how long past their deadlines those came
_FIRST: Final = 3  # when they began
_LAST: Final = 4  # when an outcome last came so late

_MEMORY: Final = 256
_MANY: Final = 32  # reversals
# Where delays are spread evenly, the longest is e times their geometric mean.
_LONGEST: Final = 3.5
_LAPSE: Final = 4.0  # times the longest delay, which bridges a weekend without reports


def new_lateness() -> Array:
    return np.zeros(_LAST + 1)


@inline
def count_overdue(lateness: Array) -> None:
    lateness[_REVERSALS] *= 1 - 1 / _MEMORY


@helper
def lapse(lateness: Array, now: float) -> None:
    longest = max(lateness[ALLOWED], _LONGEST * math.exp(lateness[_LOG_USUAL]))
    if now - lateness[_LAST] > _LAPSE * longest:
        lateness[:] = 0.0


@helper
def count_on_time(lateness: Array, due: float, now: float, is_reversal: bool) -> None:
    """Take in an outcome that met its deadline, and that came at `now`."""
    if not now > due:
        return
    if is_reversal or now - due > lateness[ALLOWED] / _LONGEST > 0:
        lateness[_LAST] = now
    if not is_reversal:
        return
    if not (lateness[_REVERSALS] or lateness[ALLOWED]):
        lateness[_FIRST] = now
    lateness[_REVERSALS] += 1
    lateness[_LOG_USUAL] += (math.log(now - due) - lateness[_LOG_USUAL]) / lateness[_REVERSALS]
    usual = math.exp(lateness[_LOG_USUAL])
    if lateness[_REVERSALS] >= _MANY and now - lateness[_FIRST] > usual:
        lateness[ALLOWED] = max(lateness[ALLOWED], _LONGEST * usual)
