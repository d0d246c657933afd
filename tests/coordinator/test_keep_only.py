"""Retention thins what only `keep_every` or `keep_best` keeps, and counts no thinned checkpoint."""

from pathlib import Path

import pytest
import torch

import shardkeep
from shardkeep import CheckpointWarning
from shardkeep.coordinator import thinner
from tests.support.faults import blank, restored, run_job, state_of

RULES = {"keep_last": 2, "keep_every": 3, "keep_only": "weights"}


def standing(root):
    """The steps, of which those that are thinned are negative."""
    found = shardkeep.checkpoints(root, all=True)
    return [-it.step if "thinned" in it.marks else it.step for it in found]


@pytest.mark.filterwarnings("ignore:This job has one node")
@pytest.mark.parametrize("option", ["none", "local", "reuse_unchanged"])
def test_milestones_and_the_best_are_thinned_once_they_are_not_among_the_last(tmp_path, option):
    options = {"local": {"local": tmp_path / "local"}, "reuse_unchanged": {option: True}}
    rules = RULES | {"keep_best": ("loss", "min", 1)} | options.get(option, {})
    for steps in (range(1, 7), range(7, 11)):
        with shardkeep.Checkpointer(tmp_path / "root", **rules) as job:
            job.resume(blank())
            for step in steps:
                job.save(step, state_of(step), metrics={"loss": abs(step - 4)}).result()
                job.wait()
    assert standing(tmp_path / "root") == [-3, -4, -6, 9, 10]
    best = shardkeep.load(tmp_path / "root", step="best")
    assert list(best) == ["weights"] and torch.equal(best["weights"], state_of(4)["weights"])


def test_a_pinned_or_leased_checkpoint_stays_whole_until_it_is_let_go(tmp_path):
    with shardkeep.Checkpointer(tmp_path, **RULES) as job:
        shardkeep.pin(job.save(3, state_of(3)).result())
        job.save(6, state_of(6)).result()
        next(follower := shardkeep.follow(tmp_path, after=3))
        job.save(7, state_of(7)), job.save(8, state_of(8)), job.wait()
        assert standing(tmp_path) == [3, 6, 7, 8]
        shardkeep.unpin(tmp_path, step=3), follower.close()
        job.save(9, state_of(9))
    assert standing(tmp_path) == [-3, -6, 8, 9]


@pytest.mark.parametrize("by_another_job", [False, True])
def test_a_thinned_checkpoint_takes_no_resumable_ones_place(tmp_path, by_another_job):
    job = shardkeep.Checkpointer(tmp_path, keep_last=3)
    for step in (1, 2, 3):
        job.save(step, state_of(step))
    job.wait()
    shardkeep.thin(tmp_path, step=2, only="weights")
    if by_another_job:
        job.close()
        (job := shardkeep.Checkpointer(tmp_path, keep_last=3)).resume(blank())
    with job:
        job.save(4, state_of(4)), job.wait()
        assert standing(tmp_path) == [1, -2, 3, 4]
        job.save(5, state_of(5))
    assert standing(tmp_path) == [3, 4, 5]


def test_a_diverged_run_thins_no_healthy_checkpoint(tmp_path):
    weight = torch.nn.Parameter(torch.ones(3))
    with pytest.warns(CheckpointWarning), shardkeep.Checkpointer(tmp_path, **RULES) as job:
        for step in (3, 6, 7, 8, 9):
            weight.data[0] = float("nan" if step > 6 else 1)
            job.save(step, state_of(step) | {"weight": weight}).result()
    assert standing(tmp_path) == [3, 6, 9]


def test_a_misspelt_name_gets_a_warning_at_the_first_commit_and_drops_nothing(tmp_path):
    with shardkeep.Checkpointer(tmp_path, **RULES | {"keep_only": ["weights", "mor"]}) as job:
        with pytest.warns(CheckpointWarning, match=r"Check `keep_only`.*no top-level entry mor"):
            job.save(3, state_of(3)), job.wait()
        job.save(4, state_of(4)), job.save(5, state_of(5))
    assert standing(tmp_path) == [3, 4, 5] and restored(tmp_path, step=3) == (1, 3)


def test_a_run_that_gains_the_option_is_warned_and_then_thinned_bit_by_bit(tmp_path, monkeypatch):
    monkeypatch.setattr(thinner, "_REWRITTEN_BYTES", 1)
    with shardkeep.Checkpointer(tmp_path, keep_last=1, keep_every=3) as job:
        for step in range(3, 34, 3):
            job.save(step, state_of(step, size=30_000))
    with shardkeep.Checkpointer(tmp_path, **RULES) as job:
        job.resume(blank(30_000))
        with pytest.warns(CheckpointWarning, match="may delete or thin them"):
            job.save(34, state_of(34)), job.wait()
        assert min(standing(tmp_path)) == 3
        for step in (35, 37):
            job.save(step, state_of(step)), job.wait()
    assert standing(tmp_path)[:3] == [-3, -6, 9]


def test_the_next_job_removes_what_a_killed_thinning_has_left(tmp_path):
    first = run_job(tmp_path, [3, 4, 5], **RULES)[0]
    (left_over := Path(first, "rank-00000-7.shard")).write_bytes(b"optimizer")
    run_job(tmp_path, [6], **RULES)
    assert not left_over.exists() and shardkeep.verify(first).marks == {"thinned"}


@pytest.mark.parametrize("rules", [{"keep_only": "model"}, {"keep_last": 1, "keep_only": []}])
def test_wrong_options_are_refused(tmp_path, rules):
    with pytest.raises(shardkeep.UsageError, match=r"`keep_only` (needs `keep_last`|must be)"):
        shardkeep.Checkpointer(tmp_path, **rules)
