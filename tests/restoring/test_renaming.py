"""`rename=` everywhere, and `only=` in a restore."""

import collections

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from typer.testing import CliRunner

import shardkeep
from shardkeep import CheckpointWarning, UnsupportedStateError, UsageError, cli
from shardkeep.restoring.renaming import rule_for
from tests.support.same import assert_same, by_key, warned

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def run(names, steps=0):
    model = nn.Sequential(collections.OrderedDict((name, nn.Linear(3, 3)) for name in names))
    optimizer = torch.optim.Adam(model.named_parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for _ in range(steps):
        model(torch.ones(3)).sum().backward()
        optimizer.step()
        scheduler.step()
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def layer(state, name):
    weight = state["model"].get_submodule(name).weight
    return [weight.data, by_key(state["optimizer"].state[weight])]


@pytest.fixture(params=["ours", "torch.save", "DCP"])
def saved(request, tmp_path):
    state, path = run("ab", steps=2), tmp_path / "saved"
    dicts = {key: it.state_dict() for key, it in state.items()}
    if request.param == "ours":
        shardkeep.save(state, path)
    elif request.param == "DCP":
        dicts["optimizer"] = get_optimizer_state_dict(state["model"], state["optimizer"])
        dcp.save(dicts, checkpoint_id=path, no_dist=True)
    else:
        torch.save(dicts, path)
    return path, state


def swapped(path):
    return {"model/a": "model/b", "model/b": "model/a"}.get(path[:7], path[:7]) + path[7:]


@pytest.mark.parametrize("rename", [{"model/a.": "model/b.", "model/b.": "model/a."}, swapped])
def test_an_optimizers_state_follows_its_parameter(saved, rename):
    (path, old), new = saved, run("ab")
    shardkeep.restore(path, new, rename=rename)
    assert_same([layer(new, "a"), layer(new, "b")], [layer(old, "b"), layer(old, "a")])
    assert new["scheduler"].state_dict() == old["scheduler"].state_dict()


def test_a_dropped_layer_leaves_its_optimizer_and_entries_move(saved, tmp_path):
    (path, old), new = saved, run("c")
    rename = {"model/a.": None, "model/b.": "all/net/c.", "optimizer": "all/optim"}
    shardkeep.restore(
        path, {"all": {"net": new["model"], "optim": new["optimizer"]}}, rename=rename
    )
    assert_same(layer(new, "c"), layer(old, "b"))

    shardkeep.export(path, tmp_path / "a.pt", rename=rename)
    assert_same(found := torch.load(tmp_path / "a.pt"), shardkeep.load(path, rename=rename))
    assert sorted(found["all"]["net"]) == ["c.bias", "c.weight"]
    assert found["all"]["optim"]["param_groups"][0]["param_names"] == ["c.weight", "c.bias"]
    assert len(found["all"]["optim"]["state"]) == 2


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        ({"modle/": "net/"}, "'modle/' in `rename` matches nothing"),
        ({"b.weight": "x"}, "such as model/b.weight"),
        ({"model/a.": "model/b."}, r"both model/.\..* and model/.\..* the path model/b"),
        ({"model/a.weight": "scheduler"}, "both .* the path scheduler"),
        (lambda path: 1, "into 1"),
        ("model", "a dict or a function"),
    ],
)
def test_a_wrong_rule_is_an_error_that_changes_nothing(saved, rename, message):
    new = run("ab")
    before = new["model"][0].weight.clone()
    for call in (shardkeep.load, lambda path, rename: shardkeep.restore(path, new, rename=rename)):
        with pytest.raises(UsageError, match=message):
            call(saved[0], rename=rename)
    assert torch.equal(new["model"][0].weight, before)


def test_only_restores_one_entry_or_submodule_into_a_bare_object(saved):
    (path, old), new, part = saved, run("ab"), nn.Linear(3, 3)
    shardkeep.restore(path, part, only="model/b")
    assert_same(part.state_dict(), old["model"].b.state_dict())
    shardkeep.restore(path, new["model"], only="model")
    shardkeep.restore(path, new["optimizer"], only="optimizer")
    assert_same(layer(new, "b"), layer(old, "b"))
    for rename in ({"model/a.": "model/c."}, {"a.": "c."}):
        shardkeep.restore(path, model := run("cb")["model"], only="model", rename=rename)
        assert_same(model.c.state_dict(), old["model"].a.state_dict())
    with pytest.raises(UsageError, match=r"There is no mode. The checkpoint has .*model"):
        shardkeep.restore(path, part, only="mode")


