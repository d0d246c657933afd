"""What `remove` and `thin` both refuse, and how they stand beside a job's retention."""

import functools
import shutil
from pathlib import Path

import pytest
import torch

import shardkeep
from shardkeep import UsageError
from shardkeep.shard_io.catalog import leases, replacement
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
    assert shardkeep.remove(tmp_path) == third.path and not Path(third).exists()
    assert restored(tmp_path) == (1, 2)
    with pytest.raises(shardkeep.CheckpointNotFoundError):
        shardkeep.remove(third)
    shardkeep.remove(second, force=True)
    assert steps_in(tmp_path) == []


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
    with pytest.raises(UsageError, match="last checkpoint that its run could resume"):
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
        shardkeep.remove(tmp_path)
    with pytest.warns(shardkeep.CheckpointWarning, match="is abandoned"):
        shardkeep.remove(tmp_path, step=5)
    shardkeep.remove(tmp_path)
    assert restored(tmp_path) == (1, 1)


@pytest.mark.filterwarnings("ignore:This job has one node")
def test_what_fast_saves_rest_on_needs_force_and_a_nodes_part_is_refused(tmp_path):
    with shardkeep.Checkpointer(tmp_path / "root", local=tmp_path / "local") as job:
        job.save(1, state_of(1)).result(), job.save(2, state_of(2)).result()
        on_node = job.save(3, state_of(3), durable=False).result()
        with pytest.raises(UsageError, match="fast saves on its nodes"):
            shardkeep.remove(tmp_path / "root")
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
def test_retention_spares_the_checkpoint_whose_replacement_has_just_been_taken_away(call):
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
    replace = replacement.os.replace
    monkeypatch.setattr(replacement, "os", type("os", (), {"replace": suspended}))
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
    with pytest.raises(shardkeep.CheckpointError, match="has begun to delete"):
        thin(first)
    assert set(Path(first).iterdir()) == files and restored(first) == (1, 1)


def test_clearing_up_spares_the_files_that_a_later_thinning_is_writing(tmp_path):
    first, _ = run_job(tmp_path, [1, 2])
    shardkeep.thin(first, only=["weights", "more"])
    old, later = (Path(first, f"rank-00000-0-{number}-0123abcd.shard") for number in (1, 2))
    old.touch(), later.touch()
    shardkeep.thin(first, only=["weights", "more"])
    assert later.exists() and not old.exists()
