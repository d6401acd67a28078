"""The worker's shards: restoring them, running them on the engine's thread, and saving them."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Final, NamedTuple, TypeVar

from aiokafka import TopicPartition
from msgspec import structs

from stream_knn.config import Config
from stream_knn.errors import ConfigError, UserError
from stream_knn.kafka.connection import finish_within
from stream_knn.kafka.copies import Copies
from stream_knn.kafka.feed import Cursor, Failure, Piece
from stream_knn.kafka.lineage import Lineage
from stream_knn.kafka.replies import Answers
from stream_knn.kafka.shard import Shard
from stream_knn.state.directory import WHOLE_MODEL, SnapshotFiles, has_shards

log = logging.getLogger(__name__)

T = TypeVar("T")

# How long a shard's last owner has to save it. One that is frozen must not hold up the next.
HANDOVER_SECONDS: Final = 4.0
# How long a snapshot waits for its predictions to be acknowledged and committed.
SETTLE_SECONDS: Final = 3.0
_SPREAD_SECONDS: Final = 30.0  # for another worker that is copying a seed to the shards
_LOCK_RETRY_SECONDS: Final = 0.05


class Result(NamedTuple):
    answers: list[Answers]
    failures: list[Failure]


class _Copy(NamedTuple):
    shard: Shard
    tree: dict[str, Any]
    unsaved_since: float | None
    purge: bool


class Store:
    """`settle` returns once every step so far is acknowledged and committed."""

    def __init__(self, config: Config, folder: Path, settle: Callable[[], Awaitable[None]]) -> None:
        self._folder, self._settle = folder, settle
        self.copies = Copies(config, folder)
        # One thread does all work on engines, in order, so that a copy falls between two steps.
        self._engine_thread = ThreadPoolExecutor(1, "engine")
        self._disk_thread = ThreadPoolExecutor(1, "snapshots")
        self._last_work: Future[Any] | None = None
        self._saving = asyncio.Lock()
        self._slots: dict[int | None, SnapshotFiles] = {}
        self._has_changed = False
        self.shards: dict[int | None, Shard] = {}
        self.settle_seconds = SETTLE_SECONDS
        self.failures = 0

    def on_engine_thread(self, work: Callable[..., T], *arguments: Any) -> "asyncio.Future[T]":
        self._last_work = future = self._engine_thread.submit(work, *arguments)
        return asyncio.wrap_future(future)

    def apply(self, step: Sequence[Piece], *, is_brief: bool) -> "asyncio.Future[Result]":
        """A brief step runs right here if the thread is idle: handing it over would take longer."""
        self._has_changed, shards = True, list(self.shards.values())
        if not is_brief or self._last_work is None or not self._last_work.done():
            return self.on_engine_thread(_apply, shards, step)
        applied: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        applied.set_result(_apply(shards, step))
        return applied

    @property
    def is_restoring(self) -> bool:
        return len(self._slots) > len(self.shards)

    def was_damaged(self, shard: Shard) -> bool:
        return self._slots[shard.number].damaged

    def note_replies(self, cursors: Mapping[TopicPartition, Cursor]) -> None:
        """Have the replying cursors saved. Every snapshot holds them all, so one shard will do."""
        moved = self.copies.replied.update(cursors)
        # A shard that has no cursors is yet to be followed, and may still be refused.
        shards = {number: shard for number, shard in self.shards.items() if shard.cursors}
        for partition in moved if shards else ():
            (shards.get(partition.partition) or next(iter(shards.values()))).note_change()
            self._has_changed = True

    def lock_whole_model(self) -> None:
        if has_shards(self._folder):
            raise ConfigError(f"fields.key is not set, but {self._folder} holds a model a key")
        self._slots[None] = SnapshotFiles(self._folder, WHOLE_MODEL)
        self._slots[None].lock_or_refuse()

    async def spread_seed(self, partitions: int) -> None:
        """Start every shard from a replayed state, since any key may turn up on any partition."""
        seed = SnapshotFiles(self._folder, WHOLE_MODEL)
        deadline = time.monotonic() + _SPREAD_SECONDS
        while not seed.lock() and time.monotonic() < deadline:
            await asyncio.sleep(_LOCK_RETRY_SECONDS)
        seed.lock_or_refuse()
        try:
            if seed.exists():
                await self.on_engine_thread(self._spread, seed, partitions)
        finally:
            seed.unlock()

    def _spread(self, seed: SnapshotFiles, partitions: int) -> None:
        if (tree := seed.load()) is None:
            raise ConfigError(f"{seed.current} is damaged; replay again, or remove it")
        stats = self.copies.build(None, seed, tree).engine.stats()
        tree["lineage"] = structs.asdict(Lineage(inherited=stats.learned + stats.waiting))
        slots = [self.copies.slot(number) for number in range(partitions)]
        if any("cursors" in (slot.load() or ()) for slot in slots):
            raise UserError(
                f"{self._folder} holds both a warm start and a worker's shards; move away either "
                f"{seed.current.name} or the shard-* files"
            )
        for slot in slots:
            if not slot.exists():
                slot.save(tree)
        seed.remove()

    async def hold(self, numbers: set[int | None]) -> None:
        """Save and release the shards that have moved away, and restore those that have come."""
        await self.on_engine_thread(lambda: None)
        if gone := [shard for number, shard in self.shards.items() if number not in numbers]:
            await self.save(gone)
        async with self._saving:
            for shard in gone:
                del self.shards[shard.number]
                self._slots.pop(shard.number).unlock()
        come = numbers - self.shards.keys()
        for number in come:
            if number is not None and number not in self._slots:
                self._slots[number] = self.copies.slot(number)
        # All are locked before any is restored, or a standby in a shared folder would take them.
        deadline = time.monotonic() + HANDOVER_SECONDS
        slots = [self._slots[number] for number in come]
        while (
            slots := [each for each in slots if not each.lock()]
        ) and time.monotonic() < deadline:
            await asyncio.sleep(_LOCK_RETRY_SECONDS)
        for number in come:
            self.shards[number] = await self.on_engine_thread(self._restore, number)

    def _restore(self, number: int | None) -> Shard:
        slot = self._slots[number]
        shard = self.copies.restore(number, slot)
        if not shard.is_cold:
            stats = shard.engine.stats()
            log.info("restored %s: %d samples, %d waiting", slot.name, stats.size, stats.waiting)
        return shard

    def unsaved(self, seconds: float = 0) -> list[Shard]:
        """The shards with a change that has gone unsaved for so long."""
        before = time.monotonic() - seconds
        return [
            shard
            for shard in self.shards.values()
            if shard.unsaved_since is not None and shard.unsaved_since <= before
        ]

    async def save(self, shards: Sequence[Shard]) -> bool:
        """Snapshot shards while they go on answering. False if the disk refused any."""
        # Shielded, because a copy that was taken and never written would count as saved.
        return await asyncio.shield(self._save(shards))

    async def _save(self, shards: Sequence[Shard]) -> bool:
        async with self._saving:
            # The lock of a shard taken over from a frozen worker comes free when that one wakes.
            held = [
                shard
                for shard in shards
                if self.shards.get(shard.number) is shard and self._slots[shard.number].lock()
            ]
            if not held or not self._has_changed:  # the thread may be busy compiling
                return True
            copies = await self.on_engine_thread(_copy, held)
            if copies and self.settle_seconds:
                # Written in any case: a snapshot ahead of the group costs only repeated answers.
                await finish_within(self.settle_seconds, self._settle())
            return all([await self._write(copy) for copy in copies])

    async def _write(self, copy: _Copy) -> bool:
        number = copy.shard.number
        slot = self._slots[number]
        write = partial(self.copies.save, number, slot, copy.tree, purge=copy.purge)
        try:
            await asyncio.get_running_loop().run_in_executor(self._disk_thread, write)
        except OSError as error:
            self.note_failure(slot, error)
            await self.on_engine_thread(_mark_unsaved, copy)
            return False
        return True

    def note_failure(self, slot: SnapshotFiles, error: OSError) -> None:
        self.failures += 1
        log.error("cannot write %s: %s", slot.current, error.strerror)

    def close(self) -> None:
        self._engine_thread.shutdown(wait=False, cancel_futures=True)
        self._disk_thread.shutdown()
        for slot in self._slots.values():
            slot.unlock()


def _apply(shards: Sequence[Shard], step: Sequence[Piece]) -> Result:
    result = Result([], [failure for piece in step for failure in piece.failures])
    for shard in shards:
        answers, refused = shard.apply(step)
        result.answers.extend([answers] if answers else [])
        result.failures.extend(refused)
    return result


def _copy(shards: Sequence[Shard]) -> list[_Copy]:
    copies = []
    for shard in shards:
        if shard.unsaved_since is not None and not shard.is_broken:
            copies.append(_Copy(shard, shard.state(), shard.unsaved_since, shard.has_forgotten))
            shard.unsaved_since, shard.has_forgotten = None, False
    return copies


def _mark_unsaved(copy: _Copy) -> None:
    copy.shard.unsaved_since = copy.unsaved_since
    copy.shard.has_forgotten |= copy.purge
