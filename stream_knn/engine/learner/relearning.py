"""A saved window as events, for a model that is to learn its samples again."""

from typing import Any

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import SAMPLE
from stream_knn.engine.events import EventHeader, Events
from stream_knn.engine.vocabulary import Vocabulary
from stream_knn.window import ALIVE


def window_events(
    window: dict[str, Any], classes: list[list[str | None] | None], vocabulary: Vocabulary
) -> tuple[Events, Array]:
    """The live samples, and their ids. `classes` has the slots of each target that has text."""
    live = window["headers"]["died_at"] == ALIVE
    saved = window["headers"][live]
    kept = {name: saved[name] for name in ("id_hash", "time", "known_at", "label_clock")}
    headers = EventHeader.new(len(saved), role=SAMPLE, **kept)
    labels = window["labels"][live]
    for column, slots in zip(labels.T, classes, strict=True):
        if slots is not None:
            codes = np.array([vocabulary.codes[name] for name in (*slots, None)])
            column[:] = codes[np.fmin(column, len(slots)).astype(np.intp)]
    events = Events(headers, window["scalars"][live], window["vectors"][live], labels)
    return events, np.array(window["ids"], object)[live]
