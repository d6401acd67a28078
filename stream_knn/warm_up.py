"""Gets the kernels that a config needs ready, before the first event waits on them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba.core import event

from stream_knn.batch import ASK, FORGET, OUTCOME, QUERY, SAMPLE, Batch, Transit
from stream_knn.config import Config, load_config
from stream_knn.engine import Engine
from stream_knn.event_time import event_times
from stream_knn.gc_pause import gc_paused
from stream_knn.index.ann.cells.backend import CellsBackend
from stream_knn.index.auto import may_approximate
from stream_knn.jit.compile import is_cached
from stream_knn.jit.hashmap import put_all

COMPILING = "compiling kernels, for about half a minute; " + (
    "they are kept for later runs"
    if is_cached(put_all)
    else "they cannot be kept for later runs until NUMBA_CACHE_DIR names a writable folder"
)

# Enough samples to seal a segment or to search a graph, and enough queries to set that off.
_SAMPLES = 3000
_QUERIES = 200
_ITEMS = 400  # enough to fit a stage, and to find a disruption


class _Needs(NamedTuple):
    """All that decides which kernels a config calls."""

    adaptive: bool = False
    graphs: bool = False
    cells: bool = False
    joins: bool = False
    keyed: bool = False
    curves: bool = False


_loaded: set[_Needs] = set()


class _FirstCompile(event.Listener):  # type: ignore[misc]
    """Calls `notify` at the first kernel that is not in the cache."""

    def __init__(self, notify: Callable[[], object]) -> None:
        self._pending = [notify]

    def on_start(self, _: object) -> None:
        if self._pending:
            self._pending.pop()()

    def on_end(self, _: object) -> None:
        """Only the start is news."""


def warm_up(on_compile: Callable[[], object], config: Config | None = None) -> None:
    """Load or compile the kernels for `config`, or all. Calls `on_compile` before compiling."""
    wanted = [_needs(config)] if config else [_Needs(*[True] * len(_Needs._fields)), _Needs()]
    with event.install_listener("numba:compile", _FirstCompile(on_compile)), gc_paused():
        for needs in wanted:
            if needs not in _loaded:
                _rehearse(needs)
                _loaded.add(needs)


def _needs(config: Config) -> _Needs:
    model, approximate = config.model, may_approximate(config)
    cells = approximate and model.index == "auto"
    keyed, curves = bool(config.fields.key), bool(config.timed_targets)
    return _Needs(model.adaptive, approximate, cells, config.joins, keyed, curves)


def _rehearse(needs: _Needs) -> None:
    """Run a small synthetic stream that calls each kernel."""
    if needs.cells:
        cells, point = CellsBackend(1, 1), np.zeros((1, 1), np.float32)
        cells.add(point)
        next(cells.nearest(point, np.zeros(1), 1, 1, 1))
    duration = {"kind": "duration", "from": "a", "to": "b"}
    config = load_config(
        {
            "features": {"x": {"kind": "cyclic", "period": 10 * _SAMPLES}, "kind": "category"},
            "targets": {"number": duration, "class": "deadline" if needs.curves else "class"},
            "when": {"outcome": {}} if needs.joins else {},
            "watch": {} if needs.curves else None,
            "fields": {"key": "key"} if needs.keyed else {},
            "model": {"adaptive": needs.adaptive, "index": "hnsw" if needs.graphs else "exact"},
        }
    )
    batch = Batch.blank(config, _SAMPLES, SAMPLE)
    batch.roles[-_QUERIES:], batch.roles[0] = QUERY, FORGET
    batch.ids[:] = np.arange(_SAMPLES).astype(str).tolist()
    batch.values[:, 0] = batch.labels[0][:] = batch.starts[:, 0] = np.arange(_SAMPLES)
    if batch.keys is not None:
        batch.keys[:] = ""
    engine = Engine(config)
    engine.process(batch, Transit(event_times(batch), np.inf, np.ones(1, np.int64), np.zeros(1)))
    if needs.curves:
        engine.process(_stalling_items(config))
    Engine.from_state(config, engine.state())


def _stalling_items(config: Config) -> Batch:
    """Items that each end at the next one's query, until one kind of them stops ending."""
    batch, item = Batch.blank(config, 2 * _ITEMS, QUERY), np.arange(2 * _ITEMS) // 2
    batch.ids[:] = (_SAMPLES + item).astype(str).tolist()
    batch.roles[1::2] = np.where((item[1::2] % 2 == 0) & (item[1::2] > _ITEMS // 2), ASK, OUTCOME)
    batch.values[:, 1], batch.time[:], batch.starts[:, 1] = item % 2, item, item + 2
    batch.label_time[:] = batch.labels[1][:] = item + 1
    if batch.keys is not None:
        batch.keys[:] = "items"
    return batch
