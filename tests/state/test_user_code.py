"""The user's loading code runs once, on real data that does not alias its own tensors."""

import copy
import functools

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import shardkeep
from shardkeep import CheckpointError, StateMismatchError, Trainable
from shardkeep.restoring import sources
from shardkeep.shard_io.storage.paths import locate
from shardkeep.state.capture import capture
from shardkeep.state.restore.match import match
from tests.support import layouts
from tests.support.same import assert_same, warned


class Accumulates:
    """It resets its counts, and then adds the saved ones."""

    def __init__(self, counts):
        self.counts = counts

    def state_dict(self):
        return {"counts": self.counts}

    def load_state_dict(self, state):
        with torch.no_grad():
            self.counts[:] = 0
            self.counts += state["counts"]


def mostly_zeros():
    counts = torch.zeros(5000)
    counts[[7, 1234, 4999]] = 3
    return counts


@pytest.mark.host
@pytest.mark.parametrize("kind", [torch.clone, nn.Parameter, np.array])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_object_that_resets_its_tensor_and_then_adds_to_it_is_exact(kind, tmp_path):
    shardkeep.save({"object": Accumulates(kind(mostly_zeros()))}, tmp_path)
    live = Accumulates(counts := kind(torch.ones(5000)))
    shardkeep.restore(tmp_path, {"object": live})
    assert live.counts is counts
    assert_same(counts, kind(mostly_zeros()))


@pytest.mark.host
def test_an_object_does_not_get_an_array_that_is_also_restored_elsewhere(tmp_path):
    saved, live = np.arange(5000.0), np.zeros(5000)
    shardkeep.save({"array": saved, "object": Accumulates(saved)}, tmp_path)
    shardkeep.restore(tmp_path, {"array": live, "object": Accumulates(live)})
    assert_same(live, saved)


def stepped(model, kind=torch.optim.Adam):
    optimizer = kind(model.parameters())
    sum((it * torch.rand_like(it)).sum() for it in model.parameters()).backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def test_an_optimizer_that_resets_its_state_before_it_loads_is_exact(tmp_path):
    class Resets(torch.optim.Adam):
        def load_state_dict(self, state):
            for entry in self.state.values():
                entry["exp_avg"].zero_()
            super().load_state_dict(state)

    saved, live = (stepped(nn.Linear(4, 4), Resets) for _ in range(2))
    shardkeep.save(saved, tmp_path)
    shardkeep.restore(tmp_path, live)
    assert_same(live["optimizer"].state_dict(), saved["optimizer"].state_dict())


def test_an_object_that_assigns_its_parameters_keeps_those_that_an_optimizer_holds(tmp_path):
    class Assigns(Accumulates):
        def load_state_dict(self, state):
            vars(self).update(state)

    shardkeep.save({"object": Assigns([nn.Parameter(torch.ones(3))])}, tmp_path)
    live = Assigns([parameter := nn.Parameter(torch.zeros(3))])
    shardkeep.restore(tmp_path, {"object": live})
    assert live.counts[0] is parameter and parameter.tolist() == [1, 1, 1]


