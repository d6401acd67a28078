"""Delivers messages at least once, in order within a partition, and says when it has."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import zip_longest
from typing import Any, Final, NamedTuple

from aiokafka import AIOKafkaProducer
from aiokafka.errors import (
    ClusterAuthorizationFailedError,
    KafkaError,
    MessageSizeTooLargeError,
    RecordListTooLargeError,
    TopicAuthorizationFailedError,
)

from stream_knn.config.kafka import Kafka
from stream_knn.kafka.connection import (
    CLOSE_SECONDS,
    RETRY_SECONDS,
    BrokerError,
    Options,
    finish_within,
)
from stream_knn.kafka.partitioner import partitions_of
from stream_knn.kafka.unpacking import Headers

Message = tuple[bytes | None, bytes | None, Headers]  # key, value, headers
Shrink = Callable[[str, Message], Message]

BATCH_BYTES: Final = 1 << 19  # half of what a topic takes by default
# `put` waits while this much is queued: the back-pressure that bounds memory when output is slow.
QUEUE_BYTES: Final = 1 << 22
_RECEIPT_BYTES: Final = 4096
_MESSAGE_BYTES: Final = 100  # Python's own, for each message

_FORBIDDEN: Final = (TopicAuthorizationFailedError, ClusterAuthorizationFailedError)
_TOO_LARGE: Final = (MessageSizeTooLargeError, RecordListTooLargeError)


class _Parcel(NamedTuple):
    """One record batch, and the messages in it."""

    topic: str
    lane: int
    """The partition."""
    builder: Any
    messages: list[Message]


def _refuse(topic: str, message: Message) -> Message:
    raise BrokerError(f"{topic} refuses a message of {len(message[1] or b''):,} bytes as too large")


class Publisher:
    """`shrink` is given a message that a topic refuses for its size, and returns a smaller one."""

    def __init__(self, kafka: Kafka, options: Options, shrink: Shrink = _refuse) -> None:
        self._options, self._shrink = options | {"compression_type": kafka.compression}, shrink
        self._producer: Any = None
        self._batch_bytes = BATCH_BYTES
        self._queued: defaultdict[str, list[Message]] = defaultdict(list)
        self._queued_bytes = 0
        self._receipts: list[Callable[[], None]] = []
        self._has_work, self._has_room = asyncio.Event(), asyncio.Event()
        self._busy_since: float | None = None
        self._error: KafkaError | None = None

    async def put(
        self, messages: Mapping[str, list[Message]], on_delivery: Callable[[], None] | None = None
    ) -> None:
        """Queue messages by topic. `on_delivery` runs once they, and all before, are safe."""
        while self._queued_bytes >= QUEUE_BYTES:
            self._has_room.clear()
            await self._has_room.wait()
        for topic, batch in messages.items():
            self._queued[topic] += batch
            self._queued_bytes += _weight(batch)
        if on_delivery:
            self._queued_bytes += _RECEIPT_BYTES
            self._receipts.append(on_delivery)
        self._has_work.set()

    async def run(self) -> None:
        """Whatever is queued while one delivery is in flight goes out together in the next."""
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            queued, receipts = self._queued, self._receipts
            self._queued, self._receipts, self._queued_bytes = defaultdict(list), [], 0
            self._has_room.set()
            await self.deliver(queued)
            for receipt in receipts:
                receipt()

    async def deliver(self, messages: Mapping[str, list[Message]]) -> None:
        """Return when every in-sync replica has the messages, however long that takes."""
        self._busy_since = time.monotonic()
        while any(messages.values()):
            try:
                messages = await self._attempt(messages)
            except _FORBIDDEN as error:
                raise BrokerError(f"this login may not write: {error}") from None
            except KafkaError as error:
                self._error = error
                await asyncio.sleep(RETRY_SECONDS)
            if any(messages.values()):
                # A failed batch leaves a gap in the producer's sequence numbers, for good.
                await finish_within(CLOSE_SECONDS, self.stop())
        self._busy_since = self._error = None

    def stalled(self, seconds: float) -> str | None:
        """The cause, if a delivery has been under way for so long."""
        if self._busy_since is None or time.monotonic() - self._busy_since < seconds:
            return None
        return f"the broker does not acknowledge{f': {self._error}' if self._error else ''}"

    async def start(self) -> None:
        self._producer = AIOKafkaProducer(
            **self._options, enable_idempotence=True, max_batch_size=self._batch_bytes
        )
        await self._producer.start()

    async def stop(self) -> None:
        producer, self._producer = self._producer, None
        if producer is not None:
            await producer.stop()

    async def _attempt(self, messages: Mapping[str, list[Message]]) -> dict[str, list[Message]]:
        """Send everything once, and return what must be sent again."""
        if self._producer is None:
            await self.start()
        lanes = []
        for topic, batch in messages.items():
            if batch:
                count = len(await self._producer.partitions_for(topic))
                lanes += [self._pack(topic, *lane) for lane in _by_partition(batch, count)]
        # A partition takes its next batch only when the last has left, so go round them.
        sent = [
            (each, await self._producer.send_batch(each.builder, each.topic, partition=each.lane))
            for turn in zip_longest(*lanes)
            for each in filter(None, turn)
        ]
        again: defaultdict[str, list[Message]] = defaultdict(list)
        for parcel, acknowledged in sent:
            try:
                await acknowledged
            except _FORBIDDEN:
                raise
            except _TOO_LARGE:
                again[parcel.topic] += self._make_smaller(parcel)
            except KafkaError as error:
                self._error = error
                again[parcel.topic] += parcel.messages
        if again and self._error:
            await asyncio.sleep(RETRY_SECONDS)
        return again

    def _pack(self, topic: str, partition: int, messages: list[Message]) -> Iterator[_Parcel]:
        now, start = int(time.time() * 1000), 0
        builder = self._producer.create_batch()
        for at, (key, value, headers) in enumerate(messages):
            # An empty batch takes any message, whatever its size.
            while not builder.append(timestamp=now, key=key, value=value, headers=[*headers]):
                yield _Parcel(topic, partition, builder, messages[start:at])
                builder, start = self._producer.create_batch(), at
        yield _Parcel(topic, partition, builder, messages[start:])

    def _make_smaller(self, parcel: _Parcel) -> list[Message]:
        if len(parcel.messages) == 1:
            return [self._shrink(parcel.topic, parcel.messages[0])]
        self._batch_bytes = min(self._batch_bytes, parcel.builder.size() // 2)
        return parcel.messages


def _weight(messages: list[Message]) -> int:
    weight = _MESSAGE_BYTES * len(messages)
    for key, value, headers in messages:
        weight += len(key or b"") + len(value or b"")
        if headers:
            weight += sum(len(name) + len(content or b"") for name, content in headers)
    return weight


def _by_partition(messages: list[Message], count: int) -> list[tuple[int, list[Message]]]:
    if count == 1:
        return [(0, messages)]
    lanes = defaultdict(list)
    partitions = partitions_of([message[0] for message in messages], count).tolist()
    for partition, message in zip(partitions, messages, strict=True):
        lanes[partition].append(message)
    return list(lanes.items())
