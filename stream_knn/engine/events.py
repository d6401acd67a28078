"""Events as kernels see them, stamped with the engine's clocks."""

from typing import NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.features.encoding import FeatureEncoding
from stream_knn.jit.basics import NONE
from stream_knn.jit.compile import inline
from stream_knn.structs import Struct, Structs


class EventHeader(Struct):
    """A clock reads minus infinity until it has begun."""

    role: int
    id_hash: int
    trigger: int
    """What its prediction names as its cause. It outlasts a change of role."""
    answer: int = NONE
    """The row of its prediction, or NONE."""
    is_searched: bool = True
    """Whether that prediction needs neighbors from the window, and not only its counts."""
    model: int
    """The number of its key."""
    row: int = NONE
    """The row of the batch that brought its labels, or NONE."""
    status: float = np.nan
    """The `category_code` of its status."""
    time: float
    """The item's own `time`."""
    happened_at: float = np.nan
    """Its `event_time`, but no later than its timestamp; NaN if it has none."""
    known_at: float
    """The same, but no earlier than recent labels agree on, and never NaN."""
    written_at: float = np.nan
    """Its timestamp, or NaN."""
    label_clock: float
    """How far the labels have come."""
    query_clock: float
    previous_at: float
    """When the last event before it that had a time happened."""


class Event(NamedTuple):
    header: EventHeader
    scalars: Array
    vector: Array


class Events(NamedTuple):
    headers: Structs[EventHeader]
    scalars: Array
    vectors: Array
    labels: Array
    """float64 [n, targets]: a number, or a class's `category_code`; NaN if unknown."""

    @classmethod
    def allocate(cls, rows: int, encoding: FeatureEncoding, targets: int) -> Events:
        scalars, vectors = encoding.stored_widths
        return cls(
            EventHeader.empty(rows),
            np.empty((rows, scalars)),
            np.empty((rows, vectors), np.float32),
            np.empty((rows, targets)),
        )

    def take(self, rows: Array) -> Events:
        return Events._make([column.take(rows, 0) for column in self])


@inline
def has_features(scalars: Array, vector: Array) -> bool:
    present = 0
    for value in scalars:
        present += value == value
    for component in vector:
        present += component == component
    return present > 0
