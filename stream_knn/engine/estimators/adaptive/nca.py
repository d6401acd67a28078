"""The learned distance: a gain for each feature or, as an option, a full projection of the numbers.

This is neighborhood components analysis on a stream. Each label gives the gradient of a soft vote
of its neighbors, in the direction that would have cut the model's error. At a cut, each gain moves
by its gradient's z-score, so that only steady evidence moves it, and is pulled back toward 1.
"""

import math
from typing import Any, Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.features.distance import (
    OWNER,
    WIDE,
    DistanceParams,
    arc_difference,
    flat_differences,
    projected_difference,
    vector_difference,
)
from stream_knn.features.encoding import FeatureEncoding
from stream_knn.index.search_batch import SearchBatch
from stream_knn.jit.compile import helper, inline
from stream_knn.jit.simd import load, store
from stream_knn.window import WindowColumns

# The soft vote fades by e over this share of the neighbors' mean squared distance.
SOFTNESS: Final = 0.3
# Steps start large, to find the features that matter, and settle to the least over a few cuts.
FIRST_STEP = 0.1
LEAST_STEP = 0.02
SETTLING_CUTS = 8
# The z-score that holds a gain at e times the typical one.
PULL = 0.02
# How much of the features' mean gradient energy a heavy gain must overcome to grow; see `step`.
SATURATION = 2.0
MAX_SCORE = 4.0
# Gradients with less energy than this come from answers that are right already, and move nothing.
NEGLIGIBLE = 1e-4
# A gain stays within a factor of e to this power of the typical one, so it can always come back.
MAX_LOG_GAIN = 4.0
# With fewer samples, a single one would sway the first step.
MIN_SAMPLES = 128


class Gradient(NamedTuple):
    sums: Array
    """[2, features + numbers ** 2]: gradients and their squares since the last cut."""
    frame: Array
    """[numbers, numbers]: from differences of numbers to the projected space; empty without it."""


class Metric:
    def __init__(self, layout: FeatureEncoding, projects: bool) -> None:
        self._layout = layout
        self._numbers = layout.owners[: layout.numbers if projects else 0]
        size = len(self._numbers)
        self._log_gains = np.zeros(len(layout.names))
        self._projection = np.eye(size)
        self._steps = 0
        self.gradient = Gradient(np.zeros((2, len(layout.names) + size**2)), np.zeros((size, size)))

    @property
    def weights(self) -> Array:
        """How much a difference in each feature alone counts."""
        weights = np.exp(self._log_gains)
        weights[self._numbers] = np.linalg.norm(self._projection, axis=0)
        return weights

    def split(self, scale: Array) -> tuple[Array, Array]:
        """The gains and directions for `build_geometry`, given each number's own multiplier.

        The part of the projection that is alike in all directions goes into the gains, where the
        exact index can use it to prune.
        """
        gains = np.exp(self._log_gains)
        if not len(self._numbers):
            return gains, np.zeros((0, self._layout.numbers))
        _, stretches, directions = np.linalg.svd(self._projection)
        gains[self._numbers] = stretches[-1]
        self.gradient.frame[:] = self._projection * scale
        # The symmetric root is unique, so an index can tell from it how far the distance has moved.
        rest = np.sqrt((stretches - stretches[-1]) * (stretches + stretches[-1]))
        return gains, directions.T * rest @ directions * scale

    def step(self) -> None:
        sums, features = self.gradient.sums, len(self._log_gains)
        # Once neighbors all agree on a feature its gradient is tiny, yet can have a high z-score.
        # Such a gain has stopped mattering, and must not go on growing.
        heavy = np.flatnonzero((self._log_gains > 0) & (sums[0, :features] > 0))
        sums[1, heavy] += SATURATION * sums[1, :features].mean()
        scores = np.clip(sums[0] / np.sqrt(sums[1] + NEGLIGIBLE), -MAX_SCORE, MAX_SCORE)
        sums[:] = 0.0
        self._steps += 1
        rate = LEAST_STEP + FIRST_STEP / (1 + self._steps / SETTLING_CUTS)
        logs = self._log_gains + rate * scores[:features]
        size = len(self._numbers)
        if size:
            moves, axes = np.linalg.eigh(rate * scores[features:].reshape(size, size))
            moved = axes * np.exp(moves) @ axes.T @ self._projection
            _, stretches, directions = np.linalg.svd(moved)
            logs[self._numbers] = np.log(stretches)
        logs *= 1 - rate * PULL
        # Only ratios matter. Holding the whole steady keeps support comparable over time.
        logs -= np.log(np.mean(np.exp(2 * logs))) / 2
        self._log_gains = np.maximum(logs, -MAX_LOG_GAIN)
        if size:
            self._projection = directions.T * np.exp(self._log_gains[self._numbers]) @ directions

    def state(self) -> list[Any]:
        return [self._log_gains, self._projection, self._steps, self.gradient.sums.copy()]

    def restore(self, state: list[Any]) -> None:
        self._log_gains, self._projection = np.array(state[0]), np.array(state[1])
        self._steps, self.gradient.sums[:] = state[2:]


