"""The exact index: a cache over the window, arranged to suit the load.

It returns what measuring every sample would, however it is arranged. So it is never saved, and
it may seal and merge segments whenever the searches so far have paid for that.
"""

import math
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from stream_knn.arrays import Array
from stream_knn.features.distance import DistanceParams, typical_distance
from stream_knn.features.geometries import LINEAR
from stream_knn.features.scaling import Scales
from stream_knn.index.base import Index
from stream_knn.index.exact.blocks import RUN, BlockColumn, Blocks
from stream_knn.index.exact.kd_build import seal
from stream_knn.index.exact.lower_bounds import bound_by
from stream_knn.index.exact.search import SearchTask, search_all
from stream_knn.index.exact.tiling import tiles
from stream_knn.index.search_batch import SearchBatch, SearchRequest
from stream_knn.jit.threads import share_out
from stream_knn.structs import Structs
from stream_knn.window import Window

# Sealing holds up answers, for about a third of a second at this many values.
_MAX_SEALED_VALUES = 12 * 2**20
# A search that is spared a segment of one run saves the time it takes to seal this many samples.
# That grows about as this power of the segment's length.
_ROWS_PER_SEARCH = 2.0
_GROWTH = 0.4
# Searches between looks at the arrangement.
_REVIEW_EVERY = 128
# With nested horizons, the newest samples stay in small segments, which short horizons can skip.
_UNMERGED = 8192
_UNSEALED = 512
# Beyond this many typical distances from the origin, float32 makes the bounds coarse.
_MAX_OFFSET = 100.0
# Boxes know nothing of long vectors, and rule out little once those are this share of the distance.
_MAX_UNSEEN = 0.55
# Threads pay for themselves from about this much `_effort`, which takes a millisecond or two.
_PARALLEL_EFFORT = 15_000_000
_COMPONENTS_PER_EFFORT = 3
_MIN_PARALLEL_SEARCHES = 32

_OPEN_END = 2**62


@dataclass(slots=True)
class _SealedSegment:
    start: int
    stop: int
    followed_at: int = _OPEN_END
    """The count of searches when a later segment first could have been merged into this one."""


