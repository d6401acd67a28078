"""The adaptive curves on synthetic orders, whose true risks are known."""

import numpy as np
import pytest
from scipy.stats import lognorm

from stream_knn.engine import Engine
from tests.engine.lives import (
    DAY,
    HOUR,
    NAMES,
    alerts_of,
    answers_of,
    life_config,
    log_of,
    orders,
    to_batch,
)


def play(table, **tables):
    config, log = life_config(**tables), log_of(table)
    engine = Engine(config)
    predictions = engine.process(to_batch(config, log[log.time <= table.created.max()]))
    answers = answers_of(predictions).merge(table.drop(columns="due"), on="id")
    disruptions = [each for each in engine.take_drift_events(NAMES) if each.stage is not None]
    return answers, alerts_of(predictions), disruptions


def test_a_shipped_order_gets_about_its_true_risk_for_how_long_it_has_been_on_its_way():
    answers, _, disruptions = play(orders(3000, promise=3.5 * DAY), watch={})
    answers = answers[(answers.created > 12 * DAY) & (answers.time < answers.due)]
    for _, stage in answers.groupby("status"):
        assert 0.86 < (stage.delivered <= stage.p90).mean() < 0.94
    shipped = answers[answers.status == "shipped"]
    way = lognorm(0.2, scale=(1.8 + shipped.km / 1000) * DAY)
    truth = way.sf(shipped.due - shipped.shipped) / way.sf(shipped.time - shipped.shipped)
    assert (shipped.risk - truth).abs().mean() < 0.05
    assert abs(shipped.risk.mean() - truth.mean()) < 0.02
    assert not disruptions


@pytest.mark.parametrize("model", [{}, {"adaptive": False, "k": 20}], ids=["adaptive", "textbook"])
def test_an_order_that_is_stuck_before_shipping_still_has_the_whole_way_to_go(model):
    table = orders(1500)
    table.loc[1000, ["packed", "shipped", "delivered"]] = np.nan
    answers, alerts, _ = play(table, watch={}, model=model)
    stuck = answers[(answers.id == "o1000") & (answers.time > answers.created + DAY)]
    assert len(stuck) > 4 and (stuck.p50 - stuck.time > 2 * DAY).all()
    assert stuck.risk[stuck.time > stuck.created + 2 * DAY].min() > 0.8
    assert alerts.change[alerts.id == "o1000"].tolist() == ["at_risk", "overdue"]


def test_from_the_first_order_no_answer_is_absurd():
    answers, alerts, _ = play(orders(600, promise=7 * DAY), watch={})
    known = answers.dropna(subset="p50")
    assert ((known.p50 - known.created) / DAY).between(1.5, 6).all()
    assert answers.risk.max() < 0.5 and alerts.empty


@pytest.mark.parametrize("stages", [["packed", "shipped"], []], ids=["staged", "plain"])
@pytest.mark.parametrize("gap", [HOUR / 8, HOUR])
def test_when_a_carrier_stops_only_its_new_orders_are_at_risk_before_any_is_overdue(gap, stages):
    stop = 30 * DAY
    table = orders(int(36 * DAY / gap), gap=gap, promise=5 * DAY, spread=0.1)
    table["delivered"] = table.delivered.mask((table.carrier == "rail") & (table.delivered > stop))
    answers, _, disruptions = play(table.drop(columns=list({"packed", "shipped"} - {*stages})))
    new = answers[(answers.trigger == "query") & (answers.time > stop)]
    assert new.risk[(new.carrier == "rail") & (new.time > stop + 3 * DAY)].min() > 0.5
    assert new.risk[new.carrier != "rail"].max() < 0.2
    [found] = disruptions
    assert (found.stage, found.features) == ("shipped" if stages else "created", ["carrier"])
    assert found.category == "rail"


