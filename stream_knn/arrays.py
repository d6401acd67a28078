"""Small helpers for NumPy arrays."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]

_CACHE_LINE = 64
_WORTH_ALIGNING = 2048  # bytes; finding an address costs more than a small array gains


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """An array that starts on a cache line, so that no wide load straddles two."""
    dtype = np.dtype(dtype)
    size = math.prod(shape) * dtype.itemsize
    if dtype.hasobject or size < _WORTH_ALIGNING:
        return np.empty(shape, dtype)
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return np.ndarray(shape, dtype, memory, start)


def aligned_copy(array: Array) -> Array:
    copy = aligned_empty(array.shape, array.dtype)
    copy[:] = array
    return copy


def grown(array: Array, shape: tuple[int, ...]) -> Array:
    """A copy that is padded to `shape` with zeros."""
    larger = np.zeros(shape, array.dtype)
    larger[tuple(map(slice, array.shape))] = array
    return larger


def slide(column: Array, start: int, stop: int, needed: int) -> Array:
    """Move `column[start:stop]` to the front of an array with comfortably over `needed` rows."""
    if not needed + needed // 16 <= len(column) <= 4 * needed:
        moved = aligned_empty((needed + needed // 8, *column.shape[1:]), column.dtype)
        moved[: stop - start] = column[start:stop]
        return moved
    # In one dimension NumPy copies overlapping ranges without a temporary.
    column[: stop - start].reshape(-1)[:] = column[start:stop].reshape(-1)
    return column
