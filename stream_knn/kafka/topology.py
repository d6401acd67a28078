"""Which topic serves which role, and which partitions each shard reads."""

from collections.abc import Collection, Mapping
from typing import Final, NamedTuple

from aiokafka import TopicPartition

from stream_knn.batch import OUTCOME, QUERY, SAMPLE
from stream_knn.config import Config
from stream_knn.errors import ConfigError, UserError

Counts = Mapping[str, int]  # the number of partitions of each topic that exists

_ROLE_NAMES: Final = {QUERY: "query", SAMPLE: "sample", OUTCOME: "outcome"}


class Contents(NamedTuple):
    """What an input topic can carry."""

    labels: bool = False
    deadline_labels: bool = False
    """Whether its labels can show that an item was on time."""
    width: int = 0
    """The numbers that each decoded message has for its features."""
    deadline_cancels: bool = False
    """Whether its cancels can show that an item never became overdue."""


class Topology:
    def __init__(self, config: Config) -> None:
        topics = config.kafka.topics
        self.config, self.keyed = config, config.fields.key is not None
        self.roles: dict[str, frozenset[int]] = {}
        """The input topics, labels before queries, and the roles that each serves."""
        given = {SAMPLE: topics.samples, OUTCOME: topics.outcomes, QUERY: topics.queries}
        for role, topic in given.items():
            if topic is not None:
                self.roles[topic] = self.roles.get(topic, frozenset()) | {role}
        self.sharded = {topics.samples, topics.queries}
        """The topics whose partitions each belong to the shard of the same number."""
        when, has_timers = config.when, config.watch is not None
        has_updates = when.update is not None or bool(config.milestones)
        has_events = has_updates or when.ask is not None or when.cancel is not None
        self.follows_items = has_events or has_timers
        self.shares_events = self.keyed and config.joins and has_events
        """Whether any partition may have an update, ask or cancel for an item of any shard."""
        self.has_marks = has_timers or self.shares_events
        self.keeps_predictions = (
            not self.keyed and (has_updates or has_timers) and bool(config.timed_targets)
        )
        """Whether a replica computes the others' predictions anyway, and so can send them."""
        self.outputs = [topics.predictions, topics.dead_letters]
        self.outputs += [topics.alerts] * has_timers + [topics.keys] * self.keyed
        self.topics = [*self.roles, *self.outputs]
        # Where outcomes are joined, a pipeline may have no topic of samples.
        self.required = [
            topic
            for topic in self.topics
            if topics.outcomes is None or self.roles.get(topic) != frozenset({SAMPLE})
        ]

    def check_config(self) -> None:
        config = self.config
        if config.when.outcome is not None and config.kafka.topics.outcomes is None:
            raise ConfigError("when.outcome is set, so name its topic in kafka.topics.outcomes")
        for topic in self.outputs:
            if self.topics.count(topic) > 1:
                raise ConfigError(f"kafka.topics: the worker writes {topic}, so name it only once")
        for topic, roles in self.roles.items():
            names = [_ROLE_NAMES[role] for role in sorted(roles)]
            unfiltered = [name for name in names if getattr(config.when, name) is None]
            if len(unfiltered) > 1:
                raise ConfigError(
                    f"the topic {topic} serves as {' and '.join(unfiltered)}; "
                    "tell its records apart with [when] filters"
                )

    def check_partitions(self, counts: Counts) -> None:
        topics = self.config.kafka.topics
        queries, samples = counts.get(topics.queries), counts.get(topics.samples)
        if self.keyed and queries and samples and queries != samples:
            raise UserError(
                "with fields.key, samples and queries need the same number of partitions, but "
                f"{topics.samples} has {samples} and {topics.queries} has {queries}"
            )

    def shards(self, owned: Collection[TopicPartition]) -> set[int | None]:
        """The shards of a worker that the group gave `owned`. None is the whole model."""
        if not self.keyed:
            return {None}
        return {each.partition for each in owned if each.topic == self.config.kafka.topics.queries}

    def shard_count(self, counts: Counts) -> int:
        return counts.get(self.config.kafka.topics.queries, 0)

    def only_asks(self, topic: str) -> bool:
        """Whether nothing on the topic is learned, held or forgotten. Updates and cancels join."""
        config = self.config
        return self.roles[topic] == {QUERY} and not config.joins and config.when.forget is None

    def contents(self, topic: str) -> Contents:
        config, labels = self.config, self.roles[topic] != {QUERY}
        has_deadline, cancels = bool(config.deadlines), config.when.cancel is not None
        return Contents(labels, labels and has_deadline, config.width, cancels and has_deadline)

    def learned_by(self, shard: int | None, counts: Counts) -> list[TopicPartition]:
        """The partitions that a shard learns from."""
        return [
            each
            for each in self.partitions(counts)
            if not self.is_foreign(shard, each) and not self.only_asks(each.topic)
        ]

    def read_by(
        self, shard: int | None, counts: Counts, owned: Collection[TopicPartition] = ()
    ) -> list[TopicPartition]:
        """Those, its owned queries, and all samples, since a tombstone may be on any partition."""
        wanted = {each for each in owned if not self.is_foreign(shard, each)}
        wanted.update(self.learned_by(shard, counts))
        return [p for p in self.partitions(counts) if p in wanted or SAMPLE in self.roles[p.topic]]

    def is_foreign(self, shard: int | None, partition: TopicPartition) -> bool:
        """Whether a partition holds nothing that a shard could learn."""
        is_shared = self.shares_events or OUTCOME in self.roles[partition.topic]
        return shard not in (None, partition.partition) and not is_shared

    def input_counts(self, counts: Counts) -> Counts:
        return {topic: counts[topic] for topic in self.roles if topic in counts}

    def partitions(self, counts: Counts) -> list[TopicPartition]:
        """Every input partition, in the order that breaks ties between them."""
        return [
            TopicPartition(topic, number)
            for topic in self.roles
            for number in range(counts.get(topic, 0))
        ]
