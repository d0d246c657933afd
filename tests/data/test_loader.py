"""`ElasticDataLoader`, against torch's own loader and against the run that never stopped."""

import collections
import dataclasses
import itertools
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import shardkeep
from shardkeep import ElasticDataLoader, StateMismatchError, UsageError
from shardkeep.data.empty_batch import empty_batch
from tests.support.same import assert_same

pytestmark = [pytest.mark.host, pytest.mark.filterwarnings("ignore:This DataLoader will create")]

WORKERS = {
    "no workers": {},
    "workers": {"num_workers": 2, "multiprocessing_context": "fork"},
    "persistent": {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"},
}


def shuffled(length=10, **options):
    return ElasticDataLoader(range(length), **{"global_batch_size": 4, "shuffle": True} | options)


def lists(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("length", [8, 10])
def test_in_one_process_it_gives_what_torchs_loader_gives(length, drop_last):
    ours = ElasticDataLoader(range(length), global_batch_size=4, drop_last=drop_last)
    stock = DataLoader(range(length), batch_size=4, drop_last=drop_last)
    assert isinstance(ours, DataLoader) and len(ours) == len(stock)
    assert lists(ours) == lists(ours) == lists(stock) and ours.epoch == 2


def test_global_batches_stay_the_same_through_other_world_sizes_and_workers(ranks, tmp_path):
    def life(rank, steps, workers):
        loader = shuffled(16, global_batch_size=5, **workers)
        with shardkeep.Checkpointer(tmp_path) as checkpointer:
            resumed = checkpointer.resume(state := {"loader": loader})
            endless = itertools.chain.from_iterable(itertools.repeat(loader))
            batches = lists(itertools.islice(endless, steps))
            checkpointer.save((resumed.step if resumed else 0) + steps, state)
        return batches

    seen = []
    lives = (2, 2, "workers"), (3, 2, "no workers"), (1, 1, "workers"), (3, 7, "persistent")
    for size, steps, workers in lives:
        for shares in zip(*ranks.run(size, life, steps, WORKERS[workers]), strict=True):
            assert max(map(len, shares)) - min(map(len, shares)) <= 1
            seen.append(sorted(itertools.chain(*shares)))
    unbroken = shuffled(16, global_batch_size=5)
    assert seen == [sorted(batch) for _ in range(3) for batch in lists(unbroken)]
    for first in (0, 4, 8):
        assert sorted(itertools.chain(*seen[first : first + 4])) == list(range(16))
    assert shardkeep.load(tmp_path)["loader"]["offset"] == 16  # One value, and no list by rank.


def test_weighted_losses_give_the_global_batchs_gradient_on_uneven_and_empty_shares(ranks):
    inputs = torch.randn(11, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def train(rank):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 1).double()
        if rank is None:
            wrapped, loader = model, DataLoader(TensorDataset(inputs), batch_size=5)
        else:
            wrapped = torch.nn.parallel.DistributedDataParallel(model)
            loader = ElasticDataLoader(TensorDataset(inputs), global_batch_size=5)
        optimizer, sizes = torch.optim.SGD(model.parameters(), lr=0.1), []
        for (batch,) in loader:
            losses = wrapped(batch).square()
            (losses.mean() if rank is None else losses.sum() * loader.sample_weight).backward()
            optimizer.step()
            optimizer.zero_grad()
            sizes.append(len(batch))
        return sizes, model.state_dict()

    sizes, weights = zip(*ranks.run(3, train), strict=True)
    assert sizes == ([2, 2, 1], [2, 2, 0], [1, 1, 0])
    torch.testing.assert_close(list(weights), [train(None)[1]] * 3, rtol=0, atol=1e-12)


def test_ranks_outside_each_others_data_parallel_group_get_the_same_samples(ranks):
    def read(rank):
        mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        with pytest.raises(UsageError, match="get_group"):
            shuffled(process_group=mesh["dp"])
        with pytest.raises(UsageError, match="some of the 4 ranks without a sample"):
            shuffled(global_batch_size=3)
        return sum(lists(shuffled(process_group=mesh["dp"].get_group())), [])  # noqa: RUF017

    first, its_peer, second, other_peer = ranks.run(4, read)
    assert (first, second) == (its_peer, other_peer) and sorted(first + second) == list(range(10))


class Noisy:
    """Draws from each global generator, as random transforms do."""

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()), random.random(), np.random.rand()])


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("counter", ["the loader's", "the program's"])
def test_a_resume_from_any_step_repeats_the_unbroken_runs_batches_and_draws(
    tmp_path, workers, counter
):
    def train(root, step):
        loader = ElasticDataLoader(Noisy(), global_batch_size=4, shuffle=True, **WORKERS[workers])
        state = {"loader": loader, "rng": shardkeep.RNG(), "epoch": 0, "events": []}
        if step:
            shardkeep.restore(tmp_path / "0", state, step=step)
        with shardkeep.Checkpointer(root) as checkpointer:
            for epoch in range(loader.epoch if counter == "the loader's" else state["epoch"], 2):
                state["epoch"] = epoch
                if counter == "the program's":
                    loader.set_epoch(epoch)
                for batch in loader:
                    state["events"].append([*batch.flatten().tolist(), torch.rand(()).item()])
                    checkpointer.save(step := step + 1, state)
                state["events"].append(f"end of epoch {epoch}")
        return state["events"]

    unbroken = train(tmp_path / "0", 0)
    draws = [it for event in unbroken if type(event) is list for it in event if it % 1]
    assert len(unbroken) == 8 and len(set(draws)) == len(draws) == 66
    for step in (1, 3, 4, 6):  # 3 and 6 are the epochs' last batches.
        assert train(tmp_path / str(step), step) == unbroken


