"""Claims, runs, and what a job may and may not delete."""

import errno
import os
import shutil
from pathlib import Path

import pytest

import shardkeep
from shardkeep import Checkpointer, CheckpointWarning, SupersededError
from shardkeep.common import records
from tests.support import faults
from tests.support.faults import attempts_in, blank, restored, run_job, state_of, steps_in


def test_checkpoints_are_ordered_by_commit_and_not_by_step(tmp_path):
    run_job(tmp_path, [10, 20])
    run_job(tmp_path, [5], job=2)
    assert steps_in(tmp_path) == [10, 20, 5]
    assert restored(tmp_path) == (2, 5)


def test_a_job_that_forgets_to_resume_warns_and_deletes_none_of_the_old_run(tmp_path):
    run_job(tmp_path, [10, 20])
    with pytest.warns(CheckpointWarning, match="step 20 of another run"):
        run_job(tmp_path, [1, 2], job=2, resume=False, keep_last=1)
    run_job(tmp_path, [3], job=3, keep_last=1)
    assert steps_in(tmp_path) == [10, 20, 3]


def test_going_back_to_a_step_spares_what_came_after_it(tmp_path):
    run_job(tmp_path, [1, 2, 3])
    with Checkpointer(tmp_path, keep_last=1) as checkpointer:
        checkpointer.resume(blank(), step=2)
        checkpointer.save(3, state_of(3, 2))
    assert steps_in(tmp_path) == [3, 3]
    assert restored(tmp_path, step=3) == (2, 3)


def test_the_rules_hold_across_jobs(tmp_path):
    losses = {1: 0.5, 2: 0.1, 3: float("nan"), 4: 0.9, 5: 0.7, 6: 0.8, 7: 0.6}
    for steps in ([1, 2, 3], [4, 5], [6, 7]):
        with Checkpointer(tmp_path, keep_every=4, keep_best=("loss", "min", 1)) as checkpointer:
            checkpointer.resume(blank())
            for step in steps:
                checkpointer.save(step, state_of(step), metrics={"loss": losses[step]})
    assert steps_in(tmp_path) == [2, 4, 7]


def test_keep_best_warns_if_no_save_has_its_metric(tmp_path):
    with pytest.warns(CheckpointWarning, match="'loss'"):
        run_job(tmp_path, [1, 2], keep_best=("loss", "min", 1))


def test_a_job_that_only_opens_or_resumes_supersedes_nobody(tmp_path):
    with Checkpointer(tmp_path) as training:
        training.save(1, state_of(1)).result()
        run_job(tmp_path, [])
        assert training.save(2, state_of(2)).result().step == 2


def test_the_later_opening_wins_even_if_the_earlier_job_saves_later(tmp_path):
    with Checkpointer(tmp_path) as earlier:
        run_job(tmp_path, [1], job=2)
        with pytest.warns(CheckpointWarning, match="another run"):
            earlier.save(9, state_of(9))
        with pytest.raises(SupersededError, match=f"process {os.getpid()}"):
            earlier.wait()
    assert steps_in(tmp_path) == [1]


@faults.stops_before_a_commit
def test_a_zombies_late_commit_is_not_acknowledged_and_hides_nothing(tmp_path):
    def before_the_record_lands(verb, path, act):
        if verb == "put" and "step-00000009" in path and path.endswith("commit.msgpack"):
            run_job("root", [2], job=2, keep_last=1, filesystem=faults.Objects(objects))
        return act()

    objects = {}
    with pytest.raises(SupersededError):
        run_job(
            "root", [1, 9], keep_last=1, filesystem=faults.Objects(objects, before_the_record_lands)
        )
    assert restored("root", filesystem=faults.Objects(objects)) == (2, 2)


def test_a_job_whose_root_was_emptied_claims_it_again(tmp_path):
    with Checkpointer(tmp_path / "run", keep_last=1) as checkpointer:
        checkpointer.save(1, state_of(1))
        checkpointer.wait()
        shutil.rmtree(tmp_path / "run")
        checkpointer.save(2, state_of(2))
    assert len(list(tmp_path.glob("run/writers/*-*"))) == 1
    assert restored(tmp_path / "run") == (1, 2)


