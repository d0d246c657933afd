"""A job that resumed the newest checkpoint never buries what another job has committed since."""

import warnings

import pytest

import shardkeep
from shardkeep import SupersededError
from tests.support import faults
from tests.support.faults import Objects, blank, restored, run_job, state_of, steps_in
from tests.support.nodes import crash


@pytest.fixture(params=["disk", "store"])
def where(request, tmp_path):
    return (tmp_path, {}) if request.param == "disk" else ("run", {"filesystem": Objects({})})


def save_and_wait(job, step):
    job.save(step, state_of(step, job=2))
    job.wait()


@pytest.mark.parametrize(("before", "step"), [([], None), ([100], None), ([50, 100], 100)])
def test_a_late_job_is_refused_and_goes_on_after_another_resume(where, before, step):
    """To name the newest checkpoint is no rollback."""
    root, options = where
    run_job(root, before, **options)
    with shardkeep.Checkpointer(root, **options) as ahead:
        ahead.resume(blank())
        ahead.save(100, state_of(100)).result() if before else None
        late = shardkeep.Checkpointer(root, keep_last=1, **options)
        late.resume(blank(), step=step)
        ahead.save(1000, state_of(1000)).result()
        for _ in range(2):
            with pytest.raises(SupersededError, match="has committed step 1000"):
                save_and_wait(late, 101)
        ahead.save(1001, state_of(1001)).result()  # The refused job has not displaced this one.
    assert restored(root, **options) == (1, 1001)
    with late:
        assert late.resume(blank()).step == 1001
        save_and_wait(late, 1002)
    assert restored(root, **options) == (2, 1002)


def test_an_explicit_rollback_may_abandon_commits_that_it_has_not_seen(where):
    root, options = where
    with shardkeep.Checkpointer(root, **options) as ahead:
        ahead.save(100, state_of(100))
        ahead.save(200, state_of(200)).result()
        late = shardkeep.Checkpointer(root, **options)
        late.resume(blank(), step=100)
        ahead.save(1000, state_of(1000))
    with late:
        save_and_wait(late, 101)
    assert restored(root, **options) == (2, 101)


def test_a_commit_that_lands_just_before_the_claim_is_not_buried():
    def commit_first(verb, path, act):
        if verb == "put" and "writers" in path and not steps_in("run", **plain)[1:]:
            ahead.save(1000, state_of(1000)).result()
        return act()

    objects = {}
    plain = {"filesystem": Objects(objects)}
    with shardkeep.Checkpointer("run", **plain) as ahead:
        ahead.save(100, state_of(100)).result()
        with shardkeep.Checkpointer("run", filesystem=Objects(objects, commit_first)) as late:
            late.resume(blank())
            with pytest.raises(SupersededError, match="has committed step 1000"):
                save_and_wait(late, 101)
    assert restored("run", **plain) == (1, 1000)


def test_a_late_job_spares_newer_fast_commits_on_its_nodes(tmp_path):
    root, local = tmp_path / "root", tmp_path / "local"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This job has one node|Step 100 was resumed")
        with shardkeep.Checkpointer(root, local=local) as ahead:
            ahead.save(100, state_of(100)).result()
            with shardkeep.Checkpointer(root, local=local) as late:
                late.resume(blank())
                ahead.save(1000, state_of(1000), durable=False).result()
                late.save(101, state_of(101, job=2), durable=False)
                assert "has committed step 1000" in str(faults.outcome(late.wait))
    assert restored(root) == (1, 1000)


@pytest.mark.filterwarnings("ignore::shardkeep.CheckpointWarning")
def test_a_fast_commit_with_a_damaged_record_is_not_taken_for_another_jobs_progress(tmp_path):
    root, local = tmp_path / "root", tmp_path / "local"
    with shardkeep.Checkpointer(root, local=local) as job:
        job.save(1, state_of(1)).result()
        job.save(2, state_of(2), durable=False).result()
        crash(job)
    (record,) = local.glob("**/step-00000002*/commit.msgpack")
    record.write_bytes(b"")
    with shardkeep.Checkpointer(root, local=local) as job:
        assert job.resume(blank()).step == 1
        save_and_wait(job, 2)
    assert restored(root) == (2, 2)
