"""The speed of `replay` and of single calls, beside River's kNN and SAM-kNN."""

import numpy as np
from river import neighbors

from benchmarks.common import (
    DRIFT,
    arguments,
    cpu_time,
    drift_arrays,
    one_core,
    show,
    stream_config,
    stream_file,
    wall_time,
)
from benchmarks.learner_peers import (
    river_exact,
    run_moa,
    run_river,
    run_river_delayed,
    standardized,
)
from stream_knn import Model
from stream_knn.backtest.replay import replay
from stream_knn.warm_up import warm_up

# River's window is full after 1,000 rows, and its cost a row is steady from there.
RIVER_ROWS = 8000
TEXTBOOK = {"window": 1000, "adaptive": False, "k": 5}


def ours(data, name, **settings):
    """Seconds a row through `replay`, reading and scoring included: one core's CPU, then wall."""
    config, path = stream_config(data, name, **settings), stream_file(data, name)
    rows = replay(config, path).summary.rows
    with one_core():
        cpu = cpu_time(lambda: replay(config, path))
    return cpu / rows, wall_time(lambda: replay(config, path)) / rows


def river(model, data, name):
    points, labels = drift_arrays(data, name)
    return run_river(standardized(model), points[:RIVER_ROWS], labels[:RIVER_ROWS])[1]


def textbook(data):
    times = {
        name: (*ours(data, name, **TEXTBOOK), river(river_exact(), data, name)) for name in DRIFT
    }
    return report("Textbook replay", times, ["River's exact kNN"])


def adaptive(data):
    times = {
        name: (
            *ours(data, name),
            river(neighbors.KNNClassifier(), data, name),
            run_moa("SAMkNN", *drift_arrays(data, name))[1],
        )
        for name in DRIFT
    }
    peer = run_river_delayed(neighbors.KNNClassifier(), data, "flights", "late", RIVER_ROWS)[2]
    flights = {"flights": (*ours(data, "flights"), peer)}
    return report("Adaptive replay", times, ["River's default kNN", "SAM-kNN"]) | report(
        "Adaptive replay of flights", flights, ["River's default kNN"]
    )


def single_calls(data):
    times = {}
    for name in DRIFT:
        points, labels = drift_arrays(data, name)
        config = stream_config(data, name, **TEXTBOOK)
        rows = [
            dict(zip(config.features, row, strict=True)) for row in points[:RIVER_ROWS].tolist()
        ]
        pairs = [
            (row, row | {"label": label}) for row, label in zip(rows, labels.tolist(), strict=False)
        ]

        def work(config=config, pairs=pairs):
            model = Model.from_config(config.to_dict())
            for query, sample in pairs:
                model.predict_one(query)
                model.learn_one(sample)

        times[name] = (
            cpu_time(work) / len(rows),
            wall_time(work) / len(rows),
            river(river_exact(), data, name),
        )
    return report("predict_one and learn_one", times, ["River's exact kNN"])


def report(title, times, peers):
    """Show the times, and return the geometric mean of each peer's time over our CPU time."""
    rows = [
        [
            name,
            f"{cpu * 1e6:.1f}",
            f"{wall * 1e6:.1f}",
            *(f"{each * 1e6:.0f} ({each / cpu:.1f}x)" for each in others),
        ]
        for name, (cpu, wall, *others) in times.items()
    ]
    show(title, ["µs a row", "CPU, one core", "wall", *peers], rows)
    table = np.array(list(times.values()))
    means = np.exp(np.log(table[:, 2:] / table[:, :1]).mean(axis=0))
    return {
        f"{title}, against {peer}": float(mean) for peer, mean in zip(peers, means, strict=True)
    }


PARTS = {"textbook": textbook, "adaptive": adaptive, "calls": single_calls}


def main(data, parts=tuple(PARTS)):
    warm_up(lambda: None)
    return {row: ratio for name in parts for row, ratio in PARTS[name](data).items()}


if __name__ == "__main__":
    print(main(*arguments(__doc__, PARTS)))
