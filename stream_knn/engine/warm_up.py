"""Gets the kernels that a config needs ready, before the first event waits on them."""

from collections.abc import Callable

import numpy as np
from numba.core import event

from stream_knn.batch import QUERY, SAMPLE, Batch
from stream_knn.config import Config, load_config
from stream_knn.engine.engine import Engine
from stream_knn.index.cells import Cells
from stream_knn.index.choice import may_approximate

COMPILING = "compiling kernels, for up to half a minute; they are kept for later runs"

# Enough samples to seal a segment or to search a graph.
_SAMPLES = 3000


class _OnCompile(event.Listener):  # type: ignore[misc]
    def __init__(self, notify: Callable[[], object]) -> None:
        self._pending = [notify]

    def on_start(self, _: object) -> None:
        while self._pending:
            self._pending.pop()()

    def on_end(self, _: object) -> None:
        """Only the start is news."""


def warm_up(on_compile: Callable[[], object], config: Config | None = None) -> None:
    """Load or compile the kernels for `config`, or all. Calls `on_compile` before compiling."""
    with event.install_listener("numba:compile", _OnCompile(on_compile)):
        if config is None:
            _rehearse(adaptive=True, index="hnsw", joins=True, keyed=True)
            _rehearse(adaptive=False, index="exact", joins=False, keyed=False)
        else:
            index = "hnsw" if may_approximate(config) else "exact"
            _rehearse(config.model.adaptive, index, config.joins, bool(config.fields.key))
        if config is None or (config.model.index == "auto" and may_approximate(config)):
            cells, point = Cells(1, 1), np.zeros((1, 1), np.float32)
            cells.add(point)
            cells.nearest(point, np.zeros(1), 1, 1, 1)


def _rehearse(adaptive: bool, index: str, joins: bool, keyed: bool) -> None:
    config = load_config(
        {
            "features": {"x": {"kind": "cyclic", "period": 10 * _SAMPLES}},
            "targets": {"y": "deadline" if joins else {"kind": "duration", "from": "a", "to": "b"}},
            "fields": {"key": "key"} if keyed else {},
            "model": {"adaptive": adaptive, "index": index},
        }
    )
    batch = Batch.blank(config, _SAMPLES, SAMPLE)
    batch.roles[-200:] = QUERY
    batch.ids[:] = np.arange(_SAMPLES).astype(str).tolist()
    batch.values[:, 0] = batch.labels[0][:] = batch.starts[:, 0] = np.arange(_SAMPLES)
    if batch.keys is not None:
        batch.keys[:] = ""
    engine = Engine(config)
    engine.process(batch)
    Engine.from_state(config, engine.state())
