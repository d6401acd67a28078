"""The state folder: for each shard a snapshot, the one before it, and a lock."""

import fcntl
import logging
import os
from pathlib import Path
from typing import Any, Final

from stream_knn.errors import UserError
from stream_knn.state.snapshot import (
    UNFINISHED,
    DamagedSnapshotError,
    publish,
    read_snapshot,
    write_beside,
    write_snapshot,
)

log = logging.getLogger(__name__)

# The shard of a config without `fields.key`, and the seed of every shard of a config with it.
WHOLE_MODEL: Final = "model"


class SnapshotFiles:
    """The files of one shard. Only the holder of the lock changes them."""

    def __init__(self, folder: Path, name: str) -> None:
        self.name = name
        self.current = folder / f"{name}.snapshot"
        self.previous = folder / f"{name}.previous.snapshot"
        self.damaged = False
        """Whether `load` met a damaged file."""
        self._set_aside = folder / f"{name}.damaged"
        self._lock_file = folder / f"{name}.lock"
        self._lock: int | None = None

    def exists(self) -> bool:
        return self.current.exists() or self.previous.exists()

    def lock(self) -> bool:
        """Take the lock if it is free. The system releases it however the process ends."""
        if self._lock is not None:
            return True
        folder = self.current.parent
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            handle = os.open(self._lock_file, os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise UserError(f"cannot keep state in {folder}: {error.strerror}") from None
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(handle)
            return False
        self._lock = handle
        for leftover in folder.glob(f"{self.name}.*{UNFINISHED}"):
            leftover.unlink()
        return True

    def lock_or_refuse(self) -> None:
        if not self.lock():
            raise UserError(
                f"another worker is using the state folder {self.current.parent}; stop it, or "
                "give each worker a folder of its own with --state-dir"
            )

    def unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def load(self) -> Any:
        """The newest snapshot that is whole, or None."""
        for path in filter(Path.exists, (self.current, self.previous)):
            try:
                tree = read_snapshot(path)
            except DamagedSnapshotError as error:
                self.damaged = True
                log.error("%s", error)
                continue
            if path == self.previous:
                log.warning("falling back to the snapshot before it, %s", path)
            return tree
        return None

    def save(self, tree: Any, *, purge: bool = False) -> None:
        """Make `tree` the current snapshot. With `purge`, nothing older stays on the disk."""
        if purge:
            # The current one goes last. After a crash in between, the worker resumes from it,
            # meets the tombstone again, and purges again.
            self._set_aside.unlink(missing_ok=True)
            if self.current.exists() and not self.damaged:
                self.previous.unlink(missing_ok=True)  # even if the disk is too full for more
            write_snapshot(self.previous, tree)
        written = write_beside(self.current, tree)
        if not purge and self.current.exists():
            self.current.replace(self._set_aside if self.damaged else self.previous)
        publish(written, self.current)
        self.damaged = False

    def stamp(self) -> tuple[int, ...]:
        """A value that changes whenever the current snapshot does."""
        try:
            status = self.current.stat()
        except FileNotFoundError:
            return ()
        return status.st_ino, status.st_size, status.st_mtime_ns

    def remove(self) -> None:
        for path in (self._set_aside, self.previous, self.current):
            path.unlink(missing_ok=True)


def shard_slot(folder: Path, partition: int) -> SnapshotFiles:
    return SnapshotFiles(folder, f"shard-{partition}")


def has_shards(folder: Path) -> bool:
    return any(folder.glob("shard-*.snapshot"))


def check_seedable(folder: Path) -> None:
    """Refuse a folder with a worker's state in it, which may be the only copy."""
    slot = SnapshotFiles(folder, WHOLE_MODEL)
    slot.lock_or_refuse()
    try:
        tree = slot.load()
    finally:
        slot.unlock()
    if has_shards(folder) or slot.damaged or (tree is not None and "cursors" in tree):
        raise UserError(f"{folder} holds a worker's state; move it away, or name another folder")


def save_seed(folder: Path, engine_state: dict[str, Any]) -> None:
    """Save an engine that has read no topic, for `run` to start from."""
    check_seedable(folder)
    write_snapshot(SnapshotFiles(folder, WHOLE_MODEL).current, {"engine": engine_state})
