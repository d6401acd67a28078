"""The worker's shards: restoring them, running them on the engine's thread, and saving them."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Final, NamedTuple, TypeVar

from stream_knn.config import Config
from stream_knn.errors import ConfigError
from stream_knn.kafka.connection import finish_within
from stream_knn.kafka.feed import Failure, Piece
from stream_knn.kafka.replies import Answers
from stream_knn.kafka.shard import Shard
from stream_knn.state_folder import WHOLE_MODEL, Slot, has_shards, shard_slot

log = logging.getLogger(__name__)

T = TypeVar("T")

# How long a shard's last owner has to save it. One that is frozen must not hold up the next.
HANDOVER_SECONDS: Final = 4.0
# How long a snapshot waits for its predictions to be acknowledged and committed.
SETTLE_SECONDS: Final = 3.0
# In a shared folder, a shard is locked by its next owner within seconds. One that nobody has
# locked for this long lives on in another folder, and what is here is a stale copy.
ABANDONED_SECONDS: Final = 300.0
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
        self._config, self._folder, self._settle = config, folder, settle
        # One thread does all work on engines, in order, so that a copy falls between two steps.
        self._engine_thread = ThreadPoolExecutor(1, "engine")
        self._disk_thread = ThreadPoolExecutor(1, "snapshots")
        self._last_work: Future[Any] | None = None
        self._saving = asyncio.Lock()
        self._slots: dict[int | None, Slot] = {}
        self._unlocked_since: dict[int, float] = {}
        self._has_applied = False
        self.shards: dict[int | None, Shard] = {}
        self.settle_seconds = SETTLE_SECONDS
        self.failures = 0

    def on_engine_thread(self, work: Callable[..., T], *arguments: Any) -> "asyncio.Future[T]":
        self._last_work = future = self._engine_thread.submit(work, *arguments)
        return asyncio.wrap_future(future)

    def apply(self, step: Sequence[Piece], *, is_brief: bool) -> "asyncio.Future[Result]":
        """A brief step runs right here if the thread is idle: handing it over would take longer."""
        self._has_applied, shards = True, list(self.shards.values())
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

    def lock_whole_model(self) -> None:
        if has_shards(self._folder):
            raise ConfigError(f"fields.key is not set, but {self._folder} holds a model a key")
        self._slots[None] = Slot(self._folder, WHOLE_MODEL)
        self._slots[None].lock_or_refuse()

    async def spread_seed(self, partitions: int) -> None:
        """Start every shard from a replayed state, since any key may turn up on any partition."""
        seed = Slot(self._folder, WHOLE_MODEL)
        deadline = time.monotonic() + _SPREAD_SECONDS
        while not seed.lock() and time.monotonic() < deadline:
            await asyncio.sleep(_LOCK_RETRY_SECONDS)
        seed.lock_or_refuse()
        try:
            if seed.exists():
                await self.on_engine_thread(self._spread, seed, partitions)
        finally:
            seed.unlock()

    def _spread(self, seed: Slot, partitions: int) -> None:
        if (tree := seed.load()) is None:
            raise ConfigError(f"{seed.current} is damaged; replay again, or remove it")
        self._restore(None, seed, tree)
        for slot in (shard_slot(self._folder, number) for number in range(partitions)):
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
        deadline = time.monotonic() + HANDOVER_SECONDS
        for number in numbers - self.shards.keys():
            if number is not None:
                self._slots[number] = self._slots.get(number) or shard_slot(self._folder, number)
            slot = self._slots[number]
            while not slot.lock() and time.monotonic() < deadline:
                await asyncio.sleep(_LOCK_RETRY_SECONDS)
            tree = await self.on_engine_thread(slot.load)
            self.shards[number] = await self.on_engine_thread(self._restore, number, slot, tree)

    def _restore(self, number: int | None, slot: Slot, tree: dict[str, Any] | None) -> Shard:
        try:
            shard = Shard(self._config, number, tree)
        except ConfigError as error:
            raise ConfigError(
                f"{slot.current} does not fit this config, and is left as it was: {error}"
            ) from None
        if tree is not None:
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
            if not held or not self._has_applied:  # the thread may be busy compiling
                return True
            copies = await self.on_engine_thread(_copy, held)
            if copies and self.settle_seconds:
                # Written in any case: a snapshot ahead of the group costs only repeated answers.
                await finish_within(self.settle_seconds, self._settle())
            return all([await self._write(copy) for copy in copies])

    async def _write(self, copy: _Copy) -> bool:
        slot = self._slots[copy.shard.number]
        try:
            await asyncio.get_running_loop().run_in_executor(
                self._disk_thread, lambda: slot.save(copy.tree, purge=copy.purge)
            )
        except OSError as error:
            self.failures += 1
            log.error("cannot write %s: %s", slot.current, error.strerror)
            await self.on_engine_thread(_mark_unsaved, copy)
            return False
        return True

    def drop_stale_copies(self, partitions: int) -> None:
        """Remove the snapshots of shards that live elsewhere, if they may hold forgotten items.

        A worker with no shard reads no tombstones, and so cannot tell.
        """
        now = time.monotonic()
        for number in range(partitions):
            slot = shard_slot(self._folder, number)
            if number in self._slots or not slot.exists() or not slot.lock():
                self._unlocked_since.pop(number, None)
                continue
            since = self._unlocked_since.setdefault(number, now)
            if now - since > ABANDONED_SECONDS and (slot.predates_purge() or not self.shards):
                log.warning("removing %s: it is stale, and may hold forgotten items", slot.current)
                slot.remove()
            slot.unlock()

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
