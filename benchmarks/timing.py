"""Alternating rounds on a group of ranks, and tables of their medians."""

import gc
import os
import shutil
import statistics
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.contenders import Hardware


def slowest(*seconds):
    times = torch.tensor(seconds, dtype=torch.float64)
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return times.tolist()


def timed(function, *args):
    """Seconds on the slowest rank, with all starting together."""
    dist.barrier()
    began = time.perf_counter()
    function(*args)
    return slowest(time.perf_counter() - began)[0]


def drop_from_cache(folder):
    os.sync()
    for path in Path(folder).rglob("*"):
        if path.is_file():
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def empty(folder):
    dist.barrier()
    if dist.get_rank() == 0:
        for path in Path(folder).glob("*"):
            if path.name != "writers":
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        os.sync()
    dist.barrier()


def rounds(workload, contenders, count, clear=empty):
    """`contenders` pairs each with its folder. Returns medians by name, and each first pause."""
    seen = defaultdict(lambda: defaultdict(list))
    for step in range(count + 1):
        turn = step % len(contenders)
        for contender, folder in contenders[turn:] + contenders[:turn]:
            workload.change()
            gc.collect()  # Or one contender would pay for another's garbage.
            dist.barrier()
            began = time.perf_counter()
            finish = contender.start(step)
            paused = time.perf_counter()
            raw = isinstance(contender, Hardware)
            if raw:  # The write alone is the limit.
                dist.barrier()
            written_from = time.perf_counter() if raw else began
            finish()
            pause, durable = slowest(paused - began, time.perf_counter() - written_from)
            times = seen[contender.name]
            if step:
                times["pause"].append(pause)
                times["durable"].append(durable)
                if not raw:
                    workload.forget()
                drop_from_cache(folder)
                times["restore"].append(timed(contender.restore, step))
                workload.check()
            else:
                times["first"].append(pause)
            clear(folder)
    for contender, _ in contenders:
        contender.close()
    return {
        contender.name: {"syncs": contender.syncs}
        | {measure: statistics.median(all_) for measure, all_ in seen[contender.name].items()}
        for contender, _ in contenders
    }


def table(title, header, rows):
    lines = [header, ["---"] * len(header), *rows]
    print(f"\n### {title}\n")
    print("\n".join(f"| {' | '.join(map(str, line))} |" for line in lines), flush=True)


def times_table(title, results):
    def row(name, r):
        durable = f"{r['durable']:.3f}" + ("" if r["syncs"] else " (no fsync)")
        return [name, f"{r['first']:.3f}", f"{r['pause']:.3f}", durable, f"{r['restore']:.3f}"]

    header = ["Seconds", "First pause", "Pause", "Until durable", "Restore"]
    table(title, header, [row(name, result) for name, result in results.items()])


def target(measure, value, limit, unit="x"):
    """A row of the table of targets."""
    if limit is None:
        return [measure, f"{value:.3g}{unit}", "", ""]
    return [
        measure,
        f"{value:.3g}{unit}",
        f"{limit:g}{unit}",
        "yes" if value <= limit else "**no**",
    ]
