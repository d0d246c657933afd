"""Attributes of subclasses, subclasses of dict, and unusual state of objects and optimizers."""

import collections
import types

import pytest
import torch
from torch import nn

import shardkeep
from shardkeep import CheckpointWarning, UnsupportedStateError
from tests.parity.zoo import Phase, Tagged
from tests.support.same import assert_same


def tagged(meta):
    tensor = torch.randn(3).as_subclass(Tagged)
    tensor.meta = meta
    return tensor


def holder(content):
    it = types.SimpleNamespace(content=content)
    it.state_dict = lambda: {"content": it.content}
    it.load_state_dict = lambda state: vars(it).update(state)
    return it


@pytest.mark.parametrize(
    "meta", [{Phase.WARM: 1}, collections.OrderedDict(phase=Phase.COLD)], ids=["key", "ordered"]
)
def test_an_enum_in_the_attribute_of_a_subclass(meta, tmp_path):
    shardkeep.save({"x": tagged(meta)}, tmp_path)
    shardkeep.restore(tmp_path, state := {"x": tagged(Phase.WARM)})
    assert (type(state["x"].meta), state["x"].meta) == (type(meta), meta)


def test_an_attribute_that_could_not_be_built_again_is_refused_at_the_save(tmp_path):
    with pytest.raises(UnsupportedStateError, match=r"x is .* needs Phase in a set"):
        shardkeep.save({"x": tagged({Phase.WARM})}, tmp_path)


class Scaled(torch.Tensor):
    """Its scale is expanded, so `copy_` replaces that."""

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=codes.dtype)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func is not torch.ops.aten.copy_.default:
            return cls(func(args[0].codes), args[0].scale)
        args[0].codes, args[0].scale = args[1].codes, args[1].scale
        return args[0]


def test_a_part_that_is_expanded_is_left_to_its_class(tmp_path):
    old, new = (Scaled(torch.randn(4), torch.randn(1).expand(4)) for _ in range(2))
    shardkeep.save({"x": old}, tmp_path)
    with pytest.warns(CheckpointWarning, match="Precision"):
        shardkeep.restore(tmp_path, {"x": new})
    assert torch.equal(new.codes, old.codes)
    assert torch.equal(new.scale, old.scale)


class Counts(collections.defaultdict):
    pass


class Frozen(dict):
    def __setitem__(self, key, value):
        raise TypeError("frozen")


def test_subclasses_of_dict_with_a_factory_and_with_no_assignment(tmp_path):
    shardkeep.save({"x": holder([Counts(int, a=1), Frozen(b=2)]), "y": Frozen(c=3)}, tmp_path)
    shardkeep.restore(tmp_path, state := {"x": holder([Counts(int), Frozen()]), "y": Frozen()})
    counts, frozen = state["x"].content
    assert (type(counts), counts["a"], counts["unseen"]) == (Counts, 1, 0)
    assert (type(frozen), frozen, state["y"]) == (Frozen, {"b": 2}, {"c": 3})


def test_losses_that_were_never_detached_are_data(tmp_path):
    weight = torch.ones(2, requires_grad=True)
    shardkeep.save({"x": holder([weight.sum()])}, tmp_path)
    shardkeep.restore(tmp_path, {"x": (new := holder([weight.mean(), weight.mean()]))})
    assert_same(new.content, [torch.tensor(2.0)])


@pytest.mark.parametrize("tool", ["ours", "torch.save"])
@pytest.mark.parametrize("length", [3, 5])
def test_optimizer_state_that_is_one_tensor_twice_or_is_no_parameters(tool, length, tmp_path):
    old, new = (torch.optim.SGD([nn.Parameter(torch.ones(3))]) for _ in range(2))
    old.state[old.param_groups[0]["params"][0]] = dict.fromkeys("ab", torch.randn(length))
    old.state["count"] = 7
    if tool == "ours":
        shardkeep.save({"optimizer": old}, path := tmp_path)
    else:
        torch.save({"optimizer": old.state_dict()}, path := tmp_path / "a.pt")
    shardkeep.restore(path, {"optimizer": new})
    assert_same(new.state_dict(), old.state_dict())
    entry = new.state_dict()["state"][0]
    assert entry["a"] is entry["b"]


def test_frozen_dicts_do_not_go_into_the_empty_one_that_their_class_shares(tmp_path):
    class Frozen(dict):
        def __new__(cls, *items):
            return super().__new__(cls) if items else empty

        def __hash__(self):
            return hash(frozenset(self.items()))

        def __setitem__(self, *_):
            raise TypeError

    empty = Frozen({})
    shardkeep.save({"a": Frozen({"lr": 1}), "b": Frozen({"depth": 2})}, tmp_path)
    shardkeep.restore(tmp_path, state := {"a": Frozen({"lr": 0}), "b": Frozen({"depth": 0})})
    assert state == {"a": {"lr": 1}, "b": {"depth": 2}} and not empty
