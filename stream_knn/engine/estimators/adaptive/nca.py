"""The learned distance: a gain for each feature or, as an option, a full projection of the numbers.

This is neighborhood components analysis on a stream. Each label gives the gradient of a soft vote
of its neighbors, in the direction that would have cut the model's error. At a refresh point each
gain moves by its gradient's z-score, so that only steady evidence moves it, and is pulled toward 1.

It is not in `PARTS`, because it belongs to the whole model and learns from the first target only.
What it predicts is the distance that the next searches use.
"""

import math
from typing import Any, Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.estimators.adaptive.forecast import Forecast, in_spreads, residual_of
from stream_knn.features.distance import (
    FEATURE,
    FLOAT64_LANES,
    DistanceParams,
    Units,
    arc_difference,
    build_distance,
    flat_differences,
    projected_difference,
    vector_difference,
)
from stream_knn.features.encoding import FeatureEncoding
from stream_knn.features.geometries import DISCRETE
from stream_knn.jit.basics import fill
from stream_knn.jit.compile import helper, spliced
from stream_knn.jit.simd import load, scratch, store
from stream_knn.window import WindowColumns

# The soft vote fades by e over this share of the neighbors' mean squared distance.
_SOFTNESS: Final = 0.3
# Steps start large, to find the features that matter, and settle to the least over a few.
_FIRST_STEP = 0.1
_LEAST_STEP = 0.02
_SETTLING_STEPS = 8
# The z-score that holds a gain at e times the typical one.
_PULL = 0.02
# How much of the features' mean gradient energy a heavy gain must overcome to grow; see `step`.
_SATURATION = 2.0
# No step is larger than that of this z-score.
_MAX_SCORE = 4.0
# Gradients with less energy than this come from answers that are right already, and move nothing.
_NEGLIGIBLE = 1e-4
# A gain stays within a factor of e to this power of the typical one, so it can always come back.
_MAX_LOG_GAIN = 4.0
# With fewer samples, a single one would sway the first step.
_MIN_SAMPLES = 128
_DRAWS: Final = 2  # the horizons at which each label teaches the distance


class DistanceGradient(NamedTuple):
    """The first three are float64 [features + numbers ** 2]: by log gain, then by projection."""

    latest: Array
    sums: Array
    """Since the last step."""
    squares: Array
    frame: Array
    """[numbers, numbers]: from differences of numbers to the projected space; empty without it."""
    flat_sums: Array
    """Scratch: a sum for each flat column, and room for a SIMD store past the last."""
    alongs: Array
    """Scratch: a difference in the projected space."""


