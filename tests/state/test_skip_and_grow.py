"""`skip=` and `grow=`: deliberate changes to a run, against the same made with stock torch."""

import argparse
import copy
import dataclasses
import re

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.optim import lr_scheduler

import shardkeep
from shardkeep import PerRank, StateMismatchError, UsageError
from tests.support import layouts
from tests.support.layouts import LAYOUTS
from tests.support.same import assert_same, by_key


class Tied(nn.Module):
    def __init__(self, words=5, width=3, classes=2):
        super().__init__()
        self.embed, self.out = nn.Embedding(words, width), nn.Linear(width, words, bias=False)
        self.out.weight = self.embed.weight
        self.head = nn.Linear(width, classes)

    def forward(self, words):
        return self.out(hidden := self.embed(words)).square().sum() + self.head(hidden).sum()


class Hooked(Tied):
    """Its loading code resets every weight first, and so gets fresh tensors."""

    def _load_from_state_dict(self, *arguments):
        for parameter in self.parameters():
            parameter.detach().zero_()
        super()._load_from_state_dict(*arguments)


def job(seed, kind=Tied, optimizer=torch.optim.AdamW, lr=0.1, **sizes):
    torch.manual_seed(seed)
    model = kind(**sizes)
    return {"model": model, "optimizer": optimizer(model.parameters(), lr=lr)}


def train(state, steps=2):
    for _ in range(steps):
        state["model"](torch.arange(state["model"].embed.num_embeddings)).backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        if "scheduler" in state:
            state["scheduler"].step()
    return state


def plain(state):
    return by_key(copy.deepcopy({key: it.state_dict() for key, it in state.items()}))


pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(params=["checkpoint", "torch file", "dcp"])
def store(request, tmp_path):
    def store(state):
        if request.param == "checkpoint":
            shardkeep.save(state, tmp_path / "saved")
        elif request.param == "dcp":
            dcp.save(
                {key: it.state_dict() for key, it in state.items()},
                checkpoint_id=tmp_path / "saved",
                no_dist=True,
            )
        else:
            torch.save({key: it.state_dict() for key, it in state.items()}, tmp_path / "saved")
        return tmp_path / "saved"

    return store


@pytest.mark.parametrize("kind", [Tied, Hooked])
def test_a_skipped_head_of_another_shape_starts_afresh_and_the_rest_goes_on(kind, store):
    old, new, stock = train(job(0, kind)), job(1, kind, classes=4), job(1, classes=4)
    wanted = copy.deepcopy(old["optimizer"].state_dict())
    del wanted["state"][1], wanted["state"][2]
    stock["optimizer"].load_state_dict(wanted)
    stock["model"].embed.load_state_dict(old["model"].embed.state_dict())
    result = shardkeep.restore(store(old), new, skip=["model/head"])
    assert (result.missing, result.unexpected, result.mismatched) == ((), (), ())
    assert_same(plain(train(new)), plain(train(stock)))


@pytest.mark.parametrize(
    ("path", "lr", "decay", "steps"),
    [
        ("optimizer/param_groups", 0.5, 0.3, 3),
        ("optimizer/param_groups/0/weight_decay", 0.1, 0.3, 3),
        ("optimizer/state", 0.1, 0.01, 1),
    ],
)
def test_settings_and_moments_are_skipped_apart(path, lr, decay, steps, store):
    new = job(1, lr=0.5)
    new["optimizer"].param_groups[0]["weight_decay"] = 0.3
    shardkeep.restore(store(train(job(0))), new, skip=path)
    (group,) = train(new, 1)["optimizer"].param_groups
    assert (group["lr"], group["weight_decay"]) == (lr, decay)
    assert {int(it["step"]) for it in new["optimizer"].state.values()} == {steps}


def test_skipping_a_parameter_leaves_its_state_and_its_other_names_restored(tmp_path):
    shardkeep.save(old := train(job(0)), tmp_path)
    new, untouched = job(1), job(1)
    shardkeep.restore(tmp_path, new, skip=["model/head.", "model/out.weight"])
    assert_same(plain(new)["optimizer"], plain(old)["optimizer"])
    assert_same(new["model"].head.weight, untouched["model"].head.weight)
    assert_same(new["model"].out.weight, old["model"].out.weight)


