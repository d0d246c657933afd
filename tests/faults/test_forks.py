"""A forked child, such as a DataLoader worker, is not harmed by what it inherits."""

import contextlib
import ctypes
import errno
import gc
import mmap
import os
import threading
from pathlib import Path

import pytest

import shardkeep
from shardkeep.shard_io.buffers import Buffer
from tests.support import faults

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def map_at(address, size):
    """Map memory where the parent's buffer was, as the child's allocator may."""
    call = ctypes.CDLL(None).mmap
    call.restype = ctypes.c_void_p
    call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    return call(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)


@pytest.mark.parametrize("kept", ["the buffer", "only a view"])
def test_a_child_that_drops_a_buffer_keeps_its_own_memory(kept):
    buffer = Buffer(8 << 20)
    address, held = buffer.address, [buffer if kept == "the buffer" else buffer.view]
    del buffer
    if (child := os.fork()) == 0:
        own = map_at(address, 4096)
        held.clear()
        gc.collect()
        ctypes.memset(own, 1, 4096)
        os._exit(0 if own == address else 2)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


def test_the_error_of_a_failed_save_does_not_hold_the_staging_pool(tmp_path):
    def writes_a_shard(name, path):
        return name == "pwrite" and ".shard" in path

    def buffers():
        return {id(it) for it in gc.get_objects() if type(it) in (Buffer, mmap.mmap)}

    gc.collect()
    before = buffers()
    with faults.system_calls(faults.failing(writes_a_shard, errno.ENOSPC)):
        job = shardkeep.Checkpointer(tmp_path)
        future = job.save(1, faults.state_of(1))
        error = faults.outcome(job.close)
    gc.collect()
    assert error is future.exception() and error.errno == errno.ENOSPC
    assert buffers() <= before


def files_of_a_child(below):
    """The paths below a folder that a child, forked at this moment, has open."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        for link in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(OSError):
                os.write(writer, os.fsencode(f"{link.readlink()}\n"))
        os._exit(0)
    os.close(writer)
    with open(reader) as lines:
        found = [line.strip() for line in lines if line.startswith(str(below))]
    os.waitpid(child, 0)
    return found


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
@pytest.mark.filterwarnings("ignore:This job has one node")
@pytest.mark.parametrize("has_local", [False, True])
def test_a_child_forked_during_a_save_has_the_users_files_and_none_of_ours(tmp_path, has_local):
    gate, local = faults.Gate(faults.shard_sync), tmp_path / "local" if has_local else None
    with (
        open(tmp_path / "mine", "w") as mine,
        shardkeep.Checkpointer(tmp_path / "root", local=local) as job,
    ):
        job.save(1, faults.state_of(1)).result()
        with faults.system_calls(gate):
            future = job.save(2, faults.state_of(2))
            assert gate.reached.wait(60)
            found = files_of_a_child(tmp_path)
            gate.opened.set()
            future.result()
    assert found == [mine.name]
    assert faults.restored(tmp_path / "root") == (1, 2)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
def test_a_fork_just_as_a_shard_is_opened_leaves_it_to_the_parent(tmp_path):
    opened, forked = threading.Event(), threading.Event()

    def lingers(name, path, act):
        result = act()
        if name == "open" and ".shard" in path and not opened.is_set():
            opened.set()
            forked.wait(0.3)
        return result

    with faults.system_calls(lingers), shardkeep.Checkpointer(tmp_path) as job:
        job.save(1, faults.state_of(1))
        assert opened.wait(60)
        found = files_of_a_child(tmp_path)
        forked.set()
    assert found == []
