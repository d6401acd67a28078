"""A binary heap of due times, for kernels.

It is float64 [capacity, 3]: the due time, then the two halves of the item's key. Equal times are
ordered by key, so a rebuilt heap yields the same order.
"""

from typing import Final

from stream_knn.arrays import Array
from stream_knn.jit.compile import helper, inline

DUE: Final = 0
_HIGH: Final = 1
_LOW: Final = 2


@inline
def _entry(heap: Array, at: int) -> tuple[float, float, float]:
    return heap[at, DUE], heap[at, _HIGH], heap[at, _LOW]


@inline
def _put(heap: Array, at: int, entry: tuple[float, float, float]) -> None:
    heap[at, DUE], heap[at, _HIGH], heap[at, _LOW] = entry


@inline
def _precedes(first: tuple[float, float, float], second: tuple[float, float, float]) -> bool:
    if first[DUE] != second[DUE]:
        return first[DUE] < second[DUE]
    return first[_HIGH] < second[_HIGH] or (
        first[_HIGH] == second[_HIGH] and first[_LOW] < second[_LOW]
    )


@helper
def push(heap: Array, count: int, due: float, key: int) -> None:
    entry, at = (due, float(key >> 32), float(key & 0xFFFFFFFF)), count
    while at and _precedes(entry, _entry(heap, (at - 1) // 2)):
        _put(heap, at, _entry(heap, (at - 1) // 2))
        at = (at - 1) // 2
    _put(heap, at, entry)


@helper
def pop(heap: Array, count: int) -> tuple[float, int]:
    """Remove the earliest of `count` entries, and return its due time and key."""
    due, high, low = _entry(heap, 0)
    last, at, child = _entry(heap, count - 1), 0, 1
    while child < count - 1:
        if _precedes(_entry(heap, child + 1), _entry(heap, child)):
            child += 1
        if not _precedes(_entry(heap, child), last):
            break
        _put(heap, at, _entry(heap, child))
        at, child = child, 2 * child + 1
    _put(heap, at, last)
    return due, int(high) << 32 | int(low)
