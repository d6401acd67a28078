"""Weighs each feature in the spells' distance by how alike its near neighbors' times are.

The spells are put in the order of one feature, and each is compared with the next few. The
correlation of their times' ranks is high for a feature that matters in any way, straight or not.
The trend's share has been taken out of those times, since neighbors need not match in that.
"""

from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.features.encoding import FeatureEncoding

_NEXT: Final = 8  # spells that each is compared with
_FLOOR: Final = 0.01  # so that no feature is left out for good


def correlations(encoding: FeatureEncoding, points: Array, times: Array) -> Array:
    """float64 [features], all positive. The rows must be in no order that their times follow."""
    _, inverse, counts = np.unique(times, return_inverse=True, return_counts=True)
    ranks = (counts.cumsum() - counts / 2)[inverse]
    ranks = (ranks - ranks.mean()) / (ranks.std() or 1.0)
    ordered = ranks[points.T.argsort(axis=1, kind="stable")]
    sums = ordered.cumsum(axis=1)
    following = (sums[:, _NEXT:] - sums[:, :-_NEXT]) / _NEXT
    by_column = np.maximum((ordered[:, :-_NEXT] * following).mean(axis=1), 0.0)
    totals = np.bincount(encoding.scalar_features, by_column, len(encoding.names))
    found: Array = totals / encoding.widths + max(_FLOOR, 1 / np.sqrt(_NEXT * len(times)))
    # A long vector has no order. It is given the weight of the best feature that has one.
    found[encoding.is_long] = found.max()
    return found
