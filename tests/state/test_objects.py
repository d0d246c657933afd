"""Objects that hold a model and an optimizer, and optimizers that do more than the stock ones."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import shardkeep
from shardkeep import CheckpointError, CheckpointWarning, StateMismatchError
from tests.support import layouts
from tests.support.same import assert_same, by_key


class Trainer:
    def __init__(self, seed=0, wrap=lambda model: model, kind=torch.optim.Adam):
        torch.manual_seed(seed)
        vars(self).update({f"option{i}": i for i in range(70)})
        self.model = wrap(nn.Sequential(nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 40)))
        self.optimizer = kind(self.model.parameters())

    def train(self):
        self.model(torch.ones(40)).square().sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return self

    @property
    def parts(self):
        return {"model": self.model, "optimizer": self.optimizer}

    def state_dict(self):
        return {key: part.state_dict() for key, part in self.parts.items()}

    def load_state_dict(self, state):
        for key, part in self.parts.items():
            part.load_state_dict(state[key])


def test_an_optimizer_among_many_attributes_is_sharded_again(ranks, tmp_path):
    def run(rank):
        first, second = Trainer(0, fully_shard).train(), Trainer(1, fully_shard)
        shardkeep.save({"trainer": first}, tmp_path)
        shardkeep.restore(tmp_path, {"trainer": second})
        assert_same(*(layouts.full(one.train().state_dict()) for one in (second, first)))

    ranks.run(2, run)


@pytest.mark.host
def test_an_object_that_returns_its_parts_themselves_moves_between_wrappers(tmp_path):
    class Plainly(Trainer):
        def state_dict(self):
            return self.parts

        def load_state_dict(self, state):
            pass

    first, second = Plainly(0, nn.DataParallel).train(), Plainly(1)
    shardkeep.save({"trainer": first}, tmp_path)
    shardkeep.restore(tmp_path, {"trainer": second})
    assert_same(second.model.state_dict(), first.model.module.state_dict())
    assert_same(second.optimizer.state_dict(), first.optimizer.state_dict())


def test_a_lossy_cast_into_a_model_inside_an_object_warns(tmp_path):
    shardkeep.save({"trainer": Trainer()}, tmp_path)
    with pytest.warns(CheckpointWarning, match=r"trainer/model/0.weight \(torch.float32 to"):
        shardkeep.restore(tmp_path, {"trainer": Trainer(wrap=nn.Module.bfloat16)}, strict=False)


def test_a_model_on_a_flat_buffer_inside_an_object_stays_on_that_buffer(tmp_path):
    saved, trainer = Trainer(), Trainer(1)
    parameters = list(trainer.model.parameters())
    flat = nn.utils.parameters_to_vector(parameters).detach()
    nn.utils.vector_to_parameters(flat, parameters)
    shardkeep.save({"trainer": saved}, tmp_path)
    shardkeep.restore(tmp_path, {"trainer": trainer})
    assert_same(flat, nn.utils.parameters_to_vector(saved.model.parameters()).detach())


def test_an_object_may_decline_its_optimizers_state(tmp_path):
    class Declines(Trainer):
        def load_state_dict(self, state):
            self.model.load_state_dict(state["model"])

    fresh = Declines(1)
    shardkeep.save({"trainer": Trainer().train()}, tmp_path)
    shardkeep.restore(tmp_path, {"trainer": fresh})
    assert not fresh.optimizer.state
    before = copy.deepcopy(fresh.train().optimizer.state_dict())
    shardkeep.restore(tmp_path, {"trainer": fresh})
    assert_same(fresh.optimizer.state_dict(), before)


def test_an_optimizers_own_state_dict_and_hooks_have_the_effect_that_they_have_in_torch(tmp_path):
    class Packs(torch.optim.Adam):
        def __init__(self, parameters):
            super().__init__(parameters)
            self.register_load_state_dict_post_hook(Packs.forget)

        def forget(self):
            del self.state[self.param_groups[0]["params"][0]]

        def state_dict(self):
            numbered = super().state_dict()
            state = {
                number: {**entry, "exp_avg": entry["exp_avg"].bfloat16()}
                for number, entry in numbered["state"].items()
            }
            return {**numbered, "state": state}

    first, second, stock = (Trainer(seed, kind=Packs) for seed in range(3))
    stock.load_state_dict(first.train().state_dict())
    shardkeep.save(first.parts, tmp_path)
    shardkeep.restore(tmp_path, second.parts)
    assert_same(list(second.optimizer.state.values()), list(stock.optimizer.state.values()))


def test_sharded_state_in_a_list_is_sharded_again(ranks, tmp_path):
    class ListedAttempt(torch.optim.SGD):
        def step(self):
            for p in self.param_groups[0]["params"]:
                self.state[p].setdefault("sums", [torch.zeros_like(p)])[0].add_(p.grad)

    def sums(trainer):
        return [layouts.full(entry["sums"][0]) for entry in trainer.optimizer.state.values()]

    def run(rank):
        first, second = (Trainer(seed, fully_shard, ListedAttempt) for seed in range(2))
        shardkeep.save(first.train().parts, tmp_path)
        shardkeep.restore(tmp_path, second.parts)
        assert_same(sums(second.train()), sums(first.train()))

    ranks.run(2, run)


@pytest.mark.parametrize("whole", [False, True])
def test_two_parameters_on_one_memory_each_keep_their_optimizer_state(whole, tmp_path):
    def share(model):
        model[2].weight.data = model[0].weight.data
        return model

    first, second = Trainer(0, share).train(), Trainer(1, share)
    shardkeep.save({"trainer": first if whole else first.parts}, tmp_path)
    shardkeep.restore(tmp_path, {"trainer": second if whole else second.parts})
    for got in (second.state_dict(), shardkeep.load(tmp_path, only="trainer")):
        assert_same(by_key(got), by_key(first.state_dict()))


def test_empty_shards_of_one_flat_buffer_are_told_apart(ranks, tmp_path):
    def run(rank):
        flat, at, shards = torch.zeros(7), -7 * rank, {}
        for name, size in {"a": 2, "b": 3, "c": 5, "d": 4}.items():
            local = flat[max(at, 0) : max(at + size, 0)].requires_grad_()
            local.grad = torch.full_like(local, size)
            shards[name] = shardkeep.Sharded(local, (size,), (min(max(-at, 0), size),))
            at += size
        optimizer = torch.optim.SGD([shard.local for shard in shards.values()], momentum=0.5)
        optimizer.step()
        shardkeep.save({"model": shards, "optimizer": optimizer}, tmp_path)

    ranks.run(2, run)
    state = shardkeep.load(tmp_path, only="optimizer/state")
    momenta = [entry["momentum_buffer"].tolist() for entry in state.values()]
    assert momenta == [[size] * size for size in (2, 3, 5, 4)]


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_that_is_listed_twice_exports_as_in_torch(tmp_path):
    def twice(parameters):
        first, *others = parameters
        return torch.optim.Adam([first, *others, first])

    first, second = Trainer(0, kind=twice).train(), Trainer(1, kind=twice)
    shardkeep.save(first.parts, tmp_path)
    shardkeep.restore(tmp_path, second.parts)
    for got in (second.state_dict(), shardkeep.load(tmp_path)):
        assert_same(by_key(got), by_key(first.state_dict()))


@pytest.mark.parametrize("alone", [False, True])
def test_a_parameter_that_only_an_optimizer_holds_is_a_warning(alone, tmp_path):
    def more(parameters):
        return torch.optim.Adam([nn.Parameter(torch.ones(3)), *([] if alone else parameters)])

    state = Trainer(kind=more).parts
    for call in (
        lambda: shardkeep.save(state, tmp_path),
        lambda: shardkeep.restore(tmp_path, state),
    ):
        with pytest.warns(CheckpointWarning, match=r"optimizer steps .* number 0 of shape \(3,\)"):
            call()


def test_none_where_the_state_has_an_object_is_a_mismatch_and_changes_nothing(tmp_path):
    state = {"x": torch.zeros(1), "scheduler": layouts.Single().scheduler}
    shardkeep.save({"x": torch.ones(1), "scheduler": None}, tmp_path)
    with pytest.raises(StateMismatchError, match="scheduler is a plain value"):
        shardkeep.restore(tmp_path, state)
    assert state["x"].item() == 0


def test_an_error_in_load_state_dict_names_the_entry(tmp_path):
    shardkeep.save({"scaler": {"scale": 3.0}}, tmp_path)
    with pytest.raises(CheckpointError, match=r"of scaler raised KeyError.*\n.*undefined"):
        shardkeep.restore(tmp_path, {"scaler": torch.amp.GradScaler("cpu")})
