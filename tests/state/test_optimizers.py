"""Optimizers come back by the names of their parameters, and carry on as if never stopped."""

import copy
import inspect

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import shardkeep
from harness import gpu
from shardkeep import CheckpointWarning, StateMismatchError
from tests.support import layouts
from tests.support.same import assert_same, by_key

KINDS = {
    name: kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and torch.optim.Optimizer in kind.__mro__[1:]
}
EXTRAS = {
    "SGD": {"momentum": 0.9},
    "RMSprop": {"momentum": 0.9, "centered": True},
    "Adam": {"amsgrad": True},
    "LBFGS": {"max_iter": 3, "line_search_fn": "strong_wolfe"},
}
VARIANTS = [
    pytest.param(name, {switch: True} if switch else {}, id=f"{name}-{switch or 'plain'}")
    for name, kind in KINDS.items()
    for switch in (None, "foreach", "fused")
    if switch is None or switch in inspect.signature(kind).parameters
]


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))


def train(model, *optimizers, steps=range(2)):
    for step in steps:
        dtype = next(model.parameters()).dtype
        drawn = torch.randn(4, 3, generator=torch.Generator().manual_seed(step), device="cpu")
        x = drawn.to(gpu.DEVICE, dtype)
        model.zero_grad()
        model(x).abs().sum().backward()
        for optimizer in optimizers:
            optimizer.step()


def job(seed=0, kind=torch.optim.AdamW, parameters=nn.Module.parameters, **options):
    model = mlp(seed)
    return {"model": model, "optimizer": kind(parameters(model), **options)}


def moments(state):
    optimizer = state["optimizer"]
    return {name: optimizer.state.get(p) for name, p in state["model"].named_parameters()}


@pytest.mark.parametrize(("name", "switches"), VARIANTS)
def test_every_optimizer_resumes_and_exports_exactly(name, switches, tmp_path):
    if gpu.IS_SIMULATED and name == "SparseAdam":
        pytest.skip("the simulated GPU has no sparse tensors")
    if gpu.KIND == "real" and name == "Adagrad" and switches.get("fused"):
        pytest.skip("not every torch has a fused Adagrad for CUDA")

    def make(seed):
        torch.manual_seed(seed)
        table = nn.Embedding(5, 3, sparse=name == "SparseAdam")
        plain = name in ("SparseAdam", "Muon")
        model = table if plain else nn.Sequential(table, nn.Linear(3, 1))
        if not plain:
            model.register_parameter("gain", nn.Parameter(torch.rand(())))
        optimizer = KINDS[name](model.parameters(), lr=0.05, **EXTRAS.get(name, {}), **switches)
        return {"model": model, "optimizer": optimizer}

    def run(state):
        def closure():
            state["model"].zero_grad()
            output = state["model"](torch.arange(4)) * getattr(state["model"], "gain", 1)
            loss = (output - 1).pow(4).sum()
            loss.backward()
            return loss

        for _ in range(2):
            state["optimizer"].step(closure)

    first, second = make(0), make(1)
    run(first)
    shardkeep.save(first, tmp_path / "saved")
    shardkeep.restore(tmp_path / "saved", second)
    shardkeep.export(tmp_path / "saved", tmp_path / "file.pt", only="optimizer")
    stock = first["optimizer"].state_dict()
    assert_same(second["optimizer"].state_dict(), stock)
    assert_same(by_key(torch.load(tmp_path / "file.pt", weights_only=True)), by_key(stock))
    run(first)
    run(second)
    assert_same(second["model"].state_dict(), first["model"].state_dict())


