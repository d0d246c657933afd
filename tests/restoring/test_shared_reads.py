"""Replicas are read from the storage once, and the ranks share what they have read."""

import logging
import os
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import shardkeep
from harness.ranks import Group
from shardkeep.common.deadline import Deadline
from shardkeep.coordinator.comm import peer_links
from shardkeep.coordinator.comm.channel import Channel
from shardkeep.restoring import routes, shared_reads
from shardkeep.shard_io.storage.paths import locate
from tests.support import faults
from tests.support.faults import Objects

ELEMENTS = 3 << 20


@pytest.fixture(autouse=True)
def small_reads_are_shared(monkeypatch):
    monkeypatch.setattr(shared_reads, "LEAST_BYTES", 1 << 20)


def weights(step):
    return torch.arange(ELEMENTS, dtype=torch.int32) * 3 + step


class Store:
    """Holds steps 1 and 2 of a state that two ranks have saved, and counts the bytes read."""

    def __init__(self):
        def save(rank, group):
            with shardkeep.Checkpointer("run", filesystem=self.client, process_group=group) as it:
                for step in (1, 2):
                    it.save(step, {"parts": list(weights(step).chunk(6))})

        self.objects, self.reads = {}, []
        self.client = Objects(self.objects, self._count)
        faults.in_threads(2, save)
        self.reads.clear()

    def _count(self, verb, path, act):
        result = act()
        self.reads.append(len(result) if verb == "get" else 0)
        return result

    def restore(self, size, **given):
        """The step that each rank has got exactly."""

        def restore(rank, group):
            state = {"parts": [part.clone() for part in weights(0).chunk(6)]}
            options = {"filesystem": self.client, "process_group": group, "timeout": 8}
            step = shardkeep.restore("run", state, **options, **given).step
            assert torch.equal(torch.cat(state["parts"]), weights(step))
            return step

        return faults.in_threads(size, restore)


@pytest.mark.parametrize("size", [2, 5])
def test_the_job_reads_each_byte_once(size):
    store = Store()
    assert store.restore(size) == [2] * size
    assert 4 * ELEMENTS <= sum(store.reads) < 1.01 * 4 * ELEMENTS


def test_without_share_reads_each_rank_reads_for_itself_and_makes_no_link(monkeypatch):
    def resume(rank, group):
        options = {"filesystem": store.client, "process_group": group, "share_reads": rank != 1}
        with shardkeep.Checkpointer("run", **options) as checkpointer:
            return checkpointer.resume({"parts": list(weights(0).chunk(6))}).step

    store = Store()
    monkeypatch.setattr(peer_links.PeerLinks, "_pair", None)
    assert store.restore(3, share_reads=False) == faults.in_threads(3, resume) == [2] * 3
    assert sum(store.reads) >= 6 * 4 * ELEMENTS
    with pytest.raises(shardkeep.UsageError, match="share_reads"):
        store.restore(2, share_reads="no")


def test_large_bytes_are_read_about_once_too():
    def save(rank, group):
        shardkeep.save({"blobs": blobs}, "bytes", filesystem=store.client, process_group=group)

    def restore(rank, group):
        state = {"blobs": [b""] * 3}
        shardkeep.restore("bytes", state, filesystem=store.client, process_group=group)
        return state["blobs"] == blobs

    store, blobs = Store(), [os.urandom(10 << 20) for _ in range(3)]
    faults.in_threads(1, save)
    assert all(faults.in_threads(3, restore)) and sum(store.reads) < 1.15 * (30 << 20)


