"""The order in which a file's events happened, as keys for `Sorter`."""

from typing import Final

import numpy as np

from stream_knn.batch import FORGET, QUERY, Array, Batch

# More than twice the rows of any file, and small enough to stay exact in a float.
_RANK: Final = 2.0**48


def event_keys(batch: Batch, rows: Array, timed: bool) -> Array:
    """Sort keys for events that come from these rows of a file, which may have no times.

    At equal times labels come first, then queries, then forgets, each in file order. A label with
    no time of its own follows its row's query directly.
    """
    asks = batch.roles == QUERY
    keys = np.zeros(len(batch), np.complex128)
    keys.imag = 2 * rows + ~asks
    if timed:
        dated = ~asks & ~np.isnan(batch.label_time)
        keys.real = np.where(dated, batch.label_time, batch.time)
        keys.imag += _RANK * np.where(batch.roles == FORGET, 2, ~dated)
    return keys
