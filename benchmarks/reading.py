"""One process that starts, inspects a checkpoint, or restores another tool's file."""

import functools
import statistics
import subprocess
import sys
import time

import safetensors.torch
import torch

import shardkeep
from benchmarks.timing import drop_from_cache, table, target
from shardkeep.cli import differences
from shardkeep.shard_io.storage.paths import locate

_FIRST_CALL = """import sys, torch, shardkeep
state = {"model": torch.nn.Linear(8, 8), "rng": shardkeep.RNG()}
with shardkeep.Checkpointer(sys.argv[1], keep_last=1) as checkpointer:
    checkpointer.resume(state)
    checkpointer.save(1, state)"""


def llama(dtype=torch.bfloat16):
    """The weights of a Llama of width 1536, with as many layers as make 1 GB."""
    shapes = {"embed": (16000, 1536), "head": (16000, 1536), "norm": (1536,)}
    for layer in range(32 // dtype.itemsize - (dtype.itemsize > 2)):
        shapes |= {f"{layer}.{name}": (1536, 1536) for name in "qkvo"}
        shapes |= {f"{layer}.{name}": (4096, 1536) for name in ("gate", "up", "down")}
        shapes |= {f"{layer}.norm{number}": (1536,) for number in (1, 2)}
    values = torch.randn(16000 * 1536).to(dtype)
    return {name: values[: torch.Size(it).numel()].view(it).clone() for name, it in shapes.items()}


def _medians(title, calls, count, before=lambda: None):
    """Take turns, after one round that does not count."""
    seen = {name: [] for name in calls}
    for _ in range(count + 1):
        for name, call in calls.items():
            before()
            began = time.perf_counter()
            call()
            seen[name].append(time.perf_counter() - began)
    medians = {name: statistics.median(times[1:]) for name, times in seen.items()}
    table(title, ["Call", "Seconds"], [[name, f"{it:.3f}"] for name, it in medians.items()])
    return medians


def _python(*words):
    command = [sys.executable, *map(str, words)]
    return functools.partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)


def startup(folder, count):
    shardkeep.save({"model": llama()}, folder / "run")
    calls = {
        "import torch": _python("-c", "import torch"),
        "With a first resume and save": _python("-c", _FIRST_CALL, folder / "first"),
        **{it: _python("-m", "shardkeep", it, folder / "run") for it in ("ls", "show", "verify")},
    }
    seconds = _medians("Whole processes; the commands read 1 GB", calls, count)
    first_call = seconds["With a first resume and save"] / seconds["import torch"]
    return [
        target("import torch and a first call / import torch", first_call, 1.15),
        *(target(f"{it} / ls", seconds[it] / seconds["ls"], 2) for it in ("show", "verify")),
    ]


def _diff(folder, count, dtype):
    state = llama(dtype)
    paths = [shardkeep.save(state, folder / "first").path]
    paths.append(shardkeep.save({k: it.mul_(1.01) for k, it in state.items()}, folder / "second"))
    sides = [differences.Side(locate(path), None, None) for path in paths]
    calls = {
        "verify of both": lambda: [shardkeep.verify(path) for path in paths],
        "diff": lambda: differences.between(*sides),
    }
    seconds = _medians(f"Two checkpoints of 1 GB in {dtype}, which differ throughout", calls, count)
    return target(f"diff / verify of both, {dtype}", seconds["diff"] / seconds["verify of both"], 4)


def diff(folder, count):
    """Without the start of a process, which would flatter the ratio."""
    return [_diff(folder, count, dtype) for dtype in (torch.float32, torch.bfloat16)]


def _restore(path, count, state, load, limit):
    def with_own_loader():
        for name, tensor in load(path).items():
            state[name].copy_(tensor)

    calls = {"Shardkeep": lambda: shardkeep.restore(path, state), "Its own loader": with_own_loader}
    cold = _medians(f"{path.name}, cold", calls, count, lambda: drop_from_cache(path.parent))
    warm = _medians(f"{path.name}, in the page cache", calls, count)
    path.unlink()
    return [
        target(f"Restore of {path.name}, {how} / its own loader", ours / theirs, most)
        for how, (ours, theirs), most in (
            ("cached", warm.values(), limit),
            ("cold", cold.values(), None),
        )
    ]


def other_formats(folder, count):
    state = llama()
    safetensors.torch.save_file(state, path := folder / "model.safetensors")
    rows = _restore(path, count, state, safetensors.torch.load_file, 1.2)
    torch.save(state, path := folder / "model.pt")
    return rows + _restore(path, count, state, functools.partial(torch.load, mmap=True), 1.5)