def test_each_replica_of_a_sharded_state_shares_only_its_own_part():
    def half(rank, step):
        part = weights(step).chunk(2)[rank % 2].clone()
        return {"w": shardkeep.Sharded(part, (ELEMENTS,), (rank % 2 * ELEMENTS // 2,))}

    def job(rank, group):
        options = {"filesystem": store.client, "process_group": group}
        shardkeep.save(half(rank, 1), "hybrid", **options)
        shardkeep.restore("hybrid", state := half(rank, 0), **options)
        return torch.equal(state["w"].local, half(rank, 1)["w"].local)

    store = Store()
    assert all(faults.in_threads(4, job)) and sum(store.reads) < 1.1 * 4 * ELEMENTS


def test_damage_that_one_rank_reads_for_all_makes_all_fall_back():
    store = Store()
    name = next(it for it in store.objects if "00002" in it and "rank-00001-0" in it)
    store.objects[name] = b"x" + bytes(store.objects[name])[1:]
    with pytest.warns(shardkeep.CheckpointWarning, match="Fell back to step 1.*checksum"):
        assert store.restore(3) == [1] * 3


def test_a_block_that_is_spoiled_between_ranks_never_reaches_the_state(monkeypatch):
    def spoil(self, peer, buffer, tag):
        has_worked = receive(self, peer, buffer, tag)
        buffer[5] ^= 1
        return has_worked

    receive, store = peer_links.PeerLinks.receive, Store()
    monkeypatch.setattr(peer_links.PeerLinks, "receive", spoil)
    assert store.restore(3) == [2] * 3


def test_ranks_that_cannot_reach_each_other_read_for_themselves(monkeypatch, caplog):
    store = Store()
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "no-such-interface")
    with caplog.at_level(logging.WARNING):
        assert store.restore(3) == [2] * 3
    assert "Each rank reads the root for itself" in caplog.text


def test_a_connection_that_never_answers_is_not_blamed_on_the_store(monkeypatch, caplog):
    store, given_up = Store(), threading.Event()
    monkeypatch.setattr(peer_links.PeerLinks, "_pair", lambda *_: given_up.wait(60))
    try:
        assert store.restore(2) == [2] * 2
    finally:
        given_up.set()
    assert "failed: no connection could be made" in caplog.text


def test_a_rank_that_dies_while_it_shares_is_an_error_on_the_others(tmp_path):
    def restore(rank):
        shared_reads.is_networked, shared_reads.LEAST_BYTES = lambda path: True, 1 << 20
        if rank == 1:
            peer_links.PeerLinks.send = lambda *_: os._exit(1)
        return type(faults.outcome(shardkeep.restore, tmp_path, {"w": weights(0)}, timeout=3))

    shardkeep.save({"w": weights(1)}, tmp_path)
    with Group(3) as group:
        kinds = group.run(restore, dead=[1], timeout=60)
    assert kinds[0] is kinds[2] is shardkeep.RankLostError


def test_ranks_on_one_machine_read_its_own_disk_for_themselves(tmp_path):
    channel, disk, nbytes = Channel(0, 1, Deadline()), locate(tmp_path), 1 << 30
    channel.size = channel.ranks_on_host = 4
    store = locate("run", filesystem=Objects({}))
    assert not shared_reads.is_worthwhile(channel, disk, nbytes) and shared_reads.is_worthwhile(
        channel, store, nbytes
    )
    channel.ranks_on_host = 2
    assert shared_reads.is_worthwhile(channel, disk, nbytes) and not shared_reads.is_worthwhile(
        channel, store, 1000
    )


@given(st.data())
def test_every_range_reaches_all_that_want_it_from_one_reader(data):
    size = data.draw(st.integers(2, 20))
    node_of = data.draw(st.lists(st.integers(0, 3), min_size=size, max_size=size))
    holders = data.draw(
        st.lists(st.sets(st.sampled_from(node_of), max_size=2), min_size=2, max_size=2)
    )
    some = st.sets(st.builds(routes.Range, st.integers(0, 1), st.integers(0, 2), st.just(9)))
    wanted = data.draw(st.lists(some, min_size=size, max_size=size))
    holdings = routes.Holdings(node_of, [sorted(nodes) for nodes in holders])
    wants = [routes.wants_of((it, ()) for it in sorted(ranges)) for ranges in wanted]
    wants = [wants[wants.index(it)] for it in wants]  # Equal ones are one object.
    plans = routes.plan(wants, holdings, data.draw(st.integers(0, 2)))
    parts = [{it.range: it for it in routes.parts_of(*own)} for own in enumerate(plans)]
    for it in set().union(*wanted):
        wanters = {rank for rank in range(size) if it in wanted[rank]}
        readers = [r for r in range(size) if it in parts[r] and parts[r][it].parent is None]
        if not readers:
            at_home = {node_of[rank] for rank in wanters} <= holders[it.file]
            assert at_home or (len(wanters) == 1 and not holders[it.file])
            continue
        (reader,) = reached = readers
        assert parts[reader][it].source == (node_of[reader] if holders[it.file] else routes.ROOT)
        for rank in reached:
            assert len(parts[rank][it].children) <= np.log2(size) + 1
            assert all(parts[child][it].parent == rank for child in parts[rank][it].children)
            reached += parts[rank][it].children
        assert sorted(reached) == sorted(wanters | {reader})
