"""The parts of the adaptive model, in the order in which they run for each target.

A part is a module. It has a `State`, which is a named tuple of arrays, and `new_state(encoding,
columns)`. `CHECKPOINTED` names the arrays whose first axis is the checkpoints, and `PER_CLASS`
those whose last axis is the classes. Those are then grown, copied and moved for it, and all are
saved. A checkpointed array must begin as zeros.

It has any of these compiled functions, each of which takes its `State` and the `Forecast`:

- `predict` reads what earlier parts wrote in the forecast, and fills in or changes its own fields.
- `update` learns from `forecast.item.truth`.
- `retract` takes back what a class label taught, once it has been corrected. The window is right at
  once, but all that was fitted to the old label would stay until it faded.
- `restart` drops what was fitted to a number's labels, which had been far off. Only its state
  counts.

It may also have `rescale(state, encoding, scales)` and `drop_class(state)`, in plain Python.
"""

from collections.abc import Callable
from typing import Any, Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array, grown
from stream_knn.engine.classes import select_slots
from stream_knn.engine.estimators.adaptive import (
    anchor,
    base_rate,
    drift,
    experts,
    fallback,
    linear,
    overrule,
    stacking,
)
from stream_knn.engine.estimators.adaptive.checkpoints import Rings, checkpoints_for
from stream_knn.engine.estimators.adaptive.forecast import Forecast
from stream_knn.features.encoding import FeatureEncoding
from stream_knn.jit.compile import spliced
from stream_knn.structs import Structs, assign

PARTS: Final[tuple[Any, ...]] = (
    base_rate,
    experts,
    linear,
    stacking,
    anchor,
    overrule,
    fallback,
    drift,
)

PartStates = tuple[tuple[Any, ...], ...]
"""Each part's `State` as a plain tuple, which Numba takes in faster."""
Hook = Callable[[PartStates, Forecast], None]


def _each_part(name: str) -> Hook:
    """A compiled function that calls this one of each part that has it, in turn."""

    def followed_by(before: Hook, at: int) -> Hook:
        hook, state = getattr(PARTS[at], name), PARTS[at].State

        def both(states: PartStates, forecast: Forecast) -> None:
            before(states, forecast)
            hook(state(*states[at]), forecast)

        return spliced(both)

    chain: Hook = spliced(lambda states, forecast: None)
    for at, part in enumerate(PARTS):
        chain = followed_by(chain, at) if hasattr(part, name) else chain
    return chain


predict_all, update_all = _each_part("predict"), _each_part("update")
retract_all, restart_all = _each_part("retract"), _each_part("restart")


class TargetModel(NamedTuple):
    """What kernels see of `TargetParts`."""

    states: PartStates
    rings: Structs[Rings]
    tables: tuple[Array, ...]
    """See `save_before`."""


_CHECKPOINTED, _PER_CLASS = (
    [(part, name) for part in PARTS for name in getattr(part, kind, ())]
    for kind in ("CHECKPOINTED", "PER_CLASS")
)


class TargetParts:
    """The state of every part, for one target."""

    def __init__(self, encoding: FeatureEncoding, columns: int) -> None:
        self._arrays = {part: part.new_state(encoding, columns)._asdict() for part in PARTS}
        self._rings, self._checkpoints = Rings.new(), 0
        self.reserve(checkpoints_for(0))

    def state_of(self, part: Any) -> Any:
        return part.State(**self._arrays[part])

    def _change(self, which: list[tuple[Any, str]], change: Callable[[Array], Array]) -> None:
        arrays, rows = self._arrays, self._checkpoints
        for part, name in which:
            arrays[part][name] = change(arrays[part][name])
        tables = [
            arrays[part][name].reshape(rows, -1).view(np.int64) for part, name in _CHECKPOINTED
        ]
        states = [tuple(each.values()) for each in arrays.values()]
        self.model = TargetModel(tuple(states), self._rings, tuple(tables))

    def call(self, name: str, *arguments: Any) -> None:
        """Call a plain Python function of each part that has it."""
        for part in PARTS:
            if hasattr(part, name):
                getattr(part, name)(self.state_of(part), *arguments)

    def reserve(self, checkpoints: int) -> None:
        """New checkpoints hold zeros, so that is what a checkpointed array must begin with."""
        if checkpoints > self._checkpoints:
            self._checkpoints = checkpoints
            self._change(_CHECKPOINTED, lambda each: grown(each, (checkpoints, *each.shape[1:])))

    def move_classes(self, former: Array) -> None:
        self._change(_PER_CLASS, lambda each: select_slots(each, former))

    def drop_class(self, slot: int) -> None:
        for part, name in _PER_CLASS:
            self._arrays[part][name][..., slot] = 0.0
        self.call("drop_class")

    def state(self) -> dict[str, Any]:
        parts = {
            _name(part): {name: array.copy() for name, array in arrays.items()}
            for part, arrays in self._arrays.items()
        }
        return {"checkpoints": self._checkpoints, "rings": self._rings.copy(), "parts": parts}

    def restore(self, saved: dict[str, Any]) -> None:
        """A part or an array that was not saved begins afresh, so adding one needs no migration."""
        self.reserve(saved["checkpoints"])
        assign(self._rings, saved["rings"])
        for part, arrays in self._arrays.items():
            for name, array in saved["parts"].get(_name(part), {}).items():
                assign(arrays[name], array)


def _name(part: Any) -> str:
    return str(part.__name__.rpartition(".")[2])
