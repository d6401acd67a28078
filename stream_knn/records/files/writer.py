"""Writes records in the format that a file's name asks for."""

import csv
import io
from datetime import date
from pathlib import Path
from typing import IO, Any

import msgspec
import pyarrow as pa
from pyarrow import parquet

from stream_knn.errors import UserError
from stream_knn.records.files.source import compression_of, format_of, suffix_of
from stream_knn.records.paths import leaves, lookup


def check_writable(path: Path) -> None:
    format_of(path)
    if path.suffix.lower() == ".zip":
        raise UserError(f"{path}: zip files are only read; end the name in .gz instead")


def write_records(path: Path, records: list[dict[str, Any]]) -> None:
    form = format_of(path)
    if form == "parquet":
        names = dict.fromkeys(name for record in records for name in record)
        columns = {name: _typed([record.get(name) for record in records]) for name in names}
        parquet.write_table(pa.table(columns), path)
        return
    with pa.output_stream(str(path), compression_of(path)) as stream:
        if form == "json":
            stream.write(msgspec.json.Encoder().encode_lines(records))
        elif form == "msgpack":
            stream.write(b"".join(map(msgspec.msgpack.encode, records)))
        else:
            _write_delimited(stream, records, "\t" if suffix_of(path) in (".tsv", ".tab") else ",")


def _typed(values: list[Any]) -> Any:
    try:
        return pa.array(values)
    except pa.ArrowException, OverflowError:  # A column has one type, and text holds them all.
        return pa.array([None if value is None else str(_cell(value)) for value in values])


def _write_delimited(stream: IO[bytes], records: list[dict[str, Any]], separator: str) -> None:
    names = list(dict.fromkeys(name for record in records for name in leaves(record)))
    with io.TextIOWrapper(stream, "utf-8", newline="") as text:
        writer = csv.writer(text, delimiter=separator, lineterminator="\n")
        writer.writerow(names)
        writer.writerows([_cell(lookup(record, name)) for name in names] for record in records)


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return msgspec.json.encode(value).decode()
    return value.isoformat() if isinstance(value, date) else value
