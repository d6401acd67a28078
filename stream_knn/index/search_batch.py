"""A batch of searches: for each one a point, the samples that it may see, and its neighbors."""

from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array, aligned_empty
from stream_knn.features.distance import DistanceParams, distance
from stream_knn.features.encoding import FeatureEncoding
from stream_knn.index.topk import LIST_LANES
from stream_knn.jit.compile import inline, spliced
from stream_knn.structs import Struct, Structs
from stream_knn.window import WindowColumns

WHOLE_WINDOW: Final = 2**60  # a horizon


class SearchRequest(Struct):
    """A search sees the samples in `[start, stop)` that were alive at `version`."""

    start: int
    stop: int
    version: int
    exclude_seq: int
    """The item's own sample, which is no neighbor of it, or NONE."""
    has_dead: bool
    """Whether the window held any dead sample at that version."""
    oldest: int
    """Where the window began. No later search reaches further back."""

    # The rest tells the engine what the neighbors are for. No index reads it.
    newest: int
    """The newest sample, counting the one that is evaluated or that brings a correction."""
    learned: int
    """How many samples had ever been learned."""
    answer: int
    """The row of the prediction that it gives, or NONE."""
    evaluates: int
    """A new sample to predict and then learn from (prequential evaluation), or NONE."""
    late_by: int
    """The samples learned between that sample's query and its label."""
    retracts: int
    """A sample that has just been corrected or forgotten, or NONE."""
    correction: int
    """The sample that took its place, or NONE."""
    targets: int
    """A bit for each target that is evaluated or retracted."""


class SearchBatch(NamedTuple):
    requests: Structs[SearchRequest]
    scalars: Array
    vectors: Array
    horizons: Array
    """int64 [horizons], ascending: each list looks only at this many of the newest samples."""
    seqs: Array
    """int64 [capacity, horizons, k]: nearest first, newer first on a tie, padded with NONE."""
    distances: Array
    """float64 [capacity, horizons, k], padded with infinity."""
    k: int
    """The lists are longer, up to a multiple of LIST_LANES, but only this much of each is right."""

    @classmethod
    def allocate(
        cls, encoding: FeatureEncoding, capacity: int, horizons: tuple[int, ...], k: int
    ) -> SearchBatch:
        lists = capacity, len(horizons), -(-k // LIST_LANES) * LIST_LANES
        scalars, vectors = encoding.stored_widths
        return cls(
            SearchRequest.empty(capacity),
            np.empty((capacity, scalars)),
            aligned_empty((capacity, vectors), np.float32),
            np.array(horizons, np.int64),
            aligned_empty(lists, np.int64),
            aligned_empty(lists, np.float64),
            k,
        )


def narrowed(
    requests: Structs[SearchRequest], starts: Array, stops: Array
) -> Structs[SearchRequest]:
    """Copies of requests that each cover a part of its range."""
    ranges = requests.copy()
    ranges["start"], ranges["stop"] = starts, stops
    return ranges


@inline
def is_visible(samples: WindowColumns, request: SearchRequest, seq: int) -> bool:
    """Whether a sample within a request's range counts for it."""
    return seq != request.exclude_seq and (
        not request.has_dead
        or samples.headers[np.uint64(seq - samples.base)].died_at > request.version
    )


@spliced
def distance_to(
    samples: WindowColumns, metric: DistanceParams, searches: SearchBatch, search: int, seq: int
) -> float:
    row, at = np.uint64(seq - samples.base), np.uint64(search)
    point, vector = searches.scalars[at], searches.vectors[at]
    return distance(metric, point, vector, samples.scalars[row], samples.vectors[row])
