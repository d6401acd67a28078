import time
from contextlib import AsyncExitStack

import pytest

from stream_knn.errors import ConfigError, UserError
from stream_knn.kafka.ops import monitor
from tests.brokers.service import QUICK_TIMERS
from tests.kafka.configs import JOINED, KEYED, LINE, ids, queries, samples, window, window_once

pytestmark = pytest.mark.usefixtures("kafka")


async def start_two(service, stack, folders):
    """Two workers, once the group has shared the partitions between them."""
    first = await stack.enter_async_context(service.worker(folders[0], snapshot_seconds=0.1))
    await service.until(lambda: first.monitor.is_ready)
    second = await stack.enter_async_context(service.worker(folders[1], snapshot_seconds=0.1))
    await service.until(lambda: second.monitor.is_ready and first.monitor.group.rebalances > 1)
    return first, second


async def test_replicas_share_the_queries_and_each_learns_everything(service):
    line = service(JOINED, partitions=2)
    async with AsyncExitStack() as stack:
        workers = await start_two(line, stack, [line.folder / "a", line.folder / "b"])
        for partition in (0, 1):
            line.send("queries", queries([partition]), partition=partition)
            line.send("outcomes", [{"id": f"q{partition}", "y": "b"}], partition=1 - partition)
        line.send("samples", [b"garbage"])
        for partition in (0, 1):
            line.send("queries", queries([2 + partition]), partition=partition)
        await line.answers(ids(queries(range(4))))
        await line.until(lambda: all(each.monitor.total("learned") == 2 for each in workers))

    assert [each.monitor.predictions for each in workers] == [2, 2]
    assert (line.count(), line.count("dead_letters")) == (4, 1)


@pytest.mark.parametrize("shared", [True, False])
async def test_shards_move_between_workers_with_their_models(service, shared):
    shops = service(KEYED, partitions=2)
    for partition, shop in enumerate("ab"):
        shops.send("samples", samples([partition], shop=shop), partition=partition)
        shops.send("queries", queries([partition], shop=shop), partition=partition)

    async def windows():
        return [
            window(await shops.ask({"x": 0, "shop": s}, partition=p)) for p, s in enumerate("ab")
        ]

    async with shops.worker():
        await shops.answers(["q0", "q1"])
    if shared:  # Only the snapshots can now move the models.
        shops.client.drop_before(shops.topics.samples, 1)
    shops.send("outcomes", [{"id": "q0", "y": "b"}, {"id": "q1", "y": "c"}], partition=0)
    expected = [{"s0": "a", "q0": "b"}, {"s1": "a", "q1": "c"}]

    async with shops.worker() as first:
        await shops.until(lambda: first.monitor.is_ready)
        async with shops.worker(None if shared else shops.folder / "other") as second:
            await shops.until(lambda: second.monitor.is_ready)
            assert await windows() == expected
            assert [len(each.monitor.manager.shards) for each in (first, second)] == [1, 1]
        assert await windows() == expected


async def test_a_key_on_two_partitions_is_reported_even_across_workers(service, caplog):
    shops = service(KEYED, partitions=2)
    async with AsyncExitStack() as stack:
        await start_two(shops, stack, [None, None])
        shops.send("samples", samples([0], shop="a"), partition=0)
        await shops.ask({"x": 0, "shop": "a"}, partition=0)
        shops.send("samples", samples([1], shop="a"), partition=1)
        stray = await shops.ask({"x": 0, "shop": "a"}, partition=1)
        await shops.until(lambda: len(shops.read("dead_letters").messages) == 2)

    assert "'a' has its model on partition 0, but arrived on partition 1" in stray["error"]
    assert "has its model on partition 0" in caplog.text


def test_an_outcome_is_early_only_if_no_shard_has_its_query(service):
    shops = service(KEYED, partitions=3)
    for partition, shop in enumerate("abc"):
        shops.send("queries", queries([partition], shop=shop), partition=partition)
    shops.send("outcomes", [{"id": id, "y": "b"} for id in ("q0", "q1", "q8", "q9")], partition=0)
    worker = shops.fork(constants=QUICK_TIMERS).wait_until_ready()

    def early_once_learned(count):
        worker.until(lambda: worker.metric("stream_knn_learned_total") == count)
        time.sleep(5 * monitor.STATS_SECONDS)
        return worker.metric("stream_knn_join_early")

    assert early_once_learned(2) == 2
    shops.send("queries", queries([9], shop="a"), partition=0)
    assert early_once_learned(3) == 1


async def test_the_number_of_keys_is_bounded_and_queries_do_not_count(service):
    shops = service(KEYED | {"model": LINE["model"] | {"max_keys": 2000}})
    asked = [{"id": f"q{n}", "x": 0, "shop": f"shop {n}"} for n in range(2010)]
    shops.send("queries", asked)
    async with shops.worker() as worker:
        assert not any("error" in each for each in await shops.answers(ids(asked)))
        shops.send("outcomes", [{"id": id, "y": "a"} for id in ids(asked)[::-1]])
        await shops.until(lambda: worker.monitor.total("models") == 2000)
        await shops.until(lambda: len(shops.read("dead_letters").messages) == 10)
    refused = shops.read("dead_letters").messages
    assert {each.key().decode() for each in refused} == set(ids(asked)[:10])
    assert all(b"max_keys" in dict(each.headers())["cause"] for each in refused)


async def test_unequal_partition_counts_are_refused(service):
    shops = service(KEYED, partitions=2)
    with pytest.raises(UserError, match=r"samples has 3 and .*queries has 2"):
        async with shops.worker():
            await shops.ask({"x": 0, "shop": "a"})
            shops.client.grow(shops.topics.samples, 3)
            await shops.until(lambda: False)


async def test_dropping_the_key_from_a_config_is_refused(service):
    shops = service(KEYED)
    async with shops.worker():
        await shops.ask({"x": 0, "shop": "a"})
    shops.configure(fields={})
    with pytest.raises(ConfigError, match=r"fields\.key"):
        async with shops.worker():
            await shops.until(lambda: False)


async def test_forgetting_reaches_the_copy_that_a_moved_shard_left_behind(service, monkeypatch):
    monkeypatch.setattr("stream_knn.kafka.worker.HANDOVER_SECONDS", 0.1)
    shops = service(KEYED, partitions=2)
    for partition, shop in enumerate("ab"):
        private = {"id": f"private-{shop}", "x": 1, "y": "a", "shop": shop}
        shops.send("samples", [private], partition=partition)

    def copies():
        try:
            return sum(b"private-" in each.read_bytes() for each in shops.folder.glob("*/*"))
        except FileNotFoundError:
            return -1

    async with AsyncExitStack() as stack:
        await start_two(shops, stack, [shops.folder / "a", shops.folder / "b"])
        await shops.until(lambda: copies() >= 3)
        shops.send("outcomes", [("private-a", None), ("private-b", None)])
        await shops.until(lambda: copies() == 0)


async def test_a_partition_that_moves_is_answered_from_the_groups_offset(service):
    line = service(LINE, partitions=2)
    line.send("samples", samples([1]))
    async with line.worker(line.folder / "a") as first:
        async with line.worker(line.folder / "b") as second:
            await line.until(lambda: first.monitor.is_ready and second.monitor.is_ready)
            await window_once(line, bool)
            line.send("queries", queries(range(20)))
            await line.answers(ids(queries(range(20))))
        line.send("queries", queries(range(20, 40)))
        await line.answers(ids(queries(range(40))))
    assert line.count() == len(line.read().first)
