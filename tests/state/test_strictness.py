"""Under `strict=True`, what would come back inexactly is an error, and its remedy works."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import StepLR

import shardkeep
from shardkeep import CheckpointWarning, PerRank, StateMismatchError
from tests.support.same import assert_same, warned


def job(seed, *, is_tied=True, dtype=torch.float32):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).to(dtype)
    if is_tied:
        model[1].weight = model[0].weight
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.1)}


@pytest.mark.parametrize(
    ("change", "message"),
    [({"dtype": torch.bfloat16}, "Precision may be lost"), ({"is_tied": False}, "were tied")],
)
def test_a_cast_or_a_lost_tie_is_an_error_only_if_the_state_trains(change, message, tmp_path):
    shardkeep.save(job(0), tmp_path)
    with pytest.raises(StateMismatchError, match=f"{message}.*Nothing was changed"):
        shardkeep.restore(tmp_path, state := job(1, **change))
    assert_same(state["model"].state_dict(), job(1, **change)["model"].state_dict())
    with warned() as messages:
        shardkeep.restore(tmp_path, state, strict=False)
    assert message in messages[0]
    with pytest.warns(CheckpointWarning, match=message):
        shardkeep.restore(tmp_path, {"model": state["model"]})


@dataclasses.dataclass
class Config:
    rate: float


def test_a_value_without_its_class_is_an_error(tmp_path):
    shardkeep.save({"config": Config(0.5)}, tmp_path)
    with pytest.raises(StateMismatchError, match=r"config \(Config\).*add_safe_globals"):
        shardkeep.restore(tmp_path, state := {"config": None})
    with torch.serialization.safe_globals([Config]):
        shardkeep.restore(tmp_path, state)
    assert state == {"config": Config(0.5)}


def test_a_value_that_differed_is_an_error_and_a_buffer_is_the_lowest_ranks(ranks, tmp_path):
    def make(rank):
        norm = nn.BatchNorm1d(2)
        norm.running_mean += rank
        return {"norm": norm, "tokens": 10 + rank}

    ranks.run(2, lambda rank: shardkeep.save(make(rank), tmp_path).step)
    with pytest.raises(StateMismatchError, match=r"differed in tokens\. .*PerRank"):
        shardkeep.restore(tmp_path, state := make(5))
    state["tokens"] = PerRank(0, reshard=lambda saved, *_: sum(saved))
    with pytest.warns(CheckpointWarning, match="differed in norm/running_mean;"):
        shardkeep.restore(tmp_path, state)
    assert (state["norm"].running_mean.tolist(), state["tokens"].value) == ([0, 0], 21)


def test_regrouping_is_no_error_for_lists_that_are_skipped_or_for_other_objects(tmp_path):
    def make(order):
        model = nn.Linear(2, 2)
        groups = [{"params": [model.weight], "lr": 0.1}, {"params": [model.bias], "lr": 0.2}]
        optimizer = torch.optim.SGD(groups[::order])
        scheduler = StepLR(optimizer, 1)
        scheduler.floors = [1, 2][::order]
        scaler = torch.amp.GradScaler("cpu")
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}

    shardkeep.save(make(1), tmp_path)
    for path in ("scheduler", "scheduler/floors"):
        shardkeep.restore(tmp_path, state := make(-1), skip=path)
        assert (state["scheduler"].floors, state["scheduler"].base_lrs) == ([2, 1], [0.2, 0.1])


def test_only_a_cast_of_parameters_or_optimizer_state_is_an_error(tmp_path):
    def make(count, best):
        state = job(0) | {"count": torch.tensor(count), "best": best}
        state["model"].register_buffer("mean", best.clone())
        return state

    shardkeep.save(make(3, torch.tensor(0.1, dtype=torch.float64)), tmp_path)
    with pytest.warns(CheckpointWarning, match="Precision may be lost"):
        shardkeep.restore(tmp_path, state := make(0.0, torch.tensor(torch.inf)))
    got = [state["count"], state["best"], state["model"].mean]
    assert_same(got, [torch.tensor(it) for it in (3.0, 0.1, 0.1)])
    state["model"] = state["model"][:].bfloat16().state_dict()
    with pytest.raises(StateMismatchError, match=r"casting model/0\.weight"):
        shardkeep.restore(tmp_path, state, skip=["model/mean", "optimizer/state"])
