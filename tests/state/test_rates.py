"""A group's rate and its scheduler stay one schedule, whichever of them `skip=` names."""

import math

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as lr
from torch.optim.swa_utils import SWALR

import shardkeep
from shardkeep import CheckpointWarning, StateMismatchError
from tests.state.test_kinds import Wrapper
from tests.state.test_schedulers import SCHEDULERS as EVERY_CLASS
from tests.state.test_schedulers import run
from tests.support import layouts
from tests.support.same import by_key


def each(optimizer, factor):
    return [factor * group["lr"] for group in optimizer.param_groups]


def warm_cosine(it):
    return lr.SequentialLR(it, [lr.LinearLR(it, 0.01, 1, 3), lr.CosineAnnealingLR(it, 20)], [3])


SCALING = EVERY_CLASS | {
    "CyclicLR": lambda it: lr.CyclicLR(it, each(it, 1), each(it, 3), 3),
    "LambdaLR": lambda it: lr.LambdaLR(it, lambda step: 1 / (2 + step)),
    "OneCycleLR": lambda it: lr.OneCycleLR(it, each(it, 2), total_steps=12),
    "SWALR": lambda it: SWALR(it, each(it, 0.1), anneal_epochs=8),
    "warm cosine": warm_cosine,
}
NOT_SCALING = {
    "plateau": SCALING.pop("ReduceLROnPlateau"),
    "floor": lambda it: lr.CosineAnnealingLR(it, 20, eta_min=0.05),
    "fixed peak": lambda it: lr.CyclicLR(it, each(it, 1), 0.9, 3),
    "fixed target": lambda it: SWALR(it, 0.01),
}


def job(schedule, steps=0, **rates):
    model = nn.ParameterDict({key: torch.zeros(2) for key in rates})
    groups = [{"params": [model[key]], "lr": rate, "name": key} for key, rate in rates.items()]
    optimizer = torch.optim.SGD(groups, momentum=0.5)
    state = {"model": model, "optimizer": optimizer, "scheduler": schedule(optimizer)}
    run(state, steps)
    return state


def assert_go_on_alike(got, wanted):
    torch.testing.assert_close(run(got), run(wanted), rtol=1e-6, atol=0)


CHANGES = [
    ("optimizer", {"a": 0.1}),
    ("optimizer", {"a": 0.3}),
    ("optimizer/param_groups", {"a": 0.1}),
    ("optimizer/param_groups", {"a": 0.3}),
    ("optimizer/param_groups/0/lr", {"a": 0.3}),
    ("model/b", {"a": 0.1, "b": 0.4}),
    ("model/b", {"b": 0.4, "a": 0.1}),
]


@pytest.mark.parametrize("name", SCALING)
def test_a_kept_rate_goes_on_as_in_a_run_that_always_had_it(name, tmp_path):
    shardkeep.save(job(SCALING[name], 5, a=0.1), tmp_path)
    for path, rates in CHANGES:
        shardkeep.restore(tmp_path, state := job(SCALING[name], **rates), skip=path)
        wanted = job(SCALING[name], 5, **rates)
        assert state["scheduler"].get_last_lr() == pytest.approx(wanted["scheduler"].get_last_lr())
        assert_go_on_alike(state, wanted)


@pytest.mark.parametrize("path", ["optimizer/param_groups", "scheduler/_schedulers/1/base_lrs"])
@pytest.mark.parametrize("number", [float, torch.tensor])
def test_a_changed_rate_has_its_closed_form_through_restarts(path, number, tmp_path):
    state = job(warm_cosine, 5, a=number(0.1))
    if state["optimizer"].param_groups[0]["initial_lr"] != number(0.1):
        pytest.skip("torch 2.9's SequentialLR overwrites a base rate that is a tensor")
    for first in (2, 7):
        shardkeep.save(state, tmp_path / str(first))
        state = job(warm_cosine, a=number(0.3))
        shardkeep.restore(tmp_path / str(first), state, skip=path)
        for step in range(first, first + 5):
            rate = state["optimizer"].param_groups[0]["lr"]
            assert type(rate) is type(number(0.3))
            assert float(rate) == pytest.approx(0.15 * (1 + math.cos(math.pi * step / 20)), 1e-5)
            run(state, 1)


@pytest.mark.parametrize("name", SCALING | NOT_SCALING)
def test_a_skipped_scheduler_starts_as_it_was_built(name, tmp_path):
    schedule = (SCALING | NOT_SCALING)[name]
    shardkeep.save(job(SCALING["OneCycleLR"], 5, a=0.7), tmp_path)
    shardkeep.restore(tmp_path, state := job(schedule, a=0.1), skip="scheduler")
    fresh = job(schedule, a=0.1)
    assert state["optimizer"].param_groups[0].keys() == fresh["optimizer"].param_groups[0].keys()
    assert run(state) == run(fresh)


