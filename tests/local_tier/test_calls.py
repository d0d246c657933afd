"""What each call means with `local`."""

import os
import signal
import stat
import subprocess
import sys
import threading

import numpy as np
import pytest

import shardkeep
from shardkeep.launch.preemption import Preemption
from shardkeep.local_tier import topology
from shardkeep.local_tier.node import Node
from tests.support import faults
from tests.support.nodes import kinds, until


def test_a_clean_close_leaves_the_newest_save_in_the_root_and_nothing_on_the_nodes(site):
    def body(me):
        return [me.save(step, step == 3).result().path for step in range(1, 6)]

    (paths, *_) = site.job("aabb", body)
    assert site.in_root() == [(1, 1), (1, 3), (1, 5)] and not site.warnings
    assert [path.startswith(str(site.folder / "a")) for path in paths] == [1, 1, 0, 1, 1]
    assert [it.name for it in site.folder.rglob("*") if it.is_file()] == ["node", "node"]
    assert site.resumed("aabb") == (1, 5) and not site.warnings


def test_a_crash_leaves_the_newest_save_on_each_node(site):
    site.crash_after("ab", [1, 2, 3])
    assert site.in_root() == [(1, 1)]
    for node in "ab":
        names = [it.name for it in site.files(node)]
        assert names == [
            "commit.msgpack",
            "manifest.msgpack",
            *map("rank-0000{}-0.shard".format, "01"),
        ]
        assert stat.S_IMODE((site.folder / node / str(os.getuid())).stat().st_mode) == 0o700
    assert shardkeep.load(site.files("a")[0].parent)["stamp"] == (1, 3)


def test_a_fast_save_only_looks_at_the_root(site):
    def body(me):
        me.save(1, True).result()
        me.checkpointer.wait()
        if me.rank == 0:
            site.through = lambda verb, path, act: (requests.append((verb, path)), act())[1]
        for step in range(2, 9):
            me.save(step).result()
        return {verb for verb, _ in requests}

    requests = []
    assert all(it <= {"list", "stat"} for it in site.job("ab", body, crashes=True))


@pytest.mark.parametrize("shares", [6, 5])
def test_a_node_uses_six_times_its_share_and_does_with_five(site, shares, monkeypatch):
    site.columns, sizes = 50_000, []

    def body(me):
        for step in range(1, 12):
            me.save(step, step == 1) if step == 1 else me.save(step).result()
        gate.opened.set()

    def measure(name, path, act):
        result = act()
        if faults.commit_rename(name, path) and "/a/" in path:
            sizes.append(sum(it.stat().st_size for it in (site.folder / "a").rglob("*rank-*")))
        return result

    if shares == 5:
        monkeypatch.setattr(Node, "free_bytes", lambda _: 7 * 50_000 * 4)
    gate = site.gate("put", ".shard")
    with faults.system_calls(measure):
        site.job("ab", body)
    share = (6 + 1) * 50_000 * 4
    assert (shares - 1) * share < max(sizes) <= shares * share


def test_retention_sees_the_root_only(site):
    site.job("ab", lambda me: [me.save(step, step % 2 == 0) for step in range(1, 8)], keep_last=2)
    assert site.in_root() == [(1, 6), (1, 7)]
    older, newer = shardkeep.checkpoints("run", filesystem=site.store)
    assert newer.parent == older.path.rpartition("/")[2]


def test_a_durable_saves_future_waits_for_the_root_and_fast_saves_do_not(site):
    def body(me):
        durable = me.save(1, True)
        fast = [me.save(step).result().step for step in (2, 3, 4)]
        was_done = durable.done()
        passed.wait()
        gate.opened.set()
        return fast, was_done, durable.result().step, set(durable.result().timings) >= {"flush"}

    gate, passed = site.gate("put", ".shard"), threading.Barrier(2)
    assert site.job("ab", body) == [([2, 3, 4], False, 1, True)] * 2


