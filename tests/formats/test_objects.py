"""An object in another tool's file is read with all of its content, or refused by name."""

import argparse
import collections
import zipfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from typer.testing import CliRunner

import shardkeep
from harness import needs
from shardkeep import CheckpointWarning, UnsupportedStateError, UsageError, cli
from tests.released.format_1 import Phase
from tests.support.same import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning")


class Items(dict):
    pass


class Loss(float):
    pass


class Point(tuple):
    pass


class Keywords:
    def __getnewargs_ex__(self):
        return (), {"size": 4}


class Pair:
    def __init__(self, *state):
        self.state = state

    def __getstate__(self):
        return self.state


def having(it, **attributes):
    vars(it).update(attributes)
    return it


def through_a_file(value, folder):
    torch.save({"x": value}, folder / "a.pt", pickle_protocol=4)
    return shardkeep.load(folder / "a.pt")["x"]


PARTLY_DATA = {
    "private tensor": lambda: having(Items(a=1), _best=torch.ones(1)),
    "private numbers": lambda: having(Items(a=1), _losses=[0.5]),
    "attribute unlike its item": lambda: having(Items(a=1), a=2),
    "keywords": Keywords,
    "subclass of float": lambda: Loss(0.5),
    "subclass of tuple": lambda: Point((1, 2)),
    "pair of zeros": lambda: Pair(0, 0),
    "pair of dicts": lambda: Pair({"a": 1}, {"a": 2}),
    "lazy module": lambda: nn.LazyLinear(2),
    "quantized module": lambda: torch.ao.nn.quantized.dynamic.Linear(2, 2),
}


@pytest.mark.parametrize("case", PARTLY_DATA)
def test_an_object_is_never_read_in_part(case, tmp_path):
    with pytest.raises(UnsupportedStateError, match="cannot be read as data: x"):
        through_a_file(PARTLY_DATA[case](), tmp_path)


def test_attributes_may_mirror_a_dict_or_keep_its_books(tmp_path):
    own = Items(a=1.5)
    own.__dict__ = own
    saved = [own, having(Items(a=1.5), a=1.5, _frozen=False, __depth__=1)]
    assert through_a_file(saved, tmp_path) == [{"a": 1.5}] * 2


def test_an_array_in_any_order_is_read_from_protocol_5(tmp_path):
    array = np.arange(24).reshape(2, 3, 4).transpose(1, 2, 0)
    torch.save(array, tmp_path / "a.pt", pickle_protocol=5)
    assert_same(shardkeep.load(tmp_path / "a.pt"), torch.from_numpy(array))


def test_pydantics_extra_fields_are_read(tmp_path, monkeypatch):
    pydantic = needs.module("pydantic")
    kind = pydantic.create_model("Open", __config__={"extra": "allow"}, __module__=__name__, a=int)
    monkeypatch.setitem(globals(), "Open", kind)
    assert through_a_file(kind(a=1, b=2), tmp_path) == {"a": 1, "b": 2}


@pytest.mark.slow
def test_a_pickled_metric_has_its_persistent_state(tmp_path):
    metric = needs.module("torchmetrics").MeanMetric()
    metric.persistent(True)
    metric.update(3.0)
    for module in (metric, nn.Sequential(nn.Linear(1, 1), metric)):
        assert_same(through_a_file(module, tmp_path), module.state_dict())


@pytest.mark.skipif(not hasattr(torch.jit, "save"), reason="this torch has no TorchScript")
def test_a_torchscript_archive_is_called_one(tmp_path):
    torch.jit.save(torch.jit.trace(nn.Linear(1, 1), torch.ones(1)), tmp_path / "a.pt")
    with pytest.raises(UnsupportedStateError, match=r"TorchScript.*torch\.jit\.load"):
        shardkeep.load(tmp_path / "a.pt")


@pytest.mark.parametrize(
    "holder", [torch.ones(1), nn.Parameter(torch.ones(1)), collections.OrderedDict()]
)
def test_an_export_does_not_replace_the_only_copy_of_attributes(holder, tmp_path):
    torch.save({"x": having(holder, scale=2.0)}, path := tmp_path / "a.pt")
    with pytest.raises(UsageError, match=r"with attributes.*another name"):
        shardkeep.export(path, path)
    assert torch.load(path, weights_only=False)["x"].scale == 2.0


