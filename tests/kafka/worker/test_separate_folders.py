"""With `fields.key` and a state folder for each worker, nothing learned is lost as shards move."""

import shutil

import pytest

from stream_knn.errors import UserError
from stream_knn.kafka import worker
from stream_knn.state.snapshot import read_snapshot, write_snapshot
from tests.brokers.fleet import Fleet
from tests.kafka.configs import KEYED, START, ids, window
from tests.kafka.orders import write_csv

pytestmark = pytest.mark.usefixtures("kafka")

PARTITIONS = 6
HOMES = {f"shop{number}": number % PARTITIONS for number in range(24)}
SNAPSHOTS = {f"shard-{number}.snapshot" for number in range(PARTITIONS)}


class Shops:
    """Sends each shop's samples, and keeps the ids that its model must have."""

    def __init__(self, service):
        self.service, self._asked = service, 0
        self.expected = {shop: set() for shop in HOMES}

    def _samples(self, prefix):
        for shop, known in self.expected.items():
            known.add(id := f"{prefix}-{shop}.")
            yield {"id": id, "shop": shop, "x": 1, "y": "a"}

    def seed(self, *names):
        rows = [each | {"time": START} for each in self._samples("history")]
        folder = self.service.folder
        file = write_csv(folder / "history.csv", rows)
        self.service.command("replay", file, "--save-state", folder / "seed")
        for name in names:
            shutil.copytree(folder / "seed", folder / name)

    def _send(self, role, records):
        for home in range(PARTITIONS):
            own = [each for each in records if HOMES[each["shop"]] == home]
            self.service.send(role, own, partition=home)

    def teach(self, prefix):
        self._send("samples", list(self._samples(prefix)))

    def forget(self, prefix, shop, topic="outcomes", **options):
        self.expected[shop].remove(id := f"{prefix}-{shop}.")
        self.service.send(topic, [(id, None)], **options)
        return id.encode()

    def expire(self):
        for topic in (self.service.topics.samples, self.service.topics.outcomes):
            self.service.client.drop_all(topic)

    async def check(self):
        """Every shop is answered with all its samples, and no others."""
        self._asked += 1
        asked = [{"id": f"q{self._asked}-{shop}", "shop": shop, "x": 0} for shop in HOMES]
        self._send("queries", asked)
        answers = await self.service.answers(ids(asked))
        assert (
            dict(zip(HOMES, (set(window(each)) for each in answers), strict=True)) == self.expected
        )


@pytest.fixture
def shops(service):
    return Shops(service(KEYED, partitions=PARTITIONS))


@pytest.fixture
async def fleet(shops, monkeypatch):
    monkeypatch.setattr(worker, "HANDOVER_SECONDS", 0.1)
    async with Fleet(shops.service, snapshot_seconds=0.2) as fleet:
        yield fleet


async def until_saved(shops, fleet, text, name):
    """Wait until each shard's snapshot in a folder has an id that begins with `text`."""
    await shops.service.until(lambda: fleet.files_with(text, name) >= SNAPSHOTS)


def sizes(fleet):
    return {name: len(share) for name, share in fleet.shares().items()}


@pytest.mark.parametrize("seeded", ["ab", "a"])
async def test_a_warm_start_outlives_a_tombstone_and_rolling_restarts(shops, fleet, seeded):
    shops.seed(*seeded)
    await fleet.start("b", "a")
    shops.teach("live")
    forgotten = shops.forget("history", "shop0")
    await shops.service.until(lambda: not any(fleet.files_with(forgotten, name) for name in "ab"))

    for _ in range(3):
        await fleet.restart()

    await shops.check()
    assert sizes(fleet) == ({"a": 3, "b": 3} if seeded == "ab" else {"a": 6, "b": 0})


async def test_either_worker_can_go_on_alone_after_the_topics_have_expired(shops, fleet):
    await fleet.start("a", "b")
    shops.teach("old")
    for name in "ab":
        await until_saved(shops, fleet, b"old-", name)
    shops.expire()

    for name in "ab":
        await fleet.stop(name)
        await shops.check()
        await fleet.start(name)
    assert sizes(fleet) == {"a": 3, "b": 3}


