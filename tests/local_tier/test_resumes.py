"""Which save a resume takes, from the nodes or the root."""

import errno
import os

import pytest
import torch

import shardkeep
from shardkeep.common import launcher
from tests.support import faults
from tests.support.nodes import refusing_puts, share_of


@pytest.mark.parametrize(
    ("saved", "lost", "resumed"),
    [
        ("aabb", "", "aabb"),
        ("aabb", "", "baba"),
        ("aabb", "a", "aabb"),
        ("aabb", "b", "ccaa"),
        ("abc", "b", "adc"),
        ("abc", "a", "cb"),
        ("abcd", "c", "aabbdd"),
        ("aaab", "a", "eb"),
        ("ab", "a", "b"),
    ],
)
def test_a_resume_takes_the_last_fast_save_after_the_loss_of_any_node(site, saved, lost, resumed):
    site.crash_after(saved, [1, 2, 3])
    site.wipe(*lost)
    assert site.resumed(resumed) == (1, 3)
    assert all("has one node" in warning for warning in site.warnings)


@pytest.mark.parametrize("pool", [None, 4 << 20, 16 << 20], ids=["all", "none", "the end"])
def test_large_shards_and_values_reach_a_new_node_whatever_the_pool_still_holds(site, pool):
    site.columns, blob = 600_000, os.urandom(19 << 20)

    def save(me):
        for step in (1, 2):
            state = share_of(step, me.rank, 2, 1, site.columns) | {"blob": blob}
            me.checkpointer.save(step, state, durable=False).result()

    def resume(me):
        state = share_of(0, me.rank, 3, 0, site.columns) | {"blob": b""}
        me.checkpointer.resume(state)
        expected = share_of(2, me.rank, 3, 1, site.columns)["rows"].local
        return state["blob"] == blob and torch.equal(state["rows"].local, expected)

    site.job("ab", save, crashes=True, staging_bytes=pool)
    site.wipe("a")
    assert site.job("cdb", resume, crashes=True) == [True] * 3


@pytest.mark.parametrize("name", ["rank-00000-0.shard", "manifest.msgpack", "commit.msgpack"])
@pytest.mark.parametrize("at", [100, -20])
def test_a_bad_copy_is_tried_at_the_other_holder(site, name, at):
    site.crash_after("ab", [1, 2])
    faults.flip(*site.files("a", name), at)
    assert site.resumed("ab") == (1, 2)
    assert name == "commit.msgpack" or f"A copy in {site.folder / 'a'}" in site.warnings[0]
    assert site.resumed("cab") == (1, 2) and f"{site.folder}/c/" not in "".join(site.warnings)


def test_two_bad_copies_lead_to_the_root_loudly(site):
    site.crash_after("ab", [1, 2])
    for node in "ab":
        faults.flip(*site.files(node, "rank-00001-0.shard"))
    assert site.resumed("ab") == (1, 1)
    assert "Fell back to step 1" in site.warnings[0] and "fails its checksum" in site.warnings[0]


def test_the_nodes_stand_in_for_damage_in_the_root_and_the_root_for_theirs(site):
    site.crash_after("ab", [1, 2], durable=[2])
    for node in "ab":
        faults.flip(*site.files(node, "rank-00001-0.shard"))
    assert site.resumed("ab") == (1, 2)
    for node in "ab":
        faults.flip(*site.files(node, "rank-00001-0.shard"))
    del site.objects[next(it for it in site.objects if "00002" in it and "rank-00001-0" in it)]
    assert site.job("ab", lambda me: me.resume()) == [(1, 2)] * 2
    assert "in place of the root's" in site.warnings[0]
    site.wipe("a", "b")
    assert site.resumed("ab") == (1, 2) and not site.warnings


@pytest.mark.parametrize("nodes", ["ab", "cd"])
def test_a_resume_warns_if_the_last_jobs_fast_saves_are_gone(site, nodes):
    site.crash_after("ab", [1, 2])
    if nodes == "ab":
        site.wipe("a", "b")
    assert site.resumed(nodes) == (1, 1) and "Steps may be lost" in site.warnings[0]


def test_a_resume_without_local_warns_too_unless_the_root_had_the_last_save(site):
    site.crash_after("ab", [1, 2])
    assert site.job("a", lambda me: me.resume(), local=None) == [(1, 1)]
    assert "with the `local` that it had" in site.warnings[0]
    site.crash_after("ab", [3], durable=[3])
    assert site.job("a", lambda me: me.resume(), local=None) == [(3, 3)] and not site.warnings


def test_a_rollback_outlives_the_loss_of_all_nodes(site):
    def body(me):
        assert me.resume(step=1) == (1, 1)
        me.save(2).result()

    site.crash_after("ab", [1, 2, 3, 4], durable=[3])
    assert site.resumed("ab", step=4) == (1, 4)
    site.job("ab", body, crashes=True)
    assert site.steps_on("a") == [2] and site.resumed("ab") == (3, 2)
    site.wipe("a", "b")
    assert site.resumed("ab") == (3, 2)


