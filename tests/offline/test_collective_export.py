"""`export(collective=True)`: the ranks share a folder's files, and it still appears whole."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

import shardkeep
from harness import torchrun
from tests.support import faults
from tests.support.same import assert_same

pytestmark = pytest.mark.host


def weights(step):
    generator = torch.Generator().manual_seed(step)
    return {f"w{n}": torch.randn(2**21 + n, generator=generator) for n in range(6)}


@pytest.fixture
def run(tmp_path):
    with shardkeep.Checkpointer(tmp_path / "run") as checkpointer:
        for step in (1, 2):
            checkpointer.save(step, {"model": weights(step), "other": 5})
    return tmp_path / "run"


def opened(folder):
    """The folder's tensors as safetensors reads them, and the step in its headers."""
    homes = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert {it.name for it in folder.iterdir()} == {*homes.values(), "model.safetensors.index.json"}
    files = {name: safe_open(folder / name, "pt") for name in homes.values()}
    (step,) = {file.metadata()["step"] for file in files.values()}
    return {key: files[name].get_tensor(key) for key, name in homes.items()}, int(step)


def attempt(rank, source, destination, **options):
    """The bytes that this rank wrote, or its error."""
    totals = [0]
    options = {"only": "model", "progress": lambda done, total: totals.append(total)} | options
    try:
        shardkeep.export(source, destination, collective=True, **options)
    except shardkeep.CheckpointError as error:
        return f"{type(error).__name__}: {error}"
    return totals[-1]


def test_each_rank_writes_its_share_and_an_older_export_is_replaced(ranks, run, tmp_path):
    for step in (1, 2):
        sizes = ranks.run(
            3, lambda rank, step=step: attempt(rank, run, f"{tmp_path}/hub/", step=step)
        )
        assert min(sizes) > 0 and max(sizes) <= sum(sizes) * 0.51
        assert_same(opened(tmp_path / "hub"), (weights(step), step))


def test_another_tools_file_is_shared_too_and_rank_0_writes_a_single_file(ranks, tmp_path):
    torch.save({"model": weights(3), "step": 3}, tmp_path / "theirs.pt")
    assert all(ranks.run(2, attempt, tmp_path / "theirs.pt", f"{tmp_path}/hub/"))
    assert_same(opened(tmp_path / "hub"), (weights(3), 3))
    assert ranks.run(2, attempt, tmp_path / "theirs.pt", tmp_path / "one.pt")[1] == 0
    assert_same(torch.load(tmp_path / "one.pt"), weights(3))


def fail(done, total):
    raise OSError("no more")


@pytest.mark.parametrize(
    ("on_rank_1", "message"),
    [
        ({"progress": fail}, "On rank 1.*no more"),
        ({"dtype": "float16"}, "Rank 1 would write other tensors"),
        ({"dtype": "int8"}, "On rank 1.*floating dtype"),
        ({"step": 1}, "different steps"),
        ({"destination": "elsewhere/"}, "is not shared"),
    ],
)
def test_a_failure_on_one_rank_is_raised_by_all_and_changes_nothing(
    ranks, run, tmp_path, on_rank_1, message
):
    def export(rank):
        options = dict(on_rank_1) if rank else {}
        return attempt(rank, run, f"{tmp_path}/{options.pop('destination', 'hub/')}", **options)

    shardkeep.export(run, f"{tmp_path}/hub/", only="model", step=1)
    first, second = ranks.run(2, export)
    assert first == second
    assert re.search(message, first)
    assert_same(opened(tmp_path / "hub"), (weights(1), 1))


def test_the_ranks_start_over_if_retention_deletes_their_checkpoint(ranks, tmp_path):
    def export(rank):
        def save_once(path):
            """`dtype` is asked before a shard is opened. An open one outlives its deletion."""
            if rank and not saves:
                state = {"model": weights(2)}
                saves.append(shardkeep.save(state, tmp_path / "run", collective=False))

        saves = []
        return attempt(rank, tmp_path / "run", f"{tmp_path}/hub/", dtype=save_once)

    shardkeep.save({"model": weights(1)}, tmp_path / "run")
    assert [type(it) for it in ranks.run(2, export)] == [int, int]
    assert_same(opened(tmp_path / "hub")[0], weights(2))


def test_they_start_over_after_a_thinning_too(ranks, tmp_path):
    def export(rank):
        def thin_once(path):
            if rank and not done:
                done.append(shardkeep.thin(tmp_path / "run", only="model", force=True))

        done = []
        return attempt(rank, tmp_path / "run", f"{tmp_path}/hub/", dtype=thin_once)

    model = {"w": torch.rand(9)}  # So small that thinning moves it to a new file.
    shardkeep.save({"other": torch.rand(9), "model": model}, tmp_path / "run")
    assert [type(it) for it in ranks.run(2, export)] == [int, int]
    assert_same(shardkeep.load(tmp_path / "hub"), model)


def test_damage_is_marked_and_the_error_names_the_older_checkpoint(ranks, run, tmp_path):
    older, newest = shardkeep.checkpoints(run)
    faults.flip(max(Path(newest).glob("*.shard"), key=os.path.getsize), 1 << 20)
    for error in ranks.run(2, attempt, run, f"{tmp_path}/hub/"):
        assert error.startswith("CorruptCheckpointError") and older.path in error
    assert [it.marks for it in shardkeep.checkpoints(run)] == [set(), {"damaged"}]


@pytest.mark.slow
def test_the_command_is_collective_under_torchrun_and_not_in_a_ranks_child(run, tmp_path):
    command = ("-m", "shardkeep", "export", run, f"{tmp_path}/hub/", "--only", "model")
    assert torchrun.run(2, *command).count("Wrote") == 1
    assert len(os.listdir(tmp_path / "hub")) == 3
    assert_same(opened(tmp_path / "hub"), (weights(2), 2))

    inherited = torchrun.environment() | {"RANK": "0", "WORLD_SIZE": "2"}
    subprocess.run([sys.executable, *command], env=inherited, check=True)
    assert len(os.listdir(tmp_path / "hub")) == 2
