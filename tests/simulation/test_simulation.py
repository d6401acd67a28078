"""The short form of the simulation; `benchmarks/simulation.py` runs it with many more seeds."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from stream_knn.alert import Eta, spell_time
from stream_knn.batch import ASK, FORGET, QUERY
from stream_knn.engine import erasures
from stream_knn.engine.engine import Engine
from tests.simulation.checks import faults_of, play
from tests.simulation.item_checks import history_faults, timing_faults
from tests.simulation.lives import LIFE
from tests.simulation.scenario import MESS, draw

SEEDS = range(60)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_messy_stream_breaks_no_promise(seed):
    assert faults_of(seed)[0] == []


@functools.cache
def scenarios():
    return [draw(seed) for seed in SEEDS]


def test_the_seeds_have_every_kind_of_mess():
    assert set().union(*(each.mess for each in scenarios())) == set(MESS)


def test_the_seeds_have_every_kind_of_event_with_keys_and_with_restarts():
    for mess in ("keys", "restarts"):
        assert set().union(*(each.life for each in scenarios() if mess in each.mess)) == set(LIFE)


def shortest_with(life):
    having = (each for each in scenarios() if life <= each.life and len(each.truth) > 150)
    return min(having, key=lambda each: len(each.messages))


@functools.cache
def watched_run():
    return play(shortest_with({"watch", "stages", "asks"}))


def test_a_watched_stream_gives_every_trigger_and_every_alert():
    triggers = {"query", "update", "ask", "timer"}
    assert set(watched_run().said) == triggers | {"at_risk", "recovered", "overdue", "closed"}


def faults_found(mess, kind):
    messy = (each for each in scenarios() if mess <= each.mess)
    return any(fault.startswith(kind) for each in messy for fault in play(each).faults)


def test_the_checks_notice_an_engine_that_is_not_told_of_waiting_outcomes(monkeypatch):
    process = Engine.process

    def uninformed(engine, batch, transit):
        return process(engine, batch, transit._replace(awaited_ids=np.empty(0, np.int64)))

    monkeypatch.setattr(Engine, "process", uninformed)
    assert faults_found({"reordering"}, "late")


def test_the_checks_notice_an_engine_that_keeps_no_record_of_erasures(monkeypatch):
    def forgetful(log, count):
        log.restore(erasures.Erasure.new(0), count)

    monkeypatch.setattr(erasures.Erasures, "reserve", forgetful)
    assert faults_found({"tombstones"}, "forgotten")


def test_the_checks_notice_an_engine_that_holds_asks(monkeypatch):
    process = Engine.process_in_parts

    def holding(engine, batch, transit, **options):
        roles = np.where(batch.roles == ASK, QUERY, batch.roles).astype(np.uint8)
        return process(engine, replace(batch, roles=roles), transit, **options)

    monkeypatch.setattr(Engine, "process_in_parts", holding)
    faults = play(shortest_with({"asks"}), replays=True).faults
    assert {"ask", "replay"} <= {each.partition(":")[0] for each in faults}


def test_the_checks_notice_repeats_and_an_item_that_outlives_its_erasure():
    calls = watched_run().calls
    first = next(each for each in calls if each.predictions)
    erasing = replace(first.batch, roles=np.full(len(first.batch), FORGET))
    doubled = [
        each._replace(predictions=each.predictions * 2, alerts=each.alerts * 2) for each in calls
    ]
    faults = history_faults([first._replace(batch=erasing), *doubled], 0.5)
    assert {each.partition(":")[0] for each in faults} == {"alert", "revision", "forgotten"}


@pytest.mark.parametrize(
    ("risk", "due", "eta", "count"),
    [
        (0.3, 160, (110, 150, 190), 0),
        (0.3, 160, (90, 150, 190), 1),
        (0.3, 160, (155, 150, 190), 1),
        (0.7, 160, (110, 150, 190), 1),
        (0.3, 160, (110, 150, 9000), 1),
        (0.95, 90, (110, 150, 190), 1),
        (np.nan, 160, (110, 150, 190), 1),
    ],
    ids=["sound", "past", "unordered", "at odds", "absurd", "overdue", "not a number"],
)
def test_the_checks_notice_a_wrong_risk_or_eta(risk, due, eta, count):
    timing = spell_time(due), Eta(*map(spell_time, eta))
    assert len(list(timing_faults(spell_time(100), risk, *timing, longest=100))) == count
