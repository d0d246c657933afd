"""Loading code that would silently restore something else, or nothing."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

import shardkeep
from shardkeep import CheckpointError, StateMismatchError
from tests.support import layouts
from tests.support.same import assert_same, warned


class Holder:
    def __init__(self, tensor, load=None):
        self.own, self.load = {"t": tensor}, load

    def state_dict(self):
        return dict(self.own)

    def load_state_dict(self, state):
        self.load(self.own, state)


COMBINING = [
    lambda own, saved: own.update(t=own["t"] + saved["t"]),
    lambda own, saved: own.update(t=0.9 * own["t"] + 0.1 * saved["t"]),
    lambda own, saved: own["t"].copy_(torch.lerp(own["t"], 2 * saved["t"], 0.5)),
    lambda own, saved: own.update(t=own["t"].clone().add_(saved["t"])),
]
DOUBLING = [
    lambda own, saved: own.update(t=(once := saved["t"].clone()) + once),
    lambda own, saved: own.update(t=torch.zeros_like(own["t"]) + 2 * saved["t"]),
    lambda own, saved: own.update(t=own["t"].copy_(saved["t"]) + own["t"]),
    lambda own, saved: (own["t"] - saved["t"], own.update(t=2 * saved["t"])),
]


def test_combining_a_sharded_tensor_with_its_saved_value_is_an_error(ranks, tmp_path):
    def make(start, load=None):
        return Holder(
            distribute_tensor(torch.arange(4.0) + start, layouts.mesh(2), [Shard(0)]), load
        )

    def run(rank):
        shardkeep.save({"object": make(1)}, tmp_path)
        for load in COMBINING:
            with pytest.raises(CheckpointError, match="combined object/t with itself"):
                shardkeep.restore(tmp_path, {"object": make(5, load)})
        for load in DOUBLING:
            shardkeep.restore(tmp_path, {"object": (live := make(5, load))})
            assert live.own["t"].full_tensor().tolist() == [2, 4, 6, 8]

    ranks.run(2, run)


@pytest.mark.parametrize("wrap", [lambda it: it, nn.Parameter])
def test_ignoring_a_saved_tensor_is_a_mismatch(wrap, tmp_path):
    def make(value):
        return {"object": Holder(wrap(torch.full((2,), value)), lambda _, saved: saved["t"].shape)}

    shardkeep.save(make(1.0), tmp_path)
    with pytest.raises(StateMismatchError, match=r"has ignored object/t\..*`skip=`"):
        shardkeep.restore(tmp_path, make(0.0))
    with warned():
        assert shardkeep.restore(tmp_path, make(0.0), strict=False).unexpected == ("object/t",)
    shardkeep.restore(tmp_path, make(0.0), skip="object/t")
    shardkeep.restore(tmp_path, make(1.0))  # A constant need not be loaded.


@pytest.mark.parametrize(
    "load",
    [
        lambda own, saved: own.update(later=saved),
        lambda own, saved: own.update(later=copy.deepcopy(saved)),
        lambda own, saved: own.update(later={"t": torch.tensor(saved["t"].tolist())}),
        lambda own, saved: own.update(later={"t": torch.cat([saved["t"]])}),
    ],
)
def test_keeping_a_saved_tensor_for_later_is_not_ignoring_it(load, tmp_path):
    shardkeep.save({"object": Holder(torch.ones(2))}, tmp_path)
    shardkeep.restore(tmp_path, {"object": (live := Holder(torch.zeros(2), load))})
    assert_same(live.own["later"], {"t": torch.ones(2)})


def test_a_warning_of_torchs_about_a_cast_does_not_come_out_of_a_restore(monkeypatch, tmp_path):
    def warning_load(module, *arguments, **options):
        warnings.warn("The state is cast to another dtype.", FutureWarning, stacklevel=2)
        warnings.warn("Something else.", FutureWarning, stacklevel=2)
        return stock(module, *arguments, **options)

    shardkeep.save({"model": nn.Linear(2, 2).bfloat16()}, tmp_path)
    stock = nn.Module.load_state_dict
    monkeypatch.setattr(nn.Module, "load_state_dict", warning_load)
    with pytest.warns(FutureWarning) as caught:
        shardkeep.restore(tmp_path, {"model": nn.Linear(2, 2)})
    assert [str(it.message) for it in caught] == ["Something else."]


def test_a_tensor_that_the_object_derives_again_need_not_be_loaded(tmp_path):
    class Cached:
        def __init__(self, epoch):
            self.epoch, self.orders = epoch, {}

        def state_dict(self):
            order = self.orders.setdefault(self.epoch, torch.arange(4).roll(self.epoch))
            return {"epoch": self.epoch, "order": order}

        def load_state_dict(self, state):
            self.epoch = state["epoch"]

    shardkeep.save({"sampler": Cached(3)}, tmp_path)
    shardkeep.restore(tmp_path, {"sampler": (live := Cached(0))})
    assert_same(live.state_dict(), Cached(3).state_dict())
