"""Orders of events in which a fast tier could lose data or hang."""

import contextlib
import errno
import os
import signal
import threading
import time

import pytest
import torch

import shardkeep
from harness.ranks import Group
from shardkeep.common.threads import SerialExecutor
from shardkeep.coordinator.pruner import Pruner
from shardkeep.local_tier import inventory, root_watcher
from shardkeep.local_tier.select import NodeCandidates
from shardkeep.restoring.shared_reads import SharedReader
from shardkeep.shard_io.transfer import Transfer
from tests.support import faults
from tests.support.nodes import Crash, Rank, share_of, train, until

WHOLE = {"commit.msgpack", "manifest.msgpack", "rank-00000-0.shard", "rank-00001-0.shard"}


def once_settled(me, site, verb, part, gates):
    """Commit step 1 to the root, and then put a gate in the way of the root's requests."""
    me.save(1, True).result()
    me.checkpointer.wait()
    if me.rank == 0:
        gates.append(site.gate(verb, part))


def test_at_every_instant_each_node_has_the_last_acknowledged_save_or_a_newer_one(site):
    def newest_on(node):
        folders = {path.parent for path in site.files(node)}
        whole = (it for it in folders if {path.name for path in it.glob("*")} >= WHOLE)
        return max((int(it.name.split("-")[1]) for it in whole), default=0)

    def watch(name, path, act):
        with turn:
            told = max(acknowledged)
            result = act()
            margins.extend(newest_on(node) - told for node in "ab")
        time.sleep(0.002 * ("/b/" in path))  # Node a must not go ahead without b.
        return result

    def body(me):
        for step in range(1, 5):
            me.save(step).add_done_callback(lambda it: acknowledged.append(it.result().step))

    turn, acknowledged, margins = threading.Lock(), [0], []
    with faults.system_calls(watch):
        site.job("ab", body, crashes=True)
    assert max(acknowledged) == 4 and min(margins) == 0 and site.steps_on("a") == [4]


def test_a_record_that_reaches_one_node_only_costs_the_other_nothing(site):
    def refuse(name, path):
        return faults.commit_rename(name, path) and "/b/" in path and "step-00000003" in path

    with faults.system_calls(faults.failing(refuse)):
        errors = site.job("ab", lambda me: [me.save(step).result() for step in (1, 2, 3)])
    assert all(isinstance(error, shardkeep.StorageError) for error in errors)
    assert site.steps_on("a") == site.steps_on("b") == [2] and site.resumed("a") == (1, 2)


def test_later_saves_leave_the_files_that_a_flush_has_yet_to_read(site):
    def body(me):
        once_settled(me, site, "list", "writers", gates)
        durable = me.save(2, True)
        for step in range(3, 8):
            me.save(step).result()
        gates[0].opened.set()
        return durable.result().step

    gates = []
    assert site.job("ab", body) == [2, 2] and site.in_root() == [(1, 1), (1, 2), (1, 7)]


def test_clean_up_in_the_root_leaves_the_flush_in_flight(site, monkeypatch):
    def late_tidy(ledger, newest):
        if newest.step == 1:
            assert gate.reached.wait(30)
        tidy(ledger, newest)
        gate.opened.set()

    tidy, gate = Pruner.prune_after_commit, site.gate("put", "-2/manifest")
    monkeypatch.setattr(Pruner, "prune_after_commit", late_tidy)
    site.job("ab", lambda me: [me.save(step, step != 2).result() for step in (1, 2, 3)])
    assert gate.reached.is_set() and site.in_root() == [(1, 1), (1, 3)]


def test_a_flush_keeps_its_own_manifest_and_metrics_and_gets_the_right_parent(site):
    def body(me):
        once_settled(me, site, "list", "writers", gates)
        me.save(2, True, metrics={"loss": 2})
        other = share_of(3, me.rank, 2) | {"more": torch.ones(3)}
        me.checkpointer.save(3, other, durable=False, metrics={"loss": 3}).result()
        gates[0].opened.set()

    gates = []
    site.job("ab", body)
    assert site.in_root() == [(1, 1), (1, 2), (1, 3)]
    listed = shardkeep.checkpoints("run", filesystem=site.store)
    assert [it.metrics.get("loss") for it in listed] == [None, 2, 3]
    assert [it.parent for it in listed[1:]] == [it.path.rpartition("/")[2] for it in listed[:2]]
    assert ["more" in shardkeep.load("run", step=s, filesystem=site.store) for s in (2, 3)] == [
        0,
        1,
    ]


