"""The window and the join as the manual describes them, one event at a time, in plain Python.

Its times must be roughly in order: it has no rule for a sample that is stamped far ahead.
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import dropwhile
from math import inf

from xxhash import xxh3_64_intdigest


class Clock:
    def __init__(self):
        self.times, self.reading = [], -inf

    def advance(self, time):
        self.times.append(time)
        recent = sorted(self.times[-32:])
        self.reading = recent[len(recent) // 4] if len(recent) > 1 else -inf
        return self.reading


@dataclass
class Item:
    state: str
    since: float
    x: float | None = None
    time: float = -inf
    due: float | None = None
    labels: dict = field(default_factory=dict)
    missed_at: float | None = None


class Reference:
    """One number `x`; the targets `amount`, a number, and `late`, a deadline."""

    def __init__(self, k, size, max_age, join_size, join_max_age):
        self.k, self.size, self.max_age = k, size, max_age
        self.join_size, self.join_max_age = join_size, join_max_age
        self.window, self.waiting, self.notes, self.erased = {}, {}, {}, {}
        self.labels, self.queries, self.watermark = Clock(), Clock(), Clock()
        self.clock = self.previous = self.last = -inf
        self.counts = Counter()

    def query(self, id, x, time, due):
        self.queries.advance(time)
        self.last = time
        erasure = self.erased.get(id)
        is_ignored = erasure and erasure.state != "revived" and time <= erasure.time
        if not is_ignored:
            self._expire()
        now = max(time, self.waiting[id].time) if id in self.waiting else time
        seen = list(dropwhile(lambda each: each[1][2] < now - self.max_age, self.window.items()))
        others = [(abs(x - s[0]), name, s[1]) for name, s in seen if name != id]
        others.reverse()  # the newer is nearer on a tie
        nearest = sorted(others, key=lambda each: each[0])[: self.k]
        answer = nearest, len(seen), self.counts["learned"]
        if is_ignored:
            return answer
        if erasure:
            erasure.state = "revived"
        note = self.notes.get(id)
        if note and note.state == "early":
            note.state, note.due, note.time = "settled", due, time
            self._learn(id, x, note, note.since, note.since)
        elif not note and id not in self.waiting:
            self.waiting[id] = Item("waiting", max(time, self.clock), x, time, due)
            if len(self.waiting) > self.join_size:
                self._drop_oldest()
        return answer

    def outcome(self, id, time, amount):
        known = self._stamp(time)
        if (erasure := self.erased.get(id)) and erasure.state != "revived":
            return
        self._expire()
        closes, query = self._is_open(id), self.waiting.pop(id, None)
        since = max(known, self.clock)
        if query:
            self.notes[id] = Item("settled", since, time=query.time, due=query.due)
        note = self.notes.setdefault(id, Item("early", since))
        adds_a_target = amount is not None and "amount" not in note.labels
        if not (adds_a_target and note.labels.get("done", inf) < inf):
            note.labels["done"] = time
        if amount is not None:
            note.labels["amount"] = amount
        is_unlearned = query and query.missed_at is None
        self._learn(id, query.x if is_unlearned else None, note, time, known)
        self._close(closes, time, known)

    def sample(self, id, x, time, due, amount):
        known = self._stamp(time)
        if erasure := self.erased.get(id):
            erasure.state = "revived"
        self._expire()
        closes = self._is_open(id)
        self.waiting.pop(id, None)
        note = self.notes.setdefault(id, Item("settled", max(known, self.clock)))
        note.state, note.due, note.time = "settled", due, time
        note.labels = {"done": time} | ({} if amount is None else {"amount": amount})
        self._learn(id, x, note, time, known)
        self._close(closes, time, known)

    def forget(self, id, time):
        self._expire()
        gone = [store.pop(id) for store in (self.waiting, self.notes, self.erased) if id in store]
        latest = max([time, *(each.time for each in gone)])
        self.erased[id] = Item("forgotten", max(time, self.clock), time=latest)
        self._trim(self.erased, -inf)
        self.counts["forgotten"] += self.window.pop(id, None) is not None

    def _stamp(self, time):
        reading, self.previous, self.last = self.labels.advance(time), self.last, time
        self.clock = max(self.clock, reading) if len(self.labels.times) > 32 else reading
        return max(time, reading)

    def _is_open(self, id):
        return id in self.waiting or (id in self.notes and self.notes[id].labels["done"] == inf)

    def _close(self, closes, time, known):
        self._trim(self.notes, -inf)
        if not closes:
            return
        reading = self.watermark.advance(time)
        passed = min(max(reading, self.previous if len(self.watermark.times) < 4 else -inf), time)
        ends = {id: self._end_of(query) for id, query in self.waiting.items()}
        for id in sorted(ends, key=lambda id: (ends[id][0], _signed_hash(id))):
            if ends[id][0] < passed:
                query = self.waiting[id]
                self.counts[ends[id][1]] += 1
                if ends[id][1] == "overdue":
                    query.missed_at, query.labels = max(known, self.clock), {"done": inf}
                    self._learn(id, query.x, query, inf, known)
                else:
                    del self.waiting[id]

    def _drop_oldest(self):
        """An overdue item leaves a note behind."""
        query = self.waiting.pop(id := next(iter(self.waiting)))
        if query.missed_at is None:
            self.counts["expired"] += 1
        else:
            self.notes[id] = Item(
                "settled", query.missed_at, None, query.time, query.due, query.labels
            )
            self._trim(self.notes, -inf)

    def _end_of(self, query):
        """A query that came long after both its times may have had its outcome already."""
        if query.missed_at is not None:
            return max(query.since, query.missed_at) + self.join_max_age, "given up"
        if query.due < query.since and query.time < query.since - self.join_max_age:
            return query.since + self.join_max_age, "expired"
        return query.due, "overdue"

    def _expire(self):
        self._trim(self.notes, min(self.clock, self.queries.reading))
        self._evict()

    def _trim(self, store, clock):
        for id, item in list(store.items()):
            if len(store) <= self.join_size and item.since >= clock - self.join_max_age:
                return
            del store[id]
            self.counts["unmatched"] += item.state == "early"

    def _evict(self):
        for id, (_, _, learned_at) in list(self.window.items()):
            if len(self.window) <= self.size and learned_at >= self.clock - self.max_age:
                return
            del self.window[id]

    def _learn(self, id, x, note, time, known):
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
            self.window[id] = x, labels, max(known, self.clock)
            self._evict()


def _signed_hash(id):
    """Deadlines that fall due together are learned in this order."""
    return (xxh3_64_intdigest(id.encode()) + 2**63) % 2**64
