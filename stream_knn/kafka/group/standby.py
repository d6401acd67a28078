"""Keeps this folder's copies of other workers' shards current, as Kafka Streams' standbys are.

A copy that follows the topics loses nothing to their retention, and meets every tombstone. To spare
memory the copies take turns: one is loaded, caught up and saved, and then the next. In a shared
folder each shard is locked by its owner, so there is nothing to do.

A copy never passes its shard's mark. If the owner dies, whatever it had not yet said is therefore
still ahead of the copy, and is said when the copy comes to it.
"""

import asyncio
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Final

from aiokafka.errors import KafkaError, OffsetOutOfRangeError

from stream_knn.kafka.group.assignor import ShardAssignor
from stream_knn.kafka.group.duties import committed_marks
from stream_knn.kafka.health import is_transient
from stream_knn.kafka.marks import Duty, OffsetMark, covers, offsets_of
from stream_knn.kafka.offsets import Extent
from stream_knn.kafka.shards.catalog import CopySummary
from stream_knn.kafka.shards.manager import ShardManager, apply_step, assume_duties
from stream_knn.kafka.shards.recovery import Assignment, Recovery
from stream_knn.kafka.shards.shard import Shard
from stream_knn.kafka.source.merge import merge_ready
from stream_knn.kafka.topology import Counts
from stream_knn.state.directory import SnapshotFiles

log = logging.getLogger(__name__)

# A copy that is far behind is saved after so long, so that it does not keep the others waiting.
_TURN_SECONDS: Final = 30.0


class Standby:
    """It reads through the fetcher and the deserializer of `recovery`, which must be its own."""

    def __init__(self, recovery: Recovery, manager: ShardManager, assignor: ShardAssignor) -> None:
        self._recovery, self._topology, self._assignor = recovery, recovery.topology, assignor
        self._manager, self._catalog = manager, manager.catalog
        # A thread of its own, so that no query waits for a copy to be loaded.
        self._thread = ThreadPoolExecutor(1, "standby")
        self._on_thread = partial(asyncio.get_running_loop().run_in_executor, self._thread)

    async def start(self, shards: int) -> None:
        await self._recovery.fetcher.start()
        await self._on_thread(self._catalog.scan, shards)

    def close(self) -> None:
        """Wait for a write that is under way, and release the locks."""
        self._thread.shutdown()

    async def refresh(self, counts: Counts) -> bool:
        """Give a turn to each shard that is not this worker's. False if any is still behind."""
        are_current = True
        for number in range(self._topology.shard_count(counts)):
            if number in self._manager.shards:
                continue
            files = self._catalog.files(number)
            try:
                if summary := await self._on_thread(self._catalog.borrow, number, files):
                    are_current &= await self._take_turn(number, files, summary, counts)
            except (KafkaError, TimeoutError) as error:
                if not isinstance(error, OffsetOutOfRangeError) and not is_transient(error):
                    raise
                log.debug("the copy of %s waits for its next turn: %r", files.name, error)
            except OSError as error:
                self._catalog.note_failure(files, error)
            finally:
                self._recovery.fetcher.assign([])
                # Even if this task is canceled, the lock is held until the thread is done with it.
                self._thread.submit(files.unlock)
        return are_current

    async def _take_turn(
        self, number: int, files: SnapshotFiles, summary: CopySummary, counts: Counts
    ) -> bool:
        extents = await self._recovery.offsets.extents(self._topology.read_by(number, counts))
        stops = {each.partition: each.end for each in extents}
        if self._topology.has_marks:
            commits = await self._recovery.offsets.committed(self._topology.partitions(counts))
            mark = committed_marks(self._topology, commits, counts)[number]
            stops = {each: min(end, mark.get(each, 0)) for each, end in stops.items()}
        learned = self._topology.learned_by(number, counts)
        begins = {each.partition: each.begin for each in extents if each.partition in learned}
        if self._assignor.is_superseded(number, summary.lineage.resuming(summary.cursors, begins)):
            log.warning(
                "replacing %s: it may have missed a tombstone that Kafka has dropped, and another "
                "worker has a better copy",
                files.current,
            )
            await self._on_thread(self._catalog.remove, number, files)
        elif _has_reached(offsets_of(summary.cursors), stops, extents):
            return True
        shard = await self._on_thread(self._catalog.restore, number, files)
        is_current = await self._catch_up(shard, counts, stops)
        await self._on_thread(
            lambda: self._catalog.save(number, files, shard.state(), shard.has_forgotten)
        )
        return is_current

    async def _catch_up(self, shard: Shard, counts: Counts, stops: OffsetMark) -> bool:
        """Apply the messages below `stops`. The shard's owner publishes what comes of them."""
        assignment = Assignment((), {}, {}, self._catalog.replied, {})
        await self._recovery.resume([shard], counts, assignment)
        assume_duties({shard: Duty(self._topology.shard_count(counts), {})}, {})
        if shard.speaker:
            shard.speaker.delivered = stops
        fetcher, deadline = self._recovery.fetcher, time.monotonic() + _TURN_SECONDS
        buffers, busy = fetcher.buffers, False
        while any(
            each.cursor.offset < min(each.first_end, stops[each.partition]) for each in buffers
        ):
            if time.monotonic() > deadline:
                return False
            await fetcher.poll(wait=not busy)
            await self._recovery.deserializer.refill(buffers)
            if step := merge_ready(buffers):
                await self._on_thread(apply_step, [shard], step.below(stops))
            busy = bool(step) and any(each.has_work for each in buffers)
        return True


def _has_reached(offsets: OffsetMark, stops: OffsetMark, extents: list[Extent]) -> bool:
    """An offset past a partition's end belongs to an earlier topic of its name."""
    return covers(offsets, stops) and all(offsets.get(e.partition, 0) <= e.end for e in extents)
