"""The trend: a linear model of how far a point's outcome lies from the base rate.

Its terms are a constant; each number's standard score and that score's size, which lets the line
bend; each cycle's cosine and sine; and a hashed bucket for each category value. It learns by
AdaGrad with forgetting. Long vectors take no part.
"""

import math
from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.features.encoding import FeatureEncoding
from stream_knn.features.scaling import Scales
from stream_knn.jit.compile import helper
from stream_knn.jit.hashmap import mix

# Rows of a `basis`.
CENTER: Final = 0
SCALE: Final = 1
PERIOD: Final = 2  # infinite for a number; 0 for a category

BUCKETS_PER_CATEGORY = 128
MAX_BUCKETS = 512
_PER_COLUMN: Final = 3
_MAX_SCORE: Final = 4.0
_MEAN_SIZE: Final = 0.8  # of a standard normal score
RATE: Final = 0.1
# A category value is seen less often than a number, and must learn more from each time.
CATEGORY_RATE: Final = 0.25
FORGETTING: Final = 0.9998


def count_terms(layout: FeatureEncoding) -> int:
    buckets = min(MAX_BUCKETS, BUCKETS_PER_CATEGORY * int(layout.is_category.sum()))
    return 1 + _PER_COLUMN * len(layout.owners) + buckets


def make_basis(layout: FeatureEncoding, scales: Scales) -> Array:
    """[3, scalars]"""
    spread = (scales.spread / np.sqrt(layout.widths))[layout.owners]
    periods = np.where(layout.is_category, 0.0, layout.periods)[layout.owners]
    return np.array([scales.center[: len(spread)], 1 / np.where(spread, spread, np.inf), periods])


@helper
def list_terms(basis: Array, scalars: Array, total: int, terms: Array, sizes: Array) -> int:
    """Write the numbers and the sizes of a point's terms, out of `total`; return their count."""
    terms[0], sizes[0] = 0, 1.0
    count, buckets = 1, 1 + _PER_COLUMN * len(scalars)
    for column in range(len(scalars)):
        value, period, first = scalars[column], basis[PERIOD, column], 1 + _PER_COLUMN * column
        terms[count], terms[count + 1] = first, first + 1
        if value != value:
            terms[count], sizes[count] = first + 2, 1.0
        elif period == 0:
            bucket = (mix(int(value) + column) >> 1) % (total - buckets)
            terms[count], sizes[count] = buckets + bucket, 1.0
        elif period < np.inf:
            angle = 2 * math.pi * value / period
            sizes[count], sizes[count + 1] = math.cos(angle), math.sin(angle)
            count += 1
        elif basis[SCALE, column] == 0:
            continue
        else:
            score = (value - basis[CENTER, column]) * basis[SCALE, column]
            score = min(max(score, -_MAX_SCORE), _MAX_SCORE)
            sizes[count], sizes[count + 1] = score, abs(score) - _MEAN_SIZE
            count += 1
        count += 1
    return count


@helper
def evaluate(weights: Array, terms: Array, sizes: Array, out: Array) -> None:
    for column in range(len(out)):
        total = 0.0
        for at in range(len(terms)):
            total += weights[np.uint64(terms[at]), column] * sizes[at]
        out[column] = total


@helper
def descend(
    weights: Array, squares: Array, scalars: int, terms: Array, sizes: Array, residual: Array
) -> None:
    """One step along `residual`. `squares` holds each term's sum of squared gradients."""
    energy = 0.0
    for column in range(len(residual)):
        energy += residual[column] * residual[column]
    for at in range(len(terms)):
        term, size = np.uint64(terms[at]), sizes[at]
        squares[term] = FORGETTING * squares[term] + energy * size * size
        rate = CATEGORY_RATE if term > _PER_COLUMN * scalars else RATE
        step = rate * size / math.sqrt(1 + squares[term])
        for column in range(len(residual)):
            weights[term, column] += step * residual[column]
