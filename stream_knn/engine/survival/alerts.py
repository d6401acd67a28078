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
from stream_knn.structs import Float32, Int32, Struct, Structs

_RECOVERY: Final = 0.5  # of the threshold


class Standing(Struct):
    """Kept for each open item."""

    change: Int32 = RECOVERED
    """The last that was announced. One that was never at risk counts as recovered."""
    risk: Float32 = np.nan


@kernel
def raise_alerts(
    headers: Structs[EventHeader],
    items: Structs[ItemEvent],
    starts: Array,
    standings: Structs[Standing],
    output: TimedOutput,
    watch: tuple[int, float],
    alerts: Structs[AlertEntry],
) -> tuple[int, int]:
    """Write the alerts of some answered events, each with its event for a row.

    `watch` is the target's position and the threshold. Returns the count of alerts, and how many
    more items are at risk.
    """
    (target, threshold), count, more = watch, 0, 0
    for at, item in enumerate(items):
        if item.action <= LOOKS or item.item_row == NONE:
            continue
        own, alert, due = standings[item.item_row], alerts[count], starts[at, target]
        if item.action == OPENS:
            own.change, own.risk = RECOVERED, np.nan
        change, risk = own.change, float(own.risk)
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
                risk = 1.0 * (item.time > due)
            elif item.action == IS_CENSORED and item.time > due:
                risk = 1.0
        if change != own.change:
            more += (change == AT_RISK) - (own.change == AT_RISK)
            own.change = alert.change = change
            alert.row, alert.trigger, alert.risk = at, headers[at].trigger, risk
            alert.time = item.time if item.time == item.time else headers[at].happened_at
            alert.revision, count = item.revision, count + 1
    return count, more
