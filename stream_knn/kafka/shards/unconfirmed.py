"""The alerts that still stand, and that a shard has left to another speaker. It does no I/O.

A mark shows which messages a speaker had applied, but not in which order. From the same messages,
this shard may have found an item overdue a little sooner than the speaker did, or at risk when the
speaker did not. So it keeps such an alert until `group/audit.py` has seen it on the alerts topic.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from stream_knn.alert import AT_RISK, OVERDUE, AlertEntry, Alerts
from stream_knn.arrays import Array
from stream_knn.kafka.shards.unsent import restore_alerts, save_alerts


class StandingAlert(NamedTuple):
    change: int
    time: float
    is_history: bool
    """Whether it comes from a rebuild."""
    status: str | None
    entry: tuple[Any, ...]
    """The fields of its `AlertEntry`."""


class Unconfirmed:
    """It has at most one alert for each open item."""

    def __init__(self, has_stages: bool, saved: dict[str, Any] | None) -> None:
        self._has_stages = has_stages
        self.standings: dict[str, StandingAlert] = {}
        if saved:
            alerts = restore_alerts(saved)
            for flag in (False, True):
                self.note(alerts.take(np.flatnonzero(saved["is_history"] == flag)), True, flag)

    def note(self, alerts: Alerts, is_left: Array | bool, is_history: bool) -> None:
        """Take in new alerts, each of which outdates its item's last. `is_left` is bool [n]."""
        entries, standings = alerts.entries, self.standings
        stands = is_left & np.isin(entries["change"], (AT_RISK, OVERDUE))
        if not (standings or stands.any()):
            return
        statuses = [None] * len(alerts) if alerts.statuses is None else alerts.statuses.tolist()
        keys, whole = entries[["change", "time"]].tolist(), entries.tolist()
        for row, (id, is_kept) in enumerate(zip(alerts.ids.tolist(), stands.tolist(), strict=True)):
            if is_kept:
                change, time = keys[row]
                standings[id] = StandingAlert(change, time, is_history, statuses[row], whole[row])
            else:
                standings.pop(id, None)

    def pop(self, seen: Iterable[tuple[str, StandingAlert]]) -> Alerts:
        """Remove and return those of these that no later alert has outdated."""
        ids = [id for id, each in seen if self.standings.get(id) is each]
        return self._as_alerts({id: self.standings.pop(id) for id in ids})

    def _as_alerts(self, standings: dict[str, StandingAlert]) -> Alerts:
        entries: Any = np.array([each.entry for each in standings.values()], AlertEntry.dtype)
        statuses = np.array([each.status for each in standings.values()], object)
        return Alerts(
            np.array([*standings], object), statuses if self._has_stages else None, entries
        )

    def state(self) -> dict[str, Any]:
        flags = np.array([each.is_history for each in self.standings.values()], bool)
        return save_alerts(self._as_alerts(self.standings)) | {"is_history": flags}