class Owner:
    """It owns a model and its optimizer, and loads with `assign=True`."""

    def __init__(self, rebuilds_optimizer, is_tied):
        self.model, self.rebuilds_optimizer = layers("a", "b"), rebuilds_optimizer
        if is_tied:
            self.model.b.weight = self.model.a.weight
        self.optimizer = torch.optim.Adam(self.model.parameters())

    def state_dict(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"], assign=True)
        if self.rebuilds_optimizer:
            self.optimizer = torch.optim.Adam(self.model.parameters())
        self.optimizer.load_state_dict(state["optimizer"])

    def train(self):
        for _ in range(2):
            self.model.b(self.model.a(torch.ones(4))).square().sum().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()


@pytest.mark.parametrize(
    ("rebuilds_optimizer", "is_tied"), [(True, False), (False, False), (False, True)]
)
def test_training_goes_on_after_code_that_assigns_parameters(rebuilds_optimizer, is_tied, tmp_path):
    never_stopped, live = (Owner(rebuilds_optimizer, is_tied) for _ in range(2))
    never_stopped.train()
    state = never_stopped.state_dict()
    state["model"] = {key: it.detach().clone() for key, it in state["model"].items()}  # No ties.
    torch.save({"owner": state}, tmp_path / "file.pt")
    shardkeep.restore(tmp_path / "file.pt", {"owner": live})
    never_stopped.train()
    live.train()
    assert_same(live.model.state_dict(), never_stopped.model.state_dict())


def test_missing_keys_are_listed_though_an_override_returns_nothing(tmp_path):
    class ReturnsNothing(nn.ModuleDict):
        def load_state_dict(self, state, strict=True):
            super().load_state_dict(state, strict=strict)

    shardkeep.save({"model": layers("a")}, tmp_path)
    live = {"model": ReturnsNothing(layers("a", "b"))}
    with pytest.warns(shardkeep.CheckpointWarning, match="b.weight"):
        result = shardkeep.restore(tmp_path, live, strict=False)
    assert set(result.missing) == {"model/b.weight", "model/b.bias"}


def layers(*names):
    return nn.ModuleDict({name: nn.Linear(4, 4) for name in names})


def hooked(module, hook):
    module.register_load_state_dict_pre_hook(lambda _, state, prefix, *__: hook(state, prefix))
    return module


def renames(state, prefix):
    for key in [key for key in state if key.startswith(f"{prefix}old.")]:
        state[key.replace("old.", "new.")] = state.pop(key)


def test_a_hook_runs_once_and_sees_the_saved_values(tmp_path):
    seen = []

    def hook(state, prefix):
        seen.append(state["old.bias"].sum().item())
        renames(state, prefix)

    shardkeep.save({"model": (saved := layers("old"))}, tmp_path)
    shardkeep.restore(tmp_path, {"model": (live := hooked(layers("new"), hook))})
    assert seen == [saved.old.bias.sum().item()]
    assert_same(live.new.state_dict(), saved.old.state_dict())


def test_the_error_of_a_hook_is_raised(tmp_path):
    def hook(state, prefix):
        raise ValueError("Convert it with our script.")

    shardkeep.save({"model": layers("old")}, tmp_path)
    with pytest.raises(CheckpointError, match="of model raised ValueError: Convert it with our"):
        shardkeep.restore(tmp_path, {"model": hooked(layers("new"), hook)})


@pytest.mark.parametrize(
    "edit",
    [
        lambda module, state: state["weight"].mul_(2),
        lambda module, state: state["weight"].data.add_(1),
        lambda module, state: module.reset_parameters(),
    ],
)
@pytest.mark.parametrize("assigns", [False, True])
def test_a_hook_cannot_change_a_weight_that_a_trainable_leaves_out(edit, assigns, tmp_path):
    model = nn.Linear(4, 4)
    if assigns:
        model.load_state_dict = functools.partial(model.load_state_dict, assign=True)
    before = copy.deepcopy(model.state_dict())
    model.weight.requires_grad_(False)
    shardkeep.save({"model": Trainable(model)}, tmp_path)
    shardkeep.restore(tmp_path, {"model": Trainable(hooked(model, lambda it, _: edit(model, it)))})
    assert_same(model.state_dict(), before)


def matched(path, state, **options):
    return match(capture(state, 1, restoring=True), sources.foreign(locate(path)), 0, 1, **options)


def test_only_the_submodule_with_custom_loading_gets_fresh_tensors(tmp_path):
    def model():
        norms = nn.BatchNorm1d(4), nn.InstanceNorm1d(4, affine=True)
        return nn.Sequential(nn.Linear(4, 4), *norms, checkpoint_wrapper(layers("a")), layers("b"))

    torch.save(model().state_dict(), tmp_path / "a.pt")
    hooked((live := model())[4], renames).register_load_state_dict_post_hook(lambda *_: None)
    live.register_load_state_dict_post_hook(lambda *_: None)
    in_place = matched(tmp_path / "a.pt", nn.DataParallel(live)).overwritten()
    fresh = [name for name, it in live.state_dict().items() if it.data_ptr() not in in_place]
    assert fresh == ["4.b.weight", "4.b.bias"]


def test_a_mismatch_outside_the_submodule_with_a_hook_changes_nothing(tmp_path):
    shardkeep.save({"model": nn.Sequential(layers("old"), nn.BatchNorm1d(3))}, tmp_path)
    live = nn.Sequential(hooked(layers("new"), renames), nn.BatchNorm1d(4))
    before = copy.deepcopy(live.state_dict())
    with pytest.raises(StateMismatchError, match=r"model/1\..* has shape .*Nothing was changed"):
        shardkeep.restore(tmp_path, {"model": live})
    assert_same(live.state_dict(), before)


def test_a_post_hook_may_excuse_a_missing_key(tmp_path):
    shardkeep.save({"model": (saved := layers("a"))}, tmp_path)
    live = layers("a", "b")
    live.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.clear())
    shardkeep.restore(tmp_path, {"model": live})
    assert_same(live.a.state_dict(), saved.a.state_dict())


