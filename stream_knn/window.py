"""The samples held, as columns indexed by sequence number.

The window is the range `[LO, HI)`. Eviction moves `LO`. A corrected or forgotten sample stays in
place, stamped with the tick at which it died, so that earlier queries of the same batch still
see it. Sample `seq` lives in row `seq - base`.
"""

from typing import Any, Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array, slide
from stream_knn.features.encoding import FeatureEncoding

# Columns of `WindowColumns.stamps`.
KEY: Final = 0
DIED: Final = 1
ALIVE: Final = 2**62

# Columns of `WindowColumns.times`.
KNOWN_AT: Final = 0  # when its label became known; minus infinity before there is any time
SCORED_AT: Final = 1  # the sample's own `time`
CLOCK_AT: Final = 2  # the labels' clock when it came, which lags but does not jump about

# Entries of `Window.bounds`.
LO: Final = 0
HI: Final = 1
LIVE: Final = 2


class WindowColumns(NamedTuple):
    """What kernels see of the window."""

    scalars: Array
    vectors: Array
    labels: Array
    stamps: Array
    times: Array
    base: int


class Window:
    def __init__(self, layout: FeatureEncoding, targets: int) -> None:
        self.bounds = np.zeros(3, np.int64)
        self.ids = np.empty(0, object)
        self.rows = WindowColumns(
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
            self.rows = WindowColumns._make([*columns[1:], self.rows.base + start])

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
        columns = {
            name: getattr(self.rows, name)[self.span].copy() for name in WindowColumns._fields[:-1]
        }
        return {"bounds": self.bounds.copy(), "ids": self.ids[self.span].tolist(), **columns}

    def restore(self, state: dict[str, Any]) -> None:
        lo, hi = int(state["bounds"][LO]), int(state["bounds"][HI])
        self.bounds[LO] = self.bounds[HI] = lo
        self.rows = self.rows._replace(base=lo)
        self.reserve(hi - lo)
        self.bounds[:] = state["bounds"]
        self.ids[self.span] = state["ids"]
        for name in WindowColumns._fields[:-1]:
            getattr(self.rows, name)[self.span] = state[name]