def test_every_optimizer_that_can_be_sharded_moves_to_another_world_size(ranks, tmp_path):
    def make(name, seed):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        # These three cannot step uneven DTensors.
        class Job(layouts.Zero if name in ("Adafactor", "Muon", "Rprop") else layouts.FSDP2):
            def make_optimizer(self):
                chosen = [p for p in self.model.parameters() if name != "Muon" or p.ndim == 2]
                if isinstance(self, layouts.Zero):
                    return ZeroRedundancyOptimizer(chosen, KINDS[name])
                return KINDS[name](chosen, lr=0.01, **EXTRAS.get(name, {}))

        return Job(seed)

    def save(rank, name):
        job = make(name, 0)
        job.train(0)
        shardkeep.save(job.state, tmp_path / name)
        had = job.whole()
        job.train(1)
        return had, job.weights()

    def restore(rank, name, had, following):
        job = make(name, 1)
        shardkeep.restore(tmp_path / name, job.state)
        assert_same(job.whole(), had, name)
        job.train(1)
        torch.testing.assert_close(
            job.weights(), following, rtol=1e-2, atol=1e-3, check_device=False
        )

    for name in sorted(set(KINDS) - {"LBFGS", "SparseAdam"}):
        ranks.run(2, restore, name, *ranks.run(3, save, name)[0])


def test_saving_at_step_0_with_a_grad_scaler_runs_no_step_and_changes_nothing(tmp_path):
    def make():
        return {**job(), "scaler": torch.amp.GradScaler("cpu", growth_interval=2)}

    def update(state):
        state["optimizer"].zero_grad()
        state["scaler"].scale(state["model"](torch.ones(3)).sum()).backward()
        state["scaler"].step(state["optimizer"])
        state["scaler"].update()

    quiet, saving, resumed = make(), make(), make()
    steps = []
    for state in (saving, resumed):
        state["optimizer"].register_step_pre_hook(lambda *_: steps.append(1))
    shardkeep.save(saving, tmp_path)
    shardkeep.restore(tmp_path, resumed)
    assert not (steps or saving["optimizer"].state or resumed["optimizer"].state)
    for _ in range(3):
        update(quiet)
        update(saving)
    shardkeep.save(saving, tmp_path)
    shardkeep.restore(tmp_path, resumed)
    for state in (quiet, saving, resumed):
        update(state)
    assert quiet["scaler"].get_scale() == 2**18
    for key, part in quiet.items():
        assert_same(saving[key].state_dict(), part.state_dict())
        assert_same(resumed[key].state_dict(), part.state_dict())


def test_an_attached_gradient_neither_stops_the_restore_nor_is_changed(tmp_path):
    first, second = job(), job(1)
    train(*first.values())
    train(second["model"])
    gradient = second["model"][0].weight.grad.clone()
    shardkeep.save(first, tmp_path)
    shardkeep.restore(tmp_path, second)
    assert_same(moments(second), moments(first))
    assert_same(second["model"][0].weight.grad, gradient)


def test_state_that_was_absent_is_removed_and_that_of_frozen_parameters_is_kept(tmp_path):
    first, second = job(), job(1)
    first["model"][0].bias.requires_grad_(False)
    train(*first.values())
    first["model"][0].weight.requires_grad_(False)
    train(*second.values())
    shardkeep.save(first, tmp_path)
    shardkeep.restore(tmp_path, second)
    assert moments(first)["0.bias"] is None
    assert_same(moments(second), moments(first))


def test_state_keeps_its_own_dtypes_strings_and_containers(tmp_path):
    first, second = job(kind=torch.optim.SGD), job(1, kind=torch.optim.SGD)
    for state in (first, second):
        state["model"].bfloat16()
    for p in first["model"].parameters():
        first["optimizer"].state[p] = {
            "master": torch.randn(p.shape),
            "codes": torch.randint(255, p.shape, dtype=torch.uint8),
            "scale": torch.rand((), dtype=torch.float64),
            "projector": {"side": "left", "basis": [torch.randn(2, 7), None]},
            "mode": "warm",
        }
    first["optimizer"].state["restarts"] = {"count": 3}
    shardkeep.save(first, tmp_path)
    shardkeep.restore(tmp_path, second)
    assert_same(by_key(moments(second)), by_key(moments(first)))
    assert second["optimizer"].state["restarts"] == {"count": 3}


