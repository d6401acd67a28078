"""Draws a synthetic stream with ordinary mess in it, from a seed.

A scenario is a config, the messages on each partition with the time at which each was written, the
truth about each item, and what befalls the worker. Each kind of mess is on in some scenarios only,
so that none hides another. In about a third, items also have the events of `lives.py`.
"""

import math
import random
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.simulation.lives import Lives

START = 500_000_000  # so long ago that no stream reaches the present
MINUTE, HOUR, DAY = 60, 3600, 86400
MESS = (
    "skewed clock",
    "times far ahead",
    "late delivery",
    "reordering",
    "stalled producer",
    "open transaction",
    "backfill",
    "repeats",
    "corrections",
    "tombstones",
    "junk",
    "wild labels",
    "keys",
    "restarts",
    "drift",
    "lost outcomes",
    "small window",
)
SHAPES = {
    "line": lambda x, z: 2 * x + z,
    "wave": lambda x, z: math.sin(3 * x) + z / 2,
    "step": lambda x, z: 2.0 * (x > 0.3) + (z > 0),
    "noise": lambda x, z: 0.0,
}
LABELS = ("plain", "plain", "whole", "constant", "mostly zero", "long tail")
DELAYS = (0, 0, 10 * MINUTE, 5 * HOUR, 3 * DAY, 20 * DAY, 100 * DAY)


class Message(NamedTuple):
    written: float
    topic: str
    partition: int
    key: str
    value: dict | bytes | None
    is_odd: bool = False
    """Whether it is a likely one to do harm, and so worth leaving out."""


class Transaction(NamedTuple):
    """While it is open, nothing that was written to its partition since it began can be read."""

    topic: str
    partition: int
    begins: float
    ends: float


@dataclass
class Scenario:
    seed: int
    mess: set[str]
    table: dict
    partitions: int
    unit: float
    life: set[str]
    """The kinds of `lives.LIFE` that it has."""
    messages: list[Message] = field(default_factory=list)
    truth: dict[str, dict] = field(default_factory=dict)
    """Each item's right labels: its last, unless that is wild or far ahead."""
    dues: dict[str, float] = field(default_factory=dict)
    """The earliest due time that each item was given."""
    secrets: dict[str, list] = field(default_factory=dict)
    """For each item that gets a tombstone, the texts and numbers that only it has."""
    transactions: list[Transaction] = field(default_factory=list)
    ticks: list[float] = field(default_factory=list)
    """The times at which the worker looks at the topics."""
    faults: dict[float, str] = field(default_factory=dict)
    """At some ticks, "save", "restart", "crash", "rebuild" or "down"."""
    about: str = ""

    @property
    def joins(self):
        return "outcomes" in self.table["kafka"]["topics"]


def draw(seed):
    return _Author(seed).write()