def test_fast_saves_do_not_hide_a_flush_that_has_stalled(site):
    def body(me):
        once_settled(me, site, "put", "rank-00001", gates)
        durable, give_up = me.save(2, True), time.monotonic() + 60
        for step in range(3, 1 << 30):
            assert time.monotonic() < give_up
            if isinstance(error := faults.outcome(me.save, step), Exception):
                return step, str(error), error is durable.exception()

    gates = []
    first, second = site.job("ab", body, crashes=True, timeout=2)
    gates[0].opened.set()
    assert first == second and first[0] > 4 and "No progress" in first[1] and first[2]


def test_fast_saves_do_not_hide_a_rank_that_is_stuck_in_a_flush(site, monkeypatch):
    def stuck(self):
        assert 1 not in self._shards or "step-00000002" not in self._source.url or noticed.wait(90)
        return run(self)

    def body(me):
        me.save(1, True).result()
        me.save(2, True).add_done_callback(lambda _: noticed.set())
        give_up = time.monotonic() + 40
        for step in range(3, 1 << 30):
            assert time.monotonic() < give_up
            me.save(step)

    run, noticed = Transfer.run, threading.Event()
    monkeypatch.setattr(Transfer, "run", stuck)
    errors = site.job("ab", body, timeout=3)
    assert isinstance(errors[0], shardkeep.RankLostError) and site.in_root() == [(1, 1)]


def test_all_ranks_hear_of_a_failed_flush_at_the_same_call(site):
    def body(me):
        once_settled(me, site, "put", "rank-00001", gates)
        durable = me.save(2, True)
        if me.rank == 1:  # Its flush is thus still in flight when rank 0's has failed.
            durable.add_done_callback(lambda _: may_end.wait(30))
            site.through = faults.failing(lambda _, path: "manifest" in path, errno.EACCES)
            gates[0].opened.set()
        durable.exception()
        me.save(3).result()
        may_end.set()
        return next(s for s in range(4, 999) if isinstance(faults.outcome(me.save, s), OSError))

    gates, may_end = [], threading.Event()
    first, second = site.job("ab", body, crashes=True)
    assert first == second >= 4


class Zombie:
    """A job on nodes a and b that saves steps 1 and 2, and then those that it is told to."""

    def __init__(self, site):
        self._orders, self._turn, self.outcomes = [], threading.Barrier(3), []
        self._thread = threading.Thread(
            target=site.start, args=("ab", self._run), kwargs={"crashes": True}
        )
        self._thread.start()
        self.save(1, 2)

    def _run(self, me):
        while self._turn.wait(60) is not None and self._orders:
            for step in self._orders:
                outcome = faults.outcome(lambda step: me.save(step).result(), step)
                faults.outcome(me.checkpointer.wait)
                self.outcomes.append(type(outcome))
            self._turn.wait(60)

    def save(self, *steps):
        self._orders, self.outcomes = steps, []
        self._turn.wait(60)
        self._turn.wait(60) if steps else self._thread.join()
        return set(self.outcomes)


@pytest.mark.parametrize(
    ("owner", "name", "resumed"),
    [(NodeCandidates, "shared_reader", 5), (SharedReader, "serving", 2)],
)
def test_a_zombie_that_moves_on_during_a_resume_has_overtaken_it(
    site, monkeypatch, owner, name, resumed
):
    """Files that the ranks have not opened yet are gone. Those that they have stay as they were."""

    def overtaken(*arguments):
        if not moved and both.wait() == 0:
            moved.append(zombie.save(3, 4, 5))
        until(lambda: moved)
        return original(*arguments)

    zombie, original, both, moved = Zombie(site), getattr(owner, name), threading.Barrier(2), []
    monkeypatch.setattr(owner, name, overtaken)
    assert site.resumed("ab") == (1, resumed) and not site.warnings
    assert moved == [{shardkeep.Checkpoint}] and not zombie.save()


