"""The order in which a file's events happened, as keys for `ExternalSorter`."""

from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import ASK, FORGET, Batch
from stream_knn.event_time import event_times

# More than twice the rows of any file, and small enough to stay exact in a float.
_RANK_STEP: Final = 2.0**48
_FORGET_RANK: Final = 2


class EventOrder:
    """Gives sort keys to the parts of one file, in turn. Without `timed`, that is file order.

    At equal times labels and cancels come first, then queries, updates and asks, then forgets, each
    in file order. A label or cancel with no `label_time` follows its row's other events directly.
    An ask or a forget with no time, such as a delete, keeps its position: it follows every row
    above it. Such a forget also precedes the rows of its id below it.
    """

    def __init__(self, timed: bool) -> None:
        self._timed = timed
        self._latest = -np.inf
        self._deleted_at: dict[str, float] = {}

    def keys(self, batch: Batch, rows: Array) -> Array:
        """Keys for events from these rows: time is the real part, and the other breaks ties."""
        asks, forgets = batch.roles <= ASK, batch.roles == FORGET
        keys = np.zeros(len(batch), np.complex128)
        keys.imag = 2 * rows + ~asks
        if self._timed and len(batch):
            dated = ~asks & ~np.isnan(batch.label_time)
            times = event_times(batch)
            ranks = np.where(forgets, _FORGET_RANK, ~dated)
            latest = np.fmax(np.fmax.accumulate(times), self._latest)
            self._latest, timeless = latest[-1], np.isnan(times)
            times[asks & timeless] = latest[asks & timeless]
            self._place_deletes(batch.ids, forgets & timeless, times, ranks, latest)
            keys.real = times
            keys.imag += _RANK_STEP * ranks
        return keys

    def _place_deletes(
        self, ids: Array, deletes: Array, times: Array, ranks: Array, latest: Array
    ) -> None:
        if not (self._deleted_at or deletes.any()):
            return
        for at, (id, is_delete) in enumerate(zip(ids.tolist(), deletes.tolist(), strict=True)):
            if is_delete:
                self._deleted_at[id] = times[at] = latest[at]
            elif id in self._deleted_at and times[at] <= self._deleted_at[id]:
                times[at], ranks[at] = self._deleted_at[id], _FORGET_RANK
