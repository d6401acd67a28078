import asyncio
from contextlib import suppress

from aiokafka import TopicPartition

from stream_knn.kafka.cursors import Cursor
from stream_knn.kafka.offsets import Offsets
from tests.brokers.client import Client


async def test_a_coordinator_that_is_loading_is_not_taken_to_have_no_offsets(start_kafka):
    with start_kafka(settings={"log.cleaner.enable": "false"}) as kafka:
        client, partition = Client(kafka.address), TopicPartition("queries", 0)
        client.create(["queries"])
        # A long log of commits keeps the coordinator loading for many of the client's retries.
        client.commit("group", "queries", 7, repeats=5000, requests=40)
        offsets = Offsets("group", {"bootstrap_servers": kafka.address})
        await offsets.start()
        kafka.kill()
        starting, heard = asyncio.create_task(asyncio.to_thread(kafka.start)), None
        try:
            while heard is None:
                with suppress(TimeoutError):
                    heard = await offsets.committed([partition])
        finally:
            await starting
            await offsets.stop()
    assert heard.cursors == {partition: Cursor(7)}
