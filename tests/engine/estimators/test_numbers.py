"""A number's value, interval and record, on synthetic streams with late, flat or wild labels."""

import numpy as np
import pytest

from stream_knn.batch import OUTCOME, QUERY, SAMPLE
from stream_knn.engine import Engine
from tests.streams import configure, events, prequential

HOUR, DAY = 3600.0, 86400.0
BOTH_MODELS = pytest.mark.parametrize("adaptive", [True, False], ids=["adaptive", "textbook"])


def in_event_order(config, points, label_role, labels, times, label_times, starts=np.nan):
    rows, roles = np.tile(np.arange(len(points)), 2), np.repeat([QUERY, label_role], len(points))
    moments = np.concatenate([times, label_times])
    labels = [each[rows] for each in labels]
    batch = events(
        config, roles, points[rows], *labels, ids=rows, time=times[rows], label_time=moments
    )
    batch.starts[:] = np.broadcast_to(starts, (len(points), len(labels)))[rows]
    return batch.take(np.argsort(moments, kind="stable"))


def run(points, labels, **model):
    engine = Engine(config := configure(points.shape[1], {"y": "number"}, **model))
    return engine, engine.process(prequential(config, points, labels)).targets["y"]


def assert_within_reach(columns, labels):
    """Of the labels before each answer, where each label directly follows its own query."""
    lowest, highest = np.minimum.accumulate(labels)[:-1], np.maximum.accumulate(labels)[:-1]
    assert np.isfinite(columns.value[1:]).all()
    for figures in (columns.value[1:], *columns.interval[1:].T):
        assert not (figures < lowest - (highest - lowest)).any()
        assert not (figures > highest + (highest - lowest)).any()


@BOTH_MODELS
@pytest.mark.parametrize("whole_days", [False, True])
def test_late_labels_give_sane_values_and_intervals_from_the_first_row(adaptive, whole_days):
    rng = np.random.default_rng(0)
    km, times = rng.uniform(10, 1000, (2000, 1)), HOUR * np.arange(2000)
    days = 2 + km[:, 0] / 250 + rng.exponential(size=2000)
    days = np.round(days) if whole_days else days
    config = configure(1, {"y": "number"}, adaptive=adaptive)
    batch = in_event_order(config, km, SAMPLE, [days], times, times + DAY * days)
    columns = Engine(config).process(batch).targets["y"]
    low, high = columns.interval[300:].T
    errors, least = np.abs(columns.value - days), np.abs(2 + km[:, 0] / 250 + np.log(2) - days)
    assert np.nanmax(errors) < days.max()
    assert errors[300:].mean() < (1.1 if adaptive else 1.25) * least[300:].mean()
    assert np.nanmin(columns.interval) >= 0 and np.nanmax(columns.interval) < 1.5 * days.max()
    assert np.median(high - low) < 4.5  # the noise alone needs 3
    assert ((low <= days[300:]) & (days[300:] <= high)).mean() == pytest.approx(0.9, abs=0.04)


def test_an_order_that_is_overdue_before_any_other_label_changes_little():
    rng = np.random.default_rng(1)
    km, times = rng.uniform(10, 1000, (1501, 1)), 8 * HOUR * np.arange(1501)
    days = 1 + km[:, 0] / 250 + rng.exponential(size=1501)
    times[0], days[0] = -12 * DAY, 31
    duration = {"kind": "duration", "from": "a", "to": "b", "unit": "d"}
    config, errors = configure(1, {"late": "deadline", "days": duration}), []
    for first in (0, 1):
        begun, ended = times[first:], (times + DAY * days)[first:]
        starts = np.c_[begun + 8 * DAY, begun]
        batch = in_event_order(config, km[first:], OUTCOME, [ended, ended], begun, ended, starts)
        value = (engine := Engine(config)).process(batch).targets["days"].value
        errors.append(np.abs(value - days[first:])[-1350:].mean())
        assert engine.stats().untuned == 0
    assert errors[0] == pytest.approx(errors[1], rel=0.02)


def test_a_window_that_is_bounded_by_age_still_tunes_on_late_labels():
    points, times = np.random.default_rng(2).normal(size=(3000, 1)), HOUR * np.arange(3000)
    config = configure(1, {"y": "number"}, {"max_age": "500h"})
    batch = in_event_order(config, points, SAMPLE, [points[:, 0]], times, times + 50 * HOUR)
    (engine := Engine(config)).process(batch)
    assert engine.stats().untuned == 0


@BOTH_MODELS
@pytest.mark.parametrize("odd", [1e-200, 5e-324, 1e29, -1e29])
@pytest.mark.parametrize("place", [0, 3, 50])
def test_one_odd_label_among_zeros_leaves_every_figure_finite_and_near(adaptive, odd, place):
    points = np.random.default_rng(3).normal(size=(700, 2))
    labels = np.where(np.arange(700) < 100, 0.0, points[:, 0])
    labels[place] = odd
    engine, columns = run(points, labels, adaptive=adaptive)
    assert_within_reach(columns, labels)
    assert np.median(np.abs(columns.value - labels)[400:]) < 0.2
    assert engine.stats().quality["y"].loss < 10


