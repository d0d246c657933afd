"""An optimizer or a scheduler of another kind is a mismatch, unless `skip=` names it."""

import itertools
from pathlib import Path

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as lrs

import shardkeep
from shardkeep import StateMismatchError
from tests.support import layouts
from tests.support.same import assert_same, warned

NAMES = "Adam AdamW Adamax NAdam RAdam SGD RMSprop Adagrad Adadelta ASGD Adafactor"
OPTIMIZERS = [getattr(optim, name) for name in NAMES.split()]


def cosine(optimizer):
    return lrs.CosineAnnealingLR(optimizer, 10)


def warm_up_then(second):
    return lambda it: lrs.SequentialLR(it, [lrs.LinearLR(it), second(it)], [1])


SCHEDULERS = [
    cosine,
    lrs.LinearLR,
    lrs.ConstantLR,
    lrs.PolynomialLR,
    lambda it: lrs.StepLR(it, 2),
    lambda it: lrs.MultiStepLR(it, [2]),
    lambda it: lrs.ExponentialLR(it, 0.5),
    lambda it: lrs.CosineAnnealingWarmRestarts(it, 3),
    lambda it: lrs.LambdaLR(it, lambda _: 0.5),
    warm_up_then(cosine),
    warm_up_then(lrs.LinearLR),
    lambda it: lrs.ChainedScheduler([lrs.LinearLR(it), cosine(it)]),
]


def job(optimizer=optim.SGD, scheduler=cosine, steps=0):
    torch.manual_seed(0)
    model = nn.Linear(2, 2)
    stepper = optimizer(model.parameters(), lr=0.1, weight_decay=0.1)
    return train({"model": model, "optimizer": stepper, "scheduler": scheduler(stepper)}, steps)


def train(state, steps):
    for _ in range(steps):
        state["model"](torch.ones(2)).square().sum().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()
    return state


def stored(state, path, *, by_torch):
    """A torch file does not have the kind, just as a checkpoint of an earlier release."""
    if by_torch:
        torch.save({key: it.state_dict() for key, it in state.items()}, path)
    else:
        shardkeep.save(state, path)
    return path


@pytest.mark.parametrize("by_torch", [False, True])
@pytest.mark.parametrize(("key", "kinds"), [("optimizer", OPTIMIZERS), ("scheduler", SCHEDULERS)])
def test_each_kind_restores_only_into_itself(key, kinds, by_torch, tmp_path):
    paths = [
        stored(job(steps=2, **{key: kind}), tmp_path / str(n), by_torch=by_torch)
        for n, kind in enumerate(kinds)
    ]
    for (saved, path), live in itertools.product(zip(kinds, paths, strict=True), kinds):
        state = job(**{key: live})
        # In a file, these look like an Adam with decoupled decay, or like another library's.
        if by_torch and (saved, live) in UNTOLD:
            continue
        if saved is live:
            shardkeep.restore(path, state)
            assert_same(
                train(state, 3)["model"].weight, job(steps=5, **{key: live})["model"].weight
            )
        else:
            with pytest.raises(StateMismatchError, match=f"^{key} .*name it in `skip=`"):
                shardkeep.restore(path, state)
                pytest.fail(f"{saved} went into {live}")


UNTOLD = {(optim.AdamW, optim.Adam), (optim.RAdam, optim.Adam)}


def test_a_checkpoint_of_an_earlier_release_tells_by_its_keys():
    state = layouts.Single().state
    state["optimizer"] = optim.Adamax(layouts.groups(state["model"]))
    state["scheduler"] = lrs.LinearLR(state["optimizer"])
    with pytest.raises(StateMismatchError, match=r"optimizer has the state.*1 more: scheduler"):
        shardkeep.restore(Path(__file__).parents[1] / "released/format-2/fsdp1", state)


class Decay(lrs.LRScheduler):
    def get_lr(self):
        return [lr / (1 + self.last_epoch) for lr in self.base_lrs]


class Growth(Decay):
    def get_lr(self):
        return [lr * (1 + self.last_epoch) for lr in self.base_lrs]


class LoggingAdam(optim.Adam):
    pass


def test_the_stored_kind_tells_classes_with_equal_keys_and_lets_a_subclass_of_torchs_pass(tmp_path):
    shardkeep.save(job(optim.Adam, Decay, steps=2), tmp_path)
    with pytest.raises(
        StateMismatchError, match=r"^scheduler is of the class Decay .* Growth here\."
    ):
        shardkeep.restore(tmp_path, job(LoggingAdam, Growth), rename={"model/": "model/"})
    shardkeep.restore(tmp_path, state := job(LoggingAdam, Decay))
    assert state["scheduler"].last_epoch == 2


