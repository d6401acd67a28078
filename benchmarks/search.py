"""Textbook search over a sliding window, beside hnswlib, USearch and faiss. On one core."""

import time
from functools import partial
from itertools import count

import faiss
import numpy as np
from pyarrow import csv

from benchmarks.common import (
    arguments,
    cpu_time,
    feed,
    mixed,
    one_core,
    show,
    stream_file,
    wall_time,
)
from benchmarks.kafka_bench import standardized_numbers
from benchmarks.search_peers import PEERS
from stream_knn.engine import Engine
from tests.streams import configure, drifting_clusters, queries, samples

K, BLOCK, RECALL, RATIOS = 10, 256, 0.99, (1, 20)
AMPLE = 0.998
CHECKS = 6  # steps at which recall is measured; the worst counts
# A peer's inserts are timed on this many samples at most, so that a run ends in minutes. That
# spares the graphs most of the recall that they lose over a turnover.
GRAPH_STEPS = 4608


def flights(data):
    return standardized_numbers(csv.read_csv(stream_file(data, "flights"))), 50_000


def sentences(data):
    """Real embeddings, which `benchmarks.sentences` writes."""
    return np.load(data / "sentences.npy"), 100_000


def clusters(size):
    return lambda _: (drifting_clusters(np.random.default_rng(size), 150_000, size), 100_000)


PARTS = {"flights": flights, "128": clusters(128), "384": clusters(384), "sentences": sentences}


def kth_distances(held, asked):
    nearest = held[faiss.knn(asked, held, 2 * K)[1]]
    return np.sort(np.linalg.norm(nearest - asked[:, None], axis=2))[:, K - 1 : K]


def recall(true, distances):
    """Judged by distance, so that a tie counts."""
    return float((distances <= true * (1 + 1e-4) + 1e-6).mean())


def measure_peer(name, points, window):
    """Seconds a sample, and a query at the cheapest breadth that holds; and its recall."""
    peer, inserting = PEERS[name](points[:window]), 0.0
    steps = len(points) - window - 2 * BLOCK if "faiss" in name else GRAPH_STEPS
    starts = range(window, window + steps, BLOCK)
    seconds, worst = dict.fromkeys(peer.BREADTHS, 0.0), {}
    checks = [starts[len(starts) * (1 + at) // CHECKS - 1] for at in range(CHECKS)]
    for start in starts:
        inserting += cpu_time(lambda: peer.replace(points[start : start + BLOCK]))  # noqa: B023
        asked = points[start + BLOCK : start + 2 * BLOCK]
        if start not in checks:
            continue
        true = kth_distances(points[start + BLOCK - window : start + BLOCK], asked)
        for breadth in list(seconds):
            if breadth not in seconds:
                break
            before = time.process_time()
            seqs = peer.search(asked, K, breadth)
            seconds[breadth] += time.process_time() - before
            distances = np.linalg.norm(points[seqs] - asked[:, None], axis=2)
            worst[breadth] = min(worst.get(breadth, 1), recall(true, distances))
            if worst[breadth] >= AMPLE:  # far broader searches can only cost more
                seconds = {each: seconds[each] for each in seconds if each <= 2 * breadth}
    # A peer that never holds the recall is shown at the cheapest breadth that comes near its best.
    most = max(map(worst.get, seconds))
    enough = RECALL if most >= RECALL else most - 0.002
    best = min((breadth for breadth in seconds if worst[breadth] >= enough), key=seconds.get)
    return inserting / len(starts) / BLOCK, seconds[best] / CHECKS / BLOCK, worst[best]


def measure_ours(points, window, ratio):
    """Seconds for a sample and its queries, on one core and on all; the worst recall; the index."""
    size, rng = points.shape[1], np.random.default_rng(0)
    features = size if size < 32 else {"v": {"kind": "vector", "size": size}}
    config = configure(features, window=window, adaptive=False, k=K, scale="none")
    engine, worst, seconds, ids = Engine(config), 1.0, [0.0, 0.0], count(0, 10**6)
    feed(engine, samples(config, points[:window], np.zeros(window), prefix="old"))
    step = (len(points) - window - BLOCK) // CHECKS // 2
    timed = step if ratio == 1 else step // 10  # the rest of a step is learned without queries
    for turn, start in enumerate(range(window, window + 2 * CHECKS * step, step)):
        stop = start + timed
        ahead = np.arange(start, stop).repeat(ratio) + 1 + rng.integers(BLOCK, size=timed * ratio)
        work = partial(feed, engine, mixed(config, points[start:stop], points[ahead], next(ids)))
        if turn % 2:
            seconds[1] += wall_time(work)
            asked = points[stop : stop + BLOCK]
            true = kth_distances(points[stop - window : stop], asked)
            worst = min(worst, recall(true, feed(engine, queries(config, asked))))
        else:
            with one_core():
                seconds[0] += cpu_time(work)
        if len(rest := points[stop : start + step]):
            engine.process(samples(config, rest, np.zeros(len(rest)), prefix=f"rest{start}-"))
    return *(each / timed / CHECKS for each in seconds), worst, engine.stats().index


def compare(name, data):
    points, window = PARTS[name](data)
    points = points.astype(np.float32)
    peers = {peer: measure_peer(peer, points, window) for peer in PEERS}
    rows, results = [], {}
    for peer, (insert, query, worst) in peers.items():
        rows.append(
            [peer, *(f"{(insert + ratio * query) * 1e6:.1f}" for ratio in RATIOS), f"{worst:.3f}"]
        )
    ours = [measure_ours(points, window, ratio) for ratio in RATIOS]
    for at, label in enumerate((f"stream_knn ({ours[0][3]})", "the same, wall time on all cores")):
        costs = (f"{run[at] * 1e6:.1f}" for run in ours)
        rows.append([label, *costs, f"{min(run[2] for run in ours):.3f}"])
    for ratio, run in zip(RATIOS, ours, strict=True):
        costs = {peer: insert + ratio * query for peer, (insert, query, _) in peers.items()}
        graphs = [peer for peer in peers if "faiss" not in peer]
        for group in (peers, graphs):
            best = min([peer for peer in group if peers[peer][2] >= RECALL] or group, key=costs.get)
            results[f"search, {name}, {ratio}:1, against {best}"] = costs[best] / run[0]
    header = ["µs for a sample and", *(f"{ratio} queries" for ratio in RATIOS), "worst recall"]
    show(f"{name}: {points.shape[1]} dimensions, window {window:,}", header, rows)
    return results


def main(data, parts=tuple(PARTS)):
    """Returns how many times faster than the best peer each row is."""
    if "sentences" in parts and not (data / "sentences.npy").exists():
        print("Real embeddings are left out: `python -m benchmarks.sentences DATA` writes them.")
        parts = [name for name in parts if name != "sentences"]
    return {row: ratio for name in parts for row, ratio in compare(name, data).items()}


if __name__ == "__main__":
    print(main(*arguments(__doc__, PARTS)))
