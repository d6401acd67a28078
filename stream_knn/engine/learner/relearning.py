"""A saved window as events, for a model that is to learn its samples again."""

from typing import Any

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import SAMPLE
from stream_knn.engine.events import (
    ID,
    KNOWN,
    LABEL_CLOCK,
    MARKS,
    ROLE,
    TIME,
    TIMES,
    Events,
)
from stream_knn.engine.vocabulary import Vocabulary
from stream_knn.index.search_batch import NONE
from stream_knn.window import ALIVE, CLOCK_AT, DIED, KEY, KNOWN_AT, SCORED_AT


def window_events(
    window: dict[str, Any], classes: list[list[str | None] | None], names: Vocabulary
) -> tuple[Events, Array]:
    """The live samples, and their ids. `classes` has the slots of each target that has text."""
    live = window["stamps"][:, DIED] == ALIVE
    size, saved = int(np.count_nonzero(live)), window["times"][live]
    marks, times = np.full((size, MARKS), NONE), np.full((size, TIMES), np.nan)
    marks[:, ROLE], marks[:, ID] = SAMPLE, window["stamps"][live, KEY]
    times[:, TIME], times[:, KNOWN] = saved[:, SCORED_AT], saved[:, KNOWN_AT]
    times[:, LABEL_CLOCK] = saved[:, CLOCK_AT]
    labels = window["labels"][live]
    for column, slots in zip(labels.T, classes, strict=True):
        if slots is not None:
            codes = np.array([names.codes[name] for name in (*slots, None)])
            column[:] = codes[np.fmin(column, len(slots)).astype(np.intp)]
    events = Events(marks, times, window["scalars"][live], window["vectors"][live], labels)
    return events, np.array(window["ids"], object)[live]
