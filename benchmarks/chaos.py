"""Kills, freezes and rebalances workers, and restarts their broker, while events stream in.

Every way to scale out runs side by side, three workers each, on one Apache Kafka. Afterwards a
verifier that reads only the topics checks that every query has an answer, and that each model holds
every sample once, with its latest label. A second run streams items with updates, asks and cancels,
and checks their timers and alerts.

    python -m benchmarks.chaos
"""

import json
import math
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from threading import Thread
from typing import NamedTuple

import msgpack

from stream_knn.kafka.group.member import SESSION_MS
from tests.brokers.apache import ApacheKafka
from tests.brokers.client import Client, wait_for
from tests.brokers.service import PATIENCE_SECONDS, Service
from tests.kafka import item_chaos

WORKERS = 3
PARTITIONS = 6
SHOPS = 50
BURSTS = 100


class Mode(NamedTuple):
    name: str
    keyed: bool
    shares_folder: bool


MODES = (
    Mode("replicas", keyed=False, shares_folder=False),
    Mode("shards", keyed=True, shares_folder=True),
    Mode("shards with a folder each", keyed=True, shares_folder=False),
)


class Stream(NamedTuple):
    """What the workers are given: their config, the events, and the verifier of their output."""

    table: Callable
    events: Callable
    verify: Callable


@dataclass(frozen=True)
class Plan:
    events: int = 200_000
    kills: int = 30
    freezes: int = 1
    rebalances: int = 10
    broker_restarts: int = 3
    session_ms: int = SESSION_MS
    """How long the group waits for a silent worker."""

    @property
    def freeze_seconds(self):
        """Longer than the session, so that the frozen worker is expelled."""
        return self.session_ms / 1000 + 2


def label_table(count, keyed):
    return {
        "features": {"x": "number"},
        "targets": {"y": "class"},
        "fields": {"key": "shop"} if keyed else {},
        "window": {"size": count},
        "model": {"adaptive": False, "k": 2, "scale": "none", "index": "exact"},
        "kafka": {"topics": {"outcomes": "outcomes"}},
    }


def synthetic_events(count, per_round, keyed, chance):
    """(role, Kafka key, record) of queries, outcomes, samples, repeats, corrections and forgets.

    A tombstone comes at least a round after its query. Were it to overtake the query, as it can
    while the broker restarts, the item would rightly never be learned, and counts would differ.
    """
    waiting, labeled = [], []
    for number in range(count):
        shop, label, draw = f"shop-{chance.randrange(SHOPS)}", chance.choice("abc"), chance.random()
        item = {"id": f"i{number}", "x": number, "shop": shop}
        if draw < 0.4:
            waiting.append(item)
            yield "queries", shop if keyed else item["id"], item
            continue
        if draw < 0.7 and waiting:
            id = waiting.pop(chance.randrange(len(waiting)))["id"]
            event = "outcomes", id, {"id": id, "y": label}
        elif draw < 0.9 or not labeled:
            event = "samples", shop if keyed else item["id"], item | {"y": label}
        else:
            role, key, record = labeled.pop(chance.randrange(len(labeled)))
            if draw > 0.98 and role == "outcomes" and number - int(key[1:]) > per_round:
                yield role, key, None
                continue
            event = role, key, record | {"y": label}
        labeled.append(event)
        yield event


class Fleet:
    """The workers of one model, and the events still to send them."""

    def __init__(self, client, folder, plan, mode, table, events):
        self.service, self.mode = Service(client, folder, table, PARTITIONS), mode
        self.events = list(events)[::-1]
        self.predictions = client.reader(self.service.topics.predictions, None)
        self.constants = {"stream_knn.kafka.group.member.SESSION_MS": plan.session_ms}
        self.workers = list(map(self.spawn, range(WORKERS)))

    def spawn(self, number):
        folder = self.service.folder / ("shared" if self.mode.shares_folder else f"own-{number}")
        return self.service.fork("--snapshot-every", "1", state=folder, constants=self.constants)

    def send(self, producer, count):
        for _ in range(min(count, len(self.events))):
            role, key, record = self.events.pop()
            value = None if record is None else msgpack.packb(record)
            producer.produce(getattr(self.service.topics, role), value, key)

    def end(self, number, how):
        """End a worker with a signal, and start its successor."""
        worker = self.workers[number]
        assert worker.poll() is None, worker.log
        worker.send_signal(how)
        assert worker.wait() == (0 if how == signal.SIGTERM else -how), worker.log
        self.workers[number] = self.spawn(number)

    def wait_until_ready(self):
        for worker in self.workers:
            worker.wait_until_ready()


def schedule(plan, chance):
    """The faults in a random order. Kills come up to three together, as when a machine fails."""
    faults, kills = [], plan.kills
    while kills:
        faults.append(("kill", count := chance.randint(1, min(WORKERS, kills))))
        kills -= count
    faults += [("freeze", 1)] * plan.freezes + [("rebalance", 1)] * plan.rebalances
    faults += [("broker", 1)] * plan.broker_restarts
    chance.shuffle(faults)
    return faults


