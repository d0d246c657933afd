"""How costs grow with the size of a state or a run, and what plain values cost beside pickle.

Times are the CPU seconds of one process, so that the disk's speed plays no part.
"""

import collections
import ctypes
import functools
import gc
import pickle
import shutil
import statistics
import time
from pathlib import Path

import numpy as np
import torch

import shardkeep
from benchmarks.timing import table, target

MOST_GROWTH = 12
Step = collections.namedtuple("Step", "state action reward done")


def seconds(call):
    gc.collect()
    began = time.process_time()
    call()
    return time.process_time() - began


def tensors(count):
    return {"tensors": {f"t{i}": torch.ones(16) for i in range(count)}}


def groups(count):
    model = torch.nn.ParameterList(torch.nn.Parameter(torch.ones(4)) for _ in range(count))
    optimizer = torch.optim.AdamW({"params": [p], "lr": 1 / (i + 1)} for i, p in enumerate(model))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10)
    sum(parameter.sum() for parameter in model).backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def plain_values(count):
    return {"log": [{"step": i, "loss": i / 7, "tags": ("train", i % 3)} for i in range(count)]}


def of_state(make, size, folder):
    """Each call that is measured on a state of that size."""
    state = make(size)
    shardkeep.save(state, folder / "saved")
    shardkeep.export(folder / "saved", folder / "file.pt")
    return {
        "save": lambda: shardkeep.save(state, folder / "again"),
        "resume": lambda: shardkeep.restore(folder / "saved", state),
        "export": lambda: shardkeep.export(folder / "saved", folder / "again.pt"),
        "load of a torch file": lambda: shardkeep.load(folder / "file.pt"),
    }


def of_root(jobs, saves, folder, **rules):
    """Each call that is measured on a root that so many jobs have each saved to so many times."""
    state = tensors(4)

    def job(root, count):
        with shardkeep.Checkpointer(root, **rules) as checkpointer:
            resumed = checkpointer.resume(state)
            for step in range(count):
                checkpointer.save(step + (resumed.step + 1 if resumed else 0), state)

    for _ in range(jobs):
        job(folder / "root", saves)
    return {
        "resume": lambda: job(folder / "root", 0),
        "resume and save": lambda: job(folder / "root", 1),
        "export": lambda: shardkeep.export(folder / "root", folder / "file.pt"),
    }


CASES = {
    "Tensors": (1000, functools.partial(of_state, tensors)),
    "Parameter groups": (200, functools.partial(of_state, groups)),
    "Plain values": (10_000, functools.partial(of_state, plain_values)),
    "Checkpoints in a root": (30, lambda size, folder: of_root(1, size, folder)),
    "Restarts": (20, lambda size, folder: of_root(size, 1, folder, keep_last=3)),
}


def growth(folder, rounds):
    rows, targets = [], []
    for name, (size, prepare) in CASES.items():
        usual, large = (prepare(n, folder / f"{name}-{n}") for n in (size, 10 * size))
        for call in usual:
            pairs = [(seconds(usual[call]), seconds(large[call])) for _ in range(rounds)]
            one, ten = map(statistics.median, zip(*pairs, strict=True))
            rows.append([name, f"{size:,}", call, f"{one:.3f}", f"{ten:.3f}", f"{ten / one:.1f}x"])
            targets.append(target(f"{name}, ten times as many: {call}", ten / one, MOST_GROWTH))
    table("Growth", ["What", "Usual size", "Call", "Usual (s)", "Ten times (s)", "Ratio"], rows)
    return targets


def _mebibytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def cost(call, rounds):
    """The medians of the time, and of the peak resident memory that the call adds."""
    seen = []
    for _ in range(rounds):
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # This sets the peak back.
        before = _mebibytes("VmRSS")
        seen.append((seconds(call), _mebibytes("VmHWM") - before))
    return [statistics.median(column) for column in zip(*seen, strict=True)]


def _buffer(row, count=100_000):
    return lambda: collections.deque(map(row, range(count)), count)


VALUES = {
    "500 MiB of bytes": lambda: bytes(range(256)) * (500 << 12),
    "100,000 tuples": _buffer(lambda i: (i, i % 3, i / 7, False)),
    "100,000 named tuples": _buffer(lambda i: Step(i, i % 3, i / 7, False)),
    "100,000 dicts": _buffer(lambda i: {"state": i, "action": i % 3, "reward": i / 7}),
    "100,000 tuples with two arrays": _buffer(
        lambda i: (np.full(4, i, "f4"), i % 3, i / 7, np.full(4, i + 1, "f4"), False)
    ),
    "10,000 tuples with a tensor": _buffer(lambda i: (torch.ones(4), i % 3, i / 7), 10_000),
}


def _beside_stock(value, stock, folder, rounds):
    state, saved = {"value": value, "class": Step(0, 0, 0, 0)}, folder / "saved"

    def dump():
        with open(folder / "stock", "wb") as file:
            (torch.save if stock is torch else pickle.dump)(value, file)

    def load():
        with open(folder / "stock", "rb") as file:
            return torch.load(file, weights_only=False) if stock is torch else pickle.load(file)

    calls = (
        *(dump, lambda: shardkeep.save(state, saved)),
        *(load, lambda: shardkeep.restore(saved, state | {"value": None})),
        lambda: shardkeep.export(saved, folder / "file.pt"),
    )
    costs = [cost(call, rounds) for call in calls]
    shutil.rmtree(saved)
    return [f"{time:.2f} s, {memory:.0f} MiB" for time, memory in costs]


def values(folder, rounds):
    rows = [
        [name, *_beside_stock(make(), torch if "tensor" in name else pickle, folder, rounds)]
        for name, make in VALUES.items()
    ]
    header = ["Time, extra memory", "Stock: save", "Save", "Stock: load", "Resume", "Export"]
    table("Plain values, beside pickle (or torch.save, for tensors)", header, rows)
    return []
