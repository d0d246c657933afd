"""Saves that meet a bad link, a full node, or a root that is down."""

import errno
import os
import re
import threading
import time

import pytest

import shardkeep
from shardkeep.coordinator.comm.peer_links import PeerLinks
from shardkeep.restoring.shared_reads import SharedReader
from tests.support import faults
from tests.support.nodes import kinds, until


def test_a_block_that_is_spoiled_on_its_way_to_the_partner_fails_the_save(site, monkeypatch):
    def spoiling(self, peer, buffer, tag):
        has_come = receive(self, peer, buffer, tag)
        buffer[-1] ^= len(buffer) > 10_000
        return has_come

    def body(me):
        me.resume()
        me.save(3)

    site.crash_after("ab", [1, 2])
    receive = PeerLinks.receive
    with monkeypatch.context() as patch:
        patch.setattr(PeerLinks, "receive", spoiling)
        errors = site.job("ab", body)
    assert all("fails its checksum" in str(it) for it in errors) and site.resumed("ab") == (1, 2)


def test_the_link_that_failed_first_is_named_and_not_those_that_it_took_along(site, monkeypatch):
    def pair(self, prefix, peer, store, real=PeerLinks._pair):
        is_cut = (self._channel.rank, peer) == (2, 1)
        return RuntimeError("no route") if is_cut else real(self, prefix, peer, store)

    monkeypatch.setattr(PeerLinks, "_pair", pair)
    errors = site.job("abc", lambda me: me.save(1).result(), timeout=4)
    assert all(re.search(r"between ranks 1 .*2 .*failed: no route", str(it)) for it in errors)


@pytest.mark.parametrize("part", ["", "step-"], ids=["all", "its checkpoints"])
def test_a_job_whose_root_is_emptied_acknowledges_only_what_resumes(site, part):
    def body(me, last):
        me.save(1, True).result()
        me.checkpointer.wait()
        if me.rank == 0:
            for key in [it for it in site.objects if part in it]:
                del site.objects[key]
        for step in range(2, last + 1):
            me.save(step).result()

    site.job("ab", lambda me: body(me, 2), crashes=True)
    assert not site.in_root() and site.resumed("ab") == (1, 2)
    site.objects.clear()
    site.job("ab", lambda me: body(me, 3), crashes=True)
    assert site.in_root() == [(3, 3)]


@pytest.mark.parametrize("file", [".shard", "commit"])
def test_a_root_that_is_emptied_in_a_flush_fails_that_save_and_no_later_one(site, file):
    def body(me):
        me.save(1, True).result()
        me.checkpointer.wait()
        durable = me.save(2, True)
        assert gate.reached.wait(60)
        if me.rank == 0:
            until(lambda: any("00002-" in key and ".shard" in key for key in site.objects.copy()))
            site.objects.clear()
        me.save(3).result()
        gate.opened.set()
        return isinstance(durable.exception(), shardkeep.CheckpointError)

    gate = faults.Gate(lambda verb, path: verb == "put" and "00002-" in path and file in path)
    site.through = gate
    assert site.job("ab", body, crashes=True, timeout=4) == [True] * 2
    assert site.resumed("ab") == (1, 3)


def test_without_local_a_root_that_is_emptied_in_a_commit_fails_that_save_too(site):
    def empty(verb, path, act):
        if verb == "put" and "commit" in path:
            site.objects.clear()
        return act()

    site.through = empty
    (error,) = site.job("a", lambda me: me.save(1, True).result(), local=None, timeout=1)
    assert isinstance(error, shardkeep.OutcomeUnknownError)


def test_fast_saves_go_on_while_the_root_is_down(site, caplog):
    def body(me):
        me.save(1, True).result()
        me.checkpointer.wait()
        if ready.wait() == 0:
            gates.append(site.gate(None, ""))
        step = 1
        while ready.wait() is not None and "has not answered" not in caplog.text:
            ready.wait()
            me.save(step := step + 1).result()
        gates[0].opened.set()
        return step

    ready, gates = threading.Barrier(2), []
    (step, _) = site.job("ab", body, timeout=2)
    assert len(site.warnings) == 1 and site.in_root() == [(1, 1), (1, step)]


def test_max_failures_lets_flushes_fail_and_be_skipped(site):
    def body(me):
        me.save(1, True).result()
        me.checkpointer.wait()
        if ready.wait() == 0:
            gates.append(site.gate("put", ".shard"))
        ready.wait()
        stuck, skipped = me.save(2, True), me.save(3, True)
        me.save(4).result()
        ready.wait()
        site.through = faults.failing(lambda verb, path: "00002" in path, errno.EACCES)
        gates[0].opened.set()
        return str(skipped.exception()), type(stuck.exception())

    ready, gates = threading.Barrier(2), []
    ((skipped, stuck), _) = site.job("ab", body, max_failures=1)
    assert "Step 3 is saved only on the nodes" in skipped and issubclass(stuck, OSError)
    assert site.in_root() == [(1, 1), (1, 4)]


