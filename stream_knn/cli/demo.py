"""The demo: synthetic orders go through a broker and the real worker, a day at a time."""

import asyncio
import logging
import secrets
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack, aclosing, suppress
from pathlib import Path
from typing import Final

import msgspec
from aiokafka import ConsumerRecord
from rich.console import Console

from stream_knn.cli.demo_orders import CONFIG, PROMISED_DAYS, DemoMessage, Shop, synthetic_shop
from stream_knn.cli.demo_story import Story
from stream_knn.config import Config, load_config
from stream_knn.engine import DriftEvent
from stream_knn.errors import UserError
from stream_knn.kafka import connection
from stream_knn.kafka.messages import Message
from stream_knn.kafka.ops import monitor
from stream_knn.kafka.sink.producer import Producer
from stream_knn.kafka.tools.embedded import embedded_broker
from stream_knn.kafka.tools.send import publishing
from stream_knn.kafka.tools.tail import read_predictions, read_topic
from stream_knn.kafka.tools.topics import create_topics, delete_topics
from stream_knn.kafka.topology import Topology
from stream_knn.kafka.worker import Settings, Worker

CLEAN_UP_SECONDS: Final = 2.0
# The worker looks for disruptions once in `STATS_SECONDS`.
_LOG_SECONDS: Final = 3 * monitor.STATS_SECONDS


def run_demo(bootstrap: str | None) -> None:
    console = Console(highlight=False, markup=False)
    with ExitStack() as stack:
        address = bootstrap or stack.enter_context(embedded_broker())
        name = f"stream-knn-demo-{secrets.token_hex(3)}"
        topics = dict.fromkeys(("queries", "outcomes"), f"{name}.events")
        kafka = {"bootstrap": address, "topics": topics}
        config = load_config({**CONFIG, "name": name, "kafka": kafka})
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        console.print(
            f"Synthetic orders go through {bootstrap or 'an embedded broker'} to a worker.\n"
            f"Each is created, packed, shipped and delivered, and is due in {PROMISED_DAYS} days.\n"
            "The worker answers at each event and on a timer. Its window is on HNSW."
        )
        connection.run(_run(config, folder, console, is_ours=bootstrap is None))
    console.print("\nNext, on a file of your own: stream-knn init FILE --target COLUMN")


async def _run(config: Config, folder: Path, console: Console, is_ours: bool) -> None:
    topics = Topology(config).topics
    try:
        async with publishing(config, topics):
            pass
    except UserError:  # This broker does not create topics on first use.
        await create_topics(config, 1, None)
    monitor.log.addFilter(disruptions := _DisruptionLog())
    worker = Worker(config, Settings(folder))
    working = asyncio.create_task(worker.run())
    try:
        async with publishing(config, topics) as sink, aclosing(read_predictions(config)) as source:
            telling = asyncio.create_task(_tell(config, sink, source, disruptions, console))
            await asyncio.wait([working, telling], return_when=asyncio.FIRST_COMPLETED)
            telling.cancel()
            await asyncio.wait([telling])
    finally:
        worker.stop()
        await asyncio.wait([working])
        if not is_ours:
            await connection.finish_within(CLEAN_UP_SECONDS, delete_topics(config))
    working.result()
    telling.result()


async def _tell(
    config: Config,
    sink: Producer,
    source: AsyncIterator[list[ConsumerRecord]],
    disruptions: _DisruptionLog,
    console: Console,
) -> None:
    shop = synthetic_shop()
    story, followed = Story(console, shop), shop.followed.created["id"]
    predictions = await _play(config, sink, source, shop, story)
    with suppress(TimeoutError):
        await asyncio.wait_for(disruptions.has_any.wait(), _LOG_SECONDS)
    alerts = [
        msgspec.msgpack.decode(record.value)
        async for records in read_topic(config, config.kafka.topics.alerts, follow=False)
        for record in records
    ]
    story.tell_disruptions(disruptions.events)
    life = predictions[followed]
    story.tell_order(
        [life[revision] for revision in sorted(life)],
        [alert for alert in alerts if alert["id"] == followed],
    )
    story.tell_neighbors(life[0])
    story.tell_strange([predictions[order.created["id"]][0] for order in shop.strange])


async def _play(
    config: Config,
    sink: Producer,
    source: AsyncIterator[list[ConsumerRecord]],
    shop: Shop,
    story: Story,
) -> dict[str, dict[int, DemoMessage]]:
    """Publish each day's events. Returns the predictions, by id and revision.

    A day waits for the last one's answers, since the embedded broker keeps few messages.
    """
    predictions: dict[str, dict[int, DemoMessage]] = {id: {} for id in shop.orders}
    for day, events in enumerate(shop.events_by_day()):
        messages: list[Message] = [
            (event["id"].encode(), msgspec.msgpack.encode(event), ()) for event in events
        ]
        await sink.deliver({config.kafka.topics.queries: messages})
        new = [event["id"] for event in events if event["status"] == "created"]
        while not all(0 in predictions[id] for id in new):
            for record in await anext(source):
                prediction = msgspec.msgpack.decode(record.value)
                predictions[prediction["id"]][prediction["revision"]] = prediction
        story.tell_day(day, [predictions[id][0] for id in new])
    return predictions


class _DisruptionLog(logging.Filter):
    """Keeps the disruptions that the worker logs. The story takes the place of its status lines."""

    def __init__(self) -> None:
        super().__init__()
        self.events: list[DriftEvent] = []
        self.has_any = asyncio.Event()

    def filter(self, record: logging.LogRecord) -> bool:
        drift = getattr(record, "fields", {}).get("drift")
        if drift and (event := msgspec.convert(drift, DriftEvent)).stage is not None:
            self.events.append(event)
            self.has_any.set()
        return record.levelno >= logging.ERROR
