"""Each feature's center and spread, estimated from samples in a way that outliers cannot sway."""

import math
from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.features.encoding import FeatureEncoding
from stream_knn.jit.compile import kernel

# Deviations are clipped at this many times their 90th percentile: about 8 standard deviations of
# a normal column, so that ordinary data gets its ordinary standard deviation.
CLIP = 5.0
# Long vectors pool their components into one spread, so a few rows are enough.
VECTOR_ROWS = 128
# A feature is "usual", and a query that lacks it is flagged, when this share of samples has it.
USUAL = 0.98
# A number is out of range once it is beyond the samples' range by this share of that range, and by
# at least a standard deviation.
FENCE = 0.2
MIN_FENCED = 100

# Rows of a summary, which has an entry for each column of the samples.
_COUNT: Final = 0  # of the values present
_MEDIAN: Final = 1
_LOWEST: Final = 2
_HIGHEST: Final = 3

_NO_FENCE: Final = np.array([[-np.inf], [np.inf], [0.0]])


class Scales(NamedTuple):
    center: Array
    """[scalars + vector components]"""
    spread: Array
    """[features]: the standard deviation, pooled over a feature's columns; 0 if constant."""
    present: Array
    """[features]: the number of samples that had the feature."""
    usual: Array
    """bool [features]"""
    fences: Array
    """[3, numbers]: the lowest and highest value that is not out of range, and their margin."""


def estimate_scales(layout: FeatureEncoding, scalars: Array, vectors: Array, rows: Array) -> Scales:
    """Scales from these rows of the stored points; there may be none."""
    features = len(layout.names)
    center, variance, summary = _moments(scalars.take(rows, 0))
    present = np.zeros(features)
    present[layout.owners] = summary[_COUNT]
    pooled = np.bincount(layout.owners, variance, features).astype(float)
    if vectors.shape[1]:
        firsts = vectors[rows[:, None], layout.starts[layout.is_long]]
        present[layout.is_long] = len(rows) - np.isnan(firsts).sum(axis=0)
        some = vectors[rows[:: 1 + len(rows) // VECTOR_ROWS]]
        vector_center, variance, _ = _moments(some)
        center = np.concatenate([center, vector_center])
        pooled += np.bincount(layout.vector_owners, variance, features)
    spread = np.sqrt(pooled)

    if len(rows) >= MIN_FENCED and not layout.cosine:
        owners = layout.owners[: layout.numbers]
        lowest, highest = summary[_LOWEST:, : layout.numbers]
        margin = np.maximum(spread[owners], FENCE * (highest - lowest))
        margin[present[owners] < MIN_FENCED] = np.inf
        fences = np.array([lowest - margin, highest + margin, margin])
    else:
        fences = _NO_FENCE.repeat(layout.numbers, 1)
    return Scales(center, spread, present, present >= max(1.0, USUAL * len(rows)), fences)


def _moments(samples: Array) -> tuple[Array, Array, Array]:
    """The clipped mean and variance of each column, and a summary."""
    deviations, summary = samples.T.astype(float, order="C"), np.empty((4, samples.shape[1]))
    deviations.sort()
    _deviate(deviations, summary)
    count = np.maximum(summary[_COUNT], 1.0)
    shift = np.add.reduce(deviations, 1) / count
    variance = np.einsum("ij,ij->i", deviations, deviations) / count - shift * shift
    return summary[_MEDIAN] + shift, np.maximum(variance, 0.0), summary


@kernel
def _deviate(ordered: Array, summary: Array) -> None:
    """Summarize each sorted row, then turn it into clipped deviations from its median.

    NaN sorts last, and becomes 0.
    """
    for row in range(len(ordered)):
        values, count = ordered[row], ordered.shape[1]
        while count and values[count - 1] != values[count - 1]:
            count -= 1
            values[count] = 0.0
        summary[_COUNT, row], summary[_MEDIAN, row] = count, 0.0
        summary[_LOWEST, row] = summary[_HIGHEST, row] = np.nan
        if not count:
            continue
        median, varied = values[(count - 1) // 2], 0
        summary[_MEDIAN, row] = median
        summary[_LOWEST, row], summary[_HIGHEST, row] = values[0], values[count - 1]
        for at in range(count):
            values[at] -= median
            varied += values[at] != 0
        # Zeros do not count toward the limit, or a mostly constant column would have none.
        low, high = 0, count - 1
        for _ in range(math.ceil(0.1 * (varied - 1))):  # the largest lie at the two ends
            if -values[low] > values[high]:
                low += 1
            else:
                high -= 1
        limit = CLIP * max(-values[low], values[high])
        for at in range(count):
            values[at] = min(max(values[at], -limit), limit)
