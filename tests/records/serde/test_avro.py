import base64
import io
import json
from datetime import UTC, datetime
from decimal import Decimal

import fastavro
import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from stream_knn import Model
from stream_knn.batch import QUERY
from stream_knn.records.files.outbox import Outbox
from stream_knn.records.serde.codecs import alert_encoder, decoder, encoder
from stream_knn.records.serde.errors import RegistryUnavailable
from tests.records.helpers import PLAIN, configure, read, write_csv
from tests.records.lives import TABLE, row, sent, story
from tests.records.registry import Registry
from tests.test_alert import two_alerts

AT = datetime(2025, 1, 1, tzinfo=UTC)
DECIMAL = {"type": "bytes", "logicalType": "decimal", "precision": 6, "scale": 2}
FIELDS = {"x": DECIMAL, "y": "string", "time": {"type": "long", "logicalType": "timestamp-millis"}}
SCHEMA = {
    "type": "record",
    "name": "R",
    "fields": [{"name": n, "type": t} for n, t in FIELDS.items()],
}
CONTEXT = SerializationContext("theirs", MessageField.VALUE)
BY_TOPIC = {"subject.name.strategy.type": "TOPIC"}


@pytest.fixture
def registry():
    with Registry() as server:
        yield server


def avro(registry, envelope=None, **sections):
    kafka = {"format": "avro", "registry": {"url": registry.url}, "envelope": envelope}
    return configure(kafka=kafka, **sections)


@pytest.fixture
def message(registry):
    """A sample from Confluent's own serializer."""
    client = SchemaRegistryClient({"url": registry.url})
    write = AvroSerializer(client, json.dumps(SCHEMA), conf=BY_TOPIC)
    return write({"x": Decimal("12.50"), "y": "a", "time": AT}, CONTEXT)


def test_logical_types_are_read_and_each_bad_message_is_rejected_alone(registry, message):
    bad = [b"{}", b"\0\0\0\0\x63" + message[5:], message[:-2], message + b"\0"]
    decoded = read(avro(registry), [*bad, message])
    assert (decoded.batch.values.tolist(), decoded.batch.time[0]) == ([[12.5]], AT.timestamp())
    causes = ["zero byte", "not in the registry", "does not fit", "longer than"]
    assert all(c in each.cause for c, each in zip(causes, decoded.rejected, strict=True))


@pytest.mark.parametrize("failure", [503, 401, 404, "hang up"])
def test_an_outage_is_to_be_retried_and_rejects_nothing(registry, message, failure):
    decode, encode = decoder(avro(registry)), encoder(avro(registry))
    registry.failure = failure
    with pytest.raises(RegistryUnavailable):
        read(avro(registry), [message])
    for call, argument in ((decode, message), (encode, {"id": "q", "error": "e"})):
        with pytest.raises(RegistryUnavailable):
            call(argument)
    registry.failure = None
    assert decode(message)["y"] == "a"
    assert decode(encode({"id": "q", "error": "e"}))["error"] == "e"


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return value


@pytest.mark.parametrize("adaptive", [False, True])
def test_confluents_deserializer_reads_every_field_of_a_prediction(registry, adaptive):
    targets = {"y": "class", "z": "number"}
    model = Model.from_config(PLAIN | {"targets": targets, "model": {"adaptive": adaptive}})
    model.learn_many({"x": range(200), "y": ["a", "b"] * 100, "z": [1.5, None] * 100})
    prediction = model.predict_one({"x": 3})
    message = encoder(avro(registry))(prediction)
    read_back = AvroDeserializer(SchemaRegistryClient({"url": registry.url}), conf=BY_TOPIC)
    assert without_nulls(read_back(message, CONTEXT)) == without_nulls(prediction.to_dict())
    assert list(registry.subjects) == ["model.predictions-value"]


@pytest.mark.parametrize("envelope", [None, "debezium"])
def test_a_file_can_be_sent_as_avro(registry, tmp_path, envelope):
    features = {"x": {"kind": "number", "field": "a.x"}, "v": {"kind": "vector", "size": 2}}
    config = avro(registry, envelope, features=features)
    path = write_csv(tmp_path / "a.csv", [{"a.x": 1, "v": [2, 3], "y": 4, "time": AT}])
    [[outgoing]] = Outbox(config, path, "samples")
    batch = read(config, [encoder(config, "samples")(outgoing.record)]).batch
    assert (batch.values.tolist(), batch.labels[0][0]) == ([[1, 2, 3]], "4")


def test_credentials_come_from_the_environment(registry, message, monkeypatch):
    monkeypatch.setenv("STREAM_KNN_REGISTRY_USERNAME", "reader")
    monkeypatch.setenv("STREAM_KNN_REGISTRY_PASSWORD", "a:b")
    decoder(avro(registry))(message)
    assert f"Basic {base64.b64encode(b'reader:a:b').decode()}" in registry.logins


@pytest.mark.parametrize("form", ["json", "msgpack", "avro"])
def test_an_alert_is_the_same_in_every_format(registry, form):
    config = avro(registry) if form == "avro" else configure(kafka={"format": form})
    for alert in two_alerts().to_list():
        assert decoder(config)(alert_encoder(config)(alert)) == alert.to_dict()
    assert list(registry.subjects) == ["model.alerts-value"] * (form == "avro")


def test_a_deadlines_times_are_text_and_older_messages_still_resolve(registry):
    model = Model.from_config(PLAIN | {"targets": {"late": "deadline"}})
    prediction = model.predict_one({"x": 3})
    estimate, [alert, _] = prediction.targets["late"], two_alerts().to_list()
    prediction.time, estimate.due_time, estimate.eta = alert.time, alert.due_time, alert.eta
    read_back = decoder(avro(registry))(encoder(avro(registry))(prediction))
    assert without_nulls(read_back) == without_nulls(prediction.to_dict())

    value = {"type": "record", "name": "Estimate", "fields": [{"name": "value", "type": "string"}]}
    fields = {"id": "string", "targets": {"type": "map", "values": value}}
    oldest = SCHEMA | {"name": "stream_knn.Prediction"}
    oldest["fields"] = [{"name": name, "type": kind} for name, kind in fields.items()]
    body = io.BytesIO()
    fastavro.schemaless_writer(body, oldest, {"id": "a", "targets": {"late": {"value": "1"}}})
    body.seek(0)
    resolved = fastavro.schemaless_reader(body, oldest, json.loads(registry.schemas[0]))
    assert without_nulls(resolved) == {"id": "a", "targets": {"late": {"value": "1"}}}


def test_a_table_with_milestones_can_be_sent_as_avro(registry, tmp_path):
    config = avro(registry, **TABLE)
    path = write_csv(tmp_path / "a.csv", [row("a", "canceled", 0, 1)])
    messages = list(map(encoder(config, "queries"), sent(config, path, "queries")))
    assert story(read(config, messages, [QUERY]).batch) == [
        ("a", "query", None, 0),
        ("a", "update", "approved", 1),
        ("a", "cancel", None, 1),
    ]
