"""The calls that reach past aiokafka's public interface. Check them before upgrading it.

The worker fetches for itself because `AIOKafkaConsumer.getmany` cannot bound memory. With any
settings, that keeps a whole decompressed batch for each partition, and producers choose the size of
a batch. docs/benchmarks.md has the measurements.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Final, NamedTuple

from aiokafka import AIOKafkaClient, TopicPartition, errors
from aiokafka.client import CoordinationType
from aiokafka.conn import collect_hosts, create_conn
from aiokafka.consumer.fetcher import READ_COMMITTED
from aiokafka.protocol.commit import OffsetFetchRequest
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord
from aiokafka.record.default_records import _DefaultRecordBatchPy
from aiokafka.record.memory_records import MemoryRecords

from stream_knn.kafka.messages import KafkaRecord

# A broker answers as soon as it has data. This bounds only how long an idle partition's fetch can
# hold up one that has just got room.
_FETCH_WAIT_MS: Final = 50
_RESPONSE_BYTES: Final = 50 << 20  # Kafka's own default

Aborted = Sequence[tuple[int, int]]  # the producer and first offset of each aborted transaction


class FetchedPartition(NamedTuple):
    high_watermark: int
    last_stable_offset: int
    aborted: Aborted
    data: bytes


async def fetch(
    client: AIOKafkaClient, node: int | None, starts: Mapping[TopicPartition, int], size: int
) -> dict[TopicPartition, FetchedPartition]:
    """Ask a broker for each partition's batches from an offset, up to `size` bytes.

    A partition is left out if it has an error that fetching again may mend.
    """
    if node is None or node < 0:  # The partitions have no leader.
        return {}
    topics = defaultdict(list)
    for (topic, number), offset in starts.items():
        topics[topic].append((number, offset, size))
    request = FetchRequest(_FETCH_WAIT_MS, 1, _RESPONSE_BYTES, READ_COMMITTED, [*topics.items()])
    try:
        response = await client.send(node, request)
    except errors.KafkaError:
        return {}
    served = {}
    for topic, partitions in response.topics:
        for number, code, high, stable, *details, data in partitions:
            partition = TopicPartition(topic, number)
            if not code:
                # From version 11 on, a preferred replica follows the aborted transactions.
                aborted = details[-2 if response.API_VERSION >= 11 else -1]
                served[partition] = FetchedPartition(high, stable, aborted or (), data or b"")
            elif code == errors.OffsetOutOfRangeError.errno:
                raise errors.OffsetOutOfRangeError({partition: starts[partition]})
            elif code == errors.TopicAuthorizationFailedError.errno:
                raise errors.TopicAuthorizationFailedError(topic)
    return served


def committed_batches(
    data: bytes, spans: Iterable[tuple[int, int, int]], aborted: Aborted
) -> Iterator[tuple[Iterable[KafkaRecord], int, int]]:
    """The unparsed messages of each batch that counts, and where it begins and ends in `data`."""
    to_come = sorted(((first, producer) for producer, first in aborted), reverse=True)
    batches, aborting = MemoryRecords(data), set()
    for base, begin, end in spans:
        batch = batches.next_batch()
        if not batch.validate_crc():
            raise errors.CorruptRecordException(f"the batch at offset {base} fails its checksum")
        while to_come and to_come[-1][0] < batch.next_offset:
            aborting.add(to_come.pop()[1])
        if batch.is_control_batch:
            if any(ControlRecord.parse(marker.key) == ABORT_MARKER for marker in batch):
                aborting.discard(batch.producer_id)
        elif not (batch.is_transactional and batch.producer_id in aborting):
            yield batch, begin, end


def parse_batch(data: bytes) -> list[KafkaRecord]:
    """The messages of one batch, even if a header's name is not UTF-8."""
    try:
        return [*MemoryRecords(data).next_batch()]
    except UnicodeDecodeError:  # Only the parser that is written in Python can be made lenient.
        batch = iter(_DefaultRecordBatchPy(data))
        batch._buffer = _LenientBytes(batch._buffer)
        return list(batch)


class _LenientBytes(bytearray):
    """Bytes whose slices decode with U+FFFD in place of what is not UTF-8."""

    def __getitem__(self, at: Any) -> Any:
        part = super().__getitem__(at)
        return _LenientBytes(part) if isinstance(at, slice) else part

    def decode(self, encoding: str = "utf-8", errors: str = "replace") -> str:
        return super().decode(encoding, errors)


async def fetch_commits(
    client: AIOKafkaClient, group: str, partitions: Iterable[TopicPartition]
) -> dict[TopicPartition, tuple[int, str | None]]:
    """A group's committed offsets, each with its metadata.

    aiokafka's `committed` ignores an error that concerns the whole group, such as a coordinator
    that is still loading, and reports that there are no offsets.
    """
    topics = defaultdict(list)
    for topic, number in partitions:
        topics[topic].append(number)
    node = await client.coordinator_lookup(CoordinationType.GROUP, group)
    response = await client.send(node, OffsetFetchRequest(group, [*topics.items()]))
    # Before version 2, the group's error is repeated for each partition instead.
    if code := getattr(response, "error_code", 0):
        raise errors.for_code(code)(group)
    commits = {}
    for topic, entries in response.topics:
        for number, offset, metadata, code in entries:
            if code and errors.for_code(code) is not errors.UnknownTopicOrPartitionError:
                raise errors.for_code(code)(topic)
            if not code and offset >= 0:
                commits[TopicPartition(topic, number)] = offset, metadata
    return commits


def parse_hosts(bootstrap: str) -> list[tuple[str, int]]:
    return [(host, port) for host, port, _ in collect_hosts(bootstrap)]


async def connect(host: str, port: int, options: Mapping[str, Any]) -> Any:
    """Connect and log in. Unlike a client's bootstrap, this raises the cause of a failure."""
    settings = {name: value for name, value in options.items() if name != "bootstrap_servers"}
    return await create_conn(host, port, **settings)


async def lists_brokers(connection: Any) -> bool:
    return bool((await connection.send(MetadataRequest([]))).brokers)
