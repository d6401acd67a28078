"""The window and the join as the manual describes them, one event at a time, in plain Python."""

from collections import Counter
from dataclasses import dataclass, field

from xxhash import xxh3_64_intdigest


@dataclass
class Item:
    state: str
    since: float
    x: float | None = None
    time: float | None = None
    due: float | None = None
    labels: dict = field(default_factory=dict)


class Reference:
    """One number `x`; the targets `amount`, a number, and `late`, a deadline."""

    def __init__(self, k, size, max_age, join_size, join_max_age):
        self.k, self.size, self.max_age = k, size, max_age
        self.join_size, self.join_max_age = join_size, join_max_age
        self.window, self.waiting, self.notes = {}, {}, {}
        self.clock = self.newest_outcome = 0
        self.counts = Counter()

    def query(self, id, x, time, due):
        self._advance(time)
        others = [(abs(x - s[0]), name, s[1]) for name, s in self.window.items() if name != id]
        others.reverse()  # the newer is nearer on a tie
        nearest = sorted(others, key=lambda each: each[0])[: self.k]
        answer = nearest, len(self.window), self.counts["learned"]
        note = self.notes.get(id)
        if note and note.state == "forgotten" and time > note.time:
            note = self.notes.pop(id) and None
        if note and note.state == "early":
            note.state, note.due = "settled", due
            self._learn(id, x, note, time)
        elif not note and id not in self.waiting:
            self.waiting[id] = Item("waiting", self.clock, x, time, due)
            self._expire()
        return answer

    def outcome(self, id, time, amount):
        self._advance(time, is_label=True)
        query = self.waiting.pop(id, None)
        if query:
            self.notes[id] = Item("settled", self.clock, due=query.due)
        note = self.notes.setdefault(id, Item("early", self.clock))
        if note.state != "forgotten":
            adds_a_target = amount is not None and "amount" not in note.labels
            if not (adds_a_target and note.labels.get("done", float("inf")) < float("inf")):
                note.labels["done"] = time
            if amount is not None:
                note.labels["amount"] = amount
            self._learn(id, query.x if query else None, note, time)
        self._expire()

    def sample(self, id, x, time, due, amount):
        self._advance(time, is_label=True)
        self.waiting.pop(id, None)
        if id in self.notes and self.notes[id].state == "forgotten":
            del self.notes[id]
        note = self.notes.setdefault(id, Item("settled", self.clock))
        note.state, note.due = "settled", due
        note.labels = {"done": time} | ({} if amount is None else {"amount": amount})
        self._learn(id, x, note, time)
        self._expire()

    def forget(self, id, time):
        self._expire()
        self.waiting.pop(id, None)
        self.notes.pop(id, None)
        self.notes[id] = Item("forgotten", self.clock, time=time)
        self.counts["forgotten"] += self.window.pop(id, None) is not None
        self._expire()

    def _advance(self, time, is_label=False):
        self.clock = max(self.clock, time)
        self._expire()
        if is_label:
            self.newest_outcome = max(self.newest_outcome, time)
            overdue = [id for id, query in self.waiting.items() if query.due < self.newest_outcome]
            for id in sorted(overdue, key=lambda id: (self.waiting[id].due, _signed_hash(id))):
                query = self.waiting.pop(id)
                note = Item("settled", self.clock, due=query.due, labels={"done": float("inf")})
                self.notes[id] = note
                self.counts["overdue"] += 1
                self._learn(id, query.x, note, self.clock)
                self._expire()

    def _expire(self):
        for store in (self.waiting, self.notes):
            for id, item in list(store.items()):
                if len(store) > self.join_size or item.since < self.clock - self.join_max_age:
                    del store[id]
                    self.counts[{"waiting": "expired", "early": "unmatched"}.get(item.state)] += 1
        for id, (_, _, learned_at) in list(self.window.items()):
            if len(self.window) > self.size or learned_at < self.clock - self.max_age:
                del self.window[id]

    def _learn(self, id, x, note, time):
        """With no `x`, amend the sample in the window, if it is still there."""
        labels = {"amount": note.labels["amount"]} if "amount" in note.labels else {}
        if note.due is not None:
            labels["late"] = "1" if note.labels["done"] > note.due else "0"
        old = self.window.get(id)
        if x is None:
            if old is None:
                return
            x, labels = old[0], old[1] | labels
        if old is None and time < self.clock - self.max_age:
            self.counts["too_old"] += 1
        elif old is None or old[:2] != (x, labels):
            self.counts["corrected" if old else "learned"] += 1
            self.window.pop(id, None)
            self.window[id] = x, labels, self.clock
            self._expire()


def _signed_hash(id):
    """Deadlines that fall due together are learned in this order."""
    return (xxh3_64_intdigest(id.encode()) + 2**63) % 2**64
