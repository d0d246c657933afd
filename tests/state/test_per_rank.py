"""State that is each rank's own, at another world size."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import shardkeep
from harness import needs
from shardkeep import RNG, CheckpointError, PerRank, StateMismatchError, UsageError
from shardkeep.state import handlers
from tests.support.same import assert_same, warned


class Counter:
    def __init__(self, count):
        self.count = torch.tensor(count)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@pytest.fixture(params=["checkpoint", "export"])
def source_of(request, tmp_path):
    def source(path):
        if request.param == "checkpoint":
            return path
        shardkeep.export(path, tmp_path / "file.pt")
        return tmp_path / "file.pt"

    return source


def test_without_reshard_another_world_size_is_a_mismatch(source_of, ranks, tmp_path):
    def make(n):
        return {"w": torch.full((2,), float(n > 5)), "own": PerRank(Counter(n))}

    ranks.run(2, lambda rank: shardkeep.save(make(rank), tmp_path / "saved") and None)
    source = source_of(tmp_path / "saved")

    def resume(rank):
        state = make(9)
        with pytest.raises(StateMismatchError, match=r"own is each .* 2 ranks.* 3 here.*reshard="):
            shardkeep.restore(source, state)
        assert state["w"].tolist() == [1, 1]
        with warned():
            assert shardkeep.restore(source, state, strict=False).mismatched == ("own",)
        return state["w"].tolist(), int(state["own"].value.count)

    assert ranks.run(3, resume) == [([0, 0], 9)] * 3


def test_per_rank_state_is_a_mismatch_for_a_state_that_does_not_wrap_it(ranks, tmp_path):
    ranks.run(2, lambda rank: shardkeep.save({"own": PerRank(rank)}, tmp_path) and None)
    with pytest.raises(StateMismatchError, match="own is each rank's own"):
        shardkeep.restore(tmp_path, {"own": None})


@pytest.mark.parametrize("after", [1, 3])
def test_reshard_gives_each_rank_what_it_returns(after, source_of, ranks, tmp_path):
    def dealt(saved, rank, world_size):
        return [item for items in saved for item in items][rank::world_size]

    def make(rank):
        layer = nn.Linear(1, 1, bias=False)
        nn.init.constant_(layer.weight, rank)
        return {
            "files": PerRank([2 * rank, 2 * rank + 1], reshard=dealt),
            "counter": PerRank(
                Counter(rank + 1), lambda saved, *_: {"count": sum(it["count"] for it in saved)}
            ),
            "mixed": PerRank(
                {"t": torch.full((2,), rank), "n": rank, "layer": layer},
                lambda saved, rank, _: saved[1 - rank % 2],
            ),
            "reset": PerRank(rank, reshard="reset"),
        }

    ranks.run(2, lambda rank: shardkeep.save(make(rank), tmp_path / "saved") and None)
    source = source_of(tmp_path / "saved")

    def resume(rank):
        state = make(9)
        files, mixed, tensor = state["files"].value, state["mixed"].value, state["mixed"].value["t"]
        shardkeep.restore(source, state)
        assert files == [0, 1, 2, 3][rank::after]
        assert (int(state["counter"].value.count), state["reset"].value) == (3, 9)
        return tensor.tolist(), mixed["n"], mixed["layer"].weight.item()

    assert ranks.run(after, resume) == [([n, n], n, n) for n in (1, 0, 1)[:after]]


def test_reshard_serves_values_that_were_saved_unwrapped_and_is_not_called_at_one_size(
    ranks, tmp_path
):
    def run(rank):
        shardkeep.save({"seen": 10 + rank}, tmp_path)
        shardkeep.restore(tmp_path, state := {"seen": PerRank(0, reshard=lambda *_: 1 / 0)})
        return state["seen"].value

    assert ranks.run(2, run) == [10, 11]
    shardkeep.restore(tmp_path, state := {"seen": PerRank(0, lambda saved, *_: sum(saved))})
    assert state["seen"].value == 21


def test_a_reshard_that_fails_changes_nothing(ranks, tmp_path):
    ranks.run(2, lambda rank: shardkeep.save({"n": 1, "t": PerRank(torch.ones(2))}, tmp_path).step)
    for reshard, message in [
        (lambda *_: 1 / 0, "`reshard` of t raised ZeroDivisionError"),
        (lambda saved, *_: torch.cat(saved), r"must return a tensor of shape \(2,\) for t"),
    ]:
        state = {"n": 0, "t": PerRank(torch.zeros(2), reshard)}
        with pytest.raises(CheckpointError, match=message):
            shardkeep.restore(tmp_path, state)
        assert (state["n"], state["t"].value.tolist()) == (0, [0, 0])
    with pytest.raises(UsageError, match="`reshard` must be"):
        PerRank(0, reshard="keep")


def test_a_handler_may_reshard_or_refuse_with_its_own_remedy(monkeypatch, ranks, tmp_path):
    def reshard(counter, saved, rank, world_size):
        if counter.count < 0:
            raise StateMismatchError("Use the same batch size.")
        return {"count": sum(it["count"] for it in saved)}

    handler, stock = handlers.Handler(is_per_rank=True, reshard=reshard), handlers.of
    monkeypatch.setattr(handlers, "of", lambda it: handler if type(it) is Counter else stock(it))
    ranks.run(2, lambda rank: shardkeep.save({"counter": Counter(rank + 1)}, tmp_path).step)
    for counter, entry in [(it := Counter(0), it), (it := Counter(0), PerRank(it))]:
        shardkeep.restore(tmp_path, {"counter": entry})
        assert counter.count == 3
    with pytest.raises(StateMismatchError, match=r"changed\. Use the same batch size\."):
        shardkeep.restore(tmp_path, {"counter": Counter(-1)})


@pytest.mark.host
def test_an_unwrapped_stateful_loader_is_a_mismatch_at_another_world_size(ranks, tmp_path):
    kind = needs.module("torchdata.stateful_dataloader").StatefulDataLoader

    def make():
        return {"loader": kind(range(8), 2, generator=torch.Generator().manual_seed(0))}

    ranks.run(2, lambda rank: shardkeep.save(make(), tmp_path).step)
    with pytest.raises(StateMismatchError, match="loader is each rank's own"):
        shardkeep.restore(tmp_path, make())


def seed_all(seed):
    for seed_one in (random.seed, np.random.seed, torch.manual_seed):
        seed_one(seed)


def draw(count=50):
    on_host = torch.rand(count, dtype=torch.float64, device="cpu").tolist()
    return [random.random() for _ in range(count)], np.random.rand(count).tolist(), on_host


def run_and_save(ranks, size, seed_of, path):
    """Each rank's draws before the save, and those that it would have made after it."""

    def run(rank):
        seed_all(seed_of(rank))
        before = draw()
        shardkeep.save({"rng": RNG()}, path)
        return before, draw()

    return ranks.run(size, run)


