"""The `[kafka]` section."""

from typing import Literal

import msgspec

from stream_knn.config.base import Name, Section


class Topics(Section, kw_only=True):
    """Topic names. Those left empty are filled in from the config's name."""

    samples: str = ""
    queries: str = ""
    predictions: str = ""
    dead_letters: str = ""
    outcomes: Name | None = None


class Kafka(Section, kw_only=True):
    bootstrap: Name = "localhost:9092"
    format: Literal["msgpack", "json", "avro"] = "msgpack"
    envelope: Literal["debezium"] | None = None
    topics: Topics = msgspec.field(default_factory=Topics)

    def name_topics(self, prefix: str) -> None:
        for role in ("samples", "queries", "predictions", "dead_letters"):
            if not getattr(self.topics, role):
                setattr(self.topics, role, f"{prefix}.{role.replace('_', '-')}")
