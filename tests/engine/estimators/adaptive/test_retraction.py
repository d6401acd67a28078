"""A label that is corrected or forgotten leaves no mark on later answers. The data is synthetic."""

import numpy as np
import pytest

from stream_knn.batch import FORGET, OUTCOME, QUERY, Batch
from stream_knn.engine import Engine
from tests.streams import configure, events, prequential, queries, samples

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

    assert engine.stats().corrected > 2 * 1440 // one_in * 0.9  # the first two nights'
    assert max(each.targets["late"].probabilities["1"] for each in answers) < 0.05


@pytest.mark.parametrize("wrong", ["flipped", "junk"])
def test_a_thousand_wrong_classes_can_be_corrected(wrong):
    config, points = configure(1), np.random.default_rng(2).normal(size=4000)
    right = np.where(points > 0, "up", "down")
    mistakes = {
        "flipped": np.where(points[3000:] > 0, "down", "up"),
        "junk": [f"junk-{number % 500}" for number in range(1000)],
    }
    engine = Engine(config)
    engine.process(samples(config, points, [*right[:3000], *mistakes[wrong]]))
    engine.process(samples(config, points[3000:], right[3000:], ids=range(3000, 4000)))
    answers = engine.process(prequential(config, points[:200] * 1.01, right[:200])).to_list()
    assert np.mean([each.targets["y"].value for each in answers] == right[:200]) > 0.95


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


@pytest.mark.parametrize("adaptive", [True, False], ids=["adaptive", "textbook"])
def test_intervals_are_as_narrow_as_before_once_wrong_labels_are_corrected(adaptive):
    rng, config = np.random.default_rng(1), configure(1, {"y": "number"}, adaptive=adaptive)
    km = rng.uniform(0, 1000, 1700)
    days, widths = 2 + km / 250 + rng.exponential(size=1700), []
    for factor in (1, 86400):
        engine = Engine(config)
        engine.process(samples(config, km[:1000], np.append(days[:800], factor * days[800:1000])))
        engine.process(samples(config, km[800:1000], days[800:1000], ids=range(800, 1000)))
        later = prequential(config, km, days).take(slice(2000, None))
        widths.append(np.ptp(engine.process(later).targets["y"].interval, axis=1).mean())
    assert widths[1] < 1.25 * widths[0]
