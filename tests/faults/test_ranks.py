"""Real ranks that fail, die, stall or never make the call."""

import contextlib
import ctypes
import errno
import os
import signal
import socket
import stat
import threading
import time
import warnings

import pytest
import torch
import torch.distributed as dist

import shardkeep
from harness import loopback
from harness.ranks import Group
from shardkeep import Checkpointer, OutcomeUnknownError, RankLostError, StorageError
from shardkeep.coordinator.comm import connections, heartbeats
from shardkeep.launch.preemption import Preemption
from shardkeep.shard_io.write.pool import StagingPool
from tests.support import faults
from tests.support.faults import attempts_in, blank, outcome, restored, state_of, steps_in, which

RANK_1 = f"rank 1 (on {socket.gethostname()})"
TIMEOUT = 3


def impatient(root, **options):
    dist.barrier()
    with faults.group_timeout(TIMEOUT):
        return Checkpointer(root, timeout=TIMEOUT, **options)


def save_and_wait(checkpointer, step, state=None):
    def both():
        future = checkpointer.save(step, state or state_of(step))
        checkpointer.wait()
        return future.result().step

    return outcome(both)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def dying(matches, *, after=False):
    def through(name, path, act):
        if not matches(name, path):
            return act()
        return die(after and act())

    return through


@pytest.mark.parametrize("number", [errno.EACCES, errno.ENOSPC, errno.EIO])
@pytest.mark.parametrize("call", ["open", "pwrite", "fsync", "close", "replace"])
def test_a_storage_error_on_one_rank_reaches_all_and_the_next_save_works(
    ranks, tmp_path, call, number
):
    def job(rank):
        def through(name, path, act):
            if rank == 1 and name == call and ".shard" in path:
                if name == "close":
                    act()
                faults.refuse(number)
            return act()

        with Checkpointer(tmp_path) as checkpointer:
            with faults.system_calls(through):
                failure = save_and_wait(checkpointer, 1)
            dist.barrier()
            left = attempts_in(tmp_path)
            dist.barrier()
            return failure, left, save_and_wait(checkpointer, 2)

    for failure, left, step in ranks.run(2, job):
        assert isinstance(failure, StorageError) and failure.errno == number
        assert RANK_1 in str(failure) and "rank-00001-0.shard" in str(failure)
        assert (left, step) == ([], 2)
    assert restored(tmp_path) == (1, 2)


