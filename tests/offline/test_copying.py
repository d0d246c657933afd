"""Forks, backups and rollbacks."""

import errno
import shutil
from pathlib import Path

import pytest
import torch

import shardkeep
from shardkeep.shard_io import transfer
from tests.support import faults
from tests.support.faults import Objects, blank, restored, run_job, state_of, steps_in


def test_a_checkpoint_of_several_ranks_goes_to_a_store_and_back(tmp_path, bucket, monkeypatch):
    def save(rank, group):
        state = {"shared": whole, "own": shardkeep.PerRank(torch.full([rank], rank))}
        with shardkeep.Checkpointer(tmp_path / "run", process_group=group) as job:
            return job.save(7, state, metrics={"loss": 0.5}, metadata={"é": [1]}).result()

    monkeypatch.setattr(transfer, "_CHUNK_BYTES", 1 << 20)
    (url, options), whole, seen = bucket, torch.randn(5_000_003), []
    saved = faults.in_threads(3, save)[0]
    there = shardkeep.copy(
        saved, f"{url}/backup", storage_options=options, progress=lambda *it: seen.append(it)
    )
    shutil.rmtree(tmp_path / "run")
    back = shardkeep.copy(there, tmp_path / "fork", storage_options=options)
    assert seen == sorted(seen) and len(seen) > 15 and seen[-1][0] == seen[-1][1]
    assert (back.step, back.metrics, back.metadata) == (7, {"loss": 0.5}, {"é": [1]})
    assert (back.world_size, back.nbytes, back.parent) == (3, saved.nbytes, None)
    assert shardkeep.verify(tmp_path / "fork") == back
    loaded = shardkeep.load(tmp_path / "fork")
    assert torch.equal(loaded["shared"], whole)
    assert [it.tolist() for it in loaded["own"]] == [[], [1], [2, 2]]


def test_a_rank_that_wrote_nothing_is_copied_too(tmp_path):
    faults.in_threads(
        3, lambda _, group: shardkeep.save({"a": 1}, tmp_path / "a", process_group=group)
    )
    store = Objects({})
    shardkeep.copy(f"file://{tmp_path}/a", "b", filesystem=store)
    shardkeep.copy("b", f"file://{tmp_path}/c", filesystem=store)
    assert shardkeep.verify(tmp_path / "c").world_size == 3
    assert shardkeep.load(tmp_path / "c") == {"a": 1}


def test_a_copy_into_its_own_root_is_a_rollback_that_outlives_a_restart(tmp_path):
    saved = run_job(tmp_path, [1, 2, 3], keep_last=3)
    copied = shardkeep.copy(tmp_path, tmp_path, step=2)
    assert copied.parent == Path(saved[1]).name and steps_in(tmp_path) == [1, 2, 3, 2]
    assert restored(tmp_path) == (1, 2)
    faults.flip(next(Path(copied).glob("*.shard")))
    with pytest.warns(shardkeep.CheckpointWarning, match="Fell back"):
        assert restored(tmp_path) == (1, 2)  # And not to step 3, which was abandoned.
    faults.flip(next(Path(copied).glob("*.shard")))
    run_job(tmp_path, [4, 5, 6], keep_last=3)
    assert steps_in(tmp_path) == [4, 5, 6]


def test_a_copy_of_a_link_into_its_own_root_continues_the_run(tmp_path):
    first, _ = run_job(tmp_path, [1, 2])
    (tmp_path / "checkpoint-1").symlink_to(first)
    assert shardkeep.copy(tmp_path / "checkpoint-1", tmp_path).parent == Path(first).name


def test_a_job_that_resumes_a_backup_prunes_no_earlier_backup(tmp_path):
    for checkpoint in run_job(tmp_path / "run", [1, 2]):
        shardkeep.copy(checkpoint, tmp_path / "backup")
    with pytest.warns(shardkeep.CheckpointWarning, match="may delete"):
        run_job(tmp_path / "backup", [3], keep_last=1)
    assert steps_in(tmp_path / "backup") == [1, 3]


