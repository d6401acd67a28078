"""The allowed lateness: how long past its deadline an item waits before it is learned as late.

It is zero until outcomes have shown a habit of coming long after later ones, as from a carrier that
reports once a night. Learning those items as late each day, only to correct them each night, would
teach the model a pattern that is not there. One incident is no habit, and a habit that ends lapses.
"""

import math
from typing import Final

from stream_knn.jit.compile import spliced
from stream_knn.structs import Struct

_MEMORY: Final = 256
_MANY: Final = 32  # reversals
# Where delays are spread evenly, the longest is e times their geometric mean.
_LONGEST: Final = 3.5
_LAPSE: Final = 4.0  # times the longest delay, which bridges a weekend without reports


class Lateness(Struct):
    """A *reversal* is an overdue item that its outcome showed to be on time."""

    allowed: float
    reversals: float
    """Among about the last `_MEMORY` overdue items."""
    log_usual: float
    """The mean logarithm of how long past their deadlines those came."""
    first: float
    """When they began."""
    last: float
    """When an outcome last came so late."""


@spliced
def count_overdue(lateness: Lateness) -> None:
    lateness.reversals *= 1 - 1 / _MEMORY


@spliced
def lapse(lateness: Lateness, now: float) -> None:
    longest = max(lateness.allowed, _LONGEST * math.exp(lateness.log_usual))
    if now - lateness.last > _LAPSE * longest:
        lateness.allowed = lateness.reversals = lateness.log_usual = 0.0
        lateness.first = lateness.last = 0.0


@spliced
def count_on_time(lateness: Lateness, due: float, now: float, is_reversal: bool) -> None:
    """Take in an outcome that met its deadline, and that came at `now`."""
    if not now > due:
        return
    if is_reversal or now - due > lateness.allowed / _LONGEST > 0:
        lateness.last = now
    if not is_reversal:
        return
    if not (lateness.reversals or lateness.allowed):
        lateness.first = now
    lateness.reversals += 1
    lateness.log_usual += (math.log(now - due) - lateness.log_usual) / lateness.reversals
    usual = math.exp(lateness.log_usual)
    if lateness.reversals >= _MANY and now - lateness.first > usual:
        lateness.allowed = max(lateness.allowed, _LONGEST * usual)
