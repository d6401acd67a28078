"""What must hold in every simulated run, from the first row on. `faults_of` lists what does not."""

import math
import random
import struct
from collections import Counter, defaultdict
from contextlib import contextmanager
from unittest import mock

import msgpack
import numpy as np
from aiokafka import TopicPartition

from stream_knn.batch import OUTCOME, SAMPLE
from stream_knn.engine import Engine
from stream_knn.engine.join.join import Join
from stream_knn.jit.hashmap import hash_ids
from tests.simulation.driver import Driver
from tests.simulation.item_checks import (
    ABSURD_P50,
    Call,
    history_faults,
    replay_faults,
    seconds,
    timing_faults,
)
from tests.simulation.scenario import DAY, draw

ENOUGH_LABELS = 500
# The mean loss of fewer answers than this says little about either model.
ENOUGH_ANSWERS = 200
TEXTBOOK_FACTOR = 1.1
ONE_RECORD_CHANGE = 0.05
# Where a loss is near zero, chance decides a ratio. So each bound allows this much more: a share of
# the labels' mean deviation for a number, and a Brier score for a class.
CHANCE = 0.005


class Watcher:
    """Follows one run, and knows only the messages and what the worker gives out."""

    def __init__(self, scenario):
        self._scenario, self.faults = scenario, []
        self._ranges = defaultdict(lambda: (math.inf, -math.inf))
        self._times, self._label_times = defaultdict(set), defaultdict(set)
        self._labelled, self._forgotten, self._erased = set(), set(), set()
        self.answers = {}
        """For each item, its first answer and the number of items that had a label by then."""
        self._open, self._longest, self._now = {}, 0.0, -math.inf
        self._asks_seen = set()
        self.said = Counter()
        """The predictions by trigger, and the alerts by change."""
        self.calls, self._saved_calls = [], []
        """Where items have lives, the calls that led to the engine's present state."""

    def on_start(self, offsets, is_restored):
        self._offsets, self._erased = offsets, set()
        self.calls = list(self._saved_calls) if is_restored else []

    def on_step(self, records, replies, alerts):
        for record in records:
            _, topic, partition, id, value, _ = record.message
            self._offsets[TopicPartition(topic, partition)] = record.offset + 1
            if value is None:
                self._forgotten.add(id)
                self._erased.add(id)
            elif id != "bad":
                event, own = value.get("event"), replies.get(record.place, ())
                self._note_wait(id, value, opens=topic == "queries" and not event)
                for reply in own:
                    self._check_neighbors(reply)
                    self._check_answer(reply)
                if event == "ask":
                    self._check_ask(record, own)
                elif not event:
                    if own:
                        self.answers.setdefault(id, (own[0], len(self._labelled)))
                    self._note(id, value, is_label=topic != "queries")
        for timer in replies.get(None, ()):  # `history_faults` checks their neighbors.
            self._check_answer(timer)
        for alert in alerts:
            self.said[alert.change] += 1
            if alert.change != "closed":
                self._check_timing(alert, alert.risk, alert)

    def on_dead_letters(self, failures):
        self.faults += [
            f"refused: {each.cause}" for each in failures if each.id not in (None, "bad")
        ]

    def _note_wait(self, id, value, opens):
        """Keep the longest time that an item was promised, or has taken so far."""
        time = value.get("label_time", value.get("time", -math.inf))
        self._now = max(self._now, time)
        if opens:
            self._times[id].add(time)
        if opens and id not in self._labelled:
            self._open.setdefault(id, time)
        for began in (self._open.get(id), next(iter(self._open.values()), None)):
            if began is not None:
                self._longest = max(self._longest, self._now - began)
        if "due_time" in value and "time" in value:
            self._longest = max(self._longest, value["due_time"] - value["time"])
        if "label_time" in value or value.get("event") == "cancel":
            self._open.pop(id, None)

    def _check_ask(self, record, replies):
        id, is_new = record.message.key, record.place not in self._asks_seen
        self._asks_seen.add(record.place)
        expected = {"quote": int(is_new), "unknown": 0}.get(id.partition("-")[0], len(replies))
        if len(replies) != expected:
            self.faults.append(f"ask: {record.message.value} has {len(replies)} answers")

    def _check_timing(self, said, risk, timing):
        longest = self._longest_wait()
        for fault in timing_faults(said.time, risk, timing.due_time, timing.eta, longest):
            cause = getattr(said, "trigger", "alert")
            self.faults.append(f"timing: the {cause} of {said.id} at {said.time} has {fault}")

    def _note(self, id, value, is_label):
        self._times[id].update([value["time"]] if "time" in value else ())
        if is_label:
            self._labelled.add(id)
            self._label_times[id].add(value["label_time"])
            self._widen("amount", value["amount"])
        for time in self._times[id]:
            for label_time in self._label_times[id]:
                self._widen("days", (label_time - time) / DAY)

    def _widen(self, target, label):
        lowest, highest = self._ranges[target]
        self._ranges[target] = min(lowest, label), max(highest, label)

    def _check_neighbors(self, reply):
        for id in self._forgotten.intersection(reply.neighbors.ids):
            self.faults.append(f"forgotten: {id} is a neighbor of {reply.id}")

    def _check_answer(self, reply):
        self.said[reply.trigger] += 1
        if late := reply.targets.get("late"):
            self._check_timing(reply, late.probabilities.get("1"), late)
        for target, estimate in reply.targets.items():
            if isinstance(shares := estimate.probabilities, dict):
                if shares and not abs(sum(shares.values()) - 1) < 1e-9:
                    self.faults.append(f"bounds: {reply.id} has the probabilities {shares}")
                for name in shares:
                    if name.replace("-class", "") in self._forgotten and reply.trigger != "timer":
                        self.faults.append(f"forgotten: {name} is a class of {reply.id}")
            elif estimate.value is not None:
                lowest, highest = self._bounds(target)
                for figure in (estimate.value, *(estimate.interval or ())):
                    if not lowest <= figure <= highest:
                        cause = f"{target} of {reply.id} has {figure}, for {lowest} to {highest}"
                        self.faults.append(f"bounds: {cause}")
            has_labels = any(each is not None for each in reply.neighbors.labels[target])
            if estimate.value is None and has_labels and not self._may_be_past(reply, target):
                self.faults.append(f"bounds: {reply.id} has neighbors but no {target}")

    def _bounds(self, target):
        """A survival curve also learns from open items, and has a tail beyond all that it saw."""
        lowest, highest = self._ranges[target]
        lowest, highest = lowest - (highest - lowest), highest + (highest - lowest)
        if target == "days" and self._scenario.joins:
            return min(lowest, 0), max(highest, ABSURD_P50 * self._longest_wait() / DAY)
        return lowest, highest

    def _longest_wait(self):
        return max(self._longest, self._ranges["days"][1] * DAY)

    def _may_be_past(self, reply, target):
        """Until there is a curve, a duration that the item has already outlasted is withheld."""
        late = reply.targets.get("late")
        if target != "days" or not self._scenario.joins or (late and late.eta):
            return False
        age = seconds(reply.time) - min(self._times[reply.id], default=seconds(reply.time))
        return self._ranges["days"][0] * DAY <= age

    def on_snapshot(self, state):
        self._saved_calls = list(self.calls)
        saved = msgpack.packb(state, default=lambda value: value.tobytes())
        for id in sorted(self._erased):
            for secret in self._scenario.secrets[id]:
                if (
                    secret.encode() if isinstance(secret, str) else struct.pack("d", secret)
                ) in saved:
                    self.faults.append(f"forgotten: a snapshot holds {secret!r} of {id}")

    @contextmanager
    def watching(self, driver):
        """See each item that the join passes on as late with no outcome, even for a moment."""
        pair, targets = Join.process, list(self._scenario.table["targets"])

        def spy(*arguments):
            for part in pair(*arguments):
                events, ids = part.events, part.ids
                headers, labels = events.headers[: len(ids)], events.labels[: len(ids)]
                is_late = np.isin(headers["role"], (SAMPLE, OUTCOME))
                is_late &= np.isnan(headers["happened_at"])
                is_late &= labels[:, targets.index("late")] == 1
                if is_late.any():
                    self._check_overdue(driver, set(headers["id_hash"][is_late].tolist()))
                yield part

        def record(engine, batch, transit):
            self.calls.append(call := Call(batch, transit, [], []))
            for part in process(engine, batch, transit):
                call.note(part)
                yield part

        process = Engine.process_in_parts
        with (
            mock.patch.object(Join, "process", spy if "late" in targets else pair),
            mock.patch.object(
                Engine, "process_in_parts", record if self._scenario.life else process
            ),
        ):
            yield

    def _check_overdue(self, driver, keys):
        """An open transaction cannot be read, so in one only an outcome in its turn counts."""
        for partition, log in driver.logs.items():
            stable, high = driver.ends(partition)
            for record in log[self._offsets[partition] : high * (partition.topic != "queries")]:
                _, _, _, id, value, _ = record.message
                if not (isinstance(value, dict) and id in self._scenario.dues):
                    continue
                if value["label_time"] > self._scenario.dues[id] or _key(id) not in keys:
                    continue
                before = [each.message.value for each in log[:stable]]
                newest = max(
                    (each.get("label_time", 0) for each in before if isinstance(each, dict)),
                    default=0,
                )
                if record.offset < stable or value["label_time"] >= newest:
                    self.faults.append(f"late: {id}, whose outcome waits on {partition}")


