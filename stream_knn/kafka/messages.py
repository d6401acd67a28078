"""Kafka messages as the worker reads and writes them."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from aiokafka import TopicPartition

Headers = Sequence[tuple[str, bytes | None]]
Message = tuple[bytes | None, bytes | None, Headers]  # the key, value and headers to write


class KafkaRecord(Protocol):
    """A message as it was fetched."""

    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: Headers


class Address(NamedTuple):
    """All that a reply needs of its message."""

    key: bytes | None
    headers: Headers
    timestamp: int


class Failure(NamedTuple):
    """A message that cannot be used, and so gets a dead letter, or an ask that has no answer."""

    partition: TopicPartition
    record: KafkaRecord
    cause: str
    id: str | None
    is_query: bool


def size_of(message: Message) -> int:
    """About the bytes that a message takes, less the overhead that every message has."""
    key, value, headers = message
    size = len(key or b"") + len(value or b"")
    for name, content in headers:
        size += len(name.encode()) + len(content or b"") + 2  # and a byte for each length
    return size
