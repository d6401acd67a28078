import asyncio
import errno
import os
import shutil
import signal
import socket
import subprocess
from contextlib import contextmanager

import msgpack
import pytest

from stream_knn.errors import UserError
from stream_knn.kafka import cluster
from stream_knn.kafka.connection import BrokerError
from stream_knn.kafka.group import member
from tests.brokers.client import Client, wait_for
from tests.brokers.service import SHORT_SESSION_MS, Service
from tests.kafka.configs import JOINED, LINE, ids, queries, samples, window, window_once

pytestmark = pytest.mark.usefixtures("kafka")


@contextmanager
def frozen(kafka):
    kafka.signal(signal.SIGSTOP)
    try:
        yield
    finally:
        kafka.signal(signal.SIGCONT)


def test_workers_outlive_the_broker_or_stop_without_it(kafka, service):
    staying, leaving, late = (service(LINE) for _ in range(3))
    for line in (staying, leaving, late):
        line.send("samples", samples([1]))
    stays, leaves = staying.fork(), leaving.fork()
    stays.wait_until_ready()
    leaves.wait_until_ready()

    kafka.kill()
    try:
        starts = late.fork()
        stays.until(lambda: stays.get("/readyz")[0] == 503)
        assert stays.get("/healthz")[0] == 200 and stays.metric("stream_knn_connected") == 0
        leaves.stop()
        assert (leaving.state / "model.snapshot").exists()
        starts.until(lambda: "cannot reach Kafka" in starts.log)
        assert starts.get("/readyz") == (503, "starting\n")
    finally:
        kafka.start()

    for line, worker in ((staying, stays), (late, starts)):
        line.send("queries", queries([1]))
        assert window(worker.until(lambda: line.read().first.get("q1"))) == {"s1": "a"}  # noqa: B023
        worker.wait_until_ready()
    assert "no broker answers" in stays.log and "recovered" in stays.log


async def test_a_broker_that_never_comes_ends_the_worker_with_the_cause(service):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        line = service(LINE | {"kafka": {"bootstrap": address}}, create=False)
        with pytest.raises(BrokerError, match=f"{address}: connection refused"):
            async with line.worker(patience=0.5):
                await line.until(lambda: False)


async def test_a_slow_broker_is_waited_for_but_not_for_ever(kafka, service, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 1)
    monkeypatch.setattr(member, "SESSION_MS", SHORT_SESSION_MS)
    patient, hasty = service(LINE), service(LINE)
    asked = queries(range(20_000))
    with pytest.raises(BrokerError, match="no broker answers; giving up"):
        async with hasty.worker(patience=0.5):
            await hasty.ask({"x": 0})
            patient.send("queries", asked)
            async with patient.worker() as worker:
                while not worker.monitor.predictions:
                    await asyncio.sleep(0.001)
                with frozen(kafka):
                    await patient.until(lambda: not worker.monitor.is_connected)
                    await asyncio.sleep(SHORT_SESSION_MS / 1000)
                await patient.answers(ids(asked))


async def test_blocked_output_stops_the_reading_and_commits_nothing(service):
    line = service(LINE, create=False)
    topics, count = line.topics, 150_000
    line.client.create([topics.samples, topics.queries, topics.dead_letters])
    # The broker refuses every message that is a millisecond old when it arrives.
    line.client.create([topics.predictions], settings={"message.timestamp.before.max.ms": 0})
    line.send("samples", samples(range(10)))
    line.send("queries", queries(range(count)))

    async with line.worker() as worker:
        await line.until(lambda: 0 < worker.monitor.lag().total() < count)
        lags = [None]
        while (lag := worker.monitor.lag().total()) != lags[-1]:
            lags.append(lag)
            await asyncio.sleep(1)
        assert lag > count // 2
        assert line.client.committed(line.name, topics.queries) <= line.count()
        line.client.set(topics.predictions, "message.timestamp.before.max.ms", 10**9)
        await line.until(lambda: len(line.read().first) == count)


