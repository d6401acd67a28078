"""A label that is corrected or forgotten leaves no mark on later answers. The data is synthetic."""

import numpy as np
import pytest

from stream_knn.batch import FORGET, OUTCOME, QUERY, Batch
from stream_knn.engine import Engine
from tests.streams import configure, events, queries, samples

MINUTE, DAY = 60.0, 86400.0


@pytest.mark.parametrize("one_in", [5, 2])
def test_a_carrier_that_reports_once_a_night_does_not_raise_the_risk(one_in):
    config, numbers = configure(1, {"late": "deadline"}), np.arange(5 * 1440)
    km, times = np.random.default_rng(0).random(len(numbers)), MINUTE * numbers
    ends = times + 10 * MINUTE
    reported = np.where(numbers % one_in, ends, (times // DAY + 1) * DAY + 15 * MINUTE)
    parts = [
        events(config, role, km, ends, time=times, label_time=ends) for role in (QUERY, OUTCOME)
    ]
    batch = Batch.concatenate(parts)
    batch.starts[:, 0] = np.tile(times + 45 * MINUTE, 2)
    engine = Engine(config)
    engine.process(batch.take(np.argsort(np.concatenate([times, reported]), kind="stable")))

    answers = engine.process(queries(config, np.linspace(0, 1, 200))).to_list()

    assert engine.stats().corrected > 1000
    assert max(each.targets["late"].probabilities["1"] for each in answers) < 0.05


@pytest.mark.parametrize(("count", "factor"), [(10, 24), (200, 24), (200, 1000), (40, 86400)])
@pytest.mark.parametrize("is_forgotten", [False, True], ids=["corrected", "forgotten"])
def test_labels_in_the_wrong_unit_can_be_taken_back(count, factor, is_forgotten):
    rng, config = np.random.default_rng(0), configure(1, {"y": "number"})
    km = rng.uniform(0, 2000, 2000 + count)
    days, ids = 2 + km / 250 + rng.normal(0, 0.3, len(km)), range(2000, len(km))
    engine = Engine(config)
    engine.process(samples(config, km, np.append(days[:2000], factor * days[2000:])))
    if is_forgotten:
        engine.process(events(config, FORGET, km[2000:], ids=ids))
    else:
        engine.process(samples(config, km[2000:], days[2000:], ids=ids))

    asked = np.linspace(100, 1900, 50)
    columns = engine.process(queries(config, asked)).targets["y"]

    assert np.abs(columns.value - (2 + asked / 250)).mean() < 0.3
    assert np.ptp(columns.interval, axis=1).mean() < np.ptp(days)
