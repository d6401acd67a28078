"""Saves the worker's shards while they go on answering.

A shard's state is copied on the engine's thread, between two steps. The copy is written on another
thread, once the replies that it has given are committed.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final, NamedTuple

from stream_knn.kafka.connection import finish_within
from stream_knn.kafka.cursors import Cursors
from stream_knn.kafka.shards.manager import ShardManager
from stream_knn.kafka.shards.shard import Shard

FLUSH_SECONDS: Final = 3.0  # the longest that a snapshot waits for its replies to be committed


class _Capture(NamedTuple):
    shard: Shard
    tree: dict[str, Any]
    unsaved_since: float
    purge: bool

    def undo(self) -> None:
        self.shard.unsaved_since = self.unsaved_since
        self.shard.has_forgotten |= self.purge


class Snapshotter:
    def __init__(self, manager: ShardManager, flush: Callable[[], Awaitable[None]]) -> None:
        self._manager, self._flush_and_commit = manager, flush
        self._disk_thread = ThreadPoolExecutor(1, "snapshots")
        self._saving = asyncio.Lock()
        self.waits_for_commit = True

    def note_replies(self, cursors: Cursors) -> None:
        """Have the replying cursors saved. Every snapshot holds them all, so one shard will do."""
        moved = self._manager.catalog.replied.update(cursors)
        # A shard that has no cursors has not begun to read, and its cold start may yet be refused.
        shards = {number: each for number, each in self._manager.shards.items() if each.cursors}
        for partition in moved if shards else ():
            (shards.get(partition.partition) or next(iter(shards.values()))).note_change()
            self._manager.has_changed = True

    async def save_due(self, seconds: float) -> None:
        """Save the changes that have gone unsaved for so long. After a failure, wait as long."""
        before, shards = time.monotonic() - seconds, self._manager.shards.values()
        due = [each for each in shards if each.unsaved_since and each.unsaved_since <= before]
        if due and not await self.save(due):
            await asyncio.sleep(seconds)

    async def release_all_but(self, numbers: set[int | None]) -> None:
        """Save and unlock the shards that have moved to other workers."""
        manager = self._manager
        await manager.on_engine_thread(lambda: None)
        if gone := [shard for number, shard in manager.shards.items() if number not in numbers]:
            await self.save(gone)
        async with self._saving:
            for shard in gone:
                manager.drop(shard)

    async def save(self, shards: Sequence[Shard]) -> bool:
        """False if the disk refused any of the snapshots."""
        # Shielded, because a capture that was taken and never written would count as saved.
        return await asyncio.shield(self._save(shards))

    async def _save(self, shards: Sequence[Shard]) -> bool:
        manager = self._manager
        async with self._saving:
            # The lock of a shard taken over from a frozen worker comes free when that one wakes.
            locked = [
                each
                for each in shards
                if manager.shards.get(each.number) is each and manager.files[each.number].lock()
            ]
            if not locked or not manager.has_changed:  # The engine's thread may be compiling.
                return True
            captures = await manager.on_engine_thread(_take_captures, locked)
            if captures and self.waits_for_commit:
                # Written in any case: a snapshot ahead of the group costs only repeated answers.
                await finish_within(FLUSH_SECONDS, self._flush_and_commit())
            return all([await self._write(each) for each in captures])

    async def _write(self, capture: _Capture) -> bool:
        manager, (shard, tree, _, purge) = self._manager, capture
        files = manager.files[shard.number]
        writing = self._disk_thread.submit(manager.catalog.save, shard.number, files, tree, purge)
        try:
            await asyncio.wrap_future(writing)
        except OSError as error:
            manager.catalog.note_failure(files, error)
            await manager.on_engine_thread(capture.undo)
            return False
        return True

    def close(self) -> None:
        self._disk_thread.shutdown()


def _take_captures(shards: Sequence[Shard]) -> list[_Capture]:
    taken = []
    for shard in shards:
        if shard.unsaved_since is not None and not shard.is_broken:
            taken.append(_Capture(shard, shard.state(), shard.unsaved_since, shard.has_forgotten))
            shard.unsaved_since, shard.has_forgotten = None, False
    return taken
