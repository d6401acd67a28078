"""What every format of file offers, and how a name tells the format and compression."""

import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Final, NamedTuple, Protocol

import pyarrow as pa

from stream_knn.arrays import Array
from stream_knn.errors import UserError
from stream_knn.records.coercion import Column, Faults

# How much of a file is read at a time. No row of a CSV file may be longer.
CHUNK_BYTES: Final = 4 << 20

_COMPRESSIONS: Final = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_FORMATS: Final = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".msgpack", ".mpk"), "msgpack"),
}


class Chunk(NamedTuple):
    """Consecutive data rows of a file."""

    columns: dict[str, Column]
    size: int
    faults: Faults
    """Rows that could not even be split into fields. They are blank in `columns`."""
    records: Callable[[Array], list[dict[str, Any]]]
    """Gives the rows at some positions whole, with the fields that were not asked for."""


class Source(Protocol):
    @property
    def names(self) -> list[str]:
        """The fields, as far as the start of the file shows them."""

    def present(self, fields: Collection[str]) -> set[str]:
        """Those of the fields that the file has."""

    def chunks(self, fields: Collection[str], numbers: Collection[str] = ()) -> Iterator[Chunk]:
        """Read these fields, of which `numbers` are expected to hold numbers."""


def suffix_of(path: Path) -> str:
    """The suffix that names the format, under any that names a compression."""
    packed = path.suffix.lower() in (*_COMPRESSIONS, ".zip")
    return (path.with_suffix("") if packed else path).suffix.lower()


def format_of(path: Path) -> str:
    if (form := _FORMATS.get(suffix_of(path))) is None:
        raise UserError(
            f"{path}: cannot tell the format; the name must end in .csv, .tsv, .jsonl, .parquet "
            "or .msgpack, which .gz may follow"
        )
    return form


def compression_of(path: Path) -> str | None:
    return _COMPRESSIONS.get(path.suffix.lower())


@contextmanager
def file_errors(path: Path) -> Iterator[None]:
    """Turns a failure to read a file into an error for its user."""
    try:
        yield
    except (OSError, EOFError, pa.ArrowException, zipfile.BadZipFile, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        if isinstance(error, UnicodeError) or "UTF8" in cause:
            cause = f"the text is not UTF-8; save it as UTF-8 ({cause})"
        raise UserError(f"{path}: {cause}") from None


def open_bytes(path: Path) -> IO[bytes]:
    if path.suffix.lower() != ".zip":
        stream: IO[bytes] = pa.input_stream(str(path), compression_of(path))
        return stream
    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
        if len(members) != 1:
            raise UserError(f"{path}: holds {len(members)} files; unpack the one to read")
        return archive.open(members[0])
