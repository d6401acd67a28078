"""Records the *home* of each value of `fields.key`: the partition that has its model.

Producers need not agree on a partitioner, and a worker sees only its own partitions, so none could
notice alone that a key has two models. Workers therefore claim keys on a topic of their own.

- Only what the engine keeps makes a claim: a sample, or a query that waits for its outcome.
- Claims of one key share a partition there, so all see the same one first, and that one wins.
- A claim lapses once `span` newer messages follow it. That bounds memory and the time to start,
  so no key is ever refused here for lack of room.
- A renewal always wins. It keeps a key that is in use from lapsing, and it follows a claim that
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

from stream_knn.batch import ASK, SAMPLE, UPDATE, Batch
from stream_knn.config import Config
from stream_knn.kafka.connection import RETRY_SECONDS, Options
from stream_knn.kafka.messages import Message
from stream_knn.kafka.sink.producer import Producer
from stream_knn.records.batch_ops import is_blank

# Two rival claims must both be within reach, though whole batches of others lie between them.
MIN_SPAN: Final = 20_000
_DIGEST_BYTES: Final = 16  # too many for two keys to collide
_CLAIM, _RENEWAL = b"claim", b"renew"
# Earlier releases wrote the partition alone, under the key's own text.
_CLAIM_VALUE: Final = re.compile(rb"(?:(%b|%b) )?(\d{1,9})" % (_CLAIM, _RENEWAL))


class _Claim(NamedTuple):
    digest: bytes
    home: int
    partition: int
    """With `offset`, where the claim is on the claims' own topic."""
    offset: int


class ClaimTable:
    """The winning claims among the last `span` messages of each partition. It does no I/O."""

    def __init__(self, span: int) -> None:
        self._span = span
        self._valid: dict[bytes, _Claim] = {}
        self._by_partition: defaultdict[int, deque[_Claim]] = defaultdict(deque)
        self._last_offsets: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._valid)

    def home_of(self, digest: bytes) -> int | None:
        claim = self._valid.get(digest)
        return None if claim is None else claim.home

    def is_aging(self, digest: bytes) -> bool:
        """Whether a winning claim is halfway to lapsing."""
        claim = self._valid[digest]
        return self._last_offsets[claim.partition] - claim.offset > self._span // 2

    def add(self, at: int, offset: int, key: bytes | None, value: bytes | None) -> bytes | None:
        """Take in partition `at`'s next message. Returns its digest, if a worker wrote it."""
        claims, is_recreated = self._by_partition[at], offset < self._last_offsets.get(at, 0)
        self._last_offsets[at] = offset
        while claims and (is_recreated or claims[0].offset <= offset - self._span):
            lapsed = claims.popleft()
            if self._valid.get(lapsed.digest) is lapsed:
                del self._valid[lapsed.digest]
        if key is None or not (parts := _CLAIM_VALUE.fullmatch(value or b"")):
            return None
        kind, home = parts[1], int(parts[2])
        digest = key if kind else digest_of(key)
        if len(digest) != 2 * _DIGEST_BYTES:
            return None
        if kind == _RENEWAL or self.home_of(digest) in (None, home):
            self._valid[digest] = claim = _Claim(digest, home, at, offset)
            claims.append(claim)
        return digest


class KeyRegistry:
    def __init__(self, config: Config, options: Options, producer: Producer, shards: int) -> None:
        self._topic, self._field = config.kafka.topics.keys, config.fields.key
        self._queries_wait = config.joins
        # Half the span has room for every key with a model, or renewals would set off each other.
        self._span = max(MIN_SPAN, 2 * config.model.max_keys * shards)
        self._producer = producer
        self._consumer = AIOKafkaConsumer(
            self._topic, **options, auto_offset_reset="earliest", fetch_max_wait_ms=200
        )
        self.claims = ClaimTable(self._span)
        self._pending: dict[bytes, int | None] = {}
        """The home of each key that is being claimed, once the topic has told it."""
        self._progress, self._claiming = asyncio.Event(), asyncio.Lock()

    async def start(self) -> None:
        consumer = self._consumer
        await consumer.start()
        begins = await consumer.beginning_offsets(list(consumer.assignment()))
        ends = await consumer.end_offsets(list(begins))
        for partition, end in ends.items():
            consumer.seek(partition, max(begins[partition], end - self._span))
        for partition, end in ends.items():
            while await consumer.position(partition) < end:
                await self._read()

    async def run(self) -> None:
        while True:
            await self._read()

    async def stop(self) -> None:
        await self._consumer.stop()

    async def mispartitioned_rows(self, batch: Batch, partition: int) -> dict[int, str]:
        """Claim the keys that need it. Returns the rows that belong elsewhere, with the cause."""
        assert batch.keys is not None
        is_query, is_sample = batch.roles < UPDATE, batch.roles == SAMPLE
        # An update goes by its id, and so does an ask that has no key.
        keyed = np.flatnonzero(
            is_query | is_sample | ((batch.roles == ASK) & ~is_blank(batch.keys))
        )
        kept = np.flatnonzero(is_sample | (is_query & self._queries_wait))
        digests = {key: digest_of(key.encode()) for key in set(batch.keys[keyed].tolist())}
        homes = {digest: self.claims.home_of(digest) for digest in digests.values()}
        wanted = {
            digest: _CLAIM if home is None else _RENEWAL
            for digest in map(digests.__getitem__, dict.fromkeys(batch.keys[kept].tolist()))
            if (home := homes[digest]) is None
            or (home == partition and self.claims.is_aging(digest))
        }
        if wanted:
            homes |= await self._claim(wanted, partition)
        causes = {
            key: f"{self._field}: the key {key[:80]!r} has its model on partition {home}, "
            f"but arrived on partition {partition}; partition samples and queries by this field, "
            "with one partitioner"
            for key, digest in digests.items()
            if (home := homes[digest]) is not None and home != partition
        }
        if not causes:
            return {}
        return {row: causes[key] for row in keyed.tolist() if (key := batch.keys[row]) in causes}

    async def _claim(self, kinds: dict[bytes, bytes], partition: int) -> dict[bytes, int | None]:
        """Write a claim or a renewal for each digest, and return the homes that have won."""
        async with self._claiming:
            self._pending = homes = dict.fromkeys(kinds)
            claims = [_message(each, kind, partition) for each, kind in kinds.items()]
            await self._producer.put({self._topic: claims})
            while None in homes.values():
                self._progress.clear()
                await self._progress.wait()
            self._pending = {}
        if lost := {each: at for each, at in homes.items() if at is not None and at != partition}:
            await self._producer.put({self._topic: [_message(d, _RENEWAL, lost[d]) for d in lost]})
        return homes

    async def _read(self) -> None:
        fetched = await self._consumer.getmany(timeout_ms=RETRY_SECONDS * 1000)
        for records in fetched.values():
            for record in records:
                digest = self.claims.add(record.partition, record.offset, record.key, record.value)
                if digest is not None and digest in self._pending:
                    self._pending[digest] = self.claims.home_of(digest)
        self._progress.set()


def digest_of(key: bytes) -> bytes:
    return sha256(key).hexdigest()[: 2 * _DIGEST_BYTES].encode()


def _message(digest: bytes, kind: bytes, home: int) -> Message:
    return digest, b"%b %d" % (kind, home), ()
