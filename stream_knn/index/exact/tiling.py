"""Cuts a scan of long vectors into tiles, so that all searches read each one while it is cached."""

from collections.abc import Iterator

import numpy as np

from stream_knn.arrays import Array
from stream_knn.index.exact.search import SearchTask
from stream_knn.index.search_batch import SearchBatch, SearchRequest, narrowed
from stream_knn.structs import Structs

_TILE_BYTES = 2**18
_MIN_TILE = 64  # samples
# Tiling pays from this many searches that each have this many tiles to read.
_MIN_SEARCHES = _MIN_TILES = 4


def tiles(
    searches: SearchBatch, ranges: Structs[SearchRequest], task: Structs[SearchTask]
) -> Iterator[Structs[SearchRequest]]:
    """Ranges that together do what `ranges` would, newest first. `task` is set to suit each."""
    length = max(_MIN_TILE, _TILE_BYTES // searches.vectors[0].nbytes)
    starts, stops, afresh = ranges["start"], ranges["stop"], task["afresh"].item()
    if not _is_worth_tiling(stops - starts, length):
        yield ranges
        return
    for at, horizon in enumerate(searches.horizons):
        task["first_horizon"], task["end_horizon"], task["afresh"] = at, at + 1, afresh
        oldest = np.maximum(starts, searches.requests["stop"][: len(ranges)] - horizon)
        if _is_worth_tiling(stops - oldest, length):
            for top in range(stops[oldest < stops].max(), oldest[oldest < stops].min(), -length):
                yield narrowed(ranges, *np.clip([oldest, stops], top - length, top))
                task["afresh"] = False
        else:
            yield narrowed(ranges, oldest, stops)
        if afresh:
            stops = np.minimum(stops, oldest)


def _is_worth_tiling(samples: Array, length: int) -> bool:
    return bool(np.count_nonzero(samples > _MIN_TILES * length) >= _MIN_SEARCHES)