def test_a_renamed_checkpoint_loads_is_left_alone_and_takes_no_place(tmp_path):
    with Checkpointer(tmp_path, keep_last=2) as checkpointer:
        saved = [checkpointer.save(step, state_of(step)).result() for step in (1, 2)]
        checkpointer.wait()
        os.rename(saved[1].path, tmp_path / "best")
        checkpointer.save(3, state_of(3))
    assert steps_in(tmp_path) == [1, 3]
    assert restored(tmp_path / "best") == (1, 2)


def test_retention_removes_a_link_and_not_the_checkpoint_it_leads_to(tmp_path):
    original = Path(run_job(tmp_path / "old", [1])[0].path)
    (tmp_path / "new").mkdir()
    (tmp_path / "new" / original.name).symlink_to(original)
    run_job(tmp_path / "new", [2], job=2, keep_last=1)
    assert steps_in(tmp_path / "new") == [2]
    assert restored(original) == (1, 1)


@faults.stops_before_a_commit
def test_a_copy_that_is_still_arriving_is_not_cleaned_up(tmp_path):
    original = Path(run_job(tmp_path / "old", [1])[0].path)
    copy = tmp_path / "new" / original.name
    shutil.copytree(original, copy, ignore=shutil.ignore_patterns("commit*"))
    run_job(tmp_path / "new", [2, 3], keep_last=1)
    assert len(os.listdir(copy)) == 2


def test_someones_file_in_an_expired_checkpoint_stays(tmp_path):
    notes = Path(run_job(tmp_path, [1])[0].path, "evaluation.json")
    notes.write_text("{}")
    run_job(tmp_path, [2, 3], keep_last=1)
    assert list(notes.parent.iterdir()) == [notes] and steps_in(tmp_path) == [3]


@pytest.mark.parametrize(("call", "number"), [("rmdir", errno.ENOTEMPTY), ("unlink", errno.EBUSY)])
def test_a_failed_deletion_is_a_warning_and_is_tried_again(tmp_path, call, number):
    with Checkpointer(tmp_path, keep_last=1) as checkpointer:
        checkpointer.save(1, state_of(1)).result()
        with (
            faults.system_calls(faults.failing(lambda name, _: name == call, number)),
            pytest.warns(CheckpointWarning, match=errno.errorcode[number]),
        ):
            checkpointer.save(2, state_of(2))
            checkpointer.wait()
        checkpointer.save(3, state_of(3))
    assert len(attempts_in(tmp_path)) == 1


def test_a_commit_record_that_cannot_be_read_is_not_taken_for_absent(tmp_path):
    run_job(tmp_path, [1])
    unreadable = faults.failing(lambda name, path: "00000001" in path and "commit" in path)
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.resume(blank())
        gate = faults.Gate(faults.commit_rename)
        with faults.system_calls(gate):
            checkpointer.save(2, state_of(2))
            gate.reached.wait()
        with faults.system_calls(unreadable), pytest.warns(CheckpointWarning, match="EIO"):
            gate.opened.set()
            checkpointer.wait()
    assert restored(tmp_path, step=1) == (1, 1)


def test_a_failure_once_the_record_is_begun_is_an_unknown_outcome_and_deletes_nothing(tmp_path):
    def lose_the_reply(name, path, act):
        result = act()
        return faults.refuse() if faults.commit_rename(name, path) else result

    with Checkpointer(tmp_path, keep_last=1) as checkpointer:
        checkpointer.save(1, state_of(1)).result()
        with faults.system_calls(lose_the_reply), pytest.raises(shardkeep.OutcomeUnknownError):
            checkpointer.save(2, state_of(2))
            checkpointer.wait()
        assert [restored(tmp_path, step=step) for step in (1, 2)] == [(1, 1), (1, 2)]
        checkpointer.save(3, state_of(3))
    assert len(attempts_in(tmp_path)) == 1