@pytest.mark.skipif(not shutil.which("kcat"), reason="needs kcat")
@pytest.mark.parametrize("codec", ["none", "gzip"])
async def test_a_header_whose_name_is_not_utf8_stops_nothing(service, codec):
    line = service(LINE | {"kafka": {"format": "json"}})
    kcat = ["kcat", "-P", "-b", line.client.address, "-t", line.topics.queries, "-z", codec]
    lines = b"".join(b'{"id": "q%d", "x": 1}\n' % number for number in range(20)) + b"unusable\n"
    line.send("queries", [b'{"id": "before", "x": 1}'])
    subprocess.run([*kcat, "-H", b"a\xff=1", "-H", "trace=2"], input=lines, check=True)
    line.send("queries", [b'{"id": "after", "x": 1}'])
    async with line.worker():
        await line.answers(["before", *(f"q{number}" for number in range(20)), "after"])
        await line.until(lambda: line.read("dead_letters").messages)
    mended = [("a\ufffd", b"1"), ("trace", b"2")]
    assert [each.headers() or [] for each in line.read().messages] == [[], *[mended] * 20, []]
    assert line.read("dead_letters").messages[0].headers()[:2] == mended


async def test_a_full_disk_stops_no_answer_and_fails_the_stop(service, monkeypatch, caplog):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    line = service(LINE)
    with pytest.raises(OSError, match="last snapshot could not be written"):
        async with line.worker(snapshot_seconds=0.05) as worker:
            with monkeypatch.context() as patch:
                patch.setattr(os, "fsync", full)
                await line.ask({"x": 0})
                await line.until(lambda: worker.monitor.manager.catalog.failures)
                await line.ask({"x": 0})
            await line.until((line.state / "model.snapshot").exists)
            monkeypatch.setattr(os, "fsync", full)
            await line.ask({"x": 0})
    assert "No space left on device" in caplog.text


async def test_offsets_lost_to_retention_are_reported_and_the_worker_goes_on(service, caplog):
    line = service(LINE)
    line.send("samples", samples([0]))
    async with line.worker():
        await line.ask({"x": 0})
    line.send("samples", samples(range(1, 6)))
    line.send("queries", queries(range(3)))
    line.client.drop_before(line.topics.samples, 5)
    line.client.drop_before(line.topics.queries, 3)

    async with line.worker() as worker:
        (answer,) = await line.answers(["q2"])

    assert window(answer).keys() == {"s0", "s5"}
    assert worker.monitor.lost == {line.topics.samples: 4, line.topics.queries: 2}
    assert "4 offsets were lost to retention" in caplog.text


@pytest.mark.parametrize("count", [1, 5])
async def test_a_topic_recreated_during_a_stop_is_read_from_its_beginning(service, caplog, count):
    def unnamed(label, count):
        return [{"x": n, "y": label} for n in range(count)]

    line = service(LINE)
    line.send("samples", unnamed("old", 3))
    async with line.worker():
        await line.ask({"x": 0})
    line.client.delete(line.topics.samples)
    line.client.create([line.topics.samples])
    line.send("samples", unnamed("new", count))

    async with line.worker():
        labels = sorted(window(await line.ask({"x": 0})).values())

    assert labels == ["new"] * count + ["old"] * 3
    assert "was recreated" in caplog.text


async def test_topics_recreated_under_a_running_worker(service):
    line = service(LINE)
    names = [line.topics.samples, line.topics.queries, line.topics.dead_letters]
    line.send("samples", [*samples(range(3)), b"first"])
    line.send("queries", queries(range(3)))
    async with line.worker() as worker:
        await line.answers(["q2"])
        for name in names:
            line.client.delete(name)
        await line.until(lambda: "no longer exists" in (worker.monitor.why_unready or ""))
        line.client.create(names)
        line.send("samples", [*samples([3]), b"second"])
        await window_once(line, lambda found: len(found) == 4)
        await line.until(lambda: line.read("dead_letters").messages)


async def test_added_partitions_are_read(service):
    line = service(LINE)
    async with line.worker():
        await line.ask({"x": 0})
        line.client.grow(line.topics.samples, 2)
        line.client.grow(line.topics.queries, 2)
        line.send("samples", samples([1]), partition=1)
        assert window(await line.ask({"x": 0}, partition=1)) == {"s1": "a"}


