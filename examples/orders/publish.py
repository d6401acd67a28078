"""Publishes status events from standard input, as a shop would. Any Kafka client can do this.

    python examples/orders/publish.py localhost:9092 < events.jsonl

The key is the order's id, so that each order's events stay in sequence.
"""

import argparse
import json
import sys

from confluent_kafka import Producer

TOPIC = "orders.events"
PATIENCE_SECONDS = 30


def publish(bootstrap, lines):
    failures = []

    def note(error, _message):
        if error:
            failures.append(error)

    producer = Producer(
        {
            "bootstrap.servers": bootstrap,
            "enable.idempotence": True,
            "message.timeout.ms": PATIENCE_SECONDS * 1000,
            "queue.buffering.max.messages": 0,  # no limit
        }
    )
    for line in filter(None, map(str.strip, lines)):
        producer.produce(TOPIC, line, key=json.loads(line)["order_id"], on_delivery=note)
    producer.flush()
    if failures:
        sys.exit(f"{len(failures):,} events were not published: {failures[0].str()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Publish order status events.")
    parser.add_argument("bootstrap", metavar="HOST:PORT")
    publish(parser.parse_args().bootstrap, sys.stdin)
