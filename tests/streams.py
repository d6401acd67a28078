"""Builds synthetic batches for the engine's tests."""

import msgpack
import numpy as np

from stream_knn.batch import QUERY, SAMPLE, Batch, category_code
from stream_knn.config import load_config
from stream_knn.engine import Engine

EVERY_KIND = {
    "a": "number",
    "kind": "category",
    "b": {"kind": "number", "weight": 2.0},
    "hour": {"kind": "cyclic", "period": 24},
    "place": {"kind": "location", "lat": "lat", "lon": "lon"},
    "short": {"kind": "vector", "size": 3},
    "long": {"kind": "vector", "size": 40},
}


def configure(features=1, targets=None, window=None, join=None, fields=None, **model):
    """A config with that many numbers, or with the given features."""
    if isinstance(features, int):
        features = {f"x{at}": "number" for at in range(features)}
    table = {"features": features, "targets": targets or {"y": "class"}, "model": model}
    table["window"] = window if isinstance(window, dict) else {"size": window or 50_000}
    if join is not None:
        table |= {"join": join, "kafka": {"topics": {"outcomes": "outcomes"}}}
    return load_config(table | {"fields": fields or {}})


def events(config, roles, values, *labels, ids=None, time=None, label_time=None, prefix=""):
    batch = Batch.blank(config, len(values), QUERY)
    batch.roles[:] = roles
    batch.values[:] = np.reshape(values, (len(values), -1))
    batch.ids[:] = [f"{prefix}{each}" for each in (range(len(values)) if ids is None else ids)]
    for column, given in zip(batch.labels, labels, strict=False):
        column[:] = [str(each) for each in given] if column.dtype == object else given
    if time is not None:
        batch.time[:] = time
    if label_time is not None:
        batch.label_time[:] = label_time
    return batch


def samples(config, values, *labels, **more):
    return events(config, SAMPLE, values, *labels, **more)


def queries(config, values, **more):
    return events(config, QUERY, values, prefix="q", **more)


def prequential(config, values, *labels):
    """Each row as a query, then as a sample."""
    rows = np.arange(len(values)).repeat(2)
    roles = np.tile([QUERY, SAMPLE], len(values))
    labels = [np.asarray(each)[rows] for each in labels]
    return events(config, roles, np.asarray(values)[rows], *labels, ids=rows)


def ask(config, learned, asked):
    """The predictions for `asked` of a new engine that has `learned`."""
    engine = Engine(config)
    engine.process(learned)
    return engine.process(queries(config, asked)).to_list()


def every_kind(rng, rows, missing=0.03):
    """Values for `EVERY_KIND` that drift, with some missing."""
    drift = np.linspace(0, 3, rows)[:, None]
    centers = rng.normal(size=(6, 40))
    parts = [
        rng.normal(size=(rows, 1)) * (1 + drift),
        np.array([[category_code(str(each))] for each in rng.integers(5, size=rows)]),
        rng.integers(20, size=(rows, 1)) * 1000.0 + 1.7e9,
        rng.uniform(0, 24, (rows, 1)),
        rng.uniform((-60, -180), (60, 180), (rows, 2)),
        rng.normal(size=(rows, 3)) + drift,
        centers[rng.integers(6, size=rows)] + 0.2 * rng.normal(size=(rows, 40)),
    ]
    for part in parts:
        part[rng.random(rows) < missing] = np.nan
    return np.hstack(parts)


def in_pieces(engine, batch, rng, mean=300):
    """The predictions for a batch that is cut at random places, some of them very close."""
    edges = np.cumsum(rng.choice([1, 2, 7, mean, 3 * mean], len(batch)))
    edges = [0, *edges[edges < len(batch)].tolist(), len(batch)]
    pieces = (batch.take(span) for span in map(slice, edges, edges[1:], strict=False))
    return [each for piece in pieces for each in engine.process(piece).to_list()]


def drifting_clusters(rng, rows, size, clusters=30, inner=12):
    """Like embeddings: each cluster spreads mostly along a few directions, and its center moves."""
    starts, ends = rng.normal(size=(2, clusters, size))
    points, members = 0.05 * rng.normal(size=(rows, size)), rng.integers(clusters, size=rows)
    for cluster in range(clusters):
        at = np.flatnonzero(members == cluster)
        spread = rng.normal(size=(len(at), inner)) @ rng.normal(size=(inner, size)) / inner**0.5
        points[at] += starts[cluster] + at[:, None] / rows * (ends - starts)[cluster] + spread / 2
    return points


def state_bytes(engine):
    """Everything in an engine's state, as one string of bytes."""
    return msgpack.packb(engine.state(), default=np.ndarray.tobytes)
