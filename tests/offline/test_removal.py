"""What `remove` and `thin` both refuse, and how they stand beside a job's retention."""

import contextlib
import functools
import os
import shutil
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import shardkeep
from shardkeep import UsageError
from shardkeep.cli import app
from shardkeep.shard_io.catalog import leases, marks, thinned_commit
from tests.support import faults
from tests.support.faults import Objects, blank, restored, run_job, state_of, steps_in

thin = functools.partial(shardkeep.thin, only="weights")
both = pytest.mark.parametrize("call", [shardkeep.remove, thin], ids=["remove", "thin"])


def resumable(root, **options):
    found = shardkeep.checkpoints(root, all=True, **options)
    return [it.step for it in found if "thinned" not in it.marks]


def test_remove_deletes_one_checkpoint_and_no_file_of_the_users(tmp_path):
    first, second, third = run_job(tmp_path, [1, 2, 3])
    Path(first, "notes.txt").write_text("mine")
    assert shardkeep.remove(tmp_path, step=1) == first.path
    assert [it.name for it in Path(first).iterdir()] == ["notes.txt"]
    assert shardkeep.remove(tmp_path, force=True) == third.path and not Path(third).exists()
    assert restored(tmp_path) == (1, 2)
    with pytest.raises(shardkeep.CheckpointNotFoundError):
        shardkeep.remove(third)
    shardkeep.remove(second, force=True)
    assert steps_in(tmp_path) == []


@both
def test_of_several_checkpoints_none_is_taken_unasked(tmp_path, call):
    run_job(tmp_path, [1, 2, 3])
    with pytest.raises(UsageError, match="it has steps 3, 2, 1"):
        call(tmp_path)
    assert resumable(tmp_path) == [1, 2, 3]
    call(tmp_path, force=True)
    assert resumable(tmp_path) == [1, 2]


def test_a_second_step_on_the_command_line_is_refused(tmp_path):
    run_job(tmp_path, [1, 2, 3])
    result = CliRunner().invoke(app, ["rm", str(tmp_path), "--step", "1", "--step=2"])
    assert result.exit_code == 2 and resumable(tmp_path) == [1, 2, 3]


@both
@pytest.mark.filterwarnings("ignore:(This job has one node|Fell back)")
def test_what_the_nodes_would_bring_back_needs_force_and_the_remedy_works(tmp_path, call):
    root, local = tmp_path / "root", tmp_path / "local"
    with contextlib.suppress(KeyError), shardkeep.Checkpointer(root, local=local) as job:
        for step in (1, 2, 3):
            job.save(step, state_of(step)).result()
        raise KeyError
    mark = Path(shardkeep.checkpoints(root)[-1].path, marks.DAMAGED)
    mark.touch()
    with pytest.raises(UsageError, match="would bring back"):
        call(root, step=2)  # No usable checkpoint is above it.
    mark.unlink()
    call(root, step=1)
    with pytest.raises(UsageError, match="shardkeep clean LOCAL --delete --idle 0"):
        call(root, step=3)
    with pytest.warns(shardkeep.CheckpointWarning, match="would bring back"):
        call(root, step=3, force=True)
    CliRunner().invoke(app, ["clean", str(local), "--delete", "--idle", "0"])
    with shardkeep.Checkpointer(root, local=local) as job:
        assert job.resume(blank()).step == 2


def test_a_thinned_copy_does_not_end_the_run_in_another_root(tmp_path):
    thinned = thin(run_job(tmp_path / "a", [1, 2])[0])
    run_job(tmp_path / "b", [7])
    with pytest.raises(UsageError, match="not continue from step 7"):
        shardkeep.copy(thinned, tmp_path / "b")
    assert restored(tmp_path / "b") == (1, 7)
    shardkeep.copy(thinned, tmp_path / "c"), shardkeep.copy(thinned, tmp_path / "c")