def test_a_copy_supersedes_the_job_in_its_root_unless_there_is_nothing_to_copy(tmp_path):
    with shardkeep.Checkpointer(tmp_path) as job:
        job.save(1, state_of(1)).result()
        with pytest.raises(shardkeep.CheckpointNotFoundError):
            shardkeep.copy(tmp_path, tmp_path, step=9)
        job.save(2, state_of(2)).result()
        shardkeep.copy(tmp_path, tmp_path, step=1)
        with pytest.raises(shardkeep.SupersededError):
            job.save(3, state_of(3))
            job.wait()
    assert restored(tmp_path) == (1, 1)


@pytest.mark.parametrize(("name", "at"), [("*.shard", 100), ("*.shard", -3), ("manifest*", 20)])
def test_damage_anywhere_stops_a_copy_and_leaves_nothing(tmp_path, name, at):
    (saved,) = run_job(tmp_path / "run", [1])
    faults.flip(next(Path(saved).glob(name)), at)
    with pytest.raises(shardkeep.CorruptCheckpointError):
        shardkeep.copy(saved, tmp_path / "copy")
    assert faults.attempts_in(tmp_path / "copy") == [] and not list(tmp_path.rglob("held-*"))


@pytest.mark.parametrize("failure", [KeyboardInterrupt, ZeroDivisionError])
def test_a_copy_that_is_interrupted_leaves_nothing(tmp_path, failure):
    def progress(done, total):
        raise failure

    run_job(tmp_path / "run", [1])
    with pytest.raises(failure):
        shardkeep.copy(tmp_path / "run", tmp_path / "copy", progress=progress)
    assert faults.attempts_in(tmp_path / "copy") == []


def test_the_source_is_held_against_its_jobs_retention(tmp_path, monkeypatch):
    def progress(done, total):
        job.save(done, state_of(done))
        job.wait()

    monkeypatch.setattr(transfer, "_CHUNK_BYTES", 1 << 18)
    with shardkeep.Checkpointer(tmp_path / "run", keep_last=1) as job:
        first = job.save(1, state_of(1, size=300_000)).result()
        shardkeep.copy(first, tmp_path / "copy", progress=progress)
    assert restored(tmp_path / "copy", size=300_000) == (1, 1)


def test_a_source_that_cannot_be_written_is_copied_all_the_same():
    objects = {}
    run_job("run", [1], filesystem=Objects(objects))
    refusing = faults.failing(lambda verb, path: verb == "put" and "run/" in path, errno.EACCES)
    shardkeep.copy("run", "copy", filesystem=Objects(objects, refusing))
    assert restored("copy", filesystem=Objects(objects)) == (1, 1)


def test_what_cannot_be_copied_or_copied_into_is_refused(tmp_path):
    torch.save(blank(), tmp_path / "a.pt")
    (saved,) = run_job(tmp_path / "run", [1])
    shardkeep.save(blank(), tmp_path / "best")
    for source, root, why in [
        (tmp_path / "a.pt", tmp_path / "new", "no Shardkeep checkpoint"),
        (saved, tmp_path / "a.pt", "is a file"),
        (saved, tmp_path / "best", "belongs to `shardkeep.save`"),
        (saved, saved, "own directory"),
    ]:
        with pytest.raises(shardkeep.UsageError, match=why):
            shardkeep.copy(source, root)
    assert not (tmp_path / "new").exists() and restored(saved) == (1, 1)


@pytest.mark.parametrize("kind", ["format-1/ranks", "format-1/values", "format-2/ranks"])
def test_released_checkpoints_are_copied_byte_for_byte(tmp_path, kind):
    source = shutil.copytree(Path(__file__).parents[1] / "released" / kind, tmp_path / "old")
    copied = shardkeep.verify(shardkeep.copy(source, tmp_path / "new"))
    for file in source.glob("step-*/[rm]*"):
        assert (Path(copied) / file.name).read_bytes() == file.read_bytes()


def test_a_rollback_to_the_best_does_not_cost_the_second_best(tmp_path):
    rules = {"keep_last": 1, "keep_best": ("loss", "min", 2)}
    with shardkeep.Checkpointer(tmp_path, **rules) as job:
        for step, loss in {1: 2.0, 2: 1.0, 3: 5.0}.items():
            job.save(step, state_of(step), metrics={"loss": loss})
    shardkeep.copy(tmp_path, tmp_path, step="best")
    run_job(tmp_path, [3], **rules)
    assert set(steps_in(tmp_path)) == {1, 2, 3}
