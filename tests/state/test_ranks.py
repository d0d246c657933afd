"""Nothing is assumed equal across ranks."""

import random
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

import shardkeep
from harness import needs
from shardkeep import CheckpointWarning, PerRank, StateMismatchError, UnsupportedStateError
from tests.support import layouts
from tests.support.same import assert_same, warned


def test_each_rank_gets_its_own_back_and_another_world_size_gets_the_lowest(ranks, tmp_path):
    def make(rank):
        norm = nn.BatchNorm1d(2)
        norm(torch.eye(2) + rank)
        return {
            "number": rank,
            "nested": {"same": 1, "order": torch.arange(4).roll(rank)},
            "ragged": [torch.ones(rank + 1)] * (rank + 1),
            "array": np.full(3, rank),
            "norm": norm,
        }

    def plain(state):
        return {**state, "norm": state["norm"].state_dict()}

    def run(rank):
        shardkeep.save(make(rank), tmp_path)
        state = {**make(7), "ragged": None}
        shardkeep.restore(tmp_path, state)
        assert_same(plain(state), plain(make(rank)))

    ranks.run(3, run)
    state = {**make(7), "ragged": None}
    with pytest.raises(StateMismatchError, match=r"differed in number, .*array\. .*PerRank"):
        shardkeep.restore(tmp_path, state)
    with warned() as messages:
        shardkeep.restore(tmp_path, state, strict=False)
    assert_same(plain(state), plain(make(0)))
    (message,) = messages
    assert "differed in number, nested/order" in message and "lowest rank" in message


def test_a_value_that_begins_to_differ_at_a_later_save_is_noticed(ranks, tmp_path):
    def run(rank):
        state = {"x": torch.zeros(5000)}
        with shardkeep.Checkpointer(tmp_path) as checkpointer:
            checkpointer.save(0, state)
            state["x"][-1] = rank
            checkpointer.save(1, state)
            state["x"].fill_(9)
            checkpointer.resume(state)
        return state["x"].sum().item()

    assert ranks.run(2, run) == [0, 1]


def test_containers_of_different_kinds_warn_at_another_world_size(ranks, tmp_path):
    def run(rank):
        shardkeep.save({"seen": dict.fromkeys(range(2000 * rank), 1)}, tmp_path)

    ranks.run(2, run)
    with pytest.warns(CheckpointWarning, match="differed in seen"):
        assert shardkeep.load(tmp_path) == {"seen": {}}


def test_a_parameter_that_differs_warns_and_resumes_only_at_its_own_world_size(ranks, tmp_path):
    def run(rank):
        with warned() as messages:
            shardkeep.save({"model": layouts.Net(seed=rank)}, tmp_path)
        model = layouts.Net(seed=9)
        shardkeep.restore(tmp_path, {"model": model})
        assert_same(model.state_dict(), layouts.Net(seed=rank).state_dict())
        return messages

    assert "shardkeep.Sharded" in ranks.run(2, run)[0][0]
    for read in (shardkeep.load, lambda path: shardkeep.restore(path, {"model": layouts.Net()})):
        with pytest.raises(StateMismatchError, match=r"model/embed\.weight differed between the 2"):
            read(tmp_path)


def test_random_generators_give_each_rank_the_same_draws_again(ranks, tmp_path):
    class Draws:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            draw()

    def draw():
        return random.gauss(0, 1), np.random.normal(), torch.randn(1).item()

    def run(rank):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(rank)
        draw()
        state = {"rng": shardkeep.RNG(), "later": Draws()}
        shardkeep.save(state, tmp_path)
        first = draw()
        shardkeep.restore(tmp_path, state)
        assert draw() == first
        return first

    assert all(len(set(draws)) == 2 for draws in zip(*ranks.run(2, run), strict=True))


def loader(rank, size, **options):
    kind = needs.module("torchdata.stateful_dataloader").StatefulDataLoader
    sampler = torch.utils.data.DistributedSampler(range(48), size, rank)
    return kind(range(48), 2, sampler=sampler, generator=torch.Generator(), **options)


@pytest.mark.host
@pytest.mark.parametrize(("before", "after"), [(2, 2), (2, 4), (4, 2)])
def test_a_loader_resumes_at_its_world_size_and_may_be_reset_at_another(
    before, after, ranks, tmp_path
):
    needs.module("torchdata")

    def save(rank):
        data = loader(rank, before)
        data.sampler.set_epoch(1)
        batches = iter(data)
        next(batches)
        shardkeep.save({"model": layouts.Net(), "loader": PerRank(data)}, tmp_path)
        return list(batches)

    def resume(rank):
        model, data, untouched = layouts.Net(seed=1), loader(rank, after), loader(rank, after)
        shardkeep.restore(tmp_path, {"model": model, "loader": PerRank(data, reshard="reset")})
        assert_same(model.state_dict(), layouts.Net().state_dict())
        for each in (data, untouched):
            each.sampler.set_epoch(1)
        return list(data), list(untouched)

    rest = ranks.run(before, save)
    for rank, (batches, epoch) in enumerate(ranks.run(after, resume)):
        assert_same(batches, rest[rank] if before == after else epoch)


@pytest.mark.host
@pytest.mark.parametrize("workers", [0, 1])
def test_a_shuffling_loader_resumes_and_may_be_saved_again_before_it_runs(workers, tmp_path):
    kind = needs.module("torchdata.stateful_dataloader").StatefulDataLoader

    def make(seed):
        generator = torch.Generator().manual_seed(seed)
        data = kind(range(12), 2, shuffle=True, generator=generator, num_workers=workers)
        return data, {"loader": PerRank(data), "rng": shardkeep.RNG()}

    (first, state), (_, between), (last, resumed) = make(0), make(1), make(2)
    batches = iter(first)
    next(batches)
    shardkeep.save(state, tmp_path / "one")
    wanted = [*batches, torch.rand(1)]
    shardkeep.restore(tmp_path / "one", between)
    shardkeep.save(between, tmp_path / "two")
    shardkeep.restore(tmp_path / "two", resumed)
    assert_same([*last, torch.rand(1)], wanted)


