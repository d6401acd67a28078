"""Encodes what the worker writes: predictions, alerts, error replies and dead letters."""

from collections.abc import Collection, Sequence
from typing import Final, NamedTuple

import numpy as np

from stream_knn.alert import Alerts
from stream_knn.arrays import Array
from stream_knn.config import Config
from stream_knn.kafka.messages import Address, Failure, KafkaRecord, Message
from stream_knn.kafka.sink.producer import QUEUE_BYTES, refuse
from stream_knn.kafka.sink.truncation import (
    OWN_HEADERS,
    TRUNCATED,
    truncate_dead_letter,
    truncate_reply,
)
from stream_knn.prediction import Predictions
from stream_knn.records.serde.codecs import alert_encoder, encoder, reply_decoder

SHARD_HEADER: Final = "shard"  # of an alert, with `fields.key`

_MAX_CAUSE_BYTES: Final = 1000  # A cause may quote a value of any length.
_MOST_AT_ONCE: Final = 256  # predictions to build, so that they are still in cache when encoded


class ShardOutput(NamedTuple):
    """Some of a shard's predictions, and the message that each answers. A timer answers none."""

    predictions: Predictions
    queries: Sequence[KafkaRecord | Address | None]

    def take(self, rows: Array) -> ShardOutput:
        queries = list(map(self.queries.__getitem__, rows.tolist()))
        return ShardOutput(self.predictions.take(rows), queries)


class ShardAlerts(NamedTuple):
    alerts: Alerts
    shard: int | None


def among(ids: Array, wanted: Collection[str]) -> Array:
    """bool [n]. NumPy's `isin` would compare every pair of texts."""
    return np.fromiter(map(wanted.__contains__, ids.tolist()), bool, len(ids))


class Serializer:
    def __init__(self, config: Config) -> None:
        self._topics = config.kafka.topics
        self._encode, self._decode = encoder(config), reply_decoder(config)
        self._encode_alert = alert_encoder(config)
        self._at_once = 1
        """How many predictions to build next, going by the size of the last."""

    def write_predictions(self, output: ShardOutput, start: int) -> list[Message]:
        """The predictions from `start` on, but no more than fill the producer's queue."""
        (predictions, queries), encode, room = output, self._encode, QUEUE_BYTES
        replies: list[Message] = []
        while room > 0 and (at := start + len(replies)) < len(predictions):
            part = slice(at, at + self._at_once)
            is_whole = at == 0 and len(predictions) <= self._at_once
            built = (predictions if is_whole else predictions.take(part)).to_list()
            for each, query in zip(built, queries[part], strict=True):
                key, headers = (None, ()) if query is None else (query.key, query.headers)
                value = encode(each)
                replies.append((each.id.encode() if key is None else key, value, headers))
                if (room := room - len(value)) <= 0:
                    break
            self._at_once = min(_MOST_AT_ONCE, QUEUE_BYTES // len(value) + 1)
        return replies

    def write_alerts(self, alerts: Alerts, shard: int | None) -> list[Message]:
        headers = () if shard is None else ((SHARD_HEADER, b"%d" % shard),)
        return [(each.id.encode(), self._encode_alert(each), headers) for each in alerts.to_list()]

    def write_failures(
        self, failures: Sequence[Failure], unanswered: Sequence[Failure]
    ) -> dict[str, list[Message]]:
        """The dead letters, and an error reply for each query among them or `unanswered`."""
        replies: list[Message] = []
        for _, query, cause, id, is_query in (*failures, *unanswered):
            if is_query and id is not None:
                key = id.encode() if query.key is None else query.key
                reply = {"id": id, "error": _printable(cause)}
                replies.append((key, self._encode(reply), query.headers))
        dead_letters = list(map(_dead_letter, failures))
        return {self._topics.predictions: replies, self._topics.dead_letters: dead_letters}

    def truncate(self, topic: str, message: Message, room: int) -> Message:
        """A smaller message for a topic that cannot take this one, so that it blocks no other."""
        if topic == self._topics.predictions:
            return truncate_reply(message, room, self._encode, self._decode)
        if topic == self._topics.dead_letters:
            return truncate_dead_letter(message, room)
        if topic == self._topics.alerts:  # It has nothing to spare.
            return message
        return refuse(topic, message, room)


def _printable(cause: str) -> str:
    """A cause may quote half a surrogate pair, which no format can write."""
    return cause.encode(errors="backslashreplace")[:_MAX_CAUSE_BYTES].decode(errors="ignore")


def _dead_letter(failure: Failure) -> Message:
    record = failure.record
    origin = [str(each).encode() for each in (*failure.partition, record.offset)]
    own = zip(OWN_HEADERS, (_printable(failure.cause).encode(), *origin), strict=True)
    theirs = [each for each in record.headers if each[0] not in (*OWN_HEADERS, TRUNCATED)]
    # A compacted topic refuses a message with no key, and would do so for ever.
    return b":".join(origin) if record.key is None else record.key, record.value, [*theirs, *own]
