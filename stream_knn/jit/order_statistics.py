"""The newest values of a stream, kept in order as well, so that any quantile is one read away."""

from stream_knn.arrays import Array
from stream_knn.jit.compile import inline


@inline
def remember(ring: Array, ordered: Array, seen: int, value: float) -> None:
    """Put a value in place of the oldest, once there is no room. `seen` values came before it.

    `ring` and `ordered` are float64 of one length, and hold the same values: in order of arrival,
    and ascending.
    """
    size = len(ring)
    place = last = min(seen, size - 1)
    if seen >= size:
        place = 0
        for at in range(size):
            place += ordered[at] < ring[seen % size]
    ring[seen % size] = value
    while place < last and ordered[place + 1] < value:
        ordered[place] = ordered[place + 1]
        place += 1
    insert_sorted(ordered, place, value)


@inline
def insert_sorted(ordered: Array, count: int, value: float) -> None:
    """Add a value to the `count` that `ordered` begins with, in its place among them."""
    while count > 0 and ordered[count - 1] > value:
        ordered[count] = ordered[count - 1]
        count -= 1
    ordered[count] = value
