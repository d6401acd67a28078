"""What holds for every answer and alert on a messy stream, however it is batched or restarted."""

import functools

import numpy as np
import pandas as pd
import pytest

from stream_knn.engine import Engine
from stream_knn.state.snapshot import read_snapshot, write_snapshot
from tests.engine.lives import (
    DAY,
    DAYS,
    alerts_of,
    answers_of,
    life_config,
    log_of,
    messy_log,
    orders,
    to_batch,
)
from tests.streams import state_bytes

TARGETS = {"late": "deadline", "very_late": {"kind": "deadline", "grace": "1d"}, "days": DAYS}
SETTINGS = {
    "adaptive": {},
    "textbook": {"model": {"adaptive": False, "k": 20, "weights": "distance"}},
    "keys": {"fields": {"key": "key"}},
    "small": {"window": {"size": 300, "max_age": "6d"}, "join": {"size": 250, "max_age": "3d"}},
}
CASES = pytest.mark.parametrize("case", SETTINGS)


@functools.cache
def run(case):
    config = life_config(targets=TARGETS, watch={}, **SETTINGS[case])
    log, engine = messy_log(1500), Engine(config)
    batch = to_batch(config, log)
    return config, log, batch, engine.process(batch), engine


@CASES
def test_batches_and_restarts_change_no_prediction_or_alert(case, tmp_path):
    config, _, batch, expected, whole = run(case)
    edges = np.cumsum(np.random.default_rng(0).choice([1, 2, 7, 300], 200))
    edges = [0, *edges[edges < len(batch)].tolist(), len(batch)]
    engine, answers, alerts = Engine(config), [], []
    for at, span in enumerate(map(slice, edges, edges[1:], strict=False)):
        got = engine.process(batch.take(span), lend=at % 2 == 0)
        answers, alerts = answers + got.to_list(), alerts + got.alerts.to_list()
        if at % 9 == 0:
            write_snapshot(tmp_path / "state", engine.state())
            engine = Engine.from_state(config, read_snapshot(tmp_path / "state"))
    assert answers == expected.to_list()
    assert alerts == expected.alerts.to_list()
    assert engine.stats() == whole.stats()


@CASES
def test_asks_change_nothing(case):
    config, log, batch, expected, whole = run(case)
    engine = Engine(config)
    got = engine.process(batch.take(np.flatnonzero(log.status != "check")))
    assert got.to_list() == [each for each in expected.to_list() if each.trigger != "ask"]
    assert (got.alerts.to_list(), engine.stats()) == (expected.alerts.to_list(), whole.stats())


@CASES
def test_the_risk_and_the_eta_are_of_one_distribution_that_lies_ahead(case):
    predictions = run(case)[3]
    late, very_late = answers_of(predictions), answers_of(predictions, "very_late")
    known = late.p50.notna()
    assert known[late.time > 5 * DAY].mean() > 0.98
    for answers in (late[known], very_late[known]):
        assert (np.diff(answers[["time", "p10", "p50", "p90"]], axis=1) >= 0).all()
        assert (answers.risk[answers.due <= answers.time] == 1).all()
        for eta, level in ((answers.p10, 0.9), (answers.p50, 0.5), (answers.p90, 0.1)):
            is_clear = ((answers.risk - level).abs() > 1e-6) & ((eta - answers.due).abs() > 1)
            assert ((eta > answers.due) == (answers.risk > level))[is_clear].all()
    assert (very_late.risk <= late.risk + 1e-9)[known].all()
    first = (late.trigger == "query") & (late.revision == 0) & known
    days = predictions.targets["days"].value
    np.testing.assert_allclose(days[first], (late.p50 - late.time)[first] / DAY)


@CASES
def test_revisions_rise_and_alerts_keep_a_table_of_the_items_at_risk(case):
    *_, predictions, engine = run(case)
    answers, alerts, stats = answers_of(predictions), alerts_of(predictions), engine.stats()
    steps = answers.groupby("id").revision.diff()
    assert (steps[answers.trigger == "timer"] > 0).all()
    assert (alerts.groupby("id").revision.diff().dropna() > 0).all()
    before = alerts.groupby("id").change.shift().fillna("recovered")
    assert (before != alerts.change).all()
    assert before[alerts.change.isin(["closed", "recovered"])].isin(["at_risk", "overdue"]).all()
    assert (alerts.risk[(alerts.change == "at_risk") & (before != "overdue")] >= 0.5).all()
    assert (alerts.risk[alerts.change == "recovered"] < 0.25).all()
    assert set(alerts.change) == {"at_risk", "recovered", "overdue", "closed"}
    table = alerts.groupby("id").change.last()
    assert (table == "at_risk").sum() == stats.at_risk
    assert (table == "overdue").sum() >= stats.past_due


def test_watching_changes_no_query_or_update_that_comes_in_order():
    def answers(watch):
        config = life_config(watch=watch)
        found = answers_of(Engine(config).process(to_batch(config, log_of(orders(900)))))
        return found[found.trigger != "timer"].drop(columns="revision").reset_index(drop=True)

    pd.testing.assert_frame_equal(answers({}), answers(None))


def test_each_key_is_answered_from_its_own_items():
    _, log, _, predictions, _ = run("keys")
    keys = log.dropna(subset="key").set_index("id").key.to_dict()
    for each in predictions.to_list()[::7]:
        assert {keys[id] for id in each.neighbors.ids} <= {keys[each.id]}


@CASES
def test_a_forgotten_item_leaves_the_answers_and_the_state(case):
    config = life_config(targets=TARGETS, watch={}, **SETTINGS[case])
    table = orders(300, gap=DAY / 10).assign(key="north", erased=np.nan)
    table.loc[[280, 295], ["id", "km"]] = [["secret one", 432.10987], ["secret two", 678.90123]]
    log, engine = log_of(table), Engine(config)
    now = table.created.iloc[-1]
    engine.process(to_batch(config, log[log.time <= now]))
    traces = [
        b"secret one",
        b"secret two",
        *(each.tobytes() for each in table.km[[280, 295]].to_numpy()),
    ]
    assert all(each in state_bytes(engine) for each in traces)
    engine.process(
        to_batch(config, table.loc[[280, 295], ["id"]].assign(status="erased", time=now))
    )
    assert not any(each in state_bytes(engine) for each in traces)
    later = engine.process(to_batch(config, log[log.time > now])).to_list()
    assert not any("secret" in id for each in later for id in (each.id, *each.neighbors.ids))


@pytest.mark.parametrize(
    "change",
    [
        {"targets": {"days": DAYS, "late": "deadline"}},
        {"model": {"adaptive": False, "k": 30}},
        {"window": {"size": 1000}},
        {"watch": {}},
        {"fields": {"status": "status"}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_changed_config_keeps_the_open_items_and_their_curves(change):
    before = {"targets": {"late": "deadline", "days": DAYS}, "fields": {"status": None}}
    old, new = life_config(**before), life_config(**before | change)
    table = orders(1200)
    table.loc[400, "delivered"] = np.nan
    log, engine, now = log_of(table), Engine(old), table.created.iloc[-1]
    engine.process(to_batch(old, log[log.time <= now]))
    asked = table[~(table.delivered <= now)][["id"]].assign(status="check", time=now)
    expected = answers_of(engine.process(to_batch(old, asked)))
    got = answers_of(Engine.from_state(new, engine.state()).process(to_batch(new, asked)))
    assert got.id.tolist() == asked.id.tolist() and got.risk.iloc[0] == 1
    ends = table.delivered[asked.index].to_numpy()
    assert (got.p50 - ends).abs().mean() < 1.25 * (expected.p50 - ends).abs().mean()