def test_a_tensor_learning_rate_and_complex_parameters_resume(tmp_path):
    def make(seed):
        torch.manual_seed(seed)
        model = nn.Linear(3, 3, dtype=torch.complex64)
        rate = torch.tensor(0.1 + seed)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), lr=rate)}

    first, second = make(0), make(1)
    train(*first.values())
    shardkeep.save(first, tmp_path)
    shardkeep.restore(tmp_path, second)
    stock = first["optimizer"].state_dict()
    assert_same(second["optimizer"].state_dict(), stock)
    assert_same(shardkeep.load(tmp_path, only="optimizer"), stock)


def test_parameters_and_groups_in_another_order_get_their_own_state_and_rates(tmp_path):
    def groups(model):
        return [{"params": list(model[i].parameters()), "lr": 0.1 + i} for i in (0, 2)]

    def reversed_groups(model):
        return [{"params": group["params"][::-1]} for group in groups(model)[::-1]]

    first, second = job(parameters=groups), job(1, parameters=reversed_groups)
    train(*first.values())
    shardkeep.save(first, tmp_path)
    shardkeep.restore(tmp_path, second)
    assert_same(moments(second), moments(first))
    assert [group["lr"] for group in second["optimizer"].param_groups] == [2.1, 0.1]
    with pytest.raises(StateMismatchError, match="spans groups with different settings"):
        shardkeep.restore(tmp_path, job())


def test_an_optimizer_without_its_model_goes_by_position_and_needs_the_same_groups(tmp_path):
    first, second = job(), job(1)
    train(*first.values())
    shardkeep.save({"optimizer": first["optimizer"]}, tmp_path)
    shardkeep.restore(tmp_path, {"optimizer": second["optimizer"]})
    assert_same(moments(second), moments(first))
    regrouped = job(parameters=lambda m: [{"params": m[i].parameters()} for i in (2, 0)])
    with pytest.raises(StateMismatchError, match="Missing"):
        shardkeep.restore(tmp_path, {"optimizer": regrouped["optimizer"]})


@pytest.mark.parametrize(("saved", "live"), [("Adam", "SGD"), ("SGD", "Adam"), ("Adam", "NAdam")])
def test_the_state_of_another_kind_of_optimizer_is_a_mismatch(saved, live, tmp_path):
    first, second = job(kind=KINDS[saved], **EXTRAS[saved]), job(1, kind=KINDS[live])
    train(*first.values())
    before = copy.deepcopy(second["optimizer"].state_dict())
    shardkeep.save(first, tmp_path)
    with pytest.warns(CheckpointWarning, match=f"optimizer is of the class {saved}"):
        assert shardkeep.restore(tmp_path, second, strict=False).mismatched == ("optimizer",)
    assert_same(second["optimizer"].state_dict(), before)
    assert_same(second["model"].state_dict(), first["model"].state_dict())


def test_lbfgs_refuses_its_parameters_in_another_order(tmp_path):
    shardkeep.save(job(kind=torch.optim.LBFGS), tmp_path)
    backwards = job(kind=torch.optim.LBFGS, parameters=lambda m: list(m.parameters())[::-1])
    with pytest.raises(StateMismatchError, match="another order"):
        shardkeep.restore(tmp_path, backwards)


def test_without_strict_a_new_parameter_keeps_the_state_that_it_has(tmp_path):
    first, second = job(parameters=lambda m: m[0].parameters()), job(1)
    train(*first.values())
    train(*second.values())
    moments(second)["2.bias"]["count"] = torch.tensor([1 << 40])
    kept = copy.deepcopy(moments(second)["2.bias"])
    shardkeep.save(first, tmp_path)
    with pytest.warns(CheckpointWarning, match="optimizer/state/model/2.weight"):
        shardkeep.restore(tmp_path, second, strict=False)
    assert_same(moments(second)["0.weight"], moments(first)["0.weight"])
    assert_same(moments(second)["2.bias"], kept)


LAYERS = ["stem", "down", "mid", "up"]


def stage(names, *, keeps_names=False, seed=0):
    """A model with only these layers. The others are deleted, or else set to None."""
    torch.manual_seed(seed)
    model = nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in LAYERS})
    for name in set(LAYERS) - set(names):
        model.__setitem__(name, None) if keeps_names else model.pop(name)
    return model


