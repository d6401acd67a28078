"""Cuts a scan of long vectors into slabs, so that all probes read each one while it is in cache."""

from collections.abc import Iterator

import numpy as np

from stream_knn.arrays import Array
from stream_knn.index.search_batch import FROM, UNTIL, SearchBatch

_SLAB_BYTES = 2**18
_MIN_SLAB = 64  # samples
# Cutting pays from this many probes that each have this many slabs to read.
_MIN_PROBES = _MIN_SLABS = 4

Slab = tuple[Array, int, int, bool]
"""The ranges, the first horizon and the one after the last, and whether their lists begin here."""


def slabs(probes: SearchBatch, ranges: Array, count: int, afresh: bool) -> Iterator[Slab]:
    """Scans that together do what one of `ranges` would, newest samples first."""
    length = max(_MIN_SLAB, _SLAB_BYTES // probes.vectors[0].nbytes)
    starts, stops = ranges[:count, FROM], ranges[:count, UNTIL]
    if not _is_worth_cutting(stops - starts, length):
        yield ranges, 0, len(probes.horizons), afresh
        return
    for at, horizon in enumerate(probes.horizons):
        oldest = np.maximum(starts, probes.plan[:count, UNTIL] - horizon)
        whole = np.column_stack([oldest, stops])
        if _is_worth_cutting(stops - oldest, length):
            some = whole[oldest < stops]
            for place, top in enumerate(range(some.max(), some.min(), -length)):
                yield whole.clip(top - length, top), at, at + 1, afresh and place == 0
        else:
            yield whole, at, at + 1, afresh
        if afresh:
            stops = np.minimum(stops, oldest)


def _is_worth_cutting(samples: Array, length: int) -> bool:
    return bool(np.count_nonzero(samples > _MIN_SLABS * length) >= _MIN_PROBES)
