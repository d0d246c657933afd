"""Pins, followers and the best step, beside a job's retention."""

import contextlib
import errno
import itertools
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import shardkeep
from shardkeep.offline import pins
from shardkeep.shard_io.catalog import leases, marks
from tests.support import faults
from tests.support.faults import Objects, blank, restored, run_job, state_of, steps_in, which


@pytest.fixture(params=["disk", "s3"])
def where(request, tmp_path):
    """A root, and the options that reach it."""
    if request.param == "disk":
        return str(tmp_path / "run"), {}
    url, options = request.getfixturevalue("bucket")
    return f"{url}/run", {"storage_options": options}


def test_a_pin_outlasts_retention_and_restarts_until_it_is_taken_off(where):
    root, options = where
    first, _ = run_job(root, [1, 2], keep_last=2, **options)
    pinned = shardkeep.pin(root, step=1, **options)
    assert pinned == first and pinned.pinned and not first.pinned
    run_job(root, [3, 4, 5], keep_last=2, **options)
    listed = shardkeep.checkpoints(root, **options)
    assert [(it.step, it.pinned) for it in listed] == [(1, True), (4, False), (5, False)]
    assert restored(pinned, **options) == (1, 1) and shardkeep.verify(pinned, **options).pinned
    with shardkeep.Checkpointer(root, keep_last=2, **options) as job:
        job.resume(blank())
        job.save(6, state_of(6))
        job.wait()
        assert not shardkeep.unpin(pinned, **options).pinned
        job.save(7, state_of(7))
    assert steps_in(root, **options) == [6, 7]


def test_a_pin_keeps_what_a_fixed_path_would_replace(tmp_path):
    shardkeep.pin(shardkeep.save(state_of(1), tmp_path, step=1))
    shardkeep.save(state_of(2), tmp_path, step=2)
    assert steps_in(tmp_path) == [1, 2]


def test_unpinning_a_step_that_was_saved_again_finds_the_pinned_one(tmp_path):
    shardkeep.pin(run_job(tmp_path, [1])[0])
    run_job(tmp_path, [1], job=2)
    shardkeep.unpin(tmp_path, step=1)
    assert [it.pinned for it in shardkeep.checkpoints(tmp_path)] == [False, False]


def test_unpinning_the_newest_names_the_older_one_that_has_the_pin(tmp_path):
    run_job(tmp_path, [1])
    shardkeep.pin(tmp_path)
    run_job(tmp_path, [2])
    with pytest.warns(shardkeep.CheckpointWarning, match="Step 2 has no pin.* step 1"):
        shardkeep.unpin(tmp_path)


def test_a_program_that_never_closes_its_follower_ends_and_leaves_no_hold(tmp_path):
    run_job(tmp_path, [1])
    program = "import shardkeep, sys; it = shardkeep.follow(sys.argv[1]); next(it)"
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True, timeout=60)
    assert not list(tmp_path.glob("*/held-*"))


def test_a_pruned_checkpoint_says_so_to_every_reader(where, tmp_path):
    root, options = where
    gone, _ = run_job(root, [1, 2], keep_last=1, **options)
    calls = [shardkeep.load, shardkeep.verify, shardkeep.pin, restored]
    calls += [lambda it, **more: shardkeep.export(it, tmp_path / "x.pt", **more)]
    calls += [lambda it, **more: shardkeep.copy(it, tmp_path / "copy", **more)]
    calls += [lambda _, **more: shardkeep.load(root, step=1, **more)]
    for call in calls:
        with pytest.raises(shardkeep.CheckpointNotFoundError, match=r"pruned.*keep_last=1"):
            call(gone, **options)
    with pytest.raises(shardkeep.CheckpointNotFoundError, match="Check the path"):
        shardkeep.load(gone.path.replace("/run/", "/rum/"), **options)


def test_only_our_checkpoints_can_be_pinned(tmp_path):
    torch.save({}, tmp_path / "a.pt")
    with pytest.raises(shardkeep.UsageError, match="no Shardkeep checkpoint"):
        shardkeep.pin(tmp_path / "a.pt")
    with pytest.raises(shardkeep.CheckpointNotFoundError):
        shardkeep.pin(tmp_path / "nothing")
    assert os.listdir(tmp_path) == ["a.pt"]