def test_a_job_rolls_back_to_its_own_saves(site):
    def body(me):
        for step in (1, 2, 3):
            me.save(step, step == 1)
        return me.resume(), me.resume(step=1), me.save(2).result().step

    assert site.job("ab", body, crashes=True) == [((1, 3), (1, 1), 2)] * 2
    assert site.in_root() == [(1, 1), (1, 3), (1, 2)] and site.resumed("ab") == (1, 2)


def test_fast_saves_that_a_rule_would_keep_reach_the_root_and_no_others(site):
    def body(me):
        losses = [5.0, 1.0, 3.0, 4.0, 9.0, 3.0, float("nan"), 0.0, 2.0]
        saves = [me.save(step, metrics={"loss": it}) for step, it in enumerate(losses, start=1)]
        return [it.result().step for it in saves if str(site.folder) not in it.result().path]

    options = {"keep_every": 5, "keep_best": ("loss", "min", 2)}
    assert site.job("ab", body, crashes=True, **options) == [[1, 2, 3, 5, 8]] * 2
    assert site.in_root() == [(1, 2), (1, 5), (1, 8)]
    assert site.resumed("ab", step="best") == (1, 8)


def test_files_from_before_the_root_was_deleted_count_for_nothing(site):
    for steps in ([1, 2], [3, 4]):
        site.crash_after("ab", steps)
    site.objects.clear()
    assert site.resumed("ab") is None
    site.crash_after("ab", [1, 2])
    assert site.resumed("ab") == (4, 2)


def test_a_fast_commit_with_no_parent_falls_with_its_jobs_claim(site):
    site.through = refusing_puts("step")
    site.crash_after("ab", [1, 2])
    assert not site.in_root() and site.resumed("ab") == (1, 2)
    site.objects.clear()
    assert site.resumed("ab") is None


def test_a_fast_commit_falls_with_the_checkpoint_that_it_follows(site):
    site.crash_after("ab", [1, 2, 3], durable=[2])
    for key in [it for it in site.objects if "step-00000002" in it]:
        del site.objects[key]
    assert site.resumed("ab") == (1, 1) and "Steps may be lost" in site.warnings[0]


def test_a_copy_into_the_root_outranks_the_nodes(site):
    site.crash_after("ab", [1, 2])
    shardkeep.copy("run", "run", step=1, filesystem=site.store)
    assert site.resumed("ab") == (1, 1) and not site.warnings


@pytest.mark.parametrize("keep_last", [1, 2], ids=["its parent was pruned", "it is deleted"])
def test_a_fast_commit_counts_though_it_follows_a_damaged_checkpoint(site, keep_last):
    for step in (1, 2):  # A job's first save is flushed.
        site.crash_after("ab", [step], keep_last=keep_last)
    record = max(path for path in site.objects if path.endswith("commit.msgpack"))
    site.objects[record] = site.objects[record][::-1]
    through = site.through
    site.through = refusing_puts("step-", errno.EROFS)
    site.crash_after("ab", [3], keep_last=keep_last)
    site.through = through
    if keep_last == 2:
        for path in [path for path in site.objects if "step-00000002" in path]:
            del site.objects[path]
    assert site.resumed("ab") == (3, 3)


def test_a_job_is_warned_when_its_own_fast_saves_are_gone(site):
    def body(me):
        me.save(1, True).result(), me.save(2).result()
        me.checkpointer.wait()
        site.wipe("a")
        return me.resume()

    assert site.job("a", body) == [(1, 1)]
    assert any("Steps may be lost: this job had step 2" in it for it in site.warnings)


def test_a_job_without_local_is_warned_of_one_that_came_after_it_opened(site):
    def early(me):
        site.crash_after("ab", [1, 2])
        return me.resume()

    assert site.job("x", early, local=None) == [(2, 1)] and "Steps may be lost" in site.warnings[0]


def test_a_restart_does_not_repeat_a_rollback_that_only_the_nodes_record(site, monkeypatch):
    def go_back(me):
        me.resume(step=1)
        site.through = refusing_puts("step-")
        for step in (7, 8):
            me.save(step).result()

    site.job("ab", lambda me: [me.save(step, durable=True).result() for step in (1, 2)])
    monkeypatch.setenv("SLURM_JOB_ID", "5")
    site.job("ab", go_back, crashes=True)
    site.through = lambda verb, path, act: act()
    assert site.in_root() == [(1, 1), (1, 2)]
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    monkeypatch.setattr(launcher, "_PROCESS", "another")
    assert site.resumed("ab", step=1) == (2, 8)
