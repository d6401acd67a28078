"""How time and memory grow, what `auto` chooses, and what each feature costs."""

import gc
import multiprocessing
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil

from benchmarks.common import BATCH, cpu_time, feed, mixed, one_core, show
from stream_knn.batch import FORGET, OUTCOME, QUERY, SAMPLE, category_code
from stream_knn.engine import Engine
from stream_knn.index.ann.hnsw import LINKS
from stream_knn.index.ann.index import MAX_GENERATION
from stream_knn.state.snapshot import read_snapshot, write_snapshot
from stream_knn.warm_up import warm_up
from tests.streams import configure, drifting_clusters, events, queries, samples

TEXTBOOK = {"adaptive": False, "k": 10}
TIMED, WARMING = 6144, 2048
CHEAP = 1_500_000  # values in a window: up to here, `auto` times every index


def tabular(rng, rows, size):
    """Columns that are correlated, as a table's are: half as many causes, and a little noise."""
    causes = max(2, size // 2)
    return rng.normal(size=(rows, causes)) @ rng.normal(size=(causes, size)) + 0.1 * rng.normal(
        size=(rows, size)
    )


def independent(rng, rows, size):
    return rng.normal(size=(rows, size))


def vector(size):
    return {"v": {"kind": "vector", "size": size}}


def resident():
    gc.collect()
    return psutil.Process().memory_info().rss


def fill(engine, points, role=SAMPLE):
    for at in range(0, len(points), BATCH):
        part = points[at : at + BATCH]
        ids = range(10**9 + at, 10**9 + at + len(part))
        engine.process(events(engine.config, role, part, (part[:, 0] > 0).astype(int), ids=ids))


def steady(points, window, index):
    """CPU seconds for a sample and a query on a full window, bytes a sample, and the index used.

    All of the points after the window are timed, bar a few that warm up.
    """
    size, start = points.shape[1], window + WARMING
    config = configure(size if size <= 32 else vector(size), window=window, index=index, **TEXTBOOK)
    warming = mixed(config, points[window:start], points[window + 1 : start + 1])
    timed = mixed(config, points[start:-1], points[start + 1 :], 10**6)
    before, engine = resident(), Engine(config)
    with one_core():
        fill(engine, points[:window])
        feed(engine, warming)
        seconds = cpu_time(lambda: feed(engine, timed)) / (len(points) - start)
    return seconds, (resident() - before) / window, engine.stats().index


def _cycle(make, size, window, index):
    """Timed for long enough to take in the merges of segments, or the life of a generation."""
    timed = window // 2 if index == "exact" else min(window // 2, MAX_GENERATION)
    return steady(make(np.random.default_rng(size), window + WARMING + timed, size), window, index)


def apart(function, *given):
    """Call in a fresh process, so that its memory can be told."""
    with multiprocessing.get_context("spawn").Pool(1, warm_up, (str,)) as pool:
        return pool.apply(function, given)


def growth():
    rows = []
    for make, size, index, raw in (
        (tabular, 12, "exact", 8 * 12),
        (drifting_clusters, 128, "auto", 4 * 128),
        (drifting_clusters, 128, "hnsw", 4 * 128),
    ):
        (small, _, _), (large, memory, _) = (
            apart(_cycle, make, size, window, index) for window in (10**5, 10**6)
        )
        links = 4 * (2 * LINKS + 1) * (index == "hnsw")
        raw += sys.getsizeof(str(10**9))
        times = f"{small * 1e6:.0f}", f"{large * 1e6:.0f}", f"{large / small:.1f}x"
        rows.append(
            [
                f"{index}, {size} dimensions",
                *times,
                f"{memory:.0f}",
                f"{(memory - links) / raw:.1f}x",
            ]
        )
    show(
        "Growth",
        ["", "µs at 100,000", "at a million", "ratio", "bytes a sample", "less links, over raw"],
        rows,
    )


def _brief(make, size, window, index):
    return steady(make(np.random.default_rng(size), window + WARMING + TIMED, size), window, index)


def auto():
    """Times can only grow with the window, so an index is left alone once it is the slower."""
    cases = [(tabular, size) for size in (2, 12, 24)] + [(independent, 16)]
    cases += [(drifting_clusters, size) for size in (32, 128, 768)]
    rows, windows = [], (1000, 10_000, 100_000, 10**6)
    for make, size in cases:
        cells, reached = [], {"exact": (0, 0.0), "hnsw": (0, 0.0)}
        for window in windows:
            seconds, _, chosen = _brief(make, size, window, "auto")
            if chosen == "exact":
                reached["exact"] = window, seconds
            for index in reached:
                for each in windows:
                    last, time = reached[index]
                    if last < each <= window and (time < seconds or each * size <= CHEAP):
                        reached[index] = each, _brief(make, size, each, index)[0]
            both = " / ".join(
                f"{'>' * (last < window)}{time * 1e6:.0f}" for last, time in reached.values()
            )
            better = min(time for _, time in reached.values())
            cells.append(f"{both}: {chosen} {seconds * 1e6:.0f} ({seconds / better:.2f}x)")
        rows.append([f"{make.__name__}, {size}", *cells])
        print(rows[-1], file=sys.stderr)
    title = "µs exact / HNSW: what auto chose, its µs, and those over the better"
    show(title, ["", *(f"{window:,}" for window in windows)], rows)


def _waiting_megabytes():
    points = tabular(np.random.default_rng(0), 10**6, 12)
    before, engine = (
        resident(),
        Engine(config := configure(12, {"late": "deadline"}, join={}, **TEXTBOOK)),
    )
    peak = 0
    for at in range(0, len(points), BATCH):
        batch = queries(
            config,
            points[at : at + BATCH],
            ids=range(10**9 + at, 10**9 + min(at + BATCH, len(points))),
        )
        batch.starts[:] = 1.0
        engine.process(batch)
        peak = max(peak, psutil.Process().memory_info().rss - before)
    return engine.stats().waiting, peak / 1e6


def join():
    waiting, megabytes = apart(_waiting_megabytes)
    points, rows = tabular(np.random.default_rng(0), 60_000, 12), []
    items = np.tile(np.arange(len(points)), 2)
    order = np.argsort(items + np.repeat([0, 20_000.5], len(points)))
    labels = (points[items, 0] > 0).astype(int)
    for name, model in (("textbook", TEXTBOOK), ("adaptive", {})):
        seconds = {SAMPLE: [], OUTCOME: []}
        for role, joins in [(SAMPLE, None), (OUTCOME, {})] * 3:
            config = configure(12, join=joins, **model)
            roles = np.repeat([QUERY, role], len(points))
            batch = events(config, roles, points[items], labels, ids=items).take(order)
            with one_core():
                seconds[role].append(cpu_time(lambda: feed(Engine(config), batch)))  # noqa: B023
        rows.append([name, f"{1 - min(seconds[SAMPLE]) / min(seconds[OUTCOME]):.0%}"])
    show(
        f"The join: {waiting:,} waiting queries take {megabytes:.0f} MB",
        ["", "throughput lost"],
        rows,
    )


def _variants(rng, rows):
    """Each changes one thing about eight plain numbers: settings, and what to do to the points."""
    numbers = {f"x{at}": "number" for at in range(6)}
    codes = np.array([category_code(str(each)) for each in range(20)])[
        rng.integers(20, size=(rows, 2))
    ]

    def last_two(columns):
        return lambda points: np.column_stack([points[:, :6], columns])

    cyclic, place = {"kind": "cyclic", "period": 24}, {"kind": "location", "lat": "a", "lon": "b"}
    return {
        "plain": ({}, None),
        **{name: ({"metric": name}, None) for name in ("manhattan", "chebyshev", "cosine")},
        **{f"minkowski {p}": ({"metric": "minkowski", "p": p}, None) for p in (1.5, 3, 2.7)},
        "categories": ({"features": numbers | {"a": "category", "b": "category"}}, last_two(codes)),
        "cycles": (
            {"features": numbers | {"a": cyclic, "b": cyclic}},
            last_two(rng.uniform(0, 24, (rows, 2))),
        ),
        "location": (
            {"features": numbers | {"p": place}},
            last_two(rng.uniform(20, 50, (rows, 2))),
        ),
        "short vector": ({"features": vector(8)}, None),
        "5% missing": (
            {},
            lambda points: np.where(rng.random(points.shape) < 0.05, np.nan, points),
        ),
        "duplicates": ({}, lambda points: points[rng.integers(50, size=rows)]),
        "k = 100": ({"k": 100}, None),
        "join": ({"join": {}}, None),
        "forgetting 1 in 10": ({}, None),
        "10 keys": ({"fields": {"key": "key"}}, None),
        "2,000 keys, 300 samples each": ({"fields": {"key": "key"}}, None),
        "2,000 keys, just begun": ({"fields": {"key": "key"}}, None),
        "adaptive": ({"adaptive": True, "k": None}, None),
        "adaptive, projection": ({"adaptive": True, "k": None, "projection": True}, None),
    }


def features():
    table = {}
    for window in (1000, 50_000):
        rng, rows = np.random.default_rng(0), window + 2 * TIMED
        plain = tabular(rng, rows, 8)
        for name, (settings, change) in _variants(rng, rows).items():
            config = configure(**{"features": 8, "window": window} | TEXTBOOK | settings)
            points = change(plain) if change else plain
            old = samples(
                config, points[:window], (plain[:window, 0] > 0).astype(int), prefix="old"
            )
            if name.endswith("each"):
                earlier = tabular(np.random.default_rng(0), 600_000, 8)
                old = samples(config, earlier, (earlier[:, 0] > 0).astype(int), prefix="old")
            new = mixed(config, points[window:-1], points[window + 1 :])
            if name.startswith("forgetting"):
                new.roles[20::20], new.ids[20::20] = FORGET, new.ids[1:-20:20]
            for batch in (old, new) if config.fields.key else ():
                batch.keys[:] = (
                    rng.integers(int(name.split()[0].replace(",", "")), size=len(batch))
                    .astype(str)
                    .tolist()
                )
            engine = Engine(config)
            with one_core():
                feed(engine, old)
                feed(engine, new.take(slice(2 * TIMED)))
                seconds = cpu_time(lambda: feed(engine, new.take(slice(2 * TIMED, None))))  # noqa: B023
            table.setdefault(name, []).append(seconds / TIMED)
    rows = [
        [
            name,
            *(
                f"{each * 1e6:.1f} ({each / base:.1f}x)"
                for each, base in zip(times, table["plain"], strict=True)
            ),
        ]
        for name, times in table.items()
    ]
    show("µs for a sample and a query", ["", "window 1,000", "window 50,000"], rows)


def snapshots():
    rows = []
    for window in (1000, 10**6):
        engine = Engine(config := configure(12, window=window, **TEXTBOOK))
        fill(engine, tabular(np.random.default_rng(0), window, 12))
        with tempfile.TemporaryDirectory() as folder:
            path, state = Path(folder, "snapshot"), engine.state()
            times = (
                cpu_time(engine.state),
                cpu_time(lambda: write_snapshot(path, state)),  # noqa: B023
                cpu_time(lambda: Engine.from_state(config, read_snapshot(path))),  # noqa: B023
            )
            rows.append(
                [
                    f"{window:,}",
                    f"{path.stat().st_size / 1e6:.1f}",
                    *(f"{each * 1e3:.0f}" for each in times),
                ]
            )
    show("Snapshots", ["samples", "MB", "ms to copy", "to write", "to restore"], rows)


PARTS = {each.__name__: each for each in (growth, auto, join, features, snapshots)}


def main(parts=()):
    warm_up(lambda: None)
    for part in parts or PARTS:
        PARTS[part]()


if __name__ == "__main__":
    main(sys.argv[1:])
