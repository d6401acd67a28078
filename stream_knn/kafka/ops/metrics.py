"""Presents the monitor's numbers as Prometheus metrics.

Label values come from the config (topics, targets, features). Only a stage's may come from a
message, and there are at most `MAX_STAGE_LABELS` of those, so the series are bounded.
"""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import accumulate
from statistics import fmean
from typing import Final

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from stream_knn.alert import CHANGES
from stream_knn.kafka.ops.monitor import LATENCY_BOUNDS, Monitor
from stream_knn.kafka.topology import Topology

PREFIX: Final = "stream_knn_"
MAX_STAGE_LABELS: Final = 32
_STAGE_LENGTH: Final = 64  # characters of a status

# For each metric that sums a field of the engines' `Stats`: the field, and the help text.
_ENGINE_COUNTERS: Final = {
    "learned": ("learned", "Samples learned, corrections aside."),
    "corrected": ("corrected", "Samples replaced or amended."),
    "forgotten": ("forgotten", "Items forgotten."),
    "too_old": ("too_old", "Samples already past window.max_age when they came."),
    "untuned": ("untuned", "Samples learned too late to be scored as of their own time."),
    "drift_events": ("drift_events", "Times the effective horizon collapsed, or a pace fell."),
    "join_overdue": ("overdue", "Deadlines learned as missed before the outcome came."),
    "join_expired": ("expired", "Queries that left the join without an outcome."),
    "join_unmatched": ("unmatched", "Outcomes that left the join without a query."),
    "updates": ("updated", "Updates that changed an open item."),
    "updates_skipped": ("skipped_updates", "Updates and cancels that found no open item."),
    "cancels": ("canceled", "Items canceled."),
}
_ENGINE_GAUGES: Final = {
    "models": ("models", "Models held: one, or one for each key."),
    "window_size": ("size", "Samples held."),
    "join_waiting": ("waiting", "Open items that are not overdue."),
    "items_overdue": ("past_due", "Open items that are overdue."),
    "items_at_risk": ("at_risk", "Open items whose last alert was at_risk."),
    "updates_early": ("early_updates", "Updates and cancels waiting for a query."),
    "disruptions": ("disruptions", "Disruptions that are going on."),
}


