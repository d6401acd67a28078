"""Each feature's center and spread, estimated from samples in a way that outliers cannot sway."""

from typing import NamedTuple

import numpy as np

from stream_knn.batch import Array
from stream_knn.features.layout import Layout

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


def estimate_scales(layout: Layout, scalars: Array, vectors: Array, rows: Array) -> Scales:
    """Scales from these rows of the stored points; there may be none."""
    features, scalars = len(layout.names), scalars.take(rows, axis=0)
    present = np.zeros(features)
    ordered = np.sort(np.ascontiguousarray(scalars.T))
    present[layout.owners] = len(scalars) - np.isnan(ordered).sum(axis=1)
    center, variance = _moments(ordered)
    pooled = np.bincount(layout.owners, variance, features).astype(float)
    if vectors.shape[1]:
        firsts = vectors[rows[:, None], layout.starts[layout.is_long]]
        present[layout.is_long] = len(rows) - np.isnan(firsts).sum(axis=0)
        some = vectors[rows[:: 1 + len(rows) // VECTOR_ROWS]]
        vector_center, variance = _moments(np.sort(some.T.astype(float, order="C")))
        center = np.concatenate([center, vector_center])
        pooled += np.bincount(layout.vector_owners, variance, features)
    spread = np.sqrt(pooled)

    owners = layout.owners[: layout.numbers]
    fences = np.tile([[-np.inf], [np.inf], [0.0]], layout.numbers)
    if len(scalars) >= MIN_FENCED and not layout.cosine:
        lowest = ordered[: layout.numbers, 0]
        highest = ordered[np.arange(layout.numbers), present[owners].astype(int) - 1]
        margin = np.maximum(spread[owners], FENCE * (highest - lowest))
        margin[present[owners] < MIN_FENCED] = np.inf
        fences = np.array([lowest - margin, highest + margin, margin])
    return Scales(center, spread, present, present >= max(1, USUAL * len(scalars)), fences)


def _moments(ordered: Array) -> tuple[Array, Array]:
    """The clipped mean and variance of each sorted row of [columns, samples]; NaN sorts last."""
    if ordered.size == 0:
        return np.zeros(len(ordered)), np.zeros(len(ordered))
    each = np.arange(len(ordered))
    absent = np.isnan(ordered)
    count = np.maximum(ordered.shape[1] - absent.sum(axis=1), 1)
    median = np.nan_to_num(ordered[each, (count - 1) // 2])
    deviation = ordered - median[:, None]
    deviation[absent] = 0.0
    # Only deviations other than zero set the limit, or a mostly constant column would have none.
    sizes = np.sort(np.abs(deviation))
    varied = np.count_nonzero(sizes, axis=1)
    limit = CLIP * sizes[each, -1 - np.ceil(0.1 * np.maximum(varied - 1, 0)).astype(int)]
    np.clip(deviation, -limit[:, None], limit[:, None], out=deviation)
    shift = deviation.sum(axis=1) / count
    variance = np.einsum("ij,ij->i", deviation, deviation) / count - shift * shift
    return median + shift, np.maximum(variance, 0.0)
