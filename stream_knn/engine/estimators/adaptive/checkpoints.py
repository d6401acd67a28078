"""Keeps what was learned as it stood at earlier sample counts.

A label that comes late is evaluated by the newest state saved no later than its query. Evaluating
it by the present one would credit the model with what it learned in between.

A checkpointed array has a first axis of checkpoints, of which `NOW` is the present. The earlier
ones are kept in rings, each coarser than the one before.
"""

from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.jit.basics import NONE, copy_row
from stream_knn.jit.compile import inline, spliced
from stream_knn.structs import Struct

NOW: Final = 0
_BLANK: Final = 1  # the state before any label
_RING: Final = 32  # checkpoints
_RINGS: Final = 5
_GRAIN_BITS: Final = 4  # a ring saves every 16 samples, the next every 256, and so on


class Rings(Struct):
    saves: Array = np.zeros(_RINGS, np.int64)
    """How many states each ring has taken."""
    newest: int = NONE
    """The newest sample that has been learned from."""


def checkpoints_for(samples: int) -> int:
    """The checkpoints in use once there are this many samples."""
    saves = [min(_RING, samples >> _GRAIN_BITS * (ring + 1)) for ring in range(_RINGS)]
    used = max((ring * _RING + count for ring, count in enumerate(saves) if count), default=0)
    return _BLANK + 1 + used


@inline
def _checkpoint(ring: int, save: int) -> int:
    """Rings fill in turn, so that a young model needs few checkpoints."""
    return _BLANK if save == 0 else _BLANK + 1 + ring * _RING + (save - 1) % _RING


@spliced
def checkpoint_as_of(rings: Rings, stop: int) -> int:
    """The newest checkpoint that had learned from no sample at or after `stop`."""
    if rings.newest < stop:
        return NOW
    for ring in range(_RINGS):
        save = stop >> _GRAIN_BITS * (ring + 1)
        if save > rings.saves[ring] - _RING:
            return _checkpoint(ring, save)
    return _BLANK


@spliced
def save_before(rings: Rings, tables: tuple[Array, ...], seq: int) -> None:
    """Save the present wherever that falls due before sample `seq` is learned from.

    `tables` are the checkpointed arrays, each viewed as int64 [checkpoints, words].
    """
    rings.newest = seq
    for ring in range(_RINGS):
        last = seq >> _GRAIN_BITS * (ring + 1)
        for save in range(max(rings.saves[ring], last - _RING) + 1, last + 1):
            for table in tables:
                copy_row(table[NOW], table[_checkpoint(ring, save)])
        rings.saves[ring] = last
