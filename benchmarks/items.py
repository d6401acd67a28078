"""What following an item costs: each kind of event beside a query, and a million open items.

    python -m benchmarks.items DATA [events memory]

`events` plays the flights' event log, and then times a further stretch of it with and without
each kind of event. `memory` opens a million flights with `[watch]`, in a process of its own.
"""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from benchmarks.common import BATCH, arguments, one_core, show
from benchmarks.events import LOGS
from stream_knn.backtest.timeline import Timeline
from stream_knn.batch import ASK, DRY_QUERY, QUERY, UPDATE, Batch
from stream_knn.config import load_config
from stream_knn.engine import Engine
from stream_knn.warm_up import warm_up

PLAYED = 150_000  # events
TIMED = 40_000
ROUNDS = 3
MILLION = 1_000_000


def flight_log(data):
    config = load_config(LOGS["flights"] | {"watch": {}})
    warm_up(lambda: None, config)
    timeline = Timeline(config, Path(data, "events", "flights.csv.gz"), lambda rows: None)
    return config, Batch.concatenate([each.batch for each in timeline])


def play(engine, batch, build=False):
    answered = 0
    for at in range(0, len(batch), BATCH):
        for part in engine.process_in_parts(batch.take(slice(at, at + BATCH))):
            answered += len(part.to_list() if build else part)
    return answered


def opened_at(flights, rows, now):
    queries = flights.take(rows)
    queries.starts += (now - queries.time)[:, None]
    queries.time[:] = now
    return queries


def events(data):
    """Each cost is a difference between two plays of one stretch: with, and without, that kind."""
    config, log = flight_log(data)
    plain = load_config(LOGS["flights"])
    play(warm := Engine(config), log.take(slice(PLAYED)))
    state, stretch = warm.state(), log.take(slice(PLAYED, PLAYED + TIMED))
    stretch = stretch.take(np.flatnonzero(stretch.roles != ASK))
    bare = stretch.take(np.flatnonzero(stretch.roles != UPDATE))
    twice = bare.take(np.repeat(np.arange(len(bare)), 1 + (bare.roles == QUERY)))
    quotes = np.flatnonzero(twice.roles == QUERY)[::2]
    twice.roles[quotes] = DRY_QUERY
    plays = {
        "bare": (plain, bare),
        "query": (plain, twice),
        "update": (plain, stretch),
        "ask": (plain, log.take(slice(PLAYED, PLAYED + TIMED))),
        "timer": (config, stretch),
    }
    baselines, rows = {"query": "bare", "update": "bare", "ask": "update", "timer": "update"}, []
    for build in (False, True):
        seconds, answers = dict.fromkeys(plays, np.inf), {}
        for name, (settings, batch) in list(plays.items()) * ROUNDS:
            engine, start = Engine.from_state(settings, state), time.process_time()
            with one_core():
                answers[name] = play(engine, batch, build)
            seconds[name] = min(seconds[name], time.process_time() - start)
        query, *others = (
            1e6 * (seconds[name] - seconds[base]) / (answers[name] - answers[base])
            for name, base in baselines.items()
        )
        shares = [f"{each:.0f} ({each / query:.2f})" for each in others]
        rows.append(["`Prediction` objects" if build else "columns", f"{query:.0f}", *shares])
    show("CPU microseconds an answer (share of a query's)", ["", *baselines], rows)


def _open_a_million(data):
    config, log = flight_log(data)
    play(engine := Engine(config), log.take(slice(PLAYED)))
    flights = log.take(PLAYED + np.flatnonzero(log.roles[PLAYED:] == QUERY))
    now = flights.time[0]
    before = psutil.Process().memory_info().rss
    for start in range(0, MILLION, BATCH):
        rows = np.arange(start, min(start + BATCH, MILLION))
        queries = opened_at(flights, rows % len(flights), now)
        queries.ids[:] = [f"flight-{row}" for row in rows.tolist()]
        play(engine, queries)
    held = psutil.Process().memory_info().rss
    peak = max(held, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    return engine.stats().waiting, held - before, peak - before


def memory(data):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        items, held, peak = pool.submit(_open_a_million, data).result()
    show(
        "Memory",
        ["open items", "MB more", "MB more at the peak"],
        [[f"{items:,}", f"{held / 1e6:.0f}", f"{peak / 1e6:.0f}"]],
    )


PARTS = {"events": events, "memory": memory}

if __name__ == "__main__":
    folder, parts = arguments(__doc__, PARTS)
    for part in parts:
        PARTS[part](folder)
