"""The samples held, as columns indexed by sequence number. Every index is a cache over this.

The window is the range `[lo, hi)`, and eviction moves `lo`. A corrected or forgotten sample stays
in place, stamped with the version at which it died, so that earlier queries of the same batch still
see it. Sample `seq` lives in row `seq - base`.
"""

from typing import Any, Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array, slide
from stream_knn.features.encoding import FeatureEncoding
from stream_knn.structs import Struct, Structs, assign

ALIVE: Final = 2**62  # a version that is never reached
_GOLDEN_FRACTION: Final = 0.618034  # its multiples fall in step with no cycle


class SampleHeader(Struct):
    id_hash: int
    died_at: int
    """The version of the window at which it was corrected or forgotten, or ALIVE."""
    known_at: float
    """When its label became known; minus infinity before the stream has had any time."""
    time: float
    """The sample's own `time`, at which it was to be scored."""
    label_clock: float
    """The labels' clock when it came, which lags but does not jump about."""


class WindowBounds(Struct):
    lo: int
    hi: int
    live: int
    """The samples in `[lo, hi)` that have not died."""


class WindowColumns(NamedTuple):
    """What kernels see of the window."""

    headers: Structs[SampleHeader]
    scalars: Array
    vectors: Array
    labels: Array
    """float64 [rows, targets]: a number, or the slot of a class; NaN if unknown."""
    base: int


_COLUMNS: Final = WindowColumns._fields[:-1]


class Window:
    def __init__(self, encoding: FeatureEncoding, targets: int, bounds: Array) -> None:
        """`bounds` is one `WindowBounds`, or a struct that extends it. Kernels move it."""
        self._lo, self._hi, self._live = (memoryview(bounds[name]) for name in ("lo", "hi", "live"))
        self.ids = np.empty(0, object)
        scalars, vectors = encoding.stored_widths
        self.samples = WindowColumns(
            SampleHeader.empty(0),
            np.empty((0, scalars)),
            np.empty((0, vectors), np.float32),
            np.empty((0, targets)),
            0,
        )

    @property
    def lo(self) -> int:
        return self._lo[0]

    @property
    def hi(self) -> int:
        return self._hi[0]

    @property
    def live(self) -> int:
        return self._live[0]

    @property
    def span(self) -> slice:
        """The rows of the window, dead ones included."""
        return slice(self.lo - self.samples.base, self.hi - self.samples.base)

    def is_alive(self, rows: Array | slice) -> Array:
        return np.asarray(self.samples.headers["died_at"][rows] == ALIVE)

    def live_rows(self) -> Array:
        rows: Array = np.flatnonzero(self.is_alive(self.span)) + self.span.start
        return rows

    def spaced_rows(self, most: int) -> Array:
        """Up to `most` live rows, spread over the window."""
        span = self.span
        length = span.stop - span.start
        rows = np.arange(min(length, most))
        if length > most:
            rows = ((rows + rows * _GOLDEN_FRACTION % 1) * (length / most)).astype(np.int64)
        rows += span.start
        return rows.compress(self.is_alive(rows))

    def reserve(self, extra: int) -> None:
        """Make room for `extra` more samples, dropping the evicted ones."""
        start, stop = self.span.start, self.span.stop
        if stop + extra > len(self.ids):
            self.ids, *columns = (
                slide(column, start, stop, stop - start + extra)
                for column in (self.ids, *self.samples[:-1])
            )
            self.samples = WindowColumns._make([*columns, self.samples.base + start])

    def compact(self) -> None:
        """Close the gaps that dead samples left. The live ones get new sequence numbers."""
        kept = self.live_rows()
        self._lo[0] = self.hi - len(kept)
        for column in (self.ids, *self.samples[:-1]):
            column[self.span] = column[kept]

    def erase(self, id_hashes: Array) -> None:
        """Overwrite what is left of the dead samples that have one of these ids."""
        samples, dead = self.samples, self.span.start + np.flatnonzero(~self.is_alive(self.span))
        rows = dead[np.isin(samples.headers["id_hash"][dead], id_hashes)]
        self.ids[rows], samples.headers["id_hash"][rows] = "", 0
        for column in (samples.headers["time"], samples.scalars, samples.vectors, samples.labels):
            column[rows] = np.nan

    def state(self) -> dict[str, Any]:
        columns = {name: getattr(self.samples, name)[self.span].copy() for name in _COLUMNS}
        return columns | {"ids": self.ids[self.span].tolist()}

    def restore(self, state: dict[str, Any]) -> None:
        """The bounds must have been restored first."""
        hi, self._hi[0] = self.hi, self.lo
        self.samples = self.samples._replace(base=self.lo)
        self.reserve(hi - self.lo)
        self._hi[0] = hi
        self.ids[self.span] = state["ids"]
        for name in _COLUMNS:
            assign(getattr(self.samples, name)[self.span], state[name])
