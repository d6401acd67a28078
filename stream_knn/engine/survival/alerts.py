"""Announces each change in an open item's standing.

An item is at risk once its risk reaches the threshold, and has recovered only when that has fallen
to half of it. So a risk that hovers about the threshold raises one alert. An ask changes nothing,
and a risk that rests on no curve raises nothing.
"""

from typing import Final

import numpy as np

from stream_knn.alert import AT_RISK, CLOSED, OVERDUE, RECOVERED, AlertEntry
from stream_knn.arrays import Array
from stream_knn.engine.events import EventHeader
from stream_knn.engine.item_events import (
    ENDS,
    IS_CENSORED,
    IS_FORGOTTEN,
    LOOKS,
    MOVES,
    OPENS,
    ItemEvent,
)
from stream_knn.engine.output import TimedOutput
from stream_knn.jit.basics import NONE
from stream_knn.jit.compile import kernel
from stream_knn.prediction import PROBABILITIES
from stream_knn.structs import Struct, Structs

_RECOVERY: Final = 0.5  # of the threshold


class Standing(Struct):
    """Kept for each open item."""

    change: int = RECOVERED
    """The last that was announced. One that was never at risk counts as recovered."""
    risk: float = np.nan


@kernel
def raise_alerts(
    headers: Structs[EventHeader],
    items: Structs[ItemEvent],
    starts: Array,
    standings: Structs[Standing],
    output: TimedOutput,
    watch: tuple[int, float],
    alerts: Structs[AlertEntry],
) -> int:
    """Write the alerts of some answered events, each with its event for a row, and count them.

    `watch` is the target's position and the threshold.
    """
    (target, threshold), count = watch, 0
    for at, item in enumerate(items):
        if item.action <= LOOKS or item.item_row == NONE:
            continue
        own, alert, due = standings[item.item_row], alerts[count], starts[at, target]
        if item.action == OPENS:
            own.change, own.risk = RECOVERED, np.nan
        change = own.change
        if item.action <= MOVES:
            alert.timing = timing = output.timings[target, headers[at].answer]
            own.risk = risk = output.shares[target, headers[at].answer, PROBABILITIES, 1]
            if due <= item.time:
                change = OVERDUE
            elif risk >= threshold and timing.p50 == timing.p50:
                change = AT_RISK
            elif change != RECOVERED:
                change = AT_RISK if risk >= _RECOVERY * threshold else RECOVERED
        elif change != RECOVERED:
            change, alert.timing.due = CLOSED, np.nan if item.action == IS_FORGOTTEN else due
            alert.timing.p10 = alert.timing.p50 = alert.timing.p90 = np.nan
            if item.action == ENDS and item.time == item.time:
                own.risk = 1.0 * (item.time > due)
            elif item.action == IS_CENSORED and item.time > due:
                own.risk = 1.0
        if change != own.change:
            own.change = alert.change = change
            alert.row, alert.trigger, alert.risk = at, headers[at].trigger, own.risk
            alert.time = item.time if item.time == item.time else headers[at].happened_at
            alert.revision, count = item.revision, count + 1
    return count
