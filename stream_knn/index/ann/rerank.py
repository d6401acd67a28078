"""Measures a graph's candidates by the true distance, and adds them to the searches' lists."""

from typing import Final, NamedTuple

from stream_knn.arrays import Array
from stream_knn.features.distance import DistanceParams
from stream_knn.index.search_batch import SearchBatch, SearchRequest, distance_to, is_visible
from stream_knn.index.topk import insert_neighbor
from stream_knn.jit.basics import NONE
from stream_knn.jit.compile import inline, kernel, spliced
from stream_knn.jit.simd import prefetch
from stream_knn.structs import Structs
from stream_knn.window import WindowColumns

EMBEDDING_SLACK: Final = 1.001  # for the rounding of embedded distances
_AHEAD: Final = 4  # candidates are fetched this far before they are measured
_CACHE_LINE: Final = 16  # float32 components


class NodeSamples(NamedTuple):
    """The samples of each node of a `Generation`, as chains from the newest to the oldest."""

    start: int
    newest: Array
    older: Array


class Offer(NamedTuple):
    """A generation's candidates for some of a batch's searches."""

    searches: Array
    """int64 [n]: their places in the batch."""
    shortest_horizons: Array
    """int64 [n]: the first horizon that reaches the generation."""
    nodes: Array
    lengths: Array
    """See `Candidates`."""
    tightness: float
    """`lengths` times this bound the true distances from below."""


@inline
def _fetch(samples: WindowColumns, chains: NodeSamples, node: int) -> None:
    if node >= 0:
        row = chains.start + chains.newest[node] - samples.base
        prefetch(samples.scalars[row], 0)
        for component in range(0, samples.vectors.shape[1], _CACHE_LINE):
            prefetch(samples.vectors[row], component)


@spliced
def _sees_enough(
    samples: WindowColumns, request: SearchRequest, chains: NodeSamples, nodes: Array, needed: int
) -> bool:
    for node in nodes:
        copy = chains.newest[node] if node >= 0 else NONE
        while copy != NONE and chains.start + copy >= request.start:
            seq, copy = chains.start + copy, chains.older[copy]
            needed -= seq < request.stop and is_visible(samples, request, seq)
            if needed == 0:
                return True
    return False


@kernel
def rerank(
    samples: WindowColumns,
    metric: DistanceParams,
    searches: SearchBatch,
    ranges: Structs[SearchRequest],
    chains: NodeSamples,
    offer: Offer,
) -> None:
    """Add the offered samples within each search's range to its lists, and empty that range.

    Where too few of them are visible, nothing is added and the range is left to be scanned.
    """
    k = searches.k
    for at, search in enumerate(offer.searches):
        request, part = searches.requests[search], ranges[search]
        seqs, distances = searches.seqs[search], searches.distances[search]
        nodes, shortest = offer.nodes[at], offer.shortest_horizons[at]
        if not (nodes[-1] == NONE or _sees_enough(samples, request, chains, nodes, k)):
            continue
        for node in nodes[:_AHEAD]:
            _fetch(samples, chains, node)
        for rank, node in enumerate(nodes):
            bound = offer.lengths[at, rank] * offer.tightness
            if node < 0 or bound > EMBEDDING_SLACK * distances[shortest, k - 1]:
                break
            if rank + _AHEAD < len(nodes):
                _fetch(samples, chains, nodes[rank + _AHEAD])
            copy, length, taken = chains.newest[node], -1.0, 0
            while copy != NONE and chains.start + copy >= part.start and taken < k:
                seq, copy = chains.start + copy, chains.older[copy]
                if seq >= part.stop or not is_visible(samples, request, seq):
                    continue
                if length < 0:
                    length = distance_to(samples, metric, searches, search, seq)
                taken += 1
                for horizon in range(shortest, len(seqs)):
                    is_within = seq >= request.stop - searches.horizons[horizon]
                    if is_within and length <= distances[horizon, k - 1]:
                        insert_neighbor(seqs[horizon], distances[horizon], seq, length)
        part.stop = part.start