def _key(id):
    return int(np.uint64(next(hash_ids(np.array([id], object))) | 1).view(np.int64))


def play(scenario, without=None, replays=False, **model):
    watcher = Watcher(scenario)
    messages = [each for each in scenario.messages if each is not without]
    (driver := Driver(scenario, messages, watcher, **model)).run()
    watcher.faults += history_faults(watcher.calls, driver.config.alert_at)
    if replays:
        watcher.faults += replay_faults(driver.config, watcher.calls, random.Random(scenario.seed))
    return watcher


def losses(scenario, target, *runs, skip=None):
    """Each run's mean loss on the answers that all gave after 500 labels, and what is chance."""
    truths, estimates = [], []
    for id, (_, labelled) in runs[0].answers.items():
        truth = scenario.truth.get(id, {}).get(target)
        if labelled >= ENOUGH_LABELS and truth is not None and id != skip:
            found = [run.answers[id][0].targets[target] for run in runs if id in run.answers]
            if len(found) == len(runs) and all(each.value is not None for each in found):
                truths.append(truth)
                estimates.append([_loss(each, truth) for each in found])
    if len(truths) < ENOUGH_ANSWERS:
        return None
    scale = 1.0 if isinstance(truths[0], str) else np.abs(truths - np.mean(truths)).mean()
    if len(set(truths)) == 1 and target == "amount":  # there is no deviation to go by
        scale = scenario.unit / 10
    return *np.mean(estimates, axis=0), CHANCE * scale


