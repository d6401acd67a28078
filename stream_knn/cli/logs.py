"""Log lines on standard error, for a person or for a collector."""

import json
import logging
from datetime import UTC, datetime

# Causes quote users' data, which must not move the cursor or forge a line.
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))}

# Users filter JSON logs by `logger`, so a module that has moved keeps the name that it had.
LOGGER_NAMES = {
    f"stream_knn.{module}": f"stream_knn.{name}"
    for module, name in {
        "kafka.group.assignor": "kafka.standing",
        "kafka.group.standby": "kafka.standby",
        "kafka.ops.monitor": "kafka.monitor",
        "kafka.shards.catalog": "kafka.store",
        "kafka.shards.manager": "kafka.store",
        "kafka.shards.recovery": "kafka.recovery",
        "kafka.shards.shard": "kafka.shard",
        "kafka.sink.producer": "kafka.publisher",
        "state.directory": "state_folder",
    }.items()
}


def printable(text: str) -> str:
    return text.translate(_CONTROLS)


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        time = self.formatTime(record, "%Y-%m-%d %H:%M:%S")
        return f"{time} {record.levelname:<7} {printable(record.message)}"


class _Json(logging.Formatter):
    """One object a line. What a call passes as `extra={"fields": ...}` joins it."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            **getattr(record, "fields", {}),
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": LOGGER_NAMES.get(record.name, record.name),
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def set_up_logging(*, as_json: bool = False, verbose: bool = False) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if as_json else _Text())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    logging.getLogger("stream_knn").setLevel(logging.INFO)
    # The client logs every retry, many times a second. The worker reports each outage once.
    logging.getLogger("aiokafka").setLevel(logging.INFO if verbose else logging.CRITICAL)


def logs_are_json() -> bool:
    return any(isinstance(each.formatter, _Json) for each in logging.getLogger().handlers)
