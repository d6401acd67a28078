"""Named state that Python, kernels and snapshots all share: NumPy's structured arrays.

A subclass of `Struct` declares the fields of a structured dtype:

    class Clock(Struct):
        seen: int                        # starts at 0
        reading: float = -np.inf
        ring: Array = np.zeros(32)       # an array of fixed shape, stored in place

The class is never instantiated. `Clock.new()` is an array of one clock, and `Clock.new(n)` of n.
A kernel reads and writes `clocks[0].seen`. Python uses NumPy's own `clocks["seen"]`.
"""

import inspect
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Self, cast, overload

import numpy as np

from stream_knn.arrays import Array

# Narrow fields, for state that is kept for millions of items. Order them so as to need no padding.
Int32 = Annotated[int, np.int32]
Flag32 = Annotated[bool, np.int32]
Float32 = Annotated[float, np.float32]


class Structs[S](np.ndarray[Any, Any]):
    """The annotation for a structured array, which lets mypy check the names of its fields."""

    @overload  # type: ignore[override]
    def __getitem__(self, key: int | np.integer[Any], /) -> S: ...
    @overload
    def __getitem__(self, key: slice | Array, /) -> Self: ...
    @overload
    def __getitem__(self, key: object, /) -> Any: ...
    def __getitem__(self, key: Any, /) -> Any: ...

    def __iter__(self) -> Iterator[S]:  # type: ignore[override]
        raise NotImplementedError


class Struct:
    dtype: ClassVar[np.dtype[Any]]
    blank: ClassVar[Array]

    def __init_subclass__(cls) -> None:
        values = {}
        for base in reversed(cls.__mro__[:-2]):
            for name, kind in inspect.get_annotations(base).items():
                if hasattr(kind, "blank"):
                    values[name] = kind.blank[0]
                else:
                    # A flag is as wide as a number, since padding would be saved uninitialized.
                    dtype = {Array: None, bool: np.int64, int: np.int64}.get(kind, kind)
                    [dtype] = getattr(kind, "__metadata__", [dtype])
                    values[name] = np.asarray(getattr(cls, name, 0), dtype)
        fields = [(name, value.dtype, value.shape) for name, value in values.items()]
        cls.dtype = np.dtype(fields, align=True)
        cls.blank = np.array([tuple(values.values())], cls.dtype)

    @classmethod
    def new(cls, count: int = 1, /, **fields: Any) -> Structs[Self]:
        """So many structs. The fields that are not given have their defaults."""
        structs = cls.blank.repeat(count)
        for name, value in fields.items():
            structs[name] = value
        return cast(Structs[Self], structs)

    @classmethod
    def empty(cls, *shape: int) -> Structs[Self]:
        return cast(Structs[Self], np.empty(shape, cls.dtype))

    @classmethod
    def restore(cls, saved: Array) -> Structs[Self]:
        structs = cast(Structs[Self], cls.new(saved.size).reshape(saved.shape))
        assign(structs, saved)
        return structs


def assign(target: Array, saved: Array) -> None:
    """Copy saved state into place, matching fields by name.

    A field that was not saved keeps its value, so adding one needs no migration.
    """
    if saved.dtype.names is None or saved.dtype == target.dtype:
        target[...] = saved
    else:
        for name in saved.dtype.names:
            assign(target[name], saved[name])
