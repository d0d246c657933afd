"""A resumed scheduler gives each parameter the rates that it would have had."""

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as lr
from torch.optim.swa_utils import SWALR

import shardkeep
from shardkeep import CheckpointWarning, Stages, StateMismatchError, UnsupportedStateError
from tests.support.same import assert_same

RATES = {"a": 0.1, "b": 0.4}


class Decay:
    """A rate function with state, which `LambdaLR` saves."""

    def __init__(self, factor):
        self.factor = factor

    def __call__(self, step):
        return self.factor**step


def each(optimizer, factor):
    return [factor * RATES[group["name"]] for group in optimizer.param_groups]


SCHEDULERS = {
    "ChainedScheduler": lambda o: lr.ChainedScheduler([lr.ConstantLR(o), lr.StepLR(o, 2)]),
    "ConstantLR": lambda o: lr.ConstantLR(o, total_iters=7),
    "CosineAnnealingLR": lambda o: lr.CosineAnnealingLR(o, 8),
    "CosineAnnealingWarmRestarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 3, 2),
    "CyclicLR": lambda o: lr.CyclicLR(o, each(o, 1), each(o, 3), 3, max_momentum=each(o, 2)),
    "ExponentialLR": lambda o: lr.ExponentialLR(o, 0.9),
    "LambdaLR": lambda o: lr.LambdaLR(o, [Decay(factor) for factor in each(o, 2)]),
    "LinearLR": lambda o: lr.LinearLR(o, total_iters=8),
    "MultiStepLR": lambda o: lr.MultiStepLR(o, [3, 7, 7]),
    "MultiplicativeLR": lambda o: lr.MultiplicativeLR(o, lambda step: 0.9),
    "OneCycleLR": lambda o: lr.OneCycleLR(o, each(o, 2), total_steps=12),
    "PolynomialLR": lambda o: lr.PolynomialLR(o, 9, 2),
    "ReduceLROnPlateau": lambda o: lr.ReduceLROnPlateau(o, "max", 0.5, 1, min_lr=each(o, 0.1)),
    "SequentialLR": lambda o: lr.SequentialLR(o, [lr.LinearLR(o), lr.CosineAnnealingLR(o, 9)], [7]),
    "StepLR": lambda o: lr.StepLR(o, 3),
    "SWALR": lambda o: SWALR(o, 0.01, anneal_epochs=8),
}


def job(name, order="ab", wrap=lambda optimizer: optimizer):
    model = nn.ParameterDict({key: torch.zeros(2) for key in sorted(order)})
    groups = [{"params": [model[key]], "lr": RATES[key], "name": key} for key in order]
    optimizer = wrap(torch.optim.SGD(groups, momentum=0.5))
    return {"model": model, "optimizer": optimizer, "scheduler": SCHEDULERS[name](optimizer)}


def run(state, steps=5):
    """The rates and momenta that each parameter had."""
    optimizer, scheduler = state["optimizer"], state["scheduler"]
    seen = {group["name"]: [] for group in optimizer.param_groups}
    for _ in range(steps):
        for group in optimizer.param_groups:
            seen[group["name"]].append((group["lr"], group["momentum"]))
        optimizer.step()
        scheduler.step(*[1.0] * isinstance(scheduler, lr.ReduceLROnPlateau))
    return seen


def uninterrupted(name):
    state = job(name)
    run(state)
    return run(state)


def test_every_scheduler_in_torch_is_tested():
    assert set(lr.__all__) - {"LRScheduler"} <= set(SCHEDULERS)


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_resumes_whatever_the_order_of_entries_and_groups(name, tmp_path):
    first = job(name)
    run(first)
    shardkeep.save(first, tmp_path / "saved")
    shardkeep.export(tmp_path / "saved", tmp_path / "file.pt")
    backwards = dict(reversed(job(name).items()))
    for second in (job(name), backwards, job(name, "ba")):
        shardkeep.restore(tmp_path / "saved", second)
        assert run(second) == uninterrupted(name)
    stock = job(name)
    for key, value in torch.load(tmp_path / "file.pt", weights_only=True).items():
        stock[key].load_state_dict(value)
    assert run(stock) == uninterrupted(name)


