"""The path of a query, in three stages that overlap.

1. `step` decodes what was fetched, merges the partitions, and hands the result to the engine.
2. The engine applies that step to each shard, on its own thread unless the step is brief.
3. `reply` encodes the predictions and queues them with the publisher.

Only once the broker has acknowledged a step's messages do its offsets appear in `delivered`, from
where they are committed. The queues between the stages are bounded, so slow output slows reading.
"""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import Final

from aiokafka import TopicPartition

from stream_knn.config import Config
from stream_knn.kafka.decoding import Decoder
from stream_knn.kafka.feed import Cursor, Feed, Piece, take_step
from stream_knn.kafka.health import Health, with_codec
from stream_knn.kafka.monitor import Monitor
from stream_knn.kafka.publisher import Publisher
from stream_knn.kafka.replies import Answers, Replies
from stream_knn.kafka.store import Result, Store

STEPS_AHEAD: Final = 2  # one on the engine's thread, and one ready for it
BRIEF_ROWS: Final = 32  # about a millisecond of the engine's time


class Pipeline:
    def __init__(
        self, config: Config, health: Health, decoder: Decoder, store: Store, monitor: Monitor
    ) -> None:
        self._config, self._health, self._monitor = config, health, monitor
        self._decoder, self._store = decoder, store
        self.replies = Replies(config)
        self._steps: asyncio.Queue[tuple[list[Piece], asyncio.Future[Result]]] = asyncio.Queue()
        self._room = asyncio.Semaphore(STEPS_AHEAD)
        self._steps_taken = self._steps_delivered = 0
        self._progress = asyncio.Event()
        self.delivered: dict[TopicPartition, Cursor] = {}

    async def step(self, feeds: Sequence[Feed], is_current: Callable[[], bool]) -> bool:
        """Give the engine whatever is ready. True if more may be, without another fetch."""
        await self._decoder.refill(feeds)
        await self._room.acquire()
        if not is_current() or not (step := take_step(feeds)):
            self._room.release()
            return False
        self._steps.put_nowait((step, self._store.apply(step, is_brief=self._is_brief(step))))
        self._steps_taken += 1
        return any(feed.fetched or feed.ready_count() for feed in feeds)

    def _is_brief(self, step: list[Piece]) -> bool:
        """Only on exact search: elsewhere, one sample may set off the rebuilding of a graph."""
        rows, stats = sum(len(piece.rows or ()) for piece in step), self._monitor.stats
        return rows <= BRIEF_ROWS and {each.index for each in stats} == {"exact"}

    async def reply(self, publisher: Publisher) -> None:
        while True:
            step, applying = await self._steps.get()
            result = await applying
            self._room.release()
            asked_at = self._monitor.count(step, result)
            for answers in result.answers:
                await self._publish(answers, publisher)
            write = partial(self.replies.write_failures, result.failures)
            rest = await with_codec(self._config, self._health, write) if result.failures else {}
            # What waits for the broker must be small, so it keeps no rows.
            places = [piece._replace(rows=None, failures=[]) for piece in step]
            await publisher.put(rest, partial(self._on_delivery, places, asked_at))

    async def _publish(self, answers: Answers, publisher: Publisher) -> None:
        """Encode predictions only as the publisher has room, since each may take a megabyte."""
        done = 0
        while done < len(answers.queries):
            if done:  # Replies that are cut short may never fill the queue, nor let others run.
                await asyncio.sleep(0)
            write = partial(self.replies.write_predictions, answers, done)
            messages = await with_codec(self._config, self._health, write)
            await publisher.put({self._config.kafka.topics.predictions: messages})
            done += len(messages)

    def _on_delivery(self, places: list[Piece], asked_at: list[int]) -> None:
        for piece in places:
            if piece.advances_group:
                self.delivered[piece.partition] = piece.cursor
        self._steps_delivered += 1
        self._progress.set()
        self._monitor.count_delivery(places, asked_at)

    async def flush(self) -> None:
        """Wait until every step taken so far is delivered."""
        taken = self._steps_taken
        while self._steps_delivered < taken:
            self._progress.clear()
            await self._progress.wait()
