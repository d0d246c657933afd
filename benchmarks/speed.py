"""Sections that time real ranks. Each prints its figures, and returns rows for the targets."""

import os
import shutil
import statistics
import time
from pathlib import Path

import fsspec
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import shardkeep
from benchmarks import contenders, memory, timing, workloads
from benchmarks.contenders import DCP, Hardware, RemoteDCP, Shardkeep, TorchSave, TunedDCP
from benchmarks.timing import table, target
from harness import s3
from harness.proxy import Proxy
from harness.ranks import Group

LIMIT, OURS = Hardware.name, Shardkeep.name
charted = {}
"""The results that the chart draws, by workload."""


def on_ranks(size, function, *args):
    with Group(size) as group:
        return group.run(function, *args, timeout=3600)


def _compare(rank, build, kinds, folder, count):
    workload = build()
    pairs = [(k(workload, f"{folder}/{k.__name__}"), f"{folder}/{k.__name__}") for k in kinds]
    return timing.rounds(workload, pairs, count)


def compare(title, build, kinds, folder, count):
    results = on_ranks(2, _compare, build, [Hardware, Shardkeep, *kinds], folder, count)[0]
    timing.times_table(title, results)
    return results


def _of_best_dcp(results, measure):
    return results[OURS][measure] / min(r[measure] for n, r in results.items() if "DCP" in n)


def _of_limit(results, measure):
    return results[OURS][measure] / results[LIMIT][measure]


def large(folder, count):
    others = contenders.installed(contenders.TorchCheckpointing, contenders.TorchSnapshot)
    kinds = [DCP, TunedDCP, TorchSave, *others]
    r = charted["Large"] = compare("Large", workloads.large, kinds, folder, count)
    return [
        target("Large: pause / a copy into warm memory", _of_limit(r, "pause"), 1.2),
        target("Large: until durable / a direct write and fsync", _of_limit(r, "durable"), 1.15),
        target("Large: restore / a direct read", _of_limit(r, "restore"), 1.5),
        target("Large: restore / DCP", _of_best_dcp(r, "restore"), 0.6),
    ]


def _many_of_limits(r):
    durable = r[OURS]["durable"] / (r[LIMIT]["pause"] + r[LIMIT]["durable"])
    return [
        target("Many: pause / a copy into warm memory", _of_limit(r, "pause"), 3),
        target("Many: until durable / the copy, a direct write and fsync", durable, 1.7),
        target("Many: restore / a direct read", _of_limit(r, "restore"), 4),
    ]


def many_alone(folder, count):
    """Without the other tools, which take minutes."""
    return _many_of_limits(compare("Many", workloads.many, [], folder, count))


def many(folder, count):
    r = charted["Many"] = compare("Many", workloads.many, [DCP, TunedDCP, TorchSave], folder, count)
    rows = _many_of_limits(r)
    for measure in ("pause", "durable", "restore"):
        default = r[OURS][measure] / r[DCP.name][measure]
        rows.append(target(f"Many: {measure} / DCP", default, 0.1))
        if measure != "restore":
            rows.append(target(f"Many: {measure} / tuned DCP", _of_best_dcp(r, measure), None))
    return rows


def fsdp2(folder, count):
    r = compare("Large as a live FSDP2 model with AdamW", workloads.fsdp2, [], folder, count)
    return [target("Live FSDP2 and AdamW: pause / the copy", _of_limit(r, "pause"), 2)]


def small_fsdp2(folder, count):
    r = compare("A small live FSDP2 model with AdamW", workloads.small_fsdp2, [], folder, count)
    return [
        target("Small live FSDP2: pause / the copy", _of_limit(r, "pause"), None),
        target("Small live FSDP2: restore / a direct read", _of_limit(r, "restore"), None),
    ]