def trained_stages(*models, one_optimizer=False):
    lists = [list(model.parameters()) for model in models]
    lists = [[it for each in lists for it in each]] if one_optimizer else lists
    optimizers = [torch.optim.SGD(parameters, lr=0, momentum=0.9) for parameters in lists]
    for optimizer, parameters in zip(optimizers, lists, strict=True):
        sum(it.square().sum() for it in parameters).backward()
        optimizer.step()
    return {"model": shardkeep.Stages(*models), "optimizer": shardkeep.Stages(*optimizers)}


def whole_model_state():
    (optimizer,) = trained_stages(stage(LAYERS))["optimizer"].parts
    return optimizer.state_dict()["state"]


@pytest.mark.parametrize("one_optimizer", [False, True])
@pytest.mark.parametrize("keeps_names", [False, True])
def test_interleaved_stages_export_only_if_their_order_is_stored(
    keeps_names, one_optimizer, ranks, tmp_path
):
    def save(rank):
        models = [stage([name], keeps_names=keeps_names) for name in LAYERS[rank::2]]
        shardkeep.save(trained_stages(*models, one_optimizer=one_optimizer), tmp_path)

    ranks.run(2, save)
    if keeps_names:
        for rename in (None, {"model/": "net/"}):
            loaded = shardkeep.load(tmp_path, only="optimizer", rename=rename)
            assert_same(loaded["state"], whole_model_state())
    else:
        with pytest.raises(StateMismatchError, match=r"optimizer .* in which order .*`only=`"):
            shardkeep.export(tmp_path, tmp_path / "all.pt")
        assert shardkeep.load(tmp_path, only="model").keys() == stage(LAYERS).state_dict().keys()
    optimizer = torch.optim.SGD((model := stage(LAYERS, seed=1)).parameters())
    shardkeep.restore(tmp_path, {"model": model, "optimizer": optimizer})
    assert_same(optimizer.state_dict()["state"], whole_model_state())


def test_one_stage_on_each_rank_is_refused_unless_numbers_confirm_the_order(ranks, tmp_path):
    def save(rank):
        shardkeep.save(trained_stages(stage(LAYERS[rank::2])), tmp_path / "named")
        layers = nn.ModuleDict({str(i): nn.Linear(2, 2) for i in (rank, rank + 2)})
        shardkeep.save(trained_stages(layers), tmp_path / "apart")

    ranks.run(2, save)
    for name in ("named", "apart"):
        with pytest.raises(StateMismatchError, match="in which order"):
            shardkeep.load(tmp_path / name, only="optimizer")


def test_a_torch_file_may_have_moments_of_another_shape_than_their_parameter(tmp_path):
    class LowRank(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {})

        def step(self):
            for parameter in self.param_groups[0]["params"]:
                self.state[parameter]["exp_avg"] = torch.rand(1, len(parameter))

    first, second = (
        {"model": (model := nn.Linear(3, 4)), "optimizer": LowRank(model.parameters())}
        for _ in range(2)
    )
    first["optimizer"].step()
    torch.save({key: part.state_dict() for key, part in first.items()}, tmp_path / "a.pt")
    shardkeep.restore(tmp_path / "a.pt", second)
    assert_same(second["optimizer"].state_dict(), first["optimizer"].state_dict())


class Several:
    """Gives its optimizers' state in another order than it holds them."""

    def __init__(self, *optimizers):
        self.optimizers = list(optimizers)

    def state_dict(self):
        return {"all": [optimizer.state_dict() for optimizer in self.optimizers[::-1]]}

    def load_state_dict(self, state):
        for optimizer, own in zip(self.optimizers[::-1], state["all"], strict=True):
            optimizer.load_state_dict(own)


