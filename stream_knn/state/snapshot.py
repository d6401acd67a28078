"""A state tree to disk and back.

A tree is made of dicts, lists, text, bytes, numbers of up to 64 bits, None and arrays of numbers or
of structs. The file is a header, the tree in MessagePack with each array replaced by its type and
shape, the arrays' bytes in the same order, and a checksum of all that. Arrays are never copied, and
are written without the GIL.

Every version keeps the header and the checksum, so that a newer file can be told from a damaged
one.
"""

import functools
import math
import os
import struct
import tempfile
from pathlib import Path
from typing import Any, BinaryIO, Final

import msgpack
import numpy as np
from xxhash import xxh3_128

from stream_knn.arrays import Array
from stream_knn.errors import UserError
from stream_knn.state.migrations import upgrade

VERSION: Final = 4
MAGIC: Final = b"STRMKNN\n"
HEADER: Final = struct.Struct("<8sIQ")  # magic, version, length of the MessagePack part
CHECKSUM_BYTES: Final = 16
UNFINISHED: Final = ".tmp"

_ARRAY: Final = 1  # the MessagePack extension type that stands for an array
_NUMERIC: Final = "biufV"  # the last is a struct
_BLOCK_BYTES: Final = 1 << 20  # stays in the CPU's cache between reading and hashing


class SnapshotError(UserError):
    """A snapshot cannot be read."""


class DamagedSnapshotError(SnapshotError):
    """The file is not what was written."""


def write_snapshot(path: str | os.PathLike[str], tree: Any) -> None:
    """Replace `path` in one step, with a file that only its owner can read."""
    path = Path(path)
    try:
        publish(write_beside(path, tree), path)
    except OSError as error:  # it would name the temporary file
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None


def write_beside(path: Path, tree: Any) -> Path:
    """Write a whole snapshot under a temporary name next to `path`, for `publish` to put there."""
    arrays: list[memoryview] = []
    packed = msgpack.packb(tree, default=lambda value: _set_aside(value, arrays))
    handle, name = tempfile.mkstemp(UNFINISHED, f"{path.name}.", path.parent)
    try:
        with open(handle, "wb") as file:
            checksum = xxh3_128()
            for part in (HEADER.pack(MAGIC, VERSION, len(packed)), packed, *arrays):
                checksum.update(part)
                file.write(part)
            file.write(checksum.digest())
            file.flush()
            os.fsync(handle)
    except BaseException:
        os.unlink(name)
        raise
    return Path(name)


def publish(written: Path, path: Path) -> None:
    """Rename a finished file, and make the new name survive a power cut."""
    try:
        written.replace(path)
    except OSError:
        written.unlink()
        raise
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def read_snapshot(path: str | os.PathLike[str]) -> Any:
    """The tree in `path`. Nothing is parsed until the whole file has passed its checksum."""
    try:
        with open(path, "rb") as file:
            version, length = _verify(file)
            tree = msgpack.unpackb(
                file.read(length),
                ext_hook=lambda _, layout: _read_array(file, layout),
                strict_map_key=False,
            )
            return upgrade(tree, version)
    except OSError as error:
        raise SnapshotError(f"{path}: {error.strerror}") from None


def _set_aside(value: object, arrays: list[memoryview]) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if (
        not isinstance(value, np.ndarray)
        or value.dtype.kind not in _NUMERIC
        or value.dtype.hasobject
    ):
        raise TypeError(f"a snapshot cannot hold {getattr(value, 'dtype', type(value))}")
    arrays.append(value.ravel().view(np.uint8).data)
    return msgpack.ExtType(_ARRAY, msgpack.packb([_describe(value.dtype), value.shape]))


@functools.cache
def _describe(dtype: np.dtype[Any]) -> str | bytes:
    """NumPy's own description, as in a .npy file. That of a struct is packed once more."""
    return bytes(msgpack.packb(dtype.descr)) if dtype.names else dtype.str


@functools.cache
def _described(description: str | bytes) -> np.dtype[Any]:
    return _dtype(msgpack.unpackb(description) if isinstance(description, bytes) else description)


def _dtype(descr: str | list[Any]) -> np.dtype[Any]:
    """MessagePack has turned the tuples that NumPy needs into lists."""
    if isinstance(descr, str):
        return np.dtype(descr)
    return np.dtype([(name, _dtype(kind), *map(tuple, shape)) for name, kind, *shape in descr])


def _read_array(file: BinaryIO, layout: bytes) -> Array:
    dtype, shape = msgpack.unpackb(layout)
    return np.fromfile(file, _described(dtype), math.prod(shape)).reshape(shape)


def _verify(file: BinaryIO) -> tuple[int, int]:
    """Check the file, leave it at the start of the tree, and return its version and length."""
    header = file.read(HEADER.size)
    if len(header) < HEADER.size or not header.startswith(MAGIC):
        raise DamagedSnapshotError(f"{file.name} is damaged, or is not a snapshot")
    checksum = xxh3_128(header)
    end = os.fstat(file.fileno()).st_size - CHECKSUM_BYTES
    for start in range(HEADER.size, end, _BLOCK_BYTES):
        checksum.update(file.read(min(_BLOCK_BYTES, end - start)))
    if file.read() != checksum.digest():
        raise DamagedSnapshotError(
            f"{file.name} is damaged: it fails its checksum, so it was cut short or altered"
        )
    _, version, length = HEADER.unpack(header)
    if version > VERSION:
        raise SnapshotError(
            f"{file.name} was written by a newer release (snapshot version {version}; this one "
            f"reads up to {VERSION}); upgrade stream-knn"
        )
    file.seek(HEADER.size)
    return version, length
