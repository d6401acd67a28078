"""Sorts more rows than fit in memory: sorted runs go to a private temporary file, in blocks."""

import tempfile
from collections.abc import Iterator
from typing import IO, Any, Final

import msgspec
import numpy as np

from stream_knn.arrays import Array

KeyedColumns = list[Array]
"""Columns of equal length. The first is the key: complex, sorted by real then imaginary part."""

_RUN_BYTES: Final = 64 << 20
# A merge holds about one block of each run, so this sets its memory as a share of the data.
_BLOCKS_IN_RUN: Final = 256
# The Python object behind an entry, such as an id.
_OBJECT_BYTES: Final = 64


class ExternalSorter:
    def __init__(self, run_bytes: int = _RUN_BYTES) -> None:
        self._run_bytes = run_bytes
        self._held: list[KeyedColumns] = []
        self._held_bytes = 0
        self._spill: IO[bytes] | None = None
        self._blocks: list[tuple[float, float, int, int]] = []  # first key, offset, length

    def add(self, rows: KeyedColumns) -> None:
        if len(rows[0]):
            self._held.append(rows)
            self._held_bytes += sum(
                len(column) * _OBJECT_BYTES if column.dtype == object else column.nbytes
                for column in rows
            )
        if self._held_bytes >= self._run_bytes:
            self._write_run()

    def sorted(self) -> Iterator[KeyedColumns]:
        """Everything that was added, in parts, in order. Can be read once."""
        if self._spill is None:
            if self._held:
                yield self._sort_held()
            return
        self._write_run()
        blocks, step = sorted(self._blocks), _BLOCKS_IN_RUN // 2
        with self._spill as spill:
            for start in range(0, len(blocks), step):
                for _, _, offset, length in blocks[start : start + step]:
                    spill.seek(offset)
                    frozen = msgspec.msgpack.decode(spill.read(length))
                    self._held.append([_thaw(*each) for each in frozen])
                rows = self._sort_held()
                if start + step < len(blocks):
                    # No block that is still unread has a key below the next one's first.
                    final = np.searchsorted(rows[0], complex(*blocks[start + step][:2]))
                    self._held.append([column[final:].copy() for column in rows])
                    rows = [column[:final] for column in rows]
                if len(rows[0]):
                    yield rows

    def _sort_held(self) -> KeyedColumns:
        held, self._held, self._held_bytes = self._held, [], 0
        keys = np.concatenate([rows[0] for rows in held])
        order = np.argsort(keys, kind="stable")
        if self._spill is None and len(held) == 1 and (order[1:] > order[:-1]).all():
            return held[0]  # A file with no times is in order already.
        return [np.concatenate(parts).take(order, axis=0) for parts in zip(*held, strict=True)]

    def _write_run(self) -> None:
        if not self._held:
            return
        self._spill = self._spill or tempfile.TemporaryFile()  # noqa: SIM115
        rows = self._sort_held()
        size = -(-len(rows[0]) // _BLOCKS_IN_RUN)
        for start in range(0, len(rows[0]), size):
            packed = msgspec.msgpack.encode([_freeze(each[start : start + size]) for each in rows])
            first = rows[0][start]
            self._blocks.append((first.real, first.imag, self._spill.tell(), len(packed)))
            self._spill.write(packed)


def _freeze(column: Array) -> tuple[str, tuple[int, ...], Any]:
    content = column.tolist() if column.dtype == object else column.tobytes()
    return column.dtype.str, column.shape, content


def _thaw(dtype: str, shape: list[int], content: Any) -> Array:
    if isinstance(content, list):
        return np.fromiter(content, object, len(content))
    return np.frombuffer(content, dtype).reshape(shape)