@pytest.mark.parametrize("workers", WORKERS)
def test_every_iterator_goes_on_from_the_last_batch_that_was_given(workers):
    reference, loader = shuffled(18), shuffled(18, **WORKERS[workers])
    expected = lists(reference) + lists(reference)
    given = [next(iter(loader))]
    start, one, other = loader.state_dict(), iter(loader), iter(loader)
    given += [next(one), next(other), next(one), *other]
    assert next(other, None) is None and loader.epoch == 1
    assert lists([*given, next(one)]) == expected[:6]
    loader.load_state_dict(start)  # A rollback inside the loop.
    assert lists(one) == expected[1:5]


def test_the_loop_after_one_that_was_left_on_the_last_batch_is_the_next_epoch():
    reference, loader = shuffled(), shuffled()
    assert lists(itertools.islice(loader, 3)) == lists(reference) and loader.epoch == 0
    held = iter(loader)
    assert lists(itertools.islice(held, 3)) == lists(reference)
    assert lists(loader) == lists(reference) and loader.epoch == 3


@pytest.mark.parametrize("workers", WORKERS)
def test_a_batch_that_fails_is_not_skipped(tmp_path, workers):
    class Flaky(list):
        def __getitem__(self, index):
            if index == 5 and not (tmp_path / "repaired").exists():
                raise OSError("unreadable")
            return index

    batches = iter(ElasticDataLoader(Flaky(range(10)), global_batch_size=4, **WORKERS[workers]))
    next(batches)
    with pytest.raises(OSError, match="unreadable"):
        next(batches)
    (tmp_path / "repaired").touch()
    assert lists(batches) == [[4, 5, 6, 7], [8, 9]]


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"length": 11}, "dataset_length"),
        ({"global_batch_size": 5}, "global_batch_size"),
        ({"seed": 1}, "seed"),
        ({"shuffle": False}, "shuffle"),
        ({"drop_last": True}, "drop_last"),
    ],
)
def test_other_settings_are_a_mismatch_before_anything_changes(tmp_path, change, name):
    saved, loader, weights = shuffled(), shuffled(**change), torch.zeros(2)
    next(iter(saved))
    shardkeep.save({"weights": torch.ones(2), "loader": saved}, tmp_path)
    state = {"weights": weights, "loader": loader}
    with pytest.raises(StateMismatchError, match=f"loader/{name} is .* here. Nothing was changed"):
        shardkeep.restore(tmp_path, state)
    assert not weights.any()
    with pytest.warns(shardkeep.CheckpointWarning):
        assert shardkeep.restore(tmp_path, state, strict=False).mismatched == (f"loader/{name}",)
    with pytest.raises(StateMismatchError, match=name):
        loader.load_state_dict(saved.state_dict())
    assert weights.all() and lists(loader) == lists(shuffled(**change))


def test_skipping_the_batch_size_goes_on_from_the_same_sample(tmp_path):
    saved, loader = shuffled(), shuffled(global_batch_size=5)
    next(iter(saved))
    shardkeep.save({"loader": saved}, tmp_path)
    shardkeep.restore(tmp_path, {"loader": loader}, skip=["loader/global_batch_size"])
    order = [index for batch in lists(shuffled()) for index in batch]
    assert lists(loader) == [order[4:9], order[9:]]

    loader = shuffled(11)
    shardkeep.restore(tmp_path, {"loader": loader}, skip=["loader"])
    assert lists(loader) == lists(shuffled(11))


