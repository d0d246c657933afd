"""Accelerate's loaders at another world size. The reference is the loop that never stopped."""

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

import shardkeep
from harness import needs
from harness.ranks import Group
from tests.support import accelerate_ranks

pytestmark = pytest.mark.slow
accelerate = needs.module("accelerate")
SAMPLES, GLOBAL_BATCH, STEPS = 48, 6, 16


class Numbers(Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return {"index": index, "noise": torch.rand((), dtype=torch.float64)}


class Stream(IterableDataset):
    def __iter__(self):
        return (Numbers()[index] for index in torch.randperm(SAMPLES).tolist())


CASES = {
    "shuffled": ({"shuffle": True}, {}),
    "in order": ({}, {}),
    "workers": ({"shuffle": True, "num_workers": 1}, {}),
    "own generator": ({"shuffle": True, "generator": 5}, {}),
    "seedable": ({"shuffle": True}, {"use_seedable_sampler": True}),
    "stateful": ({"shuffle": True}, {"use_stateful_dataloader": True}),
    "split": ({"shuffle": True}, {"split_batches": True}),
    "dispatched": ({"shuffle": True}, {"dispatch_batches": True}),
    "accumulated": ({"shuffle": True}, {}),
    "stream": ({}, {}),
    "sharded stream": ({}, {"dispatch_batches": False}),
}


def prepare(name, size, global_batch=GLOBAL_BATCH, **changes):
    accelerate.utils.set_seed(0)
    options, config = CASES[name]
    accumulation = GLOBAL_BATCH // size if name == "accumulated" else 1
    accelerator = accelerate.Accelerator(
        cpu=True,
        dataloader_config=accelerate.DataLoaderConfiguration(**config),
        gradient_accumulation_steps=accumulation,
    )
    if "generator" in options:
        options = options | {"generator": torch.Generator().manual_seed(options["generator"])}
    batch = global_batch if name == "split" else global_batch // size // accumulation
    data = Stream() if "stream" in name else Numbers()
    loader = accelerator.prepare(DataLoader(data, batch, **options | changes))
    return {"loader": loader, "rng": shardkeep.RNG(), "epoch": 0, "step": 0}, accumulation


def job(rank, name, size, root, until):
    """This rank's samples in each step."""
    if rank is not None:
        accelerate_ranks.as_under_torchrun()
    (state, accumulation), seen = prepare(name, size), {}
    with shardkeep.Checkpointer(root) as checkpointer:
        checkpointer.resume(state)
        for epoch in range(state["epoch"], 2):
            state["epoch"] = epoch
            for number, batch in enumerate(state["loader"], 1):
                samples = zip(batch["index"].tolist(), batch["noise"].tolist(), strict=True)
                seen.setdefault(state["step"], []).extend(samples)
                state["step"] += number % accumulation == 0
                if state["step"] == until:
                    checkpointer.save(until, state)
                    return seen
    raise AssertionError("the data ran out")


@pytest.fixture(scope="module")
def run():
    def on(size, function, name, *arguments):
        if size == 1:
            return [function(None, name, size, *arguments)]
        return groups[size].run(function, name, size, *arguments)

    with Group(2) as two, Group(3) as three:
        groups = {2: two, 3: three}
        yield on


def by_step(parts):
    return [sorted(it for part in parts for it, _ in part.get(step, ())) for step in range(STEPS)]


@pytest.mark.parametrize("sizes", [(2, 3, 1, 1, 2), (1, 2, 2, 1, 3)], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_each_sample_is_seen_once_in_an_epoch_whatever_the_world_size(run, tmp_path, name, sizes):
    expected = by_step(run(sizes[0], job, name, tmp_path / "straight", STEPS))
    jobs = zip(sizes, (2, 4, 6, 11, STEPS), strict=True)
    by_job = [run(size, job, name, tmp_path / "run", until) for size, until in jobs]
    steps = by_step([part for parts in by_job for part in parts])
    assert steps[:8] == expected[:8]
    assert sorted(it for step in steps[8:] for it in step) == list(range(SAMPLES))
    # On one rank, and from a dispatcher, the global generator shuffles each later epoch.
    if name in ("own generator", "seedable") or (name == "shuffled" and sizes[0] > 1):
        assert steps == expected
    if name in ("shuffled", "workers"):
        noise = [it for parts in by_job for step in parts[0].values() for _, it in step]
        assert len(set(noise)) == len(noise)


class Reversed(torch.utils.data.SequentialSampler):
    def __iter__(self):
        return reversed(range(SAMPLES))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"global_batch": 4}, "took 6 samples over all ranks, and takes 4"),
        ({"sampler": Reversed(Numbers())}, "may depend on the number of ranks"),
    ],
)
def test_a_place_that_cannot_be_kept_is_a_mismatch(run, tmp_path, changes, message):
    run(2, job, "in order", tmp_path, 3)
    state, _ = prepare("in order", 1, **changes)
    with pytest.raises(
        shardkeep.StateMismatchError, match=f"Nothing was changed.*{message}.*skip="
    ):
        shardkeep.restore(tmp_path, state)
    shardkeep.restore(tmp_path, state, skip=["loader"])
    assert sum(len(batch["index"]) for batch in state["loader"]) == SAMPLES


def scheduled(rank, with_optimizer, size, root):
    """The rates of two updates, after a resume if there is a checkpoint."""
    if rank is not None:
        accelerate_ranks.as_under_torchrun()
    accelerator = accelerate.Accelerator(cpu=True, step_scheduler_with_optimizer=with_optimizer)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer, scheduler = accelerator.prepare(optimizer, scheduler)
    state, rates = {"model": model, "optimizer": optimizer, "scheduler": scheduler}, []
    with shardkeep.Checkpointer(root) as checkpointer:
        checkpointer.resume(state)
        for _ in range(2):
            optimizer.step()
            scheduler.step()
            rates += scheduler.get_last_lr()
        checkpointer.save(size, state)
    return rates


def test_a_scheduler_keeps_its_pace_or_is_refused(run, tmp_path):
    run(2, scheduled, False, tmp_path / "steady")
    assert run(1, scheduled, False, tmp_path / "steady") == [[0.125, 0.0625]]
    run(2, scheduled, True, tmp_path / "paced")
    with pytest.raises(shardkeep.CheckpointError, match=r"2 times in each update.*skip="):
        run(1, scheduled, True, tmp_path / "paced")
