"""A forked child, such as a DataLoader worker, is not harmed by what it inherits."""

import ctypes
import errno
import gc
import mmap
import os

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
