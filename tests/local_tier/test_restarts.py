"""A restart, an evaluator or a job on a clone of the root loses nothing that the nodes hold."""

import dataclasses
import errno
import logging
import shutil

import pytest

from shardkeep.common import records
from tests.local_tier.test_divergence import in_root, resume, run, save, state_of
from tests.support import faults
from tests.support.nodes import Site, refusing_puts, until

pytestmark = pytest.mark.filterwarnings("ignore:This job has one node")


def killed_in_flush(site, flushed, last, **options):
    """What a kill leaves once step `last` is on the nodes, while an earlier flush is held up."""
    left = Site(site.folder / "left")

    def body(me):
        save(me, [8])
        gate = site.gate("put", f"step-{flushed:08d}")
        for step in range(9, last + 1):
            metrics = {"loss": abs(step - flushed)} if step >= flushed else None
            me.checkpointer.save(step, state_of(step), durable=False, metrics=metrics)
        assert gate.reached.wait(60)
        until(lambda: last in site.steps_on("a"))
        until(lambda: len(list(site.folder.glob("a/*/*/step-*"))) == len({flushed, last}))
        shutil.copytree(site.folder / "a", left.folder / "a")
        left.objects.update(site.objects)
        gate.opened.set()

    assert site.job("a", body, **options) == [None]
    return left


@pytest.mark.parametrize("last", [10, 12])
@pytest.mark.parametrize("rule", [{"keep_every": 10}, {"keep_best": ("loss", "min", 1)}])
def test_a_restart_finishes_the_flush_of_a_step_that_is_to_be_kept(site, last, rule):
    site = killed_in_flush(site, 10, last, keep_last=1, **rule)
    assert run(site, [13, 14, 15], resumes=True, keep_last=1, **rule) == last
    best = ("best",) if "keep_best" in rule else ()
    assert in_root(site) == [(10, *best), (15,)] and not site.files("a")


def test_a_flush_that_a_restart_has_finished_does_not_hide_the_newer_fast_commit(site):
    def body(me):
        resume(me)
        full = faults.failing(
            lambda name, path: name == "pwrite" and "step-00000013" in path, errno.ENOSPC
        )
        with faults.system_calls(full):
            return faults.outcome(save, me, [13])

    site = killed_in_flush(site, 10, 12, keep_every=10)
    assert isinstance(site.job("a", body, crashes=True)[0], OSError)
    assert in_root(site) == [(8,), (10,)]
    assert site.job("a", resume) == [12] and in_root(site) == [(8,), (10,), (12,)]


def test_an_evaluator_flushes_both_in_order(site):
    site = killed_in_flush(site, 10, 12, keep_every=10)
    assert site.job("a", resume) == [12] and in_root(site) == [(8,), (10,), (12,)]
    assert not site.files("a")


@pytest.mark.parametrize("flaw", ["diverged", "damaged"])
def test_a_rollback_holds_although_its_only_save_is_unusable(site, flaw):
    def body(me):
        resume(me, step=5)
        save(me, *(([], [6]) if flaw == "diverged" else ([6],)))

    run(site, [4, 5, 9], durable=[5])
    through, site.through = site.through, refusing_puts("step-")
    assert site.job("a", body, crashes=True) == [None]
    site.through = through
    if flaw == "damaged":
        faults.flip(*site.files("a", "*.shard"))
    assert run(site, [7], resumes=True) == 5
    assert (9, "abandoned") in in_root(site)


def test_a_diverged_fast_commit_shows_that_a_job_has_named_its_step_before(site):
    run(site, [4, 5, 9], durable=[5])
    through, site.through = site.through, refusing_puts("step-")
    site.job("a", lambda me: (resume(me, step=5), save(me, [], [6])), crashes=True)
    site.through = through
    assert site.job("a", lambda me: resume(me, step=5)) == [5]
    assert any("began at step 5 too, and has reached step 6" in it for it in site.warnings)


@pytest.mark.parametrize("check_finite", [False, True])
def test_an_evaluator_keeps_the_healthy_step_and_the_diverged_one(site, check_finite):
    run(site, [1, 2], [3], crashes=True)
    assert site.job("ab", resume, check_finite=check_finite) == [2 if check_finite else 3] * 2
    assert in_root(site) == [(1,), (2,)]
    assert site.job("ab", resume) == [2, 2] and "Steps may be lost" not in str(site.warnings)
    assert site.job("ab", lambda me: resume(me, step=3)) == [3, 3]


def test_a_fallback_below_a_job_that_has_closed_fears_no_loss(site):
    run(site, [1, 2], [3], durable=[2], crashes=True)
    run(site, [], [3], resumes=True)
    assert site.job("ab", resume) == [2, 2]
    assert len(site.warnings) == 1 and "Fell back to step 2" in site.warnings[0]


def test_an_evaluator_that_cannot_write_to_the_root_is_only_warned(site):
    run(site, [1, 2], crashes=True)
    site.through = refusing_puts()
    assert site.job("ab", resume) == [2, 2] and "is not flushed" in site.warnings[0]
    assert site.steps_on("a") == [2]


@pytest.mark.parametrize("steps", [[], [4, 5]])
def test_an_unscanned_fast_commit_with_nans_never_passes_for_healthy(site, steps):
    def body(me):
        me.checkpointer.resume(state_of(0))
        save(me, [], steps)

    run(site, [1, 2], [3], durable=[2], crashes=True, keep_last=1)
    for file in site.files("a", "commit.msgpack") + site.files("b", "commit.msgpack"):
        commit = records.decode_commit(file.read_bytes(), str(file))
        unscanned = dataclasses.replace(commit, non_finite=None, diverged=())
        file.write_bytes(records.encode_commit(unscanned))
    assert site.job("ab", body, keep_last=1) == [None] * 2
    assert "saved without a check" in site.warnings[0]
    assert [it for it in in_root(site) if "diverged" not in it] == [(2,)]


def test_a_close_flushes_an_earlier_jobs_save_that_the_job_has_gone_back_to(site):
    def body(me):
        resume(me)
        through, site.through = site.through, refusing_puts("step-")
        save(me, [], [3])
        resumed = resume(me)
        site.through = through
        return resumed

    run(site, [1, 2], crashes=True)
    assert site.job("a", body) == [2] and in_root(site) == [(1,), (2,)]


@pytest.mark.parametrize("has_closed", [False, True])
def test_a_commit_that_jobs_on_other_nodes_have_abandoned_is_flushed(site, has_closed):
    site.crash_after("a", [1, 9])
    for step in (2, 3):
        site.job("c", lambda me, step=step: (me.resume(), me.save(step).result()))
    if not has_closed:
        site.crash_after("c", [4, 5])
    site.job("ac", lambda me: (me.resume(), me.save(6).result()))
    assert any("The nodes hold step 9" in it for it in site.warnings)
    assert (9, "abandoned") in in_root(site) and site.resumed("d", step=9) == (1, 9)


def test_a_job_on_a_clone_leaves_the_commit_of_a_job_that_runs(site, caplog):
    def body(me):
        save(me, [1, 2])
        clone = Site(site.folder)
        clone.objects.update(site.objects)
        assert clone.start("a", lambda other: (resume(other), save(other, [3]))) == [(2, None)]

    assert site.job("a", body, crashes=True) == [None] and site.steps_on("a") == [2]
    with caplog.at_level(logging.INFO, "shardkeep"):
        assert run(site, [3], resumes=True) == 2
    assert "an earlier job's fast commit" in caplog.text