async def test_a_new_worker_takes_shards_only_once_it_has_their_history(shops, fleet, caplog):
    shops.teach("old")
    await fleet.start("a")
    await shops.check()
    shops.expire()
    shops.service.client.drop_all(shops.service.topics.queries)

    await fleet.start("b")
    await shops.check()
    assert (sizes(fleet), fleet.workers["b"].monitor.outranked) == ({"a": 6, "b": 0}, 6)

    await fleet.stop("a")
    await fleet.settle()
    assert "without all of their history" in caplog.text
    shops.teach("meanwhile")
    await fleet.start("a")
    await shops.check()

    await fleet.stop("b", "a")
    for name in SNAPSHOTS:
        shutil.copy(fleet.folder("a") / name, fleet.folder("b"))
    await fleet.start("a", "b")
    await shops.check()
    assert sizes(fleet) == {"a": 3, "b": 3}


async def test_a_stale_copy_gets_no_shard_and_keeps_no_forgotten_item(shops, fleet):
    shops.teach("old")
    await fleet.start("a", "b")
    await until_saved(shops, fleet, b"old-", "b")
    await fleet.stop("b")
    forgotten = shops.forget("old", "shop0")
    shops.teach("new")
    await until_saved(shops, fleet, b"new-", "a")
    await shops.service.until(lambda: not fleet.files_with(forgotten, "a"))
    shops.expire()
    await fleet.stop("a")
    assert fleet.files_with(forgotten, "b")

    await fleet.start("b", "a")

    await shops.check()
    await shops.service.until(lambda: not fleet.files_with(forgotten, "b"))
    await fleet.restart()
    await shops.check()


async def test_a_copy_outranks_a_rebuild_from_a_recreated_topic(shops, fleet):
    shops.teach("old")
    await fleet.start("a")
    await shops.check()
    await fleet.stop("a")
    shops.service.client.delete(shops.service.topics.samples)
    shops.service.client.create([shops.service.topics.samples], PARTITIONS)

    await fleet.start("b", "a")

    await shops.service.until(lambda: sizes(fleet) == {"a": 6, "b": 0})
    await shops.check()


async def test_a_released_workers_warm_start_outranks_any_rebuild(shops, fleet):
    shops.seed("a")
    shops.teach("live")
    for name in "ab":
        await fleet.start(name)
        await fleet.stop(name)
        for path in (fleet.folder(name) / each for each in SNAPSHOTS):
            tree = read_snapshot(path)
            write_snapshot(path, {field: tree[field] for field in ("name", "engine", "cursors")})

    await fleet.start("empty", "b", "a")

    await shops.check()


async def test_a_warm_start_beside_a_workers_shards_is_not_discarded(shops, fleet):
    shops.teach("live")
    await fleet.start("a")
    await fleet.stop("a")
    shops.seed()
    seed = shutil.copy(fleet.folder("seed") / "model.snapshot", fleet.folder("a"))

    with pytest.raises(UserError, match="both a warm start and a worker's shards"):
        async with shops.service.worker(fleet.folder("a")):
            await shops.check()
    assert read_snapshot(seed)


async def test_a_shared_folder_spreads_shards_whose_topics_have_expired(shops):
    service = shops.service
    shops.teach("old")
    async with service.worker() as first:
        await shops.check()
        shops.expire()
        async with service.worker() as second, service.worker() as third:
            stores = [each.monitor.manager for each in (first, second, third)]
            await service.until(lambda: [len(each.shards) for each in stores] == [2, 2, 2])
            await shops.check()
        await shops.check()


async def test_a_tombstone_among_the_samples_reaches_every_shard_from_any_partition(shops, fleet):
    shops.seed("a", "b")
    await fleet.start("a", "b")
    shops.teach("live")
    await until_saved(shops, fleet, b"live-", "b")
    elsewhere = (HOMES["shop0"] + 1) % PARTITIONS
    ids = [
        shops.forget(each, "shop0", "samples", partition=elsewhere) for each in ("history", "live")
    ]

    await shops.service.until(
        lambda: not any(fleet.files_with(id, name) for id in ids for name in "ab")
    )
    await shops.check()
