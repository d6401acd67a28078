import asyncio
from contextlib import asynccontextmanager

import numpy as np
import pytest

from stream_knn.batch import QUERY, SAMPLE, Batch
from stream_knn.kafka.connection import client_options
from stream_knn.kafka.sink.producer import Producer
from stream_knn.kafka.source import key_registry
from stream_knn.kafka.source.key_registry import ClaimTable, KeyRegistry, digest_of
from tests.kafka.configs import KEYED, LINE, ids, samples, window

pytestmark = pytest.mark.usefixtures("kafka")

FEW_KEYS = {"fields": {"key": "shop"}, "model": LINE["model"] | {"max_keys": 5}}
SPAN = 40


@pytest.fixture
def short_span(monkeypatch):
    monkeypatch.setattr(key_registry, "MIN_SPAN", SPAN)


@asynccontextmanager
async def claimant(shops, listens=True):
    """One worker's claims, for two shards."""
    options = client_options(shops.config.kafka)
    producer = Producer(shops.config.kafka, options)
    own = KeyRegistry(shops.config, options, producer, 2)
    await own.start()
    tasks = [asyncio.create_task(each()) for each in (producer.run, *[own.run] * listens)]
    try:
        yield own
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(own.stop(), producer.stop())


async def misplaced(shops, own, keys, partition, role=SAMPLE):
    batch = Batch.blank(shops.config, len(keys), role)
    batch.keys[:] = np.array(keys, object)
    return [keys[row] for row in await own.mispartitioned_rows(batch, partition)]


def junk(count, start=0):
    return [f"junk {number}" for number in range(start, start + count)]


@pytest.mark.parametrize("table", [LINE, KEYED], ids=["no join", "join"])
async def test_junk_keys_lock_out_no_real_key(service, table):
    shops = service(table | FEW_KEYS)
    shops.send("keys", [(key, b"0") for key in junk(5)])  # as the last release left the topic
    shops.send("samples", samples([1], shop="real"))
    async with shops.worker():
        assert window(await shops.ask({"x": 0, "shop": "real"})) == {"s1": "a"}
        asked = [{"id": key, "x": 0, "shop": key} for key in junk(3, start=5)]
        shops.send("queries", asked)
        assert not any("error" in each for each in await shops.answers(ids(asked)))
    written = shops.read("keys").to_end().messages[5:]
    assert len(written) == (4 if shops.config.joins else 1)
    assert not any(b"real" in each.key() + each.value() for each in written)


async def test_a_query_that_does_not_wait_is_checked_but_claims_nothing(service):
    shops = service(LINE | FEW_KEYS)
    async with claimant(shops) as own:
        assert not await misplaced(shops, own, ["a"], 1, QUERY)
        assert not await misplaced(shops, own, ["a"], 0)
        assert await misplaced(shops, own, ["a", "b"], 1, QUERY) == ["a"]
    assert shops.count("keys") == 1


async def test_the_first_claim_of_the_last_release_stands(service):
    shops = service(KEYED)
    shops.send("keys", [("a", b"1"), ("a", b"0"), ("b", b"?"), (None, b"1"), ("c", None)])
    async with claimant(shops) as own:
        assert await misplaced(shops, own, ["a", "b", "c"], 0) == ["a"]


@pytest.mark.parametrize("role", [SAMPLE, QUERY])
async def test_a_flood_fills_no_memory_and_a_key_in_use_keeps_its_home(service, short_span, role):
    shops = service(KEYED | FEW_KEYS)
    async with claimant(shops) as own:
        for turn in range(10):
            assert not await misplaced(shops, own, ["real", *junk(15, 15 * turn)], 0, role)
            assert await misplaced(shops, own, ["real"], 1, role) == ["real"]
        async with claimant(shops) as later:
            assert await misplaced(shops, later, ["real", "new"], 1, role) == ["real"]
        assert not await misplaced(shops, own, [*junk(10 * SPAN, 1000), "newer"], 0, role)
        assert len(own.claims) <= SPAN


async def test_a_start_reads_only_the_newest_claims(service, short_span, monkeypatch):
    shops, added, add = service(KEYED | FEW_KEYS), [], ClaimTable.add
    monkeypatch.setattr(ClaimTable, "add", lambda *given: added.append(1) or add(*given))
    shops.send("keys", [(key, b"0") for key in junk(1000)])
    async with claimant(shops) as own:
        assert len(added) == SPAN
        assert await misplaced(shops, own, ["junk 0", "junk 999"], 1) == ["junk 999"]


async def test_a_claim_that_lost_a_race_never_comes_to_stand(service):
    shops = service(KEYED)
    async with claimant(shops) as winner, claimant(shops, listens=False) as loser:
        assert not await misplaced(shops, winner, ["a"], 0)
        losing = asyncio.create_task(misplaced(shops, loser, ["a"], 1))
        await shops.until(lambda: len(shops.read("keys").messages) == 2)
        listening = asyncio.create_task(loser.run())
        assert await losing == ["a"]
        await shops.until(lambda: len(shops.read("keys").messages) == 3)
        listening.cancel()
    for first in range(3):
        claims = ClaimTable(SPAN)
        for each in shops.read("keys").messages[first:]:
            claims.add(0, each.offset(), each.key(), each.value())
        assert claims.home_of(digest_of(b"a")) == 0