def test_a_path_may_name_what_only_one_side_has(tmp_path):
    shardkeep.save(old := train(job(0)), tmp_path)
    new = job(1)
    del new["model"].head
    new["model"].added = nn.Linear(1, 1)
    new |= {"optimizer": torch.optim.AdamW(new["model"].parameters()), "ema": torch.ones(1)}
    shardkeep.restore(tmp_path, new, skip=["model/head", "model/added", "ema"])
    assert_same(*(it["optimizer"].state[it["model"].embed.weight] for it in (new, old)))


@dataclasses.dataclass(frozen=True)
class Config:
    lr: float
    seen: int


class Resetting:
    def __init__(self, value):
        self.a, self.b = torch.full((2,), value), torch.full((2,), value)

    def state_dict(self):
        return {"a": self.a, "b": self.b}

    def load_state_dict(self, state):
        for name, tensor in self.state_dict().items():
            tensor.zero_().add_(state[name])


def test_a_path_may_lead_into_any_value_or_object(tmp_path):
    def make(n):
        optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=n)
        return {
            "config": Config(n, n),
            "args": argparse.Namespace(lr=n, inner={"x": n, "y": n}),
            "progress": {"epoch": n, "best": n},
            "object": Resetting(n),
            "own": PerRank({"x": n, "y": n}),
            "scheduler": lr_scheduler.CosineAnnealingLR(optimizer, T_max=n),
            "unset": {"x": torch.ones(1), "y": 1} if n == 1 else None,
        }

    shardkeep.save(make(1), tmp_path)
    inner = "config/lr args/inner/x progress/best object/a own/x scheduler/T_max unset/x"
    shardkeep.restore(tmp_path, state := make(2), skip=inner.split())
    assert state["config"] == Config(2, 1) and state["progress"] == {"epoch": 1, "best": 2}
    assert vars(state["args"]) == {"lr": 1, "inner": {"x": 2, "y": 1}}
    assert (state["object"].a.tolist(), state["object"].b.tolist()) == ([2, 2], [1, 1])
    assert (state["own"].value, state["unset"]) == ({"x": 2, "y": 1}, {"y": 1})
    assert (state["scheduler"].T_max, state["scheduler"].base_lrs) == (2, [1])


def test_a_skipped_key_is_found_under_the_wrappers_that_another_tool_saved(tmp_path):
    old, new, untouched = (job(seed)["model"] for seed in (0, 1, 1))
    torch.save({f"module.{key}": it for key, it in old.state_dict().items()}, tmp_path / "a.pt")
    shardkeep.restore(tmp_path / "a.pt", {"model": new}, skip="model/head")
    assert_same([new.embed.weight, new.head.bias], [old.embed.weight, untouched.head.bias])


@pytest.mark.parametrize("option", ["skip", "grow"])
@pytest.mark.parametrize("path", ["model/hea", "optimizer/param_groups/0/rate", "optimiser", "", 3])
def test_a_path_that_matches_nothing_is_an_error(option, path, tmp_path):
    shardkeep.save(train(job(0)), tmp_path)
    is_refused = pytest.raises(UsageError, match=f"`{option}` (matches nothing|must be)")
    with shardkeep.Checkpointer(tmp_path) as checkpointer, is_refused:
        checkpointer.resume(new := job(1), **{option: [path]})
    assert_same(plain(new), plain(job(1)))


def grown_by_hand(old, new):
    """Stock torch's surgery, on the state dicts."""
    weights, optimizer = new["model"].state_dict(), copy.deepcopy(old["optimizer"].state_dict())
    for key, saved in old["model"].state_dict().items():
        weights[key][tuple(map(slice, saved.shape))] = saved
    parameters = [it for group in new["optimizer"].param_groups for it in group["params"]]
    for entry, parameter in zip(optimizer["state"].values(), parameters, strict=True):
        for key in ("exp_avg", "exp_avg_sq"):
            saved, entry[key] = entry[key], torch.zeros_like(parameter)
            entry[key][tuple(map(slice, saved.shape))] = saved
    new["optimizer"].load_state_dict(optimizer)
    return new


