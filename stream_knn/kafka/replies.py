"""What the worker writes: predictions, error replies and dead letters."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Final, NamedTuple

from stream_knn.config import Config
from stream_knn.kafka.connection import BrokerError
from stream_knn.kafka.feed import Failure
from stream_knn.kafka.publisher import Message
from stream_knn.kafka.unpacking import Record
from stream_knn.prediction import Prediction, Predictions
from stream_knn.records.messages import encoder

MAX_CAUSE_BYTES: Final = 1000
_AT_ONCE: Final = 256  # predictions to build, so that they are still in cache when encoded
_OWN_HEADERS: Final = ("cause", "topic", "partition", "offset")
_TRUNCATED: Final = "truncated"  # a header with the length that the value had


class Answers(NamedTuple):
    """One shard's predictions for one step, and the query behind each."""

    predictions: Predictions
    queries: list[Record]


class Replies:
    def __init__(self, config: Config) -> None:
        self._topics, self._encode = config.kafka.topics, encoder(config)

    def write(
        self, answers: Sequence[Answers], failures: Sequence[Failure]
    ) -> dict[str, list[Message]]:
        encode = self._encode
        replies: list[Message] = [
            (each.id.encode() if query.key is None else query.key, encode(each), query.headers)
            for predictions, queries in answers
            for each, query in zip(_in_turn(predictions), queries, strict=True)
        ]
        for _, query, cause, id, is_query in failures:
            if is_query and id is not None:
                key = id.encode() if query.key is None else query.key
                replies.append((key, encode({"id": id, "error": cause}), query.headers))
        dead_letters = list(map(_dead_letter, failures))
        return {self._topics.predictions: replies, self._topics.dead_letters: dead_letters}

    def shrink(self, topic: str, message: Message) -> Message:
        """A smaller message for a topic that refused this one, so that it blocks no other."""
        key, value, headers = message
        if topic == self._topics.dead_letters:
            own = headers[-len(_OWN_HEADERS) :]
            length = dict(headers).get(_TRUNCATED, b"%d" % len(value or b""))
            smaller: Message = (_half(key), _half(value), [(_TRUNCATED, length), *own])
            if smaller != message:
                return smaller
        elif headers:
            return key, value, ()
        elif key and len(key) > len(value or b""):
            return None, value, ()
        raise BrokerError(
            f"{topic} refuses a message of {len(value or b''):,} bytes; "
            "raise the topic's max.message.bytes"
        )


def _in_turn(predictions: Predictions) -> Iterable[Prediction]:
    if len(predictions) <= _AT_ONCE:
        return predictions.to_list()
    parts = (slice(at, at + _AT_ONCE) for at in range(0, len(predictions), _AT_ONCE))
    return chain.from_iterable(predictions.take(part).to_list() for part in parts)


def _dead_letter(failure: Failure) -> Message:
    record = failure.record
    cause = failure.cause.encode(errors="backslashreplace")[:MAX_CAUSE_BYTES]
    place = (str(each).encode() for each in (*failure.partition, record.offset))
    theirs = [each for each in record.headers if each[0] not in (*_OWN_HEADERS, _TRUNCATED)]
    return record.key, record.value, [*theirs, *zip(_OWN_HEADERS, (cause, *place), strict=True)]


def _half(data: bytes | None) -> bytes | None:
    """Short keys and values are not what is too large, and stay whole."""
    return data[: len(data) // 2] if data and len(data) > MAX_CAUSE_BYTES else data
