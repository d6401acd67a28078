"""Sorts the engine's output for `Model`: each record's own answer, and what no call asked for."""

from collections import deque
from typing import Final

import numpy as np
from msgspec import UNSET

from stream_knn.alert import Alert, spell_time
from stream_knn.arrays import Array
from stream_knn.batch import UPDATE, Batch
from stream_knn.config import Config, Target
from stream_knn.engine import Stats
from stream_knn.prediction import (
    BY_TIMER,
    Estimate,
    Neighbors,
    Prediction,
    Predictions,
    WindowStatus,
)

# What may wait to be taken. Each is some tens of megabytes, as a prediction lists its neighbors.
MAX_UNTAKEN_TIMERS: Final = 10_000
MAX_UNTAKEN_ALERTS: Final = 100_000


def own_answers(predictions: Predictions, sources: Array) -> dict[int, Prediction]:
    """For each record, the answer to the last of its events that got one.

    `sources` is the record behind each row of the batch. An event's own answer is the first with
    its row that is no timer's; any others are for the updates that had waited for it.
    """
    own = np.flatnonzero(predictions.moments["trigger"] != BY_TIMER)
    own = own[np.diff(predictions.rows[own], prepend=-1) != 0]
    records = sources[predictions.rows[own]]
    is_last = np.diff(records, append=-1) != 0
    if len(own := own[is_last]) < len(predictions):
        predictions = predictions.take(own)
    return dict(zip(records[is_last].tolist(), predictions.to_list(), strict=True))


def not_open(config: Config, stats: Stats, batch: Batch, row: int) -> Prediction:
    """Stands in for the answer that an update or an ask did not get."""
    adaptive = config.model.adaptive
    return Prediction(
        id=batch.ids[row],
        time=spell_time(batch.time.item(row)),
        trigger="update" if batch.roles[row] == UPDATE else "ask",
        status=UNSET if batch.statuses is None else batch.statuses[row],
        revision=0,
        model=config.digest,
        targets={name: _no_estimate(target, adaptive) for name, target in config.targets.items()},
        neighbors=Neighbors([], [], {name: [] for name in config.targets}),
        low_support=True,
        reasons=["not_open"],
        support=None,
        window=WindowStatus(stats.size, stats.learned, stats.horizon if adaptive else UNSET),
    )


def _no_estimate(target: Target, adaptive: bool) -> Estimate:
    if not target.is_class:
        return Estimate(None, interval=None, vote=None if adaptive else UNSET)
    timing = None if target.kind == "deadline" else UNSET
    return Estimate(None, {}, vote={} if adaptive else UNSET, due_time=timing, eta=timing)


class Inbox:
    """Holds the newest timers' predictions and alerts until they are taken."""

    def __init__(self, config: Config) -> None:
        self.is_in_use = config.watch is not None
        self._timers: deque[Prediction] = deque(maxlen=MAX_UNTAKEN_TIMERS)
        self._alerts: deque[Alert] = deque(maxlen=MAX_UNTAKEN_ALERTS)

    def add(self, predictions: Predictions) -> None:
        """What it keeps is built anew, so the columns may be lent."""
        if len(timers := (predictions.moments["trigger"] == BY_TIMER).nonzero()[0]):
            self._timers += predictions.take(timers[-MAX_UNTAKEN_TIMERS:]).to_list()
        if len(alerts := predictions.alerts):
            self._alerts += alerts.take(slice(-MAX_UNTAKEN_ALERTS, None)).to_list()

    def take_timers(self) -> list[Prediction]:
        return [self._timers.popleft() for _ in range(len(self._timers))]

    def take_alerts(self) -> list[Alert]:
        return [self._alerts.popleft() for _ in range(len(self._alerts))]

    def forget(self, id: str) -> None:
        """Drop all mention of an item, but for the alert that takes it off the list at risk."""
        self._alerts += [a for a in self.take_alerts() if a.id != id or a.change == "closed"]
        self._timers += [each for each in self.take_timers() if each.id != id]
        for neighbors in (each.neighbors for each in self._timers):
            while id in neighbors.ids:
                at = neighbors.ids.index(id)
                del neighbors.ids[at], neighbors.distances[at]
                for labels in neighbors.labels.values():
                    del labels[at]