def test_per_rank_values_may_differ_in_kind_and_export_as_a_list(ranks, tmp_path):
    own = [None, {"at": torch.arange(3)}, torch.ones(2)]

    def run(rank):
        shardkeep.save({"own": PerRank(own[rank])}, tmp_path)
        state = {"own": PerRank(None)}
        shardkeep.restore(tmp_path, state)
        return state["own"].value

    assert_same(ranks.run(3, run), own)
    assert_same(shardkeep.load(tmp_path), {"own": own})


@pytest.mark.parametrize("kind", [dict, OrderedDict])
def test_a_per_rank_dict_keeps_each_ranks_order(kind, ranks, tmp_path):
    def run(rank):
        cache = kind((key, torch.ones(1)) for key in ("ab", "ba")[rank])
        shardkeep.save({"cache": PerRank(cache)}, tmp_path)
        state = {"cache": PerRank(None)}
        shardkeep.restore(tmp_path, state)
        return "".join(state["cache"].value)

    assert ranks.run(2, run) == ["ab", "ba"]


@pytest.mark.parametrize("name", ["FSDP2", "Zero", "FSDP1", "ByHand"])
@pytest.mark.parametrize("keys", [["optimizer"], ["model", "optimizer", "scheduler"]])
def test_per_rank_around_sharded_state_keeps_each_ranks_shard(name, keys, ranks, tmp_path):
    def run(rank):
        def own(job):
            return {key: PerRank(part) if key in keys else part for key, part in job.state.items()}

        first, second = getattr(layouts, name)(), getattr(layouts, name)(seed=1)
        first.train(0)
        if name == "FSDP1" and "model" in keys:
            with pytest.raises(UnsupportedStateError, match="FSDP1 parameter inside PerRank"):
                shardkeep.save(own(first), tmp_path)
            return
        shardkeep.save(own(first), tmp_path)
        shardkeep.restore(tmp_path, own(second))
        first.train(1)
        second.train(1)
        assert_same(second.whole(), first.whole())

    ranks.run(3, run)


def test_what_one_rank_cannot_store_is_refused_on_all(ranks, tmp_path):
    def run(rank):
        with pytest.raises(UnsupportedStateError, match="log/file is a object"):
            shardkeep.save({"log": {"file": object() if rank else None}}, tmp_path)
        with pytest.raises(StateMismatchError, match="x is a plain value on rank 0 but a tensor"):
            shardkeep.save({"x": torch.ones(1) if rank else 1}, tmp_path)

    ranks.run(2, run)
    assert not list(tmp_path.iterdir())


def test_a_mismatch_on_one_rank_changes_nothing_on_any(ranks, tmp_path):
    def run(rank):
        state = {"x": torch.zeros(2), "y": torch.zeros(2 + rank)}
        with pytest.raises(StateMismatchError, match=r"y has shape \(2,\)"):
            shardkeep.restore(tmp_path, state)
        return state["x"].tolist()

    shardkeep.save({"x": torch.ones(2), "y": torch.ones(2)}, tmp_path)
    assert ranks.run(2, run) == [[0, 0]] * 2


def test_each_rank_gets_its_own_entries_of_an_objects_dict_but_layers_move(ranks, tmp_path):
    class Holder:
        def __init__(self, files, layer):
            self.files, self.layers = files, nn.ModuleDict({str(layer): nn.Linear(1, 1)})
            self.layers[str(layer)].bias.data.fill_(layer)

        def state_dict(self):
            return {"files": self.files, "layers": self.layers.state_dict()}

        def load_state_dict(self, state):
            self.files = state["files"]
            self.layers.load_state_dict(state["layers"])

    def run(rank):
        shardkeep.save({"holder": Holder({1 - rank: torch.tensor(rank)}, rank)}, tmp_path)
        holder = Holder({rank: torch.tensor(9)}, 1 - rank)
        (layer,) = holder.layers.values()
        layer.bias.data.fill_(9)
        shardkeep.restore(tmp_path, {"holder": holder})
        return holder.files, layer.bias.item()

    assert ranks.run(2, run) == [({1: 0}, 1), ({0: 1}, 0)]


def test_an_export_gives_each_rank_its_own_back_at_the_same_world_size(ranks, tmp_path):
    def make(n):
        return {"n": PerRank(n), "list": PerRank([n]), "rng": PerRank(shardkeep.RNG())}

    def draw():
        return random.random(), np.random.rand(), torch.rand(1).item()

    def save(rank):
        torch.manual_seed(rank)
        shardkeep.save(make(rank), tmp_path / "saved")
        return rank, [rank], draw()

    def restore(rank):
        state = make(9)
        shardkeep.restore(tmp_path / "file.pt", state)
        return state["n"].value, state["list"].value, draw()

    saved = ranks.run(2, save)
    shardkeep.export(tmp_path / "saved", tmp_path / "file.pt")
    assert ranks.run(2, restore) == saved
    with pytest.raises(StateMismatchError, match=r"n is each rank's own, from 2 .*1 more: list\)"):
        restore(0)


def test_a_list_that_was_saved_without_per_rank_is_not_taken_for_a_list_by_rank(tmp_path):
    shardkeep.save({"losses": [0.5]}, tmp_path)
    state = {"losses": PerRank([])}
    shardkeep.restore(tmp_path, state)
    assert state["losses"].value == [0.5]
