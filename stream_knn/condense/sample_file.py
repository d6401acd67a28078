"""Reads a sample file for `condense`, and writes the rows that it keeps."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import CANCEL, FORGET, SAMPLE, Batch
from stream_knn.condense.selection import select
from stream_knn.config import Config
from stream_knn.errors import UserError
from stream_knn.records.coercion import Number
from stream_knn.records.files.event_order import EventOrder
from stream_knn.records.files.reader import FileReader
from stream_knn.records.files.writer import check_writable, write_records
from stream_knn.records.paths import locate
from stream_knn.records.rejections import Problem


class Condensed(NamedTuple):
    samples: int
    kept: int
    problems: list[Problem]


def condense_file(config: Config, path: Path, out: Path) -> Condensed:
    check_writable(out)
    reader = FileReader(config, path, SAMPLE)
    batches, numbers = zip(*((part.batch, part.rows) for part in reader), strict=True)
    events, rows = Batch.concatenate(batches), np.concatenate(numbers)
    order = np.argsort(EventOrder(reader.timed).keys(events, rows), kind="stable")
    order = order[events.roles[order] != CANCEL]
    # Only an id's last event counts: a correction replaces a sample, and a forget removes it.
    last = np.fromiter(dict(zip(events.ids[order], range(len(order)), strict=True)).values(), int)
    standing = order[np.sort(last)]
    standing = standing[events.roles[standing] != FORGET]
    if not len(standing):
        raise UserError(f"{path}: no row has both features and a target")
    kept = rows[standing[select(config, events.take(standing))]]
    write_records(out, _whole_rows(FileReader(config, path, SAMPLE), kept))
    return Condensed(len(standing), len(kept), reader.rejections.problems)


def _whole_rows(reader: FileReader, rows: Array) -> list[dict[str, Any]]:
    """These rows with all their fields, and with numbers as numbers even if the file had text."""
    records = []
    for part in reader:
        positions = part.positions[np.isin(part.rows, rows)]
        found = part.chunk.records(positions)
        names = list(found[0]) if found else []
        for field, (at, path) in locate(reader.numbers, names).items():
            read = Number().many(part.chunk.columns[field])[0][positions].tolist()
            for record, number in zip(found, read, strict=True):
                if not path and isinstance(record.get(names[at]), str):
                    record[names[at]] = number if number == number else None
        records += found
    return records