def test_a_removal_that_retention_overtakes_says_so(tmp_path, monkeypatch):
    def replace(source, target):
        monkeypatch.undo()
        shutil.rmtree(first)
        os.replace(source, target)

    first, _ = run_job(tmp_path, [1, 2])
    monkeypatch.setattr(os, "replace", replace)  # The first is that of the deletion marker.
    with pytest.raises(shardkeep.CheckpointNotFoundError, match="deleted just now"):
        shardkeep.remove(first)


def test_a_lease_that_comes_too_late_does_not_fail_the_removal(tmp_path, monkeypatch):
    def rmdir(path):
        monkeypatch.undo()
        Path(path, marks.new_lease_name()).touch()
        os.rmdir(path)

    first, _ = run_job(tmp_path, [1, 2])
    monkeypatch.setattr(os, "rmdir", rmdir)
    assert shardkeep.remove(first) == first.path and resumable(tmp_path) == [2]


def test_a_second_removal_finishes_one_that_was_killed_at_any_request():
    def through(verb, path, act):
        images.append(dict(objects))
        return act()

    objects, images = {}, []
    first, _ = run_job("root", [1, 2], filesystem=Objects(objects))
    shardkeep.remove(first, filesystem=Objects(objects, through))
    for image in {frozenset(it.items()) for it in images} - {frozenset(objects.items())}:
        for source, step in ((first, None), (first, 1), ("root", 1)):
            shardkeep.remove(source, step=step, filesystem=Objects(left := dict(image)))
            assert left == objects


@pytest.mark.parametrize("step", [None, "best"])
def test_repeating_a_killed_removal_of_the_newest_or_best_takes_no_other(tmp_path, step):
    first, second = run_job(tmp_path, [1, 2])
    Path(second, marks.new_deletion_marker()).touch()
    Path(second, "commit.msgpack").unlink()
    with pytest.raises(UsageError, match=r"removal of step 2 .* is unfinished"):
        shardkeep.remove(tmp_path, step=step, force=True)
    assert shardkeep.remove(tmp_path, step=2) == second.path and restored(first) == (1, 1)


def test_a_half_done_removal_gets_no_pin_and_can_be_taken_back(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "DECIDED_WITHIN", 0)
    first, _ = run_job(tmp_path, [1, 2])
    (marker := Path(first, marks.new_deletion_marker())).touch()
    for call in (shardkeep.pin, thin):
        with pytest.raises(shardkeep.CheckpointError, match=f"deleting {marker.name}"):
            call(first)
    marker.unlink()
    assert thin(first).marks == {"thinned"}


def test_a_link_needs_no_force_and_a_copy_is_told_why_it_does(tmp_path):
    first, _ = run_job(tmp_path / "root", [1, 2])
    (tmp_path / "best").symlink_to(first)
    shardkeep.remove(tmp_path / "best")
    assert not (tmp_path / "best").is_symlink() and restored(first) == (1, 1)
    with pytest.raises(UsageError, match="is not in a root"):
        shardkeep.remove(shutil.copytree(first, tmp_path / "backup"))


@both
def test_force_overrides_no_pin_and_no_lease(tmp_path, call):
    run_job(tmp_path, [1, 2, 3])
    shardkeep.pin(tmp_path, step=2)
    with pytest.raises(UsageError, match="is pinned"):
        call(tmp_path, step=2, force=True)
    follower = shardkeep.follow(tmp_path)
    with pytest.raises(UsageError, match="has a lease"):
        call(next(follower), force=True)
    follower.close()
    call(tmp_path, step=1)
    assert resumable(tmp_path) == [2, 3]