def test_a_flush_that_nobody_asked_for_only_warns_and_is_made_up_for(site):
    def body(me):
        for step in (1, 2, 3):
            me.save(step).result()
            me.checkpointer.wait()

    site.through = faults.failing(
        lambda verb, path: verb == "put" and "00001-1" in path[:20], errno.EACCES
    )
    assert site.job("ab", body, crashes=True) == [None] * 2
    assert site.in_root() == [(1, 2)] and "could not be flushed" in site.warnings[0]


def full(node, pattern):
    def matches(name, path):
        return name == "pwrite" and f"/{node}/" in path and pattern in path

    return faults.system_calls(faults.failing(matches, errno.ENOSPC))


@pytest.mark.parametrize("pattern", ["rank-00001", "rank-00000", "commit"])
def test_a_full_node_is_an_error_on_every_rank_and_loses_nothing(site, pattern):
    def body(me):
        me.resume()
        me.save(3)

    site.crash_after("ab", [1, 2])
    with full("b", pattern):
        errors = site.job("ab", body, crashes=False)
    assert kinds(errors) == {shardkeep.StorageError} and len(set(map(str, errors))) == 1
    assert errors[0].errno == errno.ENOSPC and f"({site.folder / 'b'} on" in str(errors[0])
    needs = int(str(errors[0]).partition("needs ")[2].split()[0].replace(",", ""))
    assert 6 * 6 * 2000 <= needs <= 6 * 7 * 2000 + 100
    assert site.resumed("ab") == (1, 2)


def test_a_durable_save_reaches_the_root_without_its_second_copy(site, caplog):
    def body(me):
        me.resume()
        return me.save(3, True).result().step

    site.crash_after("ab", [1, 2])
    with full("b", "rank-00000"), caplog.at_level("INFO", "shardkeep"):
        assert site.job("ab", body, crashes=True) == [3, 3]
    wrote, committed = (line for line in caplog.messages if "step 3 to" in line)
    assert wrote.startswith("Wrote") and "without a second copy" in wrote
    assert committed.startswith("Committed") and "durable after" in committed
    assert "has no second copy" in site.warnings[0] and site.steps_on("a") == [2]
    assert site.in_root()[-1] == site.resumed("ab") == (2, 3)


def test_a_node_that_is_emptied_during_a_save_fails_that_save_alone(site):
    def wipe_once(name, path, act):
        if faults.commit_rename(name, path) and "/b/" in path and "step-00000002" in path:
            site.files("b", "rank-00000*")[-1].unlink()
        return act()

    def body(me):
        return [faults.outcome(me.save(step).result) for step in (1, 2, 3)]

    with faults.system_calls(wipe_once):
        ((_, error, last), _) = site.job("ab", body, crashes=True, max_failures=1)
    assert "Something has removed" in str(error) and last.step == 3


@pytest.mark.parametrize("who", ["the job that saved", "the next job"])
def test_a_flush_takes_the_partners_copy_of_a_shard_with_a_bad_sector(site, who, monkeypatch):
    def preadv(descriptor, *rest, real=os.preadv):
        if os.fstat(descriptor).st_ino in bad:
            failed_reads.append(descriptor)
            faults.refuse()
        return real(descriptor, *rest)

    def save(me):
        for step in (1, 2, 3):
            me.save(step).result()
        if me.rank == 0:
            bad.append(site.files("a", "rank-00000-0.shard")[-1].stat().st_ino)

    bad, failed_reads = [], []
    monkeypatch.setattr(os, "preadv", preadv)
    assert site.job("ab", save, crashes=who == "the next job", timeout=6) == [None] * 2
    heard = site.warnings
    assert site.job("ab", lambda me: me.resume(), timeout=6) == [(1, 3)] * 2 and failed_reads
    assert any("the flush takes the partner's" in it for it in (*heard, *site.warnings))
    assert site.in_root() == [(1, 1), (1, 3)]


@pytest.mark.parametrize("does", ["resume", "forget to resume", "run elsewhere"])
def test_a_superseded_job_fails_at_close_only_if_its_step_is_left_behind(site, caplog, does):
    def new(me):
        assert does == "forget to resume" or me.resume()
        me.save(3, True).result()

    def old(me):
        me.save(1, True).result(), me.save(2).result()
        assert site.start("b" if does == "run elsewhere" else "a", new) == [None]

    (result,) = site.job("a", old)
    if does == "run elsewhere":
        assert isinstance(result, shardkeep.SupersededError)
        assert "unless the later job has saved" in caplog.text
    else:
        assert result is None and 2 in site.steps_on("a")  # The old job had it open.
        site.job("a", lambda me: (me.resume(), me.save(4)))
        assert not site.files("a")


