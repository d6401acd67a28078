"""No query is answered again because the group's offsets are missing, or seem to be wrong."""

import msgpack
import pytest

from stream_knn.state.snapshot import read_snapshot, write_snapshot
from tests.kafka.configs import JOINED, KEYED, LINE, ids, queries

pytestmark = pytest.mark.usefixtures("kafka")


async def answer(service, numbers, partitions=1, state=None):
    """Run a worker until it has answered a query for each number, and all before them."""
    for number in numbers:
        home = number % partitions
        service.send("queries", queries([number], shop=f"shop{home}"), partition=home)
    async with service.worker(state):
        await service.answers(ids(queries(numbers)))


def answered(service):
    return sorted(int(each[1:]) for each in ids(service.read().to_end().values))


@pytest.mark.parametrize("table", [LINE, JOINED, KEYED], ids=["plain", "joined", "keyed"])
async def test_expired_offsets_repeat_no_prediction_or_dead_letter(service, table):
    line = service(table, partitions=2)
    line.send("samples", [b"garbage"])
    await answer(line, range(6), partitions=2)
    line.client.expire(line.name)

    await answer(line, [6, 7], partitions=2)

    assert (answered(line), line.count("dead_letters")) == ([*range(8)], 1)


@pytest.mark.parametrize("table", [LINE, KEYED], ids=["plain", "keyed"])
async def test_expired_offsets_repeat_nothing_that_another_worker_answered(service, table):
    line = service(table, partitions=2)
    async with line.worker(line.folder / "a") as first:
        await line.until(lambda: first.monitor.is_ready)
        async with line.worker(line.folder / "b") as second:
            await line.until(lambda: second.monitor.is_ready)
            for number in range(6):
                home = number % 2
                line.send("queries", queries([number], shop=f"shop{home}"), partition=home)
            await line.until(lambda: line.client.committed(line.name, line.topics.queries, 2) == 6)
    assert second.monitor.predictions == 3
    line.client.expire(line.name)

    await answer(line, [6, 7], partitions=2, state=line.folder / "b")

    assert answered(line) == [*range(8)]


async def test_a_rewind_of_the_group_outweighs_the_snapshot(service):
    line = service(JOINED)
    await answer(line, range(4))
    line.client.commit(line.name, line.topics.queries, 2)
    await answer(line, [4])
    assert answered(line) == [0, 1, 2, 2, 3, 3, 4]


async def test_a_saved_cursor_skips_no_query_of_a_recreated_topic(service):
    line = service(LINE)
    await answer(line, range(3), state=line.folder / "other")
    async with line.worker() as worker:  # It reads no query, and has only the group's word.
        await line.until(lambda: worker.monitor.is_ready)
    line.client.delete(line.topics.queries)
    line.client.create([line.topics.queries])
    line.client.expire(line.name)
    line.send("queries", queries(range(3, 8)))

    await answer(line, [8])

    assert answered(line) == [*range(9)]


async def test_a_snapshot_without_replying_cursors_still_opens(service):
    line = service(JOINED)
    await answer(line, range(3))
    tree = read_snapshot(path := line.state / "model.snapshot")
    write_snapshot(path, {field: tree[field] for field in ("name", "engine", "cursors")})

    await answer(line, [3])
    line.client.expire(line.name)
    await answer(line, [4])

    assert answered(line) == [*range(5)]


@pytest.mark.parametrize("table", [LINE, JOINED], ids=["plain", "joined"])
async def test_an_offset_past_an_open_transaction_is_honored(service, caplog, table):
    line = service(table)
    await answer(line, range(3))
    producer = line.client.producer(transactional_id=line.name)
    producer.init_transactions()
    producer.begin_transaction()
    producer.produce(line.topics.queries, msgpack.packb(queries([3])[0]))
    producer.flush()
    line.client.commit(line.name, line.topics.queries, 4)

    async with line.worker(line.folder / "new") as worker:
        await line.until(lambda: worker.monitor.is_ready)
    async with line.worker(line.folder / "new") as worker:
        await line.until(lambda: worker.monitor.is_ready)
        producer.commit_transaction()
        line.send("queries", queries([4]))
        await line.answers(["q4"])

    assert answered(line) == [0, 1, 2, 4]
    assert "recreated" not in caplog.text