@both
@pytest.mark.filterwarnings("ignore:.*(another run|has diverged)")
@pytest.mark.parametrize("other", ["thinned", "damaged", "abandoned", "diverged", "another run"])
def test_a_runs_last_resumable_checkpoint_needs_force(tmp_path, call, other):
    with shardkeep.Checkpointer(tmp_path) as job:
        weight = torch.nn.Parameter(torch.ones(3))
        first = job.save(1, state_of(1) | {"weight": weight}).result()
        weight.data[0] = float("nan" if other == "diverged" else 1)
        if other != "another run":
            second = job.save(2, state_of(2) | {"weight": weight}).result()
        if other == "abandoned":
            job.resume(blank() | {"weight": weight}, step=1)
            thin(job.save(3, state_of(3)).result())
    if other == "another run":
        run_job(tmp_path, [2], resume=False)
    elif other == "thinned":
        thin(second)
    elif other == "damaged":  # Nobody has found it yet.
        faults.flip(Path(second, "rank-00000-0.shard"))
    why = "only checkpoint of its run" if other == "another run" else "last checkpoint that its run"
    with pytest.raises(UsageError, match=why):
        call(first)
    assert 1 in resumable(tmp_path)
    call(first, force=True)
    assert 1 not in resumable(tmp_path)


def test_a_removal_that_would_undo_a_rollback_needs_force(tmp_path):
    with shardkeep.Checkpointer(tmp_path) as job:
        job.save(1, state_of(1)), job.save(5, state_of(5))
        job.resume(blank(), step=1)
        job.save(2, state_of(2))
    with pytest.raises(UsageError, match=r"would go on from step-00000005.*abandoned"):
        shardkeep.remove(tmp_path, step=2)
    with pytest.warns(shardkeep.CheckpointWarning, match="is abandoned"):
        shardkeep.remove(tmp_path, step=5)
    shardkeep.remove(tmp_path, step=2)
    assert restored(tmp_path) == (1, 1)


@pytest.mark.filterwarnings("ignore:This job has one node")
def test_what_fast_saves_rest_on_needs_force_and_a_nodes_part_is_refused(tmp_path):
    with shardkeep.Checkpointer(tmp_path / "root", local=tmp_path / "local") as job:
        job.save(1, state_of(1)).result(), job.save(2, state_of(2)).result()
        on_node = job.save(3, state_of(3), durable=False).result()
        with pytest.raises(UsageError, match="fast saves on its nodes"):
            shardkeep.remove(tmp_path / "root", step=2)
        with pytest.raises(UsageError, match="one node's part"):
            thin(on_node, force=True)


def test_a_checkpoint_whose_record_is_damaged_can_be_removed(tmp_path):
    faults.flip(Path(run_job(tmp_path, [1, 2])[1], "commit.msgpack"))
    shardkeep.remove(tmp_path, step=2)
    assert len(faults.attempts_in(tmp_path)) == 1 and restored(tmp_path) == (1, 1)


@both
def test_neither_reaches_through_a_link_or_touches_another_tools_file(tmp_path, call):
    (saved,) = run_job(tmp_path / "root", [1])
    (tmp_path / "link").symlink_to(saved)
    shutil.copytree(saved, tmp_path / "farm", copy_function=lambda a, b: Path(b).symlink_to(a))
    faults.outcome(call, tmp_path / "link", force=True)
    call(tmp_path / "farm", force=True)
    assert restored(saved) == (1, 1)
    torch.save(blank(), tmp_path / "state.pt")
    with pytest.raises(UsageError, match="is no Shardkeep checkpoint"):
        call(tmp_path / "state.pt", force=True)


def before(matches, interruption, objects):
    """A client that calls `interruption` once, before the first request that `matches`."""
    pending = [interruption]

    def through(verb, path, act):
        if pending and matches(verb, path):
            pending.pop()()
        return act()

    return Objects(objects, through)


def marker_put(verb, path):
    return verb == "put" and ("expired-" in path or "thinning-" in path)


@both
def test_retention_spares_the_checkpoint_whose_survivor_has_just_been_taken_away(call):
    store = Objects(objects := {})
    client = before(marker_put, lambda: call("root", step=2, filesystem=store), objects)
    run_job("root", [1, 2], keep_last=1, filesystem=client)
    assert resumable("root", filesystem=store) == [1]


