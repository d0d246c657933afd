"""What Accelerate's `prepare` returns, in a state. The reference is a loop with no Shardkeep."""

import random

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

import shardkeep
from harness import needs
from harness.ranks import Group
from tests.support import accelerate_ranks

pytestmark = pytest.mark.slow
accelerate = needs.module("accelerate")
EPOCHS = 3


class Noisy(Dataset):
    """Its augmentation draws from the global generators, as the model's dropout does."""

    def __init__(self, noise=1.0, length=26):
        self.noise, self.length, self.fetched = noise, length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.fetched += 1
        return {"x": index + self.noise * (torch.rand(3) + random.random())}


class Stream(IterableDataset):
    def __iter__(self):
        return ({"x": torch.full((3,), float(i))} for i in torch.randperm(26).tolist())


class Counter(IterableDataset):
    """A stream that can seek."""

    at = 0

    def __iter__(self):
        while self.at < 26:
            self.at += 1
            yield {"x": torch.full((3,), float(self.at))}
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


LOADERS = {
    "counter": lambda: DataLoader(Counter(), 2),
    "shuffled": lambda: DataLoader(Noisy(), 2, shuffle=True),
    "own generator": lambda: DataLoader(
        Noisy(), 2, shuffle=True, generator=torch.Generator().manual_seed(5)
    ),
    "workers": lambda: DataLoader(Noisy(), 2, shuffle=True, num_workers=1),
    "quiet workers": lambda: DataLoader(Noisy(0), 2, shuffle=True, num_workers=1),
    "persistent": lambda: DataLoader(
        Noisy(0), 2, shuffle=True, num_workers=1, persistent_workers=True
    ),
    "stream": lambda: DataLoader(Stream(), 2),
}


def prepare(loader, **options):
    accelerate.utils.set_seed(0)
    config = accelerate.DataLoaderConfiguration(**options)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    model = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(3, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    prepared = accelerator.prepare(model, optimizer, loader, scheduler)
    state = dict(zip(("model", "optimizer", "loader", "scheduler"), prepared, strict=True))
    return accelerator, state | {"rng": shardkeep.RNG(), "epoch": 0, "seen": []}


def train(accelerator, state, after_step=lambda step: None):
    for epoch in range(state["epoch"], EPOCHS):
        state["epoch"] = epoch
        for batch in state["loader"]:
            accelerator.backward(state["model"](batch["x"]).square().mean())
            for part in ("optimizer", "scheduler"):
                state[part].step()
            state["optimizer"].zero_grad()
            state["seen"].append(batch.pop("x").tolist())
            after_step(len(state["seen"]))
    return state["seen"], [it.tolist() for it in state["model"].parameters()]


def check_resumes(root, name, options, stops):
    """Also resumes from a checkpoint that a resumed run saved, since each run saves the next."""
    expected = train(*prepare(LOADERS[name](), **options))
    for stop in (*stops, None):
        accelerator, state = prepare(LOADERS[name](), **options)
        with shardkeep.Checkpointer(root) as checkpointer:
            checkpointer.resume(state)
            actual = train(accelerator, state, lambda n: n == stop and checkpointer.save(n, state))  # noqa: B023
        assert actual == expected, (name, options, stop)


STATEFUL, SEEDABLE = {"use_stateful_dataloader": True}, {"use_seedable_sampler": True}
CASES = [
    ("shuffled", {}),
    ("shuffled", SEEDABLE),
    ("shuffled", STATEFUL),
    ("shuffled", STATEFUL | SEEDABLE),
    ("shuffled", {"dispatch_batches": True}),
    ("own generator", {}),
    ("own generator", STATEFUL),
    ("counter", STATEFUL | {"dispatch_batches": False}),
    ("stream", {}),
    ("stream", STATEFUL),
    ("stream", STATEFUL | {"dispatch_batches": False}),
    ("stream", {"dispatch_batches": False}),
]


@pytest.mark.parametrize(
    ("name", "options"),
    [*CASES, ("workers", {}), ("quiet workers", STATEFUL), ("persistent", {})],
    ids=str,
)
def test_a_resumed_loop_goes_on_exactly(tmp_path, name, options):
    stops = (6, 13, 20) if "workers" in name or name == "persistent" else (1, 6, 7, 13, 21)
    check_resumes(tmp_path, name, options, stops)


def test_a_resumed_loop_goes_on_exactly_on_two_ranks(tmp_path):
    def run(rank):
        accelerate_ranks.as_under_torchrun()
        for number, (name, options) in enumerate(CASES):
            check_resumes(tmp_path / str(number), name, options, (5, 7, 12))

    with Group(2) as group:
        group.run(run)


def saved_at(root, step, loader, **options):
    accelerator, state = prepare(loader, **options)
    with shardkeep.Checkpointer(root) as checkpointer:
        checkpointer.resume(state)
        return train(accelerator, state, lambda n: n == step and checkpointer.save(n, state))


def test_a_stateful_loader_seeks_instead_of_reading_the_epoch_again(tmp_path):
    saved_at(tmp_path, 150, DataLoader(Noisy(length=200), 1, shuffle=True), **STATEFUL)
    data = Noisy(length=200)
    _, state = prepare(DataLoader(data, 1, shuffle=True), **STATEFUL)
    shardkeep.restore(tmp_path, state)
    assert len(list(state["loader"])) == 50
    assert data.fetched < 55


def test_a_loader_in_per_rank_or_saved_between_epochs_resumes(tmp_path):
    _, state = prepare(LOADERS["own generator"]())
    list(state["loader"])
    shardkeep.save({"loader": shardkeep.PerRank(state["loader"]), "rng": state["rng"]}, tmp_path)
    expected = [it["x"].tolist() for it in state["loader"]]
    _, state = prepare(LOADERS["own generator"]())
    shardkeep.restore(tmp_path, {"loader": state["loader"], "rng": state["rng"]})
    assert [it["x"].tolist() for it in state["loader"]] == expected
    assert isinstance(state["loader"], DataLoader)


def test_set_epoch_goes_on_from_a_save_at_the_last_batch(tmp_path):
    seen, _ = saved_at(tmp_path, 13, LOADERS["quiet workers"]())
    _, state = prepare(LOADERS["quiet workers"]())
    shardkeep.restore(tmp_path, state)
    state["loader"].set_epoch(1)
    assert [it["x"].tolist() for it in state["loader"]] == seen[13:26]


def test_an_epoch_that_was_not_followed_is_refused_with_the_remedy(tmp_path):
    _, state = prepare(LOADERS["shuffled"]())
    for _ in state["loader"]:
        with pytest.raises(shardkeep.UnsupportedStateError, match=r"loader is.*`resume` before"):
            shardkeep.save(state, tmp_path)
    shardkeep.save(state, tmp_path)


def test_other_data_is_loud(tmp_path):
    saved_at(tmp_path, 5, DataLoader(Noisy(), 2))
    with pytest.raises(shardkeep.CheckpointError, match="had 13 batches and has 7"):
        shardkeep.restore(tmp_path, prepare(DataLoader(Noisy(), 4))[1])
    _, state = prepare(DataLoader(Noisy(noise=2), 2))
    shardkeep.restore(tmp_path, state)
    with pytest.warns(shardkeep.CheckpointWarning, match="batch 5 of epoch 0.*differently"):
        next(iter(state["loader"]))
