"""The Store's bytes grow no faster than the ranks do."""

import threading

import numpy as np
import pytest
import torch

import shardkeep
from shardkeep.coordinator.comm import endpoint, heartbeats, leader, store_client
from shardkeep.coordinator.comm.peer_links import PeerLinks
from shardkeep.restoring import shared_reads
from tests.support import faults

WHOLE = torch.arange(1440 * 256.0).view(1440, 256)


def size_of(value):
    if isinstance(value, list | tuple):
        return sum(map(size_of, value))
    return len(value) if isinstance(value, bytes) else 0


class Counting:
    """Stands for a Store, and notes the bytes of the values that go in and come out."""

    def __init__(self, store, sizes):
        self.store, self._sizes = store, sizes

    def __getattr__(self, name):
        def request(*args):
            result = getattr(self.store, name)(*args)
            is_poll = name == "compare_set" and endpoint.REPORTS in args[0]  # Those depend on time.
            self._sizes.append(0 if is_poll else size_of([args, result]))
            return result

        return request


def bytes_for_each_rank(sizes, folder, size, shards):
    """In a first save, a later one, a fast one and a resume."""

    def job(rank, group):
        def counted(call, *args, **options):
            together.wait()
            call(*args, **options)
            checkpointer.wait()
            together.wait()

        rows = len(WHOLE) // shards
        own = WHOLE[(first := rank % shards * rows) : first + rows]
        state = {"w": shardkeep.Sharded(own.clone(), WHOLE.shape, (first, 0)), "rank": rank}
        state["own"] = shardkeep.PerRank(torch.full([9], rank))
        options = {"filesystem": store, "process_group": group, "timeout": 3600}
        with shardkeep.Checkpointer(
            "run", local=folder / str(rank // 2), **options
        ) as checkpointer:
            counted(checkpointer.save, 1, state)
            counted(checkpointer.save, 2, state)
            counted(checkpointer.save, 3, state, durable=False)
        with shardkeep.Checkpointer("run", **options) as checkpointer:
            state["w"].local.zero_()
            counted(checkpointer.resume, state)
        assert torch.equal(state["w"].local, own)

    store, totals = faults.Objects({}), []
    together = threading.Barrier(size, lambda: totals.append(sum(sizes)), timeout=120)
    faults.in_threads(size, job)
    return np.diff(totals)[::2] / size


@pytest.mark.parametrize("is_sharded", [False, True], ids=["DDP", "FSDP"])
def test_a_rank_costs_the_store_no_more_in_a_larger_job(tmp_path, monkeypatch, is_sharded):
    def pair(links, prefix, peer, store, real=PeerLinks._pair):
        return real(links, prefix, peer, store.store)

    sizes = []
    monkeypatch.setattr(store_client, "_cloned", lambda store: Counting(store.clone(), sizes))
    monkeypatch.setattr(PeerLinks, "_pair", pair)
    monkeypatch.setattr(heartbeats, "USUAL_INTERVAL", 3600)
    # So that a small job is treated as a large one is, and what grows is not hidden.
    monkeypatch.setattr(shared_reads, "LEAST_BYTES", 0)
    monkeypatch.setattr(endpoint, "_LEAST_COMPRESSED_BYTES", 1 << 30)
    monkeypatch.setattr(leader, "SHORT_BYTES", 300)
    monkeypatch.setattr(leader, "MOST_BYTES", 0)
    small, large = (
        bytes_for_each_rank(sizes, tmp_path / str(size), size, size if is_sharded else 1)
        for size in (6, 16)
    )
    assert (large <= 1.04 * small).all(), (small, large)
