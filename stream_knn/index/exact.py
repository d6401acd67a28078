"""The exact index: a cache over the window, arranged to suit the load.

It returns what measuring every sample would, however it is arranged. So it is never saved, and
it may seal and merge segments whenever the searches so far have paid for that.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stream_knn.batch import Array
from stream_knn.features.geometry import Geometry
from stream_knn.features.scales import Scales
from stream_knn.index.probes import FROM, Probes, share_out
from stream_knn.index.scan import MAX_SEGMENT, scan
from stream_knn.index.segments import append, seal
from stream_knn.index.sieve import CYCLE, FILL, GAIN, RUN, Blocks, sieve_rules
from stream_knn.index.window import BLOCK, Window, slide

# Scanning this many samples costs about what searching one more segment does.
SEGMENT = 1024
# A search that is spared one segment saves the time it takes to seal this many samples.
ROWS_PER_SEARCH = 3
# Searches between looks at the arrangement.
REVIEW_EVERY = 128
# With nested horizons, the newest samples stay in small segments, which short horizons can skip.
UNMERGED = 8192
UNSEALED = 512
# Beyond this many typical distances from the origin, float32 makes the sieve coarse.
MAX_OFFSET = 100.0
# Threads pay for themselves from about this many probes times samples.
PARALLEL_WORK = 1_000_000

_OPEN_END = 2**62


@dataclass(slots=True)
class _Segment:
    start: int
    stop: int
    followed_at: int = _OPEN_END
    """The count of searches when a later segment first could have been merged into this one."""


class ExactIndex:
    name = "exact"
    recall: float | None = None
    audit_gap = breadth = 0

    def __init__(self, window: Window, sealing: bool = True) -> None:
        self._window = window
        self._columns = window.rows.scalars.shape[1]
        self._sealing = sealing and self._columns > 0
        self._searches = self._reviewed = 0
        self._point = np.empty(self._columns, np.float32)
        self._reset(np.zeros(self._columns))

    def _reset(self, origin: Array) -> None:
        first = self._window.lo // BLOCK
        self._blocks = Blocks(
            np.empty((0, self._columns, BLOCK), np.float32),
            np.empty((0, BLOCK), np.int32),
            np.empty((2, self._columns, 2, 0), np.float32),
            origin,
            np.empty((3, self._columns), np.float32),
            first,
        )
        self._sealed: list[_Segment] = []
        self._tail = self._filled = first * BLOCK
        self._list_segments()

    def measure_by(self, geometry: Geometry, scales: Scales) -> None:
        self._geometry = geometry
        rules = sieve_rules(geometry)
        plain = rules[CYCLE] == np.inf
        center = np.where(plain, scales.center[: self._columns], 0.0)
        offsets = np.abs(center - self._blocks.origin) * rules[GAIN]
        if offsets[plain].sum() > MAX_OFFSET * (1 + rules[FILL].sum(dtype=float)):
            self._reset(center)
        self._blocks.rules[:] = rules

    def settle(self) -> None:
        """Nothing here waits for a fixed count."""

    def search(self, probes: Probes, count: int) -> None:
        self.catch_up(probes, count)
        self.scan(probes, probes.plan, 0, count, afresh=True)

    def catch_up(self, probes: Probes, count: int) -> None:
        """Bring the blocks up to date, before these probes are searched."""
        window, hi = self._window, self._window.hi
        if self._filled < hi:
            room = (self._blocks.first + len(self._blocks.values)) * BLOCK
            if hi > room or self._filled < window.rows.base:
                self._slide(int(probes.plan[0, FROM]), hi)
            append(window.rows.scalars, window.rows.base, self._blocks, self._filled, hi)
            self._filled = hi
        self._searches += count
        if self._sealing and self._searches - self._reviewed >= REVIEW_EVERY:
            self._reviewed = self._searches
            self._rearrange(int(probes.plan[0, FROM]), hi, nested=len(probes.horizons) > 1)

    def scan(self, probes: Probes, ranges: Array, begin: int, end: int, afresh: bool) -> None:
        """Search a range for each of these probes; see `scan.scan`."""
        shared = (self._window.rows, self._geometry, self._blocks, self._segments, probes, ranges)
        if (
            end - begin < 32
            or (end - begin) * self._window.live < PARALLEL_WORK
            or not self._sealing
        ):
            scan(*shared, begin, end, afresh, self._point)
            return

        def work(start: int, stop: int) -> None:
            scan(*shared, begin + start, begin + stop, afresh, np.empty_like(self._point))

        share_out(work, end - begin)

    def _drop_expired(self, lo: int) -> None:
        self._sealed = [segment for segment in self._sealed if segment.stop > lo]
        self._tail = max(self._tail, lo // BLOCK * BLOCK)
        self._filled = max(self._filled, self._tail)

    def _slide(self, lo: int, hi: int) -> None:
        self._drop_expired(lo)
        old = self._blocks
        first = (self._sealed[0].start if self._sealed else self._tail) // BLOCK
        start, stop = first - old.first, -(-self._filled // BLOCK) - old.first
        needed = hi // BLOCK + 1 - first + min(RUN // 4, hi // BLOCK)
        values, members = (slide(column, start, stop, needed) for column in old[:2])
        boxes = np.zeros((*old.boxes.shape[:3], len(values) + RUN if self._sealing else 0), "f4")
        kept = old.boxes[..., start:stop]
        boxes[..., : kept.shape[-1]] = kept
        self._blocks = Blocks(values, members, boxes, old.origin, old.rules, first)
        self._list_segments()

    def _rearrange(self, lo: int, hi: int, nested: bool) -> None:
        self._drop_expired(lo)
        stop = (hi - UNSEALED * nested) // BLOCK * BLOCK
        settled = hi - UNMERGED * nested
        fresh = []
        while stop - self._tail >= SEGMENT and hi - lo > 2 * SEGMENT:
            length = max(SEGMENT, min(MAX_SEGMENT, (settled - self._tail) // BLOCK * BLOCK))
            fresh.append(_Segment(self._tail, self._tail + length))
            self._tail += length
        self._sealed += fresh
        old = [segment for segment in self._sealed if segment.stop <= settled]
        for segment in old[:-1]:
            segment.followed_at = min(segment.followed_at, self._searches)
        wasted = sum(self._searches - segment.followed_at for segment in old[:-1])
        for at, segment in enumerate(old[:-1]):
            merged = _Segment(max(segment.start, lo // BLOCK * BLOCK), old[-1].stop)
            if merged.stop - merged.start <= min(wasted * ROWS_PER_SEARCH, MAX_SEGMENT):
                self._sealed[at : len(old)] = [merged]
                fresh = [each for each in fresh if each.start >= merged.stop] + [merged]
                break
            wasted -= self._searches - segment.followed_at
        for segment in fresh:
            seal(self._window.rows, self._blocks, segment.start, segment.stop)
        self._list_segments()

    def _list_segments(self) -> None:
        """Largest first, since that gives the tightest bound for the rest."""
        by_size = sorted(self._sealed, key=lambda segment: segment.start - segment.stop)
        rows = [(segment.start, segment.stop, 1) for segment in by_size]
        self._segments = np.array([*rows, (self._tail, _OPEN_END, 0)], np.int64)

    def audit(self, probes: Probes, probe: int) -> None:
        """Exact search has nothing to be checked against."""

    def note_forgotten(self, keys: Array) -> None:
        """The blocks are never saved."""

    def state(self) -> dict[str, Any]:
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """The blocks fill from the window at the next search."""