def test_a_pin_that_comes_after_retention_has_looked_is_too_late():
    def through(verb, path, act):
        if verb == "put":  # Retention comes between the pin's first look and its write.
            may_prune.opened.set()
            assert gate.reached.wait(60)
        if verb == "list" and f"{first.path}/pinned" in objects and next(looks):
            gate.opened.set()  # The pin has seen the notice, and looks again.
        return act()

    looks = itertools.count()
    objects, gate = {}, faults.Gate(lambda verb, path: verb == "delete" and "commit" in path)
    may_prune = faults.Gate(lambda verb, path: verb == "put" and "expired" in path)
    store = Objects(
        objects, lambda verb, path, act: may_prune(verb, path, lambda: gate(verb, path, act))
    )
    with shardkeep.Checkpointer("root", keep_last=1, filesystem=store) as job:
        first = job.save(1, state_of(1)).result()
        job.save(2, state_of(2))
        with pytest.raises(shardkeep.CheckpointNotFoundError, match="too late"):
            shardkeep.pin(first, filesystem=Objects(objects, through))
    assert not any(key.startswith(first.path) for key in objects)


def test_a_pin_that_comes_just_before_the_notice_is_seen():
    objects, gate = {}, faults.Gate(lambda verb, path: verb == "put" and "expired" in path)
    with shardkeep.Checkpointer("root", keep_last=1, filesystem=Objects(objects, gate)) as job:
        first = job.save(1, state_of(1)).result()
        job.save(2, state_of(2))
        assert gate.reached.wait(60)
        shardkeep.pin(first, filesystem=Objects(objects))
        gate.opened.set()
    assert restored(first, filesystem=Objects(objects)) == (1, 1)
    assert not any("expired" in key for key in objects)


def test_a_deletion_that_stopped_half_way_is_no_ground_for_a_promise(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "DECIDED_WITHIN", 0)
    (first,) = run_job(tmp_path, [1])
    (Path(first) / marks.new_deletion_marker()).touch()
    with pytest.raises(shardkeep.CheckpointError, match="half-way"):
        shardkeep.pin(first)
    with pytest.warns(shardkeep.CheckpointWarning, match="half-way"):
        assert list(shardkeep.follow(tmp_path, timeout=0)) == [first]


def test_a_slow_follower_loses_nothing_that_it_was_given(where):
    root, options = where
    with shardkeep.Checkpointer(root, keep_last=1, **options) as job:
        job.save(0, state_of(0)).result()
        seen = []
        for checkpoint in shardkeep.follow(root, timeout=0, **options):
            for step in range(checkpoint.step + 1, min(checkpoint.step + 3, 7)):
                job.save(step, state_of(step))
            job.wait()
            seen.append(which(shardkeep.load(checkpoint, **options))[1])
        job.save(7, state_of(7))
    assert seen == [0, 2, 4, 6] and steps_in(root, **options) == [7]


def test_a_follower_waits_for_the_root_and_gives_each_checkpoint_once_in_order(tmp_path):
    def first(count):
        checkpoints = shardkeep.follow(tmp_path / "run", timeout=120)
        return [next(checkpoints) for _ in range(count)]

    with ThreadPoolExecutor() as pool:
        followed = pool.submit(first, 5)
        time.sleep(0.2)
        saved = run_job(tmp_path / "run", [5, 1, 9]) + run_job(tmp_path / "run", [2, 3], job=2)
        assert followed.result() == saved
    assert not list(tmp_path.rglob("held-*"))


def test_a_follower_that_catches_up_lists_the_root_as_often_for_many_checkpoints_as_for_few():
    def listings(count):
        objects, calls = {}, []
        run_job("root", range(count), filesystem=Objects(objects))
        counting = Objects(objects, lambda verb, path, act: calls.append((verb, path)) or act())
        assert len(list(shardkeep.follow("root", timeout=0, filesystem=counting))) == count
        return calls.count(("list", "root"))

    assert 0 < listings(2) == listings(8)


@pytest.mark.parametrize("is_same_job", [True, False])
def test_a_follower_passes_over_what_a_rollback_abandons_while_it_catches_up(tmp_path, is_same_job):
    with contextlib.ExitStack() as stack:
        job = stack.enter_context(shardkeep.Checkpointer(tmp_path))
        for step in range(1, 6):
            job.save(step, state_of(step)).result()
        checkpoints = shardkeep.follow(tmp_path, timeout=0)
        assert next(checkpoints).step == 1
        job = job if is_same_job else stack.enter_context(shardkeep.Checkpointer(tmp_path))
        job.resume(blank(), step=3)
        newest = job.save(9, state_of(9)).result()
        # As between the job's claim and its commit.
        record, aside = Path(newest) / "commit.msgpack", tmp_path / "aside"
        job.wait()
        record.rename(aside)
        assert next(checkpoints).step == 2
        aside.rename(record)
        assert [it.step for it in checkpoints] == [3, 9]


