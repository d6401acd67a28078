import random

from aiokafka.partitioner import DefaultPartitioner

from stream_knn.kafka.sink.partitioner import partitions_of


def test_keys_go_where_the_java_client_puts_them():
    chance = random.Random(1)
    keys = [chance.randbytes(length) for length in range(40) for _ in range(20)]
    for count in (1, 6, 1009):
        expected = [DefaultPartitioner()(key, range(count), ()) for key in keys]
        assert partitions_of(keys, count).tolist() == expected
    assert 0 <= partitions_of([b"a", None], 3)[1] < 3