def test_another_loaders_state_is_a_mismatch(tmp_path):
    shardkeep.save({"loader": {"yielded": 3}}, tmp_path)
    with pytest.raises(StateMismatchError, match="Nothing was changed"):
        shardkeep.restore(tmp_path, {"loader": shuffled()})
    with pytest.raises(StateMismatchError, match="not the state of an ElasticDataLoader"):
        shuffled().load_state_dict({"yielded": 3})


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(10))

    def __len__(self):
        return 10


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (range(9), {"batch_size": 2}, "Pass `global_batch_size`"),
        (range(9), {"sampler": range(9)}, "no `sampler`"),
        (range(9), {"batch_sampler": [[0]]}, "no `batch_sampler`"),
        (range(9), {"generator": torch.Generator()}, "Pass `seed`"),
        (range(9), {"in_order": False}, "in_order"),
        (range(9), {"global_batch_size": 0}, "global_batch_size"),
        (range(9), {"global_batch_size": 2.0}, "global_batch_size"),
        (range(9), {"seed": None}, "`seed` must be an int"),
        (range(3), {"drop_last": True}, "3 samples make no batch of 4"),
        ([], {}, "0 samples"),
        (Stream(), {}, "StatefulDataLoader"),
        (iter(range(9)), {}, "map-style"),
    ],
)
def test_what_would_lose_the_position_is_refused(dataset, options, message):
    with pytest.raises(UsageError, match=message):
        ElasticDataLoader(dataset, **{"global_batch_size": 4} | options)


def test_what_would_repeat_or_drop_samples_later_is_refused(monkeypatch):
    loader = ElasticDataLoader(samples := [1, 2], global_batch_size=2)
    list(loader)
    with pytest.raises(UsageError, match=r"range\(loader.epoch, epochs\)"):
        loader.set_epoch(0)
    with pytest.raises(UsageError, match="Loop over the loader itself"):
        list(DataLoader(samples, batch_sampler=loader.batch_sampler))
    samples.append(3)
    with pytest.raises(UsageError, match="had 2 samples"):
        iter(loader)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UsageError, match="init_process_group"):
        shuffled()


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Packed:
    tokens: torch.Tensor
    bounds: np.ndarray


def test_an_empty_batch_is_what_the_collate_function_would_make_of_no_samples():
    def batch_of(count):
        return {
            "images": torch.ones(count, 1, 3),
            "time first": torch.ones(5, count, dtype=torch.int32),
            "nested": [Pair(torch.ones(count), ("name",) * count), torch.tensor(2.0), None, "text"],
            "packed": Packed(torch.ones(1, 7 * count), np.arange(count + 1) * 7),
        }

    made, expected = empty_batch(batch_of(1), batch_of(2), None), batch_of(0)
    assert_same(vars(made.pop("packed")), vars(expected.pop("packed")))
    assert_same(made, expected)


def test_a_batch_of_another_class_is_left_to_the_collate_function():
    assert empty_batch({0}, {0}, set) == set()
    with pytest.raises(UsageError, match=r"holds a set\. .*drop_last=True"):
        empty_batch({0}, {0}, lambda samples: {samples[0]})


@pytest.mark.parametrize("stop", [2, 3, 6])
def test_a_save_after_a_break_keeps_the_code_for_the_end_of_the_epoch(stop, tmp_path):
    def train(root, stop):
        state = {"loader": (loader := shuffled()), "events": [], "step": 0}
        with shardkeep.Checkpointer(root) as checkpointer:
            checkpointer.resume(state)
            for epoch in range(loader.epoch, 3):
                for batch in loader:
                    state["events"].append(batch.tolist())
                    state["step"] += 1
                    if state["step"] == stop:
                        break
                else:
                    state["events"].append(f"end of epoch {epoch}")
                    continue
                break
            checkpointer.save(state["step"], state)
        return state["events"]

    train(tmp_path / "stopped", stop)
    assert train(tmp_path / "stopped", None) == train(tmp_path / "unbroken", None)


@pytest.mark.parametrize(
    ("change", "name"),
    [({"length": 15}, "dataset_length"), ({"seed": 1}, "seed"), ({"shuffle": False}, "shuffle")],
)
def test_a_position_is_not_carried_into_another_order(change, name, tmp_path):
    saved, loader, wanted = shuffled(), shuffled(**change), shuffled(**change)
    saved.set_epoch(2)
    wanted.set_epoch(2)
    next(iter(saved))
    shardkeep.save({"data": saved}, tmp_path)
    with pytest.raises(StateMismatchError, match=f'another {name}.*"data/offset" in `skip=`'):
        shardkeep.restore(tmp_path, {"data": loader}, skip=f"data/{name}")
    shardkeep.restore(tmp_path, {"data": loader}, skip=[f"data/{name}", "data/offset"])
    assert lists(loader) == lists(wanted)


def test_an_unshuffled_dataset_may_grow_in_the_middle_of_an_epoch(tmp_path):
    saved, loader = shuffled(shuffle=False), shuffled(12, shuffle=False)
    next(iter(saved))
    shardkeep.save({"loader": saved}, tmp_path)
    shardkeep.restore(tmp_path, {"loader": loader}, skip="loader/dataset_length")
    assert lists(loader) == [[4, 5, 6, 7], [8, 9, 10, 11]]