@inline
def _add_parts(
    geometry: DistanceParams,
    frame: Array,
    probes: SearchBatch,
    probe: int,
    rows: WindowColumns,
    row: int,
    pull: float,
    by_column: Array,
    out: Array,
) -> None:
    """Add `pull` times each squared difference, and each product of projected ones, to `out`.

    Those of the flat columns go to `by_column` instead, whose far end is scratch.
    """
    columns, spans = geometry.columns, geometry.spans
    first, second = probes.scalars[probe], rows.scalars[row]
    for at in range(0, geometry.flat, WIDE):
        parts = flat_differences(columns, at, geometry.flat, first, second)
        store(by_column, at, load(by_column, at, WIDE) + parts * parts * pull)
    for column in range(geometry.flat, len(first), 3):
        part = arc_difference(columns, column, first, second)
        out[int(columns[OWNER, column])] += pull * part * part
    for span in range(spans.shape[1]):
        part = vector_difference(
            spans, span, geometry.power, probes.vectors[probe], rows.vectors[row]
        )
        out[int(spans[OWNER, span])] += pull * part * part
    size = len(frame)
    products, alongs = out[len(out) - size * size :], by_column[len(by_column) - size :]
    for axis in range(size):
        alongs[axis] = projected_difference(frame[axis], first, second)
    for axis in range(size):
        along, row_of_products = pull * alongs[axis], products[axis * size :]
        for other in range(size):
            row_of_products[other] += along * alongs[other]


@helper
def add_gradient(
    geometry: DistanceParams,
    frame: Array,
    rows: WindowColumns,
    probes: SearchBatch,
    probe: int,
    horizon: int,
    merits: Array,
    soft: Array,
    by_column: Array,
    out: Array,
) -> None:
    """Add one neighborhood's gradient to `out`. `soft` and `by_column` are scratch.

    `merits` says how much more of each neighbor's vote would have helped, and is NaN for one that
    has no label. The vote's softness follows the distances, so scaling them all changes nothing.
    """
    seqs, distances = probes.seqs[probe, horizon], probes.distances[probe, horizon]
    count, squares = 0, 0.0
    for place in range(len(merits)):
        if merits[place] == merits[place]:
            count += 1
            squares += distances[place] * distances[place]
    if count < 2 or not 0 < squares < np.inf:
        return
    softness, total, mean = SOFTNESS * squares / count, 0.0, 0.0
    for place in range(len(merits)):
        if merits[place] == merits[place]:
            soft[place] = math.exp(-distances[place] * distances[place] / softness)
            total += soft[place]
            mean += soft[place] * merits[place]
    common, by_column[: geometry.flat] = 0.0, 0.0
    for place in range(len(merits)):
        if merits[place] == merits[place]:
            soft[place] *= (mean / total - merits[place]) / (total * softness)
            common += soft[place] * distances[place] * distances[place] / squares
    for place in range(len(merits)):
        if merits[place] == merits[place]:
            row = seqs[place] - rows.base
            _add_parts(
                geometry, frame, probes, probe, rows, row, soft[place] - common, by_column, out
            )
    for column in range(geometry.flat):
        out[np.uint64(geometry.columns[OWNER, column])] += by_column[column]
