"""A `Trainable`'s frozen weights: another base is a mismatch, and one that changes is saved."""

import copy

import pytest
import torch
from torch import nn

import shardkeep
from harness.gpu import DEVICE
from shardkeep import StateMismatchError, Trainable
from tests.support import layouts
from tests.support.same import assert_same, warned


def adapted(base=0, head=0, dtype=torch.float32):
    net = layouts.Net(base).requires_grad_(False).to(dtype)
    torch.manual_seed(head)
    net.head = nn.Linear(5, 2)
    for block in net.layers.values():
        block.gain = torch.ones(5)
    return net


def test_another_base_is_a_mismatch_and_the_same_one_may_be_cast(tmp_path):
    shardkeep.save({"model": Trainable(old := adapted())}, tmp_path)
    new = adapted(base=1, head=1)
    with pytest.raises(StateMismatchError, match=r"model/embed\.weight is frozen.*Load the frozen"):
        shardkeep.restore(tmp_path, {"model": Trainable(new)})
    assert_same(new.state_dict(), adapted(base=1, head=1).state_dict())
    with warned():
        paths = shardkeep.restore(tmp_path, {"model": Trainable(new)}, strict=False).mismatched
    assert len(paths) == 13
    shardkeep.restore(tmp_path, {"model": Trainable(new)}, skip=paths)
    shardkeep.restore(tmp_path, {"model": Trainable(new := adapted(0, 1, torch.bfloat16))})
    assert_same(new.head.weight, old.head.weight)
    assert not any("frozen" in key for key in shardkeep.load(tmp_path, only="model")._metadata)


SPREADS = {"DDP": 2, "FSDP2": 2} | ({"FSDP1Original": 3, "FSDP2TP": 4} if DEVICE == "cpu" else {})


def spread(name, net):
    layout = getattr(layouts, name)
    model = layout.spread(layout.__new__(layout), net)
    if name == "FSDP2TP":  # In torch 2.9, `parallelize_module` makes its parameters trainable.
        net.layers.requires_grad_(False)
    return model


@pytest.mark.parametrize("saved", SPREADS)
def test_the_fingerprint_means_the_same_under_every_layout(saved, ranks, tmp_path):
    def save(rank):
        shardkeep.save({"model": Trainable(spread(saved, adapted()))}, tmp_path)

    def restore(rank, name):
        shardkeep.restore(tmp_path, {"model": Trainable(spread(name, adapted(head=1)))})
        (other := adapted(head=1)).layers["2"].up.weight.data += 0.001
        with pytest.raises(
            StateMismatchError, match=r"^model/layers\.2\.up\.weight is frozen[^(]*$"
        ):
            shardkeep.restore(tmp_path, {"model": Trainable(spread(name, other))})

    ranks.run(SPREADS[saved], save)
    assert list(shardkeep.load(tmp_path, only="model/head")) == ["weight", "bias"]
    for name, size in SPREADS.items():
        ranks.run(size, restore, name)


@pytest.mark.parametrize(
    "edit", [lambda it: it.data.mul_(0.9), lambda it: it[1, 2:3].add_(1)], ids=["data", "one"]
)
def test_a_frozen_weight_that_changes_is_saved_through_every_resume(edit, tmp_path):
    def run(path, last):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 2))
        model[0].requires_grad_(False)
        state = {"model": Trainable(model)}
        with shardkeep.Checkpointer(path) as checkpointer:
            resumed = checkpointer.resume(state)
            for step in range(resumed.step + 1 if resumed else 1, last + 1):
                if step in (1, 3):
                    edit(model[0].weight)
                checkpointer.save(step, state)
        return model.state_dict()

    for last in (1, 2, 3, 4):
        assert_same(run(tmp_path / "broken", last), run(tmp_path / f"whole-{last}", last))
        assert list(shardkeep.load(tmp_path / "broken")["model"]) == [
            "0.weight",
            "1.weight",
            "1.bias",
        ]


def test_a_base_that_is_loaded_before_the_resume_is_no_change(tmp_path):
    state = {"model": Trainable(model := adapted(base=1))}
    model.load_state_dict(adapted().state_dict())
    with shardkeep.Checkpointer(tmp_path) as checkpointer:
        checkpointer.resume(state)
        checkpointer.save(1, state)
        checkpointer.resume(state)
        checkpointer.save(2, state)
    assert "embed.weight" not in shardkeep.load(tmp_path, only="model")


def test_a_sharded_model_may_be_cast_after_it_is_marked(ranks, tmp_path):
    def run(rank):
        state = {"model": Trainable(model := spread("FSDP2", adapted()))}
        model.double()
        shardkeep.save(state, tmp_path)

    ranks.run(2, run)
    assert "embed.weight" not in shardkeep.load(tmp_path, only="model")


def test_a_change_in_one_ranks_shard_is_saved_by_all(ranks, tmp_path):
    def run(rank):
        state = {"model": Trainable(model := spread("FSDP2", adapted()))}
        with shardkeep.Checkpointer(tmp_path) as checkpointer:
            checkpointer.save(1, state)
            model.embed.weight.to_local().data.add_(rank)
            checkpointer.save(2, state)
        return copy.deepcopy(layouts.full(model.embed.weight))

    wanted = ranks.run(2, run)[0]
    shardkeep.restore(tmp_path, {"model": Trainable(new := adapted(head=1))})
    assert_same(new.embed.weight.data, wanted)
