"""Fast saves that have turned NaN take nothing from the last healthy one."""

import json
import math
import signal
import threading

import pytest
import torch
from typer.testing import CliRunner

import shardkeep
from shardkeep import cli
from shardkeep.launch.preemption import Preemption
from tests.support import faults
from tests.support.nodes import refusing_puts

WHOLE = {"commit.msgpack", "manifest.msgpack", "rank-00000-0.shard", "rank-00001-0.shard"}


def state_of(step, *, nan=False):
    model = torch.nn.Linear(300, 2)
    with torch.no_grad():
        model.weight.fill_(math.nan if nan else step), model.bias.fill_(step)
    return {"model": model}


def save(me, healthy, diverged=(), *, durable=(), metrics=None):
    for step in (*healthy, *diverged):
        state, options = state_of(step, nan=step in diverged), {"durable": step in durable}
        saved = me.checkpointer.save(step, state, metrics=metrics and metrics(step), **options)
        assert ("diverged" in saved.result().marks) == (step in diverged)
        me.checkpointer.wait()


def resume(me, **options):
    state = state_of(0)
    resumed = me.checkpointer.resume(state, **options)
    assert state["model"].bias.tolist() == [resumed.step] * 2
    assert state["model"].weight.isnan().any() == ("diverged" in resumed.marks)
    return resumed.step


def run(site, *steps, resumes=False, durable=(), **options):
    def body(me):
        resumed = resumes and resume(me)
        save(me, *steps, durable=durable)
        return resumed

    first, second = site.job("ab", body, **options)
    assert first == second and not isinstance(first, Exception), first
    return first


def in_root(site):
    found = shardkeep.checkpoints("run", filesystem=site.store, all=True)
    return [(it.step, *sorted(it.marks)) for it in found]


def is_whole_on_both(site, step):
    held = ({it.name for it in site.files(node) if f"{step:08d}-" in str(it)} for node in "ab")
    return all(names == WHOLE for names in held)


def test_the_last_healthy_save_outlasts_any_number_of_diverged_ones(site):
    run(site, [1, 2, 3], range(4, 10), crashes=True)
    assert sum("Step 4 has diverged: model/weight" in it for it in site.warnings) == 1
    assert site.steps_on("a", "*") == [3, 9] and is_whole_on_both(site, 3)
    listed = CliRunner().invoke(cli.app, ["ls", str(site.folder / "a"), "--json"]).stdout
    assert [row["marks"] for row in json.loads(listed) if row["step"]] == [[], ["diverged"]]
    assert "committed,diverged" in CliRunner().invoke(cli.app, ["ls", f"{site.folder}/a"]).stdout
    site.wipe("a")
    assert site.job("cb", resume, crashes=True) == [3, 3]
    assert site.warnings == [
        "Fell back to step 3, the last healthy one. Step 9 has diverged: model/weight turned NaN "
        "or infinite."
    ]


def test_a_diverged_save_is_resumed_only_on_request(site):
    run(site, [1, 2], [3], crashes=True)
    assert site.job("ab", resume, crashes=True, check_finite=False) == [3, 3] and not site.warnings
    assert site.job("ab", lambda me: resume(me, step=3)) == [3, 3]
    assert "has diverged: model/weight" in site.warnings[0]
    assert in_root(site) == [(1,), (2,)] and site.steps_on("a") == [3]


def test_the_last_healthy_save_outlasts_restarts_while_the_root_takes_nothing(site):
    run(site, [1, 2, 3], [4], crashes=True)
    through, site.through = site.through, refusing_puts("step-")
    for _ in range(3):
        assert run(site, [], [4, 5, 6], resumes=True, crashes=True) == 3
        assert is_whole_on_both(site, 3) and site.steps_on("a", "*") == [3, 6]
    site.through = through
    assert run(site, [], [4], resumes=True, keep_last=1) == 3
    assert in_root(site) == [(3,), (4, "diverged")] and not site.files("a")
    assert run(site, [4], resumes=True) == 3


