import json
import struct

import msgpack
import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import IntegerSerializer, MessageField, SerializationContext

from stream_knn.batch import FORGET, QUERY, SAMPLE
from tests.records.helpers import configure, read
from tests.records.registry import Registry

EVERY_FORMAT = pytest.mark.parametrize("form", ["json", "msgpack"])
FRAME = b"\0\0\0\0\1"
DECIMAL = {"name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "0"}}


def long(number):
    return struct.pack(">q", number)


def forgotten(key, form="json", **kafka):
    """The ids that a tombstone forgets, and the causes of its dead letters."""
    decoded = read(configure(kafka={"format": form, **kafka}), [None], keys=[key])
    assert set(decoded.batch.roles) <= {FORGET} and decoded.skipped == 0
    return decoded.batch.ids.tolist(), [each.cause for each in decoded.rejected]


@EVERY_FORMAT
@pytest.mark.parametrize(
    "key",
    [
        '"7"',
        '{"id":7}',
        '{\n  "id": "7"\n}',
        '{"tenant":1,"id":7.0}',
        '{"schema":{"type":"int32"},"payload":7}',
        '{"schema":null,"payload":{"id":7}}',
        json.dumps({"schema": {"fields": [DECIMAL | {"field": "id"}]}, "payload": {"id": "Bw=="}}),
        "Struct{id=7}",
        "Struct{shop=a, b,id=7}",
    ],
)
def test_text_that_encodes_an_id_forgets_it_and_the_item_named_by_that_very_text(form, key):
    assert forgotten(key.encode(), form) == ([key, "7"], [])


@EVERY_FORMAT
@pytest.mark.parametrize(
    "id",
    [
        "7",
        "007",
        "7.0",
        "12345678",
        "abcd",
        "ab\tcd\nef",
        "注文-1",
        " a ",
        "null",
        "{6F96-8B}",
        '"a',
    ],
)
def test_plain_text_is_one_id_exactly(form, id):
    assert forgotten(id.encode(), form) == ([id], [])


@EVERY_FORMAT
@pytest.mark.parametrize(
    ("key", "id"),
    [
        *((long(n), n) for n in (0, 7, -7, 200, 20_000_000, 2**40, 1_541_815_603_606_036_480)),
        *((IntegerSerializer()(n), n) for n in (7, -7, 70_000, 400_000_255)),
        (FRAME + b'{"id":7}', 7),
        (FRAME + b'"o-7"', "o-7"),
    ],
)
def test_binary_keys_are_read(form, key, id):
    assert forgotten(key, form) == ([str(id)], [])


@pytest.mark.parametrize("id", [7, 130, 200, 70_000, 2**40, "abc", "1234567"])
def test_messagepack_keys_are_read(id):
    for key in (id, {"id": id}):
        ids, causes = forgotten(msgpack.packb(key), "msgpack")
        assert str(id) in ids and not causes


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        (None, "no key"),
        (b"", "no key"),
        ("café".encode("latin-1"), "neither UTF-8"),
        (struct.pack(">d", 0.5), "neither UTF-8"),
        (struct.pack("<q", 200), "neither UTF-8"),
        (bytes(range(240, 256)), "neither UTF-8"),
        (msgpack.packb("abc"), "neither UTF-8"),
        (FRAME + b"\x0e", 'kafka.format = "avro"'),
        (FRAME + b"123", "both as a long and as JSON"),
        (b"i" * 257, "longer than 256"),
    ],
)
def test_a_key_that_cannot_be_read_is_a_dead_letter(key, cause):
    ids, [given] = forgotten(key)
    assert not ids and given.startswith("id: ") and cause in given


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ('{"customer":7}', "no 'id' among its columns ['customer']"),
        ("Struct{a=7,b=8}", "no 'id' among its columns ['a', 'b']"),
        ('{"id":{"n":7}}', "is not text"),
        ("[7,8]", "is not text"),
        ("{'id': 7}", "is not JSON"),
        ('{"schema":null,"payload":null}', "is empty"),
    ],
)
def test_a_key_in_doubt_is_a_dead_letter_and_forgets_only_its_own_text(key, cause):
    ids, [given] = forgotten(key.encode())
    assert ids == [key] and cause in given


@pytest.mark.parametrize("around", [1, 20])
def test_the_messages_around_such_keys_keep_their_places(around):
    config = configure(kafka={"format": "json"}, when={"sample": {"ok": True}})
    good = [{"id": "s", "x": 1, "y": 1, "ok": True}] * around
    keys = [None] * around + [b'"1"', None, b'{"n":2}', None] + [None] * around
    decoded = read(config, [*good, None, None, None, {"id": "other"}, *good], keys=keys)
    middle = slice(around - 1, around + 4)
    assert decoded.batch.ids[middle].tolist() == ["s", '"1"', "1", '{"n":2}', "s"]
    assert (decoded.positions[middle] - around).tolist() == [-1, 0, 0, 2, 4]
    assert [each.position - around for each in decoded.rejected] == [1, 2]
    assert decoded.skipped == 1


def test_avro_keys_are_told_from_longs():
    record = {"type": "record", "name": "Key", "fields": [{"name": "id", "type": "long"}]}
    context = SerializationContext("t", MessageField.KEY)
    with Registry() as registry:
        client, conf = SchemaRegistryClient({"url": registry.url}), "subject.name.strategy.type"
        write = AvroSerializer(client, json.dumps(record), conf={conf: "TOPIC"})
        eight_bytes = write({"id": 100_000}, context)
        keys = {write({"id": 7}, context): 7, eight_bytes: 100_000, b"o-7": "o-7"}
        for key, id in (keys | {long(n): n for n in (7, 2**40, 2**55)}).items():
            assert forgotten(key, "avro", registry={"url": registry.url}) == ([str(id)], [])
        ids, [cause] = forgotten(b"\0\0\0\0\x63\x0e", "avro", registry={"url": registry.url})
    assert len(eight_bytes) == 8 and not ids and "not in the registry" in cause


@pytest.mark.parametrize(
    ("form", "value"),
    [("json", b"null"), ("json", b'{"schema":null,"payload":null}'), ("msgpack", b"\xc0")],
)
def test_a_value_that_spells_null_is_a_tombstone(form, value):
    config = configure(kafka={"format": form})
    batch = read(config, [value, {"id": "s", "y": 1}], keys=[b"o-1", None]).batch
    assert (batch.roles.tolist(), batch.ids.tolist()) == ([FORGET, SAMPLE], ["o-1", "s"])
    assert read(config, [value], [QUERY], keys=[b"o-1"]).skipped == 1