def test_the_nodes_are_not_emptied_for_a_flush_that_the_root_has_spoiled(site):
    def spoil(verb, path, act):
        result = act()
        if verb == "put" and "00002-" in path and ".shard" in path:
            site.objects[path] = bytes(site.objects[path])[::-1]
        return result

    site.through = spoil
    errors = site.job("ab", lambda me: [me.save(step) for step in (1, 2)])
    assert all("does not read back" in str(it) for it in errors)
    site.through = lambda verb, path, act: act()
    assert site.job("ab", lambda me: me.resume()) == [(1, 2)] * 2 and not site.steps_on("a")
    assert site.resumed("cd") == (1, 2) and not site.warnings


def test_a_flush_takes_the_partners_copy_after_later_fast_saves(site):
    def body(me):
        me.save(1, True).result()
        me.checkpointer.wait()
        if me.rank == 0:
            gates.append(site.gate("list", "writers"))
        durable = me.save(2, True)
        for step in (3, 4, 5):
            me.save(step).result()
        if me.rank == 0:
            faults.flip(site.files("a", "rank-00000-0.shard")[0])
            gates[0].opened.set()
        return durable.result().step

    gates = []
    assert site.job("ab", body) == [2, 2] and site.in_root() == [(1, 1), (1, 2), (1, 5)]
    assert any("the flush takes the partner's" in it for it in site.warnings)


@pytest.fixture
def hanging(monkeypatch):
    """`hanging(*files)`: reads of their data hang, and at the test's end return nonsense."""

    def preadv(descriptor, buffers, offset, *rest, real=os.preadv):
        if os.fstat(descriptor).st_ino in inodes and len(buffers[0]) > 5000:
            hang.returns.wait(120)
            buffers[0][:] = bytes(len(buffers[0]))
            return len(buffers[0])
        return real(descriptor, buffers, offset, *rest)

    def hang(*files):
        inodes.update(file.stat().st_ino for file in files)

    inodes, hang.returns = set(), threading.Event()
    monkeypatch.setattr(os, "preadv", preadv)
    yield hang
    hang.returns.set()


@pytest.mark.parametrize("nodes", ["ab", "cab"])
def test_a_resume_takes_the_partners_copy_if_a_read_hangs(site, hanging, nodes, monkeypatch):
    def late(reader, *arguments, real=SharedReader._receive_and_forward):
        """The read that hung returns between the check of the partner's bytes and their use."""
        is_intact = real(reader, *arguments)
        if is_intact and reader._node_reads.is_abandoned:
            hanging.returns.set()
            time.sleep(0.1)
        return is_intact

    site.crash_after("ab", [1, 2])
    hanging(*site.files("a", "rank-00000-0.shard"))
    monkeypatch.setattr(SharedReader, "_receive_and_forward", late)
    assert site.job(nodes, lambda me: me.resume(), crashes=True, timeout=6) == [(1, 2)] * len(nodes)
    assert "a read of its copy hangs" in site.warnings[0]


def test_reads_that_hang_on_both_nodes_lead_to_no_older_step(site, hanging):
    site.crash_after("ab", [1, 2])
    hanging(*site.files("a", "rank-00000-0.shard"), *site.files("b", "rank-00000-0.shard"))
    errors = site.job("ab", lambda me: me.resume(), crashes=True, timeout=6)
    assert kinds(errors) == {shardkeep.StorageError} and "hangs" in str(errors[0])


def test_a_flush_takes_the_partners_copy_if_a_read_hangs(site, hanging):
    def save(me):
        for step in (1, 2, 3):
            me.save(step).result()
        if me.rank == 0:
            hanging(site.files("a", "rank-00000-0.shard")[-1])

    assert site.job("ab", save, timeout=3) == [None] * 2
    hanging.returns.set()
    assert "the flush takes the partner's" in site.warnings[0] and site.in_root()[-1] == (1, 3)


def test_opening_on_a_mount_whose_server_is_down_ends_at_the_timeout(tmp_path, monkeypatch):
    def lstat(path, *rest, real=os.lstat, **options):
        if str(path) == str(tmp_path / "dead"):
            assert server_is_back.wait(30)
        return real(path, *rest, **options)

    server_is_back = threading.Event()
    monkeypatch.setattr(os, "lstat", lstat)
    try:
        with pytest.raises(shardkeep.StorageError, match="No progress"):
            shardkeep.Checkpointer(tmp_path / "dead", local=tmp_path / "local", timeout=0.3)
    finally:
        server_is_back.set()