@pytest.mark.parametrize("before", [0.0, 1e-9, 1e9])
def test_a_long_run_in_another_unit_is_left_behind_as_soon_as_one_of_noise(before):
    rng = np.random.default_rng(4)
    points, noise = rng.normal(size=(5600, 2)), rng.normal(size=5600)
    labels, is_old = 5 + 2 * points[:, 0] + noise / 5, np.arange(5600) < 5000
    changed, noisy = (
        np.abs(run(points, np.where(is_old, old * noise, labels))[1].value - labels)[5300:].mean()
        for old in (before, 0.1)
    )
    assert changed < 1.1 * noisy


@BOTH_MODELS
@pytest.mark.parametrize("place", [0, 5, 1000])
def test_one_wild_label_leaves_the_loss_metrics_alone(adaptive, place):
    points = np.random.default_rng(5).normal(size=(1500, 2))
    labels = points[:, 0] + points[:, 1] ** 2
    clean, wild = (
        run(points, each, adaptive=adaptive)[0].stats().quality["y"]
        for each in (labels, np.where(np.arange(1500) == place, 1e29, labels))
    )
    assert wild.baseline_loss < 1.2 * clean.baseline_loss
    # Some answers really are far off: the first few, and the textbook model's near that label.
    assert wild.loss < (0.5 if adaptive else 10) * clean.baseline_loss


@pytest.mark.parametrize("count", [1, 3])
def test_wild_labels_sway_no_other_answer(count):
    rng = np.random.default_rng(6)
    points = rng.normal(size=(2000, 2))
    labels = points[:, 0] + rng.normal(size=2000) / 5
    spoiled = labels.copy()
    spoiled[1000 : 1000 + count] = 1e29
    columns = run(points, spoiled)[1]
    assert np.abs(columns.value - labels)[500:].max() < 2
    assert np.abs(columns.interval[500:]).max() < 10


@BOTH_MODELS
def test_a_constant_is_predicted_exactly(adaptive):
    columns = run(
        np.random.default_rng(7).normal(size=(300, 1)), np.full(300, 0.1), adaptive=adaptive
    )[1]
    assert set(columns.value[1:]) | set(columns.interval[30:].ravel()) == {0.1}


@BOTH_MODELS
def test_rare_large_labels_count_in_the_loss(adaptive):
    rng = np.random.default_rng(8)
    labels = 1000.0 * (rng.random(1000) < 0.03)
    engine, columns = run(rng.normal(size=(1000, 1)), labels, adaptive=adaptive)
    true_loss = np.abs(columns.value - labels)[1:].mean()
    assert engine.stats().quality["y"].loss == pytest.approx(true_loss, rel=0.2)


def test_late_labels_do_not_make_the_model_worse_than_plain_neighbors():
    points, times = np.random.default_rng(9).normal(size=(2500, 1)), HOUR * np.arange(2500)
    labels, errors = np.sin(4 * points[:, 0]), []
    for adaptive in (True, False):
        config = configure(1, {"y": "number"}, adaptive=adaptive)
        batch = in_event_order(config, points, SAMPLE, [labels], times, times + 400 * HOUR)
        errors.append(
            np.abs(Engine(config).process(batch).targets["y"].value - labels)[1000:].mean()
        )
    assert errors[0] < errors[1] + 0.005


def test_a_small_pocket_of_very_large_labels_is_predicted():
    rng = np.random.default_rng(10)
    points = rng.normal(size=(6000, 2))
    labels = 1e4 * (points[:, 0] > 2.2) + rng.normal(size=6000)
    values = [run(points, labels, adaptive=adaptive)[1].value for adaptive in (True, False)]
    adaptive_error, textbook_error = np.abs(np.array(values) - labels)[:, 500:].mean(axis=1)
    assert adaptive_error < textbook_error


@pytest.mark.parametrize("delay", [0, 100 * HOUR])
def test_the_small_items_of_a_long_tail_get_values_of_their_own_size(delay):
    rng = np.random.default_rng(11)
    km, times = rng.uniform(0, 2000, (3000, 1)), HOUR * np.arange(3000)
    usual = np.exp(km[:, 0] / 200)
    config, labels = configure(1, {"y": "number"}), usual * rng.lognormal(0, 0.1, 3000)
    batch = in_event_order(config, km, SAMPLE, [labels], times, times + delay)
    ratios = (Engine(config).process(batch).targets["y"].value / usual)[1000:][km[1000:, 0] < 400]
    assert ratios.min() > 1 / 4 and np.median(np.abs(np.log(ratios))) < np.log(1.5)


def test_no_value_of_a_noisy_long_tail_is_a_small_fraction_of_its_median():
    rng = np.random.default_rng(0)
    points, times = rng.random((2500, 1)), HOUR * np.arange(2500)
    medians, config = 10 * np.exp(6 * points[:, 0]), configure(1, {"y": "number"})
    labels, delays = medians * rng.lognormal(size=2500), rng.exponential(10 * DAY, 2500)
    batch = in_event_order(config, points, SAMPLE, [labels], times, times + delays)
    assert (Engine(config).process(batch).targets["y"].value / medians)[700:].min() > 1 / 5