def resume_and_draw(ranks, size, seed_of, source):
    def run(rank):
        seed_all(seed_of(rank))
        shardkeep.restore(source, {"rng": RNG()})
        return draw()

    return ranks.run(size, run)


@pytest.mark.parametrize("after", [1, 3])
def test_generators_that_differed_start_new_streams(after, source_of, ranks, tmp_path):
    saved = run_and_save(ranks, 2, lambda rank: rank, tmp_path / "saved")
    source = source_of(tmp_path / "saved")
    resumed = resume_and_draw(ranks, after, lambda rank: rank, source)
    for generator in range(3):
        draws = [x for it in [*resumed, *(before for before, _ in saved)] for x in it[generator]]
        assert len(set(draws)) == len(draws)
    assert resume_and_draw(ranks, after, lambda rank: 77 + rank, source) == resumed

    run_and_save(ranks, 2, lambda rank: rank + 2, tmp_path / "other")
    assert resume_and_draw(ranks, after, lambda rank: rank, tmp_path / "other")[0] != resumed[0]


def test_a_generator_that_was_equal_on_all_ranks_is_restored(ranks, tmp_path):
    def run(rank):
        seed_all(0)
        random.seed(rank)
        draw()
        shardkeep.save({"rng": RNG()}, tmp_path)
        return draw()

    wanted = ranks.run(2, run)[0]
    resumed = resume_and_draw(ranks, 3, lambda rank: 5, tmp_path)
    assert_same([it[1:] for it in resumed], [wanted[1:]] * 3)
    assert resumed[0][0] != wanted[0]


@pytest.mark.parametrize("alike", [1, 2, 3])
def test_ranks_share_a_stream_exactly_if_they_are_seeded_alike(alike, ranks, tmp_path):
    saved = run_and_save(ranks, 3, lambda rank: rank // alike, tmp_path)
    a, b, c, d = resume_and_draw(ranks, 4, lambda rank: rank // 2, tmp_path)
    assert a == b and c == d
    for generator in range(3):
        used = {x for before, _ in saved for x in before[generator]}
        assert len({*a[generator], *c[generator]} - used) == 100


def test_one_process_hands_its_stream_to_the_ranks_that_are_seeded_as_rank_0(ranks, tmp_path):
    ((before, wanted),) = run_and_save(ranks, 1, lambda rank: 2, tmp_path)
    first, second, third = resume_and_draw(ranks, 3, lambda rank: rank // 2 * 2, tmp_path)
    assert first == second == wanted and third not in (before, wanted)


def test_a_devices_generator_starts_a_new_stream(ranks, tmp_path):
    if not torch.ones(1).is_cuda:
        pytest.skip("needs a GPU")

    def run(rank):
        torch.manual_seed(rank)
        shardkeep.save({"rng": RNG(), "w": torch.ones(1)}, tmp_path)
        return torch.cuda.get_rng_state().tolist()

    def resume(rank):
        torch.manual_seed(rank)
        shardkeep.restore(tmp_path, {"rng": RNG(), "w": torch.ones(1)})
        return torch.cuda.get_rng_state().tolist()

    states = ranks.run(2, run) + ranks.run(3, resume)
    assert len(set(map(tuple, states))) == 5