def test_a_follower_goes_on_in_a_root_that_was_deleted_and_made_again(tmp_path):
    root = tmp_path / "run"
    run_job(root, [1])
    run_job(root, [2])
    checkpoints = shardkeep.follow(root, timeout=0)
    assert [next(checkpoints).step, next(checkpoints).step] == [1, 2]
    shutil.rmtree(root)
    run_job(root, [0], job=2)
    assert [it.step for it in checkpoints] == [0]


def test_a_hold_is_renewed_while_it_is_needed_and_a_dead_followers_runs_out(tmp_path, monkeypatch):
    monkeypatch.setattr(marks, "LEASE_SECONDS", 60)
    monkeypatch.setattr(leases, "_RENEWALS_IN_A_LEASE", 600)
    run_job(tmp_path, [1])
    checkpoints = shardkeep.follow(tmp_path)
    (hold,) = Path(next(checkpoints)).glob("held-*")
    hold.write_text("1\n")
    deadline = time.monotonic() + 60
    while hold.read_text() == "1\n" and time.monotonic() < deadline:
        time.sleep(0.02)
    lease = hold.read_text()
    checkpoints.close()
    assert not any(thread.name == "shardkeep-lease" for thread in threading.enumerate())

    hold.write_text(lease)  # As a follower that was killed leaves it.
    with shardkeep.Checkpointer(tmp_path, keep_last=1) as job:
        job.resume(blank())
        job.save(2, state_of(2))
        job.wait()
        assert steps_in(tmp_path) == [1, 2]
        monkeypatch.setattr(marks, "LEASE_SECONDS", 0.05)
        time.sleep(0.06)
        hold.write_text("2\n")  # It has been renewed after all.
        job.save(3, state_of(3))
        job.wait()
        assert steps_in(tmp_path) == [1, 3]
        time.sleep(0.06)
        job.save(4, state_of(4))
    assert steps_in(tmp_path) == [4] and len(faults.attempts_in(tmp_path)) == 1


@pytest.mark.parametrize("seconds", [600, -600, 1e7])
def test_a_lease_holds_whatever_the_jobs_clock_says(tmp_path, monkeypatch, seconds):
    run_job(tmp_path, [1], keep_last=1)
    checkpoints, now, now_ns = shardkeep.follow(tmp_path), time.time, time.time_ns
    next(checkpoints)
    monkeypatch.setattr(time, "time", lambda: now() + seconds)
    monkeypatch.setattr(time, "time_ns", lambda: now_ns() + int(seconds * 1e9))
    run_job(tmp_path, [2, 3], keep_last=1)
    assert steps_in(tmp_path) == [1, 3]
    checkpoints.close()


def test_a_follower_that_cannot_write_warns_once_and_holds_nothing():
    objects = {}
    saved = run_job("root", [1, 2], filesystem=Objects(objects))
    refusing = faults.failing(lambda verb, _: verb in ("put", "delete"), errno.EACCES)
    with pytest.warns(shardkeep.CheckpointWarning, match="may delete") as caught:
        followed = list(shardkeep.follow("root", timeout=0, filesystem=Objects(objects, refusing)))
    assert followed == saved and len(caught) == 1


def test_a_follower_passes_over_damage_with_a_warning(tmp_path):
    saved = run_job(tmp_path, [1, 2, 3])
    faults.flip(Path(saved[0]) / "commit.msgpack")
    next(Path(saved[1]).glob("*.shard")).unlink()
    with pytest.warns(shardkeep.CheckpointWarning, match="Passed over") as caught:
        assert list(shardkeep.follow(tmp_path, timeout=0)) == saved[2:]
    assert len(caught) == 2


def test_a_follower_outlasts_an_outage_and_does_not_end_quietly_in_one():
    objects, refusals = {}, []
    down = faults.failing(lambda *_: refusals and refusals.pop(), errno.EACCES)
    run_job("root", [1], filesystem=Objects(objects))
    checkpoints = shardkeep.follow("root", timeout=3, filesystem=Objects(objects, down))
    assert next(checkpoints).step == 1
    run_job("root", [2], filesystem=Objects(objects))
    refusals += [True] * 2
    with pytest.warns(shardkeep.CheckpointWarning, match="Still following"):
        assert next(checkpoints).step == 2
        refusals += [True] * 1000
        with pytest.raises(shardkeep.StorageError):
            next(checkpoints)


@pytest.mark.parametrize("timeout", [-1, "5", float("nan")])
def test_a_wrong_timeout_is_refused_at_the_call(tmp_path, timeout):
    with pytest.raises(shardkeep.UsageError, match="timeout"):
        shardkeep.follow(tmp_path, timeout=timeout)