class _Author:
    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        self.mess = mess = {each for each in MESS if chance.random() < 0.3}
        self.count = chance.randint(3, 120) if chance.random() < 0.15 else chance.randint(900, 1700)
        self.delay = chance.choice(DELAYS)
        # From a few items under way at once to most of the stream.
        under_way = max(10 ** chance.uniform(0.5, 2.8), self.delay / (4 * DAY))
        self.gap = self.delay / under_way if self.delay else 10 ** chance.uniform(0, 4)
        self.span = self.count * self.gap
        self.shape, self.labels = chance.choice(list(SHAPES)), chance.choice(LABELS)
        self.noise = chance.choice([0.03, 0.3, 1.0])
        self.unit, self.x_unit = (10 ** chance.uniform(-9, 9) for _ in range(2))
        self.offset = chance.choice([0, 0, 5, 1000])
        self.joins = chance.random() < 0.7
        self.label_topic = "outcomes" if self.joins else "samples"
        self.transit = chance.choice([2 * HOUR, 30 * self.gap]) * ("late delivery" in mess)
        self.skew = chance.choice([-3, 3, 9]) * HOUR * ("skewed clock" in mess)
        self.drift_at = chance.uniform(0.2, 0.8) * self.count if "drift" in mess else math.inf
        table, life, self.lives = self._table(), set(), None
        life_chance = random.Random(f"life {seed}")
        if self.joins and self.delay and life_chance.random() < 0.7:
            self.lives = Lives(life_chance, self.delay)
            self.lives.extend(table)
            life = self.lives.kinds
            if life_chance.random() < 0.8:  # An item has many answers, so most streams are short.
                self.count = min(self.count, life_chance.randint(100, 400))
                self.drift_at *= self.count * self.gap / self.span
                self.span = self.count * self.gap
        self.scenario = Scenario(seed, mess, table, chance.choice([1, 3, 6]), self.unit, life)
        self.scenario.about = (
            f"{self.count} items, {self.labels} labels, {self.shape}, noise {self.noise}, "
            f"{under_way if self.delay else 0:.0f} under way, {', '.join(sorted(mess | life))}"
        )

    def _table(self):
        chance, targets = self.chance, {"amount": "number", "kind": "class"}
        if self.delay:
            targets["days"] = {"kind": "duration", "from": "time", "to": "label_time", "unit": "d"}
            targets |= {"late": "deadline"} if self.joins else {}
        names = chance.sample(list(targets), chance.randint(1, len(targets)))
        table = {
            "features": {"x": "number", "z": "number", "carrier": "category"},
            "targets": {name: targets[name] for name in names},
            "fields": {"key": "shop"} if "keys" in self.mess else {},
            "kafka": {"topics": {"samples": "samples", "queries": "queries"}},
        }
        if self.joins:
            table["kafka"]["topics"]["outcomes"] = "outcomes"
        if "small window" in self.mess:
            held = chance.randint(300, 900)
            table["window"] = chance.choice([{"size": held}, {"max_age": f"{held * self.gap:f}s"}])
        return table

    def write(self):
        chance, scenario = self.chance, self.scenario
        stall = chance.uniform(0, self.span), chance.uniform(0.05, 0.3) * self.span
        self.stall = (
            (START + stall[0], START + sum(stall)) if "stalled producer" in self.mess else ()
        )
        # History that is sent in one go, before the stream or in the middle of it.
        history = int(self.count * chance.uniform(0.1, 0.4)) * ("backfill" in self.mess)
        sent_at = START + chance.choice([history, history + 3, self.count * 0.6]) * self.gap
        for number in range(self.count):
            self._item(number, sent_at if number < history else None)
        if "junk" in self.mess:
            self._junk()
        scenario.messages.sort(key=lambda message: message.written)
        self._schedule()
        return scenario

    def _amount(self, signal, error):
        if self.labels == "constant":
            return self.unit * 0.1
        if self.labels == "mostly zero":
            return self.unit * max(0.0, signal + error - 1.5)
        if self.labels == "long tail":
            return self.unit * math.exp((signal + error) / 2)
        if self.labels == "whole":
            return round(signal + error + self.offset)
        return self.unit * (signal + error + self.offset)

    def _item(self, number, backfilled_at):
        chance, mess, id = self.chance, self.mess, f"item-{number}."
        x, z, carrier = chance.gauss(0, 1), chance.gauss(0, 1), chance.randrange(4)
        signal = SHAPES[self.shape](x, z) + carrier / 5
        signal = 1 - signal if number > self.drift_at else signal
        time = START + (number + chance.random()) * self.gap
        took = self.delay * (0.6 + 0.3 * math.tanh(signal) + 0.4 * chance.expovariate(1))
        if self.labels == "whole" and self.delay >= 3 * DAY:
            took = DAY * math.ceil(took / DAY)
        error, due = chance.gauss(0, self.noise), time + 1.3 * self.delay
        labels = {"amount": self._amount(signal, error), "kind": "abc"[_third(signal + error)]}
        is_lost = "lost outcomes" in mess and chance.random() < 0.05
        derived = {"days": took / DAY, "late": str(int(time + took > due))}
        self.scenario.truth[id] = {"late": "1"} if is_lost else labels | derived
        self.scenario.dues[id] = due
        query = {"id": id, "time": time, "due_time": due, "shop": f"shop-{number % 2}"}
        query |= {"x": x * self.x_unit, "z": z, "carrier": f"c{carrier}"}
        query |= {"status": "created"} if self.lives else {}
        label = ({"id": id} if self.joins else query) | labels | {"label_time": time + took}
        if backfilled_at is not None:
            self._send(max(backfilled_at, time + took), "samples", id, query | label)
            return
        is_ahead = "times far ahead" in mess and chance.random() < 4 / self.count
        ahead = {"time": time + chance.uniform(1, 23) * HOUR} if is_ahead and not self.delay else {}
        self._send(time, "queries", id, query | ahead, is_odd=is_ahead or number == 0)
        if "repeats" in mess and chance.random() < 0.05:
            self._send(time + chance.expovariate(0.02) * self.gap, "queries", id, query)
        if self.lives:
            is_lost |= self._live(query, took)
        last = time if is_lost else self._label(id, label, time + took)
        if "tombstones" in mess and chance.random() < 0.04:
            # A sample that is written after its tombstone is a new one, and is rightly learned.
            written = (time if self.joins else last) + chance.choice([MINUTE, 50 * self.gap])
            self._send(written, chance.choice([self.label_topic, "samples"]), id, None)
            self.scenario.secrets[id] = [id, query["x"], query["z"]]

    def _live(self, query, took):
        """Send an item's updates, asks and cancels. Returns whether they leave it no outcome."""
        life, id, scenario = self.lives.draw(query, took), query["id"], self.scenario
        for written, topic, value in life.events:
            self._send(written, topic, value["id"], value)
        scenario.dues[id] = min(life.dues)
        if "days" in scenario.truth[id]:
            scenario.truth[id]["late"] = str(int(query["time"] + took > life.dues[-1]))
        if life.is_canceled:
            scenario.truth[id] = {}
        return life.is_canceled

    def _label(self, id, label, known):
        """Send a label with all that may befall it, and return when its last copy is written."""
        chance, mess, is_odd = self.chance, self.mess, False
        written = known + self.transit
        if "reordering" in mess:
            written += chance.expovariate(1) * 40 * self.gap
        if self.stall and self.stall[0] < written < self.stall[1] and chance.random() < 0.6:
            written = self.stall[1]
        if self.skew and chance.random() < 0.15:
            label, truth = label | {"label_time": known + self.skew}, self.scenario.truth[id]
            truth["days"] += self.skew / DAY
            truth["late"] = str(int(known + self.skew > self.scenario.dues[id]))
        if "times far ahead" in mess and chance.random() < 4 / self.count:
            label, is_odd = label | {"label_time": written + chance.uniform(1, 23) * HOUR}, True
        if "wild labels" in mess and chance.random() < 1.5 / self.count:
            label, is_odd = label | {"amount": chance.choice([1e29, -1e12, 1e-200])}, True
        if "corrections" in mess and chance.random() < 0.05:
            wrong = {"amount": self._amount(0, chance.gauss(0, 2)), "kind": chance.choice("abc")}
            self._send(written, self.label_topic, id, label | wrong)
            written += chance.expovariate(0.05) * self.gap
        self._send(written, self.label_topic, id, label, is_odd)
        if "repeats" in mess and chance.random() < 0.05:
            written += chance.expovariate(0.01) * self.gap
            self._send(written, self.label_topic, id, label)
        return written

    def _junk(self):
        """Messages that cannot be read, and a burst of made-up items that is erased again."""
        chance, begins = self.chance, START + self.chance.uniform(0, 0.3) * self.span
        for value in (b"\xc1", b"[]", {"id": "bad", "x": "wide", "amount": "much"}):
            topic = chance.choice(["queries", self.label_topic])
            self._send(START + chance.uniform(0, self.span), topic, "bad", value, is_odd=True)
        for number in range(chance.randint(1, 40)):
            id, time = f"junk-{number}.", begins + number * self.gap / 10
            shop = chance.choice(["shop-0", f"junk-shop-{number}."])
            sample = {"id": id, "time": time, "label_time": time, "due_time": time + HOUR}
            sample |= {"x": chance.gauss(0, 1) * self.x_unit, "z": chance.gauss(0, 1), "shop": shop}
            sample |= {"kind": f"junk-class-{number}.", "amount": self._amount(0, 0)}
            self._send(time, "samples", id, sample)
            self._send(time + 20 * self.gap, "samples", id, None)
            self.scenario.secrets[id] = [id, sample["kind"], f"junk-shop-{number}.", sample["x"]]

    def _send(self, written, topic, id, value, is_odd=False):
        partition = sum(id.encode()) % self.scenario.partitions
        self.scenario.messages.append(Message(written, topic, partition, id, value, is_odd))

    def _schedule(self):
        chance, scenario = self.chance, self.scenario
        times = [message.written for message in scenario.messages]
        picked = {*times[:6], *chance.sample(times, min(25, len(times))), times[-1]}
        scenario.ticks = sorted(picked)
        if "open transaction" in self.mess:
            for _ in range(chance.randint(1, 2)):
                begins, ends = sorted(chance.sample(scenario.ticks, 2))
                partition = chance.randrange(scenario.partitions)
                ends = min(ends, begins + self.span / 3)
                scenario.transactions.append(Transaction(self.label_topic, partition, begins, ends))
        if "restarts" in self.mess:
            faults = (
                "save",
                "save",
                "restart",
                "crash",
                "crash",
                "rebuild",
                "down",
                "down",
                "down",
            )
            for tick in scenario.ticks[:-1]:
                if chance.random() < 0.35:
                    scenario.faults[tick] = chance.choice(faults)


def _third(value):
    return (value > 0) + (value > 1.2)