def test_an_error_in_state_dict_or_another_step_is_named_on_every_rank(ranks, tmp_path):
    def job(rank):
        class Loader:
            def state_dict(self):
                return {"position": 1 // (1 - rank)}

            def load_state_dict(self, state):
                pass

        with Checkpointer(tmp_path) as checkpointer:
            raised = save_and_wait(checkpointer, 1, {"loader": Loader()})
            disagreed = save_and_wait(checkpointer, 5 + rank)
            other_call = (
                outcome(checkpointer.resume, blank()) if rank else save_and_wait(checkpointer, 7)
            )
            written = os.listdir(tmp_path)
            dist.barrier()
            return raised, disagreed, other_call, written, save_and_wait(checkpointer, 8)

    for raised, disagreed, other_call, written, step in ranks.run(2, job):
        assert RANK_1 in str(raised) and "ZeroDivisionError" in str(raised)
        assert "rank 1 passed 6" in str(disagreed)
        assert isinstance(other_call, shardkeep.UsageError) and RANK_1 in str(other_call)
        assert (written, step) == ([], 8)


@pytest.mark.parametrize("how", ["skips", "leaves", "dies", "is stopped"])
def test_a_rank_that_does_not_come_is_named_and_nothing_commits(tmp_path, how):
    def job(rank):
        checkpointer = impatient(tmp_path)
        if rank == 1:
            acts = {"leaves": checkpointer.close, "dies": die, "skips": lambda: None}
            return acts.get(how, lambda: os.kill(os.getpid(), signal.SIGSTOP))()
        first = save_and_wait(checkpointer, 1)
        second = save_and_wait(checkpointer, 2)
        if rank == 0:
            checkpointer.close()
        return first, second

    with Group(3) as group:
        results = group.run(job, dead=[1])
    for first, second in results[::2]:
        assert isinstance(first, RankLostError) and RANK_1 in str(first)
        assert isinstance(second, RankLostError)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("late", [0, 1])
def test_a_live_rank_is_waited_for_as_long_as_its_group_would_wait(ranks, tmp_path, late):
    def job(rank):
        def evaluate():
            time.sleep((TIMEOUT + 2) * (rank == late))

        evaluate()
        with Checkpointer(tmp_path, timeout=TIMEOUT) as checkpointer:
            evaluate()
            return save_and_wait(checkpointer, 1)

    assert ranks.run(2, job) == [1, 1]


@pytest.mark.parametrize("how", ["dies", "is stopped", "is stuck in the call"])
def test_the_groups_long_timeout_is_not_spent_on_a_rank_without_a_sign_of_life(tmp_path, how):
    class Stuck:
        def state_dict(self):
            time.sleep(3600 * dist.get_rank())
            return {}

        def load_state_dict(self, state):
            pass

    def job(rank):
        with faults.group_timeout(3600):
            checkpointer = Checkpointer(tmp_path, timeout=TIMEOUT)
        if rank and how != "is stuck in the call":
            os.kill(os.getpid(), signal.SIGKILL if how == "dies" else signal.SIGSTOP)
        return save_and_wait(checkpointer, 1, {"stuck": Stuck()})

    with Group(2) as group:
        error, _ = group.run(job, dead=[1], timeout=60)
    assert isinstance(error, RankLostError) and f"{RANK_1} for {TIMEOUT} s" in str(error)


@pytest.mark.parametrize("dead", [0, 3])
def test_a_job_that_is_leaving_does_not_wait_for_a_rank_whose_link_has_closed(tmp_path, dead):
    def job(rank):
        heartbeats.TIMEOUT_WHEN_LEAVING = 3600
        checkpointer = Checkpointer(tmp_path / "run", local=tmp_path / str(rank // 2), timeout=3600)
        checkpointer.save(1, own(rank)).result()
        all_training, word = threading.Event(), torch.zeros(1)
        killing = dying(lambda *it: rank == dead and faults.shard_sync(*it) and all_training.wait())
        with pytest.raises(RuntimeError), faults.system_calls(killing), checkpointer:
            future = checkpointer.save(2, own(rank), durable=False)
            if rank == dead:
                [dist.recv(word, other) for other in range(4) if other != dead]
                all_training.set()
                time.sleep(3600)
            dist.send(word, dead)
            dist.recv(word, dead)  # It fails, as a collective would, when that rank dies.
        return future.exception()

    def own(rank):
        return {"own": shardkeep.PerRank(torch.ones(9) * rank)}

    with Group(4) as group:
        errors = group.run(job, dead=[dead], timeout=100)
    assert all(isinstance(errors[rank], RankLostError) for rank in range(4) if rank != dead)


def test_a_rank_has_three_connections_to_the_store_whatever_the_options(ranks, tmp_path):
    def connections_to(port):
        """Their local addresses. Other threads open and close descriptors meanwhile."""
        found = set()
        for number in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                if stat.S_ISSOCK(os.fstat(number).st_mode):
                    with socket.socket(fileno=os.dup(number)) as it:
                        if it.getpeername()[1:2] == (port,):
                            found.add(it.getsockname())
        return found

    class Probe:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            self.connections = connections_to(self.port)

    def job(rank):
        probe, store = Probe(), dist.group.WORLD.get_group_store()
        while not isinstance(store, dist.TCPStore):
            store = store.underlying_store
        probe.port, state = store.port, {"probe": probe, "w": torch.ones(5 << 20)}
        before = connections_to(probe.port)
        options = {"local": tmp_path / str(rank), "max_failures": 1}
        with Checkpointer(tmp_path / "run", **options) as it, Preemption(it, signals=()):
            it.save(1, state).result()
            it.resume(state)
        return len(probe.connections - before)

    assert ranks.run(3, job) == [3] * 3


def test_a_call_under_if_rank_0_is_explained(tmp_path):
    def job(rank):
        with faults.group_timeout(1):
            return None if rank else outcome(shardkeep.save, state_of(1), tmp_path, timeout=1)

    with Group(2) as group:
        error, _ = group.run(job)
    assert isinstance(error, RankLostError)
    assert "rank 1" in str(error) and "if rank == 0" in str(error)


def test_nothing_is_read_of_an_attempt_in_which_a_rank_died(tmp_path):
    def job(rank):
        with impatient(tmp_path) as checkpointer:
            save_and_wait(checkpointer, 1)
            with faults.system_calls(dying(lambda *call: rank and faults.shard_sync(*call))):
                return save_and_wait(checkpointer, 2)

    with Group(2) as group:
        error, _ = group.run(job, dead=[1])
    assert isinstance(error, RankLostError) and RANK_1 in str(error)
    assert restored(tmp_path) == (1, 1)
    faults.run_job(tmp_path, [2], job=2)
    assert restored(tmp_path) == (2, 2)
    assert len(attempts_in(tmp_path)) == 2


@pytest.mark.parametrize("committed", [False, True])
def test_a_rank_that_loses_the_coordinator_after_voting_deletes_nothing(tmp_path, committed):
    def job(rank):
        with (
            impatient(tmp_path) as checkpointer,
            faults.system_calls(dying(faults.commit_rename, after=committed)),
        ):
            return save_and_wait(checkpointer, 1)

    with Group(2) as group:
        _, error = group.run(job, dead=[0])
    assert isinstance(error, OutcomeUnknownError) and "rank 0" in str(error)
    assert len(list(tmp_path.glob("step-*/*.shard"))) == 2
    assert steps_in(tmp_path) == [1] * committed
    assert not committed or restored(tmp_path) == (1, 1)


def test_a_frozen_host_of_the_store_is_no_hang(tmp_path):
    def job(rank):
        with impatient(tmp_path) as checkpointer:
            save_and_wait(checkpointer, 1)
            dist.barrier()
            if rank == 0:
                os.kill(os.getpid(), signal.SIGSTOP)
            return save_and_wait(checkpointer, 2)

    with Group(2) as group:
        _, error = group.run(job, dead=[0], timeout=100)
    assert isinstance(error, RankLostError) and "rank 0" in str(error)


def test_a_stalled_disk_fails_one_save_and_a_slow_one_none(ranks, tmp_path):
    def job(rank):
        stall = faults.Gate(lambda *call: rank and faults.shard_sync(*call))
        writes = []

        def slow(name, path, act):
            if rank and name == "pwrite":
                writes.append(time.sleep(TIMEOUT / 6))
            return act()

        with impatient(tmp_path, staging_bytes=4096) as checkpointer:
            with faults.system_calls(stall):
                error = save_and_wait(checkpointer, 1)
            stall.opened.set()
            with faults.system_calls(slow):
                step = save_and_wait(checkpointer, 2, {"own": torch.full([8 * 1024], rank * 1.0)})
        return error, step, len(writes)

    results = ranks.run(2, job)
    for error, step, _ in results:
        assert isinstance(error, StorageError) and error.errno == errno.ETIMEDOUT
        assert RANK_1 in str(error) and step == 2
    assert results[1][2] >= 8 and steps_in(tmp_path) == [2]


def test_a_root_that_is_not_shared_fails_the_first_save_and_a_resume(ranks, tmp_path):
    def job(rank):
        before = os.getcwd()
        os.chdir(tmp_path / f"node{rank}")
        try:
            with impatient("new") as new, impatient("old") as old:
                return save_and_wait(new, 1), outcome(old.resume, blank())
        finally:
            os.chdir(before)

    faults.run_job(tmp_path / "node0/old", [1])
    (tmp_path / "node1").mkdir()
    for errors in ranks.run(2, job):
        assert all(isinstance(e, StorageError) and "is not shared" in str(e) for e in errors)
    assert not list(tmp_path.glob("*/new/step-*"))


def test_saves_at_every_step_do_not_entangle_with_collectives(ranks, tmp_path):
    def job(rank):
        total = torch.zeros(1)
        with Checkpointer(tmp_path, keep_last=2) as checkpointer:
            for step in range(40):
                checkpointer.save(step, state_of(step))
                for _ in range(3):
                    dist.all_reduce(part := torch.ones(1))
                    total += part
        return total.item()

    assert ranks.run(3, job) == [360] * 3
    assert steps_in(tmp_path) == [38, 39]


def test_damage_that_one_rank_meets_moves_all_to_the_same_checkpoint(ranks, tmp_path):
    def own(rank, step):
        return {"own": torch.full([1000], 10 * step + rank), **state_of(step)}

    def save(rank):
        with Checkpointer(tmp_path) as checkpointer:
            for step in (1, 2):
                checkpointer.save(step, own(rank, step))

    def resume(rank):
        state = own(0, 0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            step = shardkeep.restore(tmp_path, state).step
        return step, which(state), state["own"].unique().tolist(), str(caught[0].message)

    ranks.run(2, save)
    faults.flip(next(tmp_path.glob("step-00000002*/rank-00001-0.shard")))
    for rank, (*result, warning) in enumerate(ranks.run(2, resume)):
        assert result == [1, (1, 1), [10 + rank]]
        assert "rank-00001-0.shard" in warning


def test_every_rank_hears_that_the_job_is_superseded(ranks, tmp_path):
    def job(rank):
        with Checkpointer(tmp_path, keep_last=1) as checkpointer:
            save_and_wait(checkpointer, 1)
            if rank == 1:
                faults.run_job(tmp_path, [2], job=2, collective=False)
            dist.barrier()
            return os.getpid(), [save_and_wait(checkpointer, step) for step in (3, 4)]

    results = ranks.run(2, job)
    for error in results[0][1] + results[1][1]:
        assert isinstance(error, shardkeep.SupersededError)
        assert f"process {results[1][0]}" in str(error)
    assert steps_in(tmp_path) == [1, 2] and len(attempts_in(tmp_path)) == 2


def test_a_save_in_flight_outlives_destroy_process_group(tmp_path):
    def job(rank):
        gate = faults.Gate(faults.shard_sync)
        with faults.system_calls(gate), Checkpointer(tmp_path) as checkpointer:
            future = checkpointer.save(1, state_of(1))
            gate.reached.wait()
            dist.destroy_process_group()
            gate.opened.set()
        return future.result().step

    with Group(2) as group:
        assert group.run(job) == [1, 1]
    assert restored(tmp_path) == (1, 1)


@pytest.mark.parametrize("new_ranks", [(0, 1), (1, 0), (0, None)], ids=str)
def test_under_a_new_process_group_a_save_works_or_says_why_not(tmp_path, new_ranks):
    def job(rank, address):
        with Checkpointer(tmp_path, timeout=TIMEOUT) as checkpointer:
            checkpointer.save(1, state_of(1)).result()
            dist.destroy_process_group()
            if new_ranks[rank] is None:
                return None
            size = 2 - new_ranks.count(None)
            dist.init_process_group("gloo", address, rank=new_ranks[rank], world_size=size)
            return str(outcome(lambda: checkpointer.save(2, state_of(2)).result().step))

    with Group(2) as group:
        results = list(filter(None, group.run(job, f"tcp://127.0.0.1:{loopback.free_port()}")))
    if new_ranks == (0, 1):
        assert results == ["2", "2"] and steps_in(tmp_path) == [1, 2]
    else:
        assert all("process group was made again" in it for it in results)
        assert steps_in(tmp_path) == [1]


def test_an_interrupt_on_one_rank_while_copying_commits_nothing(ranks, tmp_path):
    def job(rank):
        def interrupt(name, path, act):
            if rank and name == "pwrite" and not sent:
                sent.append(os.kill(os.getpid(), signal.SIGINT))
                interrupted.wait(60)
            return act()

        sent, interrupted = [], faults.Gate(None).opened
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with Checkpointer(tmp_path, staging_bytes=4096) as checkpointer:
            with faults.system_calls(interrupt):
                try:
                    checkpointer.save(1, state_of(1, size=30_000))
                except KeyboardInterrupt:
                    interrupted.set()
                error = outcome(checkpointer.wait)
            return error, save_and_wait(checkpointer, 2)

    for error, step in ranks.run(2, job):
        assert RANK_1 in str(error) and "KeyboardInterrupt" in str(error) and step == 2
    assert steps_in(tmp_path) == [2]


def test_ranks_that_ask_for_different_steps_are_refused(ranks, tmp_path):
    def job(rank):
        faults.run_job(tmp_path, [1, 2])
        return faults.outcome(shardkeep.restore, tmp_path, faults.blank(), step=rank + 1)

    assert [type(error) for error in ranks.run(2, job)] == [shardkeep.UsageError] * 2


@pytest.mark.parametrize("dead", [0, 2])
def test_a_rank_whose_training_raises_does_not_wait_out_the_timeout_for_a_dead_one(tmp_path, dead):
    def job(rank):
        checkpointer = Checkpointer(tmp_path, timeout=3600)
        with faults.system_calls(dying(lambda *call: rank == dead and faults.shard_sync(*call))):
            if rank != 1:  # Its training goes on, or is stuck in a collective.
                return type(checkpointer.save(1, own(rank)).exception())
            with pytest.raises(ZeroDivisionError), checkpointer:
                future = checkpointer.save(1, own(rank))
                raise ZeroDivisionError
        return type(future.exception())

    def own(rank):
        return {"own": shardkeep.PerRank(torch.ones(9) * rank)}

    with Group(3) as group:
        assert group.run(job, dead=[dead], timeout=100)[1] in (RankLostError, OutcomeUnknownError)
    assert steps_in(tmp_path) == []


def test_a_save_with_a_slow_rank_still_commits_when_training_raises(tmp_path, monkeypatch):
    def job(rank, group):
        with pytest.raises(ZeroDivisionError), Checkpointer(tmp_path, process_group=group) as it:
            slow.extend([threading.current_thread()] * rank)
            future = it.save(1, state_of(1))
            raise ZeroDivisionError
        return future.result().step

    def reserve(pool, *args, **options):  # As when a large pool is pinned: no progress shows.
        time.sleep(3 * (threading.current_thread() in slow))
        return real(pool, *args, **options)

    slow, real = [], StagingPool.reserve
    monkeypatch.setattr(StagingPool, "reserve", reserve)
    for module in (connections, heartbeats):
        monkeypatch.setattr(module, "TIMEOUT_WHEN_LEAVING", 1.6)
    assert faults.in_threads(2, job) == [1, 1]


def test_a_job_that_is_suspended_in_a_save_goes_on(tmp_path):
    def job(rank):
        def slow(name, path, act):
            if rank and faults.shard_sync(name, path):
                (tmp_path / "reached").touch()
                while not (tmp_path / "woken").exists():
                    time.sleep(0.02)
            return act()

        with impatient(tmp_path / "run") as checkpointer, faults.system_calls(slow):
            return save_and_wait(checkpointer, 1)

    with Group(2) as group:
        group.start(job)
        while not (tmp_path / "reached").exists():
            time.sleep(0.02)
        for number, pause in ((signal.SIGSTOP, 2 * TIMEOUT), (signal.SIGCONT, TIMEOUT / 6)):
            for process in group.processes:
                os.kill(process.pid, number)
            time.sleep(pause)
        (tmp_path / "woken").touch()
        assert group.results() == [1, 1]


@pytest.mark.parametrize("size", [1, 2])
def test_a_rank_that_holds_the_gil_in_a_save_is_given_no_false_cause(tmp_path, size):
    def job(rank):
        gate = faults.Gate(lambda *call: rank == size - 1 and faults.shard_sync(*call))
        with Checkpointer(tmp_path, timeout=2) as checkpointer, faults.system_calls(gate):
            checkpointer.save(1, state_of(1))
            if rank == size - 1:
                gate.reached.wait()
                ctypes.PyDLL(None).sleep(4)
                time.sleep(0.3)
                gate.opened.set()
            return outcome(checkpointer.wait)

    with Group(size) as group:
        errors = group.run(job)
    if size == 1:
        assert errors == [None] and steps_in(tmp_path) == [1]
        return
    for error in errors:
        assert isinstance(error, RankLostError) and RANK_1 in str(error) and "GIL" in str(error)
        assert "if rank == 0" not in str(error) and "storage" not in str(error)
