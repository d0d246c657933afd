"""`max_failures`: training goes on while the storage is down."""

import errno
import os
import re
import signal
import threading
import time
import warnings

import pytest

import shardkeep
from shardkeep.launch.preemption import Preemption
from shardkeep.saving import failure_policy
from tests.support import faults
from tests.support.faults import Objects, restored, state_of, steps_in


class Store:
    """An object store that a test can make refuse every request, or freeze."""

    def __init__(self):
        self.objects, self.refuses = {}, False
        self.thawed = threading.Event()
        self.thawed.set()
        self.client = Objects(self.objects, self._through)

    def _through(self, verb, path, act):
        self.thawed.wait(120)
        return faults.refuse(errno.EACCES) if self.refuses else act()

    def steps(self):
        return steps_in("root", filesystem=Objects(self.objects))


def opened(store, max_failures, **options):
    return shardkeep.Checkpointer(
        "root", max_failures=max_failures, filesystem=store.client, **options
    )


def failure_of(job, step):
    return job.save(step, state_of(step)).exception()


def test_so_many_failures_in_a_row_are_warnings_and_a_commit_starts_the_count_anew():
    store = Store()
    with opened(store, 2) as job, pytest.warns(shardkeep.CheckpointWarning) as caught:
        for step, store.refuses in enumerate([True, True, False, True, True, True]):
            assert isinstance(failure_of(job, step), shardkeep.StorageError) == store.refuses
        with pytest.raises(shardkeep.StorageError):
            job.save(6, state_of(6))
        store.refuses = False
        assert failure_of(job, 7) is None
    assert re.findall(r"(\d) in a row", str([it.message for it in caught])) == list("1212")
    assert store.steps() == [2, 7]


@pytest.mark.parametrize("waits", [False, True])
def test_the_last_saves_failure_is_an_error_at_close(waits):
    store = Store()
    job = opened(store, 5)
    store.refuses = True
    failure = failure_of(job, 1)
    if waits:
        with pytest.warns(shardkeep.CheckpointWarning, match="step 1 failed"):
            job.wait()
    with pytest.raises(shardkeep.StorageError) as caught:
        job.close()
    assert caught.value is failure


def test_only_the_storages_failures_are_excused():
    store = Store()
    with pytest.raises(shardkeep.SupersededError), opened(store, 5) as job:
        failure_of(job, 1)
        faults.run_job("root", [2], filesystem=store.client)
        failure_of(job, 3)
        job.wait()
        pytest.fail("The job went on.")


def test_all_ranks_skip_the_same_saves_while_one_ranks_storage_is_frozen():
    def job(rank, group):
        client = store.client if rank == 2 else Objects(store.objects)
        with shardkeep.Checkpointer(
            "root", max_failures=1, filesystem=client, process_group=group
        ) as checkpointer:
            futures = []
            for step in range(7):
                if step in (1, 5):
                    turn.wait()
                    store.thawed.clear() if step == 1 else store.thawed.set()
                    turn.wait()
                futures.append(checkpointer.save(step, state_of(step)))
                if step in (0, 5):
                    checkpointer.wait()
        return [future.exception() for future in futures]

    store, turn = Store(), threading.Barrier(3)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        outcomes = faults.in_threads(3, job)
    committed = [[step for step, error in enumerate(it) if error is None] for it in outcomes]
    assert committed == [store.steps()] * 3 and set(store.steps()) - {5} == {0, 1, 6}
    assert all(
        "step 1 is still waiting" in str(it[3]) and "rank 2" in str(it[3]) for it in outcomes
    )


def test_a_skipped_last_save_is_an_error_at_close_though_the_one_before_commits():
    store = Store()
    job = opened(store, 1)
    failure_of(job, 1)
    job.wait()
    store.thawed.clear()
    job.save(2, state_of(2))
    with pytest.warns(shardkeep.CheckpointWarning, match="Step 3 was not saved"):
        job.save(3, state_of(3))
    store.thawed.set()
    with pytest.raises(shardkeep.StorageError, match="Step 3 was not saved"):
        job.close()
    assert store.steps() == [1, 2]


def test_a_healthy_save_is_waited_for_and_never_skipped(tmp_path):
    with shardkeep.Checkpointer(tmp_path, max_failures=1) as job:
        for step in range(3):
            job.save(step, state_of(step))
    assert steps_in(tmp_path) == [0, 1, 2]


def test_a_copy_that_needs_the_storage_gives_way_to_training():
    store = Store()
    with opened(store, 1, staging_bytes=4096) as job:
        assert failure_of(job, 1) is None
        store.thawed.clear()
        future = job.save(2, state_of(2))
        assert not future.done()
        store.thawed.set()
        with pytest.warns(shardkeep.CheckpointWarning, match="staging_bytes"):
            job.wait()
        job.save(3, state_of(3))
    assert store.steps() == [1, 3] and restored("root", filesystem=store.client) == (1, 3)


