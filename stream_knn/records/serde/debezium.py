"""Unwraps Debezium's change events to the rows that they describe."""

from collections.abc import Mapping
from typing import Any, Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import FORGET, OUTCOME, QUERY, SAMPLE, UPDATE, Batch
from stream_knn.records.coercion import Column
from stream_knn.records.filters import SKIP
from stream_knn.records.schema import RecordSchema
from stream_knn.records.serde.connect import MISMATCH, decode_logical

# An unwrapped row holds its operation under the name that Debezium's own flattening gives it.
# It also holds it as plain `op`, unless the table has such a column.
OPERATION: Final = "__op"
ADDED_FIELDS: Final = ("op", OPERATION)

_CREATE, _UPDATE, _DELETE, _SNAPSHOT = "c", "u", "d", "r"
# A tombstone follows each delete, and is all that compaction leaves of it.
TOMBSTONE: Final = dict.fromkeys(ADDED_FIELDS, _DELETE)


def is_event(record: dict[str, Any]) -> bool:
    body = _payload(record)
    return isinstance(body, dict) and "op" in body and ("after" in body or "before" in body)


def unwrap(event: dict[str, Any]) -> dict[str, Any] | None:
    """The row after the change, or before a delete; None for a tombstone.

    Without a row, only the operation is given.
    """
    body = _payload(event)
    if body is None:
        return None
    if not isinstance(body, dict) or not isinstance(operation := body.get("op"), str):
        raise ValueError(
            "op: is missing, so this is not a Debezium change event; if the connector already "
            "flattens its events, remove kafka.envelope"
        )
    if operation not in (_CREATE, _UPDATE, _DELETE, _SNAPSHOT):
        return {OPERATION: None}
    side = "before" if operation == _DELETE else "after"
    row = body.get(side)
    if row is None and operation == _DELETE:
        row = {}
    if not isinstance(row, dict):
        raise ValueError(f"{side}: expected the row as a map")
    try:
        for part in event["schema"]["fields"] if event.get("schema") else ():
            if part["field"] == side:
                row = decode_logical(row, part)
    except MISMATCH:
        raise ValueError("schema: does not describe this change event") from None
    return {"op": operation, **row, OPERATION: operation}


def wrap(row: dict[str, Any]) -> dict[str, Any]:
    """The change event that `unwrap` takes back to this row."""
    operation = row.get(OPERATION) or (_DELETE if row.get("op") == _DELETE else _CREATE)
    return {"op": operation, "before" if operation == _DELETE else "after": row}


def adjust_roles(
    roles: Array, columns: Mapping[str, Column], schema: RecordSchema, takes_queries: bool = True
) -> None:
    """Apply what an event's operation says about the role that the filters gave its row."""
    kinds = np.fromiter(columns[OPERATION], object, len(roles))
    # A deleted row still shows its last status, which must not ask or teach anything again.
    roles[np.equal(kinds, np.array(None)) | ((kinds == _DELETE) & (roles != FORGET))] = SKIP
    # A row that had its outcome before the snapshot never had a query, so it must stand alone.
    # With keys it cannot, since every shard reads every outcome.
    if schema.config.fields.key is None:
        roles[(kinds == _SNAPSHOT) & (roles == OUTCOME)] = SAMPLE
    # Nor is a row that is seen for the first time open yet, so there `when.query` wins.
    new = ((kinds == _SNAPSHOT) | (kinds == _CREATE)) & (roles == UPDATE)
    if takes_queries and new.any():
        roles[new] = schema.filters.winners(columns, len(roles), {QUERY}, UPDATE)[new]


def clear_false_times(batch: Batch, operations: Column | None) -> None:
    """Take from forgets the times that do not say when they happened.

    A delete shows the times that its row had, or 1970 in each NOT NULL column that the database
    did not log. The latter outlives flattening, so it is cleared with no envelope too.
    """
    forgets = (batch.roles == FORGET).nonzero()[0]
    deletes = [operations is not None and operations[at] == _DELETE for at in forgets]
    for times in (batch.time, batch.label_time):
        times[forgets[np.array(deletes, bool) | (times[forgets] == 0)]] = np.nan


def _payload(record: dict[str, Any]) -> Any:
    return record["payload"] if "payload" in record and "schema" in record else record
