"""Measures a graph's candidates by the true distance, and adds them to the probes' lists."""

from typing import Final

from stream_knn.arrays import Array
from stream_knn.features.distance import DistanceParams
from stream_knn.index.search_batch import (
    FROM,
    NONE,
    UNTIL,
    SearchBatch,
    distance_to,
    insert,
    is_visible,
)
from stream_knn.jit.compile import inline, kernel
from stream_knn.jit.simd import prefetch
from stream_knn.window import WindowColumns

SLACK: Final = 1.001  # for the rounding of embedded distances
_AHEAD: Final = 4  # candidates are fetched this far before they are measured


@inline
def _fetch(rows: WindowColumns, node: int, start: int, newest: Array) -> None:
    if node >= 0:
        row = start + newest[node] - rows.base
        prefetch(rows.scalars[row], 0)
        for component in range(0, rows.vectors.shape[1], 16):
            prefetch(rows.vectors[row], component)


@inline
def _sees_enough(
    rows: WindowColumns,
    plan: Array,
    nodes: Array,
    start: int,
    newest: Array,
    older: Array,
    needed: int,
) -> bool:
    for node in nodes:
        copy = newest[node] if node >= 0 else NONE
        while copy != NONE and start + copy >= plan[FROM]:
            needed -= start + copy < plan[UNTIL] and is_visible(rows, plan, start + copy)
            if needed == 0:
                return True
            copy = older[copy]
    return False


@kernel
def rerank(
    rows: WindowColumns,
    geometry: DistanceParams,
    probes: SearchBatch,
    ranges: Array,
    chosen: Array,
    shortest_horizons: Array,
    nodes: Array,
    lengths: Array,
    start: int,
    newest: Array,
    older: Array,
    tightness: float,
) -> None:
    """Add the samples of `nodes[i]` within `ranges[chosen[i]]`, and empty that range.

    Where too few of them are visible to the probe, nothing is added and the range is left to be
    scanned. `lengths`, ascending, times `tightness` bound the true distances from below.
    """
    k = probes.k
    for at in range(len(chosen)):
        probe = chosen[at]
        plan, seqs, distances = probes.plan[probe], probes.seqs[probe], probes.distances[probe]
        if not (
            nodes[at, -1] == NONE or _sees_enough(rows, plan, nodes[at], start, newest, older, k)
        ):
            continue
        shortest = shortest_horizons[at]
        for rank in range(min(_AHEAD, nodes.shape[1])):
            _fetch(rows, nodes[at, rank], start, newest)
        for rank in range(nodes.shape[1]):
            if (
                nodes[at, rank] < 0
                or lengths[at, rank] * tightness > SLACK * distances[shortest, k - 1]
            ):
                break
            if rank + _AHEAD < nodes.shape[1]:
                _fetch(rows, nodes[at, rank + _AHEAD], start, newest)
            copy, length, taken = newest[nodes[at, rank]], -1.0, 0
            while copy != NONE and start + copy >= ranges[probe, FROM] and taken < k:
                seq, copy = start + copy, older[copy]
                if seq >= ranges[probe, UNTIL] or not is_visible(rows, plan, seq):
                    continue
                if length < 0:
                    length = distance_to(rows, geometry, probes, probe, seq)
                taken += 1
                for horizon in range(shortest, len(seqs)):
                    if (
                        seq >= plan[UNTIL] - probes.horizons[horizon]
                        and length <= distances[horizon, k - 1]
                    ):
                        insert(seqs[horizon], distances[horizon], seq, length)
        ranges[probe, UNTIL] = ranges[probe, FROM]