class ExactIndex(Index):
    name = "exact"

    def __init__(self, window: Window, sealing: bool = True) -> None:
        self.window = window
        self._columns = window.samples.scalars.shape[1]
        self._has_vectors = window.samples.vectors.shape[1] > 0
        self._sealing = self._may_seal = sealing
        self._searches = self._reviewed = 0
        self._task = task = SearchTask.new()
        # Views of the fields that each search sets, since NumPy takes longer to set one by name.
        self._end, self._end_horizon = task["end"].data, task["end_horizon"].data
        self._afresh = task["afresh"].data
        self._filled = task["filled"].data
        self._hi = task["hi"].data
        self._reset(BlockColumn.new(self._columns), np.zeros((0, self._columns)))

    def _reset(self, columns: Structs[BlockColumn], directions: Array) -> None:
        self._filled[0] = self._tail = self._room = self.window.lo // RUN * RUN
        self._blocks = Blocks.empty(columns, directions, self._tail)
        self.segments: list[_SealedSegment] = []

    def set_distance(self, metric: DistanceParams, scales: Scales) -> None:
        self.metric, columns = metric, self._blocks.columns
        if self._has_vectors:
            unseen = math.hypot(*metric.long_vectors["typical"])
            self._sealing = self._may_seal and unseen < _MAX_UNSEEN * typical_distance(metric)
        directions = bound_by(metric, columns)
        is_linear = columns["comparison"] == LINEAR
        center = np.where(is_linear, scales.center[: self._columns], 0.0)
        offsets = np.abs(center - columns["origin"]) * columns["gain"]
        if offsets[is_linear].sum() > _MAX_OFFSET * (1 + columns["fill"].sum()):
            columns["origin"] = center
            self._reset(columns, directions)
        self._blocks = self._blocks._replace(directions=directions)

    def search(self, searches: SearchBatch, count: int) -> None:
        self._searches += count
        if self._sealing and self._searches - self._reviewed >= _REVIEW_EVERY:
            self._reviewed = self._searches
            self.search_ranges(searches, searches.requests, 0, afresh=True)
            self._rearrange(int(searches.requests["oldest"][0]), nested=len(searches.horizons) > 1)
        self.search_ranges(searches, searches.requests, count, afresh=True)

    def search_ranges(
        self, searches: SearchBatch, ranges: Structs[SearchRequest], count: int, afresh: bool
    ) -> None:
        """Search a range for each of the first `count` searches; see `SearchTask`."""
        self._hi[0] = hi = self.window.hi
        if hi > self._room:
            self._drop_expired(int(searches.requests["oldest"][0]))
            first = self.segments[0].start if self.segments else self._tail
            self._blocks = self._blocks.moved(first, self._filled[0], hi)
            self._room = self._blocks.end
        is_parallel = (
            count >= _MIN_PARALLEL_SEARCHES
            and self._effort(searches, ranges[:count]) >= _PARALLEL_EFFORT
        )
        in_parts = is_parallel or (count > 1 and self._is_flat)
        self._end[0], self._end_horizon[0] = 0 if in_parts else count, len(searches.horizons)
        self._afresh[0] = afresh
        search_all(
            self.window.samples[:],
            self.metric[:],
            self._blocks[:],
            searches[:],
            ranges,
            self._task,
        )
        if is_parallel:
            share_out(partial(self._search_part, searches, ranges[:count]), count)
        elif in_parts:
            self._search_part(searches, ranges[:count], 0, count)

    def _search_part(
        self, searches: SearchBatch, ranges: Structs[SearchRequest], first: int, end: int
    ) -> None:
        task = self._task.copy()
        task["first"], task["end"] = first, end
        for tile in tiles(searches, ranges, task) if self._is_flat else [ranges]:
            search_all(
                self.window.samples[:], self.metric[:], self._blocks[:], searches[:], tile, task
            )
        self._task["stretch"] = task["stretch"]

    @property
    def _is_flat(self) -> bool:
        """Whether a search reads long vectors one after another, with no segment to guide it."""
        return self._has_vectors and not self.segments

    def _effort(self, searches: SearchBatch, ranges: Structs[SearchRequest]) -> float:
        if self._is_flat:
            samples = np.maximum(ranges["stop"] - ranges["start"], 0).sum()
            return float(samples) * int(searches.vectors.shape[1]) / _COMPONENTS_PER_EFFORT
        if not self._sealing:
            return 0.0
        width: int = self._columns + searches.vectors.shape[1]
        lists = len(ranges) * len(searches.horizons)
        return lists * searches.k * width * math.sqrt(self.window.live)

    def _drop_expired(self, lo: int) -> None:
        self.segments = [segment for segment in self.segments if segment.stop > lo]
        self._tail = max(self._tail, lo // RUN * RUN)
        self._filled[0] = max(self._filled[0], self._tail)

    def _rearrange(self, lo: int, nested: bool) -> None:
        self._drop_expired(lo)
        hi, fresh = self._filled[0], []
        settled, longest = hi - _UNMERGED * nested, _MAX_SEALED_VALUES // max(self._columns, 12)
        while hi - _UNSEALED * nested - self._tail >= RUN and hi - lo > 2 * RUN:
            length = max(RUN, min(longest, settled - self._tail) // RUN * RUN)
            fresh.append(_SealedSegment(self._tail, self._tail + length))
            self._tail += length
        self.segments += fresh
        old = [segment for segment in self.segments if segment.stop <= settled]
        for segment in old[:-1]:
            segment.followed_at = min(segment.followed_at, self._searches)
        wastes = [
            (self._searches - each.followed_at) * ((after.stop - after.start) / RUN) ** _GROWTH
            for each, after in pairwise(old)
        ]
        for at, segment in enumerate(old[:-1]):
            merged = _SealedSegment(max(segment.start, lo // RUN * RUN), old[-1].stop)
            if merged.stop - merged.start <= min(sum(wastes[at:]) * _ROWS_PER_SEARCH, longest):
                self.segments[at : len(old)] = [merged]
                fresh = [each for each in fresh if each.start >= merged.stop] + [merged]
                break
        for segment in fresh:
            seal(self.window.samples, self._blocks, segment.start, segment.stop)
