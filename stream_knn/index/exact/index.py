"""The exact index: a cache over the window, arranged to suit the load.

It returns what measuring every sample would, however it is arranged. So it is never saved, and
it may seal and merge segments whenever the searches so far have paid for that.
"""

import math
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from stream_knn.arrays import Array
from stream_knn.features.distance import TYPICAL, DistanceParams, typical_distance
from stream_knn.features.scaling import Scales
from stream_knn.index.exact.blocks import CYCLE, FILL, GAIN, HAS_GAPS, ORIGIN, RUN, Blocks
from stream_knn.index.exact.kd_build import seal
from stream_knn.index.exact.lower_bounds import sieve_rules
from stream_knn.index.exact.search import MIN_STRETCH, scan
from stream_knn.index.exact.tiling import slabs
from stream_knn.index.search_batch import FROM, OLDEST, UNTIL, SearchBatch, share_out
from stream_knn.window import Window

# Sealing holds up answers, for about a third of a second at this many values.
MAX_SEALED_VALUES = 12 * 2**20
# A search that is spared a segment of one run saves the time it takes to seal this many samples.
# That grows about as this power of the segment's length.
ROWS_PER_SEARCH = 2.0
GROWTH = 0.4
# Searches between looks at the arrangement.
REVIEW_EVERY = 128
# With nested horizons, the newest samples stay in small segments, which short horizons can skip.
UNMERGED = 8192
UNSEALED = 512
# Beyond this many typical distances from the origin, float32 makes the sieve coarse.
MAX_OFFSET = 100.0
# Boxes know nothing of long vectors, and rule out little once those are this share of the distance.
MAX_UNSEEN = 0.55
# Threads pay for themselves from about this much `_effort`, which takes a millisecond or two.
PARALLEL_EFFORT = 15_000_000
_COMPONENTS_PER_EFFORT = 3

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
        self._has_vectors = window.rows.vectors.shape[1] > 0
        self._sealing = self._may_seal = sealing
        self._searches = self._reviewed = 0
        self._stretch = MIN_STRETCH
        self._reset(np.zeros((HAS_GAPS + 1, self._columns)))

    def _reset(self, rules: Array) -> None:
        self._tail = self._filled = self._room = self._window.lo // RUN * RUN
        self._blocks = Blocks.empty(rules, self._tail)
        self._sealed: list[_Segment] = []

    def measure_by(self, geometry: DistanceParams, scales: Scales) -> None:
        self._geometry, old = geometry, self._blocks.rules
        if self._has_vectors:
            unseen = math.hypot(*geometry.spans[TYPICAL])
            self._sealing = self._may_seal and unseen < MAX_UNSEEN * typical_distance(geometry)
        rules = sieve_rules(geometry, old[ORIGIN], old[HAS_GAPS])
        plain = rules[CYCLE] == np.inf
        center = np.where(plain, scales.center[: self._columns], 0.0)
        offsets = np.abs(center - rules[ORIGIN]) * rules[GAIN]
        if offsets[plain].sum() > MAX_OFFSET * (1 + rules[FILL].sum()):
            rules[ORIGIN] = center
            self._reset(rules)
        self._blocks = self._blocks._replace(rules=rules)

    def settle(self) -> None:
        """Nothing here waits for a fixed count."""

    def search(self, probes: SearchBatch, count: int) -> None:
        self._searches += count
        if self._sealing and self._searches - self._reviewed >= REVIEW_EVERY:
            self._reviewed = self._searches
            self.scan(probes, probes.plan, 0, afresh=True)
            self._rearrange(int(probes.plan[0, OLDEST]), nested=len(probes.horizons) > 1)
        self.scan(probes, probes.plan, count, afresh=True)

    def scan(self, probes: SearchBatch, ranges: Array, count: int, afresh: bool) -> None:
        """Search a range for each of the first `count` probes; see `scan.scan`."""
        window, hi = self._window, self._window.hi
        if hi > self._room:
            self._drop_expired(int(probes.plan[0, OLDEST]))
            first = self._sealed[0].start if self._sealed else self._tail
            self._blocks = self._blocks.moved(first, self._filled, hi)
            self._room = self._blocks.end
        is_shared = count >= 32 and self._effort(probes, ranges, count) >= PARALLEL_EFFORT
        own = 0 if is_shared or (count > 1 and self._is_flat) else count
        shared, horizons = (window.rows, self._geometry, self._blocks, probes), len(probes.horizons)
        self._stretch = scan(
            *shared, ranges, 0, horizons, afresh, 0, own, self._filled, hi, self._stretch
        )
        self._filled = hi
        if own < count:
            work = partial(self._scan_some, probes, ranges, count, afresh)
            if is_shared:
                share_out(work, count)
            else:
                work(0, count)

    def _scan_some(
        self, probes: SearchBatch, ranges: Array, count: int, afresh: bool, start: int, stop: int
    ) -> None:
        shared, hi = (self._window.rows, self._geometry, self._blocks, probes), self._filled
        whole = ranges, 0, len(probes.horizons), afresh
        for slab in slabs(probes, ranges, count, afresh) if self._is_flat else [whole]:
            self._stretch = scan(*shared, *slab, start, stop, hi, hi, self._stretch)

    @property
    def _is_flat(self) -> bool:
        """Whether a search reads long vectors one after another, with no segment to guide it."""
        return self._has_vectors and not self._sealed

    def _effort(self, probes: SearchBatch, ranges: Array, count: int) -> float:
        if self._is_flat:
            samples = np.maximum(ranges[:count, UNTIL] - ranges[:count, FROM], 0).sum()
            return float(samples) * int(probes.vectors.shape[1]) / _COMPONENTS_PER_EFFORT
        if not self._sealing:
            return 0.0
        width: int = self._columns + probes.vectors.shape[1]
        return count * len(probes.horizons) * probes.k * width * math.sqrt(self._window.live)

    def _drop_expired(self, lo: int) -> None:
        self._sealed = [segment for segment in self._sealed if segment.stop > lo]
        self._tail = max(self._tail, lo // RUN * RUN)
        self._filled = max(self._filled, self._tail)

    def _rearrange(self, lo: int, nested: bool) -> None:
        self._drop_expired(lo)
        hi, fresh = self._filled, []
        settled, longest = hi - UNMERGED * nested, MAX_SEALED_VALUES // max(self._columns, 12)
        while hi - UNSEALED * nested - self._tail >= RUN and hi - lo > 2 * RUN:
            length = max(RUN, min(longest, settled - self._tail) // RUN * RUN)
            fresh.append(_Segment(self._tail, self._tail + length))
            self._tail += length
        self._sealed += fresh
        old = [segment for segment in self._sealed if segment.stop <= settled]
        for segment in old[:-1]:
            segment.followed_at = min(segment.followed_at, self._searches)
        wastes = [
            (self._searches - each.followed_at) * ((after.stop - after.start) / RUN) ** GROWTH
            for each, after in pairwise(old)
        ]
        for at, segment in enumerate(old[:-1]):
            merged = _Segment(max(segment.start, lo // RUN * RUN), old[-1].stop)
            if merged.stop - merged.start <= min(sum(wastes[at:]) * ROWS_PER_SEARCH, longest):
                self._sealed[at : len(old)] = [merged]
                fresh = [each for each in fresh if each.start >= merged.stop] + [merged]
                break
        for segment in fresh:
            seal(self._window.rows, self._blocks, segment.start, segment.stop)

    def audit(self, probes: SearchBatch, probe: int) -> None:
        """Exact search has nothing to be checked against."""

    def note_forgotten(self, keys: Array) -> None:
        """The blocks are never saved."""

    def state(self) -> dict[str, Any]:
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """The blocks fill from the window at the next search."""
