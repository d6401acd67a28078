"""Each feature's center and spread, estimated from samples in a way that outliers cannot sway."""

import math
from typing import NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.features.encoding import FeatureEncoding
from stream_knn.jit.compile import kernel
from stream_knn.structs import Struct, Structs

# Deviations are clipped at this many times their 90th percentile: about 8 standard deviations of
# a normal column, so that ordinary data gets its ordinary standard deviation.
_CLIP = 5.0
# Long vectors pool their components into one spread, so a few rows are enough.
_VECTOR_ROWS = 128
# A feature is "usual", and a query that lacks it is flagged, when this share of samples has it.
_USUAL = 0.98
# A number is out of range once it is beyond the samples' range by this share of that range, and by
# at least a standard deviation.
_FENCE = 0.2
_MIN_FENCED = 100

# The share of a column's deviations that lie above that percentile.
_TAIL = 0.1


class ColumnSummary(Struct):
    present: int
    median: float
    lowest: float = np.nan
    highest: float = np.nan


class Fence(Struct):
    """The range of one number, with a margin. A value beyond it is flagged as far."""

    lowest: float = -np.inf
    highest: float = np.inf
    margin: float


class Scales(NamedTuple):
    center: Array
    """[scalars + vector components]"""
    spread: Array
    """[features]: the standard deviation, pooled over a feature's columns; 0 if constant."""
    present: Array
    """[features]: the number of samples that had the feature."""
    usual: Array
    """bool [features]"""
    fences: Structs[Fence]
    """[numbers]"""


def estimate_scales(
    encoding: FeatureEncoding, scalars: Array, vectors: Array, rows: Array
) -> Scales:
    """Scales from these rows of the stored points; there may be none."""
    features = len(encoding.names)
    center, variance, summary = _moments(scalars.take(rows, 0))
    present = np.zeros(features)
    present[encoding.scalar_features] = summary["present"]
    pooled = np.bincount(encoding.scalar_features, variance, features).astype(float)
    if vectors.shape[1]:
        firsts = vectors[rows[:, None], encoding.starts[encoding.is_long]]
        present[encoding.is_long] = len(rows) - np.isnan(firsts).sum(axis=0)
        some = vectors[rows[:: 1 + len(rows) // _VECTOR_ROWS]]
        vector_center, variance, _ = _moments(some)
        center = np.concatenate([center, vector_center])
        pooled += np.bincount(encoding.vector_features, variance, features)
    spread = np.sqrt(pooled)

    fences = Fence.new(encoding.numbers)
    if len(rows) >= _MIN_FENCED and not encoding.cosine:
        numbers = encoding.scalar_features[: encoding.numbers]
        lowest, highest = summary["lowest"][: len(numbers)], summary["highest"][: len(numbers)]
        fences["margin"] = margin = np.where(
            present[numbers] < _MIN_FENCED,
            np.inf,
            np.maximum(spread[numbers], _FENCE * (highest - lowest)),
        )
        fences["lowest"], fences["highest"] = lowest - margin, highest + margin
    return Scales(center, spread, present, present >= max(1.0, _USUAL * len(rows)), fences)


def _moments(samples: Array) -> tuple[Array, Array, Array]:
    """The clipped mean and variance of each column, and a summary."""
    deviations, summary = samples.T.astype(float, order="C"), ColumnSummary.new(samples.shape[1])
    deviations.sort()
    _deviate(deviations, summary)
    count = np.maximum(summary["present"], 1.0)
    shift = np.add.reduce(deviations, 1) / count
    variance = np.einsum("ij,ij->i", deviations, deviations) / count - shift * shift
    return summary["median"] + shift, np.maximum(variance, 0.0), summary


@kernel
def _deviate(ordered: Array, summaries: Structs[ColumnSummary]) -> None:
    """Summarize each sorted row, then turn it into clipped deviations from its median.

    NaN sorts last, and becomes 0.
    """
    for row in range(len(ordered)):
        values, count = ordered[row], ordered.shape[1]
        while count and values[count - 1] != values[count - 1]:
            count -= 1
            values[count] = 0.0
        if not count:
            continue
        summary, median, varied = summaries[row], values[(count - 1) // 2], 0
        summary.present, summary.median = count, median
        summary.lowest, summary.highest = values[0], values[count - 1]
        for at in range(count):
            values[at] -= median
            varied += values[at] != 0
        # Zeros do not count toward the limit, or a mostly constant column would have none.
        low, high = 0, count - 1
        for _ in range(math.ceil(_TAIL * (varied - 1))):  # the largest lie at the two ends
            if -values[low] > values[high]:
                low += 1
            else:
                high -= 1
        limit = _CLIP * max(-values[low], values[high])
        for at in range(count):
            values[at] = min(max(values[at], -limit), limit)
