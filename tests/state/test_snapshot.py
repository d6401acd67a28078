import errno
import os
import stat

import numpy as np
import pytest

from stream_knn.errors import UserError
from stream_knn.state import snapshot
from stream_knn.state.directory import SnapshotFiles, save_seed
from stream_knn.state.snapshot import (
    DamagedSnapshotError,
    SnapshotError,
    read_snapshot,
    write_snapshot,
)


def test_a_tree_comes_back_as_it_was(tmp_path):
    grid = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    arrays = [grid, grid.T, grid[:, ::2, 0], np.empty((0, 3)), np.array(7), np.array([True, False])]
    nested = [("id", "i8"), ("band", [("low", "f8"), ("ring", "f4", (2, 3))])]
    arrays += [np.ones(3, nested), np.ones(0, nested)]
    plain = {"text": "é\0", "bytes": b"\xff", "none": None, "big": 2**64 - 1, 3: [1.5, True]}
    write_snapshot(tmp_path / "s", {"arrays": arrays, "plain": plain, "scalar": np.int32(4)})

    tree = read_snapshot(tmp_path / "s")

    assert (tree["plain"], tree["scalar"]) == (plain, 4)
    for found, expected in zip(tree["arrays"], arrays, strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
        assert found.flags.writeable and found.flags.c_contiguous


def test_only_the_owner_can_read_a_snapshot(tmp_path):
    save_seed(tmp_path / "state", {})
    paths = [tmp_path / "state", *(tmp_path / "state").iterdir()]
    assert not any(path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO) for path in paths)


def test_every_truncation_and_every_flipped_bit_is_noticed(tmp_path):
    path = tmp_path / "s"
    write_snapshot(path, {"values": np.arange(3.0)})
    whole = path.read_bytes()
    number = int.from_bytes(whole)
    flipped = [(number ^ 1 << bit).to_bytes(len(whole)) for bit in range(8 * len(whole))]
    for damaged in [*(whole[:length] for length in range(len(whole))), *flipped, whole + b"\0"]:
        path.write_bytes(damaged)
        with pytest.raises(DamagedSnapshotError, match="damaged"):
            read_snapshot(path)


def test_a_newer_version_is_not_taken_for_damage(tmp_path, monkeypatch):
    slot = SnapshotFiles(tmp_path, "model")
    slot.save("older")
    with monkeypatch.context() as patch:
        patch.setattr(snapshot, "VERSION", snapshot.VERSION + 1)
        slot.save("newer")
    with pytest.raises(SnapshotError, match="newer release"):
        slot.load()


def test_a_full_disk_leaves_both_snapshots_and_no_litter(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    slot = SnapshotFiles(tmp_path, "model")
    slot.save("first")
    slot.save("second")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        slot.save("third")
    assert sorted(map(read_snapshot, tmp_path.iterdir())) == ["first", "second"]


def test_a_damaged_snapshot_falls_back_and_never_replaces_the_good_one(tmp_path, caplog):
    slot = SnapshotFiles(tmp_path, "model")
    slot.save("first")
    slot.save("second")
    slot.current.write_bytes(slot.current.read_bytes()[:-1])

    assert slot.load() == "first"
    assert "damaged" in caplog.text and "falling back" in caplog.text
    slot.save("third")
    assert [read_snapshot(slot.previous), read_snapshot(slot.current)] == ["first", "third"]


def test_a_purge_leaves_no_older_bytes(tmp_path):
    slot = SnapshotFiles(tmp_path, "model")
    for damaged in (False, False, True):
        slot.damaged = damaged
        slot.save("private")
    (tmp_path / "model.snapshot.abc.tmp").write_bytes(b"private")

    assert slot.lock()
    slot.save("clean", purge=True)
    slot.unlock()

    assert not any(b"private" in path.read_bytes() for path in tmp_path.iterdir())
    assert read_snapshot(slot.previous) == "clean"


def test_a_seed_replaces_a_seed_but_not_a_workers_state(tmp_path):
    save_seed(tmp_path, {"n": 1})
    save_seed(tmp_path, {"n": 2})
    slot = SnapshotFiles(tmp_path, "model")
    assert slot.load() == {"engine": {"n": 2}}
    slot.save({"engine": {}, "cursors": []})
    with pytest.raises(UserError, match="worker's state"):
        save_seed(tmp_path, {"n": 3})
