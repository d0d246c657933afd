"""Retention beside damage that others have found, storage that spoils writes, and a full disk."""

import shutil
import types
from pathlib import Path

import pytest
import torch

import shardkeep
from shardkeep import CheckpointWarning, CorruptCheckpointError
from tests.faults.test_full_disk import quota, used
from tests.support import faults
from tests.support.faults import blank, restored, run_job, state_of, steps_in

DATA = "rank-00000-0.shard"


def marks(root):
    return [(it.step, *sorted(it.marks)) for it in shardkeep.checkpoints(root, all=True)]


def found_damaged(checkpoint):
    faults.flip(Path(checkpoint, DATA))
    with pytest.raises(CorruptCheckpointError):
        shardkeep.verify(checkpoint)


def test_what_verify_finds_beside_a_running_job_takes_no_intact_checkpoints_place(tmp_path):
    with shardkeep.Checkpointer(tmp_path, keep_last=2) as job:
        job.save(1, state_of(1))
        found_damaged(second := job.save(2, state_of(2)).result())
        job.save(3, state_of(3))
    assert marks(tmp_path) == [(1,), (2, "damaged"), (3,)]
    with pytest.warns(CheckpointWarning, match="has been found damaged"):
        assert [it.step for it in shardkeep.follow(tmp_path, timeout=0)] == [1, 3]
    faults.flip(Path(second, DATA))
    assert shardkeep.verify(second).marks == set() and marks(tmp_path) == [(1,), (2,), (3,)]


def test_a_checkpoint_whose_record_has_gone_takes_no_place(tmp_path):
    with shardkeep.Checkpointer(tmp_path, keep_last=2) as job:
        job.save(1, state_of(1))
        Path(job.save(2, state_of(2)).result(), "commit.msgpack").unlink()
        job.save(3, state_of(3))
    assert steps_in(tmp_path) == [1, 3]


def test_damage_to_one_side_of_a_diff_marks_only_that_side(tmp_path):
    from shardkeep.offline.loading import with_source
    from shardkeep.shard_io.storage.paths import locate

    first, second = run_job(tmp_path, [1, 2])
    faults.flip(Path(second, DATA))
    with pytest.raises(CorruptCheckpointError):
        with_source(locate(first), None, lambda _: shardkeep.load(second))
    assert marks(tmp_path) == [(1,), (2, "damaged")]


@pytest.mark.parametrize("file", [".shard", "manifest", "commit"])
@pytest.mark.parametrize("ranks", [1, 3])
def test_storage_that_spoils_every_write_costs_no_intact_checkpoint(tmp_path, file, ranks):
    def spoil(name, path, act):
        if name != "pwrite" or file not in path or "step-0000000" in path:
            return act()
        _, data, offset = act.args
        return act(bytes([data[0] ^ 1]) + bytes(data[1:]), offset)

    def job(rank, group):
        with shardkeep.Checkpointer(tmp_path, keep_last=2, process_group=group) as checkpointer:
            for step in (1, 2, 10, 11, 12, 13):
                checkpointer.save(step, state_of(step))

    with faults.system_calls(spoil), pytest.warns(CheckpointWarning, match="does not read back"):
        faults.in_threads(ranks, job)
    with pytest.warns(CheckpointWarning, match="Fell back"):
        assert restored(tmp_path) == (1, 2)
    assert list(tmp_path.glob("step-00000001-*"))


def test_one_rank_of_many_that_spoils_its_writes_is_found_in_turn(tmp_path):
    def spoil(name, path, act):
        if name != "pwrite" or "rank-00009" not in path:
            return act()
        return act(bytes(len(act.args[1])), act.args[2])

    def job(rank, group):
        with shardkeep.Checkpointer(tmp_path, keep_last=1, process_group=group) as checkpointer:
            for step in (1, 2, 3):
                checkpointer.save(step, {"own": shardkeep.PerRank(rank)})

    with faults.system_calls(spoil), pytest.warns(CheckpointWarning, match="rank-00009"):
        faults.in_threads(10, job)