@pytest.mark.parametrize("nodes", ["ab", "cd"])
def test_a_zombie_is_stopped_and_takes_nothing_from_its_successor(site, nodes, monkeypatch):
    zombie = Zombie(site)
    site.crash_after(nodes, [3, 4])
    if nodes == "ab":  # The nodes tell it, though the root's listing is stale.
        site.through = lambda verb, path, act: act()[:1] if path == "run/writers" else act()
    else:  # The root answers only after the shards are on the nodes.
        monkeypatch.setattr(root_watcher, "_LONGEST_WAIT", 30)
        site.through = lambda verb, path, act: time.sleep(0.3) or act()
    assert zombie.save(3, 4, 5) == {shardkeep.SupersededError}
    site.through = lambda verb, path, act: act()
    zombie.save()
    assert site.resumed(nodes) == (2, 4) and not site.warnings


def test_a_zombie_whose_files_are_swept_blames_its_successor_though_the_root_is_slow(site):
    def old(me):
        once_settled(me, site, "list", "writers", gates)
        with faults.system_calls(in_write):
            future = me.save(2)
            assert in_write.reached.wait(60)
            plain = {"filesystem": faults.Objects(site.objects), "crashes": True}
            site.start("a", lambda new: (new.resume(), new.save(2).result()), **plain)
            in_write.opened.set()
            error = future.exception()
        gates[0].opened.set()
        return error

    gates, in_write = [], faults.Gate(faults.shard_sync)
    assert isinstance(site.job("a", old, crashes=True)[0], shardkeep.SupersededError)


def test_a_job_that_was_frozen_looks_at_the_claims_before_it_acknowledges(tmp_path):
    def zombie(rank, root, local):
        with shardkeep.Checkpointer(root, local=local / str(rank), timeout=4) as checkpointer:
            me = Rank(checkpointer, torch.distributed.group.WORLD, 1, 500)
            me.save(1, True).result()
            checkpointer.wait()
            torch.distributed.barrier()
            os.kill(os.getpid(), signal.SIGSTOP)
            return type(faults.outcome(lambda: me.save(2).result())), faults.outcome(
                checkpointer.wait
            )

    with Group(2) as group:
        group.start(zombie, tmp_path / "run", tmp_path)
        for process in group.processes:
            until(lambda pid=process.pid: ") T " in open(f"/proc/{pid}/stat").read())  # noqa: SIM115
        with pytest.warns(shardkeep.CheckpointWarning, match="Steps may be lost"):
            shardkeep.copy(tmp_path / "run", tmp_path / "run")
        for process in group.processes:
            os.kill(process.pid, signal.SIGCONT)
        assert [kind for kind, _ in group.results()] == [shardkeep.SupersededError] * 2


def test_a_restarted_job_makes_room_without_removing_what_it_resumed(site):
    def body(me):
        assert me.resume() == (1, 3)
        me.save(4).result()

    site.crash_after("ab", [1, 2, 3])
    site.files("a", "commit.msgpack")[0].unlink()
    leftover = site.files("b")[0].parent.with_name(site.files("b")[0].parent.name[:-1] + "3")
    leftover.mkdir()
    (leftover / "rank-00000-0.shard").write_bytes(b"of a save that the crash cut short")
    with faults.system_calls(faults.failing(faults.shard_sync, errno.ENOSPC)):
        site.job("ab", body)
    assert not leftover.exists() and not list(site.folder.glob("*/*/*/spare/*"))
    assert {it.name for it in site.files("a")} == WHOLE - {"commit.msgpack"}
    assert site.resumed("ab") == (1, 3)


def test_a_second_node_that_dies_before_the_next_fast_commit_leads_to_the_root_loudly(site):
    site.crash_after("abc", [1, 2, 3])
    site.wipe("a")
    assert site.resumed("dbc") == (1, 3)
    site.wipe("b")
    assert site.resumed("dec") == (1, 1)
    assert "step 3 was committed on the nodes, but no node" in site.warnings[0]


