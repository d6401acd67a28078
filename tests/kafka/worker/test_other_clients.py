"""The worker between other people's producers and consumers."""

import json
import shutil
import subprocess

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from tests.brokers.apache import java
from tests.brokers.service import PATIENCE_SECONDS
from tests.kafka.configs import LINE, ids, queries, samples, window
from tests.records.registry import Registry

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


async def test_a_registry_outage_is_waited_out_with_no_dead_letter(service):
    fields = {"id": "string", "x": "double", "y": ["null", "string"]}
    entries = [{"name": name, "type": kind} for name, kind in fields.items()]
    schema = json.dumps({"type": "record", "name": "Item", "fields": entries})
    context, by_topic = (
        SerializationContext("t", MessageField.VALUE),
        {"subject.name.strategy.type": "TOPIC"},
    )
    with Registry() as registry:
        line = service(LINE | {"kafka": {"format": "avro", "registry": {"url": registry.url}}})
        client = SchemaRegistryClient({"url": registry.url})
        write = AvroSerializer(client, schema, conf=by_topic)
        line.send("samples", [write(each, context) for each in samples([1])])
        line.send("queries", [write(each, context) for each in queries([0], y=None)])

        registry.failure = 503
        async with line.worker() as worker:
            await line.until(lambda: "HTTP 503" in (worker.monitor.why_unready or ""))
            registry.failure = None
            (reply,) = await line.until(lambda: line.read().messages)
            await line.until(lambda: worker.monitor.is_ready)

        answer = AvroDeserializer(client, conf=by_topic)(reply.value(), context)
    assert window(answer) == {"s1": "a"} and line.count("dead_letters") == 0
