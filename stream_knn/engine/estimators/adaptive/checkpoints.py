"""What has been learned for one target, now and at earlier sample counts.

Slot 0 is the present. Earlier states are kept in rings, each coarser than the one before. A label
that comes late is scored by the newest state saved no later than its query; scoring it by the
present one would credit the model with what it learned in between.
"""

from typing import Final, NamedTuple

from stream_knn.arrays import Array
from stream_knn.engine.events import copy_row
from stream_knn.jit.compile import helper

NOW: Final = 0
RING: Final = 32
RINGS: Final = 5
_GRAIN_BITS: Final = 4  # a ring saves every 16 samples, the next every 256, and so on


class History(NamedTuple):
    beliefs: Array
    """[slots, rows, classes]; a number target has one column."""
    losses: Array
    """[slots, ...]"""
    saves: Array
    """int64 [RINGS + 1]: how many states each ring has taken; last, the newest sample taught."""


def slots_for(samples: int) -> int:
    """The slots in use once there are this many samples."""
    marks = [min(RING, samples >> _GRAIN_BITS * (ring + 1)) for ring in range(RINGS)]
    return 2 + max((ring * RING + count for ring, count in enumerate(marks) if count), default=0)


@helper
def _slot(ring: int, mark: int) -> int:
    """Rings fill in turn, so that a young model needs few slots. Slot 1 is the blank start."""
    return 1 if mark == 0 else 2 + ring * RING + (mark - 1) % RING


@helper
def slot_as_of(history: History, until: int) -> int:
    """The slot of the state that had learned from no sample at or after `until`."""
    if history.saves[RINGS] < until:
        return NOW
    for ring in range(RINGS):
        mark = until >> _GRAIN_BITS * (ring + 1)
        if mark > history.saves[ring] - RING:
            return _slot(ring, mark)
    return 1


@helper
def save_before(history: History, seq: int) -> None:
    """Save the present state wherever that falls due before sample `seq` is learned from."""
    history.saves[RINGS] = seq
    for ring in range(RINGS):
        last = seq >> _GRAIN_BITS * (ring + 1)
        for mark in range(max(history.saves[ring], last - RING) + 1, last + 1):
            slot = _slot(ring, mark)
            copy_row(history.losses[NOW], history.losses[slot])
            for row in range(history.beliefs.shape[1]):
                copy_row(history.beliefs[NOW, row], history.beliefs[slot, row])
        history.saves[ring] = last
