"""Saves that meet a bad link, a full node, or a root that is down."""

import errno
import os
import re
import threading

import pytest

import shardkeep
from shardkeep.coordinator.comm.peer_links import PeerLinks
from tests.support import faults
from tests.support.nodes import kinds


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


def test_a_job_whose_root_is_emptied_fills_it_again(site):
    def body(me):
        first = me.save(1, True).result().path.rpartition("/")[2]
        me.checkpointer.wait()
        if me.rank == 0:
            site.objects.clear()
        return next(step for step in range(2, 9999) if me.save(step).result().parent != first)

    (step, _) = site.job("ab", body, crashes=True, timeout=4)
    assert site.in_root() and site.resumed("ab") == (1, step)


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
    assert 5 * 6 * 2000 <= needs <= 5 * 7 * 2000 + 100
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


def test_a_superseded_job_does_not_promise_that_a_resume_takes_its_step(site, caplog):
    def old(me):
        me.save(1, True).result(), me.save(2).result()
        site.start("a", lambda new: (new.resume(), new.save(3, True).result()))

    assert isinstance(site.job("a", old)[0], shardkeep.SupersededError)
    assert not site.files("a") and "unless the later job has saved" in caplog.text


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
