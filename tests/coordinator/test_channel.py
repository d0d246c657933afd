"""Rounds between ranks, on every kind of Store."""

import contextlib
import logging
import threading
import time

import pytest
import torch.distributed as dist

import shardkeep
from shardkeep.coordinator import channel
from shardkeep.coordinator.store_link import StoreLink
from shardkeep.threads import Watch
from tests.support import faults
from tests.support.faults import restored, state_of
from tests.support.ranks import Group


def joined(group=None, timeout=60):
    return contextlib.closing(channel.join(group, True, Watch(timeout)))


def test_messages_over_the_stores_limit_travel_both_ways_and_leave_no_key(ranks):
    def job(rank):
        def payload(number):
            return bytes(range(number, number + 200)) * 50_000

        def keys():
            dist.barrier()
            count = dist.group.WORLD.get_group_store().num_keys()
            dist.barrier()
            return count

        with joined():
            pass
        before = keys()
        with joined() as link:
            answer = link.agree("large", lambda: payload(rank), lambda got: got[1] + got[0])
        return answer == payload(1) + payload(0), keys() - before

    assert ranks.run(2, job) == [(True, 0)] * 2


def test_a_group_on_a_file_store_saves_and_resumes(tmp_path):
    def job(rank):
        dist.destroy_process_group()
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        faults.run_job(tmp_path / "run", [1, 2], keep_last=1)
        with joined() as link:
            size = link.agree("large", lambda: bytes(9 << 20), lambda got: sum(map(len, got)))
        state = faults.blank()
        shardkeep.restore(tmp_path / "run", state)
        return faults.which(state), size

    with Group(2) as group:
        assert group.run(job) == [((1, 2), 18 << 20)] * 2


def test_groups_save_side_by_side_and_an_outsider_is_refused(ranks, tmp_path):
    def job(rank):
        groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
        mine, other = groups[rank % 2], groups[1 - rank % 2]
        root = tmp_path / str(rank % 2)
        refused = faults.outcome(shardkeep.save, {}, root, process_group=other)
        saved = shardkeep.save(state_of(1, rank % 2), root, step=1, process_group=mine)
        return type(refused), saved.world_size

    assert ranks.run(4, job) == [(shardkeep.UsageError, 2)] * 4
    assert [restored(tmp_path / name) for name in "01"] == [(0, 1), (1, 1)]


def test_two_checkpointers_of_one_job_do_not_hear_each_other(ranks, tmp_path):
    def job(rank):
        with (
            shardkeep.Checkpointer(tmp_path / "a") as a,
            shardkeep.Checkpointer(tmp_path / "b") as b,
        ):
            for step in range(5):
                a.save(step, state_of(step, 1))
                b.save(step, state_of(step, 2))

    ranks.run(2, job)
    assert [restored(tmp_path / name) for name in "ab"] == [(1, 4), (2, 4)]


def test_keys_that_a_dead_job_left_in_the_store_mislead_nobody():
    def job(rank, group):
        if rank == 0:
            group.get_group_store().set("shardkeep/hello/1", "shardkeep/echo/stale")
        planted.wait()
        abandoned = channel.join(group, True, Watch(60))
        abandoned.agree("round", lambda: "old", list)
        with contextlib.closing(abandoned), joined(group) as link:
            return link.agree("round", lambda: rank, list)

    planted = threading.Barrier(2)
    assert faults.in_threads(2, job) == [(0, 1)] * 2


def test_a_long_wait_warns_of_the_missing_rank_before_the_timeout(monkeypatch):
    class Release(logging.Handler):
        def emit(self, record):
            messages.append(record.getMessage())
            warned.set()

    def job(rank, group):
        with joined(group) as link:
            link.agree("first")
            if rank == 0:
                monkeypatch.setattr(channel, "WARN_AFTER", 0.1)
            else:
                warned.wait(60)
            return link.agree("second", lambda: rank, sum)

    messages, warned = [], threading.Event()
    monkeypatch.setattr(logging.getLogger("shardkeep"), "handlers", [Release()])
    assert faults.in_threads(2, job) == [1, 1]
    assert "waiting for rank 1" in messages[0] and "if rank == 0" in messages[0]


def test_damage_on_one_rank_does_not_hide_another_ranks_error():
    def job(rank, group):
        def report():
            raise [shardkeep.CorruptCheckpointError("bits"), shardkeep.StorageError(5, "disk")][
                rank
            ]

        with joined(group) as link:
            return faults.outcome(link.agree, "read", report)

    for error in faults.in_threads(2, job):
        assert type(error) is shardkeep.StorageError and error.errno == 5


@pytest.mark.parametrize("failing", [0, 1])
def test_a_ranks_own_error_is_shown_even_if_the_others_never_hear_of_it(failing):
    def job(rank, group):
        def report():
            if rank == failing:
                raise shardkeep.UnsupportedStateError("a lock")
            failed.wait(60)  # As in a collective that the other rank has skipped.

        with joined(group, timeout=1) as link:
            error = faults.outcome(link.agree, "save", report)
            failed.set()
            return error

    failed = threading.Event()
    error = faults.in_threads(2, job)[failing]
    assert type(error) is shardkeep.RankLostError and "had failed: a lock" in str(error)


def test_many_processes_without_a_group_are_refused_unless_each_acts_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(shardkeep.UsageError, match="init_process_group"):
        shardkeep.Checkpointer(tmp_path)
    assert shardkeep.save(state_of(1), tmp_path, collective=False).world_size == 1


def test_a_rank_that_gives_up_leaves_its_report_for_rank_0_to_fetch(monkeypatch):
    def collect(link, keys):
        if keys[0].endswith("/1/1"):  # Rank 0 has seen the first report of rank 1.
            seen.set()
            left.wait(60)
        return real_collect(link, keys)

    def sleep(seconds):
        if seen.is_set() and threading.current_thread() in second and not left.is_set():
            raise KeyboardInterrupt
        real_sleep(seconds)

    def job(rank, group):
        with joined(group, timeout=5) as link:
            if rank == 0:
                return faults.outcome(link.agree, "count", lambda: 1, sum)
            second.append(threading.current_thread())
            with pytest.raises(KeyboardInterrupt):
                link.agree("count", lambda: 2)
            left.set()

    seen, left, second = threading.Event(), threading.Event(), []
    real_collect, real_sleep = StoreLink.collect, time.sleep
    monkeypatch.setattr(StoreLink, "collect", collect)
    monkeypatch.setattr(time, "sleep", sleep)
    assert faults.in_threads(2, job) == [3, None]
