"""Sections that time what a save costs beside its bytes: a new plan, replicas, and fixed work."""

import gc
import os
import statistics
from collections import defaultdict

import torch
import xxhash
from torch.nn.parallel import DistributedDataParallel

import shardkeep
from benchmarks import speed, timing, workloads
from benchmarks.timing import table, target
from examples.gpt import GPT


def _medians(seconds):
    """Without the first round, which warms up."""
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def _print(title, medians):
    table(title, ["", "Milliseconds"], [[name, f"{s * 1000:.1f}"] for name, s in medians.items()])


def _replan(rank, folder, count):
    state = workloads.of_shapes(
        ["model"], {f"{i}.weight": (256, 256) for i in range(4000)}, 0
    ).state
    seconds, step = defaultdict(list), 0
    with shardkeep.Checkpointer(folder, keep_last=1) as checkpointer:
        for number in range(count + 1):
            changes = {
                "No change": {},
                "One new key": {f"new.{number}": torch.zeros(8)},
                "One grown tensor": {"new.0": torch.zeros(9 + number)},
            }
            for name, change in changes.items():
                state = {"extra": state.get("extra", {}) | change, "model": state["model"]}
                gc.collect()
                seconds[name].append(timing.timed(checkpointer.save, step := step + 1, state))
                checkpointer.wait()
    return _medians(seconds)


def replan(folder, count):
    """The change comes before all other tensors in the state, so that it moves every entry."""
    medians = speed.on_ranks(2, _replan, folder, count)[0]
    _print("The pause for 4,000 tensors, 1 GB", medians)
    steady = medians.pop("No change")
    return [
        target(f"Pause after {name.lower()} / a steady one", it / steady, 1.5)
        for name, it in medians.items()
    ]


def _ddp(rank, folder, count):
    torch.manual_seed(0)
    model = DistributedDataParallel(GPT(**workloads.GPT2 | {"layers": 6}))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.zeros(1, 4, dtype=torch.long)).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    state = {"model": model, "optimizer": optimizer}
    moments = [s[key] for s in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
    tensors = [*(it.detach() for it in model.parameters()), *moments]
    share = [tensor.view(-1).chunk(2)[rank] for tensor in tensors]
    warm = [part.clone() for part in share]

    def copy():
        for to, part in zip(warm, share, strict=True):
            to.copy_(part)

    arrays = [tensor.numpy() for tensor in tensors]
    seconds = defaultdict(list)
    with shardkeep.Checkpointer(folder, keep_last=1) as checkpointer:
        for step in range(count + 1):
            seconds["A copy of the rank's share"].append(timing.timed(copy))
            hashes = map(xxhash.xxh3_64_intdigest, arrays)
            seconds["A hash of the whole replica"].append(timing.timed(list, hashes))
            seconds["Shardkeep"].append(timing.timed(checkpointer.save, step, state))
            checkpointer.wait()
    return _medians(seconds)


def ddp(folder, count):
    medians = speed.on_ranks(2, _ddp, folder, count)[0]
    _print("The pause under DDP with AdamW, 1 GB", medians)
    copy, hashing, ours = medians.values()
    return [
        target("Pause under DDP / a copy of the rank's share", ours / copy, 1.7),
        target(
            "Pause under DDP / that copy and a hash of the replica", ours / (copy + hashing), None
        ),
    ]


def _tiny(rank, folder, count):
    torch.manual_seed(0)
    model = GPT(vocabulary=256, context=32, width=128, heads=4, layers=2)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.zeros(1, 4, dtype=torch.long)).mean().backward()
    optimizer.step()
    state = {"model": model, "optimizer": optimizer}

    def torch_save(step):
        with open(f"{folder}/{step}.pt", "wb") as file:
            torch.save({name: it.state_dict() for name, it in state.items()}, file)
            file.flush()
            os.fsync(file.fileno())

    seconds = defaultdict(list)
    with shardkeep.Checkpointer(f"{folder}/run") as checkpointer:
        ways = {
            "`torch.save` and fsync": torch_save,
            "`Checkpointer.save`": lambda step: checkpointer.save(step, state).result(),
            "`shardkeep.save`": lambda step: shardkeep.save(state, f"{folder}/{step}"),
            "`shardkeep.save` over the last": lambda _: shardkeep.save(state, f"{folder}/last"),
        }
        for step in range(4 * count + 1):
            for name, way in ways.items():
                seconds[name].append(timing.timed(way, step))
    return _medians(seconds)


def tiny(folder, count):
    """A save over the last one also reads itself back, and deletes that one."""
    medians = speed.on_ranks(1, _tiny, folder, count)[0]
    _print("Until durable, for a model and AdamW of 5 MB", medians)
    stock = medians.pop("`torch.save` and fsync")
    return [
        target(f"5 MB: {name} / `torch.save` and fsync", it / stock, None if "over" in name else 2)
        for name, it in medians.items()
    ]