@pytest.mark.parametrize("kind", [Tied, Hooked])
@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_grown_model_trains_on_as_after_surgery_by_hand(kind, steps_before, store):
    old = train(job(0, kind))
    new, stock = (train(job(1, it, words=8, width=4), steps_before) for it in (kind, Tied))
    with pytest.raises(StateMismatchError, match="`grow=`" if kind is Tied else "another shape"):
        shardkeep.restore(source := store(old), job(1, kind, words=8, width=4))
    shardkeep.restore(source, new, grow=["model"])
    assert_same(plain(train(new)), plain(train(grown_by_hand(old, stock))))


@pytest.mark.parametrize("name", ["embed.weight", "out"])
def test_a_tied_weight_grows_by_either_name(name, tmp_path):
    shardkeep.save(old := train(job(0)), tmp_path)
    shardkeep.restore(tmp_path, new := job(1, words=8), grow=f"model/{name}")
    assert_same(plain(train(new)), plain(train(grown_by_hand(old, job(1, words=8)))))


def test_a_tied_weight_grows_from_a_file_that_has_it_once(tmp_path):
    old, new = job(0)["model"], job(1, words=8)["model"]
    weights = {key: it for key, it in old.state_dict().items() if key != "out.weight"}
    shardkeep.export(weights, tmp_path / "a.safetensors")
    shardkeep.restore(tmp_path / "a.safetensors", new, grow="embed")
    assert torch.equal(new.out.weight[:5], old.out.weight)


def test_grow_allows_neither_a_smaller_tensor_nor_one_that_it_does_not_name(tmp_path):
    shardkeep.save(train(job(0)), tmp_path)
    for sizes, path in [({"words": 4}, "embed"), ({"words": 8, "classes": 3}, "head")]:
        with pytest.raises(StateMismatchError, match=f"model/{path}.weight has shape"):
            shardkeep.restore(tmp_path, job(1, **sizes), grow="model/embed")


def test_state_of_another_shape_than_its_parameters_cannot_grow_and_may_be_skipped(store):
    source = store(old := train(job(0, optimizer=torch.optim.Adafactor)))
    new, path = job(1, optimizer=torch.optim.Adafactor, words=8), "optimizer/state/model/embed"
    with pytest.raises(StateMismatchError, match=f"{path}.weight has row_var.*`skip=`"):
        shardkeep.restore(source, new, grow="model/embed")
    shardkeep.restore(source, new, grow="model/embed", skip=path)
    assert torch.equal(new["model"].embed.weight[:5], old["model"].embed.weight)
    assert sorted(int(it["step"]) for it in train(new, 1)["optimizer"].state.values()) == [1, 3, 3]


def test_arrays_and_an_objects_tensors_grow(tmp_path):
    shardkeep.save({"array": np.ones(2), "object": Resetting(1)}, tmp_path)
    state = {"array": (array := np.full(3, 2.0)), "object": Resetting(2)}
    state["object"].a = torch.full((3,), 2)
    shardkeep.restore(tmp_path, state, grow=["array", "object/a"])
    assert array.tolist() == state["object"].a.tolist() == [1, 1, 2]


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_grows_its_vocabulary_and_skips_its_settings(name, ranks, tmp_path):
    """The checkpoint has 6 of the 9 rows, so some ranks get all, some or none of theirs."""
    old, stock = layouts.Single(), layouts.Single(seed=1)
    old.train(0)
    old.net.embed.weight.data = old.net.embed.weight.data[:6].clone()
    for key, moment in (moments := old.optimizer.state[old.net.embed.weight]).items():
        moments[key] = moment[:6].clone() if moment.ndim else moment
    for group in old.optimizer.param_groups:
        group["eps"] = 9.0
    shardkeep.save(old.state, tmp_path)
    grown_by_hand(old.state, stock.state)
    stock.scheduler.load_state_dict(old.scheduler.state_dict())
    for group in stock.optimizer.param_groups:
        group["eps"] = 1e-3
    for step in (1, 2):
        stock.train(step)

    def run(rank, layout):
        new = layout(seed=1)
        if new.takes_part:
            skip = [f"optimizer/param_groups/{g}/eps" for g in (0, 1)]
            shardkeep.restore(tmp_path, new.state, grow="model/embed", skip=skip, **new.options)
            for step in (1, 2):
                new.train(step)
            return by_key(new.weights())

    layout, size = LAYOUTS[name]
    got, wanted = ranks.run(size, run, layout)[-1], by_key(stock.weights())
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-5, check_device=False)


