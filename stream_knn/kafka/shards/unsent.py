"""What a shard has computed, and does not yet know to have been delivered. It does no I/O.

A replica runs on while a dead worker's partitions wait to be handed out, and a snapshot may be
written while the broker is away. Either way the engine has passed events whose alerts nobody has
sent. So a shard keeps its alerts, and saves them with its snapshot, until the marks cover them.

A replica also keeps the timers and replies that it has left to other workers, in memory only.
"""

from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, Final

import numpy as np
from aiokafka import TopicPartition

from stream_knn.alert import AlertEntry, Alerts
from stream_knn.arrays import Array
from stream_knn.kafka.marks import OffsetMark, covers, furthest
from stream_knn.kafka.sink.serializer import ShardOutput, among

# Each is about 60 MB when full, and at 10,000 a second outlasts the wait for a dead worker.
MAX_ALERTS: Final = 1 << 19
MAX_PREDICTIONS: Final = 1 << 17
_ENTRY_ROWS: Final = 16  # An entry's own objects take about as much room as so many rows.


@dataclass(slots=True)
class KeptPredictions:
    output: ShardOutput
    partitions: list[TopicPartition]
    origins: Array
    """int64 [n]: the place in `partitions` of the message behind each prediction."""
    offsets: Array

    def __len__(self) -> int:
        return len(self.offsets)


class Unsent[T: (Alerts, KeptPredictions)]:
    """A bounded queue. Each entry has the offsets that the shard had reached when it was made.

    Replicas may merge live partitions in different orders, so one may raise an alert on an earlier
    message than another does. So an entry stays until the marks cover all of its offsets.
    """

    def __init__(self, limit: int) -> None:
        self._entries: deque[tuple[OffsetMark, T]] = deque()
        self._limit, self._rows = limit, 0
        self.begins: OffsetMark = {}
        """The offsets from which on it lacks nothing."""

    def __iter__(self) -> Iterator[tuple[OffsetMark, T]]:
        return iter(self._entries)

    def add(self, reached: OffsetMark, kept: T) -> None:
        self._entries.append((reached, kept))
        self._rows += len(kept) + _ENTRY_ROWS
        while self._rows > self._limit:
            self.begins = furthest(self.begins, self._pop())

    def release(self, delivered: OffsetMark) -> None:
        while self._entries and covers(delivered, self._entries[0][0]):
            self._pop()

    def restart(self, partition: TopicPartition) -> None:
        """Note that a partition's offsets have begun again."""
        self._entries = deque(({**reached, partition: 0}, kept) for reached, kept in self)
        self.begins = {**self.begins, partition: 0}

    def _pop(self) -> OffsetMark:
        reached, kept = self._entries.popleft()
        self._rows -= len(kept) + _ENTRY_ROWS
        return reached


class UnsentAlerts(Unsent[Alerts]):
    def __init__(self, saved: dict[str, Any] | None) -> None:
        super().__init__(MAX_ALERTS)
        if saved:
            reached = {TopicPartition(*partition): at for *partition, at in saved["reached"]}
            self.add(reached, restore_alerts(saved))

    def erase(self, ids: Collection[str]) -> None:
        for at, (reached, alerts) in enumerate(list(self)):
            if (is_erased := among(alerts.ids, ids)).any():
                self._entries[at] = reached, alerts.take(np.flatnonzero(~is_erased))
                self._rows -= int(is_erased.sum())

    def state(self) -> dict[str, Any] | None:
        if not self._entries:
            return None
        reached = [[*partition, at] for partition, at in self._entries[-1][0].items()]
        return save_alerts(Alerts.concatenate([each for _, each in self])) | {"reached": reached}


def save_alerts(alerts: Alerts) -> dict[str, Any]:
    statuses = None if alerts.statuses is None else alerts.statuses.tolist()
    return {"ids": alerts.ids.tolist(), "statuses": statuses, "entries": alerts.entries}


def restore_alerts(saved: dict[str, Any]) -> Alerts:
    statuses = None if saved["statuses"] is None else np.array(saved["statuses"], object)
    return Alerts(np.array(saved["ids"], object), statuses, AlertEntry.restore(saved["entries"]))
