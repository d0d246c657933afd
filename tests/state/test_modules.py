"""Modules: names without wrappers, extra state, hooks, and what `strict` covers."""

import copy
import itertools
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

import shardkeep
from shardkeep import CheckpointWarning, StateMismatchError, UnsupportedStateError, UsageError
from tests.support import layouts
from tests.support.same import assert_same, by_key, warned


def compiled(module):
    return torch.compile(module, backend="eager")


def test_wrappers_in_any_nesting_leave_the_names_of_model_and_optimizer(ranks, tmp_path):
    plain = layouts.Single()
    plain.train(0)
    shardkeep.save(plain.state, tmp_path / "plain")

    def run(rank):
        fsdp1, fsdp2 = layouts.FSDP1Original(), layouts.FSDP2()
        spreads = [DistributedDataParallel, fsdp1.spread, fsdp2.spread]
        inner = [(checkpoint_wrapper, compiled), (compiled, checkpoint_wrapper)]
        for i, (spread, wrappers) in enumerate(itertools.product(spreads, inner)):
            model = layouts.Net(seed=1)
            for key, wrap in itertools.product("01", wrappers):
                model.layers[key] = wrap(model.layers[key])
            model = wrappers[0](wrappers[1](spread(model)))
            state = {"model": model, "optimizer": layouts.adamw(layouts.groups(model))}
            shardkeep.restore(tmp_path / "plain", state)
            shardkeep.save(state, tmp_path / str(i))
        return i + 1

    for i in range(ranks.run(2, run)[0]):
        again = layouts.Single(seed=2)
        shardkeep.restore(tmp_path / str(i), {"model": again.model, "optimizer": again.optimizer})
        assert_same(again.whole(), plain.whole())
        loaded = shardkeep.load(tmp_path / str(i), only="model")
        assert by_key(loaded).keys() == plain.model.state_dict().keys()


def test_ddp_with_its_own_group_a_lock_and_a_child_called_module_saves(ranks, tmp_path):
    def run(rank):
        model = nn.ModuleDict({"module": nn.Linear(2, 2)})
        model.lock = threading.Lock()
        wrapped = DistributedDataParallel(model, process_group=dist.new_group())
        shardkeep.save({"model": wrapped}, tmp_path)
        return model.state_dict()

    saved = ranks.run(2, run)[0]
    assert_same(shardkeep.load(tmp_path, only="model"), saved)


def test_a_file_taken_from_a_wrapped_model_restores_into_a_bare_one(tmp_path):
    saved, model = layouts.Net(), layouts.Net(seed=1)
    torch.save(nn.DataParallel(compiled(saved)).state_dict(), tmp_path / "file.pt")
    shardkeep.restore(tmp_path / "file.pt", model)
    assert_same(model.state_dict(), saved.state_dict())


def test_an_averaged_model_keeps_its_count_and_its_own_names(tmp_path):
    saved, live = AveragedModel(layouts.Net()), AveragedModel(layouts.Net(seed=5))
    for seed in (1, 2):
        saved.update_parameters(layouts.Net(seed))
    shardkeep.save({"average": saved}, tmp_path)
    shardkeep.restore(tmp_path, {"average": live})
    assert_same(shardkeep.load(tmp_path, only="average"), saved.state_dict())
    for average in (saved, live):
        average.update_parameters(layouts.Net(3))
    assert_same(live.state_dict(), saved.state_dict())


class Extra(nn.Linear):
    def __init__(self, extra):
        super().__init__(3, 3)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


@pytest.mark.parametrize("before", [None, {"seen": 0}, torch.zeros(2)])
@pytest.mark.parametrize("extra", [None, {"seen": 3, "amax": torch.ones(4)}, torch.arange(5)])
def test_extra_state_is_handed_over_whatever_was_there(extra, before, tmp_path):
    shardkeep.save({"model": nn.Sequential(Extra(extra))}, tmp_path)
    model = nn.Sequential(Extra(before))
    shardkeep.restore(tmp_path, {"model": model})
    assert_same(model[0].extra, extra)


