"""Modules with saving and loading code of their own, whole and as a `Trainable`."""

import copy
import functools
import warnings

import pytest
import torch
from torch import nn

import shardkeep
from harness import needs
from shardkeep import CheckpointWarning, StateMismatchError, Trainable
from tests.parity.test_zoo import goes_on, stock
from tests.parity.zoo import Run, mlp
from tests.support.same import assert_same

pytestmark = pytest.mark.filterwarnings("ignore", "error::shardkeep.errors.CheckpointWarning")


class Bank(nn.Linear):
    """Its buffer gains a row at each call."""

    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("bank", torch.zeros(2, 8))

    def forward(self, inputs):
        self.bank = torch.cat([self.bank, inputs[:1].detach()])
        return super().forward(inputs) + self.bank.sum(0)


def make_room(module, state, prefix, *_):
    module.bank = torch.empty_like(state[prefix + "bank"])


class Resizing(Bank):
    def _load_from_state_dict(self, *arguments):
        make_room(self, *arguments)
        super()._load_from_state_dict(*arguments)


def resizes_a_buffer():
    return Run(nn.Sequential(Resizing(), nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 2)))


def resizes_beside_a_script():
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    return Run(nn.Sequential(Resizing(), torch.jit.script(nn.Sequential(nn.Identity()))))


def hook_that_holds_its_module():
    (model := Bank())._register_load_state_dict_pre_hook(functools.partial(make_room, model))
    return Run(model)


def post_hook_that_needs_values():
    (model := Resizing()).register_load_state_dict_post_hook(
        lambda it, _: setattr(it, "total", it.weight.sum().item())
    )
    return Run(model, after=lambda: getattr(model, "total", None))


class Points(nn.Module):
    def __init__(self):
        super().__init__()
        self.points = nn.Parameter(torch.randn(3, 8))

    def forward(self, inputs):
        return inputs @ self.points.T

    def load_state_dict(self, state):
        self.points.data = torch.zeros(state["points"].shape)
        return super().load_state_dict(state)


def resizes_a_parameter():
    def grow():
        points, moments = model.points, run.optimizer.state[model.points]
        points.data, points.grad = torch.cat([points.data, torch.randn(1, 8)]), None
        for key in ("exp_avg", "exp_avg_sq"):
            moments[key] = torch.cat([moments[key], torch.zeros(1, 8)])

    return (run := Run(model := Points(), after=grow))


class Resetting(nn.BatchNorm1d):
    def _load_from_state_dict(self, *arguments):
        self.reset_parameters()
        super()._load_from_state_dict(*arguments)


def resets_before_it_loads():
    return Run(model := Resetting(8), after=lambda: model.running_mean.clone())


class Starting(nn.Linear):
    def load_state_dict(self, state):
        self.reset_parameters()
        return super().load_state_dict(state)


def resets_in_an_override():
    return Run(Starting(8, 2))


def hooked(model, before_loading, after_saving=lambda _: None):
    model.register_state_dict_post_hook(lambda _, state, *__: after_saving(state))
    model.register_load_state_dict_pre_hook(lambda _, state, *__: before_loading(state))
    return Run(model)


def swaps_two_weights():
    def swap(state):
        state["0.bias"], state["1.bias"] = state["1.bias"], state["0.bias"]

    return hooked(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), swap)


def changes_an_entry_in_place():
    def scale(state):
        state["bias"].mul_(2)
        state["weight"][0].zero_()
        state["weight"].data.add_(1)

    return hooked(nn.Linear(8, 8), scale)


def splits_a_weight():
    def split(state):
        state["q"], state["k"] = state.pop("weight").chunk(2)

    def join(state):
        state["weight"] = torch.cat([state.pop("q"), state.pop("k")])

    return hooked(nn.Linear(8, 8), join, split)


def adds_a_count():
    def count():
        model.calls += 1
        return model.calls

    (model := mlp()).calls = 0
    run = hooked(
        model,
        lambda state: setattr(model, "calls", int(state.pop("calls", 0))),
        lambda state: state.update(calls=torch.tensor(model.calls)),
    )
    return Run(run.model, after=count)


def reads_a_frozen_weight():
    (model := mlp())[0].requires_grad_(False)
    return hooked(model, lambda state: state["0.weight"].shape and None)


def quantized_base():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return Run(nn.Sequential(torch.ao.quantization.quantize_dynamic(mlp()), nn.Linear(8, 2)))


def has_a_metric():
    def after():
        model.metric.update(torch.randn(5), torch.randn(5))
        return model.metric.compute()

    (model := nn.Linear(8, 2)).metric = needs.module("torchmetrics").SpearmanCorrCoef()
    model.metric.persistent(True)
    return Run(model, after=after)


