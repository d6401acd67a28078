"""Restores the worker's shards, and runs them on the engine's thread."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Final

from msgspec import structs

from stream_knn.config import Config
from stream_knn.errors import ConfigError, UserError
from stream_knn.kafka.marks import Duty, OffsetMark
from stream_knn.kafka.shards.catalog import SnapshotCatalog
from stream_knn.kafka.shards.item_homes import inherited_homes
from stream_knn.kafka.shards.lineage import Lineage
from stream_knn.kafka.shards.shard import Emit, Shard, StepResult
from stream_knn.kafka.source.merge import Step
from stream_knn.state.directory import SnapshotFiles, has_shards

log = logging.getLogger(__name__)


# How long a shard's last owner has to save it. One that is frozen must not hold up the next.
HANDOVER_SECONDS: Final = 4.0
_SPREAD_SECONDS: Final = 30.0  # for another worker that is copying a seed to the shards
_LOCK_RETRY_SECONDS: Final = 0.05


class ShardManager:
    def __init__(self, config: Config, folder: Path) -> None:
        self._folder = folder
        self.catalog = SnapshotCatalog(config, folder)
        # One thread does all work on engines, in order, so that a snapshot falls between two steps.
        self._engine_thread = ThreadPoolExecutor(1, "engine")
        self._last_work: Future[Any] | None = None
        self.shards: dict[int | None, Shard] = {}
        self.files: dict[int | None, SnapshotFiles] = {}
        self.has_changed = False

    @property
    def is_restoring(self) -> bool:
        return len(self.files) > len(self.shards)

    def on_engine_thread[T](self, work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        self._last_work = future = self._engine_thread.submit(work, *arguments)
        return asyncio.wrap_future(future)

    def apply(
        self, step: Step, *, is_brief: bool, emit: Emit | None = None
    ) -> asyncio.Future[StepResult]:
        """A brief step runs right here if the thread is idle: handing it over would take longer."""
        self.has_changed, shards = True, list(self.shards.values())
        if not is_brief or self._last_work is None or not self._last_work.done():
            return self.on_engine_thread(apply_step, shards, step, emit)
        applied: asyncio.Future[StepResult] = asyncio.Future()
        applied.set_result(apply_step(shards, step))
        return applied

    async def assign_whole_model(self) -> None:
        if has_shards(self._folder):
            raise ConfigError(f"fields.key is not set, but {self._folder} holds a model a key")
        self.files[None] = self.catalog.files(None)
        self.files[None].lock_or_refuse()
        await self.assign_shards({None})

    async def assign_shards(self, numbers: set[int | None]) -> None:
        """Lock and restore those of the shards that are new to this worker."""
        new = numbers - self.shards.keys()
        # All are locked before any is restored, or a standby in a shared folder would take them.
        files = [self.files.setdefault(number, self.catalog.files(number)) for number in new]
        await _try_to_lock(files, HANDOVER_SECONDS)
        for number in new:
            self.shards[number] = await self.on_engine_thread(self._restore, number)

    def _restore(self, number: int | None) -> Shard:
        files = self.files[number]
        shard = self.catalog.restore(number, files)
        if not shard.is_cold:
            stats = shard.engine.stats()
            log.info("restored %s: %d samples, %d waiting", files.name, stats.size, stats.waiting)
        return shard

    def drop(self, shard: Shard) -> None:
        del self.shards[shard.number]
        self.files.pop(shard.number).unlock()

    async def spread_seed(self, count: int) -> None:
        """Start every shard from a replayed state, since any key may turn up on any partition."""
        seed = self.catalog.files(None)
        await _try_to_lock([seed], _SPREAD_SECONDS)
        seed.lock_or_refuse()
        try:
            if seed.exists():
                await self.on_engine_thread(self._spread, seed, count)
        finally:
            seed.unlock()

    def _spread(self, seed: SnapshotFiles, count: int) -> None:
        if (tree := seed.load()) is None:
            raise ConfigError(f"{seed.current} is damaged; replay again, or remove it")
        engine = self.catalog.build(None, seed, tree).engine
        stats = engine.stats()
        tree["speaker"] = {"homes": inherited_homes(engine.state(), count)}
        tree["lineage"] = structs.asdict(Lineage(inherited=stats.learned + stats.waiting))
        shards = [self.catalog.files(number) for number in range(count)]
        if any("cursors" in (files.load() or ()) for files in shards):
            raise UserError(
                f"{self._folder} holds both a warm start and a worker's shards; move away either "
                f"{seed.current.name} or the shard-* files"
            )
        for files in shards:
            if not files.exists():
                files.save(tree)
        seed.remove()

    def close(self) -> None:
        self._engine_thread.shutdown(wait=False, cancel_futures=True)
        for files in self.files.values():
            files.unlock()


async def _try_to_lock(files: Sequence[SnapshotFiles], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while (files := [each for each in files if not each.lock()]) and time.monotonic() < deadline:
        await asyncio.sleep(_LOCK_RETRY_SECONDS)


def assume_duties(duties: Mapping[Shard, Duty], reply_from: OffsetMark) -> StepResult:
    """Have each shard speak for these items from now on. Returns what is still owed for them."""
    result = StepResult.empty()
    for shard, duty in duties.items():
        for owed in shard.speaker.assume(duty, reply_from) if shard.speaker else ():
            result.add(owed)
    return result


def apply_step(shards: Sequence[Shard], step: Step, emit: Emit | None = None) -> StepResult:
    """`emit` gets the predictions and alerts as they come, and the result then has none."""
    result = StepResult([], [], [failure for each in step.slices for failure in each.failures], [])
    for shard in shards:
        shard.apply(step, result, emit or result.add)
    return result
