"""Which partition each value of `fields.key` belongs to.

Producers need not agree on a partitioner, and a worker sees only its own partitions, so none could
notice alone that a key has two models. Workers therefore claim keys on a topic of their own.

- Only what the engine keeps makes a claim: a sample, or a query that waits for its outcome.
- Claims of one key share a partition there, so all see the same one first, and that one stands.
- A claim lapses once so many newer messages follow it. That bounds memory and the time to start,
  so no key is ever refused here for lack of room.
- A renewal always stands. It keeps a key that is in use from lapsing, and it follows a claim that
  lost, so that a worker which starts to read between two rivals still finds the winner.
- The topic outlives a forgotten item, so it has the hash of a key and never its text.
"""

import asyncio
import re
from collections import defaultdict, deque
from hashlib import sha256
from typing import Final, NamedTuple

import numpy as np
from aiokafka import AIOKafkaConsumer

from stream_knn.batch import SAMPLE, Batch
from stream_knn.config import Config
from stream_knn.kafka.connection import RETRY_SECONDS, Options
from stream_knn.kafka.limits import Message
from stream_knn.kafka.publisher import Publisher

# Two rival claims must both be within reach, though whole batches of others lie between them.
MIN_SPAN: Final = 20_000
_DIGEST_BYTES: Final = 16  # too many for two keys to collide
_CLAIM, _RENEWAL = b"claim", b"renew"
# Earlier releases wrote the partition alone, under the key's own text.
_VALUE: Final = re.compile(rb"(?:(%b|%b) )?(\d{1,9})" % (_CLAIM, _RENEWAL))


class _Claim(NamedTuple):
    digest: bytes
    home: int
    lane: int
    """The partition of the claims' own topic."""
    offset: int


class Homes:
    """The claims that stand among the last `span` messages of each lane. It does no I/O."""

    def __init__(self, span: int) -> None:
        self._span = span
        self._standing: dict[bytes, _Claim] = {}
        self._lanes: defaultdict[int, deque[_Claim]] = defaultdict(deque)
        self._last_offsets: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._standing)

    def of(self, digest: bytes) -> int | None:
        claim = self._standing.get(digest)
        return None if claim is None else claim.home

    def is_aging(self, digest: bytes) -> bool:
        """Whether a standing claim is halfway to lapsing."""
        claim = self._standing[digest]
        return self._last_offsets[claim.lane] - claim.offset > self._span // 2

    def hear(self, lane: int, offset: int, key: bytes | None, value: bytes | None) -> bytes | None:
        """Take in the next message of a lane. Returns its key's digest, if a worker wrote it."""
        claims, is_recreated = self._lanes[lane], offset < self._last_offsets.get(lane, 0)
        self._last_offsets[lane] = offset
        while claims and (is_recreated or claims[0].offset <= offset - self._span):
            lapsed = claims.popleft()
            if self._standing.get(lapsed.digest) is lapsed:
                del self._standing[lapsed.digest]
        if key is None or not (parts := _VALUE.fullmatch(value or b"")):
            return None
        kind, home = parts[1], int(parts[2])
        digest = key if kind else digest_of(key)
        if len(digest) != 2 * _DIGEST_BYTES:
            return None
        if kind == _RENEWAL or self.of(digest) in (None, home):
            self._standing[digest] = claim = _Claim(digest, home, lane, offset)
            claims.append(claim)
        return digest


class Claims:
    def __init__(self, config: Config, options: Options, publisher: Publisher, shards: int) -> None:
        self._topic, self._field = config.kafka.topics.keys, config.fields.key
        self._queries_wait = config.joins
        # Half the span has room for every key with a model, or renewals would set off each other.
        self._span = max(MIN_SPAN, 2 * config.model.max_keys * shards)
        self._publisher = publisher
        self._consumer = AIOKafkaConsumer(
            self._topic, **options, auto_offset_reset="earliest", fetch_max_wait_ms=200
        )
        self.homes = Homes(self._span)
        self._awaited: dict[bytes, int | None] = {}
        """The home of each key that is being claimed, once the topic has told it."""
        self._heard, self._claiming = asyncio.Event(), asyncio.Lock()

    async def start(self) -> None:
        consumer = self._consumer
        await consumer.start()
        lanes = list(consumer.assignment())
        begins, ends = await consumer.beginning_offsets(lanes), await consumer.end_offsets(lanes)
        for lane in lanes:
            consumer.seek(lane, max(begins[lane], ends[lane] - self._span))
        for lane in lanes:
            while await consumer.position(lane) < ends[lane]:
                await self._listen()

    async def run(self) -> None:
        while True:
            await self._listen()

    async def stop(self) -> None:
        await self._consumer.stop()

    async def strays(self, batch: Batch, partition: int) -> dict[int, str]:
        """Claim the keys that need it. Returns the rows that belong elsewhere, with the cause."""
        assert batch.keys is not None
        keyed = np.flatnonzero(batch.roles <= SAMPLE)
        kept = keyed if self._queries_wait else np.flatnonzero(batch.roles == SAMPLE)
        digests = {key: digest_of(key.encode()) for key in set(batch.keys[keyed].tolist())}
        homes = {digest: self.homes.of(digest) for digest in digests.values()}
        wanted = {
            digest: _CLAIM if home is None else _RENEWAL
            for digest in map(digests.__getitem__, dict.fromkeys(batch.keys[kept].tolist()))
            if (home := homes[digest]) is None
            or (home == partition and self.homes.is_aging(digest))
        }
        if wanted:
            homes |= await self._claim(wanted, partition)
        causes = {
            key: self._cause(key, home, partition)
            for key, digest in digests.items()
            if (home := homes[digest]) is not None and home != partition
        }
        if not causes:
            return {}
        return {row: causes[key] for row in keyed.tolist() if (key := batch.keys[row]) in causes}

    async def _claim(self, kinds: dict[bytes, bytes], partition: int) -> dict[bytes, int | None]:
        """Write a claim or a renewal for each digest, and return the homes that then stand."""
        async with self._claiming:
            self._awaited = homes = dict.fromkeys(kinds)
            await self._write([_message(each, kind, partition) for each, kind in kinds.items()])
            while None in homes.values():
                self._heard.clear()
                await self._heard.wait()
            self._awaited = {}
        lost = {each: at for each, at in homes.items() if at is not None and at != partition}
        await self._write([_message(each, _RENEWAL, home) for each, home in lost.items()])
        return homes

    async def _write(self, messages: list[Message]) -> None:
        if messages:
            await self._publisher.put({self._topic: messages})

    async def _listen(self) -> None:
        fetched = await self._consumer.getmany(timeout_ms=RETRY_SECONDS * 1000)
        for records in fetched.values():
            for record in records:
                digest = self.homes.hear(record.partition, record.offset, record.key, record.value)
                if digest is not None and digest in self._awaited:
                    self._awaited[digest] = self.homes.of(digest)
        self._heard.set()

    def _cause(self, key: str, home: int, partition: int) -> str:
        return (
            f"{self._field}: the key {key[:80]!r} has its model on partition {home}, "
            f"but arrived on partition {partition}; partition samples and queries by this field, "
            "with one partitioner"
        )


def digest_of(key: bytes) -> bytes:
    return sha256(key).hexdigest()[: 2 * _DIGEST_BYTES].encode()


def _message(digest: bytes, kind: bytes, home: int) -> Message:
    return digest, b"%b %d" % (kind, home), ()