@pytest.mark.parametrize("name", ["FSDP1", "FSDP1Original", "FSDP2"])
def test_tied_weights_and_extra_state_survive_sharding(name, ranks, tmp_path):
    def make(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(Extra({"seed": seed}), nn.Linear(3, 3))
        model[1].weight, model.layers = model[0].weight, nn.ModuleDict()
        return model

    def run(rank):
        model = make(1)
        wrapped = getattr(layouts, name)().spread(model)
        shardkeep.restore(tmp_path / "plain", {"model": wrapped})
        shardkeep.save({"model": wrapped}, tmp_path / "sharded")

    shardkeep.save({"model": make(0)}, tmp_path / "plain")
    ranks.run(4, run)
    loaded = shardkeep.load(tmp_path / "sharded", only="model")
    assert_same(by_key(loaded), by_key(make(0).state_dict()))
    assert loaded["0.weight"] is loaded["1.weight"]


@pytest.mark.parametrize("name", ["FSDP1", "FSDP1Original"])
def test_a_module_whose_parameters_fsdp1_has_taken_is_refused(name, ranks, tmp_path):
    def run(rank):
        job = getattr(layouts, name)()
        for part in (job.net, job.net.head):
            with pytest.raises(UnsupportedStateError, match="part is a part of an FSDP1 model"):
                shardkeep.save({"part": part}, tmp_path)
        with pytest.raises(UnsupportedStateError, match="Put the model in the state"):
            shardkeep.save({"optimizer": job.optimizer}, tmp_path)
        shardkeep.save({"block": job.net.layers["0"]}, tmp_path)

    ranks.run(2, run)
    block = shardkeep.load(tmp_path, only="block")
    assert_same(by_key(block), by_key(layouts.Net().layers["0"].state_dict()))


def test_state_dict_hooks_and_overrides_take_part(tmp_path):
    class Halved(nn.Linear):
        def _save_to_state_dict(self, destination, prefix, keep_vars):
            destination[prefix + "half"] = self.weight.detach() / 2

        def _load_from_state_dict(self, state, prefix, *_):
            self.weight.data.copy_(state.pop(prefix + "half") * 2)

    def make():
        return nn.Sequential(Halved(2, 2), nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)))

    saved, model, calls = make(), make(), []
    model.register_load_state_dict_post_hook(lambda *_: calls.append(model[0].weight.clone()))
    shardkeep.save({"model": saved}, tmp_path)
    shardkeep.restore(tmp_path, {"model": model})
    assert_same([*calls, model[1].weight], [saved[0].weight.clone(), saved[1].weight])


def test_the_versions_of_modules_survive(tmp_path):
    model = nn.Sequential(nn.BatchNorm1d(2))
    shardkeep.save({"model": nn.DataParallel(model)}, tmp_path)
    assert shardkeep.load(tmp_path, only="model")._metadata == model.state_dict()._metadata


@pytest.fixture
def changed(tmp_path):
    """A checkpoint, and a state with a key more, a key fewer and another shape."""

    def make(step, **sizes):
        model = nn.ParameterDict({key: torch.randn(size) for key, size in sizes.items()})
        return {"step": step, "log": [step], "model": model}

    saved = make(5, same=2, grown=3, dropped=1)
    shardkeep.save({**saved, "not asked for": 1}, tmp_path)
    return saved, make(0, same=2, grown=4, added=1)


def contents(state):
    return copy.deepcopy({**state, "model": state["model"].state_dict()})


def test_strict_lists_every_difference_in_one_error_and_changes_nothing(changed, tmp_path):
    state, before = changed[1], contents(changed[1])
    message = (
        r"model/grown has shape \(3,\) in step 0 but \(4,\) here.*Missing.*model/added.*"
        "Unexpected.*model/dropped.*Nothing was changed"
    )
    with pytest.raises(StateMismatchError, match=message):
        shardkeep.restore(tmp_path, state)
    assert_same(contents(state), before)


def test_without_strict_what_fits_is_restored_and_the_rest_is_listed(changed, tmp_path):
    saved, state = changed
    wanted = {**contents(state), "step": 5, "log": [5]}
    wanted["model"]["same"] = saved["model"]["same"].detach()
    with pytest.warns(CheckpointWarning, match="model/grown.*model/added.*model/dropped"):
        result = shardkeep.restore(tmp_path, state, strict=False)
    listed = result.missing, result.unexpected, result.mismatched
    assert listed == (("model/added",), ("model/dropped",), ("model/grown",))
    assert_same(contents(state), wanted)


@pytest.mark.parametrize("live", [torch.ones(1), nn.Linear(1, 1), [torch.ones(1)]])
def test_a_plain_value_where_the_state_has_tensors_is_a_mismatch(live, tmp_path):
    shardkeep.save({"x": 3}, tmp_path)
    with pytest.raises(StateMismatchError, match="x is a plain value in step 0"):
        shardkeep.restore(tmp_path, {"x": live})


def test_the_structure_may_change_between_saves(tmp_path):
    states = [{"a": 1}, {"a": torch.ones(2)}, {"a": torch.ones(3), "b": {}}, {"a": 1}, {}]
    with shardkeep.Checkpointer(tmp_path) as checkpointer:
        for step, state in enumerate(states):
            checkpointer.save(step, state)
    assert_same([shardkeep.load(tmp_path, step=step) for step in range(5)], states)


def test_stages_must_be_of_one_kind_and_name_their_layers_apart(tmp_path):
    with pytest.raises(UsageError, match="Stages takes"):
        shardkeep.Stages(nn.Linear(1, 1), 3)
    with pytest.raises(UnsupportedStateError, match="two stages have weight"):
        shardkeep.save({"model": shardkeep.Stages(nn.Linear(1, 1), nn.Linear(1, 1))}, tmp_path)


