"""A path that a message prints can be passed to `only=`, `skip=` and `rename=`."""

import copy

import pytest
import torch
from torch import nn

import shardkeep
from shardkeep import PerRank, StateMismatchError, UsageError
from tests.support.same import assert_same, warned


def make(size, layer):
    """Two of these differ in shapes, in the name of a layer, and in keys of every type."""
    torch.manual_seed(size)
    model = nn.ModuleDict({"head": nn.Linear(1, size), layer: nn.Linear(1, 1, bias=False)})
    optimizer = torch.optim.Adam(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    keys = [3, "val/loss", ("a", 1), 0.5, "a.b"]
    return {
        "model": model,
        "optimizer": optimizer,
        "odd": {key: torch.ones(size) for key in keys},
        "list": [torch.ones(size), {layer: torch.ones(1)}],
        "own": PerRank({"inner": {"t": torch.ones(size)}}),
    }


@pytest.fixture
def printed(tmp_path):
    shardkeep.save(make(1, "old"), tmp_path)
    with warned():
        result = shardkeep.restore(tmp_path, make(2, "new"), strict=False)
    assert (len(result.missing), len(result.unexpected), len(result.mismatched)) == (3, 3, 11)
    return result


def test_skip_takes_each_and_leaves_the_others(printed, tmp_path):
    paths = [*printed.missing, *printed.unexpected, *printed.mismatched]
    shardkeep.restore(tmp_path, make(2, "new"), skip=paths)
    for path in paths:
        with warned():
            result = shardkeep.restore(tmp_path, make(2, "new"), skip=path, strict=False)
        left = {*result.missing, *result.unexpected, *result.mismatched}
        assert left | {f"optimizer/state/{path}"} >= set(paths) - {path} and path not in left


def test_only_takes_each_that_the_checkpoint_has(printed, tmp_path):
    for path in (*printed.unexpected, *printed.mismatched):
        assert shardkeep.load(tmp_path, only=path) is not None
        top = path.partition("/")[0]
        assert list(shardkeep.load(tmp_path, only=[path])) == [top]
        shardkeep.restore(tmp_path, state := {top: None}, only=[path])
        assert len(state[top]) == 1
    saved, path = make(1, "old"), "optimizer/state/model/old.weight"
    wanted = saved["optimizer"].state[saved["model"].old.weight]
    assert torch.equal(shardkeep.load(tmp_path, only=path)["exp_avg"], wanted["exp_avg"].cpu())
    assert shardkeep.load(tmp_path, only="own/inner/t") == [1]
    with pytest.raises(StateMismatchError, match="is an optimizer here"):
        shardkeep.restore(tmp_path, {"optimizer": saved["optimizer"]}, only=[path])


def test_rename_drops_each_that_the_checkpoint_has(printed, tmp_path):
    for path in (*printed.unexpected, *printed.mismatched):
        with warned():
            result = shardkeep.restore(tmp_path, make(2, "new"), rename={path: None}, strict=False)
        is_state = path.startswith("optimizer/state/model/head")  # Its parameter's shape is stored.
        assert path not in result.unexpected and (is_state or path not in result.mismatched)


def test_rename_turns_each_unexpected_path_into_a_missing_one(printed, tmp_path):
    rename = dict(zip(sorted(printed.unexpected), sorted(printed.missing), strict=True))
    shardkeep.restore(tmp_path, state := make(1, "new"), rename=rename)
    assert_same(state["optimizer"].state_dict(), make(1, "old")["optimizer"].state_dict())

    state, path = make(1, "new"), "optimizer/state/model/old.weight"
    state["optimizer"].state.clear()
    shardkeep.restore(tmp_path, state, rename={path: rename[path]}, skip=["model", "list"])
    assert_same(state["optimizer"].state_dict(), make(1, "old")["optimizer"].state_dict())
    with pytest.raises(UsageError, match="State may only be dropped"):
        shardkeep.restore(tmp_path, state, rename={path: "elsewhere"})


def test_state_that_goes_by_position_cannot_follow_a_swap(tmp_path):
    model = nn.ModuleDict({"a": nn.Linear(1, 1), "b": nn.Linear(1, 1)})
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
    torch.save(
        before := copy.deepcopy({k: it.state_dict() for k, it in state.items()}), tmp_path / "a"
    )
    with pytest.raises(StateMismatchError, match="trade places"):
        shardkeep.restore(
            tmp_path / "a", state, rename={"model/a": "model/b", "model/b": "model/a"}
        )
    assert_same(model.state_dict(), before["model"])
