"""File systems and platforms that lack what Linux has, and calls that do half of their work."""

import contextlib
import errno
import os
import stat
import sys
import time
import types
from collections import Counter

import pytest

import shardkeep
from shardkeep.shard_io.storage import local
from shardkeep.shard_io.storage.paths import locate
from tests.support import faults
from tests.support.faults import restored, state_of

SIZE = 700_001
DIRECT = getattr(os, "O_DIRECT", 0)
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs direct I/O to refuse")


def round_trip(root):
    for step in (1, 2):
        shardkeep.save(state_of(step, size=SIZE), root, step=step)
    assert restored(root, SIZE) == (1, 2)
    assert len(faults.attempts_in(root)) == 1 and not list(root.rglob("*.tmp"))


def opens_direct(name, args):
    return name == "open" and args[1] & DIRECT


def writes_direct(name, args):
    import fcntl

    return name == "pwrite" and fcntl.fcntl(args[0], fcntl.F_GETFL) & DIRECT


def syncs_folder(name, args):
    return name == "fsync" and stat.S_ISDIR(os.fstat(args[0]).st_mode)


def opens_folder(name, args):
    return name == "open" and os.path.isdir(args[0])


@pytest.mark.parametrize(
    ("refuses", "number"),
    [
        pytest.param(opens_direct, errno.EINVAL, marks=linux),
        pytest.param(writes_direct, errno.EINVAL, marks=linux),
        (syncs_folder, errno.EINVAL),
        (syncs_folder, errno.ENOTSUP),
        (opens_folder, errno.EACCES),
    ],
)
def test_a_file_system_may_refuse_direct_io_or_a_directory_fsync(tmp_path, refuses, number):
    refused = []

    def through(name, path, act):
        if refuses(name, act.args):
            refused.append(name)
            faults.refuse(number)
        return act()

    with faults.system_calls(through):
        round_trip(tmp_path)
    if not refused and refuses is writes_direct:
        pytest.skip("this file system has no direct I/O")
    assert refused


@linux
def test_a_file_system_may_refuse_preallocation(tmp_path, monkeypatch):
    libc = types.SimpleNamespace(fallocate=lambda *args: -1)
    monkeypatch.setattr(local.ctypes, "CDLL", lambda name: libc)
    round_trip(tmp_path)


def test_a_platform_may_lack_direct_io_and_positioned_writes(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "sys", types.SimpleNamespace(platform="win32"))
    with faults.system_calls(without={"O_DIRECT", "pwrite", "pread", "posix_fallocate"}):
        round_trip(tmp_path)


def test_on_macos_files_are_flushed_from_the_drives_cache(tmp_path, monkeypatch):
    flushed = []
    fcntl = types.SimpleNamespace(F_FULLFSYNC=51, fcntl=lambda _, command: flushed.append(command))
    monkeypatch.setattr(local, "sys", types.SimpleNamespace(platform="darwin"))
    monkeypatch.setitem(sys.modules, "fcntl", fcntl)
    with faults.system_calls(without={"O_DIRECT"}):
        round_trip(tmp_path)
    # The claim, twice a manifest, a shard and a commit record, and the notice of a deletion.
    assert flushed == [51] * 8


def test_without_hard_links_a_duplicate_is_a_copy(tmp_path):
    (tmp_path / "a").write_bytes(b"bytes")
    with faults.system_calls(faults.failing(lambda name, _: name == "link", errno.EPERM)):
        locate(tmp_path / "a").duplicate(locate(tmp_path / "new/b"))
    assert (tmp_path / "new/b").read_bytes() == b"bytes"


@pytest.mark.parametrize("most", [4096, 100_003])
def test_short_writes_and_reads_are_completed(tmp_path, monkeypatch, most):
    def through(name, path, act):
        return act(act.args[1][:most], act.args[2]) if name == "pwrite" else act()

    def preadv(descriptor, buffers, offset, real=os.preadv):
        return real(descriptor, [buffers[0][:most]], offset)

    monkeypatch.setattr(os, "preadv", preadv)
    with faults.system_calls(through):
        round_trip(tmp_path)