def test_a_rank_that_has_all_it_needs_goes_on_sending(site, monkeypatch):
    @contextlib.contextmanager
    def late(self):
        with serving(self):
            time.sleep(0.3 * self._channel.rank)
            yield

    site.crash_after("ab", [1, 2])
    serving = SharedReader.serving
    monkeypatch.setattr(SharedReader, "serving", late)
    assert site.resumed("bcd") == (1, 2)


def test_a_rank_that_dies_while_it_sends_is_an_error_and_no_hang(tmp_path):
    def job(rank, nodes, saves):
        if not saves and nodes[rank] == "b":
            inventory.OpenFiles.read = lambda *_: os._exit(1)
        options = {"local": tmp_path / nodes[rank], "timeout": 3}
        try:
            with shardkeep.Checkpointer(tmp_path / "run", **options) as checkpointer:
                me = Rank(checkpointer, torch.distributed.group.WORLD, 1, 500)
                [me.save(step).result() for step in (1, 2)] if saves else me.resume()
                raise KeyError
        except (KeyError, shardkeep.CheckpointError) as error:
            return type(error)

    with Group(2) as group:
        assert group.run(job, "ab", True) == [KeyError] * 2
        assert group.run(job, "cb", False, dead=[1], timeout=60)[0] is shardkeep.RankLostError


def test_close_keeps_the_files_after_a_flush_of_unknown_outcome(site):
    def lose_reply(verb, path):
        return verb == "put" and "step-00000002" in path and "commit" in path

    site.through = faults.failing(lose_reply, errno.EACCES)
    errors = site.job("ab", lambda me: [me.save(step) for step in (1, 2)])
    assert all(isinstance(error, shardkeep.OutcomeUnknownError) for error in errors)
    assert site.steps_on("a") == site.steps_on("b") == [2] and site.resumed("ab") == (1, 2)


def test_only_one_fast_save_waits_for_a_root_that_is_down(site, monkeypatch):
    def wait(executor, seconds, real=SerialExecutor.wait):
        waits.append(executor._name)
        return real(executor, seconds)

    def body(me):
        once_settled(me, site, None, "", gates)
        monkeypatch.setattr(SerialExecutor, "wait", wait)
        for step in range(2, 9):
            me.save(step).result()
        gates[0].opened.set()

    gates, waits = [], []
    assert site.job("a", body, crashes=True) == [None] and waits.count("shardkeep-claims") <= 1


@pytest.mark.parametrize("end", ["with", "except", "one rank alone"])
def test_a_job_that_ends_on_an_error_flushes_if_all_its_ranks_live(tmp_path, end):
    def job(rank, group):
        options = {"local": tmp_path / str(rank), "process_group": group}
        checkpointer = shardkeep.Checkpointer(tmp_path / "run", **options)
        train(checkpointer)
        if end == "with":
            with pytest.raises(Crash), checkpointer:
                raise Crash
        elif end == "except" or rank == 1:
            try:
                raise Crash
            except Crash:
                checkpointer.close()
        else:
            checkpointer.close()

    faults.in_threads(2, job)
    assert faults.steps_in(tmp_path / "run") == [1, 3]


@pytest.mark.parametrize("dead", [0, 1])
def test_a_job_that_ends_on_an_error_does_not_wait_for_a_dead_rank(tmp_path, dead):
    def job(rank):
        options = {"local": tmp_path / str(rank), "timeout": 3000}
        with pytest.raises(Crash), shardkeep.Checkpointer(tmp_path / "run", **options) as opened:
            train(opened)
            opened.wait()
            torch.distributed.barrier()
            if rank == dead:
                os._exit(1)
            raise Crash
        return "left"

    with Group(2) as group:
        assert group.run(job, dead=[dead], timeout=100)[1 - dead] == "left"
    assert faults.steps_in(tmp_path / "run") == [1] and list(tmp_path.glob("1/*/*/step-00000003*"))
