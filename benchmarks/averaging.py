"""An average of four checkpoints, beside reading them and beside a script that loads each."""

import statistics
import time

import torch

import shardkeep
from benchmarks import growth, stores, timing


def _script(files, destination):
    total = {}
    for file in files:
        for name, tensor in torch.load(file)["model"].items():
            total[name] = total[name].add_(tensor) if name in total else tensor
    torch.save({name: tensor / len(files) for name, tensor in total.items()}, destination)


def average(folder, count):
    workload, files = stores.llama(), [folder / f"{step}.pt" for step in range(4)]
    with shardkeep.Checkpointer(folder / "run") as checkpointer:
        for step, file in enumerate(files):
            workload.change()
            checkpointer.save(step, workload.state)
            torch.save(workload.state, file)
    saved, state = shardkeep.checkpoints(folder / "run"), workload.state
    mean = shardkeep.average(saved)
    calls = {
        "`restore` of each in turn": lambda: [shardkeep.restore(it, state) for it in saved],
        "`restore` of the average": lambda: shardkeep.restore(mean, state),
        "`export` of the average": lambda: shardkeep.export(mean, folder / "mean.pt"),
        "A script (no fsync)": lambda: _script(files, folder / "script.pt"),
    }
    rounds = {name: [] for name in calls}
    for _ in range(count):
        for name, call in calls.items():
            timing.drop_from_cache(folder)
            began = time.perf_counter()
            call()
            rounds[name].append(time.perf_counter() - began)
    torch.testing.assert_close(
        torch.load(folder / "mean.pt")["model"], torch.load(folder / "script.pt")
    )
    seconds = {name: statistics.median(it) for name, it in rounds.items()}
    memory = {name: growth.cost(call, 1)[1] for name, call in calls.items()}
    timing.table(
        "The average of four checkpoints of 0.26 GB, from a cold cache",
        ["", "Seconds", "Extra memory, MiB"],
        [[name, f"{seconds[name]:.2f}", f"{memory[name]:.0f}"] for name in calls],
    )
    reading, *ours, _ = calls
    return [
        *(
            timing.target(f"{it} / reading each", seconds[it] / seconds[reading], 1.5)
            for it in ours
        ),
        timing.target("An average's memory", max(memory[it] for it in ours), 256, " MiB"),
    ]