def test_a_commit_that_could_not_be_read_back_is_never_made(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_BYTES", 5000)
    with pytest.raises(shardkeep.UsageError, match="limits"), Checkpointer(tmp_path) as job:
        job.save(1, state_of(1), metrics={"note": "x" * 5000})
    assert attempts_in(tmp_path) == []


def test_save_and_a_checkpointer_refuse_each_others_paths(tmp_path):
    checkpoint = run_job(tmp_path / "run", [1])[0]
    shardkeep.save(state_of(2), tmp_path / "run/best", step=2)
    (tmp_path / "file").write_text("notes")
    for path in (tmp_path / "run", checkpoint.path, tmp_path / "file"):
        with pytest.raises(shardkeep.UsageError):
            shardkeep.save(state_of(3), path)
    with pytest.raises(shardkeep.UsageError, match=r"shardkeep\.save"):
        run_job(tmp_path / "run/best", [4])
    assert [restored(tmp_path / name) for name in ("run", "run/best")] == [(1, 1), (1, 2)]


@pytest.mark.parametrize("saved_before", [False, True])
@pytest.mark.filterwarnings("ignore:.*was copied there by another tool")
def test_a_checkpoint_copied_in_after_opening_cannot_outrank_the_jobs_saves(tmp_path, saved_before):
    original = Path([run_job(tmp_path / "old", [n])[0] for n in (1, 2, 3)][-1].path)
    with Checkpointer(tmp_path / "new") as checkpointer:
        if saved_before:
            checkpointer.save(0, state_of(0)).result()
        shutil.copytree(original, tmp_path / "new" / original.name)
        checkpointer.resume(blank())
        with pytest.raises(shardkeep.UsageError, match="Open the Checkpointer again"):
            checkpointer.save(4, state_of(4))
    run_job(tmp_path / "new", [4])  # With no claim of the old job there, only the name tells.
    assert restored(tmp_path / "new") == (1, 4)


def test_a_checkpoint_that_lacks_a_file_takes_no_intact_ones_place(tmp_path):
    saved = run_job(tmp_path, [1, 2, 3])
    next(Path(saved[1].path).glob("*.shard")).unlink()
    run_job(tmp_path, [4], keep_last=3)
    assert steps_in(tmp_path) == [1, 2, 3, 4]


def test_a_job_that_is_superseded_while_writing_begins_no_commit_record(tmp_path):
    def through(verb, path, act):
        if verb == "put" and "step-00000009" in path:
            written.append(os.path.basename(path))
            if path.endswith("1.shard"):  # The index, which is last.
                objects[f"root/writers/7-{'0' * 22}"] = b""
        return act()

    objects, written = {}, []
    with pytest.raises(SupersededError):
        run_job("root", [9], filesystem=faults.Objects(objects, through))
    assert "manifest.msgpack" in written and "commit.msgpack" not in written


def test_save_goes_on_after_another_process_has_saved_to_its_path(tmp_path):
    shardkeep.save(state_of(1), tmp_path, step=1)
    (tmp_path / f"writers/7-{'0' * 22}").touch()
    shardkeep.save(state_of(2), tmp_path, step=2)
    assert restored(tmp_path) == (1, 2)


def test_going_back_within_a_job_spares_what_an_earlier_job_saved_after_that_step(tmp_path):
    run_job(tmp_path, [1, 2, 3])
    with Checkpointer(tmp_path, keep_last=4) as checkpointer:
        checkpointer.resume(blank())
        checkpointer.save(4, state_of(4))
        checkpointer.resume(blank(), step=1)
        for step in (5, 6, 7, 8):
            checkpointer.save(step, state_of(step))
    assert steps_in(tmp_path) == [2, 3, 5, 6, 7, 8]


def test_a_checkpoint_renamed_to_another_attempts_name_is_left_alone(tmp_path):
    first = run_job(tmp_path, [1, 2])[0].path
    os.rename(first, first.replace("step-00000001", "step-00000000"))
    run_job(tmp_path, [3], keep_last=1)
    assert steps_in(tmp_path) == [1, 3]


@pytest.mark.parametrize("name", ["manifest.msgpack", "rank-00000-0.shard"])
def test_a_file_that_the_store_cuts_short_fails_the_save_and_costs_no_checkpoint(name):
    def cut_short(verb, path, act):
        result = act()
        if verb == "put" and "step-00000002" in path and path.endswith(name):
            objects[path] = objects[path][:-1]
        return result

    objects = {}
    store = faults.Objects(objects, cut_short)
    with pytest.raises(shardkeep.StorageError, match=f"cuts them short.*{name}"):
        faults.run_job("run", [1, 2], keep_last=1, timeout=1, filesystem=store)
    assert faults.restored("run", filesystem=store) == (1, 1)
