"""This code and the first release read each other's checkpoints."""

import subprocess

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import shardkeep
from tests.support import needs, releases
from tests.support.same import assert_same


@pytest.fixture(autouse=True)
def history():
    try:
        releases.load(releases.FIRST)
    except (subprocess.CalledProcessError, FileNotFoundError):
        needs.missing("the git history")


def package(name):
    return releases.load(releases.FIRST) if name == "first" else shardkeep


def training(steps, *, sharded):
    torch.manual_seed(steps)
    model = torch.nn.Sequential(torch.nn.Linear(70, 70), torch.nn.Tanh(), torch.nn.Linear(70, 70))
    model[2].weight = model[0].weight
    if sharded:
        fully_shard(model)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for _ in range(steps):
        model(torch.ones(2, 70)).square().sum().backward()
        optimizer.step()
        scheduler.step()
    plain = {
        "frozen": torch.randn(300, 602)[:, ::2],
        "odd": torch.rand(13) > 0.5,
        "note": [steps, b"x"],
    }
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, **plain}


def whole(tree):
    tree = tree.state_dict() if hasattr(tree, "state_dict") else tree
    if isinstance(tree, dict):
        return {key: whole(tree[key]) for key in sorted(tree, key=str)}
    return tree.full_tensor() if isinstance(tree, dist.tensor.DTensor) else tree


@pytest.mark.parametrize(("writer", "reader"), [("first", "now"), ("now", "first")])
def test_a_run_moves_between_the_releases(ranks, tmp_path, writer, reader):
    def save(rank):
        own = package(writer).PerRank(torch.full((3,), rank))
        state = training(2, sharded=True)
        with package(writer).Checkpointer(tmp_path, reuse_unchanged=True) as checkpointer:
            for step in (1, 2, 3):
                checkpointer.save(step, state | {"own": own})
        return whole(state)

    def resume(rank):
        own = package(reader).PerRank(torch.full((3,), 7))
        state = training(0, sharded=False) | {"own": own}
        with package(reader).Checkpointer(tmp_path, keep_last=1) as checkpointer:
            assert checkpointer.resume(state).step == 3
            checkpointer.save(4, state)
        return state.pop("own").value.tolist(), whole(state)

    expected = ranks.run(2, save)[0]
    assert package(reader).verify(tmp_path).step == 3
    for rank, (own, found) in enumerate(ranks.run(2, resume)):
        assert own == [rank] * 3
        assert_same(found, expected)
    assert [checkpoint.step for checkpoint in package(writer).checkpoints(tmp_path)] == [4]