@pytest.mark.parametrize("limit", ["the disk's size", "a quota"])
@pytest.mark.parametrize("way", ["a fallback", "a rollback"])
@pytest.mark.filterwarnings("ignore:(Fell back|.* has no room for a save)")
def test_damaged_and_abandoned_checkpoints_make_room(tmp_path, monkeypatch, way, limit):
    _, second = run_job(tmp_path, [1, 2], keep_last=2)
    room, failures = used(tmp_path) * 1.5 + 3000, []
    if way == "a fallback":
        faults.flip(Path(second, DATA))
    if limit == "the disk's size":
        monkeypatch.setattr(
            shutil, "disk_usage", lambda _: types.SimpleNamespace(free=room - used(tmp_path))
        )
    with quota(tmp_path, room), shardkeep.Checkpointer(tmp_path, keep_last=2) as job:
        job.resume(blank(), step=1 if way == "a rollback" else None)
        for step in range(3, 8):
            job.save(step, state_of(step))
            failures += [step] if faults.outcome(job.wait) else []
    assert failures == ([4] if limit == "a quota" else []) and steps_in(tmp_path) == [6, 7]


def test_a_full_disk_does_not_cost_what_a_rollback_has_yet_to_abandon(tmp_path):
    run_job(tmp_path, [1, 2], keep_last=2)
    with (
        quota(tmp_path, used(tmp_path) + 3000),
        shardkeep.Checkpointer(tmp_path, keep_last=2) as job,
    ):
        job.resume(blank(), step=1)
        job.save(3, state_of(3))
        assert faults.outcome(job.wait)
    assert restored(tmp_path) == (1, 2)


@pytest.mark.parametrize("is_full", [False, True])
@pytest.mark.filterwarnings("ignore:.*(does not read back|has no room for a save)")
def test_what_a_rollback_has_abandoned_stays_while_all_that_follows_is_damaged(
    tmp_path, monkeypatch, is_full
):
    def spoil(name, path, act):
        if not (name == "pwrite" and ".shard" in path and "step-0000001" in path):
            return act()
        Path(path).with_name("pinned").touch()  # So that it cannot make room itself.
        return act(bytes(len(act.args[1])), act.args[2])

    with faults.system_calls(spoil), shardkeep.Checkpointer(tmp_path, keep_last=2) as job:
        for step in (1, 2):
            job.save(step, state_of(step))
        job.resume(blank(), step=1)
        if is_full:
            monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=0))
        for step in (10, 11, 12):
            job.save(step, state_of(step))
    assert steps_in(tmp_path)[:2] == [1, 2]


@pytest.mark.parametrize("call", ["pin", "load", "restore"])
def test_a_call_that_does_not_meet_known_damage_warns_of_it(tmp_path, call):
    saved = shardkeep.save({"small": 1, "large": torch.zeros(1 << 20)}, tmp_path)
    faults.flip(Path(saved, DATA), 3 << 20)
    assert isinstance(faults.outcome(shardkeep.verify, tmp_path), CorruptCheckpointError)
    options = {"load": {"only": "small"}, "restore": {"state": {"small": 0}}}.get(call, {})
    with pytest.warns(CheckpointWarning, match="has been found damaged"):
        getattr(shardkeep, call)(tmp_path, **options)


@faults.goes_back_again
@pytest.mark.filterwarnings("ignore:.*has no room for a save")
@pytest.mark.parametrize("way", ["an undone rollback", "a stale mark"])
def test_a_full_disk_costs_no_intact_checkpoint_of_the_jobs_lineage(tmp_path, monkeypatch, way):
    _, second, _ = run_job(tmp_path, [1, 2, 3], keep_every=1)
    with shardkeep.Checkpointer(tmp_path, keep_every=1) as job:
        if way == "a stale mark":
            found_damaged(second)
            faults.flip(Path(second, DATA))
        else:
            job.resume(blank(), step=1)
            job.save(10, state_of(10))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=0))
    with shardkeep.Checkpointer(tmp_path, keep_every=1) as job:
        job.resume(blank(), step=3)
        job.save(4, state_of(4))
    assert marks(tmp_path) == [(1,), (2,), (3,), (4,)]
