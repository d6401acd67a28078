"""Unwraps Debezium's change events to the rows that they describe."""

import base64
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any, Final

import numpy as np

from stream_knn.batch import FORGET, OUTCOME, SAMPLE, Array
from stream_knn.records.codecs import UNDECODABLE
from stream_knn.records.filters import SKIP
from stream_knn.records.values import Column

# The operation, under the name that Debezium's own flattening gives it, and as plain `op` unless
# the table has such a column.
OPERATION: Final = "__op"
ADDED_FIELDS: Final = ("op", OPERATION)

_CREATE, _UPDATE, _DELETE, _SNAPSHOT = "c", "u", "d", "r"
_EPOCH: Final = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECONDS: Final = {
    "io.debezium.time.Date": 86_400_000_000,
    "org.apache.kafka.connect.data.Date": 86_400_000_000,
    "io.debezium.time.Timestamp": 1000,
    "org.apache.kafka.connect.data.Timestamp": 1000,
    "io.debezium.time.MicroTimestamp": 1,
    "io.debezium.time.NanoTimestamp": 0.001,
}
# NUMERIC columns have no bound, but no number that is used here needs more characters.
_LONGEST_DECIMAL: Final = 256


def is_event(record: dict[str, Any]) -> bool:
    body = _payload(record)
    return isinstance(body, dict) and "op" in body and ("after" in body or "before" in body)


def unwrap(event: dict[str, Any]) -> dict[str, Any]:
    """The row after the change, or before a delete. Without a row, only the operation is given."""
    body = _payload(event)
    if body is None:
        return {OPERATION: None}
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
                row = row | dict(_logical_values(row, part["fields"]))
    except (*UNDECODABLE, LookupError, AttributeError, ArithmeticError):
        raise ValueError("schema: does not describe this change event") from None
    return {"op": operation, **row, OPERATION: operation}


def wrap(row: dict[str, Any]) -> dict[str, Any]:
    """The change event that `unwrap` takes back to this row."""
    operation = row.get(OPERATION) or (_DELETE if row.get("op") == _DELETE else _CREATE)
    return {"op": operation, "before" if operation == _DELETE else "after": row}


def key_id(key: Any, field: str) -> Any:
    """The id in a decoded key, which is a struct of the primary key's columns."""
    body = _payload(key) if isinstance(key, dict) else key
    return body.get(field) if isinstance(body, dict) else body


def adjust_roles(roles: Array, operations: Column, keyed: bool) -> None:
    """Apply what an event's operation says about the role that the filters gave its row."""
    kinds = np.fromiter(operations, object, len(roles))
    # A deleted row still shows its last status, which must not ask or teach anything again.
    roles[np.equal(kinds, np.array(None)) | ((kinds == _DELETE) & (roles != FORGET))] = SKIP
    # A row that had its outcome before the snapshot never had a query, so it must stand alone.
    # With keys it cannot, since every shard reads every outcome.
    if not keyed:
        roles[(kinds == _SNAPSHOT) & (roles == OUTCOME)] = SAMPLE


def _payload(record: dict[str, Any]) -> Any:
    return record["payload"] if "payload" in record and "schema" in record else record


def _logical_values(row: dict[str, Any], columns: list[dict[str, Any]]) -> list[tuple[str, Any]]:
    decoded: list[tuple[str, Any]] = []
    for column in columns:
        kind, name = column.get("name"), column["field"]
        if kind is None or (value := row.get(name)) is None:
            continue
        if kind in _MICROSECONDS:
            decoded.append((name, _moment(value, _MICROSECONDS[kind])))
        elif kind == "org.apache.kafka.connect.data.Decimal" and isinstance(value, str):
            decoded.append((name, _decimal(value, column["parameters"]["scale"])))
        elif kind == "io.debezium.data.VariableScaleDecimal":
            decoded.append((name, _decimal(value["value"], value["scale"])))
    return decoded


def _moment(count: int, microseconds: float) -> datetime | str:
    try:
        return _EPOCH + timedelta(microseconds=int(count) * microseconds)
    except OverflowError:  # PostgreSQL's infinity, which matters only if the field is read.
        return "infinity"


def _decimal(text: str, scale: str | int) -> Decimal | str:
    if len(text) > _LONGEST_DECIMAL:
        return text
    return Decimal(int.from_bytes(base64.b64decode(text), "big", signed=True)).scaleb(-int(scale))
