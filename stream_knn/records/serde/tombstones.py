"""Finds the id in the key of a tombstone, whichever serializer wrote that key.

A key does not say how it was written, so these rules hold:

- Text is always an id as it stands, even where it looks like JSON.
- A key that also spells an id in a known encoding names that id too, and both are forgotten.
- A key that is encoded, but whose id is not certain, has a cause for a dead letter. No id is
  guessed, since a wrong guess would erase another item.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Final, NamedTuple

import msgspec

from stream_knn.config import Config
from stream_knn.records.coercion import MAX_TEXT, Id, show
from stream_knn.records.paths import lookup
from stream_knn.records.serde import connect
from stream_knn.records.serde.codecs import UNDECODABLE, decode_json

_INTEGER_BYTES: Final = (4, 8)  # Kafka's IntegerSerializer and LongSerializer
_FRAME_BYTES: Final = 5  # a zero byte and a schema's id, which a registry counts from 1
_CONTROL: Final = re.compile(rb"[\x00-\x1f\x7f]")
_NOT_IN_TEXT: Final = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")  # all but tabs and line ends
_STRUCT: Final = re.compile(r"Struct\{(.*)\}", re.DOTALL)  # as Connect's StringConverter prints one
_NEXT_COLUMN: Final = re.compile(r",(?=\w+=)")
_LIKE_A_MAP: Final = re.compile(r"\s*\{[^:=]*[:=]")  # A GUID in braces is not one.
_ID_RULE: Final = Id()


class KeyIds(NamedTuple):
    ids: list[str]
    """The ids to forget."""
    doubt: str | None = None
    """Why the item that was meant may not be among them."""


class KeyReader:
    """`field` is the id's field, and `decode` the decoder of the config's format."""

    def __init__(self, config: Config, field: str, decode: Callable[[bytes], Any]) -> None:
        self._format, self._field, self._decode = config.kafka.format, field, decode
        self._changes = config.kafka.envelope == "debezium"

    def read(self, key: bytes | None) -> KeyIds:
        """Raises `RegistryUnavailable` if an Avro schema cannot be fetched for now."""
        if not key:
            return KeyIds([], f"{self._field}: is missing, and the message has no key to give it")
        text = _as_text(key)
        # With Debezium's envelope a key that looks encoded always is, so its text is no id.
        literal = [text] if text and len(text) <= MAX_TEXT and not self._changes else []
        try:
            id = self._id_in(self._decoded(key, text))
        except UNDECODABLE as error:
            done = "only an item with that very text as its id" if literal else "nothing"
            shown = show(key if text is None else text)
            return KeyIds(
                literal,
                f"{self._field}: the key {shown} gives no certain id, so {done} is forgotten: "
                f"{str(error)[:200]}",
            )
        return KeyIds([id] if text == id else [*literal, id])

    def _decoded(self, key: bytes, text: str | None) -> Any:
        if key[0] == 0 and len(key) > _FRAME_BYTES and any(key[1:_FRAME_BYTES]):
            return self._framed(key)
        # Almost any lone byte is valid MessagePack, so only a control byte is taken for that.
        if self._format == "msgpack" and (len(key) > 1 or _CONTROL.match(key)):
            with suppress(*UNDECODABLE):
                return msgspec.msgpack.decode(key)
        if text is not None and not _NOT_IN_TEXT.search(text):
            return _parse(text)
        return _integer(key)

    def _framed(self, key: bytes) -> Any:
        """A key that starts as a registry's do. So do most longs from 2**24 on."""
        may_be_long = len(key) in _INTEGER_BYTES
        try:
            if self._format == "avro":
                return self._decode(key)
            body = msgspec.json.decode(key[_FRAME_BYTES:])
        except UNDECODABLE:
            if may_be_long:
                return _integer(key)
            if self._format == "avro":
                raise
            raise ValueError('it has a schema\'s id, which needs kafka.format = "avro"') from None
        if may_be_long:
            raise ValueError("it reads both as a long and as JSON after a schema's id")
        return body

    def _id_in(self, decoded: Any) -> str:
        value = connect.unwrap(decoded)
        if isinstance(value, dict):
            # Even a lone column of another name may be something else, such as a customer's id.
            columns, value = list(value), lookup(value, self._field)
            if value is None:
                raise ValueError(f"it has no {self._field!r} among its columns {show(columns)}")
        id: str | None = _ID_RULE.one(value)
        if id is None:
            raise ValueError("it is empty")
        return id


def _as_text(key: bytes) -> str | None:
    """A leading zero byte marks a number or a registry's frame."""
    with suppress(UnicodeDecodeError):
        return key.decode() if key[0] else None
    return None


def _parse(text: str) -> Any:
    """What text spells as JSON or as a printed struct, or else the text itself."""
    if struct := _STRUCT.fullmatch(text):
        columns = (each.partition("=") for each in _NEXT_COLUMN.split(struct[1]))
        return {name: value for name, _, value in columns}
    if text.lstrip().startswith(('"', "{", "[")):
        with suppress(*UNDECODABLE):
            return decode_json(text)
    if _LIKE_A_MAP.match(text):
        raise ValueError("it looks like a map, but is not JSON")
    return text


def _integer(key: bytes) -> int:
    """A big-endian integer, unless the bytes are as likely to be something else."""
    if len(key) in _INTEGER_BYTES:
        is_small = key[0] in (0, 0xFF)
        # Text in another encoding has no control byte. A double or a little-endian number has
        # its zeros at the end.
        if is_small or (key[0] < 0x80 and _CONTROL.search(key) and any(key[len(key) // 2 :])):
            return int.from_bytes(key, "big", signed=True)
    raise ValueError("it is neither UTF-8 text nor clearly a big-endian integer of 4 or 8 bytes")