def test_what_cannot_work_is_refused(site, tmp_path, monkeypatch):
    def refusal(nodes, body=lambda me: None, **options):
        errors = site.job(nodes, body, **options)
        assert len(kinds(errors)) == 1
        return str(errors[0])

    (tmp_path / "f").write_text("")
    assert "`local` cannot be used" in refusal("af")
    assert "reuse_unchanged" in refusal("ab", reuse_unchanged=True)
    assert "not a URL" in refusal("ab", local="s3://bucket/local")
    assert "Pass `local=`" in refusal("ab", lambda me: me.save(1), local=None)
    assert "the same `durable`" in refusal("ab", lambda me: me.save(1, me.rank == 1))
    assert "True or False" in refusal("ab", lambda me: me.save(1, "no"))
    assert site.job("ab", lambda me: me.save(1, np.bool_(True)).result().step) == [1, 1]
    with pytest.raises(shardkeep.UsageError, match="lies in the root"):
        shardkeep.Checkpointer(tmp_path, local=tmp_path / "inside")
    monkeypatch.setattr(topology, "machine", lambda: str(threading.get_ident()))
    assert "is shared by the machines" in refusal("aab")


@pytest.mark.parametrize("wrong_rank", [0, 1])
@pytest.mark.parametrize("options", [{}, {"local": None}, {"local": None, "max_failures": 1}])
def test_a_bad_argument_on_one_rank_is_raised_on_all_and_the_job_goes_on(site, options, wrong_rank):
    def body(me):
        def pick(wrong, right):
            return wrong if me.rank == wrong_rank else right

        me.save(1, True)
        restore = {"filesystem": site.store, "process_group": me.group}
        errors = [
            faults.outcome(me.save, 2, pick("no", True)),
            faults.outcome(me.save, 2, pick(False, True)),
            faults.outcome(me.save, 2, True, metrics=pick([], {})),
            faults.outcome(me.checkpointer.save, pick(-2, 2), {}),
            faults.outcome(me.resume, step=pick("last", None)),
            faults.outcome(shardkeep.restore, "run", {}, step=pick(-1, 1), timeout=9, **restore),
        ]
        me.save(2, True)
        return kinds(errors)

    assert site.job("ab", body, **options) == [{shardkeep.UsageError}] * 2
    assert site.in_root() == [(1, 1), (1, 2)]


def test_all_ranks_have_a_node_or_none(tmp_path):
    def job(rank, group):
        local = tmp_path / "a" if rank else None
        return faults.outcome(
            shardkeep.Checkpointer, tmp_path / "r", local=local, process_group=group
        )

    assert all("Every rank must pass `local`" in str(it) for it in faults.in_threads(2, job))


@pytest.mark.parametrize("machines", ["aa", "abc", "aabb", "abab", "aabbc", "aabbcc", "abcdefg"])
def test_each_node_has_a_partner_on_another_machine_and_is_one(machines):
    chosen = topology.partners_of(machines)
    assert sorted(chosen) == list(range(len(machines)))
    assert all(node != partner for node, partner in enumerate(chosen))
    assert machines == "aa" or all(machines[n] != machines[p] for n, p in enumerate(chosen))


def test_a_signals_save_is_durable_and_leaves_nothing_on_the_node(tmp_path):
    with (
        pytest.warns(shardkeep.CheckpointWarning, match="has one node"),
        pytest.raises(SystemExit),
        shardkeep.Checkpointer(tmp_path / "run", local=tmp_path / "a") as checkpointer,
        Preemption(checkpointer) as preemption,
    ):
        for step in range(1, 9):
            if step == 4:
                signal.raise_signal(signal.SIGUSR1)
            preemption.check(step, faults.state_of(step), save=True, durable=False)
    assert faults.steps_in(tmp_path / "run") == [1, 4]
    assert not list(tmp_path.glob("a/*/*/**/*.shard"))


def test_fast_saves_do_not_put_off_the_timed_one(tmp_path):
    def has_two():
        steps.append(len(steps))
        preemption.check(steps[-1], faults.state_of(steps[-1]), save=True, durable=False)
        return len(faults.steps_in(tmp_path / "run")) > 1

    steps = []
    with (
        pytest.warns(shardkeep.CheckpointWarning, match="has one node"),
        shardkeep.Checkpointer(tmp_path / "run", local=tmp_path / "a") as checkpointer,
        Preemption(checkpointer, every_minutes=0.01) as preemption,
    ):
        until(has_two)
    assert len(faults.steps_in(tmp_path / "run")) < len(steps)


def test_a_script_that_never_closes_still_flushes(tmp_path):
    script = (
        "import shardkeep\nc = shardkeep.Checkpointer('run', local='a')\n"
        "for step in (1, 2, 3): c.save(step, {'step': step}, durable=False)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert faults.steps_in(tmp_path / "run") == [1, 3] and not list(tmp_path.glob("a/*/*/step-*"))
