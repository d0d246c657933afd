"""States that stock torch resumes, where what matters is more than the next steps."""

import collections
import copy
import io
import random
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import shardkeep
from harness import needs
from shardkeep import (
    CheckpointError,
    CheckpointWarning,
    StateMismatchError,
    Trainable,
    UnsupportedStateError,
)
from tests.parity.zoo import Config, Lookahead, mlp
from tests.support.faults import outcome
from tests.support.same import assert_same


def stepped(model, optimizer=None, dtype=torch.float32):
    optimizer = optimizer or torch.optim.Adam(model.parameters())
    model(torch.ones(8, dtype=dtype)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


@pytest.fixture(params=["ours", "torch.save"])
def put(request, tmp_path):
    """Stores objects by one tool or the other, and gives the path."""

    def put(**objects):
        if request.param == "ours":
            shardkeep.save(objects, tmp_path / "a")
        else:
            torch.save({key: it.state_dict() for key, it in objects.items()}, tmp_path / "a")
        return tmp_path / "a"

    return put


class Wide(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["master"] = torch.rand(parameter.shape)


def test_each_of_many_wrapped_optimizers_keeps_its_wide_state(put):
    def run():
        model = nn.ParameterList(torch.ones(3, dtype=torch.bfloat16) for _ in range(70))
        return {"model": model, "wrapper": Lookahead([Wide([it]) for it in model])}

    old, new = run(), run()
    old["wrapper"].step()
    shardkeep.restore(put(**old), new)
    assert_same(new["wrapper"].state_dict(), old["wrapper"].state_dict())


def test_narrow_moments_in_a_torch_file_follow_the_parameter_as_in_stock_torch(tmp_path):
    half, ours, theirs = mlp().half(), mlp(), mlp()
    saved = {"model": half.state_dict(), "optimizer": stepped(half, dtype=torch.half).state_dict()}
    torch.save(saved, tmp_path / "a.pt")
    optimizer, stock = torch.optim.Adam(ours.parameters()), torch.optim.Adam(theirs.parameters())
    shardkeep.restore(tmp_path / "a.pt", {"model": ours, "optimizer": optimizer})
    stock.load_state_dict(saved["optimizer"])
    assert_same(optimizer.state_dict(), stock.state_dict())


class Drawing:
    def __init__(self, generator):
        self.generator = generator

    def state_dict(self):
        return {"seeds": [random.random(), float(torch.rand(1, generator=self.generator))]}

    def load_state_dict(self, state):
        self.state_dict()


@pytest.mark.parametrize("order", [1, -1])
def test_generators_are_saved_after_every_draw_and_restored_after_every_load(order, tmp_path):
    def state(generator):
        entries = {"rng": shardkeep.RNG(), "own": generator, "more": [Drawing(generator)]}
        return dict(list(entries.items())[::order])

    old, new = torch.Generator().manual_seed(1), torch.Generator()
    shardkeep.save(state(old), tmp_path)
    expected = Drawing(old).state_dict()
    shardkeep.restore(tmp_path, state(new))
    assert Drawing(new).state_dict() == expected


def test_a_warning_names_the_buffers_that_to_empty_left_as_garbage(tmp_path):
    def model():
        made = mlp()
        made[0].register_buffer("inv_freq", torch.arange(1.0, 9), persistent=False)
        made[2].register_buffer("mask", torch.ones(300, 300).tril(), persistent=False)
        return made

    shardkeep.save({"model": model()}, tmp_path)
    shardkeep.restore(tmp_path, {"model": (new := model())})
    new[0].inv_freq[5], new[2].mask = 0, torch.zeros(300, 300)
    with pytest.warns(CheckpointWarning, match=r"model/0\.inv_freq, model/2\.mask\. Compute"):
        shardkeep.restore(tmp_path, {"model": new})
    assert new[0].inv_freq[5] == 0
    assert list(shardkeep.load(tmp_path)["model"]) == list(new.state_dict())


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_old_weight_norm_restores_into_the_new_with_its_optimizer(put):
    old, new = nn.utils.weight_norm(nn.Linear(8, 3)), parametrizations.weight_norm(nn.Linear(8, 3))
    optimizer, its_own = stepped(old), torch.optim.Adam(new.parameters())
    shardkeep.restore(put(model=old, optimizer=optimizer), {"optimizer": its_own, "model": new})
    stepped(old, optimizer), stepped(new, its_own)
    assert_same(new(torch.ones(8)).data, old(torch.ones(8)).data)


def swap(state, prefix):
    state[f"{prefix}a.weight"], state[f"{prefix}b.weight"] = (
        state[f"{prefix}b.weight"],
        state.pop(f"{prefix}a.weight"),
    )
    del state[f"{prefix}mask"]


def fuse(state, prefix):
    mask = state.pop(f"{prefix}mask")
    state[f"{prefix}a.weight"] = state[f"{prefix}a.weight"].T * mask.sum().item()


@pytest.mark.parametrize("wrap", [lambda it: it, nn.DataParallel])
@pytest.mark.parametrize("convert", [swap, fuse])
def test_a_load_hook_converts_what_was_saved_as_in_stock_torch(convert, wrap, put):
    def model():
        return nn.ModuleDict({name: nn.Linear(4, 4) for name in "ab"})

    old, ours, theirs = model(), model(), model()
    old.register_buffer("mask", torch.ones(2))
    for it in (ours, theirs):
        it.register_load_state_dict_pre_hook(lambda _, state, prefix, *__: convert(state, prefix))
    shardkeep.restore(put(model=old), {"model": wrap(ours)})
    theirs.load_state_dict(old.state_dict())
    assert_same(ours.state_dict(), theirs.state_dict())


def test_what_a_hook_cannot_make_fit_is_an_error(put):
    def rename(module, state, prefix, *_):
        state["0.weight"] = state.pop("weight")

    new = nn.Sequential(nn.Linear(4, 4))
    new.register_load_state_dict_pre_hook(rename)
    message = r"Missing: model/0\.bias\. Unexpected: model/bias\. .*`rename=`"
    with pytest.raises(StateMismatchError, match=message):
        shardkeep.restore(put(model=nn.Linear(4, 4)), {"model": new})


def test_a_file_from_before_batch_counts_and_scalars_loads_as_in_stock_torch(tmp_path):
    def model():
        made = nn.Sequential(nn.BatchNorm1d(3))
        made.register_buffer("scale", torch.rand(()))
        return made

    saved = {key: torch.rand(it.shape or 1) for key, it in model().state_dict().items()}
    del saved["0.num_batches_tracked"]
    torch.save(saved, tmp_path / "a.pt")
    shardkeep.restore(tmp_path / "a.pt", ours := model())
    (theirs := model()).load_state_dict(saved)
    assert_same(ours.state_dict(), theirs.state_dict())


def test_an_optimizer_follows_its_parameters_when_the_entry_that_named_them_is_left_out(tmp_path):
    old, new = mlp(), mlp()
    average = nn.ModuleDict({"online": old, "average": mlp()})
    shardkeep.save(
        {"ema": average, "model": old, "optimizer": (optimizer := stepped(old))}, tmp_path
    )
    shardkeep.restore(
        tmp_path, state := {"model": new, "optimizer": torch.optim.Adam(new.parameters())}
    )
    assert_same(state["optimizer"].state_dict(), optimizer.state_dict())


@pytest.mark.slow
def test_a_model_that_fabric_has_wrapped_restores_into_a_plain_one(tmp_path):
    fabric, old, new = needs.module("lightning").Fabric(accelerator="cpu"), mlp(), mlp()
    wrapped, optimizer = fabric.setup(old, torch.optim.Adam(old.parameters()))
    stepped(wrapped, optimizer)
    shardkeep.save({"model": wrapped, "optimizer": optimizer}, tmp_path)
    for wraps in (False, True):
        pair = new, torch.optim.Adam(new.parameters())
        model, its_own = fabric.setup(*pair) if wraps else pair
        shardkeep.restore(tmp_path, {"model": model, "optimizer": its_own})
        assert_same(its_own.state_dict(), optimizer.state_dict())
        assert_same(new.state_dict(), old.state_dict())


class Versioned(nn.Linear):
    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination._metadata[prefix[:-1]]["notes"] = self.notes

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.notes = metadata["notes"]
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def test_a_modules_metadata_keeps_its_types(put):
    old, new = Versioned(2, 2), Versioned(2, 2)
    old.notes, new.notes = [torch.device("cpu"), torch.Size([3])], None
    shardkeep.restore(path := put(model=nn.Sequential(old)), {"model": nn.Sequential(new)})
    assert_same(new.notes, old.notes)
    assert_same(shardkeep.load(path)["model"]._metadata["0"]["notes"], old.notes)


class Mirrored(dict):
    def __setitem__(self, key, item):
        super().__setitem__(key, item)
        vars(self)[key] = item


def test_a_dict_subclass_is_refilled_and_one_with_more_state_is_refused(tmp_path):
    old, new = Mirrored(), Mirrored()
    old["inner"], old["buffer"], new["gone"] = Config(rate=0.1), io.BytesIO(b"ab"), Config()
    old["buffer"].seek(1)
    shardkeep.save({"config": old}, tmp_path)
    shardkeep.restore(tmp_path, state := {"config": new})
    assert state["config"] is new and list(vars(new)) == ["inner", "buffer"]
    assert (new.inner.rate, new.buffer.read()) == (0.1, b"b")
    old.hidden = 1
    with pytest.raises(UnsupportedStateError, match=r"config is .*store `dict\(x\)`"):
        shardkeep.save({"config": old}, tmp_path)


def omegaconf():
    return needs.module("omegaconf").OmegaConf.create({"a": [1], "b": "${a}"})


def pydantic():
    return needs.module("pydantic").create_model("Settings", rate=(float, 0.1))()


def training_arguments():
    return needs.module("transformers").TrainingArguments("out", report_to=[], use_cpu=True)


@pytest.mark.slow
@pytest.mark.parametrize("make", [omegaconf, pydantic, training_arguments, collections.UserDict])
def test_a_config_that_is_refused_is_given_the_line_that_makes_it_plain(make, tmp_path):
    with pytest.raises(UnsupportedStateError, match=r"config.* store `(.*)`") as refusal:
        shardkeep.save({"config": (config := make())}, tmp_path)
    line = str(refusal.value).split("`")[-2]
    plain = eval(line, {"x": config, "OmegaConf": needs.module("omegaconf").OmegaConf})
    shardkeep.save({"config": plain}, tmp_path)
    assert shardkeep.load(tmp_path)["config"] == plain


def adapted(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8).eval(), nn.Linear(8, 2))
    model[:2].requires_grad_(False)
    model[1].running_mean.normal_()
    return model


def test_trainable_has_what_trains_and_the_buffers_and_takes_only_that_of_a_whole_model(put):
    old, new = adapted(1), adapted(2)
    expected = new.state_dict() | {
        k: v for k, v in old.state_dict().items() if "2." in k or "_" in k
    }
    expected = copy.deepcopy(expected)
    shardkeep.restore(path := put(model=old), {"model": Trainable(new)})
    assert_same(new.state_dict(), expected)
    shardkeep.save({"model": Trainable(old)}, path.with_name("b"))
    assert len(shardkeep.load(path.with_name("b"))["model"]) == 5
    (new := adapted(2))[0].load_state_dict(old[0].state_dict())
    shardkeep.restore(path.with_name("b"), Trainable(new), only="model")
    assert_same(new.state_dict(), old.state_dict())


def test_a_layer_that_trained_and_is_frozen_now_is_never_dropped_silently(tmp_path):
    model = mlp()
    state = {"model": Trainable(model), "optimizer": stepped(model)}
    shardkeep.save(state, tmp_path / "a")
    model[0].requires_grad_(False)
    shardkeep.save(state, tmp_path / "b")
    assert_same(shardkeep.load(tmp_path / "b", only="model"), model.state_dict())

    (optimizer := stepped(other := mlp())).zero_grad()
    other[0].requires_grad_(False)
    with pytest.warns(
        CheckpointWarning, match=r"state for model/0\.weight, model/0\.bias.*Trainable"
    ):
        shardkeep.save({"model": Trainable(other), "optimizer": optimizer}, tmp_path / "c")


@pytest.mark.slow
def test_a_4_bit_model_points_to_trainable_and_restores_into_the_same_base(tmp_path):
    def model(seed):
        torch.manual_seed(0)
        base = needs.module("bitsandbytes").nn.Linear4bit(64, 64, bias=False).to("cpu")
        torch.manual_seed(seed)
        return nn.Sequential(base, nn.Linear(64, 2))

    old = model(1)
    with pytest.warns(CheckpointWarning, match=r"weight\.absmax.*Trainable"):
        shardkeep.save({"model": old}, tmp_path / "a")
    shardkeep.save({"model": Trainable(old)}, tmp_path / "b")
    assert list(shardkeep.load(tmp_path / "b")["model"]) == ["1.weight", "1.bias"]
    for name, marked in (("a", lambda it: it), ("a", Trainable), ("b", Trainable)):
        shardkeep.restore(tmp_path / name, {"model": marked(new := model(2))})
        assert_same(new(torch.ones(2, 64)).data, old(torch.ones(2, 64)).data)


class Scaled(torch.Tensor):
    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes"], self.scale

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        raise NotImplementedError


def test_a_subclass_needs_a_class_from_the_live_state_or_from_the_safe_ones(tmp_path):
    old, new = Scaled(torch.arange(4), 0.5), Scaled(torch.zeros(4, dtype=torch.long), 2.0)
    shardkeep.save({"it": old, "step": 3}, tmp_path)
    shardkeep.restore(tmp_path, {"it": new})
    assert (new.codes.tolist(), new.scale) == ([0, 1, 2, 3], 0.5)
    for call in (
        lambda: shardkeep.load(tmp_path),
        lambda: shardkeep.restore(tmp_path, {"it": None}),
    ):
        with pytest.raises(UnsupportedStateError, match=r"it is intact.*Scaled.*add_safe_globals"):
            call()
    assert shardkeep.load(tmp_path, only="step") == 3
    shardkeep.export(tmp_path, tmp_path / "a.pt")
    with torch.serialization.safe_globals([Scaled]):
        for found in (shardkeep.load(tmp_path), torch.load(tmp_path / "a.pt")):
            assert_same(vars(found["it"]), vars(old))
    with pytest.raises(UnsupportedStateError, match=r"safetensors.*Scaled"):
        shardkeep.export(tmp_path, tmp_path / "a.safetensors", only=["it"])


def test_optimizer_state_that_a_restore_could_not_build_is_refused_at_the_save(tmp_path):
    optimizer = torch.optim.SGD((model := mlp()).parameters())
    optimizer.state[model[0].bias]["moment"] = Scaled(torch.arange(16), 0.5)
    with pytest.raises(UnsupportedStateError, match=r"moment is .*add_safe_globals\(\[Scaled\]\)"):
        shardkeep.save({"model": model, "optimizer": optimizer}, tmp_path)


def test_a_sparse_tensor_that_points_outside_itself_is_never_handed_over(tmp_path):
    wrong = torch.sparse_coo_tensor([[9]], [1.0], (3,), check_invariants=False)
    torch.save({"it": wrong}, tmp_path / "a.pt")
    for call in (shardkeep.load, lambda path: shardkeep.restore(path, {"it": None})):
        with pytest.raises(CheckpointError, match="it is damaged"), warnings.catch_warnings():
            call(tmp_path / "a.pt")


def test_tensors_with_less_memory_than_elements_are_never_silently_wrong(tmp_path):
    shardkeep.save({"it": torch.arange(6.0).view(3, 2)}, tmp_path)
    with pytest.raises(StateMismatchError, match=r"it shares memory .* with itself"):
        shardkeep.restore(tmp_path, {"it": torch.zeros(4).unfold(0, 2, 1)})
    with pytest.raises(UnsupportedStateError, match="it is a zero tensor"):
        shardkeep.save({"it": torch._efficientzerotensor(9)}, tmp_path)


def test_a_parameter_that_gets_other_data_during_a_save_is_exact_or_an_error(tmp_path):
    class Rebinding:
        def state_dict(self):
            model[1].data = torch.zeros(1 << 20)
            self.litter = torch.full((1 << 20,), 7.0)
            return {}

        load_state_dict = state_dict

    model = nn.ParameterList(torch.ones(1 << 20) for _ in range(2))
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.state[model[0]]["late"] = Rebinding()
    result = outcome(shardkeep.save, {"model": model, "optimizer": optimizer}, tmp_path)
    assert "other memory" in str(result) or shardkeep.load(tmp_path)["model"]["1"].eq(1).all()
