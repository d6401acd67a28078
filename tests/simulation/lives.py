"""Draws what happens to an item between its query and its outcome: updates, asks and cancels."""

from typing import NamedTuple

LIFE = (
    "stages",
    "skipped stages",
    "repeated stages",
    "early updates",
    "duplicate updates",
    "delayed updates",
    "moved promises",
    "changed features",
    "asks",
    "cancels",
    "watch",
)
STAGES = ("packed", "shipped", "at depot")
# A message whose time is over a day ahead of its writing is a dead letter, so an early one is less.
_MOST_AHEAD = 12 * 3600


class Event(NamedTuple):
    written: float
    topic: str
    value: dict


class Life(NamedTuple):
    events: list[Event]
    dues: list[float]
    """Each due time that the item was given, the one that counts last."""
    is_canceled: bool


class Lives:
    """`kinds` are those of `LIFE` that are on. `delay` is how long an item usually takes."""

    def __init__(self, chance, delay):
        self._chance, self._delay = chance, delay
        self.kinds = {each for each in LIFE if chance.random() < 0.6} or {"watch"}
        self._keeps_first_promise = chance.random() < 0.2

    def extend(self, table):
        """Add to a config what these events need."""
        chance, targets = self._chance, table["targets"]
        table["when"] = {role: {"event": role} for role in ("update", "ask", "cancel")}
        table["fields"] |= {"status": "status"} if "stages" in self.kinds else {}
        if "watch" in self.kinds:
            every = f"{self._delay / chance.choice([1, 3]):f}s"
            table["watch"] = chance.choice([{}, {"every": every}, {"alert_at": 0.3}])
            targets["late"] = "deadline"
        if "late" in targets and self._keeps_first_promise:
            targets["late"] = {"kind": "deadline", "promise": "first"}
        if chance.random() < 0.3:
            table["join"] = {"max_age": f"{4 * self._delay}s"}

    def _has(self, kind, share):
        return kind in self.kinds and self._chance.random() < share

    def draw(self, query, took):
        chance, began, dues = self._chance, query["time"], [query["due_time"]]

        def event(role, share, **fields):
            """`share` is how much of the item's life has passed."""
            return {"id": query["id"], "event": role, "time": began + share * took} | fields

        updates = [event("update", share, status=stage) for share, stage in self._stages()]
        if self._has("changed features", 0.2):
            changed = chance.choice([{"z": chance.gauss(0, 1)}, {"carrier": "c4"}])
            updates.append(event("update", chance.uniform(0, 1.1), **changed))
        if self._has("moved promises", 0.2):
            due = dues[0] + chance.uniform(-0.5, 1) * self._delay
            updates.append(event("update", chance.random(), due_time=due))
        events = [each for update in updates for each in self._deliver(update, began)]
        if updates and "due_time" in (moved := updates[-1]):
            counts = moved["time"] <= dues[0] and not self._keeps_first_promise
            dues.insert(int(counts), moved["due_time"])
        if self._has("asks", 0.4):
            ask = self._ask(event("ask", chance.uniform(0, 1.2)), query)
            events.append(Event(ask.get("time", began), "queries", ask))
        if is_canceled := self._has("cancels", 0.08):
            events += self._cancel(event("cancel", chance.random()), began)
        return Life(events, dues, is_canceled)

    def _stages(self):
        chance = self._chance
        stages = [each for each in STAGES if not self._has("skipped stages", 0.3)]
        if stages and self._has("repeated stages", 0.2):
            stages.append(chance.choice(["created", *stages]))
        shares = sorted(chance.random() for _ in stages)
        return zip(shares, stages, strict=True) if "stages" in self.kinds else ()

    def _deliver(self, update, began):
        chance, written = self._chance, update["time"]
        if self._has("early updates", 0.02):
            written = self._hasten(update, began)
        elif self._has("delayed updates", 0.1):
            written += chance.expovariate(3) * self._delay
        yield Event(written, "queries", update)
        if self._has("duplicate updates", 0.1):
            yield Event(written + chance.choice([0, 0.3]) * self._delay, "queries", update)

    def _hasten(self, event, began):
        """Make an event one that is written before its query, and return when."""
        field = "time" if "time" in event else "label_time"
        event[field] = min(event[field], began + _MOST_AHEAD)
        return began - self._delay / 1000

    def _ask(self, ask, query):
        """By the item's id, its features or both, or for an id that no item has."""
        chance, number = self._chance, query["id"].removeprefix("item-")
        features = {name: query[name] for name in ("x", "z", "carrier", "shop")}
        if chance.random() < 0.2:
            del ask["time"]
        quote = features | {"id": f"quote-{number}", "due_time": query["due_time"]}
        what_if = {"z": chance.gauss(0, 1), "shop": query["shop"]}
        return ask | chance.choice([{}, {}, what_if, quote, {"id": f"unknown-{number}"}])

    def _cancel(self, cancel, began):
        chance, written = self._chance, cancel["time"]
        if chance.random() < 0.5:
            cancel["label_time"] = cancel.pop("time")
        topic = "queries" if "time" in cancel else "outcomes"
        written = self._hasten(cancel, began) if self._has("early updates", 0.1) else written
        return [Event(written, topic, cancel)] * (1 + self._has("duplicate updates", 0.2))
