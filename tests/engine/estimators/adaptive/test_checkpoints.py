"""A late label is evaluated by a state that knew nothing learned after its query."""

import numpy as np

from stream_knn.engine.estimators.adaptive import checkpoints
from tests.engine.estimators.adaptive.forecasts import (
    run,
)


def test_the_state_as_of_a_query_is_never_newer_and_never_much_older():
    rng, rings, samples = np.random.default_rng(0), checkpoints.Rings.new()[0], 12_000
    learned = np.zeros((checkpoints.checkpoints_for(samples), 1), np.int64)
    for seq in range(samples):
        run(checkpoints.save_before, rings, (learned,), seq)
        learned[checkpoints.NOW] = seq + 1
        stop = rng.integers(seq + 2)
        known = learned[run(checkpoints.checkpoint_as_of, rings, stop)].item()
        assert 0 <= stop - known <= max(16, (seq - stop) * 0.6)