def test_a_failed_fsync_is_never_tried_again_and_leaves_no_file(tmp_path):
    calls = []

    def through(name, path, act):
        calls.append(name)
        return faults.refuse() if name == "fsync" and calls.count(name) == 1 else act()

    with faults.system_calls(through), pytest.raises(shardkeep.StorageError, match="EIO"):
        locate(tmp_path / "file").write(b"data")
    assert calls.count("fsync") == 1 and os.listdir(tmp_path) == []


@pytest.mark.parametrize("failures", [1, 1000])
def test_a_read_error_is_retried_and_never_taken_for_damage(tmp_path, failures):
    faults.run_job(tmp_path, [1, 2])
    left = iter(range(failures, -1000, -1))

    def matches(name, path):
        return name == "open" and "step-00000002" in path and ".shard" in path and next(left) > 0

    with faults.system_calls(faults.failing(matches)):
        result = faults.outcome(restored, tmp_path)
    assert result == (1, 2) if failures == 1 else result.errno == errno.EIO


def test_a_checkpoint_that_cannot_be_looked_up_does_not_drop_out_of_a_listing(tmp_path):
    def through(name, path, act):
        if name != "scandir":
            return act()
        with act() as found:
            entries = [types.SimpleNamespace(name=e.name, stat=faults.refuse) for e in found]
        return contextlib.nullcontext(entries)

    faults.run_job(tmp_path, [1])
    with faults.system_calls(through):
        assert restored(tmp_path) == (1, 1)


def test_files_get_the_permissions_that_the_umask_gives(tmp_path):
    before = os.umask(0o027)
    try:
        faults.run_job(tmp_path, [1])
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o640, 0o750}


def test_a_file_that_is_replaced_keeps_its_permissions(tmp_path):
    file = tmp_path / "model.pt"
    file.touch(0o600)
    with locate(file).open_atomic(3) as writer:
        writer.write_at(b"new", 0)
    assert (file.read_bytes(), stat.S_IMODE(file.stat().st_mode)) == (b"new", 0o600)


@pytest.mark.parametrize("source", ["run", "model.pt"])
def test_a_reader_opens_a_file_once_however_large_and_then_closes_it(tmp_path, source):
    def through(name, path, act):
        if name in ("open", "close") and path.endswith((".shard", ".pt")):
            calls[name][path] += 1
        return act()

    size, calls = 5_000_000, {"open": Counter(), "close": Counter()}
    shardkeep.save(state_of(0, size=size), tmp_path / "run")
    shardkeep.export(tmp_path / "run", tmp_path / "model.pt")
    with faults.system_calls(through):
        shardkeep.restore(tmp_path / source, state := faults.blank(size))
    assert faults.which(state) == (1, 0)
    assert calls["open"] == calls["close"]
    assert len(calls["open"]) == (3 if source == "run" else 1)  # Two large entries, and the rest.
    assert max(calls["open"].values()) <= 2  # With and without direct I/O.


@linux
def test_a_mount_of_an_object_store_is_written_in_order(tmp_path, monkeypatch):
    def through(name, path, act):
        if name == "pwrite":
            time.sleep(0.05 if not act.args[2] else 0)  # Any other thread would now overtake.
            assert act.args[2] == ends.get(path, 0)
            ends[path] = act.args[2] + len(act.args[1])
        return act()

    device, ends, size = tmp_path.stat().st_dev, {}, 5_000_000
    line = f"1 1 {os.major(device)}:{os.minor(device)} / /mnt rw - fuse.gcsfuse bucket rw\n"
    (tmp_path / "mounts").write_text(line)
    monkeypatch.setattr(local, "_MOUNT_TABLE", tmp_path / "mounts")
    with faults.system_calls(through):
        shardkeep.save(state_of(0, size=size), tmp_path / "run")
        shardkeep.copy(tmp_path / "run", tmp_path / "copy")
        shardkeep.export(tmp_path / "copy", tmp_path / "model.pt")
    assert sum(end > 4 * size for end in ends.values()) == 3
    assert faults.which(shardkeep.load(tmp_path / "model.pt")) == (1, 0)
