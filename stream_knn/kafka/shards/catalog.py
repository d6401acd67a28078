"""Reads and writes the state folder's copies of the shards, and remembers how much each knows.

A rebalance cannot wait for snapshots to be read, so their summaries are kept in memory. The methods
that take a `SnapshotFiles` use the disk, and are not for the event loop.
"""

import logging
from pathlib import Path
from typing import Any, Final, NamedTuple

from msgspec import structs

from stream_knn.config import Config
from stream_knn.errors import ConfigError
from stream_knn.kafka.cursors import Cursors, ReplyingCursors, load_cursors
from stream_knn.kafka.shards.lineage import Lineage
from stream_knn.kafka.shards.shard import Shard
from stream_knn.state.directory import WHOLE_MODEL, SnapshotFiles, shard_slot

log = logging.getLogger(__name__)


class CopySummary(NamedTuple):
    lineage: Lineage
    cursors: Cursors
    stamp: object = None
    """That of the files which it describes; None while this worker is changing them."""


_NO_COPY: Final = CopySummary(Lineage(), {})


class SnapshotCatalog:
    def __init__(self, config: Config, folder: Path) -> None:
        self._config, self._folder = config, folder
        self._summaries: dict[int | None, CopySummary | None] = {}
        self.replied = ReplyingCursors()
        self.failures = 0

    def files(self, number: int | None) -> SnapshotFiles:
        if number is None:
            return SnapshotFiles(self._folder, WHOLE_MODEL)
        return shard_slot(self._folder, number)

    def summary(self, number: int) -> CopySummary | None:
        """None if another worker keeps the shard in this same folder."""
        files = self.files(number)
        if number not in self._summaries:
            return None if files.exists() else _NO_COPY
        if (known := self._summaries[number]) is None:
            return None
        # It is looked up again in case a write of this worker's began in between.
        is_current = known.stamp in (None, files.stamp()) or self._summaries[number] is not known
        return known if is_current else None

    def borrow(self, number: int, files: SnapshotFiles) -> CopySummary | None:
        """Lock a shard that this worker does not own. None if another worker has the lock."""
        if not files.lock():
            self._summaries[number] = None
        elif not (known := self._summaries.get(number)) or known.stamp != files.stamp():
            stamp, tree = self._load(files)
            if tree is not None and "lineage" not in tree:  # Only its engine can tell.
                tree["lineage"] = structs.asdict(self.build(number, files, tree).lineage)
            self._summaries[number] = _summarize(tree)._replace(stamp=stamp)
        return self._summaries[number]

    def scan(self, count: int) -> None:
        """Summarize each of the shards that no other worker has locked."""
        for number in range(count):
            files = self.files(number)
            try:
                self.borrow(number, files)
            finally:
                files.unlock()

    def restore(self, number: int | None, files: SnapshotFiles) -> Shard:
        stamp, tree = self._load(files)
        shard = self.build(number, files, tree)
        self._summaries[number] = CopySummary(shard.lineage, dict(shard.cursors), stamp)
        return shard

    def _load(self, files: SnapshotFiles) -> tuple[object, dict[str, Any] | None]:
        stamp, tree = files.stamp(), files.load()
        self.replied.restore(tree.get("replied", ()) if tree else ())
        return stamp, tree

    def build(self, number: int | None, files: SnapshotFiles, tree: dict[str, Any] | None) -> Shard:
        try:
            return Shard(self._config, number, tree)
        except ConfigError as error:
            raise ConfigError(
                f"{files.current} does not fit this config, and is left as it was: {error}"
            ) from None

    def save(
        self, number: int | None, files: SnapshotFiles, tree: dict[str, Any], purge: bool
    ) -> None:
        summary = self._summaries.get(number) or _NO_COPY
        self._summaries[number] = summary._replace(stamp=None)
        try:
            files.save(tree | {"replied": self.replied.state()}, purge=purge)
            summary = _summarize(tree)
        finally:
            self._summaries[number] = summary._replace(stamp=files.stamp())

    def note_failure(self, files: SnapshotFiles, error: OSError) -> None:
        self.failures += 1
        log.error("cannot write %s: %s", files.current, error.strerror)

    def remove(self, number: int, files: SnapshotFiles) -> None:
        self._summaries[number] = _NO_COPY
        files.remove()


def _summarize(tree: dict[str, Any] | None) -> CopySummary:
    if tree is None:
        return _NO_COPY
    return CopySummary(Lineage(**tree["lineage"]), load_cursors(tree.get("cursors", ())))
