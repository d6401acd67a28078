"""Intervals, against adaptive conformal inference in plain NumPy."""

import numpy as np
import pytest

from stream_knn.engine.estimators import conformal
from stream_knn.engine.estimators.conformal import Intervals, PointEstimate
from tests.engine.estimators.adaptive.forecasts import run


def test_the_ends_are_quantiles_of_recent_errors_at_a_level_that_follows_the_misses():
    rng, intervals = np.random.default_rng(0), Intervals.new(miss_rate=0.1, level=0.1)[0]
    errors, usual, level, covered = [], 0.0, 0.1, []
    for seen in range(3000):
        center, deviation = rng.normal(), rng.uniform(0.5, 2)
        estimate, miss = PointEstimate(center, deviation), deviation * (rng.exponential() - 1)
        unit = (deviation + (usual if seen else abs(miss))) / 2
        if seen >= 20:
            recent = np.sort(errors[-1000:])
            tail = max(int(level / 2 * (len(recent) + 1)) - 1, 0)
            ends = center + unit * recent[[tail, -1 - tail]]
            assert run(conformal.predict, intervals["band"], estimate) == pytest.approx(ends)
            covered.append(ends[0] <= center + miss <= ends[1])
            level += (0.1 - (not covered[-1])) / 400
        run(conformal.update, intervals, intervals["band"], estimate, center + miss, 150.0, 100.0)
        errors.append(miss / unit)
        usual += (abs(miss) - usual) / min(seen + 1, 100)
    assert np.mean(covered) == pytest.approx(0.9, abs=0.01)
