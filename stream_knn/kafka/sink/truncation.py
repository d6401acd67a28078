"""Cuts a reply or a dead letter down to the room that its topic has, least useful parts first.

Where nothing fits, the smallest form is returned, for the broker to judge.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from operator import itemgetter
from typing import Any, Final

from stream_knn.kafka.messages import Headers, Message, size_of

Reply = dict[str, Any]
"""A prediction or an error reply, as plain data."""

OWN_HEADERS: Final = ("cause", "topic", "partition", "offset")  # a dead letter's last ones
TRUNCATED: Final = "truncated"  # a header with the length that the value had

# So many of the likeliest classes are worth more than the list of neighbors.
_FEW_CLASSES: Final = 5
_CLASS_SHARES: Final = ("probabilities", "vote")
_TOO_LARGE: Final = "too large for the topic's max.message.bytes, even with no neighbors"
_SHORTEST_ERROR: Final = len("too large")


def truncate_reply(
    message: Message, room: int, encode: Callable[[object], bytes], decode: Callable[[bytes], Any]
) -> Message:
    """The fullest prediction that fits, or else an error reply."""
    reply = decode(message[1] or b"")
    # Each ladder has ever smaller forms of the reply, and a function that builds one.
    ladders: list[tuple[Sequence[Any], Callable[[Any], Reply]]] = []
    if (error := reply.get("error")) is None:
        _rank_classes(reply)
        ladders.append((_cuts(reply), partial(_cut_prediction, reply)))
    cause = error or _TOO_LARGE
    lengths = range(max(len(cause), _SHORTEST_ERROR), _SHORTEST_ERROR - 1, -1)
    ladders.append((lengths, lambda length: {"id": reply["id"], "error": cause[:length]}))
    for forms, build in ladders:
        for key, headers in _addresses(message, reply["id"], room):
            spare = room - size_of((key, None, headers))
            # Sizes fall along a ladder, so their negatives can be bisected.
            at = bisect_left(forms, -spare, key=lambda form: -len(encode(build(form))))
            if at < len(forms):
                return key, encode(build(forms[at])), headers
    return b"", encode({"id": reply["id"], "error": cause[:_SHORTEST_ERROR]}), ()


def truncate_dead_letter(message: Message, room: int) -> Message:
    """The headers with its origin and cause matter most, since they lead to the original."""
    key, value, headers = message
    (_, cause), *origin = headers[-len(OWN_HEADERS) :]
    theirs = [each for each in headers[: -len(OWN_HEADERS)] if each[0] != TRUNCATED]
    notice = _truncated_header(message)
    spare = max(0, room - size_of((None, None, [notice, ("cause", None), *origin])))
    cause = (cause or b"")[:spare].decode(errors="ignore").encode()
    spare -= len(cause)
    key = key and key[: max(spare // 2, spare - len(value or b""))]
    spare -= len(key or b"")
    if size_of((None, None, theirs)) > spare // 2:
        theirs = []
    value = value and value[: spare - size_of((None, None, theirs))]
    return key, value, [*theirs, notice, ("cause", cause), *origin]


def _truncated_header(message: Message) -> tuple[str, bytes | None]:
    """A message that is cut again keeps the length that it had at first."""
    _, value, headers = message
    return TRUNCATED, dict(headers).get(TRUNCATED, b"%d" % len(value or b""))


def _addresses(message: Message, id: str, room: int) -> Iterator[tuple[bytes | None, Headers]]:
    """The keys and headers that a reply may go with, best first.

    An asker may find its reply by them, so they are kept unless they crowd it out. A key is never
    absent, which a compacted topic would refuse.
    """
    key, value, headers = message
    notice, theirs = _truncated_header(message), [each for each in headers if each[0] != TRUNCATED]
    for kept in ([*theirs, notice], [notice]):
        if size_of((key, None, kept)) <= max(room // 2, room - len(value or b"")):
            yield key, kept
    yield id.encode(), [notice]
    yield b"", [notice]


def _has_classes(name: str, part: object) -> bool:
    return name in _CLASS_SHARES and isinstance(part, dict)


def _rank_classes(prediction: Reply) -> None:
    """Put the answer first, which a threshold may have chosen, and then the likeliest classes."""
    for estimate in prediction["targets"].values():
        for name, shares in estimate.items():
            if _has_classes(name, shares):
                answer = [estimate["value"]] if estimate["value"] in shares else []
                ranked = sorted(shares.items(), key=itemgetter(1), reverse=True)
                estimate[name] = {each: shares[each] for each in answer} | dict(ranked)


def _cuts(prediction: Reply) -> list[tuple[int, int]]:
    """The numbers of classes and of neighbors to keep, from all down to none."""
    estimates, neighbors = prediction["targets"].values(), len(prediction["neighbors"]["ids"])
    classes = max(len(each.get("probabilities") or ()) for each in estimates)
    return [
        *((count, neighbors) for count in range(classes, _FEW_CLASSES, -1)),
        *((_FEW_CLASSES, count) for count in range(neighbors, 0, -1)),
        *((count, 0) for count in range(_FEW_CLASSES, -1, -1)),
    ]


def _cut_prediction(prediction: Reply, cut: tuple[int, int]) -> Reply:
    classes, listed = cut
    neighbors = prediction["neighbors"]
    return prediction | {
        "targets": {
            target: {
                name: dict(islice(part.items(), classes)) if _has_classes(name, part) else part
                for name, part in estimate.items()
            }
            for target, estimate in prediction["targets"].items()
        },
        "neighbors": {
            "ids": neighbors["ids"][:listed],
            "distances": neighbors["distances"][:listed],
            "labels": {target: labels[:listed] for target, labels in neighbors["labels"].items()},
        },
    }
