"""A pickle does not say what kind of class it names, and a reader must not guess."""

import argparse
import collections
import dataclasses
import enum
import sys
import types

import pytest
import torch

import shardkeep
from harness import needs
from shardkeep import CheckpointWarning, UnsupportedStateError
from tests.formats.crafted import pickled, put, torch_zip
from tests.support.same import assert_same


class Mode(enum.Enum):
    FAST = 1


class lowercase(enum.Enum):
    ON = "on"


@dataclasses.dataclass
class Config:
    rate: float


Step = collections.namedtuple("Step", "action reward")
Single = collections.namedtuple("Single", "value")


def Scaled(factor):
    return torch.full((2,), factor)


class MadeByFunction:
    def __reduce__(self):
        return Scaled, (2.0,)


class Celsius:
    def __init__(self, degrees):
        self.kelvin = degrees + 273

    def __reduce__(self):
        return Celsius, (self.kelvin - 273,)


class Span:
    def __getnewargs__(self):
        return 1, 2


class History(list):
    pass


class Labels(set):
    pass


class Items(dict):
    pass


class Packed:
    def __getstate__(self):
        return {"packed": "1,2"}


@pytest.fixture
def forget(monkeypatch):
    """Make classes look as they do to a program that has not imported them."""

    def forget_classes(*classes):
        for it in classes:
            monkeypatch.delitem(globals(), it.__name__)

    return forget_classes


def saved_in_args(value, folder, protocol=2):
    state = {"w": torch.ones(1), "args": argparse.Namespace(x=[0, value], seed=1)}
    torch.save(state, folder / "a.pt", pickle_protocol=protocol)
    return folder / "a.pt"


def assert_only_it_is_refused(path):
    with pytest.raises(UnsupportedStateError, match=r"as data: args/x/1 \("):
        shardkeep.load(path)
    assert shardkeep.load(path, rename={"args/x/1": None})["args"] == {"x": [0], "seed": 1}


@pytest.mark.parametrize("protocol", [1, 2, 4])
@pytest.mark.parametrize(
    "value",
    [MadeByFunction(), Celsius(20), History([1]), History(), Labels({1}), Labels(), Packed()],
    ids=lambda it: type(it).__name__,
)
def test_an_object_that_needs_its_own_code_is_refused_by_its_path(value, protocol, tmp_path):
    assert_only_it_is_refused(saved_in_args(value, tmp_path, protocol))


def test_positional_values_are_no_named_tuple_if_the_class_is_none(tmp_path):
    assert_only_it_is_refused(saved_in_args(Span(), tmp_path))


@pytest.mark.parametrize(
    ("value", "plain"),
    [(Mode.FAST, 1), (lowercase.ON, "on"), (Single(3), (3,)), (Items(), {})],
    ids=["enum", "lowercase enum", "one field", "empty dict"],
)
def test_what_only_its_class_explains_is_read_if_that_is_imported(value, plain, tmp_path, forget):
    path = saved_in_args(value, tmp_path)
    assert_same(shardkeep.load(path, only="args/x/1"), plain)
    shardkeep.restore(path, state := {"args": argparse.Namespace(x=[0, value])})
    assert type(state["args"].x[1]) is type(value) and state["args"].seed == 1
    forget(type(value))
    assert_only_it_is_refused(path)


def test_a_class_that_has_moved_can_be_registered_under_its_old_name(tmp_path, forget):
    path, moved = saved_in_args(Mode.FAST, tmp_path), Mode
    forget(Mode)
    with torch.serialization.safe_globals([(moved, f"{__name__}.Mode")]):
        assert shardkeep.load(path, only="args/x/1") == 1


@pytest.mark.parametrize(
    ("value", "plain"), [(Config(0.5), {"rate": 0.5}), (Step(1, 0.5), (1, 0.5))]
)
def test_an_unknown_class_gives_its_pickled_data_with_a_warning(value, plain, tmp_path, forget):
    path = saved_in_args(value, tmp_path)
    assert_same(shardkeep.load(path, only="args/x/1"), plain)
    forget(type(value))
    with pytest.warns(CheckpointWarning, match=rf"not imported.*args \(.*{type(value).__name__}\)"):
        assert_same(shardkeep.load(path, only="args/x/1"), plain)
    assert_same(shardkeep.load(path, only="w"), torch.ones(1))


def test_an_enum_member_that_is_pickled_by_name_gives_its_value(tmp_path):
    member = f"cbuiltins\ngetattr\nc{__name__}\nMode\n".encode() + pickled("FAST") + b"\x86R"
    assert shardkeep.load(put(torch_zip(member), tmp_path / "a.pt")) == 1


def test_the_enums_of_transformers_need_no_import(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "transformers.trainer_utils", raising=False)
    member = b"ctransformers.trainer_utils\nIntervalStrategy\n" + pickled(("steps",)) + b"R"
    assert shardkeep.load(put(torch_zip(member), tmp_path / "a.pt")) == "steps"


def test_looking_for_a_class_does_not_wake_a_lazy_module(tmp_path, monkeypatch):
    lazy, asked = types.ModuleType("lazy"), []
    lazy.__getattr__ = asked.append
    monkeypatch.setitem(sys.modules, "lazy", lazy)
    with pytest.raises(UnsupportedStateError, match=r"lazy\.Mode"):
        shardkeep.load(put(torch_zip(b"clazy\nMode\nK\1\x85R"), tmp_path / "a.pt"))
    assert "Mode" not in asked


def test_an_omegaconf_interpolation_is_refused_by_its_path(tmp_path):
    config = needs.module("omegaconf").OmegaConf.create({"lr": 0.1, "optim": {"lr": "${lr}"}})
    torch.save({"config": config}, path := tmp_path / "a.pt")
    with pytest.raises(UnsupportedStateError, match=r"config/optim/lr \(.*\$\{lr\}\)"):
        shardkeep.load(path)
    assert shardkeep.load(path, only="config/lr") == 0.1


def test_a_reference_of_ml_collections_is_refused_if_it_has_operations_to_apply(tmp_path):
    def saved(operations):
        reference = b"cml_collections.config_dict.config_dict\nFieldReference\n)\x81"
        state = pickled({"_value": 2, "_ops": operations})
        return put(torch_zip(reference + state + b"b"), tmp_path / "a.pt")

    assert shardkeep.load(saved([])) == 2
    with pytest.raises(UnsupportedStateError, match="FieldReference"):
        shardkeep.load(saved(["times 3"]))