def _loss(estimate, truth):
    if not isinstance(truth, str):
        return abs(estimate.value - truth)
    shares = estimate.probabilities
    return (sum(share**2 for share in shares.values()) - 2 * shares.get(truth, 0) + 1) / 2


def _firsts(faults):
    """The first fault of each kind."""
    return {each.partition(":")[0]: each for each in reversed(faults)}.values()


def faults_of(seed):
    """The faults of one scenario, and how many comparisons of loss it allowed."""
    scenario, chance = draw(seed), random.Random(seed)
    odd = [each for each in scenario.messages if each.is_odd]
    left_out = chance.choice(odd if odd and chance.random() < 0.7 else scenario.messages)
    replays_textbook = chance.random() < 0.3
    whole = play(scenario, replays=not replays_textbook)
    textbook = play(scenario, replays=replays_textbook, adaptive=False)
    runs, compared, less = {"adaptive": whole, "textbook": textbook}, 0, whole
    if not scenario.life or len(scenario.truth) >= ENOUGH_LABELS:  # or no loss could be compared
        runs["less one record"] = less = play(scenario, without=left_out)
    faults = [f"{each} ({name})" for name, run in runs.items() for each in _firsts(run.faults)]
    for target in scenario.table["targets"]:
        if found := losses(scenario, target, whole, textbook):
            ours, theirs, slack = found
            compared += 1
            if not ours <= TEXTBOOK_FACTOR * theirs + slack:
                faults.append(f"textbook: {target} loses {ours:.4g}, against {theirs:.4g}")
        if found := losses(scenario, target, whole, less, skip=left_out.key):
            ours, theirs, slack = found
            if not abs(ours - theirs) <= ONE_RECORD_CHANGE * ours + slack:
                faults.append(
                    f"one record: {target} loses {ours:.4g}, or {theirs:.4g} without {left_out}"
                )
    return [f"seed {seed} ({scenario.about}): {each}" for each in faults], compared
