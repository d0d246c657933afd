"""Runs that earlier releases left in roots and on nodes resume, and are listed as before."""

import json
import os
import shutil

import pytest
import torch
import xxhash
from typer.testing import CliRunner

import shardkeep
from harness import needs
from shardkeep import CheckpointWarning, cli
from tests.released import format_1, histories, runs_0_1, runs_0_2, runs_0_3
from tests.support import faults
from tests.support.same import assert_same


@pytest.fixture
def of_0_1(tmp_path):
    shutil.unpack_archive(runs_0_1.ARCHIVE, tmp_path)
    return tmp_path


@pytest.fixture(params=[runs_0_2, runs_0_3], ids=["0.2", "0.3"])
def released(request, tmp_path):
    shutil.unpack_archive(request.param.ARCHIVE, tmp_path)
    return tmp_path


@pytest.fixture
def cluster(released):
    """A folder with `root` and the nodes `a` and `b`, as if this user's job had run there."""
    folder = released / "nodes"
    address = os.fsencode(os.path.realpath(folder / "root"))
    for node in "ab":
        (user,) = (folder / node).iterdir()
        (note,) = user.glob("*/root")
        note.write_bytes(address)
        note.parent.rename(user / xxhash.xxh3_64_hexdigest(address))
        user.rename(folder / node / str(os.getuid()))
    return folder


def ls(folder, *columns):
    output = CliRunner().invoke(cli.app, ["ls", str(folder), "--json"]).stdout
    return [tuple(row[column] for column in columns) for row in json.loads(output)]


def test_a_run_of_0_1_that_reused_a_tensor_goes_on(of_0_1):
    state = {"frozen": torch.zeros(300, 301), "odd": torch.zeros(13, dtype=torch.bool)}
    with shardkeep.Checkpointer(of_0_1 / "reused", reuse_unchanged=True) as checkpointer:
        assert checkpointer.resume(state).step == 2
        checkpointer.save(3, state)
    for step in (2, 3):
        loaded = shardkeep.load(of_0_1 / "reused", step=step)
        assert torch.equal(loaded["frozen"], runs_0_1.frozen())
        assert torch.equal(loaded["odd"], torch.arange(13) > 2)


def test_the_long_buffers_of_0_1_restore(of_0_1):
    expected = runs_0_1.buffers()
    state = dict.fromkeys(expected) | {"named": [runs_0_1.Transition(0, 0, 0)]}
    shardkeep.restore(of_0_1 / "buffers", state)
    assert_same(state, expected)
    assert state["tuples"].maxlen == 2000


@pytest.mark.parametrize("is_wrapped", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_model_that_0_1_saved_in_fabrics_wrapper_restores(of_0_1, is_wrapped):
    state, expected = (format_1.training(sharded=False, steps=steps) for steps in (0, 2))
    model, optimizer = state["model"], state["optimizer"]
    if is_wrapped:
        fabric = needs.module("lightning").Fabric(accelerator="cpu")
        model, optimizer = fabric.setup(model, optimizer)
    shardkeep.restore(of_0_1 / "fabric", {"model": model, "optimizer": optimizer})
    for key in ("model", "optimizer"):
        assert_same(state[key].state_dict(), expected[key].state_dict())


def test_the_rollback_the_pin_and_the_damage_that_a_release_recorded_are_listed(released):
    assert ls(released / "marked", "step", "marks") == [
        (1, ["pinned"]),
        (2, ["best"]),
        (3, ["abandoned"]),
        (4, []),
        (5, ["abandoned", "damaged"]),
        (6, []),
    ]


def test_a_resume_falls_back_along_the_lineage_that_a_release_recorded(released):
    root, state = released / "marked", histories.blank()
    for step in (4, 6):
        faults.flip(next(root.glob(f"step-{step:08d}-*/rank-00000-0.shard")), 20)
    with shardkeep.Checkpointer(root) as job, pytest.warns(CheckpointWarning, match="Fell back"):
        job.resume(state)
    assert_same(state, histories.state_of(2))


def test_retention_spares_what_a_release_pinned_and_found_best(released):
    histories.play(released / "marked", 7, 8, 9, 10, **runs_0_2.POLICY)
    assert faults.steps_in(released / "marked") == [1, 2, 7, 8, 9, 10]


def test_the_fast_commit_that_a_release_left_on_nodes_is_listed(cluster):
    assert ls(cluster / "root", "step", "status") == [(1, "committed")]
    for node in "ab":
        rows = ls(cluster / node, "step", "status", "ranks", "in_use")
        assert rows == [(3, "committed", [0, 1], False), (None, "spare", [], False)]


@pytest.mark.parametrize("lost", [None, "b"])
def test_the_fast_commit_that_a_release_left_on_nodes_resumes(cluster, lost):
    def resume_and_save(rank, group):
        state = runs_0_2.share_of(0, rank, 2)
        local = cluster / "ab"[rank]
        with shardkeep.Checkpointer(cluster / "root", local=local, process_group=group) as job:
            assert job.resume(state).step == 3
            job.save(4, state, durable=False)

    if lost:
        shutil.rmtree(cluster / lost)
    faults.in_threads(2, resume_and_save)
    loaded, expected = shardkeep.load(cluster / "root", step=4), runs_0_2.share_of(3, 0, 1)
    assert_same(loaded, expected | {"rows": expected["rows"].local})


def test_the_thinned_run_of_0_3_opens_has_its_history_and_goes_on(tmp_path):
    shutil.unpack_archive(runs_0_3.ARCHIVE, tmp_path)
    root = tmp_path / "large"
    assert ls(root, "step", "marks") == [(2, ["thinned"]), (3, [])]
    assert_same(shardkeep.load(root, step=2), {"model": runs_0_3.large(2)["model"]})
    assert CliRunner().invoke(cli.app, ["history", str(root)]).stdout.count("closed") == 2
    with shardkeep.Checkpointer(root) as job:
        job.resume(state := runs_0_3.large(0))
        job.save(4, state)
    assert_same(shardkeep.load(root), runs_0_3.large(3))