@pytest.mark.parametrize("durable", [[], [5], [4, 5, 6]])
def test_a_close_gives_the_root_the_last_healthy_step_and_then_the_newest(site, durable):
    run(site, [1, 2, 3], [4, 5, 6], durable=durable, keep_last=1)
    assert in_root(site) == [(3,), (6, "diverged")] and not site.files("a")
    assert site.job("cd", resume) == [3, 3] and "Fell back to step 3" in site.warnings[0]


def test_a_flush_that_is_tried_again_keeps_the_order(site):
    def body(me):
        save(me, [1])
        through, site.through = site.through, refusing_puts("step-00000002")
        for step in (2, 3):
            faults.outcome(me.checkpointer.save(step, state_of(step, nan=step == 3)).result)
            me.checkpointer.wait()
        site.through = through

    assert site.job("a", body, max_failures=5) == [None]
    healthy, diverged = shardkeep.checkpoints("run", filesystem=site.store)[1:]
    assert (healthy.step, diverged.step) == (2, 3) and healthy.path.endswith(diverged.parent)


def test_a_job_goes_back_to_its_own_last_healthy_save(site):
    def body(me):
        save(me, [1, 2], [3, 4])
        resumed = resume(me)
        save(me, [3])
        return resumed

    assert site.job("ab", body) == [2, 2] and site.job("ab", resume) == [3, 3]
    assert not site.warnings


def test_a_job_that_forgets_to_resume_flushes_the_last_healthy_save(site):
    run(site, [1, 2], [3], crashes=True)
    run(site, [7])
    assert [step for step, *_ in in_root(site)] == [1, 2, 7]


def test_the_nodes_stand_in_for_a_damaged_healthy_checkpoint_below_a_diverged_one(site):
    run(site, [1, 2], [3], durable=[3], crashes=True)
    del site.objects[next(it for it in site.objects if "00002-" in it and ".shard" in it)]
    assert site.job("ab", resume) == [2, 2] and site.steps_on("a") == [3]
    assert site.job("cd", resume) == [2, 2]


def test_a_diverged_saves_score_does_not_keep_a_healthy_one_from_the_root(site):
    def body(me):
        losses = {1: 5.0, 2: 0.0, 3: 1.0, 4: 9.0}
        for healthy, diverged in [([1], [2]), ([3, 4], [])]:
            save(me, healthy, diverged, metrics=lambda step: {"loss": losses[step]})

    site.job("ab", body, crashes=True, keep_best=("loss", "min", 1))
    assert site.job("cd", lambda me: resume(me, step="best")) == [3, 3]


def test_a_node_needs_no_more_room_after_divergence(site):
    def body(me):
        gate = site.gate("put", ".shard")
        for step in (1, 2, 3):
            me.checkpointer.save(step, state_of(step, nan=step > 2), durable=False).result()
        threading.Timer(0.5, gate.opened.set).start()
        for step in (4, 5):
            me.checkpointer.save(step, state_of(step, nan=True), durable=False).result()

    def count(name, path, act):
        result = act()
        held.append(len(site.steps_on("a", "*.shard")) if faults.commit_rename(name, path) else 0)
        return result

    held = []
    with faults.system_calls(count):
        assert site.job("a", body) == [None] and max(held) == 3


@pytest.mark.filterwarnings("ignore::shardkeep.CheckpointWarning")
def test_a_preemption_after_divergence_leaves_the_last_healthy_step_in_the_root(tmp_path):
    with (
        pytest.raises(SystemExit),
        shardkeep.Checkpointer(tmp_path / "run", local=tmp_path / "a", keep_last=1) as checkpointer,
        Preemption(checkpointer) as preemption,
    ):
        for step in range(1, 9):
            if step == 6:
                signal.raise_signal(signal.SIGUSR1)
            preemption.check(step, state_of(step, nan=step > 3), save=True, durable=False)
    assert not list(tmp_path.glob("a/*/*/**/*.shard"))
    assert shardkeep.restore(tmp_path / "run", state_of(0)).step == 3
