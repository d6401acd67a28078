"""The default model's accuracy beside its peers', on other streams, and with each part removed."""

import importlib
import multiprocessing
import os
import tempfile
from itertools import islice

import numpy as np
from river import datasets
from river.datasets import synth
from sklearn.metrics import roc_auc_score

from benchmarks import learner_peers as peers
from benchmarks.common import (
    DELAYS,
    DRIFT,
    arguments,
    drift_arrays,
    show,
    stream_config,
    stream_file,
)
from stream_knn.backtest.replay import replay
from stream_knn.engine import Engine
from tests.streams import configure, prequential

MOA = ("SAMkNN", "LeveragingBagging", "AdaptiveRandomForestClassifier")
# Each sets constants of the engine, in a process of its own, before the kernels are compiled.
ADAPTIVE = "estimators.adaptive"
ABLATIONS = {
    "whole model": {},
    "one horizon (the whole window)": {"context.HORIZONS": ()},
    "no exponentially weighted mix": {f"{ADAPTIVE}.experts._EAGERNESS": 0.0},
    "no learned distance": {f"{ADAPTIVE}.nca._MIN_SAMPLES": 2**62},
    "no linear model": {
        f"{ADAPTIVE}.linear._RATE": 0.0,
        f"{ADAPTIVE}.linear._CATEGORY_RATE": 0.0,
    },
    "stacker not fitted": {f"{ADAPTIVE}.stacking._STIFFNESS": 1e12},
    "no anchor": {f"{ADAPTIVE}.anchor._MAX_PULL": 0.0},
    "mix never overrules the stacker": {f"{ADAPTIVE}.overrule._DECISIVE_LEAD": 100.0},
    "label delay ignored": {
        f"{ADAPTIVE}.stacking._STIFF_LAG": 1e9,
        f"{ADAPTIVE}.linear._STALE": 1e12,
        f"{ADAPTIVE}.experts._LAGS": 0.0,
    },
}


def error(points, labels, last=0, **model):
    config = configure(points.shape[1], **model)
    columns = Engine(config).process(prequential(config, points, labels)).targets["y"]
    classes, positions = np.unique(labels.astype(str), return_inverse=True)
    return float((columns.among(classes)[0] != positions)[-last:].mean())


def percent(shares):
    return [f"{100 * share:.2f}" for share in shares]


def summary(data, name, **model):
    return replay(stream_config(data, name, **model), stream_file(data, name)).summary


def scores(result):
    late = result.targets["late"].model
    return f"{late.auc:.4f} / {late.brier:.5f}"


def drift(data):
    rows = {}
    for name in DRIFT:
        points, labels = drift_arrays(data, name)
        noise = np.random.default_rng(0).normal(size=(len(points), 10))
        rows[name] = [
            error(points, labels),
            error(points, labels, index="hnsw"),
            error(np.hstack([points, noise]), labels),
            peers.run_river(peers.standardized(peers.river_exact()), points, labels)[0],
            *(peers.run_moa(learner, points, labels)[0] for learner in MOA),
        ]
    rows["mean"] = np.mean(list(rows.values()), axis=0)
    header = ["Error, %", "stream_knn", "on HNSW", "with 10 noise features", "River kNN", *MOA]
    show("Drift streams", header, [[name, *percent(row)] for name, row in rows.items()])


def delays(data):
    results = [summary(data, name) for name in DELAYS]
    late = [each.targets["late"] for each in results]
    numbers = [list(each.targets.values())[1] for each in results]
    rows = [
        ["stream_knn", *map(scores, results)],
        ["on HNSW", *(scores(summary(data, name, index="hnsw")) for name in DELAYS)],
        ["calibration error", *(f"{each.calibration_error:.3f}" for each in late)],
        ["mean predicted risk", *(f"{each.mean_predicted:.3f}" for each in late)],
        ["low support", *(f"{each.low_support_rate:.3f}" for each in results)],
        ["90% interval coverage", *(f"{each.interval_coverage:.3f}" for each in numbers)],
        ["MAE, stream_knn", *(f"{each.model.mae:.2f}" for each in numbers)],
    ]
    for peer, make in peers.DELAY_REGRESSORS.items():
        targets = {name: list(stream_config(data, name).targets)[1] for name in DELAYS}
        runs = (peers.run_river_delayed(make(), data, name, targets[name]) for name in DELAYS)
        rows.append(
            [f"MAE, {peer}", *(f"{np.abs(true - got).mean():.2f}" for true, got, _ in runs)]
        )
    for peer, make in peers.DELAY_CLASSIFIERS.items():
        runs = (peers.run_river_delayed(make(), data, name, "late") for name in DELAYS)
        cells = (
            f"{roc_auc_score(true, got):.4f} / {np.mean((got - true) ** 2):.5f}"
            for true, got, _ in runs
        )
        rows.append([peer, *cells])
    show("Delay streams", ["AUC / Brier score", *DELAYS], rows)


def others(_):
    """River's bundled sets, and its synthetic generators. None had a say in the defaults."""
    streams = {
        "Phishing": datasets.Phishing(),
        "Bananas": datasets.Bananas(),
        "ImageSegments": datasets.ImageSegments(),
        "Agrawal": synth.Agrawal(classification_function=2, seed=11),
        "LEDDrift": synth.LEDDrift(
            seed=12, noise_percentage=0.1, irrelevant_features=True, n_drift_features=3
        ),
        "RandomRBFDrift": synth.RandomRBFDrift(13, 14, n_classes=4, change_speed=0.001),
        "Waveform": synth.Waveform(seed=15, has_noise=True),
    }
    rows = []
    for name, stream in streams.items():
        records, labels = zip(*islice(stream, 20_000), strict=True)
        points = np.array([[each[key] for key in records[0]] for each in records], float)
        labels = np.unique(labels, return_inverse=True)[1]
        river = peers.run_river(peers.standardized(peers.river_exact()), points, labels)[0]
        moa = (peers.run_moa(learner, points, labels)[0] for learner in MOA)
        rows.append([name, *percent([error(points, labels), river, *moa])])
    show("Other streams", ["Error, %", "stream_knn", "River kNN", *MOA], rows)


def ablated(data, constants):
    for name, value in constants.items():
        path, constant = name.rsplit(".", 1)
        module = importlib.import_module(f"stream_knn.engine.{path}")
        getattr(module, constant)  # fails if it has been renamed
        setattr(module, constant, value)
    errors = [error(*drift_arrays(data, name)) for name in DRIFT]
    rng = np.random.default_rng(0)
    points = rng.normal(size=(10_500, 2))
    labels = (
        (np.hypot(*points.T) < 1.18) ^ (rng.random(10_500) < 0.05) ^ (np.arange(10_500) >= 10_000)
    )
    flip = error(points, labels.astype(int), last=500)
    return [
        *percent([*errors, np.mean(errors), flip]),
        *(scores(summary(data, name)) for name in DELAYS),
    ]


def ablation(data):
    rows = []
    for name, constants in ABLATIONS.items():
        with tempfile.TemporaryDirectory() as cache:
            os.environ["NUMBA_CACHE_DIR"] = cache
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                rows.append([name, *pool.apply(ablated, (data, constants))])
            del os.environ["NUMBA_CACHE_DIR"]
    show("Ablation", ["Error, %", *DRIFT, "mean", "500 after a flip", *DELAYS], rows)


PARTS = {"drift": drift, "delays": delays, "others": others, "ablation": ablation}


if __name__ == "__main__":
    folder, parts = arguments(__doc__, PARTS)
    for part in parts:
        PARTS[part](folder)