def strike(fault, victims, kafka, fleets, plan, chance):
    if fault == "broker":
        kafka.kill()
        kafka.start()
    elif fault == "freeze":
        for how, pause in ((signal.SIGSTOP, plan.freeze_seconds), (signal.SIGCONT, 0)):
            for fleet in fleets:
                fleet.workers[victims[0]].send_signal(how)
            time.sleep(pause)
    else:
        for victim in victims:
            for fleet in fleets:
                fleet.end(victim, signal.SIGKILL if fault == "kill" else signal.SIGTERM)
            time.sleep(chance.uniform(0, 0.2))


def stream(producer, fleets, count):
    """Send `count` events to each fleet, over two seconds."""
    for _ in range(BURSTS):
        for fleet in fleets:
            fleet.send(producer, count // BURSTS)
        producer.poll(0)
        time.sleep(2 / BURSTS)


def run(kafka, folder, plan, given, seed=1):
    """Returns the verifier's findings for each way to scale out."""
    chance, client = random.Random(seed), Client(kafka.address)
    producer = client.producer(partitioner="murmur2", linger_ms=1, queue_buffering_max_messages=0)
    with ExitStack() as stack:
        faults = schedule(plan, chance)
        per_round = BURSTS * math.ceil(plan.events / len(faults) / BURSTS)
        fleets = []
        for mode in MODES:
            table = given.table(plan.events, mode.keyed)
            events = given.events(plan.events, per_round, mode.keyed, chance)
            fleets.append(Fleet(client, folder, plan, mode, table, events))
        for fleet in fleets:
            stack.enter_context(fleet.service)
            stack.callback(fleet.predictions.close)
        for fault, count in faults:
            # Each fault strikes workers that are at work, not ones still waiting to join.
            for fleet in fleets:
                fleet.wait_until_ready()
            sender = Thread(target=stream, args=(producer, fleets, per_round))
            sender.start()
            time.sleep(chance.uniform(0.3, 1.5))
            strike(fault, chance.sample(range(WORKERS), count), kafka, fleets, plan, chance)
            sender.join()
            assert producer.flush(PATIENCE_SECONDS) == 0
            print(f"struck: {fault} x{count}", file=sys.stderr)
        for fleet in fleets:
            fleet.wait_until_ready()
        return {fleet.mode.name: given.verify(fleet.service, producer) for fleet in fleets}


def read_inputs(service):
    """From the topics: the number of events, each item's query or sample, and each last label."""
    events, items, asked, labels = 0, {}, set(), {}
    for role in ("queries", "samples", "outcomes"):
        for message in service.read(role).to_end().messages:
            events += 1
            if message.value() is None:
                labels[message.key().decode()] = None
                continue
            record = msgpack.unpackb(message.value())
            if role != "outcomes":
                items[record["id"]] = record
            if role == "queries":
                asked.add(record["id"])
            else:
                labels[record["id"]] = record["y"]
    return events, items, asked, labels


def answers_to(service, ids):
    with suppress(TimeoutError):
        wait_for(lambda: service.read().first.keys() >= ids, PATIENCE_SECONDS)
    return service.read().first


def verify(service, producer):
    keyed = service.config.fields.key is not None
    events, items, asked, labels = read_inputs(service)
    unanswered = len(asked - answers_to(service, asked).keys())
    repeated = service.count() - len(service.read().first)
    for id in labels:  # Probes go to every partition, and so to every worker.
        probe = {"id": f"probe-{id}", "x": items[id]["x"], "shop": items[id]["shop"]}
        producer.produce(
            service.topics.queries, msgpack.packb(probe), probe["shop"] if keyed else id
        )
    producer.flush(PATIENCE_SECONDS)
    answers = answers_to(service, {f"probe-{id}" for id in labels})

    learned = Counter(items[id]["shop"] if keyed else None for id in labels)
    wrong_samples, wrong_counts = 0, Counter()
    for id, label in labels.items():
        answer = answers[f"probe-{id}"]
        neighbors = zip(answer["neighbors"]["ids"], answer["neighbors"]["labels"]["y"], strict=True)
        wrong_samples += [y for each, y in neighbors if each == id] != ([label] if label else [])
        if excess := answer["window"]["learned"] - learned[items[id]["shop"] if keyed else None]:
            wrong_counts[f"{excess:+}"] += 1
    faults = {
        "unanswered": unanswered,
        "wrong_samples": wrong_samples,
        "wrong_learned_counts": wrong_counts,
        "dead_letters": service.count("dead_letters"),
    }
    counts = {"events": events, "queries": len(asked), "repeated_answers": repeated}
    return {**counts, "probes": len(labels), "faults": faults}


LABELS = Stream(label_table, synthetic_events, verify)
ITEMS = Stream(item_chaos.table, item_chaos.synthetic_events, item_chaos.verify)


def main():
    with tempfile.TemporaryDirectory() as folder, ApacheKafka(folder) as kafka:
        findings = run(kafka, folder, Plan(), LABELS)
        for mode, found in run(kafka, folder, Plan(), ITEMS).items():
            findings[f"items, {mode}"] = found
    print(Plan(), json.dumps(findings, indent=2), sep="\n")
    if any(any(each["faults"].values()) for each in findings.values()):
        sys.exit("the verifier found faults")
    return findings


if __name__ == "__main__":
    main()