class Lookahead(torch.optim.Optimizer):
    """Like most wrappers, it never calls `Optimizer.__init__`."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.calls = inner, inner.param_groups, 0

    def step(self):
        self.calls += 1
        self.inner.step()

    def state_dict(self):
        return {**self.inner.state_dict(), "calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state.pop("calls")
        self.inner.load_state_dict(state)


def test_optimizers_inside_other_objects_are_sharded_and_named_like_any_other(ranks, tmp_path):
    def make(seed):
        job = layouts.FSDP2(seed)
        alike = [layouts.adamw(job.net.layers[key].parameters()) for key in "01"]
        wrapped = Lookahead(layouts.adamw(job.net.head.parameters()))
        job.backward(*layouts.batch(0))
        state = {"model": job.model, "several": Several(*alike), "wrapped": wrapped}
        return job, state, [*alike, wrapped]

    def whole(job, optimizers):
        states = [getattr(optimizer, "inner", optimizer).state for optimizer in optimizers]
        named = job.net.named_parameters()
        return {name: layouts.full(s[p]) for name, p in named for s in states if p in s}

    def save(rank):
        job, state, optimizers = make(0)
        for optimizer in optimizers:
            optimizer.step()
        shardkeep.save(state, tmp_path)
        return whole(job, optimizers)

    def restore(rank, had):
        job, state, optimizers = make(1)
        shardkeep.restore(tmp_path, state)
        assert_same(whole(job, optimizers), had)
        assert state["wrapped"].calls == 1
        for optimizer in optimizers:
            optimizer.step()

    ranks.run(3, restore, ranks.run(2, save)[0])


class AppState:
    """The wrapper of DCP's tutorial, which torchtitan's are like."""

    def __init__(self, job):
        self.parts = job.model, job.optimizer

    def state_dict(self):
        return dict(zip(("model", "optim"), get_state_dict(*self.parts), strict=True))

    def load_state_dict(self, state):
        dcp.state_dict.set_state_dict(
            *self.parts, model_state_dict=state["model"], optim_state_dict=state["optim"]
        )


def test_an_object_written_for_dcp_is_resharded(ranks, tmp_path):
    def save(rank):
        job = layouts.FSDP2()
        job.train(0)
        shardkeep.save({"app": AppState(job)}, tmp_path)
        return job.whole()

    def restore(rank, had):
        job = layouts.FSDP2(seed=1)
        shardkeep.restore(tmp_path, {"app": AppState(job)})
        assert_same(job.whole(), had)

    ranks.run(3, restore, ranks.run(2, save)[0])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("form", ["torch", "dcp by name", "dcp by number"])
def test_another_tools_optimizer_restores_into_sharded_layouts(form, ranks, tmp_path):
    plain, path = layouts.Single(), tmp_path / "theirs"
    plain.train(0)
    theirs = {key: part.state_dict() for key, part in plain.state.items()}
    if form == "dcp by name":
        theirs["optimizer"] = get_state_dict(plain.model, plain.optimizer)[1]
    torch.save(theirs, path) if form == "torch" else dcp.save(theirs, checkpoint_id=path)
    had = plain.whole()

    def restore(rank):
        kinds = [layouts.FSDP2, layouts.FSDP1, layouts.Zero]
        for layout in kinds + [layouts.Interleaved] * (form == "dcp by name"):
            job = layout(seed=1)
            shardkeep.restore(path, job.state)
            assert_same(job.whole(), had)

    ranks.run(2, restore)


def test_names_in_a_torch_file_are_used_unless_two_models_share_them(tmp_path):
    def make(seed, order):
        models = {"a": mlp(seed), "b": mlp(seed + 1)}
        named = [pair for key in order for pair in models[key].named_parameters()]
        return {**models, "optimizer": torch.optim.Adam(named)}

    first, second = make(0, "ab"), make(5, "ab")
    train(nn.Sequential(first["a"], first["b"]), first["optimizer"])
    torch.save({key: part.state_dict() for key, part in first.items()}, tmp_path / "two.pt")
    shardkeep.restore(tmp_path / "two.pt", second)
    assert_same(second["optimizer"].state_dict(), first["optimizer"].state_dict())

    first = job(parameters=nn.Module.named_parameters)
    second = job(1, parameters=lambda model: list(model.parameters())[::-1])
    train(*first.values())
    torch.save({key: part.state_dict() for key, part in first.items()}, tmp_path / "one.pt")
    shardkeep.restore(tmp_path / "one.pt", second)
    assert_same(moments(second), moments(first))


def test_an_optimizer_whose_parameters_are_bare_tensors_in_the_state_resumes(tmp_path):
    def make(order):
        state = {name: torch.zeros(2, requires_grad=True) for name in "xy"}
        return {"optimizer": torch.optim.Adam([state[name] for name in order]), **state}

    first, second = make("xy"), make("yx")
    (first["x"] + 2 * first["y"]).sum().backward()
    first["optimizer"].step()
    shardkeep.save(first, tmp_path)
    shardkeep.restore(tmp_path, second)
    for name in "xy":
        assert_same(second["optimizer"].state[second[name]], first["optimizer"].state[first[name]])


def with_tensor_rates(*rates):
    model = nn.Linear(2, 2)
    groups = [{"params": [p], "lr": lr} for p, lr in zip(model.parameters(), rates, strict=True)]
    return {"model": model, "optimizer": torch.optim.Adam(groups)}


def test_a_rate_that_is_a_tensor_stays_the_one_that_the_script_holds(tmp_path):
    saved, rate = torch.tensor(0.25), torch.tensor(1.0)
    shardkeep.save(with_tensor_rates(saved, saved), tmp_path)
    shardkeep.restore(tmp_path, state := with_tensor_rates(rate, rate))
    rate.mul_(0.5)
    assert [group["lr"].item() for group in state["optimizer"].param_groups] == [0.125, 0.125]


def test_groups_that_share_a_tensor_get_their_own_rates_if_those_differed(tmp_path):
    rate = torch.tensor(1.0)
    shardkeep.save(with_tensor_rates(torch.tensor(0.25), torch.tensor(0.5)), tmp_path)
    shardkeep.restore(tmp_path, state := with_tensor_rates(rate, rate))
    assert [group["lr"].item() for group in state["optimizer"].param_groups] == [0.25, 0.5]


class Sharpness(torch.optim.Optimizer):
    """Like the usual SAM, it shares its groups with an optimizer whose state it does not save."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = torch.optim.Adam(self.param_groups)
        self.param_groups = self.inner.param_groups

    def step(self):
        self.inner.step()

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.inner.param_groups = self.param_groups


