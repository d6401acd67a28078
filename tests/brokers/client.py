"""The tests' own view of a broker, through a client that the worker does not use."""

import time
from contextlib import suppress

import msgpack
from confluent_kafka import (
    OFFSET_BEGINNING,
    OFFSET_END,
    Consumer,
    KafkaError,
    KafkaException,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewPartitions,
    NewTopic,
)

WAIT_SECONDS = 60


def wait_for(condition, seconds=WAIT_SECONDS):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting after {seconds} s")
        time.sleep(0.02)
    return result


class Client:
    """`has_admin` is false for the embedded broker, where topics appear on first use."""

    def __init__(self, address, has_admin=True):
        self.address, self.has_admin = address, has_admin
        self.settings = {
            "bootstrap.servers": address,
            "log_level": 0,
            "reconnect.backoff.max.ms": 300,
        }
        self._admin = AdminClient(self.settings)
        self._producers = {}

    def producer(self, **settings):
        """Underscores in the names of `settings` stand for dots."""
        defaults = {"enable.idempotence": True, "message.max.bytes": 8 << 20}
        given = {name.replace("_", "."): value for name, value in settings.items()}
        return Producer(self.settings | defaults | given)

    def consumer(self, group="tests"):
        quick = {"fetch.wait.max.ms": 20, "fetch.queue.backoff.ms": 5, "enable.auto.commit": False}
        return Consumer(self.settings | quick | {"group.id": group})

    def create(self, topics, partitions=1, settings=None, on=None):
        """`on` lists each partition's brokers, the leader first."""
        if self.has_admin:
            place = {"replica_assignment": on} if on else {"replication_factor": 1}
            wanted = [NewTopic(each, partitions, config=settings or {}, **place) for each in topics]
            _finish(self._admin.create_topics(wanted))
            wait_for(lambda: all(self.partitions(topic) == partitions for topic in topics))

    def delete(self, topic):
        _finish(self._admin.delete_topics([topic]))
        wait_for(lambda: not self.partitions(topic))
        self._producers = {}

    def grow(self, topic, partitions):
        _finish(self._admin.create_partitions([NewPartitions(topic, partitions)]))
        wait_for(lambda: self.partitions(topic) == partitions)
        self._producers = {}

    def set(self, topic, name, value):
        entry = ConfigEntry(name, str(value), incremental_operation=AlterConfigOpType.SET)
        resource = ConfigResource("topic", topic, incremental_configs=[entry])
        _finish(self._admin.incremental_alter_configs([resource]))

    def drop_before(self, topic, offset):
        """What retention does, on demand."""
        _finish(self._admin.delete_records([TopicPartition(topic, 0, offset)]))

    def drop_all(self, topic):
        """What retention does to every partition, given time."""
        ends = [TopicPartition(topic, n, OFFSET_END) for n in range(self.partitions(topic))]
        _finish(self._admin.delete_records(ends))

    def expire(self, group):
        """What a week without members does to a group's offsets, as soon as it has none."""

        def attempt():
            try:
                _finish(self._admin.delete_consumer_groups([group]))
            except KafkaException as error:
                return error.args[0].code() == KafkaError.GROUP_ID_NOT_FOUND
            return True

        wait_for(attempt)

    def partitions(self, topic):
        return len(self._admin.list_topics(topic, timeout=WAIT_SECONDS).topics[topic].partitions)

    def send(self, topic, records, partitioner="consistent_random", **options):
        """Publish maps as MessagePack, keyed by id; bytes as they are; (key, value) pairs too."""
        if partitioner not in self._producers:
            self._producers[partitioner] = self.producer(partitioner=partitioner)
        producer = self._producers[partitioner]
        errors = []
        for record in records:
            key, value = record if isinstance(record, tuple) else (None, record)
            if isinstance(value, dict):
                key, value = key or value.get("id"), msgpack.packb(value)
            while len(producer) > 50_000:
                producer.poll(0.01)
            producer.produce(
                topic, value, key, on_delivery=lambda e, _: errors.append(e), **options
            )
        assert producer.flush(WAIT_SECONDS) == 0 and not any(errors), set(map(str, errors))

    def committed(self, group, topic, partitions=1):
        """The sum of a group's offsets on a topic."""
        consumer = self.consumer(group)
        try:
            asked = [TopicPartition(topic, number) for number in range(partitions)]
            return sum(max(0, each.offset) for each in consumer.committed(asked, WAIT_SECONDS))
        finally:
            consumer.close()

    def commit(self, group, topic, offset, repeats=1, requests=1):
        """Move the offset of a group, as soon as it has no members."""
        consumer = self.consumer(group)

        def attempt():
            try:
                return consumer.commit(
                    offsets=[TopicPartition(topic, 0, offset)] * repeats, asynchronous=False
                )
            except KafkaException:
                return None

        for _ in range(requests):
            wait_for(attempt)
        consumer.close()

    def reader(self, topic, decode=msgpack.unpackb):
        return Reader(self, topic, decode)


class Reader:
    """Collects a whole topic."""

    def __init__(self, client, topic, decode):
        self._consumer, self._decode = client.consumer(), decode
        if not client.has_admin:
            client.producer().list_topics(topic, timeout=WAIT_SECONDS)
        numbers = range(client.partitions(topic))
        self._partitions = [TopicPartition(topic, n, OFFSET_BEGINNING) for n in numbers]
        self._is_reading = False
        self.messages, self.values = [], []
        self.first = {}
        """For each id, the first value that had it."""

    def poll(self):
        if not self._is_reading:
            self.size()  # Without a lookup first, the client waits half a second for the leaders.
            self._consumer.assign(self._partitions)
            self._is_reading = True
        while batch := self._consumer.consume(10_000, 0):
            for message in batch:
                if not message.error():
                    self.messages.append(message)
                    if self._decode:
                        self.values.append(value := self._decode(message.value()))
                        self.first.setdefault(value["id"], value)
        return self

    def to_end(self):
        """Read all that the topic holds now. It must have no gaps in its offsets."""
        size = self.size()
        wait_for(lambda: len(self.poll().messages) >= size)
        return self

    def size(self):
        """The number of messages in the topic, without reading them."""

        def attempt():
            # A partition has no leader for a moment after it is made, or after its broker thaws.
            with suppress(KafkaException):
                marks = [self._consumer.get_watermark_offsets(p, 1) for p in self._partitions]
                return [sum(end - begin for begin, end in marks)] if all(marks) else None

        return wait_for(attempt)[0]

    def close(self):
        self._consumer.close()


def _finish(futures):
    for future in futures.values():
        future.result(WAIT_SECONDS)