def test_state_that_shares_a_flat_parameter_is_skipped_together(ranks, tmp_path):
    def run(rank):
        old, new = layouts.FSDP1(), layouts.FSDP1(seed=1)
        old.train(0)
        shardkeep.save(old.state, tmp_path)
        with pytest.raises(
            StateMismatchError, match=r"state/model/embed\.weight is apart.*`skip=`"
        ):
            shardkeep.restore(tmp_path, new.state, skip="optimizer/state/model/head")
        skip = ["optimizer/state/model/head", "optimizer/state/model/embed"]
        shardkeep.restore(tmp_path, new.state, skip=skip)
        return len(new.optimizer.state)

    assert ranks.run(2, run) == [layouts.LAYERS] * 2


def test_a_setting_is_skipped_by_the_path_that_is_suggested_or_stored(tmp_path):
    shardkeep.save(train(job(0)), tmp_path)
    with pytest.raises(UsageError, match="paths are optimizer/param_groups/0/lr,"):
        shardkeep.restore(tmp_path, job(1), skip="optimizer/param_groups/0/lrr")
    stored = b"".join(it.read_bytes() for it in tmp_path.rglob("*") if it.is_file())
    key = re.search(rb"0-0-[0-9a-f]{16}-AdamW", stored)[0].decode()
    state, wanted = job(1), train(job(0))
    wanted["optimizer"].param_groups[0]["lr"] = state["optimizer"].param_groups[0]["lr"] = 0.5
    shardkeep.restore(tmp_path, state, skip=f"optimizer/param_groups/{key}/lr")
    assert_same(plain(train(state)), plain(train(wanted)))


@pytest.mark.parametrize("has_own_group", [False, True])
def test_added_parameters_leave_the_others_their_moments(has_own_group, store):
    def extend(state):
        model, optimizer = state["model"], state["optimizer"]
        model.added = nn.Linear(1, 1, bias=False)
        nn.init.ones_(model.added.weight)
        if has_own_group:
            optimizer.add_param_group({"params": model.added.parameters()})
        else:
            optimizer.param_groups[0]["params"].insert(0, model.added.weight)
        return state

    source = store(old := train(job(0)))
    with pytest.raises(StateMismatchError, match=r"model/added\.weight") as caught:
        shardkeep.restore(source, new := extend(job(1)))
    assert "embed" not in str(caught.value) and "Unexpected" not in str(caught.value)
    shardkeep.restore(source, new, skip="model/added")
    assert_same(plain(train(new)), plain(train(extend(old))))


@pytest.mark.parametrize(
    ("kind", "option", "value", "key"),
    [
        (torch.optim.AdamW, "amsgrad", True, "max_exp_avg_sq"),
        (torch.optim.RMSprop, "momentum", 0.9, "momentum_buffer"),
        (torch.optim.RMSprop, "centered", True, "grad_avg"),
    ],
)
def test_a_kept_option_starts_the_state_that_it_needs(kind, option, value, key, store):
    old, new = train(job(0, optimizer=kind)), job(1, optimizer=kind)
    new["optimizer"].param_groups[0][option] = value
    shardkeep.restore(store(old), new, skip="optimizer/param_groups")
    old["optimizer"].param_groups[0][option] = value
    for parameter, entry in old["optimizer"].state.items():
        entry[key] = torch.zeros_like(parameter)
    assert_same(plain(train(new)), plain(train(old)))
