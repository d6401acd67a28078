"""Small things that kernels cannot leave to NumPy, because it would allocate or be slow."""

import math
from typing import Final

from stream_knn.arrays import Array
from stream_knn.jit.compile import inline

NONE: Final = -1  # in place of an index


@inline
def copy_row(source: Array, target: Array) -> None:
    for at in range(len(target)):
        target[at] = source[at]


@inline
def fill(target: Array, value: float) -> None:
    """Like `target[:] = value`, which takes Numba much longer to compile."""
    for at in range(len(target)):
        target[at] = value


@inline
def is_same(first: Array, second: Array) -> bool:
    """Whether two rows are equal, where NaN equals NaN."""
    for at in range(len(first)):
        if first[at] != second[at] and not (math.isnan(first[at]) and math.isnan(second[at])):
            return False
    return True


@inline
def clip(value: float, limit: float) -> float:
    return min(max(value, -limit), limit)


@inline
def clamp(value: float, bounds: tuple[float, float]) -> float:
    return min(max(value, bounds[0]), bounds[1])
