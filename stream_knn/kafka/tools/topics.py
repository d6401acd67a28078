"""Creates the topics that a config names, and says how long each keeps its messages."""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Final, NamedTuple

from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import TopicAlreadyExistsError, for_code

from stream_knn.config import Config
from stream_knn.config.base import SECONDS
from stream_knn.kafka.connection import BrokerError, client_options, reach
from stream_knn.kafka.topology import Topology
from stream_knn.records.serde.codecs import MAX_MESSAGE_BYTES

DEFAULT_PARTITIONS: Final = 6  # room for six workers
_MAX_REPLICAS: Final = 3  # the usual choice, which outlasts the loss of a broker
_DOWNTIME_SECONDS: Final = SECONDS["w"]  # for a worker that is down over a holiday


class TopicStatus(NamedTuple):
    name: str
    is_new: bool
    partitions: int
    keeps: float | None
    """Seconds; infinite for ever, and None if the broker does not say."""
    needs: float | None
    """The seconds of it that rebuilding the model takes; None if it takes nothing."""


def _retention_needed(topology: Topology) -> dict[str, float | None]:
    """A window bounded only by count can reach back any distance, so its sources stay for ever."""
    config = topology.config
    span = (
        (config.window.max_age or math.inf)
        + config.joins * config.join.patience
        + _DOWNTIME_SECONDS
    )
    needs = {topic: None if topology.only_asks(topic) else span for topic in topology.roles}
    keys = config.kafka.topics.keys
    return needs | {topic: math.inf if topic == keys else None for topic in topology.outputs}


async def create_topics(
    config: Config, partitions: int | None, replicas: int | None
) -> list[TopicStatus]:
    topology = Topology(config)
    topology.check_config()
    async with _administer(config) as admin:
        needs = _retention_needed(topology)
        existing = [topic for topic in await admin.list_topics() if topic in needs]
        described = await admin.describe_topics(existing) if existing else []
        counts = {each["topic"]: len(each["partitions"]) for each in described}
        keeps = await _retentions(admin, existing) if existing else {}
        # Shards need the same number of partitions as the pipeline's own topics have.
        topics = config.kafka.topics
        inherited = counts.get(topics.queries) or counts.get(topics.samples)
        partitions = partitions or inherited or DEFAULT_PARTITIONS
        replicas = replicas or min(_MAX_REPLICAS, len((await admin.describe_cluster())["brokers"]))
        missing = {
            topic: 1 if topic in (topics.dead_letters, topics.keys) else partitions
            for topic in needs
            if topic not in counts
        }
        counts |= missing
        topology.check_partitions(counts)
        wanted = [
            NewTopic(topic, count, replicas, topic_configs=_settings(config, topic, needs[topic]))
            for topic, count in missing.items()
        ]
        await _create(admin, wanted)
    return [
        TopicStatus(topic, topic in missing, counts[topic], keeps.get(topic, need), need)
        for topic, need in needs.items()
    ]


async def delete_topics(config: Config) -> None:
    async with _administer(config) as admin:
        await admin.delete_topics(Topology(config).topics)


@asynccontextmanager
async def _administer(config: Config) -> AsyncIterator[Any]:
    options = client_options(config.kafka)
    await reach(options)
    admin = AIOKafkaAdminClient(**options)
    try:
        await admin.start()
        cluster = await admin.describe_cluster()
        if cluster["controller_id"] not in [each["node_id"] for each in cluster["brokers"]]:
            raise BrokerError("this cluster names no controller, so it takes no admin calls")
        yield admin
    except TimeoutError:
        raise BrokerError("the cluster's controller does not answer") from None
    finally:
        await admin.close()


def _settings(config: Config, topic: str, seconds: float | None) -> dict[str, str]:
    if topic == config.kafka.topics.dead_letters:  # the largest message, and headers
        return {"max.message.bytes": str(2 * MAX_MESSAGE_BYTES)}
    if seconds is None:
        return {}
    milliseconds = -1 if math.isinf(seconds) else int(seconds * 1000)
    return {"retention.ms": str(milliseconds), "retention.bytes": "-1"}


async def _create(admin: Any, wanted: list[NewTopic]) -> None:
    for topic, code, *detail in (await admin.create_topics(wanted)).topic_errors if wanted else ():
        if code not in (0, TopicAlreadyExistsError.errno):
            raise BrokerError(f"cannot create {topic}: {''.join(detail) or for_code(code).message}")


async def _retentions(admin: Any, topics: list[str]) -> dict[str, float | None]:
    asked = [ConfigResource(ConfigResourceType.TOPIC, t, {"retention.ms": None}) for t in topics]
    keeps: dict[str, float | None] = dict.fromkeys(topics)
    for response in await admin.describe_configs(asked):
        for *_, topic, entries in response.resources:
            for _, value, *_ in entries:
                keeps[topic] = math.inf if int(value) < 0 else int(value) / 1000
    return keeps
