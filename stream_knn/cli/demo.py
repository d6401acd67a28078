"""The demo: synthetic orders go through a broker and the real worker, a day at a time."""

import asyncio
import logging
import secrets
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack, aclosing
from pathlib import Path
from typing import Any, Final

import msgspec
from aiokafka import ConsumerRecord
from rich.console import Console
from rich.text import Text

from stream_knn.cli.demo_orders import CONFIG, DISRUPTION_DAY, ORDERS_A_DAY, Order, synthetic_days
from stream_knn.config import Config, load_config
from stream_knn.errors import UserError
from stream_knn.kafka import connection
from stream_knn.kafka.ops import monitor
from stream_knn.kafka.sink.producer import Producer
from stream_knn.kafka.tools.embedded import embedded_broker
from stream_knn.kafka.tools.send import publishing
from stream_knn.kafka.tools.tail import read_predictions
from stream_knn.kafka.tools.topics import create_topics, delete_topics
from stream_knn.kafka.topology import Topology
from stream_knn.kafka.worker import Settings, Worker

DemoAnswer = dict[str, Any]

BAR_WIDTH: Final = 40
EXPLAINED_DAYS: Final = (DISRUPTION_DAY - 1, DISRUPTION_DAY + 9)
CLEAN_UP_SECONDS: Final = 2.0


def run_demo(bootstrap: str | None) -> None:
    console = Console(highlight=False, markup=False)
    # The story below takes the place of the worker's status lines.
    monitor.log.setLevel(logging.ERROR)
    with ExitStack() as stack:
        address = bootstrap or stack.enter_context(embedded_broker())
        name = f"stream-knn-demo-{secrets.token_hex(3)}"
        kafka = {"bootstrap": address, "topics": {"outcomes": f"{name}.outcomes"}}
        config = load_config({**CONFIG, "name": name, "kafka": kafka})
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        console.print(
            f"Synthetic orders go through {bootstrap or 'an embedded broker'} to a worker.\n"
            "Each is scored on HNSW when it is placed, and learned from when it is delivered.\n"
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
    worker = Worker(config, Settings(folder))
    working = asyncio.create_task(worker.run())
    try:
        async with publishing(config, topics) as sink, aclosing(read_predictions(config)) as source:
            telling = asyncio.create_task(_tell(config, sink, source, console))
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
    config: Config, sink: Producer, source: AsyncIterator[list[ConsumerRecord]], console: Console
) -> None:
    async def publish(topic: str | None, records: list[dict[str, Any]]) -> None:
        assert topic is not None
        encode = msgspec.msgpack.encode
        await sink.deliver({topic: [(each["id"].encode(), encode(each), ()) for each in records]})

    on_the_way: list[dict[str, Any]] = []
    examples: list[tuple[Order, DemoAnswer]] = []
    for day, orders in enumerate(synthetic_days()):
        now = orders[0].query["time"]
        on_the_way.sort(key=lambda outcome: outcome["label_time"])
        delivered = [outcome for outcome in on_the_way if outcome["label_time"] <= now]
        on_the_way = on_the_way[len(delivered) :] + [order.outcome for order in orders]
        await publish(config.kafka.topics.outcomes, delivered)
        await publish(config.kafka.topics.queries, [order.query for order in orders])
        answers: dict[str, DemoAnswer] = {}
        while not all(order.query["id"] in answers for order in orders):
            decoded = [msgspec.msgpack.decode(record.value) for record in await anext(source)]
            answers |= {answer["id"]: answer for answer in decoded}
        scored = [(order, answers[order.query["id"]]) for order in orders]
        _print_day(console, day, scored)
        if day in EXPLAINED_DAYS:
            examples.append(next(each for each in scored if _is_telling(each[0].query)))
        elif scored[0][0].is_strange:
            examples.append(scored[0])
    for order, answer in examples:
        _explain(console, order, answer)


def _is_telling(query: dict[str, Any]) -> bool:
    """A long haul by the carrier that the disruption slows."""
    return bool(query["carrier"] == "falcon" and 900 < query["distance_km"] < 1100)


def _print_day(console: Console, day: int, scored: list[tuple[Order, DemoAnswer]]) -> None:
    if day == 0:
        console.print(f"day  {'late or on time, predicted right':<{BAR_WIDTH + 6}}flagged  window")
    right = sum(a["targets"]["late"]["value"] == str(o.outcome["late"]) for o, a in scored)
    share = right / len(scored)
    flagged = sum(answer["low_support"] for _, answer in scored)
    bar = Text(f"{'#' * round(share * BAR_WIDTH):<{BAR_WIDTH}}", "green" if share > 0.85 else "red")
    note = {0: "nothing delivered yet", DISRUPTION_DAY: "disruption"}.get(day, "")
    figures = f"{share:>4.0%} {flagged:>7} {scored[-1][1]['window']['size']:>7}"
    console.print(f"{day + 1:>3} ", bar, figures, note, soft_wrap=True)


def _explain(console: Console, order: Order, answer: DemoAnswer) -> None:
    query, late, days = order.query, answer["targets"]["late"], answer["targets"]["days"]
    console.print(
        f"\n{query['id']}, day {order.day + 1}: {query['distance_km']} km, "
        f"{query['weight_kg']} kg, by {query['carrier']}",
        style="bold",
    )
    console.print(
        f"  predicted {late['probabilities'].get('1', 0):.0%} late and {days['value']:.1f} days; "
        f"it took {order.outcome['days']}"
    )
    console.print(
        f"  the neighbors alone say {days['vote']:.1f} days, "
        f"going mostly by the last {answer['window']['horizon']:,} deliveries"
    )
    neighbors = answer["neighbors"]
    nearest = zip(
        neighbors["ids"], neighbors["distances"], neighbors["labels"]["days"], strict=True
    )
    for id, distance, took in list(nearest)[:3]:
        day = int(id.removeprefix("o-")) // ORDERS_A_DAY + 1
        console.print(
            f"  neighbor {id:<7} of day {day:>2}, at distance {distance:.2f}, took {took} days"
        )
    if answer["low_support"]:
        console.print(f"  low support: {', '.join(answer['reasons'])}", style="yellow")