async def test_a_transactional_topic_gives_only_what_was_committed(service):
    line = service(LINE)
    producer = line.client.producer(transactional_id=line.name)
    producer.init_transactions()
    for number, commits in enumerate([True, False, True, False]):
        producer.begin_transaction()
        producer.produce(line.topics.samples, msgpack.packb(samples([number])[0]))
        producer.produce(line.topics.queries, msgpack.packb(queries([number])[0]))
        producer.flush()
        producer.commit_transaction() if commits else producer.abort_transaction()

    async with line.worker() as worker:
        assert window(await line.ask({"x": 0})).keys() == {"s0", "s2"}
        await line.until(lambda: worker.monitor.is_ready and not worker.monitor.lag().total())

    assert ids(line.read().values[:-1]) == ["q0", "q2"]
    assert line.client.committed(line.name, line.topics.samples) == 8


async def test_interleaved_transactions_are_told_apart_by_producer(service):
    line = service(LINE)
    kept, undone = (line.client.producer(transactional_id=line.name + each) for each in "ab")
    for producer in (kept, undone):
        producer.init_transactions()
        producer.begin_transaction()
    for number, producer in enumerate([undone, kept, undone, kept, undone]):
        producer.produce(line.topics.queries, msgpack.packb(queries([number])[0]))
        producer.flush()
        if number == 3:
            kept.commit_transaction()
    undone.abort_transaction()
    line.send("queries", queries([5]))

    async with line.worker():
        await line.answers(["q5"])
    assert ids(line.read().values) == ["q1", "q3", "q5"]


async def test_partitions_are_followed_to_their_new_leader(start_kafka, tmp_path):
    with start_kafka() as first:
        client = Client(first.address)
        # The group's offsets are to live on the node that stays.
        client.create(["__consumer_offsets"], settings={"cleanup.policy": "compact"})
        with (
            start_kafka(beside=first) as second,
            Service(client, tmp_path, LINE, create=False) as line,
        ):
            topics = line.topics
            client.create([topics.samples, topics.predictions, topics.dead_letters], on=[[1]])
            client.create([topics.queries], 2, on=[[1, 2], [2, 1]])
            async with line.worker():
                for number in range(4):
                    if number == 2:
                        second.kill()
                    line.send("queries", queries([number]), partition=number % 2)
                    await line.answers([f"q{number}"])
            assert ids(line.read().values) == ["q0", "q1", "q2", "q3"]


async def test_a_compacted_topic_gives_each_latest_label(service):
    line = service(LINE, create=False)
    topics = line.topics
    line.client.create([topics.queries, topics.predictions, topics.dead_letters])
    eager = {"cleanup.policy": "compact", "segment.ms": 1, "min.cleanable.dirty.ratio": 0}
    line.client.create([topics.samples], settings=eager)
    for records in (samples(range(4)), samples([1, 2], y="b"), [("s3", None)], samples([0])):
        line.send("samples", records)
        await asyncio.sleep(0.02)

    def is_compacted():
        reader = line.client.reader(topics.samples, None)
        wait_for(lambda: reader.poll().messages and reader.messages[-1].offset() == 7)
        reader.close()
        return len(reader.messages) < 8

    await line.until(is_compacted)
    async with line.worker():
        assert window(await line.ask({"x": 0})) == {"s0": "a", "s1": "b", "s2": "b"}


async def test_a_missing_topic_is_named_unless_the_join_can_do_without_it(service, monkeypatch):
    monkeypatch.setattr(cluster, "CREATION_SECONDS", 0.5)
    line = service(JOINED, create=False)
    topics = line.topics
    line.client.create([topics.queries, topics.predictions, topics.dead_letters])
    with pytest.raises(UserError, match=f"no such topic: {topics.outcomes}; `stream-knn topics`"):
        async with line.worker():
            await line.until(lambda: False)

    line.client.create([topics.outcomes])
    async with line.worker():
        await line.ask({"x": 0})