class WorkerCollector(Collector):
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        # Series start at zero, so that Prometheus sees their first increase.
        self._topics = dict.fromkeys(Topology(monitor.config).roles, 0)
        self._stages: set[str] = set()

    def collect(self) -> Iterator[Metric]:
        yield from self._traffic()
        yield from self._condition()
        yield from self._model()

    def _traffic(self) -> Iterator[Metric]:
        monitor, topics = self._monitor, self._topics
        for name, text, counts in (
            ("messages", "Messages applied or dead-lettered.", monitor.messages),
            ("dead_letters", "Unusable messages, by their own topic.", monitor.dead_letters),
            ("lost_offsets", "Offsets that Kafka dropped before they were read.", monitor.lost),
        ):
            yield _labeled(CounterMetricFamily, name, text, "topic", topics | counts)
        yield _counter("predictions", "Predictions acknowledged.", monitor.predictions)
        yield _counter("timers", "Those of them that a timer set off.", monitor.spoken["timer"])
        changes = {change: monitor.spoken[change] for change in CHANGES}
        yield _labeled(CounterMetricFamily, "alerts", "Alerts acknowledged.", "change", changes)
        yield _counter("asks_unanswered", "Asks that found no open item.", monitor.unanswered)
        yield _counter("flagged", "Predictions with low support.", monitor.flagged)
        reasons = {"too_few_neighbors": 0, "far": 0, **monitor.reasons}
        yield _labeled(CounterMetricFamily, "low_support", "Flags raised.", "reason", reasons)
        yield _counter("skipped", "Messages that matched no filter.", monitor.deserializer.skipped)
        bounds = map(floatToGoString, LATENCY_BOUNDS)
        yield HistogramMetricFamily(
            f"{PREFIX}latency_seconds",
            "From a query's Kafka timestamp until its prediction is acknowledged.",
            list(zip(bounds, accumulate(monitor.latencies), strict=True)),
            monitor.latency_sum,
        )

    def _condition(self) -> Iterator[Metric]:
        monitor, shards, now = self._monitor, self._monitor.manager.shards, time.monotonic()
        yield _gauge("ready", "1 while /readyz succeeds.", monitor.is_ready)
        yield _gauge("connected", "1 while a broker answers.", monitor.is_connected)
        lag = self._topics | monitor.lag()
        yield _labeled(GaugeMetricFamily, "lag", "Offsets not yet applied.", "topic", lag)
        yield _gauge("keyed", "1 with fields.key.", monitor.config.fields.key is not None)
        yield _gauge("shards", "Shards held.", len(shards))
        yield _gauge("shards_outranked", "Shards with more history elsewhere.", monitor.outranked)
        yield _counter("rebalances", "Assignments received.", monitor.group.rebalances)
        oldest = min((shard.unsaved_since or now for shard in shards.values()), default=now)
        yield _gauge("snapshot_age_seconds", "Age of the oldest unsaved change.", now - oldest)
        failures = monitor.manager.catalog.failures
        yield _counter("snapshot_failures", "Snapshots that the disk refused.", failures)

    def _model(self) -> Iterator[Metric]:
        monitor, stats = self._monitor, self._monitor.stats
        if not stats:  # a total of zero before the restore would read as a reset
            return
        for name, (field, text) in _ENGINE_COUNTERS.items():
            yield _counter(name, text, monitor.total(field))
        for name, (field, text) in _ENGINE_GAUGES.items():
            yield _gauge(name, text, monitor.total(field))
        open_items = monitor.total("waiting") + monitor.total("past_due")
        yield _gauge("items_open", "Open items, overdue or not.", open_items)
        text = "A stage's recent exits, over those that were expected."
        yield _labeled(GaugeMetricFamily, "stage_pace", text, "stage", self._paces())
        yield _gauge("join_early", "Outcomes waiting for a query.", monitor.early)
        horizons = sum(each.horizon * each.models for each in stats)
        horizon = horizons / max(1, monitor.total("models"))
        yield _gauge("effective_horizon", "Samples in use, averaged over models.", horizon)
        if recalls := [each.recall for each in stats if each.recall is not None]:
            yield _gauge("recall", "Audited recall of the worst shard's index.", min(recalls))
        if clocks := [each.clock for each in stats if each.clock is not None]:
            yield _gauge("event_time_seconds", "The newest event time seen.", max(clocks))
        for name, text in (
            ("loss", "Recent Brier score of a class, or absolute error of a number."),
            ("baseline_loss", "The same for the running rate or mean."),
        ):
            yield _labeled(GaugeMetricFamily, name, text, "target", self._losses(name))

    def _paces(self) -> dict[str, float]:
        """Averaged over the shards, for the first stages that became common in this process."""
        paces = defaultdict(list)
        for stats in self._monitor.stats:
            for status, pace in stats.paces.items():
                if (stage := status[:_STAGE_LENGTH]) in self._stages or len(
                    self._stages
                ) < MAX_STAGE_LABELS:
                    self._stages.add(stage)
                    paces[stage].append(pace)
        return {stage: fmean(each) for stage, each in paces.items()}

    def _losses(self, field: str) -> dict[str, float]:
        losses = {}
        for target in self._monitor.config.targets:
            records = (each.quality.get(target) for each in self._monitor.stats)
            if scored := [each for each in records if each and each.scored]:
                total = sum(getattr(each, field) * each.scored for each in scored)
                losses[target] = total / sum(each.scored for each in scored)
        return losses


def _counter(name: str, text: str, value: float) -> Metric:
    return CounterMetricFamily(PREFIX + name, text, value)


def _gauge(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(PREFIX + name, text, value)


def _labeled(
    kind: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    text: str,
    label: str,
    values: Mapping[str, float],
) -> Metric:
    family = kind(PREFIX + name, text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
