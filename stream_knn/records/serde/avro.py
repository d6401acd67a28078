"""Avro in Confluent's framing: a zero byte, a schema's id in the registry, then the record."""

import io
import json
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from importlib.resources import files
from typing import Any, Final

import msgspec

from stream_knn.config import Config
from stream_knn.errors import ConfigError
from stream_knn.records.coercion import Coercer, Number, Vector
from stream_knn.records.schema import TOPIC_ROLES, RecordSchema
from stream_knn.records.serde.errors import RegistryUnavailable

try:
    import fastavro
    from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
    from confluent_kafka.schema_registry.error import SchemaRegistryError
except ImportError:
    raise ConfigError('kafka.format = "avro" needs the avro extra: pip install ".[avro]"') from None

_FRAMING: Final = struct.Struct(">BI")
_TIMEOUT_SECONDS: Final = 5
_CACHED_SCHEMAS: Final = 1024
# The registry's own code for an unknown id. Any other 404 means a wrong URL, not a bad message.
_NO_SUCH_SCHEMA: Final = 40403
# For a higher id the registry gives a plain 404, which would pass for an outage.
_LAST_SCHEMA_ID: Final = 2**31 - 1
_UNKNOWN_SCHEMA: Final = "its schema is not in the registry"
_INCOMPATIBLE: Final = (409, 422)


class _RegistryClient:
    def __init__(self, config: Config) -> None:
        registry = config.kafka.registry
        assert registry is not None
        self._url = registry.url
        settings = {"url": registry.url, "timeout": _TIMEOUT_SECONDS, "max.retries": 0}
        if login := registry.credentials():
            settings["basic.auth.user.info"] = ":".join(login)
        if registry.ca_file:
            settings["ssl.ca.location"] = registry.ca_file
        self._client = SchemaRegistryClient(settings)

    @contextmanager
    def asking(self) -> Iterator[SchemaRegistryClient]:
        try:
            yield self._client
        except SchemaRegistryError as error:
            if error.error_code == _NO_SUCH_SCHEMA:
                raise ValueError(_UNKNOWN_SCHEMA) from None
            if error.http_status_code in _INCOMPATIBLE:
                raise ConfigError(f"the schema registry refused a schema: {error}") from None
            raise RegistryUnavailable(
                f"the schema registry at {self._url} answered HTTP {error.http_status_code}"
            ) from None
        except Exception as error:  # The client lets its HTTP library's own errors through.
            raise RegistryUnavailable(
                f"the schema registry at {self._url} gave no answer: {error}"
            ) from None


class AvroDecoder:
    def __init__(self, config: Config) -> None:
        self._registry = _RegistryClient(config)
        self._schema = lru_cache(_CACHED_SCHEMAS)(self._fetch)

    def decode(self, message: bytes) -> Any:
        if len(message) < _FRAMING.size or message[0]:
            raise ValueError("it does not start with a zero byte and a schema's id")
        if (number := _FRAMING.unpack_from(message)[1]) > _LAST_SCHEMA_ID:
            raise ValueError(_UNKNOWN_SCHEMA)
        schema = self._schema(number)
        body = io.BytesIO(message[_FRAMING.size :])
        try:
            record = fastavro.schemaless_reader(body, schema)
        except EOFError, LookupError, ArithmeticError, MemoryError:
            raise ValueError("it does not fit its schema") from None
        if body.read(1):
            raise ValueError("it is longer than its schema allows")
        return record

    def _fetch(self, number: int) -> Any:
        with self._registry.asking() as client:
            schema = client.get_schema(number)
        return self._parse(schema, {})

    def _parse(self, schema: Schema, named: dict[str, Any]) -> Any:
        if schema.schema_type not in (None, "AVRO"):
            raise ValueError(f"its schema is {schema.schema_type}")
        for reference in schema.references or ():
            if reference.name not in named:
                with self._registry.asking() as client:
                    other = client.get_version(reference.subject or "", reference.version or 0)
                self._parse(other.schema, named)
        return fastavro.parse_schema(json.loads(schema.schema_str or ""), named)


class AvroEncoder:
    """Writes for one of `[kafka.topics]`, and registers its schema as `<topic>-value`."""

    def __init__(self, config: Config, topic: str) -> None:
        self._registry, self._nests = _RegistryClient(config), topic in TOPIC_ROLES
        self._subject = f"{getattr(config.kafka.topics, topic)}-value"
        self._schema = _topic_schema(config, topic)
        self._parsed = fastavro.parse_schema(self._schema)

    @cached_property
    def _framing(self) -> bytes:
        with self._registry.asking() as client:
            number = client.register_schema(self._subject, Schema(json.dumps(self._schema), "AVRO"))
        return _FRAMING.pack(0, number)

    def encode(self, value: object) -> bytes:
        record = msgspec.to_builtins(value)
        message = io.BytesIO()
        message.write(self._framing)
        fastavro.schemaless_writer(message, self._parsed, _nest(record) if self._nests else record)
        return message.getvalue()

    def read_back(self, message: bytes) -> Any:
        """Decode a message that has this encoder's schema."""
        return fastavro.schemaless_reader(io.BytesIO(message[_FRAMING.size :]), self._parsed)


def _topic_schema(config: Config, topic: str) -> Any:
    if topic not in TOPIC_ROLES:
        name = "alert" if topic == "alerts" else "prediction"
        return json.loads(files("stream_knn").joinpath(f"schemas/{name}.avsc").read_bytes())
    fields = RecordSchema(config).sent_fields(TOPIC_ROLES[topic])
    row = _record_schema("Record", _nest(fields))
    if config.kafka.envelope != "debezium":
        return row
    sides = [_optional("before", row), _optional("after", "Record")]
    return {"type": "record", "name": "Change", "fields": [_optional("op", "string"), *sides]}


def _record_schema(name: str, fields: dict[str, Any]) -> dict[str, Any]:
    for field in fields:
        if not re.fullmatch(r"[A-Za-z_]\w*", field, re.ASCII):
            raise ConfigError(f"{field!r} cannot name an Avro field; use letters, digits and '_'")
    entries = [_optional(field, _type(f"{name}_{field}", each)) for field, each in fields.items()]
    return {"type": "record", "name": name, "fields": entries}


def _type(name: str, content: Coercer | dict[str, Any]) -> Any:
    if isinstance(content, dict):
        return _record_schema(name, content)
    if isinstance(content, Vector):
        return {"type": "array", "items": "double"}
    return "double" if isinstance(content, Number) else "string"


def _optional(name: str, kind: Any) -> dict[str, Any]:
    return {"name": name, "type": ["null", kind], "default": None}


def _nest(flat: dict[str, Any]) -> dict[str, Any]:
    """Dotted names as nested maps, since Avro's names have no dots."""
    nested: dict[str, Any] = {}
    for path, value in flat.items():
        *parents, name = path.split(".")
        place = nested
        for parent in parents:
            place = place.setdefault(parent, {})
        place[name] = _nest(value) if isinstance(value, dict) else value
    return nested