def test_refusing_a_model_on_meta_names_the_buffers_that_no_checkpoint_holds(tmp_path):
    shardkeep.save({"model": nn.Sequential(nn.Linear(2, 2))}, tmp_path)
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(2, 2))
        model[0].register_buffer("inv_freq", torch.ones(2), persistent=False)
    with pytest.raises(UnsupportedStateError, match=r"to_empty.*compute 0\.inv_freq again"):
        shardkeep.restore(tmp_path, {"model": model})


def test_state_that_fsdp1_bypasses_is_a_warning_by_name(ranks, tmp_path):
    class Counts(nn.Identity):
        def _save_to_state_dict(self, destination, prefix, keep_vars):
            destination[prefix + "seen"] = torch.tensor(1)

    def run(rank):
        model = nn.Sequential(nn.Linear(2, 2), Counts(), nn.BatchNorm1d(2), nn.Tanh())
        model[3].register_state_dict_post_hook(lambda *_: None)
        state = {"model": layouts.FSDP1().spread(model)}
        with warned() as messages:
            shardkeep.save(state, tmp_path)
            shardkeep.restore(tmp_path, state)
        return messages

    assert "hook of model/1, model/3 is not run" in ranks.run(2, run)[0][-1]


@pytest.mark.parametrize("form", ["ours", "torch", "torch, wrapped"])
def test_a_module_migrates_what_an_older_version_of_it_saved(form, tmp_path):
    class Doubled(nn.Linear):
        _version = 2

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            if metadata["version"] < 2:
                state[prefix + "weight"] = state[prefix + "weight"] * 2
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    old, path = nn.Sequential(nn.Linear(2, 2)), tmp_path / "old"
    if form == "ours":
        shardkeep.save({"model": old}, path)
    else:
        torch.save({"model": (old if form == "torch" else nn.DataParallel(old)).state_dict()}, path)
    model, again, stock = (nn.Sequential(Doubled(2, 2)) for _ in range(3))
    stock.load_state_dict(old.state_dict())
    shardkeep.restore(path, {"model": compiled(model)})
    shardkeep.save({"model": model}, tmp_path / "new")
    shardkeep.restore(tmp_path / "new", {"model": again})
    assert_same([model.state_dict(), again.state_dict()], [stock.state_dict()] * 2)


def test_a_hook_that_casts_the_state_dict_leaves_the_model_alone(tmp_path):
    def halve(module, state, prefix, metadata):
        for tensor in state.values():
            tensor.data = tensor.data.half()

    model = nn.Sequential(nn.Linear(2, 2))
    model[0].register_state_dict_post_hook(halve)
    shardkeep.save({"model": model}, tmp_path)
    assert model[0].weight.dtype == torch.float32
    assert_same(shardkeep.load(tmp_path, only="model"), model.state_dict())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*reduce_range")
def test_quantization_aware_training_resumes(tmp_path):
    from torch.ao.quantization import get_default_qat_qconfig, prepare_qat

    def make():
        model = nn.Sequential(nn.Linear(4, 4))
        model.qconfig = get_default_qat_qconfig("x86")
        return prepare_qat(model)

    saved, model, x = make(), make(), torch.randn(3, 4)
    saved(x)
    shardkeep.save({"model": saved}, tmp_path)
    shardkeep.restore(tmp_path, {"model": model})
    assert_same([model(x), model.state_dict()], [saved(x), saved.state_dict()])


def test_a_buffer_of_another_shape_is_a_mismatch_unless_its_module_resizes_it(tmp_path):
    shardkeep.save({"norm": nn.BatchNorm1d(3, affine=False)}, tmp_path)
    with pytest.raises(StateMismatchError, match="norm/running_mean has shape"):
        shardkeep.restore(tmp_path, {"norm": nn.BatchNorm1d(1, affine=False)})


def test_a_module_that_gives_only_some_of_its_keys_gets_those_back(tmp_path):
    class Adapted(nn.Linear):
        def state_dict(self):
            return {"bias": super().state_dict()["bias"]}

    saved, model = Adapted(2, 2), Adapted(2, 2)
    weight = model.weight.detach().clone()
    shardkeep.save({"model": saved}, tmp_path)
    shardkeep.restore(tmp_path, {"model": model})
    assert_same([model.weight.data, model.bias.data], [weight, saved.bias.data])


def test_a_module_that_gives_a_key_which_it_does_not_take_is_an_error(tmp_path):
    def model(number):
        made, seen = nn.Linear(2, 2), torch.full((1,), number)
        made.register_state_dict_post_hook(lambda _, state, *__: state.update(seen=seen.clone()))
        return made

    with pytest.warns(CheckpointWarning, match="gives model/seen .* cannot load"):
        shardkeep.save({"model": model(1)}, tmp_path)
    with pytest.raises(shardkeep.CheckpointError, match=r"of model raised .* not take seen"):
        shardkeep.restore(tmp_path, {"model": model(2)})
