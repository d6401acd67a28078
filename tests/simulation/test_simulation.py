"""The short form of the simulation; `benchmarks/simulation.py` runs it with many more seeds."""

import functools

import numpy as np
import pytest

from stream_knn.engine import erasures
from stream_knn.engine.engine import Engine
from tests.simulation.checks import faults_of, play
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
