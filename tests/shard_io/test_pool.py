import ctypes
import errno
import gc
import sys
import uuid
import weakref

import pytest
import torch

import shardkeep
from harness import needs
from harness.ranks import Group
from shardkeep.shard_io.write import copy_chunks
from shardkeep.shard_io.write import pool as pools
from shardkeep.shard_io.write.pool import StagingPool
from tests.support.faults import outcome, refuse
from tests.support.same import warned

MIB = 1 << 20
M_ARENA_MAX = -8


def test_the_pool_holds_the_shard_and_is_used_again():
    pool = StagingPool(None, 1)
    buffer, _ = pool.reserve(40 * MIB, 1, for_disk=True)
    assert buffer.size >= 40 * MIB
    assert buffer.address % 4096 == 0
    assert pool.reserve(39 * MIB, 1, for_disk=True)[0] is buffer


@pytest.mark.parametrize("local", [True, False])
@pytest.mark.parametrize("cap", [4096, 100_000, 3 * MIB, 128 * MIB])
def test_the_pool_stays_within_its_cap(cap, local):
    buffer, chunk = StagingPool(cap, 1).reserve(1 << 40, 1, for_disk=local)
    assert chunk <= buffer.size <= cap


def test_ranks_in_containers_of_their_own_share_half_of_the_machine(ranks, tmp_path):
    def job(rank):
        with pytest.MonkeyPatch.context() as patch, warned() as messages:
            patch.setattr("socket.gethostname", lambda: f"container-{rank}")
            patch.setattr("shardkeep.shard_io.free_memory._machine", lambda _: 96 * MIB)
            state = {"own": shardkeep.PerRank(torch.full((10 * MIB,), rank, dtype=torch.int32))}
            with shardkeep.Checkpointer(tmp_path) as checkpointer:
                checkpointer.save(1, state)
        return messages

    for (message,) in ranks.run(2, job):
        assert "only 24 MiB for its 40 MiB" in str(message)


@pytest.mark.parametrize(("cap", "count"), [(None, 1), (1 << 30, 1), (16 * MIB, 0)])
def test_a_pool_that_memory_keeps_below_the_shard_warns_once(tmp_path, monkeypatch, cap, count):
    monkeypatch.setattr(pools, "free_bytes", lambda *_: 32 * MIB)
    state = {"weights": torch.ones(16 * MIB)}
    with warned() as messages:
        shardkeep.save(state, tmp_path / "one")  # It blocks in any case.
        with shardkeep.Checkpointer(tmp_path / "run", staging_bytes=cap) as checkpointer:
            checkpointer.save(2, state)
            checkpointer.save(3, state)
    assert len(messages) == count


def test_batching_small_tensors_leaves_the_bytes_as_they_are():
    parts = [torch.randn(3), torch.randn(5, 7).T, b"abc", torch.ones(100_000), torch.ones(1).bool()]
    raw = [part if isinstance(part, bytes) else part.numpy().tobytes() for part in parts]
    batches = list(copy_chunks.batched([[part] for part in parts], "cpu"))
    joined = b"".join(b if isinstance(b, bytes) else b.numpy().tobytes() for b in batches)
    assert joined == b"".join(data + bytes(-len(data) % 16) for data in raw)
    assert len(batches[0]) == 16 + 144


@pytest.mark.parametrize("staging_bytes", [4096, 70_000, 2 * MIB, None])
@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("cores", [1, 64])
def test_what_is_stored_is_the_state_when_save_returned(
    tmp_path, monkeypatch, staging_bytes, remote, cores
):
    monkeypatch.setattr(pools, "_cores", lambda: cores)
    monkeypatch.setattr("os.cpu_count", lambda: cores)
    root = f"memory://{uuid.uuid4()}" if remote else tmp_path
    state = {
        "long": torch.randn(700_001 if staging_bytes != 4096 else 7001),
        "turned": torch.randn(31, 17, 53, dtype=torch.float64).permute(2, 0, 1),
        "odd": torch.arange(13, dtype=torch.uint8),
        "text": "x" * 10_000,
    }
    expected = {key: it.clone() for key, it in state.items() if key != "text"}
    with shardkeep.Checkpointer(root, staging_bytes=staging_bytes) as checkpointer:
        checkpointer.save(1, state)
        for key in expected:
            state[key].zero_()
    loaded = shardkeep.load(root)
    assert loaded.pop("text") == "x" * 10_000
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0)


def test_close_frees_the_pool_without_waiting_for_the_collector(tmp_path, monkeypatch):
    made, make = [], pools.Buffer
    monkeypatch.setattr(pools, "Buffer", lambda n, **_: made.append(weakref.ref(b := make(n))) or b)
    gc.disable()
    try:
        with shardkeep.Checkpointer(tmp_path / "new") as checkpointer:
            checkpointer.save(1, {"weights": torch.ones(1000)})
        assert [buffer() for buffer in made] == [None]
    finally:
        gc.enable()


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
@pytest.mark.parametrize("spare", [300, 150])
def test_the_pool_shrinks_to_the_address_space_that_is_left(tmp_path, spare):
    def job(rank):
        state = {"weights": torch.arange(100 * MIB, dtype=torch.int32)}
        with warned(), shardkeep.Checkpointer(tmp_path) as checkpointer:
            # By luck of alignment, glibc may give a thread's own heap the last 64 MiB. The save
            # then fails for want of a thread, and says so.
            ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)
            used = needs.module("psutil").Process().memory_info().vms
            resource.setrlimit(resource.RLIMIT_AS, (used + spare * MIB, resource.RLIM_INFINITY))
            checkpointer.save(1, state)
            state["weights"].zero_()
            checkpointer.resume(state)
        resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
        return torch.equal(state["weights"], torch.arange(100 * MIB, dtype=torch.int32))

    import resource

    with Group(1) as group:
        assert group.run(job) == [True]


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
@pytest.mark.parametrize("spare", [4, 32, 64, 90])
def test_with_hardly_any_address_space_a_save_works_or_names_the_limit(tmp_path, spare):
    def job(rank):
        state = {"weights": torch.arange(8 * MIB, dtype=torch.int32)}
        used = needs.module("psutil").Process().memory_info().vms
        resource.setrlimit(resource.RLIMIT_AS, (used + spare * MIB, resource.RLIM_INFINITY))
        result = outcome(shardkeep.save, state, tmp_path)
        resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
        if isinstance(result, Exception):
            return "`ulimit -v`" in str(result) or str(result)
        return torch.equal(shardkeep.load(tmp_path)["weights"], state["weights"])

    import resource

    with Group(1) as group:
        assert group.run(job) == [True]


@pytest.mark.parametrize("most", [MIB, 0])
def test_a_pool_that_the_system_refuses_shrinks_or_says_why(tmp_path, monkeypatch, most):
    make, state = pools.Buffer, {"weights": torch.randn(3 * MIB)}
    monkeypatch.setattr(
        pools, "Buffer", lambda n, **_: make(n) if n <= most else refuse(errno.ENOMEM)
    )
    result = outcome(shardkeep.save, state, tmp_path)
    if most:
        assert torch.equal(shardkeep.load(tmp_path)["weights"], state["weights"])
    else:
        assert "no memory to copy" in str(result) and shardkeep.checkpoints(tmp_path) == []