def test_milestones_stay_ints_through_resume_save_and_export(tmp_path):
    first, second, stock = (job("MultiStepLR") for _ in range(3))
    run(first)
    shardkeep.save(first, tmp_path / "one")
    shardkeep.restore(tmp_path / "one", second)
    shardkeep.save(second, tmp_path / "two")
    shardkeep.export(tmp_path / "two", tmp_path / "file.pt")
    for key, value in torch.load(tmp_path / "file.pt", weights_only=True).items():
        stock[key].load_state_dict(value)
    assert_same(stock["scheduler"].milestones, first["scheduler"].milestones)
    rates = run(stock)["a"]
    assert rates[-1][0] == pytest.approx(rates[0][0] / 100)


def test_stages_with_their_own_rates_resume_swap_ranks_and_join_in_one_process(ranks, tmp_path):
    def save_and_resume(rank):
        for name in SCHEDULERS:
            first = job(name, "ab"[rank])
            run(first)
            shardkeep.save(first, tmp_path / name)
            for key in ("ab"[rank], "ba"[rank]):
                second = job(name, key)
                shardkeep.restore(tmp_path / name, second)
                assert run(second) == {key: uninterrupted(name)[key]}, name

    ranks.run(2, save_and_resume)
    for name in SCHEDULERS:
        whole, stock = job(name, "ba"), job(name)
        shardkeep.restore(tmp_path / name, whole)
        for key, value in shardkeep.load(tmp_path / name).items():
            stock[key].load_state_dict(value)
        assert run(whole) == run(stock) == uninterrupted(name), name


def as_stages(*jobs):
    return {key: Stages(*(one[key] for one in jobs)) for key in jobs[0]}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_the_schedulers_of_stages_on_one_rank_are_stored_as_one(name, tmp_path):
    first, whole, second = [job(name, k) for k in "ab"], job(name), [job(name, k) for k in "ba"]
    for one in first:
        run(one)
    shardkeep.save(as_stages(*first), tmp_path)
    shardkeep.restore(tmp_path, whole)
    shardkeep.restore(tmp_path, as_stages(*second))
    assert run(whole) == run(second[0]) | run(second[1]) == uninterrupted(name)


def test_stages_refuse_schedulers_that_cannot_be_one(tmp_path):
    a, b = job("StepLR", "a"), job("StepLR", "b")
    swapped = {**as_stages(a, b), "scheduler": Stages(b["scheduler"], a["scheduler"])}
    with pytest.raises(UnsupportedStateError, match="in the same order"):
        shardkeep.save(swapped, tmp_path)
    run(a)
    with pytest.raises(UnsupportedStateError, match="different schedules"):
        shardkeep.save(as_stages(a, b), tmp_path)


def test_a_new_group_keeps_its_own_items_in_the_scheduler(tmp_path):
    first, second = job("LambdaLR", "b"), job("LambdaLR")
    run(first)
    shardkeep.save(first, tmp_path)
    with pytest.warns(CheckpointWarning, match="Missing"):
        shardkeep.restore(tmp_path, second, strict=False)
    rates, wanted = run(second), uninterrupted("LambdaLR")
    assert rates["b"] == wanted["b"] and rates["a"][1:] == wanted["a"][1:]


def test_a_list_that_cannot_follow_its_groups_is_a_mismatch(tmp_path):
    class Hidden:
        def __init__(self, scheduler):
            self.state_dict = scheduler.state_dict
            self.load_state_dict = scheduler.load_state_dict

    first, second = job("StepLR"), job("StepLR", "ba")
    first["scheduler"].floors = [0.0, 0.2]
    shardkeep.save(first, tmp_path)
    with pytest.raises(StateMismatchError, match="scheduler/floors may list values by position"):
        shardkeep.restore(tmp_path, second)
    with pytest.raises(StateMismatchError, match="scheduler may list"):
        shardkeep.restore(tmp_path, {**second, "scheduler": Hidden(second["scheduler"])})


class Accelerated(torch.optim.Optimizer):
    param_groups = property(lambda self: self.optimizer.param_groups)

    def __init__(self, optimizer):
        self.optimizer = optimizer
        self.state_dict, self.load_state_dict = optimizer.state_dict, optimizer.load_state_dict

    def step(self):
        self.optimizer.step()


def test_a_scheduler_on_a_wrapper_follows_the_groups_of_the_optimizer_inside(tmp_path):
    first, second = (job("LambdaLR", order, Accelerated) for order in ("ab", "ba"))
    run(first)
    shardkeep.save(first, tmp_path)
    shardkeep.restore(tmp_path, second)
    assert run(second) == uninterrupted("LambdaLR")
