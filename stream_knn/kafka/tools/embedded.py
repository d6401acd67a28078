"""An in-memory broker on loopback, for the demo and for machines without Java.

It is librdkafka's test cluster, in a child process. It speaks the real protocol, but has no admin
calls (a topic appears on first use, with four partitions) and keeps only 5 MiB a partition.
"""

import importlib.util
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from stream_knn.errors import UserError


@contextmanager
def embedded_broker() -> Iterator[str]:
    """Yields the broker's address."""
    if importlib.util.find_spec("confluent_kafka") is None:
        raise UserError(
            "the embedded broker needs the demo extra (pip install '.[demo]'), or give --bootstrap"
        )
    # The child ends when its input closes, so it cannot outlive a parent that is killed.
    with subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as child:
        assert child.stdout is not None
        if not (address := child.stdout.readline().strip()):
            raise OSError("the embedded broker did not start")
        yield address


if __name__ == "__main__":
    from confluent_kafka import Producer

    host = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    (broker,) = host.list_topics(timeout=10).brokers.values()
    print(f"{broker.host}:{broker.port}", flush=True)
    sys.stdin.read()