def divergence(folder, count):
    """What the scan for NaNs costs. It looks only at parameters and at an optimizer's state."""
    rows, other = [], contenders.Unchecked
    for name, build, limit in (
        ("Large", workloads.fsdp2, 1.1),
        ("Small", workloads.small_fsdp2, None),
    ):
        r = compare(
            f"{name}, live, with and without the scan", build, [other], folder / name, count
        )
        pause, durable = (r[OURS][it] / r[other.name][it] for it in ("pause", "durable"))
        rows.append(target(f"{name}: pause / the same without the scan", pause, None))
        rows.append(target(f"{name}: until durable / the same without the scan", durable, limit))
    return rows


def _save_both(rank, folder):
    state = workloads.large().state
    shardkeep.save(state, f"{folder}/ours")
    torch.distributed.checkpoint.save(state, checkpoint_id=f"{folder}/dcp")


def _export(rank, folder, count):
    def sync(path):
        with open(path, "rb") as file:
            os.fsync(file.fileno())

    shardkeep.export(f"{folder}/ours", f"{folder}/original.pt")
    out = f"{folder}/out.pt"
    ways = {
        "A copy of the file, with fsync": lambda: sync(shutil.copy(f"{folder}/original.pt", out)),
        OURS: lambda: shardkeep.export(f"{folder}/ours", out),
        "DCP's converter (no fsync)": lambda: dcp_to_torch_save(f"{folder}/dcp", out),
    }
    seconds, peaks = ({name: [] for name in ways} for _ in range(2))
    for _ in range(count):
        for name, way in ways.items():
            timing.drop_from_cache(folder)
            with memory.measured(peaks[name].append):
                seconds[name].append(timing.timed(way))
            if name == OURS:
                ours = torch.load(out, mmap=True)["exp_avg"]["tokens.weight"]
                seed = len(workloads.gpt2_shapes())
                assert torch.equal(ours, workloads.tensor(ours.shape, seed, None))
                del ours
            os.remove(out)
    return [(name, statistics.median(seconds[name]), max(peaks[name])) for name in ways]


def export(folder, count):
    on_ranks(2, _save_both, folder)
    rows = on_ranks(1, _export, folder, count)[0]
    header = ["", "Seconds", "Extra memory, MiB"]
    table("Export of Large", header, [[n, f"{s:.2f}", f"{peak:,}"] for n, s, peak in rows])
    (_, copy, _), (_, ours, peak), _ = rows
    return [
        target("Large: export / a copy of the file", ours / copy, 1.3),
        target("Large: export's extra memory", peak, 256, " MiB"),
    ]


def _save_large(rank, folder, dim):
    workload = workloads.large(dim)
    shardkeep.save(workload.state, folder)
    return workload.nbytes


def replicated(folder, count):
    rows = []
    for size in (2, 4):
        whole = on_ranks(size, _save_large, f"{folder}/{size}", None)[0]
        shares = [path.stat().st_size for path in Path(f"{folder}/{size}").rglob("*.shard")]
        assert len(shares) == size
        name = f"Large replicated on {size} ranks"
        rows.append(target(f"{name}: bytes written / the state", sum(shares) / whole, 1.01))
        rows.append(target(f"{name}: largest share / smallest", max(shares) / min(shares), 1.1))
    return rows


def _io_counter(name):
    """Bytes that this process has passed to read or write calls, by the kernel's count."""
    return int(dict(line.split(": ") for line in open("/proc/self/io"))[name])


def _bytes_read(rank, folder, dim):
    workload = workloads.large(dim)
    workload.forget()
    with shardkeep.Checkpointer(folder) as checkpointer:
        before = _io_counter("rchar")
        checkpointer.resume(workload.state)
        read = _io_counter("rchar") - before
    workload.check()
    return read / workload.nbytes


def reshard(folder, count):
    on_ranks(2, _save_large, folder, 0)
    return [
        target(
            f"Rows on 2 ranks to {cut} on {size}: bytes read / needed, worst rank",
            max(on_ranks(size, _bytes_read, folder, dim)),
            None if dim else 1.25,
        )
        for cut, dim, size in (("rows", 0, 3), ("rows", 0, 4), ("columns", 1, 3))
    ]