def scored(root, losses, **options):
    with shardkeep.Checkpointer(root, **options) as job:
        job.resume(blank())
        for step, loss in losses.items():
            job.save(step, state_of(step), metrics={"loss": loss})


@pytest.mark.parametrize(("mode", "best"), [("min", 2), ("max", 5)])
def test_the_best_step_is_that_of_the_recorded_rule(tmp_path, mode, best):
    root = tmp_path / "run"
    losses = {1: 3.0, 2: 1.0, 3: float("nan"), 4: 1.0, 5: 4.0, 6: 2.0}
    scored(root, losses, keep_last=9, keep_best=("loss", mode, 1))
    shardkeep.export(root, tmp_path / "best.pt", step="best")
    assert which(torch.load(tmp_path / "best.pt")) == restored(root, step="best") == (1, best)
    assert shardkeep.pin(root, step="best").step == best
    with shardkeep.Checkpointer(root) as job:
        assert job.resume(blank(), step="best").step == best


def test_an_abandoned_checkpoint_is_not_the_best(tmp_path):
    rules = {"keep_last": 9, "keep_best": ("loss", "min", 1)}
    scored(tmp_path, {1: 3.0, 2: 2.0, 3: 0.1}, **rules)
    shardkeep.copy(tmp_path, tmp_path, step=2)
    assert restored(tmp_path, step="best") == (1, 2)


def test_a_root_with_no_best_says_why(tmp_path):
    scored(tmp_path / "a", {1: 1.0})
    with pytest.raises(shardkeep.CheckpointNotFoundError, match="no `keep_best` rule"):
        shardkeep.load(tmp_path / "a", step="best")
    scored(tmp_path / "b", {1: 1.0}, keep_best=("accuracy", "max", 1))
    with pytest.raises(shardkeep.CheckpointNotFoundError, match="'accuracy'"):
        shardkeep.load(tmp_path / "b", step="best")
    with pytest.raises(shardkeep.UsageError, match='or "best"'):
        shardkeep.load(tmp_path / "b", step="latest")


def test_deletions_that_keep_failing_leave_one_notice_each():
    def through(verb, path, act):
        return faults.refuse(errno.EACCES) if verb == "delete" and is_denied else act()

    objects, is_denied = {}, True
    with shardkeep.Checkpointer("root", keep_last=1, filesystem=Objects(objects, through)) as job:
        with pytest.warns(shardkeep.CheckpointWarning, match="Could not delete"):
            for step in range(5):
                job.save(step, state_of(step))
                job.wait()
        assert sum("/expired-" in name for name in objects) == 4
        is_denied = False
        job.save(5, state_of(5))
    assert all("step-00000005" in name or "writers" in name for name in objects)


@pytest.mark.parametrize("step", [60, 100])
def test_follow_yields_a_rollback_that_comes_while_it_waits_for_a_later_step(
    tmp_path, monkeypatch, step
):
    def sleep(_):
        resumed, saved = meanwhile.pop(0)
        if resumed:
            job.resume(blank(), step=resumed)
        job.save(saved, state_of(saved)).result()

    meanwhile = [(None, 50), (None, 100), (50, step), (None, 110)]
    monkeypatch.setattr(pins, "time", SimpleNamespace(monotonic=time.monotonic, sleep=sleep))
    with (
        shardkeep.Checkpointer(tmp_path) as job,
        contextlib.closing(shardkeep.follow(tmp_path, after=100)) as follower,
    ):
        assert next(follower).step == step
        assert meanwhile == [(None, 110)]


def test_follow_starts_after_a_step_and_then_yields_a_rollbacks_saves_too(tmp_path):
    with shardkeep.Checkpointer(tmp_path) as job:
        follower = shardkeep.follow(tmp_path, after=20, timeout=0)
        for step in (0, 10, 20, 30):
            job.save(step, state_of(step)).result()
        assert next(follower).step == 30
        job.resume(blank(), step=10)
        job.save(15, state_of(15)).result()
        assert [it.step for it in follower] == [15]
    assert [it.step for it in shardkeep.follow(tmp_path, after=0, timeout=0)] == [10, 15]
    with pytest.raises(shardkeep.UsageError, match="`after` must be an int"):
        shardkeep.follow(tmp_path, after="best")


def test_unpinning_reports_the_marks_that_stay(tmp_path):
    pinned = shardkeep.pin(run_job(tmp_path, [1])[0])
    Path(pinned, marks.DAMAGED).touch()
    assert shardkeep.unpin(pinned).marks == {"damaged"}