def test_a_stop_that_ends_is_one_event_and_leaves_no_absurd_eta():
    table = orders(3500, promise=5 * DAY)
    is_held = (table.carrier == "rail") & table.delivered.between(20 * DAY, 23 * DAY)
    table["delivered"] = table.delivered.mask(is_held, 23 * DAY + table.km * 20)
    answers, _, [found] = play(table, watch={})
    assert found.category == "rail" and (answers.p50 - answers.delivered).max() < 8 * DAY
    after = answers[(answers.trigger == "query") & (answers.time > 24 * DAY)]
    assert after.risk.max() < 0.5


def test_a_carrier_that_slows_is_news_but_one_that_was_always_slow_is_not():
    table = orders(4000, gap=HOUR / 3, promise=9 * DAY)
    is_slow = (table.carrier == "sea") | ((table.carrier == "rail") & (table.shipped > 40 * DAY))
    table["delivered"] += 0.8 * is_slow * (table.delivered - table.shipped)
    assert {each.category for each in play(table)[2]} == {"rail"}


def test_a_warehouse_that_stops_is_named_by_its_stage_and_its_orders_recover():
    table = orders(3000, promise=5 * DAY)
    held = (21.5 * DAY - table.shipped).where(table.shipped.between(20 * DAY, 21.5 * DAY), 0)
    table[["shipped", "delivered"]] = table[["shipped", "delivered"]].add(held, axis=0)
    answers, _, [found] = play(table)
    assert (found.stage, found.features, found.category) == ("packed", [], None)
    first = answers[answers.trigger == "query"]
    usual = first.risk[first.time.between(10 * DAY, 20 * DAY)].mean()
    assert first.risk[first.time.between(21 * DAY, 21.5 * DAY)].mean() > 5 * usual
    assert first.risk[first.time > 26 * DAY].mean() < 0.1


def test_a_carrier_that_rests_each_weekend_is_soon_no_news():
    table = orders(4000, gap=HOUR / 3, promise=7 * DAY)
    is_resting = (table.carrier == "sea") & (table.delivered // DAY % 7 >= 5)
    table["delivered"] = table.delivered + 2 * DAY * is_resting
    answers, _, disruptions = play(table)
    assert len(disruptions) <= 2
    assert answers.risk[(answers.time > 28 * DAY) & (answers.trigger == "query")].max() < 0.3


@pytest.mark.parametrize("model", [{}, {"adaptive": False, "k": 20}], ids=["adaptive", "textbook"])
def test_a_stalled_feed_of_outcomes_raises_no_risk_and_no_alert(model):
    table = orders(3000, promise=6 * DAY)
    table["delivered"] = table.delivered.mask(table.delivered > 20 * DAY)
    answers, alerts, disruptions = play(table, watch={}, model=model)
    stalled = answers[answers.time > 20 * DAY]
    assert set(stalled.trigger) == {"query", "update"} and stalled.risk.mean() < 0.05
    assert not disruptions and not (alerts.time > 20 * DAY).any()


def test_there_is_an_eta_when_every_neighbor_is_overdue():
    table = orders(1500, promise=4 * DAY)
    table["delivered"] = table.delivered.mask(table.carrier == "rail")
    config, log = life_config(model={"adaptive": False, "k": 5}), log_of(table)
    engine, now = Engine(config), table.created.max()
    engine.process(to_batch(config, log[log.time <= now]))
    stuck = table[table.carrier == "rail"].id.iloc[100]
    asked = engine.process(to_batch(config, [{"id": stuck, "status": "check", "time": now}]))
    [answer] = answers_of(asked).itertuples()
    assert asked.to_list()[0].neighbors.labels["late"] == ["1"] * 5
    assert answer.risk == 1 and now < answer.p10 < answer.p50 < answer.p90 < now + 60 * DAY


def test_more_open_items_than_the_window_holds_still_give_a_curve():
    table = orders(9000, gap=100.0, promise=3.5 * DAY).drop(columns=["packed", "shipped"])
    answers, *_ = play(table, window={"size": 1000})
    last = answers[answers.time > 8 * DAY]
    assert abs(last.risk.mean() - (last.delivered > last.due).mean()) < 0.05
    assert np.median(np.abs(last.p50 - last.delivered)) < 0.45 * DAY
