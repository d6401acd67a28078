"""The samples held, as columns indexed by sequence number.

The window is the range `[LO, HI)`. Eviction moves `LO`. A corrected or forgotten sample stays in
place, stamped with the tick at which it died, so that earlier queries of the same batch still
see it. Sample `seq` lives in row `seq - base`.
"""

import math
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from stream_knn.batch import Array
from stream_knn.features.layout import Layout

_CACHE_LINE = 64
_WORTH_ALIGNING = 2048  # bytes; finding an address costs more than a small array gains

# Columns of `Rows.stamps`.
KEY: Final = 0
DIED: Final = 1
ALIVE: Final = 2**62

# Columns of `Rows.times`.
KNOWN_AT: Final = 0  # when its label became known; minus infinity before there is any time
SCORED_AT: Final = 1  # the sample's own `time`
CLOCK_AT: Final = 2  # the labels' clock when it came, which lags but does not jump about

# Entries of `Window.bounds`.
LO: Final = 0
HI: Final = 1
LIVE: Final = 2


class Rows(NamedTuple):
    """What kernels see of the window."""

    scalars: Array
    vectors: Array
    labels: Array
    stamps: Array
    times: Array
    base: int


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """An array that starts on a cache line, so that no wide load straddles two."""
    dtype = np.dtype(dtype)
    size = math.prod(shape) * dtype.itemsize
    if dtype.hasobject or size < _WORTH_ALIGNING:
        return np.empty(shape, dtype)
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return np.ndarray(shape, dtype, memory, start)


def aligned_copy(array: Array) -> Array:
    copy = aligned_empty(array.shape, array.dtype)
    copy[:] = array
    return copy


def slide(column: Array, start: int, stop: int, needed: int) -> Array:
    """Move `column[start:stop]` to the front of an array with comfortably over `needed` rows."""
    if not needed + needed // 16 <= len(column) <= 4 * needed:
        moved = aligned_empty((needed + needed // 8, *column.shape[1:]), column.dtype)
        moved[: stop - start] = column[start:stop]
        return moved
    # In one dimension NumPy copies overlapping ranges without a temporary.
    column[: stop - start].reshape(-1)[:] = column[start:stop].reshape(-1)
    return column


class Window:
    def __init__(self, layout: Layout, targets: int) -> None:
        self.bounds = np.zeros(3, np.int64)
        self.ids = np.empty(0, object)
        self.rows = Rows(
            np.empty((0, len(layout.owners))),
            np.empty((0, len(layout.vector_owners)), np.float32),
            np.empty((0, targets)),
            np.empty((0, 2), np.int64),
            np.empty((0, 3)),
            0,
        )

    @property
    def lo(self) -> int:
        lo: int = self.bounds.item(LO)
        return lo

    @property
    def hi(self) -> int:
        hi: int = self.bounds.item(HI)
        return hi

    @property
    def live(self) -> int:
        return int(self.bounds[LIVE])

    @property
    def span(self) -> slice:
        """The rows of the window, dead ones included."""
        return slice(self.lo - self.rows.base, self.hi - self.rows.base)

    def live_rows(self) -> Array:
        rows: Array = np.flatnonzero(self.rows.stamps[self.span, DIED] == ALIVE) + self.span.start
        return rows

    def spaced_rows(self, most: int) -> Array:
        """Up to `most` live rows, spread over the window without falling in step with a cycle."""
        span = self.span
        length = span.stop - span.start
        rows = np.arange(min(length, most))
        if length > most:
            rows = ((rows + rows * 0.618034 % 1) * (length / most)).astype(np.int64)
        rows += span.start
        return rows.compress(self.rows.stamps[rows, DIED] == ALIVE)

    def reserve(self, extra: int) -> None:
        """Make room for `extra` more samples, dropping the evicted ones."""
        start, stop = self.span.start, self.span.stop
        if stop + extra > len(self.ids):
            columns = [
                slide(column, start, stop, stop - start + extra)
                for column in (self.ids, *self.rows[:-1])
            ]
            self.ids = columns[0]
            self.rows = Rows._make([*columns[1:], self.rows.base + start])

    def compact(self) -> None:
        """Close the gaps that dead samples left. The live ones get new sequence numbers."""
        kept = self.live_rows()
        self.bounds[LO] = self.hi - len(kept)
        for column in (self.ids, *self.rows[:-1]):
            column[self.span] = column[kept]

    def erase(self, keys: Array) -> None:
        """Overwrite what is left of the dead samples that have one of these keys."""
        dead = self.span.start + np.flatnonzero(self.rows.stamps[self.span, DIED] != ALIVE)
        rows = dead[np.isin(self.rows.stamps[dead, KEY], keys)]
        self.ids[rows] = ""
        self.rows.stamps[rows, KEY] = 0
        self.rows.times[rows, SCORED_AT] = np.nan
        for column in (self.rows.scalars, self.rows.vectors, self.rows.labels):
            column[rows] = np.nan

    def state(self) -> dict[str, Any]:
        columns = {name: getattr(self.rows, name)[self.span].copy() for name in Rows._fields[:-1]}
        return {"bounds": self.bounds.copy(), "ids": self.ids[self.span].tolist(), **columns}

    def restore(self, state: dict[str, Any]) -> None:
        lo, hi = int(state["bounds"][LO]), int(state["bounds"][HI])
        self.bounds[LO] = self.bounds[HI] = lo
        self.rows = self.rows._replace(base=lo)
        self.reserve(hi - lo)
        self.bounds[:] = state["bounds"]
        self.ids[self.span] = state["ids"]
        for name in Rows._fields[:-1]:
            getattr(self.rows, name)[self.span] = state[name]
