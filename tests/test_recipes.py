"""Each recipe runs as it is printed, through a kill, and equals the same change in stock torch."""

import contextlib
import copy
import re
from unittest import mock

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, LinearLR

import shardkeep
from harness.torchrun import REPOSITORY
from tests.support.same import assert_same

pytestmark = pytest.mark.host

SECTIONS = re.split("^## ", (REPOSITORY / "docs/recipes.md").read_text(), flags=re.MULTILINE)
CODE = {
    it.partition("\n")[0]: re.search("```python\n(.*?)```", it, re.DOTALL)[1] for it in SECTIONS
}
SET_UP = CODE.pop("# Recipes")
NO_SAVES = mock.Mock()


class Killed(Exception):
    pass


def run(title, names, *, until=None):
    """Run a recipe. With `until`, it dies once it has saved that step."""
    stock = shardkeep.Checkpointer.save

    def save(checkpointer, step, state):
        stock(checkpointer, step, state).result()
        if step == until:
            raise Killed

    dies = pytest.raises(Killed) if until else contextlib.nullcontext()
    with mock.patch.object(shardkeep.Checkpointer, "save", save), dies:
        exec(CODE[title], names)
    return names["state"]


@pytest.fixture
def names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(SET_UP, found := {})
    return found


def anneal(build, train):
    train(NO_SAVES, state := build(), 0, 20)
    state["scheduler"] = LinearLR(state["optimizer"], 1, 0, total_iters=40)
    return state, 20


def change(build, train):
    train(NO_SAVES, state := build(), 0, 40)
    state["optimizer"].param_groups[0]["weight_decay"] = 0.05
    state["optimizer"].param_groups[0]["lr"] = 0.003
    state["scheduler"].base_lrs = [0.003]
    return state, 40


def add_group(build, train):
    train(NO_SAVES, state := build(), 0, 40)
    state["model"].norm = nn.LayerNorm(50)
    group = {"params": state["model"].norm.parameters(), "lr": 0.02, "initial_lr": 0.02}
    state["optimizer"].add_param_group(group)
    state["scheduler"] = LambdaLR(state["optimizer"], lambda _: 1, last_epoch=39)
    return state, 40


def grow(build, train):
    train(NO_SAVES, old := build(), 0, 40)
    state, moments = build(words=64), copy.deepcopy(old["optimizer"].state_dict())
    state["model"].embed.weight.data[:50] = old["model"].embed.weight.data
    for key in ("exp_avg", "exp_avg_sq"):
        moments["state"][0][key] = torch.cat([moments["state"][0][key], torch.zeros(14, 16)])
    state["optimizer"].load_state_dict(moments)
    state["scheduler"].load_state_dict(old["scheduler"].state_dict())
    return state, 40


BY_HAND = {
    "Anneal from a fork": anneal,
    "Change a hyperparameter": change,
    "Add a parameter group": add_group,
    "Grow the vocabulary": grow,
}


def test_every_recipe_has_a_test():
    assert list(CODE) == [*BY_HAND, "Change the world size"]


@pytest.mark.parametrize("title", BY_HAND)
def test_a_recipe_equals_the_change_made_by_hand(title, names):
    wanted, start = BY_HAND[title](names["build"], names["train"])
    names["train"](NO_SAVES, wanted, start, 60)
    run(title, names, until=50)
    got = run(title, names)
    assert names["resumed"].step == 50
    assert_same(got["model"].state_dict(), wanted["model"].state_dict())


def test_changing_the_world_size_follows_the_run_that_never_did(ranks, tmp_path):
    def job(rank, folder, until):
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            exec(SET_UP.partition("with shardkeep")[0], names := {})
            return run("Change the world size", names, until=until)["model"].state_dict()

    (tmp_path / "steady").mkdir()
    (wanted,) = ranks.run(1, job, tmp_path / "steady", None)
    ranks.run(2, job, tmp_path, 8)
    ranks.run(3, job, tmp_path, 16)
    torch.testing.assert_close(ranks.run(1, job, tmp_path, None)[0], wanted, rtol=1e-3, atol=1e-4)
    assert [it.world_size for it in shardkeep.checkpoints(tmp_path / "runs/elastic")] == [
        2,
        2,
        3,
        3,
        1,
        1,
        1,
    ]