def trained(build, steps):
    torch.manual_seed(1)
    run = build()
    for _ in range(steps):
        run.step()
    return run


@pytest.mark.parametrize("steps", [0, 5])
@pytest.mark.parametrize("mark", [lambda it: it, Trainable], ids=["whole", "trainable"])
@pytest.mark.parametrize(
    "build",
    [
        resizes_a_buffer,
        resizes_beside_a_script,
        hook_that_holds_its_module,
        post_hook_that_needs_values,
        resizes_a_parameter,
        resets_before_it_loads,
        resets_in_an_override,
        swaps_two_weights,
        changes_an_entry_in_place,
        splits_a_weight,
        adds_a_count,
        reads_a_frozen_weight,
        quantized_base,
        pytest.param(has_a_metric, marks=pytest.mark.slow),
    ],
)
def test_training_goes_on_as_under_stock_torch(build, mark, steps, tmp_path):
    old, theirs, ours = (trained(build, count) for count in (3, steps, steps))
    stock(old, theirs, None)
    shardkeep.save(old.objects | {"model": mark(old.model)}, tmp_path)
    shardkeep.restore(tmp_path, ours.objects | {"model": mark(ours.model)})
    assert_same(goes_on(ours), goes_on(theirs))


def test_an_override_that_assigns_keeps_the_parameters_that_an_optimizer_holds(tmp_path):
    shardkeep.save({"model": (old := mlp())}, tmp_path)
    before = list((new := mlp()).parameters())
    new.load_state_dict = functools.partial(new.load_state_dict, assign=True)
    shardkeep.restore(tmp_path, {"model": new})
    assert list(map(id, new.parameters())) == list(map(id, before))
    assert_same(new.state_dict(), old.state_dict())


def test_a_trainable_leaves_out_packed_weights(tmp_path):
    shardkeep.save({"model": Trainable(quantized_base().model)}, tmp_path)
    assert list(shardkeep.load(tmp_path)["model"]) == ["1.weight", "1.bias"]


def test_a_hook_that_holds_its_module_changes_nothing_in_a_restore_that_is_refused(tmp_path):
    shardkeep.save({"model": trained(hook_that_holds_its_module, 3).model}, tmp_path)
    model = hook_that_holds_its_module().model
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(StateMismatchError, match=r"Missing.*absent.*Nothing was changed"):
        shardkeep.restore(tmp_path, {"model": model, "absent": torch.ones(1)})
    assert_same(model.state_dict(), before)


def test_an_optimizer_does_not_follow_a_parameter_that_a_hook_pads(tmp_path):
    def pad(state):
        state["weight"] = torch.cat([state["weight"], torch.zeros(1, 8)])

    shardkeep.save(trained(lambda: Run(nn.Linear(8, 2, bias=False)), 1).objects, tmp_path)
    with pytest.raises(
        StateMismatchError, match=r"optimizer/state/model/weight has shape \(2, 8\)"
    ):
        shardkeep.restore(tmp_path, hooked(nn.Linear(8, 3, bias=False), pad).objects)


def test_a_buffer_that_a_state_dict_leaves_out_is_named(tmp_path):
    model = Bank()
    model.register_state_dict_post_hook(lambda _, state, *__: state.__delitem__("bank"))
    with pytest.raises(RuntimeError, match=r"Missing key.*bank"):
        model.load_state_dict(model.state_dict())
    shardkeep.save({"model": model}, tmp_path)
    with pytest.warns(CheckpointWarning, match="leaves them out: bank"):
        shardkeep.restore(tmp_path, {"model": model})


def test_loading_code_does_not_convert_a_frozen_weight_again(tmp_path):
    def halve(_, state, *__):
        state["weight"] = state["weight"] / 2

    model = nn.Linear(2, 2)
    weight = model.weight.requires_grad_(False).clone()
    model.register_load_state_dict_pre_hook(halve)
    shardkeep.save({"model": Trainable(model)}, tmp_path)
    shardkeep.restore(tmp_path, {"model": Trainable(model)})
    assert_same(model.weight.data, weight)


def test_a_trained_tensor_in_extra_state_goes_on_training(tmp_path):
    class Tempered(nn.Linear):
        def get_extra_state(self):
            return self.heat

        def set_extra_state(self, heat):
            self.heat = heat

    model = Tempered(2, 2)
    heat = model.heat = torch.ones(1, requires_grad=True)
    model.register_load_state_dict_pre_hook(lambda *_: None)
    shardkeep.save({"model": model}, tmp_path)
    shardkeep.restore(tmp_path, {"model": model})
    assert model.heat is heat and heat.requires_grad