def test_keys_keep_their_types_and_a_tie_outlives_the_name_that_stored_it(tmp_path):
    tied = torch.ones(2)
    inner = {1: tied, "1": 2, "x/y": 3, (4,): [tied, torch.zeros(1)]}
    shardkeep.save({"first": tied, "inner": inner}, tmp_path)
    assert_same(shardkeep.load(tmp_path, rename={"first": None}), {"inner": inner})
    found = shardkeep.load(tmp_path, rename={"first": None, "inner": "a/b"})
    assert_same(found, {"a": {"b": inner}})
    assert found["a"]["b"][1] is found["a"]["b"][4,][0]


def test_a_resume_renames_and_the_command_does_too(tmp_path):
    old, new = run("a", steps=1), run("b")
    with shardkeep.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, old)
        checkpointer.resume(new, rename={"model/a.": "model/b."})
    assert_same(layer(new, "b"), layer(old, "a"))
    command = ["export", str(tmp_path), str(tmp_path / "a.safetensors"), "--only", "model"]
    rules = ["--rename", "model/a.=model/", "--rename", "model/a.bias=None"]
    assert CliRunner().invoke(cli.app, command + rules).exit_code == 0
    assert_same(shardkeep.load(tmp_path / "a.safetensors"), {"weight": layer(old, "a")[0]})


def test_state_that_names_no_model_never_follows_the_wrong_one(tmp_path):
    old = {"one": run("ab", steps=1), "two": run("ab", steps=2)}
    dicts = {name: {k: it.state_dict() for k, it in part.items()} for name, part in old.items()}
    torch.save(dicts, path := tmp_path / "a.pt")
    swap = {"one/model/a.": "one/model/b.", "one/model/b.": "one/model/a."}
    new = {"one": run("ab"), "two": run("ab")}
    for call in (shardkeep.load, lambda path, rename: shardkeep.restore(path, new, rename=rename)):
        with (
            warned(),
            pytest.raises(UsageError, match=r"one/model/a\.weight, two/model/a\.weight diff"),
        ):
            call(path, rename=swap)
    shardkeep.restore(path, {"one": new["one"]}, rename=swap | {"two": None})
    assert_same(layer(new["one"], "a"), layer(old["one"], "b"))


@pytest.mark.parametrize("labels", [None, list("wxyz")])
def test_state_that_goes_by_position_warns_if_parameters_trade_places(labels, tmp_path):
    old = run("ab", steps=1)
    shardkeep.save(old, tmp_path / "ours")
    dicts = {key: it.state_dict() for key, it in old.items()}
    del (group := dicts["optimizer"]["param_groups"][0])["param_names"]
    group.update({"param_names": labels} if labels else {})
    torch.save(dicts, tmp_path / "a.pt")
    with pytest.warns(CheckpointWarning, match="the state in optimizer goes by position"):
        shardkeep.restore(tmp_path / "a.pt", run("ab"), rename=swapped, strict=False)
    with pytest.warns(CheckpointWarning, match="the state in optimizer goes by position"):
        shardkeep.export(tmp_path / "ours", tmp_path / "b.pt", rename=swapped)
    with warned() as messages:
        shardkeep.load(tmp_path / "ours", rename=swapped, only="model")
        shardkeep.load(tmp_path / "ours", rename={"model/a.": "model/b.", "model/b.": "model/c."})
    assert not messages


def test_items_of_a_sequence_move_and_renamed_keys_keep_their_form(tmp_path):
    one, two = torch.ones(1), torch.zeros(1)
    state = {"a": [{"w": one}, {"w": two}], "b": (one, two), "c": {0: one, 1: two}}
    shardkeep.save(state | {"d": {"val/loss": one}}, tmp_path)
    rename = {f"{key}/{n}": f"{key}/{1 - n}" for key in state for n in (0, 1)}
    expected = {"a": [{"w": two}, {"w": one}], "b": (two, one), "c": {1: one, 0: two}}
    found = shardkeep.load(tmp_path, rename=rename | {"d/val/loss": "d/val/error"})
    assert_same(found, expected | {"d": {"val/error": one}})


def test_what_is_refused_outside_only_does_not_stop_a_rename(tmp_path):
    torch.save({"notes": {"hook": torch.relu, "rate": 0.1}}, path := tmp_path / "a.pt")
    assert shardkeep.load(path, rename={"notes": "new"}, only="new/rate") == 0.1
    with pytest.raises(UnsupportedStateError, match="new/hook"):
        shardkeep.load(path, rename={"notes": "new"}, only="new")


def test_a_rule_or_a_path_for_each_of_many_keys_is_quick(tmp_path):
    paths = [f"model/{n}.weight" for n in range(50_000)]
    assert rule_for({path: path + "s" for path in paths}).new_paths(paths)[-1] == paths[-1] + "s"
    weights = dict.fromkeys((path.removeprefix("model/") for path in paths), torch.ones(1))
    torch.save({"model": weights}, tmp_path / "a.pt")
    assert shardkeep.load(tmp_path / "a.pt", only=paths)["model"].keys() == weights.keys()
