"""Turns a batch into events: numbers for its ids, classes and keys, and the engine's clock."""

from functools import partial
from itertools import repeat
from struct import Struct

import numpy as np

from stream_knn.batch import ASK, FORGET, HOLD, Array, Batch
from stream_knn.engine.events import ANSWER, CLOCK, ID, MODEL, MOMENT, ROLE, TIME, Events
from stream_knn.engine.names import Names
from stream_knn.engine.plan import Plan
from stream_knn.index.probes import NONE
from stream_knn.index.table import hash_ids
from stream_knn.kernel import kernel


class Intake:
    """Serves batches of one size. Each overwrites the `events` of the one before."""

    def __init__(self, plan: Plan, names: Names, size: int) -> None:
        self._layout, self._names = plan.layout, names
        widths = len(plan.layout.owners), len(plan.layout.vector_owners)
        self.events = Events.allocate(size, *widths, len(plan.classes))
        self._numbers = np.zeros((2, size), np.int64)
        self._labels = np.empty((len(plan.classes), size))
        # Packing takes in Python's numbers several times faster than NumPy does.
        self._pack_hashes = partial(Struct(f"{size}Q").pack_into, self._numbers.data, 0)
        self._pack_models = partial(Struct(f"{size}q").pack_into, self._numbers.data, 8 * size)
        self._pack_labels = [
            partial(Struct(f"{size}d").pack_into, row.data, 0) for row in self._labels
        ]

    def number(self, batch: Batch) -> bool:
        """Look up the classes and keys. Returns whether all of them were known."""
        known = True
        for at, column in enumerate(batch.labels):
            if (codes := self._names.codes[at]) is None:
                self._labels[at] = column
                continue
            pack, names = self._pack_labels[at], column.tolist()
            try:
                pack(*map(codes.__getitem__, names))
            except KeyError:
                known = False
                pack(*map(codes.get, names, repeat(np.nan)))
        if batch.keys is not None:
            models = [*map(self._names.keys.get, batch.keys.tolist(), repeat(NONE))]
            self._pack_models(*models)
            known &= NONE not in models
        return known

    def stamp(self, batch: Batch, clock: float, answered: Array) -> float:
        """Complete a numbered batch's events, and list the rows to answer. Returns the clock."""
        marks, times, scalars, vectors, labels = self.events
        self._layout.encode(batch.values, scalars, vectors)
        self._pack_hashes(*hash_ids(batch.ids))
        return _stamp(
            batch.roles,
            batch.time,
            batch.label_time,
            self._numbers,
            self._labels,
            clock,
            marks,
            times,
            labels,
            answered,
        )


@kernel
def _stamp(
    roles: Array,
    time: Array,
    label_time: Array,
    numbers: Array,
    given_labels: Array,
    clock: float,
    marks: Array,
    times: Array,
    labels: Array,
    answered: Array,
) -> float:
    """`numbers` has a row of hashes and one of models, and `given_labels` one for each target."""
    answers = 0
    for row in range(len(roles)):
        role = roles[row]
        moment = time[row] if role <= ASK or np.isnan(label_time[row]) else label_time[row]
        # A tombstone's time is when it was sent, which in a backlog is far ahead.
        if role != ASK and role != FORGET and moment > clock:
            clock = moment
        marks[row, ROLE], marks[row, ID] = role, numbers[0, row] | 1
        marks[row, ANSWER], marks[row, MODEL] = NONE, numbers[1, row]
        times[row, TIME], times[row, MOMENT], times[row, CLOCK] = time[row], moment, clock
        for target in range(len(given_labels)):
            labels[row, target] = given_labels[target, row]
        if role <= ASK and role != HOLD:
            marks[row, ANSWER], answered[answers] = answers, row
            answers += 1
    return clock
