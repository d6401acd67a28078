"""Gets the kernels that a config needs ready, before the first event waits on them.

Numba compiles on one core. So when there is compiling to do, a second process compiles the search
into the cache while this one compiles the rest.
"""

import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from threading import Thread
from typing import NamedTuple

import numpy as np
from numba.core import event

from stream_knn.batch import ASK, FORGET, QUERY, SAMPLE, Batch, Transit
from stream_knn.config import Config, load_config
from stream_knn.engine import Engine
from stream_knn.engine.context import EngineContext
from stream_knn.engine.erasures import Erasures
from stream_knn.engine.events import Events
from stream_knn.engine.join.join import Join
from stream_knn.engine.learner.learner import Learner
from stream_knn.engine.output import OutputBuffers
from stream_knn.index.ann.cells.backend import CellsBackend
from stream_knn.index.auto import may_approximate
from stream_knn.jit.compile import has_cache

COMPILING = (
    "compiling kernels, for up to 20 seconds on two cores; they are kept for later runs"
    if has_cache()
    else "compiling kernels, for about half a minute; they cannot be kept for later runs "
    "until NUMBA_CACHE_DIR names a writable folder"
)

# Enough samples to seal a segment or to search a graph.
_SAMPLES = 3000


class _Needs(NamedTuple):
    """All that decides which kernels a config calls."""

    adaptive: bool = False
    graphs: bool = False
    cells: bool = False
    joins: bool = False
    keyed: bool = False


_loaded: set[_Needs] = set()


class _Compiling(event.Listener):  # type: ignore[misc]
    """At the first kernel that is not in the cache, says so and starts the second process."""

    def __init__(self, notify: Callable[[], object], cells: bool) -> None:
        self._pending = [notify, self._start_helper]
        self._program = f"from {__name__} import _help; _help({cells})"
        self.helper: subprocess.Popen[bytes] | None = None

    def on_start(self, _: object) -> None:
        while self._pending:
            self._pending.pop(0)()

    def on_end(self, _: object) -> None:
        """Only the start is news."""

    def _start_helper(self) -> None:
        """Whatever it fails to compile is compiled here. A frozen program has no Python to run."""
        if has_cache() and sys.executable and not hasattr(sys, "frozen"):
            command, quiet = [sys.executable, "-P", "-c", self._program], subprocess.DEVNULL
            with suppress(OSError):
                self.helper = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet
                )


def warm_up(on_compile: Callable[[], object], config: Config | None = None) -> None:
    """Load or compile the kernels for `config`, or all. Calls `on_compile` before compiling."""
    wanted = [_needs(config)] if config else [_Needs(True, True, True, True, True), _Needs()]
    wanted = [needs for needs in wanted if needs not in _loaded]
    compiling = _Compiling(on_compile, any(needs.cells for needs in wanted))
    with event.install_listener("numba:compile", compiling):
        try:
            for needs in wanted:
                _load_rest(needs)
            if compiling.helper:
                compiling.helper.wait()
            for needs in wanted:
                _rehearse(needs)
        finally:
            if compiling.helper:
                compiling.helper.kill()
                compiling.helper.communicate()
    _loaded.update(wanted)


def _needs(config: Config) -> _Needs:
    model, approximate = config.model, may_approximate(config)
    cells = approximate and model.index == "auto"
    return _Needs(model.adaptive, approximate, cells, config.joins, bool(config.fields.key))


def _config(needs: _Needs) -> Config:
    duration = {"kind": "duration", "from": "a", "to": "b"}
    return load_config(
        {
            "features": {"x": {"kind": "cyclic", "period": 10 * _SAMPLES}},
            "targets": {"y": "deadline" if needs.joins else duration},
            "fields": {"key": "key"} if needs.keyed else {},
            "model": {"adaptive": needs.adaptive, "index": "hnsw" if needs.graphs else "exact"},
        }
    )


def _help(cells: bool) -> None:
    """The second process. Its input closes when the first ends, however that comes about."""

    def follow() -> None:
        os.read(0, 1)
        os._exit(0)

    Thread(target=follow, daemon=True).start()
    _load_search(cells)


def _load_search(cells: bool) -> None:
    """The second process's share: the ledger and the indexes."""
    plan = EngineContext(_config(_Needs()))
    batch = Batch.blank(plan.config, 1, FORGET)
    batch.ids[0] = "0"
    Engine(plan.config).process(batch)
    Learner(plan).index.search(plan.probes, 0)
    if cells:
        _load_cells()


def _load_rest(needs: _Needs) -> None:
    """The first process's share: the estimator and the join."""
    plan = EngineContext(_config(needs))
    learner = Learner(plan)
    learner.answer(0, OutputBuffers(plan, 0))
    if needs.joins:
        events, batch = Events.allocate(1, 1, 0, 1), Batch.blank(plan.config, 1, ASK)
        events.marks[:], events.times[:] = ASK, 0
        next(Join(plan.config, plan.layout).pair(events, batch, Erasures(1).log, None))


def _load_cells() -> None:
    cells, point = CellsBackend(1, 1), np.zeros((1, 1), np.float32)
    cells.add(point)
    next(cells.nearest(point, np.zeros(1), 1, 1, 1))


def _rehearse(needs: _Needs) -> None:
    if needs.cells:
        _load_cells()
    config = _config(needs)
    batch = Batch.blank(config, _SAMPLES, SAMPLE)
    batch.roles[-200:], batch.roles[0] = QUERY, FORGET
    batch.ids[:] = np.arange(_SAMPLES).astype(str).tolist()
    batch.values[:, 0] = batch.labels[0][:] = batch.starts[:, 0] = np.arange(_SAMPLES)
    if batch.keys is not None:
        batch.keys[:] = ""
    engine = Engine(config)
    engine.process(batch, Transit(batch.time, np.inf, np.ones(1, np.int64), np.zeros(1)))
    Engine.from_state(config, engine.state())
