"""Turns a batch into events: numbers for its ids, classes and keys, and the times of its clocks.

Labels and queries have a clock each, and neither moves the other's. A time counts only as far as
its record's timestamp, since nothing has happened later than it was written down.
"""

from functools import partial
from itertools import repeat
from struct import Struct
from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import ASK, FORGET, HOLD, Batch
from stream_knn.engine.clock import READING, RECENT, SEEN, advance, new_clock
from stream_knn.engine.context import EngineContext
from stream_knn.engine.events import (
    ANSWER,
    ID,
    KNOWN,
    LABEL_CLOCK,
    MODEL,
    MOMENT,
    PREVIOUS,
    QUERY_CLOCK,
    ROLE,
    ROW,
    TIME,
    WRITTEN,
    Events,
)
from stream_knn.index.search_batch import NONE
from stream_knn.jit.compile import kernel
from stream_knn.jit.hashmap import hash_ids

# Entries of `Clocks.marks`, each minus infinity at first.
NEWEST: Final = 0  # the latest time of any event; it is reported, and decides nothing
REACHED: Final = 1  # the highest reading of the labels' clock
_LAST: Final = 2  # the times of the last two events that had one
_BEFORE_LAST: Final = 3

_NO_TIMESTAMPS: Final = np.empty(0)


class Clocks(NamedTuple):
    labels: Array
    queries: Array
    marks: Array

    @classmethod
    def begin(cls) -> "Clocks":
        return cls(new_clock(), new_clock(), np.full(_BEFORE_LAST + 1, -np.inf))


class EventEncoder:
    """Serves batches of one size. Each overwrites the `events` of the one before."""

    def __init__(self, plan: EngineContext, size: int) -> None:
        self._layout, self._names = plan.layout, plan.names
        widths, targets = (
            (len(plan.layout.owners), len(plan.layout.vector_owners)),
            len(plan.targets),
        )
        self.events = Events.allocate(size, *widths, targets)
        self._numbers = np.zeros((2, size), np.int64)
        self._labels = np.empty((targets, size))
        # Packing takes in Python's numbers several times faster than NumPy does.
        self._pack_hashes = partial(Struct(f"{size}Q").pack_into, self._numbers.data, 0)
        self._pack_models = partial(Struct(f"{size}q").pack_into, self._numbers.data, 8 * size)
        self._pack_labels = [
            partial(Struct(f"{size}d").pack_into, row.data, 0) for row in self._labels
        ]

    def take(self, batch: Batch, timestamps: Array | None, clocks: Clocks, answered: Array) -> None:
        """Fill in the events, and list the rows to answer."""
        marks, times, scalars, vectors, labels = self.events
        for at, column in enumerate(batch.labels):
            if column.dtype == object:
                self._pack_labels[at](*map(self._names.codes.__getitem__, column.tolist()))
            else:
                self._labels[at] = column
        if batch.keys is not None:
            numbers, keys = self._names.keys, batch.keys.tolist()
            if NONE in (models := [*map(numbers.get, keys, repeat(NONE))]):
                self._names.number_keys(batch)
                models = [*map(numbers.get, keys, repeat(NONE))]
            self._pack_models(*models)
        self._layout.encode(batch.values, scalars, vectors)
        self._pack_hashes(*hash_ids(batch.ids))
        _stamp(
            batch.roles,
            batch.time,
            batch.label_time,
            _NO_TIMESTAMPS if timestamps is None else timestamps,
            self._numbers,
            self._labels,
            clocks,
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
    timestamps: Array,
    numbers: Array,
    given_labels: Array,
    clocks: Clocks,
    marks: Array,
    times: Array,
    labels: Array,
    answered: Array,
) -> None:
    """`numbers` has a row of hashes and one of models, and `given_labels` one for each target."""
    answers, state = 0, clocks.marks
    for row in range(len(roles)):
        role, written = roles[row], timestamps[row] if len(timestamps) else np.nan
        moment = time[row] if role <= ASK or np.isnan(label_time[row]) else label_time[row]
        moment = written if moment > written else moment
        times[row, PREVIOUS] = state[_LAST]
        if role != ASK and role != FORGET and moment == moment:
            state[NEWEST] = max(state[NEWEST], moment)
            state[_BEFORE_LAST], state[_LAST] = state[_LAST], moment
            if role < ASK:
                advance(clocks.queries, moment)
        # An event with no time of its own takes one that the last two agree has passed.
        known = moment if moment == moment else min(state[_LAST], state[_BEFORE_LAST])
        if ASK < role < FORGET and known > -np.inf:
            reading = advance(clocks.labels, known)
            # The first readings rest on few labels, and may still be taken back.
            is_firm = clocks.labels[SEEN] > RECENT
            state[REACHED] = max(state[REACHED], reading) if is_firm else reading
            known = max(known, reading)
        marks[row, ROLE], marks[row, ID], marks[row, ROW] = role, numbers[0, row] | 1, row
        marks[row, ANSWER], marks[row, MODEL] = NONE, numbers[1, row]
        times[row, TIME], times[row, MOMENT], times[row, KNOWN] = time[row], moment, known
        times[row, WRITTEN], times[row, LABEL_CLOCK] = written, state[REACHED]
        times[row, QUERY_CLOCK] = clocks.queries[READING]
        for target in range(len(given_labels)):
            labels[row, target] = given_labels[target, row]
        if role <= ASK and role != HOLD:
            marks[row, ANSWER], answered[answers] = answers, row
            answers += 1