class Wrapper:
    def __init__(self, scheduler):
        self.state_dict, self.load_state_dict = scheduler.state_dict, scheduler.load_state_dict


@pytest.mark.parametrize("wrap", [Wrapper, shardkeep.PerRank])
def test_a_scheduler_inside_another_object_is_compared_too(wrap, tmp_path):
    shardkeep.save({"scheduler": wrap(job(steps=2)["scheduler"])}, tmp_path)
    scheduler = job(scheduler=lrs.LinearLR)["scheduler"]
    with pytest.raises(StateMismatchError, match="scheduler with T_max"):
        shardkeep.restore(tmp_path, {"scheduler": wrap(scheduler)})
    with warned():
        shardkeep.restore(tmp_path, {"scheduler": wrap(scheduler)}, strict=False)
    assert scheduler.last_epoch == 0


def test_a_new_group_is_not_compared_with_another_stages_kind(tmp_path):
    def make(*extra):
        torch.manual_seed(0)
        model = nn.ModuleDict({name: nn.Linear(1, 1) for name in ("a", "b", *extra)})
        groups = [{"params": model[name].parameters()} for name in ("b", *extra)]
        stages = shardkeep.Stages(optim.SGD(model.a.parameters()), optim.Adam(groups))
        return {"model": model, "optimizer": stages}

    shardkeep.save(make(), tmp_path)
    assert not shardkeep.restore(tmp_path, make("c"), skip="model/c").mismatched


def test_skip_goes_on_with_the_new_kinds(tmp_path):
    shardkeep.save(old := job(optim.Adam, steps=2), tmp_path)
    new, stock = job(optim.Adamax, lrs.LinearLR), job(optim.Adamax, lrs.LinearLR)
    shardkeep.restore(tmp_path, new, skip=["optimizer", "scheduler"])
    stock["model"].load_state_dict(old["model"].state_dict())
    assert_same(train(new, 3)["model"].weight, train(stock, 3)["model"].weight)


class Logged(Decay):
    def describe(self):
        return str(self.get_last_lr())


def decoupled_adam(parameters, **options):
    optimizer = optim.Adam(parameters, **options)
    if "decoupled_weight_decay" not in optimizer.defaults:
        pytest.skip("this torch's Adam cannot decouple its weight decay")
    return optim.Adam(optimizer.param_groups[0]["params"], decoupled_weight_decay=True, **options)


@pytest.mark.parametrize(
    ("saved", "live"),
    [
        ((optim.SGD, Decay), (optim.SGD, Logged)),
        ((decoupled_adam,), (optim.AdamW,)),
        ((optim.AdamW,), (decoupled_adam,)),
    ],
)
def test_another_class_that_takes_the_same_steps_is_restored(saved, live, tmp_path):
    shardkeep.save(job(*saved, steps=2), tmp_path)
    shardkeep.restore(tmp_path, state := job(*live))
    assert_same(train(state, 3)["model"].weight, job(*saved, steps=5)["model"].weight)


def test_the_remedy_for_a_renamed_class_keeps_its_state(tmp_path):
    renamed = type("Renamed", (lrs.LRScheduler,), {"get_lr": Decay.get_lr})
    shardkeep.save(job(scheduler=Decay, steps=2), tmp_path / "saved")
    with pytest.raises(StateMismatchError, match=r"renamed.*`shardkeep\.export`"):
        shardkeep.restore(tmp_path / "saved", state := job(scheduler=renamed))
    shardkeep.export(tmp_path / "saved", tmp_path / "file.pt")
    shardkeep.restore(tmp_path / "file.pt", state)
    assert_same(train(state, 3)["model"].weight, job(scheduler=Decay, steps=5)["model"].weight)


@pytest.mark.parametrize("attribute", ["optimizer", "scheduled"])
@pytest.mark.parametrize("by_torch", [False, True])
def test_a_scheduler_of_torchs_and_a_handwritten_one_do_not_mix(attribute, by_torch, tmp_path):
    class Counting:
        def __init__(self, optimizer):
            setattr(self, attribute, optimizer)
            self.count = 0

        def step(self):
            self.count += 1

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            vars(self).update(state)

    for n, (saved, live) in enumerate([(cosine, Counting), (Counting, cosine)]):
        path = stored(job(scheduler=saved, steps=2), tmp_path / str(n), by_torch=by_torch)
        with pytest.raises(StateMismatchError, match=r"^scheduler .*name it in `skip=`"):
            shardkeep.restore(path, state := job(scheduler=live))
        assert_same(train(state, 2)["model"].weight, job(scheduler=live, steps=2)["model"].weight)
