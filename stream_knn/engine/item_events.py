"""What the join says about an item beside each event that it passes on."""

from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.events import EventHeader, Events
from stream_knn.jit.basics import NONE
from stream_knn.jit.compile import kernel
from stream_knn.prediction import Moment
from stream_knn.structs import Float32, Struct, Structs

# What an event does to its item. Those that are answered lie from LOOKS to MOVES.
NOTHING: Final = 0
LOOKS: Final = 1  # an ask, or a repeated event: it changes nothing
WAITS: Final = 2  # a timer, or an update that leaves it in its stage
OPENS: Final = 3
MOVES: Final = 4  # to another stage
ENDS: Final = 5  # with an outcome, or a sample; for a closed item, that is a correction
IS_CENSORED: Final = 6  # it is canceled, or the join gives up on it
IS_FORGOTTEN: Final = 7

FIRST_STAGE: Final = 0.0  # the stage of a new item, whatever its status is called


class ItemEvent(Struct):
    """The item as it stands after the event. Its times are NaN where the stream has none."""

    action: int
    item_row: int = NONE
    """Its row among the join's open items, or NONE."""
    source: int
    """The row of the batch that brought the event about."""
    revision: int
    has_new_features: bool
    status: float = np.nan
    """The `category_code` of its status."""
    stage: float
    """The same, or FIRST_STAGE."""
    time: float = np.nan
    """The time that the event speaks for. For ENDS, that is when the item ended."""
    began: float = np.nan
    entered: float = np.nan
    """When it entered its stage."""
    promise: Float32 = np.nan
    """The seconds from its beginning to the due time that it was first given."""
    known_until: float = -np.inf
    """Other items that have no outcome yet are taken to have been open until this time."""


class JoinedEvents(NamedTuple):
    """Only as many rows count as there are ids."""

    events: Events
    items: Structs[ItemEvent]
    starts: Array
    """float64 [n, targets]: each item's `Batch.starts`, as they now stand."""
    ids: Array
    answers: int
    """How many of the events get a prediction."""
    is_whole: bool
    """Whether these are all the events that the batch gives."""

    def take(self, rows: Array) -> JoinedEvents:
        columns = self.events.take(rows), self.items[rows], self.starts[rows], self.ids[rows]
        return JoinedEvents(*columns, self.answers, self.is_whole)


@kernel
def describe_answers(
    headers: Structs[EventHeader],
    items: Structs[ItemEvent],
    events: Array,
    rows: Array,
    moments: Structs[Moment],
) -> None:
    """For each prediction, write its event, and its entries of `Predictions.rows` and `moments`."""
    for at, item in enumerate(items):
        if headers[at].answer != NONE:
            answer, moment = headers[at].answer, moments[headers[at].answer]
            events[answer], rows[answer] = at, item.source
            moment.time, moment.trigger, moment.revision = (
                item.time,
                headers[at].trigger,
                item.revision,
            )
