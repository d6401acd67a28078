"""Bytes to records and back, in each message format."""

import json
from collections.abc import Callable
from typing import Any, Final

import msgspec

from stream_knn.config import Config

# Kafka's own default limit. A message is refused by its length, before any of it is decoded.
MAX_MESSAGE_BYTES: Final = 1 << 20

UNDECODABLE: Final = (ValueError, TypeError, OverflowError, RecursionError, msgspec.DecodeError)


def encoder(config: Config, topic: str = "predictions") -> Callable[[object], bytes]:
    """Encodes a prediction, an error reply or a record, for one of `[kafka.topics]`."""
    if config.kafka.format == "avro":
        from stream_knn.records.serde.avro import AvroEncoder

        return AvroEncoder(config, topic).encode
    module = msgspec.json if config.kafka.format == "json" else msgspec.msgpack
    encode: Callable[[object], bytes] = module.Encoder().encode
    return encode


def alert_encoder(config: Config) -> Callable[[object], bytes]:
    """Encodes an `Alert` for the alerts topic."""
    return encoder(config, "alerts")


def decoder(config: Config) -> Callable[[bytes], Any]:
    """Decodes a whole message to plain data. Raises one of `UNDECODABLE` for a bad one."""
    if config.kafka.format == "avro":
        from stream_knn.records.serde.avro import AvroDecoder

        return AvroDecoder(config).decode
    return decode_json if config.kafka.format == "json" else msgspec.msgpack.decode


def reply_decoder(config: Config) -> Callable[[bytes], Any]:
    """Decodes what `encoder` wrote for the predictions topic, with no call to a registry."""
    if config.kafka.format == "avro":
        from stream_knn.records.serde.avro import AvroEncoder

        return AvroEncoder(config, "predictions").read_back
    return decoder(config)


def decode_json(message: bytes | str) -> Any:
    """JSON, with the NaN that Python's producers write for a missing number."""
    try:
        return msgspec.json.decode(message)
    except msgspec.DecodeError:
        return json.loads(message)


def decode_record(
    decode: Callable[[Any], Any], message: bytes | str, name: str
) -> dict[str, Any] | None:
    """Decode a message in the format called `name` to a map, or to None if it spells null.

    Raises ValueError with the cause.
    """
    if len(message) > MAX_MESSAGE_BYTES:
        raise ValueError(
            f"the record has {len(message):,} bytes; the limit is {MAX_MESSAGE_BYTES:,}"
        )
    try:
        return as_record(decode(message))
    except RecursionError:
        raise ValueError("the record is nested too deeply") from None
    except UNDECODABLE as error:
        raise ValueError(f"not a {name} record: {str(error)[:200]}") from None


def as_record(record: Any) -> dict[str, Any] | None:
    """A map of fields, or None for a tombstone."""
    if record is not None and not isinstance(record, dict):
        raise ValueError(f"expected a map of fields, got {type(record).__name__}")
    return record