def test_a_hook_on_a_tied_weight_has_the_effect_that_it_has_in_torch(tmp_path):
    def model():
        made = layers("a", "b")
        made.b.weight = made.a.weight
        hooked(made.a, lambda state, prefix: state.update({"a.weight": state["a.weight"] * 2}))
        return made

    saved, ours, theirs = model(), model(), model()
    shardkeep.save({"model": saved}, tmp_path)
    shardkeep.restore(tmp_path, {"model": ours})
    theirs.load_state_dict(saved.state_dict())
    assert_same(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("strict", [True, False])
def test_what_custom_loading_code_does_not_take_is_listed(strict, tmp_path):
    saved = layers("old", "dropped", "grown")
    torch.save(saved.state_dict(), tmp_path / "a.pt")
    live = hooked(layers("new", "added"), renames)
    live["grown"] = nn.Linear(5, 4)
    found = matched(tmp_path / "a.pt", live, strict=strict)
    found.read()
    if strict:
        with pytest.raises(StateMismatchError, match=r"added.*dropped.*shape: grown\.weight"):
            found.apply()
    else:
        found.apply()
        assert "Missing: added.weight" in found.warnings()[-1]
    assert found.report.unexpected == ["dropped.weight", "dropped.bias"]
    assert_same([live.new.weight, live.grown.bias], [saved.old.weight, saved.grown.bias])


def test_without_strict_what_a_hook_leaves_missing_is_a_warning(tmp_path):
    shardkeep.save({"model": (saved := layers("old"))}, tmp_path)
    live = hooked(layers("new", "added"), renames)
    with pytest.warns(shardkeep.CheckpointWarning, match=r"Missing: model/added\.weight"):
        shardkeep.restore(tmp_path, {"model": live}, strict=False)
    assert_same(live.new.weight, saved.old.weight)


def test_an_override_that_returns_missing_keys_is_an_error(tmp_path):
    shardkeep.save({"model": layers("a")}, tmp_path)
    live = layers("a", "b")
    live.load_state_dict = functools.partial(live.load_state_dict, strict=False)
    with pytest.raises(StateMismatchError, match=r"Missing: model/b\.weight"):
        shardkeep.restore(tmp_path, {"model": live})


def test_keys_that_a_hook_reports_on_one_rank_are_an_error_on_all(ranks, tmp_path):
    def run(rank):
        live = layers("a")
        live.register_load_state_dict_post_hook(
            lambda _, keys: keys.missing_keys.extend(["scale"] * rank)
        )
        with pytest.raises(StateMismatchError, match="Missing: model/scale"):
            shardkeep.restore(tmp_path, {"model": live})

    shardkeep.save({"model": layers("a")}, tmp_path)
    ranks.run(2, run)


def test_without_strict_every_rank_returns_the_keys_that_any_ranks_hook_reports(ranks, tmp_path):
    def run(rank):
        live = hooked(layers("a", "grown"), renames)
        live["grown"] = nn.Linear(5, 4)
        live.register_load_state_dict_post_hook(
            lambda _, keys: keys.missing_keys.append(f"scale{rank}")
        )
        with warned():
            found = shardkeep.restore(tmp_path, {"model": live, "epoch": 0}, strict=False)
        return found.missing, found.unexpected, found.mismatched

    shardkeep.save({"model": layers("a", "grown", "dropped")}, tmp_path)
    missing = "epoch", "model/scale0", "model/scale1"
    unexpected = "model/dropped.weight", "model/dropped.bias"
    assert ranks.run(2, run) == [(missing, unexpected, ("model/grown.weight",))] * 2


def test_a_tensor_that_the_hook_of_a_sharded_module_would_drop_names_rename(ranks, tmp_path):
    def run(rank):
        live = hooked(layers("a"), lambda state, _: state.pop("b.weight", None))
        fully_shard(live.a)
        with pytest.raises(StateMismatchError, match=r"Unexpected.*model/b\.weight.*`rename=`"):
            shardkeep.restore(tmp_path, {"model": live})
        shardkeep.restore(tmp_path, {"model": live}, rename={"model/b.": None})

    shardkeep.save({"model": layers("a", "b")}, tmp_path)
    ranks.run(2, run)


def test_the_hook_of_a_stage_is_not_given_the_layers_of_other_ranks(ranks, tmp_path):
    def run(rank):
        seen = []
        live = hooked(layers("ab"[rank]), lambda state, _: seen.extend(state))
        shardkeep.restore(tmp_path, {"model": live})
        return seen

    shardkeep.save({"model": layers("a", "b")}, tmp_path)
    assert ranks.run(2, run) == [["a.weight", "a.bias"], ["b.weight", "b.bias"]]


def test_each_of_several_stages_gets_the_entries_that_its_hook_renames(tmp_path):
    def stage(name):
        return nn.ModuleDict({name: hooked(layers("new"), renames)})

    saved = nn.ModuleDict({name: layers("old") for name in "ab"})
    shardkeep.save({"model": saved}, tmp_path)
    first, second = stage("a"), stage("b")
    shardkeep.restore(tmp_path, {"model": shardkeep.Stages(first, second)})
    assert_same([first.a.new.bias, second.b.new.bias], [saved.a.old.bias, saved.b.old.bias])


def test_a_hook_finds_a_tied_weight_that_a_file_has_under_only_one_name(tmp_path):
    saved, live = layers("a", "b"), hooked(layers("a", "b"), lambda *_: None)
    live.b.weight = live.a.weight
    torch.save({k: v for k, v in saved.state_dict().items() if k != "b.weight"}, tmp_path / "a.pt")
    shardkeep.restore(tmp_path / "a.pt", live)
    assert_same(live.b.weight, saved.a.weight)


def test_a_hook_that_would_need_a_whole_sharded_tensor_is_told_to_use_rename(ranks, tmp_path):
    def run(rank):
        live = hooked(layers("new", "same"), renames)
        fully_shard(live.new)
        with pytest.raises(StateMismatchError, match=r"Nothing was changed.*`rename=`"):
            shardkeep.restore(tmp_path, {"model": live})
        shardkeep.restore(tmp_path, {"model": live}, rename={"model/old.": "model/new."})
        return layouts.full(live.new.weight).detach()

    shardkeep.save({"model": (saved := layers("old", "same"))}, tmp_path)
    assert_same(ranks.run(2, run), [saved.old.weight.detach()] * 2)


class Counters:
    """Two sharded tensors, which `load(own, saved)` loads."""

    def __init__(self, start, load=None):
        mesh = init_device_mesh("cpu", (2,))
        self.own = {
            name: distribute_tensor(torch.arange(4.0) + start + offset, mesh, [Shard(0)])
            for name, offset in (("a", 0), ("b", 10))
        }
        self.load = load

    def state_dict(self):
        return dict(self.own)

    def load_state_dict(self, state):
        self.load(self.own, state)


LOSING = {
    "reset and add": lambda own, saved: own["a"].zero_().add_(saved["a"]),
    "reset and copy": lambda own, saved: own["a"].to_local().zero_().copy_(saved["a"].to_local()),
    "reset and assign": lambda own, saved: (own["a"].zero_(), own.update(saved)),
    "accumulate": lambda own, saved: own["a"].add_(saved["a"]),
    "swap": lambda own, saved: (own["a"].copy_(saved["b"]), own["b"].copy_(saved["a"])),
}
DOUBLING = {
    "convert and copy": lambda own, saved: own["a"].copy_(2 * saved["a"]),
    "copy and convert": lambda own, saved: own["a"].copy_(saved["a"]).mul_(2),
    "assign": lambda own, saved: own.update(a=2 * saved["a"]),
}


def test_an_object_that_would_lose_a_sharded_value_is_an_error(ranks, tmp_path):
    def run(rank):
        shardkeep.save({"object": Counters(1)}, tmp_path)
        for load in LOSING.values():
            with pytest.raises(CheckpointError, match=r"changed object/a .*`copy_`"):
                shardkeep.restore(tmp_path, {"object": Counters(5, load)})
        for load in DOUBLING.values():
            shardkeep.restore(tmp_path, {"object": (live := Counters(5, load))})
            assert_same(live.own["a"].full_tensor(), 2 * (torch.arange(4.0) + 1))

    ranks.run(2, run)


def test_a_hook_that_resets_a_sharded_parameter_is_an_error(ranks, tmp_path):
    def run(rank):
        live = layers("a")
        fully_shard(live.a)
        hooked(live.a, lambda *_: live.a.bias.data.zero_())
        with pytest.raises(CheckpointError, match=r"changed model/a\.bias "):
            shardkeep.restore(tmp_path, {"model": live})

    shardkeep.save({"model": layers("a")}, tmp_path)
    ranks.run(2, run)


def test_an_optimizer_that_resets_its_sharded_state_is_an_error(ranks, tmp_path):
    class Resets(torch.optim.Adam):
        def load_state_dict(self, state):
            for entry in self.state.values():
                entry["exp_avg"].zero_()
            super().load_state_dict(state)

    def run(rank):
        model = fully_shard(nn.Linear(4, 4))
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        (optimizer := Resets(model.parameters())).step()
        shardkeep.save(state := {"model": model, "optimizer": optimizer}, tmp_path)
        with pytest.raises(CheckpointError, match="changed the state of optimizer "):
            shardkeep.restore(tmp_path, state)

    ranks.run(2, run)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD])