@pytest.mark.parametrize("name", NOT_SCALING)
def test_a_schedule_that_does_not_scale_is_a_mismatch_whose_remedy_works(name, tmp_path):
    schedule = NOT_SCALING[name]
    shardkeep.save(job(schedule, 5, a=0.1), tmp_path)
    for path, rates in (CHANGES[1], CHANGES[3], CHANGES[5]):
        state = job(schedule, **rates)
        with pytest.raises(StateMismatchError, match=r"/lr has a schedule.*step it up"):
            shardkeep.restore(tmp_path, state, skip=path)
        shardkeep.restore(tmp_path, state, skip=[path, "scheduler"])
        run(state, 5)
        assert_go_on_alike(state, job(schedule, 5, **rates))
    if name != "plateau":
        shardkeep.restore(tmp_path, state := job(schedule, a=0.1), skip="optimizer")
        assert_go_on_alike(state, job(schedule, 5, a=0.1))


def test_a_new_group_with_a_rate_function_of_its_own_is_a_mismatch(tmp_path):
    def schedule(it):
        return lr.MultiplicativeLR(it, [lambda _: 0.9, lambda _: 0.5][: len(it.param_groups)])

    shardkeep.save(job(schedule, 5, a=0.1), tmp_path)
    with pytest.raises(StateMismatchError, match="param_groups/1/lr has a schedule"):
        shardkeep.restore(tmp_path, job(schedule, a=0.1, b=0.1), skip="model/b")


def test_one_of_two_schedulers_cannot_be_skipped(tmp_path):
    def make():
        state = job(lr.LinearLR, a=0.1)
        return state | {"decay": lr.ExponentialLR(state["optimizer"], 0.5)}

    shardkeep.save(make(), tmp_path)
    with pytest.raises(StateMismatchError, match="follows several schedulers"):
        shardkeep.restore(tmp_path, make(), skip="decay")


class Holding(Wrapper):
    def __init__(self, scheduler):
        super().__init__(scheduler)
        self.scheduler, self.step = scheduler, scheduler.step


def test_a_scheduler_inside_another_object_stays_with_its_rates(tmp_path):
    def schedule(it):
        return Holding(warm_cosine(it))

    shardkeep.save(job(schedule, 5, a=0.1), tmp_path)
    for path, steps in [("scheduler", 0), ("optimizer", 5), ("optimizer/param_groups", 5)]:
        shardkeep.restore(tmp_path, state := job(schedule, a=0.1), skip=path)
        assert_go_on_alike(state, job(schedule, steps, a=0.1))
    with pytest.raises(StateMismatchError, match="/lr has a schedule"):
        shardkeep.restore(tmp_path, job(schedule, a=0.3), skip="optimizer")


@pytest.mark.parametrize("saved", ["none", "another kind", "another kind in a file"])
def test_a_scheduler_that_a_lenient_restore_leaves_starts_as_it_was_built(saved, tmp_path):
    old = job(warm_cosine, 5, a=0.1)
    if saved == "none":
        del old["scheduler"]
    if saved.endswith("file"):
        torch.save({key: it.state_dict() for key, it in old.items()}, tmp_path / "saved")
    else:
        shardkeep.save(old, tmp_path / "saved")
    with pytest.warns(CheckpointWarning, match="scheduler"):
        shardkeep.restore(tmp_path / "saved", state := job(lr.LinearLR, a=0.1), strict=False)
    assert run(state) == run(job(lr.LinearLR, a=0.1))


@pytest.mark.parametrize("name", layouts.LAYOUTS)
def test_each_layout_keeps_its_rates_on_the_restored_schedule(name, ranks, tmp_path):
    old = layouts.Single()
    for step in (0, 1):
        old.train(step)
    shardkeep.save(old.state, tmp_path)
    for step in (2, 3):
        old.train(step)

    def resume(rank, layout):
        new = layout(seed=1)
        if new.takes_part:
            shardkeep.restore(tmp_path, new.state, skip="optimizer/param_groups", **new.options)
            for step in (2, 3):
                new.train(step)
            return by_key(new.weights())

    layout, size = layouts.LAYOUTS[name]
    got, wanted = ranks.run(size, resume, layout)[-1], by_key(old.weights())
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-5, check_device=False)