class SharingState(Sharpness):
    load_state_dict = torch.optim.Optimizer.load_state_dict

    def __init__(self, parameters):
        super().__init__(parameters)
        self.state = self.inner.state


@pytest.mark.filterwarnings("ignore:.*(lr_scheduler.step|optimizer.step)")
@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        *((Lookahead, [key]) for key in ("outer", "inner")),
        *((Sharpness, keys) for keys in (["inner"], ["outer", "inner"], ["inner", "outer"])),
        (SharingState, ["outer"]),
    ],
)
def test_a_wrapper_and_the_optimizer_inside_still_share_their_groups_and_state(
    kind, keys, tmp_path
):
    def make():
        torch.manual_seed(0)
        model = nn.Linear(2, 2)
        outer = kind(
            torch.optim.Adam(model.parameters()) if kind is Lookahead else model.parameters()
        )
        parts = {"outer": outer, "inner": outer.inner}
        scheduler = torch.optim.lr_scheduler.ExponentialLR(outer, 0.5)
        return {"model": model, "scheduler": scheduler} | {key: parts[key] for key in keys}

    def train(state):
        for _ in range(3):
            state["model"].zero_grad()
            state["model"](torch.ones(2)).square().sum().backward()
            state["scheduler"].optimizer.step()
            state["scheduler"].step()
        return state["model"].state_dict()

    train(unbroken := make())
    shardkeep.save(unbroken, tmp_path)
    shardkeep.restore(tmp_path, resumed := make())
    assert_same(train(resumed), train(unbroken))


def test_a_save_warns_of_an_inner_optimizer_that_its_wrapper_leaves_out(tmp_path):
    model = nn.Linear(2, 2)
    outer = Sharpness(model.parameters())
    model(torch.ones(2)).sum().backward()
    outer.step()
    with pytest.warns(CheckpointWarning, match="outer wraps an optimizer of the class Adam"):
        shardkeep.save({"model": model, "outer": outer}, tmp_path)