def test_a_wrapper_around_set_state_dict_is_filled_in_place(kind, ranks, tmp_path):
    class Wrapper:
        def __init__(self):
            self.model = layers("a")
            fully_shard(self.model.a)
            self.optimizer = kind(self.model.parameters(), lr=0.1)

        def state_dict(self):
            weights, moments = get_state_dict(self.model, self.optimizer)
            return {"weights": weights, "moments": moments}

        def load_state_dict(self, state):
            self.given = state["weights"]["a.weight"].to_local().data_ptr()
            set_state_dict(
                self.model,
                self.optimizer,
                model_state_dict=state["weights"],
                optim_state_dict=state["moments"],
            )

    def run(rank):
        shardkeep.save({"app": (saved := Wrapper())}, tmp_path)
        live = Wrapper()
        live.model.a.weight.data.zero_()
        shardkeep.restore(tmp_path, {"app": live})
        assert live.given == live.model.a.weight.to_local().data_ptr()
        assert_same(live.model.a.weight.full_tensor(), saved.model.a.weight.full_tensor())

    ranks.run(2, run)


def test_every_state_dict_is_called_before_a_generator_is_read_wherever_it_lies(tmp_path):
    class Draws(Accumulates):
        def state_dict(self):
            return {"counts": torch.rand(1, generator=self.counts, device="cpu")}

    generator = torch.Generator()
    deep = functools.reduce(lambda inner, _: [inner], range(12), Draws(generator))
    shardkeep.save({"generator": generator, "long": [*range(2000), deep]}, tmp_path)
    assert torch.equal(shardkeep.load(tmp_path, only="generator"), generator.get_state())
