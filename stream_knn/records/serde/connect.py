"""Kafka Connect's JSON with its schema block, `{"schema": ..., "payload": ...}`."""

import base64
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any, Final

from stream_knn.records.serde.codecs import UNDECODABLE

WRAPPER_FIELDS: Final = frozenset({"schema", "payload"})
# What a schema that does not describe its value can raise.
MISMATCH: Final = (*UNDECODABLE, LookupError, AttributeError, ArithmeticError)

_UTC_EPOCH: Final = datetime(1970, 1, 1, tzinfo=UTC)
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


def is_named_in(fields: Iterable[str]) -> bool:
    """Whether a config finds its fields by paths such as `payload.km`, and so needs the wrapper."""
    return any(field.partition(".")[0] in WRAPPER_FIELDS for field in fields)


def unwrap(value: Any) -> Any:
    """The payload of a wrapper, with its logical types decoded. Anything else stays as it is."""
    if not isinstance(value, dict) or value.keys() != WRAPPER_FIELDS:
        return value
    try:
        return decode_logical(value["payload"], value["schema"] or {})
    except MISMATCH:
        raise ValueError("schema: does not describe its payload") from None


def decode_logical(value: Any, schema: dict[str, Any]) -> Any:
    """The value with its dates, timestamps and decimals as such. Raises one of `MISMATCH`."""
    if value is None:
        return None
    kind = schema.get("name")
    if kind in _MICROSECONDS:
        return _moment(value, _MICROSECONDS[kind])
    if kind == "org.apache.kafka.connect.data.Decimal" and isinstance(value, str):
        return _decimal(value, schema["parameters"]["scale"])
    if kind == "io.debezium.data.VariableScaleDecimal":
        return _decimal(value["value"], value["scale"])
    if "fields" in schema:
        return value | {
            name: decode_logical(value[name], column)
            for column in schema["fields"]
            if ("name" in column or "fields" in column) and (name := column["field"]) in value
        }
    return value


def _moment(count: int, microseconds: float) -> datetime | str:
    try:
        return _UTC_EPOCH + timedelta(microseconds=int(count) * microseconds)
    except OverflowError:  # PostgreSQL's infinity, which matters only if the field is read.
        return "infinity"


def _decimal(text: str, scale: str | int) -> Decimal | str:
    if len(text) > _LONGEST_DECIMAL:
        return text
    return Decimal(int.from_bytes(base64.b64decode(text), "big", signed=True)).scaleb(-int(scale))
