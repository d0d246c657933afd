"""Choosing a checkpoint among damage, and beside a job that commits and deletes."""

import itertools
import shutil
import threading
from pathlib import Path

import pytest
import torch

import shardkeep
from shardkeep import CheckpointWarning, CorruptCheckpointError
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import selector
from shardkeep.shard_io.storage.paths import locate
from tests.support import faults
from tests.support.faults import Objects, blank, restored, run_job, state_of, which

WRITER = "0" * 22


@pytest.mark.parametrize(
    "name",
    [
        "step-1",
        f"step-1-1-{WRITER}-0",
        f"step-00000001-01-{WRITER}-0",
        f"step-000000001-1-{WRITER}-0",
        f"step-00000001-1-{WRITER}-0.bak",
        f"step-00000001-1-{WRITER}-0\n",
    ],
)
def test_a_name_that_only_resembles_an_attempts_is_not_ours(name):
    assert catalog.parse_attempt(f"step-00000001-1-{WRITER}-0").step == 1
    assert catalog.parse_attempt(name) is None


def test_epochs_and_counts_are_ordered_as_numbers(tmp_path):
    for job in range(1, 12):
        run_job(tmp_path, range(11, 0, -1) if job == 11 else [20], job)
    assert restored(tmp_path) == (11, 1)


@pytest.mark.parametrize("read", [restored, lambda *a, **k: which(shardkeep.load(*a, **k))])
def test_a_reader_is_not_misled_by_a_commit_and_deletion_before_any_of_its_requests(read):
    for target in itertools.count():
        objects, counter, lock = {}, itertools.count(), threading.Lock()
        with shardkeep.Checkpointer("run", keep_last=1, filesystem=Objects(objects)) as live:

            def through(verb, path, act, counter=counter, target=target, lock=lock, live=live):
                with lock:
                    if next(counter) == target:
                        live.save(2, state_of(2))
                        live.wait()
                    return act()

            live.save(1, state_of(1)).result()
            result = read("run", filesystem=Objects(objects, through))
        assert result in [(1, 1), (1, 2)]
        if next(counter) <= target:
            break
    assert target > 8


def test_a_reader_that_is_always_overtaken_gives_up(monkeypatch):
    def through(verb, path, act):
        if path.endswith("manifest.msgpack"):
            live.save(1, state_of(1))
            live.wait()
        return act()

    monkeypatch.setattr(selector, "MAX_RESTARTS", 5)
    objects = {}
    with shardkeep.Checkpointer("run", keep_last=1, filesystem=Objects(objects)) as live:
        live.save(1, state_of(1)).result()
        for read in (restored, shardkeep.load):
            with pytest.raises(shardkeep.StorageError, match="keep more"):
                read("run", filesystem=Objects(objects, through))


@pytest.mark.parametrize("file", ["commit.msgpack", "manifest.msgpack", "rank-00000-0.shard"])
def test_with_every_checkpoint_damaged_resume_raises_and_never_starts_afresh(tmp_path, file):
    saved = run_job(tmp_path, [1, 2])
    faults.flip(Path(saved[1].path, file), -3)
    with pytest.warns(CheckpointWarning, match=file):
        assert restored(tmp_path) == (1, 1)
    with pytest.raises(CorruptCheckpointError, match=file):
        restored(tmp_path, step=2)
    faults.flip(Path(saved[0].path, file), -3)
    with pytest.raises(CorruptCheckpointError), shardkeep.Checkpointer(tmp_path) as checkpointer:
        checkpointer.resume(blank())


@pytest.mark.parametrize("file", ["manifest.msgpack", "rank-00000-0.shard"])
def test_an_intact_file_of_another_checkpoint_is_damage(tmp_path, file):
    shardkeep.save({"a": state_of(1)["weights"]}, tmp_path / "a")
    shardkeep.save({"b": state_of(2)["weights"]}, tmp_path / "b")
    shutil.copy(next(tmp_path.glob(f"a/*/{file}")), next(tmp_path.glob(f"b/*/{file}")))
    with pytest.raises(CorruptCheckpointError, match=file):
        shardkeep.load(tmp_path / "b")


def test_a_step_that_is_not_there_is_answered_with_those_that_are(tmp_path):
    run_job(tmp_path, [10, 20])
    with pytest.raises(shardkeep.CheckpointNotFoundError, match="20, 10"):
        restored(tmp_path, step=15)


def test_clean_up_spares_an_attempt_that_has_committed_since_it_was_looked_at(tmp_path):
    (checkpoint,) = run_job(tmp_path, [1])
    catalog.delete(locate(checkpoint.path), committed=False)
    assert restored(tmp_path) == (1, 1)


def test_a_commit_record_is_durably_gone_before_any_other_file_goes(tmp_path):
    def note(name, path, act):
        if name in ("unlink", "fsync"):
            calls.append((name, Path(path).name))
        return act()

    (checkpoint,), calls = run_job(tmp_path, [1]), []
    with faults.system_calls(note):
        catalog.delete(locate(checkpoint.path), committed=True)
    calls = calls[[verb for verb, _ in calls].index("unlink") :]
    assert calls[:2] == [("unlink", "commit.msgpack"), ("fsync", Path(checkpoint.path).name)]


def test_a_root_that_is_emptied_during_a_resume_is_not_taken_for_a_new_one():
    def through(verb, path, act):
        if verb == "get" and path.endswith("-0.shard"):
            objects.clear()
        return act()

    objects = {}
    run_job("run", [1], filesystem=Objects(objects))
    with pytest.raises(shardkeep.CheckpointNotFoundError, match="emptied"):
        run_job("run", [], filesystem=Objects(objects, through))


def test_a_fallback_that_would_leave_part_of_the_damaged_checkpoint_is_an_error(tmp_path):
    with shardkeep.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, state_of(1))
        newest = checkpointer.save(2, state_of(2) | {"new": torch.ones(9000)}).result()
    faults.flip(next(Path(newest.path).glob("*.shard")), at=40_000)
    with pytest.raises(shardkeep.StateMismatchError, match="filled from a damaged"):
        shardkeep.restore(tmp_path, blank() | {"new": torch.zeros(9000)}, strict=False)