def test_an_export_of_a_folder_does_not_replace_one_of_its_files_with_less(tmp_path):
    torch.save({"args": argparse.Namespace(a=1)}, path := tmp_path / "pytorch_model.bin")
    with pytest.raises(UsageError, match=r"argparse\.Namespace.*another name"):
        shardkeep.export(tmp_path, path)
    dcp.save({"w": torch.ones(1)}, checkpoint_id=tmp_path, no_dist=True)
    for name in (".metadata", "__0_0.distcp"):
        with pytest.raises(UsageError, match="is one of the files"):
            shardkeep.export(tmp_path, tmp_path / name)


def test_a_record_that_was_added_beside_the_storages_is_kept(tmp_path):
    torch.save({"w": torch.ones(1)}, path := tmp_path / "a.pt")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("a/data/labels.npy", b"123")
    shardkeep.export(path, path)
    with zipfile.ZipFile(path) as archive:
        assert archive.read("a/data/labels.npy") == b"123"


@pytest.mark.parametrize(
    ("saved", "value", "dtype"),
    [
        (torch.bfloat16, 65536, torch.float16),
        (torch.float16, 61440, torch.float8_e5m2),
        (torch.float32, torch.finfo(torch.float32).min, torch.bfloat16),
    ],
)
def test_a_cast_warns_of_the_first_value_that_overflows(saved, value, dtype, tmp_path):
    state = {"x": torch.tensor([value, 0.99 * value], dtype=saved)}
    with pytest.warns(CheckpointWarning, match=r"x \(1 too large\)"):
        shardkeep.export(state, tmp_path / "a.pt", dtype=dtype)
    assert torch.load(tmp_path / "a.pt")["x"].float().isinf().tolist() == [True, False]


def test_diff_sees_the_shape_of_a_sparse_tensor(tmp_path):
    for size in (2, 3):
        state = {"x": torch.eye(1, size)[0].to_sparse()}
        torch.save(state, tmp_path / f"{size}.pt")
    shardkeep.save(state, tmp_path / "ours")

    def diff(*names):
        return CliRunner().invoke(cli.app, ["diff", *(str(tmp_path / it) for it in names)])

    assert diff("3.pt", "ours").exit_code == 0
    assert "sparse_coo float32 [2] -> sparse_coo float32 [3]" in diff("2.pt", "3.pt").output


@pytest.mark.parametrize(
    "config",
    [{"param_groups": [0.1]}, {"param_groups": [{"lr": 1}]}, {"param_groups": [], "state": "new"}],
)
def test_a_config_with_param_groups_is_no_optimizer_in_dcp(config, tmp_path):
    dcp.save({"config": config}, checkpoint_id=tmp_path, no_dist=True)
    assert shardkeep.load(tmp_path) == {"config": config}


def test_keys_that_become_one_are_named(tmp_path):
    with pytest.warns(CheckpointWarning, match="Keys that differ only in type.* in x"):
        through_a_file({Phase.WARM: 1, Phase.WARM.value: 2}, tmp_path)


def test_torchs_own_marks_on_a_tensor_do_not_stop_an_export_in_place(tmp_path):
    torch.save({"x": nn.Buffer(torch.ones(1))}, path := tmp_path / "a.pt")
    shardkeep.export(path, path)
    shardkeep.export(path, path, dtype="bfloat16", overwrite=True)
    assert_same(torch.load(path)["x"], torch.ones(1).bfloat16())


class Marked(torch.Tensor):
    pass


def test_a_subclass_with_an_attribute_that_is_no_data_is_refused_whole(tmp_path):
    odd = having(torch.ones(1).as_subclass(Marked), note=Pair(0, 0))
    torch.save({"x": odd, "w": torch.ones(1)}, path := tmp_path / "a.pt")
    with pytest.raises(UnsupportedStateError, match=r"x \(a tensor whose note is .*Pair\)"):
        shardkeep.export(path, tmp_path / "b.pt")
    assert_same(shardkeep.load(path, rename={"x": None}), {"w": torch.ones(1)})


def test_diff_compares_the_states_of_generators(tmp_path):
    for seed in (1, 2):
        shardkeep.save({"x": torch.Generator().manual_seed(seed)}, tmp_path / str(seed))
    torch.save({"x": torch.Generator().manual_seed(1)}, tmp_path / "1.pt")
    for other, summary in (("1", "0 different"), ("2", "1 different")):
        command = ["diff", str(tmp_path / "1.pt"), str(tmp_path / other)]
        assert summary in CliRunner().invoke(cli.app, command).output
