"""The worker between other people's producers and consumers."""

import json
import shutil
import subprocess

import pytest

from tests.brokers.apache import java
from tests.brokers.service import PATIENCE_SECONDS
from tests.kafka.configs import LINE, ids, queries, samples, window

JSON = LINE | {"kafka": {"format": "json"}}


def pipe(command, records=()):
    text = "".join(f"{json.dumps(record)}\n" for record in records)
    done = subprocess.run(
        command, input=text, capture_output=True, text=True, timeout=PATIENCE_SECONDS
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


async def assert_round_trip(line, produce, consume):
    pipe(produce(line.topics.samples), samples([1, 2]))
    pipe(produce(line.topics.queries), queries([0]))
    async with line.worker():
        await line.answers(["q0"])
    assert window(json.loads(pipe(consume(line.topics.predictions)))) == {"s1": "a", "s2": "a"}


@pytest.mark.skipif(not shutil.which("kcat"), reason="needs kcat")
async def test_kcat(service):
    line = service(JSON)
    kcat = ["kcat", "-q", "-b", line.client.address, "-t"]
    await assert_round_trip(line, lambda t: [*kcat, t, "-P"], lambda t: [*kcat, t, "-C", "-e"])


async def test_the_java_console_tools(kafka, service):
    def tool(name, topic, *options):
        server = ("--bootstrap-server", kafka.address)
        return java(f"org.apache.kafka.tools.{name}", *server, "--topic", topic, *options)

    await assert_round_trip(
        service(JSON),
        lambda topic: tool("ConsoleProducer", topic, "--compression-codec", "snappy"),
        lambda topic: tool(
            "consumer.ConsoleConsumer", topic, "--from-beginning", "--max-messages", 1
        ),
    )


@pytest.mark.parametrize("codec", ["gzip", "snappy", "lz4", "zstd"])
async def test_confluent_kafka_with_each_codec_in_and_out(service, codec):
    line = service(JSON | {"kafka": {"format": "json", "compression": codec}})
    producer, asked = line.client.producer(compression_type=codec), queries(range(300))
    for topic, records in ((line.topics.samples, samples(range(9))), (line.topics.queries, asked)):
        for record in records:
            producer.produce(topic, json.dumps(record))
        producer.flush()
    async with line.worker():
        answers = await line.answers(ids(asked))
    assert {answer["window"]["size"] for answer in answers} == {9}