def _lora(rank, folder):
    workload = workloads.weights()
    count = int(sum(t.numel() for t in workload.state["model"].values()) / 99 / 768 / 48)
    adapters = workloads.of_shapes(["lora"], {f"{i}": (768, count) for i in range(48)}, 0)
    moments = workloads.of_shapes(["m", "v"], {f"{i}": (768, count) for i in range(48)}, 0)
    state = workload.state | adapters.state | moments.state
    with shardkeep.Checkpointer(folder, keep_last=2, reuse_unchanged=True) as checkpointer:
        for step in range(4):
            adapters.change(), moments.change()
            before = _io_counter("wchar")
            checkpointer.save(step, state).result()
            written = _io_counter("wchar") - before
        workload.forget()
        checkpointer.resume(state)
    workload.check()
    return written / (workload.nbytes + adapters.nbytes + moments.nbytes)


def reuse(folder, count):
    share = 100 * max(on_ranks(2, _lora, folder))
    return [target("`reuse_unchanged`, 1% trainable: bytes written", share, 5, "%")]


def _slowdown(rank, folder, count):
    workload = workloads.large()
    model = workloads.GPT()
    optimizer = torch.optim.AdamW(model.parameters())
    batch = torch.zeros(8, 32, dtype=torch.long)

    def train(until):
        began, steps = time.perf_counter(), 0
        while not until():
            model(batch).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            steps += 1
        return steps, time.perf_counter() - began

    results = {}
    kinds = (Hardware, Shardkeep, DCP, TunedDCP)
    savers = [kind(workload, f"{folder}/{kind.__name__}") for kind in kinds]
    for step in range(count + 1):
        for saver in savers:
            workload.change()
            dist.barrier()
            end = time.perf_counter() + 1
            steps, seconds = train(lambda end=end: time.perf_counter() > end)
            dist.barrier()
            began = time.perf_counter()
            finish = saver.start(step)
            pause = time.perf_counter() - began
            behind, during = train(contenders.in_background(finish))
            worth = behind / (steps / seconds)
            figures = timing.slowest(1 - worth / during, during, pause + during - worth)
            results.setdefault(saver.name, []).extend([figures] if step else [])
            timing.empty(f"{folder}/{type(saver).__name__}")
    return {name: list(map(statistics.median, zip(*r, strict=True))) for name, r in results.items()}


def slowdown(folder, count):
    results = on_ranks(2, _slowdown, folder, count)[0]
    table(
        "Training on the CPU beside a save of Large",
        ["", "Slower while writing", "For (s)", "Training lost, with the pause (s)"],
        [[name, f"{a:.0%}", f"{b:.2f}", f"{c:.2f}"] for name, (a, b, c) in results.items()],
    )
    return []


def _remote(rank, bucket, options, direct, count):
    def clear(url):
        dist.barrier()
        fs = fsspec.filesystem("s3", use_listings_cache=False, **direct)
        if rank == 0:
            fs.rm([name for name in fs.find(url) if "/writers/" not in name])
        dist.barrier()

    workload = workloads.weights()
    pairs = [
        (kind(workload, f"{bucket}/{i}", storage_options=options), f"{bucket}/{i}")
        for i, kind in enumerate((Shardkeep, RemoteDCP))
    ]
    return timing.rounds(workload, pairs, count, clear)


def minio(folder, count):
    if not s3.minio():
        print("\nMinIO is not installed, so object storage is not measured.")
        return []
    rows = []
    with s3.serve(folder) as direct:
        for delay in (0, 0.05):
            bucket = f"s3://delay-{int(delay * 1000)}"
            fsspec.filesystem("s3", **direct).mkdir(bucket)
            with Proxy(direct, latency=delay) as proxy:
                options = proxy.options if delay else direct
                results = on_ranks(2, _remote, bucket, options, direct, count)[0]
            name = "MinIO" + (f" with {delay * 1000:g} ms added" if delay else "")
            timing.times_table(f"{name}, 0.5 GB", results)
            for measure in ("durable", "restore"):
                rows.append(target(f"{name}: {measure} / DCP", _of_best_dcp(results, measure), 1))
    return rows