class OnlineNCA:
    def __init__(self, encoding: FeatureEncoding, projects: bool) -> None:
        self._encoding = encoding
        self._numbers = encoding.scalar_features[: encoding.numbers if projects else 0]
        size = len(self._numbers)
        self._log_gains = np.zeros(len(encoding.names))
        self._projection = np.eye(size)
        self._steps = 0
        latest, sums, squares = np.zeros((3, len(encoding.names) + size**2))
        room = np.zeros(encoding.flat + FLOAT64_LANES), np.zeros(size)
        self.gradient = DistanceGradient(latest, sums, squares, np.zeros((size, size)), *room)

    @property
    def weights(self) -> Array:
        """How much a difference in each feature alone counts."""
        weights = np.exp(self._log_gains)
        weights[self._numbers] = np.linalg.norm(self._projection, axis=0)
        return weights

    def predict(self, units: Units) -> DistanceParams:
        """The distance as it has been learned so far.

        The part of the projection that is alike in all directions goes into the gains, where the
        exact index can use it to prune.
        """
        encoding, gains = self._encoding, np.exp(self._log_gains)
        if not len(self._numbers):
            return build_distance(encoding, units, gains, np.zeros((0, encoding.numbers)))
        scale = np.where(units.comparison == DISCRETE, 0.0, units.multiplier * encoding.weights)
        scale = scale[self._numbers]
        _, stretches, directions = np.linalg.svd(self._projection)
        gains[self._numbers] = stretches[-1]
        self.gradient.frame[:] = self._projection * scale
        # The symmetric root is unique, so an index can tell from it how far the distance has moved.
        rest = np.sqrt((stretches - stretches[-1]) * (stretches + stretches[-1]))
        return build_distance(encoding, units, gains, directions.T * rest @ directions * scale)

    def step(self, samples: int) -> bool:
        """Move along the gradient so far, if there is anything to learn. Returns whether it did."""
        sums, squares, features = self.gradient.sums, self.gradient.squares, len(self._log_gains)
        if samples < _MIN_SAMPLES or features == 1 or self._encoding.cosine:
            return False
        # Once neighbors all agree on a feature its gradient is tiny, yet can have a high z-score.
        # Such a gain has stopped mattering, and must not go on growing.
        heavy = np.flatnonzero((self._log_gains > 0) & (sums[:features] > 0))
        squares[heavy] += _SATURATION * squares[:features].mean()
        scores = np.clip(sums / np.sqrt(squares + _NEGLIGIBLE), -_MAX_SCORE, _MAX_SCORE)
        sums[:] = squares[:] = 0.0
        self._steps += 1
        rate = _LEAST_STEP + _FIRST_STEP / (1 + self._steps / _SETTLING_STEPS)
        logs = self._log_gains + rate * scores[:features]
        size = len(self._numbers)
        if size:
            moves, axes = np.linalg.eigh(rate * scores[features:].reshape(size, size))
            moved = axes * np.exp(moves) @ axes.T @ self._projection
            _, stretches, directions = np.linalg.svd(moved)
            logs[self._numbers] = np.log(stretches)
        logs *= 1 - rate * _PULL
        # Only ratios matter. Holding the whole steady keeps support comparable over time.
        logs -= np.log(np.mean(np.exp(2 * logs))) / 2
        self._log_gains = np.maximum(logs, -_MAX_LOG_GAIN)
        if size:
            self._projection = directions.T * np.exp(self._log_gains[self._numbers]) @ directions
        return True

    def state(self) -> dict[str, Any]:
        return {
            "log_gains": self._log_gains,
            "projection": self._projection,
            "steps": self._steps,
            "sums": self.gradient.sums.copy(),
            "squares": self.gradient.squares.copy(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._log_gains, self._projection = (
            np.array(state["log_gains"]),
            np.array(state["projection"]),
        )
        self._steps = state["steps"]
        self.gradient.sums[:], self.gradient.squares[:] = state["sums"], state["squares"]


class Neighborhood(NamedTuple):
    """A point, and its neighbors in one horizon or in each."""

    scalars: Array
    vector: Array
    seqs: Array


@spliced
def soft_vote_slopes(distances: Array, merits: Array, slopes: Array) -> bool:
    """Write the slope of the soft vote's merit by each squared distance. False if it has none.

    `merits` says how much more of each neighbor's vote would have helped, and is NaN for one that
    has no label. The vote's softness follows the distances, so scaling them all changes nothing.
    """
    count, squares = 0, 0.0
    for place in range(len(merits)):
        if merits[place] == merits[place]:
            count += 1
            squares += distances[place] * distances[place]
    if count < 2 or not 0 < squares < np.inf:
        return False
    softness, total, mean, common = _SOFTNESS * squares / count, 0.0, 0.0, 0.0
    for place in range(len(merits)):
        if merits[place] == merits[place]:
            slopes[place] = weight = math.exp(-distances[place] * distances[place] / softness)
            total += weight
            mean += weight * merits[place]
    for place in range(len(merits)):
        if merits[place] == merits[place]:
            slopes[place] *= (mean / total - merits[place]) / (total * softness)
            common += slopes[place] * distances[place] * distances[place] / squares
    for place in range(len(merits)):
        slopes[place] = slopes[place] - common if merits[place] == merits[place] else np.nan
    return True


@spliced
def _add_gradient(
    gradient: DistanceGradient,
    metric: DistanceParams,
    samples: WindowColumns,
    around: Neighborhood,
    slopes: Array,
) -> None:
    """Add each neighbor's slope times its squared differences, and times its projected products."""
    columns, out, size = metric.columns, gradient.latest, len(gradient.frame)
    flat_sums, alongs = gradient.flat_sums, gradient.alongs
    fill(flat_sums, 0.0)
    for place, slope in enumerate(slopes):
        if slope != slope:
            continue
        row = around.seqs[place] - samples.base
        first, second = around.scalars, samples.scalars[row]
        for at in range(0, metric.flat, FLOAT64_LANES):
            parts = flat_differences(columns, at, metric.flat, first, second)
            store(flat_sums, at, load(flat_sums, at, FLOAT64_LANES) + parts * parts * slope)
        for column in range(metric.flat, len(first), 3):
            part = arc_difference(columns, column, first, second)
            out[int(columns[FEATURE, column])] += slope * part * part
        for vector in metric.long_vectors:
            part = vector_difference(vector, metric.power, around.vector, samples.vectors[row])
            out[vector.feature] += slope * part * part
        for axis in range(size):
            alongs[axis] = projected_difference(gradient.frame[axis], first, second)
        for axis in range(size):
            along, products = slope * alongs[axis], out[len(out) - (size - axis) * size :]
            for other in range(size):
                products[other] += along * alongs[other]
    for column in range(metric.flat):
        out[np.uint64(columns[FEATURE, column])] += flat_sums[column]


@spliced
def _list_merits(forecast: Forecast, labels: Array, merits: Array) -> None:
    item, spread = forecast.item, forecast.then.spread
    for place, label in enumerate(labels):
        merits[place] = label
        if label == label:
            column = int(label) if item.is_class else 0
            vote = forecast.columns[column].vote
            merits[place] = residual_of(item, column, vote, spread)
            merits[place] *= 1.0 if item.is_class else in_spreads(label - vote, spread)


@helper
def update(
    gradient: DistanceGradient,
    metric: DistanceParams,
    samples: WindowColumns,
    around: Neighborhood,
    forecast: Forecast,
) -> None:
    """Add the gradient at a few horizons, evenly spaced by their share of the vote.

    Drawn at random, they would make every later gain depend on whether one record had come.
    """
    k, mark = forecast.labels.shape[1], 0.5 / _DRAWS
    merits, slopes = scratch(np.float64, k), scratch(np.float64, k)
    fill(gradient.latest, 0.0)
    for horizon in range(len(forecast.labels)):
        mark -= forecast.item.horizon_shares[horizon]
        if mark < 0:
            mark %= 1 / _DRAWS
            _list_merits(forecast, forecast.labels[horizon], merits)
            if soft_vote_slopes(forecast.distances[horizon], merits, slopes):
                within = Neighborhood(around.scalars, around.vector, around.seqs[horizon])
                _add_gradient(gradient, metric, samples, within, slopes)
    for at, latest in enumerate(gradient.latest):
        gradient.sums[at] += latest
        gradient.squares[at] += latest * latest