def slow_uploads(objects, delays):
    """Each shard's first file takes as long as `delays` says for its step."""

    def through(verb, path, act):
        if verb == "put" and path.endswith("-0.shard"):
            time.sleep(delays.get(int(re.search(r"step-(\d+)", path)[1]), 0))
        return act()

    return Objects(objects, through)


@pytest.mark.filterwarnings("ignore::shardkeep.CheckpointWarning")
@pytest.mark.parametrize("why", ["learns", "is the last chance", "follows wait"])
def test_storage_that_has_only_become_slow_does_not_fail_every_save(monkeypatch, why):
    monkeypatch.setattr(failure_policy, "_LEAST_SECONDS", 0.05)
    monkeypatch.setattr(failure_policy, "_FIRST_SECONDS", 0.05)
    objects, delays = {}, {1: 0.4, 2: 0.4 if why == "learns" else 2}
    with shardkeep.Checkpointer(
        "root",
        max_failures=1 if why == "is the last chance" else 5,
        staging_bytes=4096,
        filesystem=slow_uploads(objects, delays),
    ) as job:
        assert "given up" in str(failure_of(job, 1))
        if why == "follows wait":
            job.wait()
        assert failure_of(job, 2) is None
    assert restored("root", filesystem=Objects(objects)) == (1, 2)


def test_looking_for_unchanged_tensors_does_not_wait_for_frozen_storage():
    store, state = Store(), state_of(1, size=30_000)
    store.client.cp_file = lambda old, new: store.client.pipe_file(new, store.objects[old])
    with opened(store, 1, reuse_unchanged=True) as job:
        for step in range(3):
            job.save(step, state).result()
        store.thawed.clear()
        thaw = threading.Timer(30, store.thawed.set)
        thaw.start()
        job.save(3, state)
        assert not store.thawed.is_set()
        thaw.cancel()
        store.thawed.set()
    assert store.steps() == [0, 1, 2, 3]
    assert faults.which(shardkeep.load("root", filesystem=store.client)) == (1, 1)


@pytest.mark.filterwarnings("ignore::shardkeep.CheckpointWarning")
def test_only_the_first_save_of_an_outage_leaves_its_pool_to_stuck_writes():
    def through(verb, path, act):
        if verb == "put" and path.endswith(".shard") and not thawed.is_set():
            stuck.add(path.split("/")[1])
        thawed.wait(120)
        return act()

    thawed, stuck = threading.Event(), set()
    thawed.set()
    job = shardkeep.Checkpointer("root", max_failures=5, timeout=1, filesystem=Objects({}, through))
    with job:
        assert failure_of(job, 0) is None
        job.wait()
        thawed.clear()
        failures = [failure_of(job, step) for step in (1, 2)]
        thawed.set()
        assert all(failures) and failure_of(job, 3) is None
    assert len(stuck) == 1


def test_rank_0_is_not_lost_while_it_waits_for_retention():
    def slow_deletes(verb, path, act):
        time.sleep(0.8 * (verb in ("put", "delete", "list") and is_slow.is_set()))
        return act()

    def job(rank, group):
        options = {"keep_last": 1, "max_failures": 1, "timeout": 2, "process_group": group}
        with shardkeep.Checkpointer("root", filesystem=client, **options) as checkpointer:
            failure_of(checkpointer, 1)
            failure_of(checkpointer, 2)
            if rank == 0:
                is_slow.set()
            checkpointer.wait()
            if rank == 0:
                is_slow.clear()
            return failure_of(checkpointer, 3)

    is_slow = threading.Event()
    client = Objects({}, slow_deletes)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert faults.in_threads(2, job) == [None, None]


def test_a_preempted_job_does_not_leave_as_if_it_had_saved():
    store = Store()
    job = opened(store, 5)
    store.refuses = True
    with Preemption(job, signals=[signal.SIGUSR1]) as preemption:
        os.kill(os.getpid(), signal.SIGUSR1)
        with pytest.raises(shardkeep.StorageError), pytest.warns(shardkeep.CheckpointWarning):
            preemption.check(1, state_of(1))
    with pytest.raises(shardkeep.StorageError):
        job.close()


def test_a_signals_save_is_not_skipped():
    store = Store()
    with opened(store, 5) as job, Preemption(job, signals=[signal.SIGUSR1]) as preemption:
        preemption.check(1, state_of(1), save=True).result()
        store.thawed.clear()
        preemption.check(2, state_of(2), save=True)
        os.kill(os.getpid(), signal.SIGUSR1)
        threading.Timer(3, store.thawed.set).start()
        with pytest.raises(SystemExit):
            preemption.check(3, state_of(3))
    assert store.steps() == [1, 2, 3]


def test_a_wrong_or_unequal_limit_is_refused(tmp_path):
    def job(rank, group):
        return faults.outcome(
            shardkeep.Checkpointer, tmp_path, max_failures=rank, process_group=group
        )

    for wrong in (-1, 1.5, None, True):
        with pytest.raises(shardkeep.UsageError, match="max_failures"):
            shardkeep.Checkpointer(tmp_path, max_failures=wrong)
    assert all("same `max_failures`" in str(error) for error in faults.in_threads(2, job))
