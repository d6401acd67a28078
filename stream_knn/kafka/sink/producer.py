"""Delivers messages at least once, in order within a partition, and says when it has."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import accumulate, takewhile
from typing import Any, Final, NoReturn

from aiokafka import AIOKafkaProducer
from aiokafka.errors import (
    ClusterAuthorizationFailedError,
    KafkaError,
    MessageSizeTooLargeError,
    RecordListTooLargeError,
    TopicAuthorizationFailedError,
)

from stream_knn.config.kafka import Kafka
from stream_knn.kafka.connection import RETRY_SECONDS, BrokerError, Options, stop_clients
from stream_knn.kafka.messages import Message, size_of
from stream_knn.kafka.sink.partitioner import partitions_of
from stream_knn.kafka.sink.size_limit import BATCH_BYTES, SizeLimit

log = logging.getLogger(__name__)

Truncate = Callable[[str, Message, int], Message]

# `put` waits while this much is queued: the back-pressure that bounds memory when output is slow.
QUEUE_BYTES: Final = 1 << 22
_RECEIPT_BYTES: Final = 4096  # counted for each callback, so that empty steps fill the queue too
_MESSAGE_BYTES: Final = 100  # Python's own, for each message

_FORBIDDEN: Final = (TopicAuthorizationFailedError, ClusterAuthorizationFailedError)
_SIZE_ERRORS: Final = (MessageSizeTooLargeError, RecordListTooLargeError)
_NO_LIMIT: Final = SizeLimit()  # of a topic that has refused nothing


def refuse(topic: str, message: Message, room: int) -> NoReturn:
    """The `Truncate` for messages that must arrive whole."""
    raise BrokerError(
        f"{topic} refuses a message of {len(message[1] or b''):,} bytes as too large; "
        "raise the topic's max.message.bytes"
    )


class Producer:
    """`truncate` cuts a message that its topic refuses down to so many bytes, if it can."""

    def __init__(self, kafka: Kafka, options: Options, truncate: Truncate = refuse) -> None:
        self._options, self._truncate = options | {"compression_type": kafka.compression}, truncate
        self._client: Any = None
        self._limits: dict[str, SizeLimit] = {}
        """Only for the topics that have refused something lately."""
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
            weight = _weight(batch)
            if weight > self._limits.get(topic, _NO_LIMIT).room:
                weight = _weight(batch := self._fit(topic, batch))
            self._queued[topic] += batch
            self._queued_bytes += weight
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
                await stop_clients(self)
        self._busy_since = self._error = None

    def stalled(self, seconds: float) -> str | None:
        """The cause, if a delivery has been under way for so long."""
        if self._busy_since is None or time.monotonic() - self._busy_since < seconds:
            return None
        return f"the broker does not acknowledge{f': {self._error}' if self._error else ''}"

    async def start(self) -> None:
        self._client = AIOKafkaProducer(
            **self._options, enable_idempotence=True, max_batch_size=BATCH_BYTES
        )
        await self._client.start()

    async def stop(self) -> None:
        producer, self._client = self._client, None
        if producer is not None:
            await producer.stop()

    async def _attempt(self, messages: Mapping[str, list[Message]]) -> dict[str, list[Message]]:
        """Send everything once, and return what must be sent again."""
        if self._client is None:
            await self.start()
        queues: dict[tuple[str, int], list[Message]] = {}
        for topic, batch in messages.items():
            if batch := self._fit(topic, batch) if topic in self._limits else batch:
                count = len(await self._client.partitions_for(topic))
                queues |= {(topic, at): queue for at, queue in _by_partition(batch, count).items()}
        again: defaultdict[str, list[Message]] = defaultdict(list)
        is_troubled = False
        # A partition takes its next batch only once the last is safe, so none overtakes a refusal.
        while queues:
            sent = [(to, *await self._send(*to, queue)) for to, queue in queues.items()]
            for to, count, acknowledged in sent:
                topic, queue = to[0], queues.pop(to)
                try:
                    await acknowledged
                except _FORBIDDEN:
                    raise
                except _SIZE_ERRORS:
                    self._limits.setdefault(topic, SizeLimit()).note_refusal(queue[:count])
                    again[topic] += queue
                except KafkaError as error:
                    self._error, is_troubled = error, True
                    again[topic] += queue
                else:
                    if count < len(queue):
                        queues[to] = queue[count:]
        if is_troubled:
            await asyncio.sleep(RETRY_SECONDS)
        return again

    async def _send(self, topic: str, partition: int, queue: list[Message]) -> tuple[int, Any]:
        """Send a batch of the first messages. Returns their number, and the future of its fate."""
        if (limit := self._limits.get(topic)) is not None:
            totals = accumulate(map(size_of, queue))
            queue = queue[: max(1, len(list(takewhile(limit.batch_bytes.__ge__, totals))))]
        now, builder = int(time.time() * 1000), self._client.create_batch()
        for key, value, headers in queue:
            # An empty batch takes any message, whatever its size.
            if not builder.append(timestamp=now, key=key, value=value, headers=[*headers]):
                break
        count = builder.record_count()
        return count, await self._client.send_batch(builder, topic, partition=partition)

    def _fit(self, topic: str, messages: list[Message]) -> list[Message]:
        """Truncate the messages that the topic is known to refuse, without troubling the broker."""
        if topic in self._limits and self._limits[topic].has_expired:
            del self._limits[topic]
        limit = self._limits.get(topic, _NO_LIMIT)
        room = limit.room
        cut = [self._truncate(topic, m, room) if size_of(m) > room else m for m in messages]
        fitting = [each for each in cut if size_of(each) < limit.refused]
        if len(fitting) < len(messages):
            log.error(
                "%s refuses even the shortest form of %d messages, which are dropped; "
                "raise the topic's max.message.bytes",
                *(topic, len(messages) - len(fitting)),
            )
        return fitting


def _weight(messages: list[Message]) -> int:
    return _MESSAGE_BYTES * len(messages) + sum(map(size_of, messages))


def _by_partition(messages: list[Message], count: int) -> dict[int, list[Message]]:
    if count == 1:
        return {0: messages}
    queues = defaultdict(list)
    partitions = partitions_of([message[0] for message in messages], count).tolist()
    for partition, message in zip(partitions, messages, strict=True):
        queues[partition].append(message)
    return queues