@both
@pytest.mark.parametrize("steps", [(1, 2), (2, 1)])
def test_two_calls_at_once_do_not_take_both_checkpoints(call, steps):
    store = Objects(objects := {})
    run_job("root", [1, 2], filesystem=store)
    rival = functools.partial(faults.outcome, call, "root", step=steps[1], filesystem=store)
    faults.outcome(call, "root", step=steps[0], filesystem=before(marker_put, rival, objects))
    assert len(resumable("root", filesystem=store)) == 1


@both
def test_a_pin_that_comes_at_the_last_moment_holds(call):
    store = Objects(objects := {})
    first, _ = run_job("root", [1, 2], filesystem=store)
    client = before(marker_put, lambda: shardkeep.pin(first, filesystem=store), objects)
    files = set(objects)
    with pytest.raises(UsageError, match="is pinned"):
        call(first, filesystem=client)
    assert set(objects) - files == {f"{first.path}/pinned"} and set(objects) > files


@pytest.mark.parametrize("rival", ["pin", "thin", "remove"])
def test_a_thinning_that_was_suspended_at_its_last_step_undoes_nothing(
    tmp_path, monkeypatch, rival
):
    def suspended(*paths):
        monkeypatch.undo()
        monkeypatch.setattr(leases, "DECIDED_WITHIN", 0)
        call = getattr(shardkeep, rival)
        call(first, only="more") if rival == "thin" else call(first)
        return replace(*paths)

    first, _ = run_job(tmp_path, [1, 2])
    replace = thinned_commit.os.replace
    monkeypatch.setattr(thinned_commit, "os", type("os", (), {"replace": suspended}))
    with pytest.raises(shardkeep.CheckpointError):
        thin(first)
    if rival == "remove":
        assert not Path(first).exists()
    else:
        left = shardkeep.load(shardkeep.verify(first))
        assert set(left) == ({"more"} if rival == "thin" else set(blank()))


@both
def test_the_older_checkpoint_that_a_call_relies_on_is_held_until_that_is_done(call):
    def changes_record(verb, path):
        return verb in ("put", "delete") and path.endswith("commit.msgpack")

    def rival():
        with pytest.raises(UsageError, match="has a lease"):
            call("root", step=1, filesystem=store)

    store = Objects(objects := {})
    run_job("root", [1, 2], filesystem=store)
    call("root", step=2, filesystem=before(changes_record, rival, objects))
    assert resumable("root", filesystem=store) == [1]


def test_a_thinning_that_another_has_overtaken_brings_nothing_back():
    store = Objects(objects := {})
    saved = shardkeep.save(state_of(1, size=4), "root", filesystem=store)
    rival = functools.partial(shardkeep.thin, saved, only="more", force=True, filesystem=store)
    with pytest.raises(UsageError, match="was thinned, and has only more"):
        thin(saved, force=True, filesystem=before(marker_put, rival, objects))
    assert list(shardkeep.load(saved, filesystem=store)) == ["more"]


def test_a_checkpoint_that_a_job_has_begun_to_delete_is_not_thinned(tmp_path):
    first, _ = run_job(tmp_path, [1, 2])
    Path(first, f"expired-{'0' * 16}").touch()
    files = set(Path(first).iterdir())
    with pytest.raises(shardkeep.CheckpointError, match="had begun to delete"):
        thin(first)
    assert set(Path(first).iterdir()) == files and restored(first) == (1, 1)


def test_clearing_up_spares_the_files_that_a_later_thinning_is_writing(tmp_path):
    first, _ = run_job(tmp_path, [1, 2])
    shardkeep.thin(first, only=["weights", "more"])
    old, later = (Path(first, f"rank-00000-0-{number}-0123abcd.shard") for number in (1, 2))
    old.touch(), later.touch()
    shardkeep.thin(first, only=["weights", "more"])
    assert later.exists() and not old.exists()
