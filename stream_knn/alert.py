"""What the engine says when an item's standing changes: `Alerts` as columns, and one `Alert`."""

from dataclasses import dataclass
from typing import Final, Self

import numpy as np

from stream_knn.arrays import Array
from stream_knn.structs import Struct, Structs

# How an item's standing changed: positions in `CHANGES`.
CHANGES: Final = ("recovered", "at_risk", "overdue", "closed")
RECOVERED, AT_RISK, OVERDUE, CLOSED = range(len(CHANGES))


class Timing(Struct):
    """When an item is due, and when it will end. Times are in seconds, and NaN if unknown."""

    due: float = np.nan
    p10: float = np.nan
    p50: float = np.nan
    p90: float = np.nan


class AlertEntry(Struct):
    row: int
    """The row of the batch that brought it about; see `Predictions.rows`."""
    trigger: int
    """As in `Moment`. An item that closed has BY_UPDATE, unless it expired: then BY_TIMER."""
    time: float
    change: int
    risk: float
    revision: int
    timing: Timing


@dataclass(slots=True)
class Alerts:
    """A batch's alerts, in order."""

    ids: Array
    statuses: Array
    """object [n], of str or None."""
    entries: Structs[AlertEntry]

    @classmethod
    def none(cls) -> Self:
        return cls(np.empty(0, object), np.empty(0, object), AlertEntry.new(0))

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, rows: Array | slice) -> Alerts:
        return Alerts(self.ids[rows], self.statuses[rows], self.entries[rows])
