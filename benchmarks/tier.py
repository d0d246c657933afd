"""The fast tier on tmpfs, over a root on MinIO that answers 50 ms late. Each rank is a node."""

import datetime
import functools
import gc
import os
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import fsspec
import torch
import torch.distributed as dist

import shardkeep
from benchmarks import lost_steps, workloads
from benchmarks.contenders import CHUNK, failing_job
from benchmarks.speed import on_ranks
from benchmarks.timing import slowest, table, target, timed
from harness import s3
from harness.proxy import Proxy
from harness.ranks import Group

DELAY = 0.05
BUCKET = "s3://tier"
WARM_UP = 3
"""Fast saves before any is timed. A job's first ones pay for fresh memory and new files."""
ROOM = 8 * 1.5e9
"""In the tmpfs, for Large: six times the state for the tier, and twice for the bare writes."""


class Bare:
    """What a fast save has to do, with no checksum, round or record: write and exchange.

    The tier writes over the files of older saves, which on tmpfs is much faster than making new
    ones. So the baseline does too, and it receives into memory that it has used before.
    """

    def __init__(self, workload, folder):
        self.used, self.new = folder / "bare-used", folder / "bare-new"
        self.own = torch.cat([tensor.flatten() for tensor in workload.locals])
        # The workload keeps its copy here, so these are always the bytes that a save would write.
        parts = self.own.split([tensor.numel() for tensor in workload.locals])
        workload.copies = [p.view_as(t) for p, t in zip(parts, workload.locals, strict=True)]
        self.rank = dist.get_rank()
        sizes = [None, None]
        dist.all_gather_object(sizes, len(self.own))
        self.received = torch.zeros(sizes[1 - self.rank])
        store = dist.PrefixStore("bare", dist.group.WORLD.get_group_store())
        self.pair = dist.ProcessGroupGloo(store, self.rank, 2, datetime.timedelta(seconds=120))

    def _exchange(self):
        receiving = self.pair.recv([self.received], 1 - self.rank, 0)
        self.pair.send([self.own], 1 - self.rank, 0).wait()
        receiving.wait()

    @staticmethod
    def _write(path, tensor):
        data = memoryview(tensor.numpy()).cast("B")
        with open(path, "r+b" if path.exists() else "xb") as file:
            for at in range(0, len(data), CHUNK):
                file.write(data[at : at + CHUNK])
            file.flush()
            os.fsync(file.fileno())

    def measure(self):
        write = timed(self._write, self.used, self.own)
        exchange = timed(self._exchange)
        second = timed(self._write, self.used, self.received)
        new = timed(self._write, self.new, self.own)
        self.new.unlink()
        return {
            "write": write,
            "bare with new file": new + exchange,
            "exchange": exchange,
            "bare": write + exchange,
            "bare with copy": write + exchange + second,
        }


def _interleaved(ways, count, prepare):
    """Medians of what each way measures, in rounds that take turns to begin, after one untimed."""
    seen = defaultdict(list)
    for number in range(count + 1):
        turn = number % len(ways)
        for way in ways[turn:] + ways[:turn]:
            prepare()
            gc.collect()
            for name, seconds in way().items():
                seen[name].extend([seconds] if number else [])
    return {name: statistics.median(seconds) for name, seconds in seen.items()}


def _saves(workload, local, options, count):
    """The seconds of saves with and without `local`, and the step that both jobs end on."""
    bare, state, steps = Bare(workload, local), workload.state, iter(range(1 << 30))
    settings = {"keep_last": 1, "storage_options": options}

    def save(name, checkpointer, **how):
        dist.barrier()
        began = time.perf_counter()
        future = checkpointer.save(next(steps), state, **how)
        paused = time.perf_counter()
        future.result()
        pause, done = slowest(paused - began, time.perf_counter() - began)
        checkpointer.wait()  # Or the next contender would pay for this one's clean-up.
        return {f"{name} pause": pause, f"{name} done": done}

    with (
        shardkeep.Checkpointer(f"{BUCKET}/plain", **settings) as plain,
        failing_job(f"{BUCKET}/fast", local=local, **settings) as fast,
    ):
        save_fast = functools.partial(save, "fast", fast, durable=False)
        for _ in range(WARM_UP):  # The first is flushed to the root, and `wait` sees that end.
            save_fast()
        ways = [save_fast, functools.partial(save, "plain", plain), bare.measure]
        medians = _interleaved(ways, count, workload.change)
        bare.used.unlink()
        last = next(steps)
        fast.save(last, state, durable=False).result()
        plain.save(last, state).result()
    return medians, last


def _resumes(workload, local, options, direct, count, step):
    """Each is the first call of a new Checkpointer, as after a restart."""

    def resume(name, root, source, **settings):
        dist.barrier()
        began = time.perf_counter()
        with failing_job(root, **settings) as checkpointer:
            opened = time.perf_counter()
            resumed = checkpointer.resume(workload.state)
            opening, seconds = slowest(opened - began, time.perf_counter() - opened)
        if resumed.step != step or not resumed.path.startswith(source):
            raise AssertionError(f"expected step {step} from {source}, but got {resumed.path}")
        workload.check()
        return {f"{name} open": opening, f"{name} resume": seconds}

    def from_tier():
        if dist.get_rank() == 1:
            shutil.rmtree(local)
            local.mkdir()
        return resume("tier", f"{BUCKET}/fast", str(local), local=local, storage_options=options)

    ways = [
        from_tier,
        functools.partial(resume, "root", f"{BUCKET}/plain", BUCKET, storage_options=options),
        functools.partial(resume, "direct", f"{BUCKET}/plain", BUCKET, storage_options=direct),
    ]
    return _interleaved(ways, count, workload.forget)


def _saves_and_resumes(rank, nodes, options, direct, size, count):
    workload, local = workloads.large(size=size), nodes / str(rank)
    local.mkdir()
    saves, step = _saves(workload, local, options, count)
    return saves | _resumes(workload, local, options, direct, count, step)


@functools.cache
def _replica(size):
    """A rank keeps it from one call to the next."""
    return workloads.large(None, size=size)


def _save_replica(rank, options, size):
    with shardkeep.Checkpointer(f"{BUCKET}/ddp", storage_options=options) as checkpointer:
        checkpointer.save(1, _replica(size).state)
    return _replica(size).nbytes


def _resume_replica(rank, options, size):
    workload = _replica(size)
    workload.forget()
    with shardkeep.Checkpointer(f"{BUCKET}/ddp", storage_options=options) as checkpointer:
        seconds = timed(checkpointer.resume, workload.state)
    workload.check()
    return seconds


def _read_once(direct, size, count):
    """The bytes of the state, the most that the server sent for one resume, and the seconds."""
    sent, seconds = [], []
    with Proxy(direct, latency=DELAY) as proxy, Group(4) as group:
        options, answers = proxy.options, proxy.reply_sizes
        nbytes = group.run(_save_replica, options, size, timeout=3600)[0]
        for _ in range(count):
            answers.clear()
            seconds.append(group.run(_resume_replica, options, size, timeout=3600)[0])
            sent.append(sum(answers))
    return nbytes, max(sent), statistics.median(seconds)


def _print_seconds(name, r):
    def row(title, *measures):
        return [title, *(f"{r[measure]:.3f}" if measure else "" for measure in measures)]

    table(
        f"{name}: a save",
        ["Seconds", "Pause", "Until safe"],
        [
            row("With `durable=False`", "fast pause", "fast done"),
            row("Without `local`, to the root", "plain pause", "plain done"),
            row("A bare write to `local`, over a used file", None, "write"),
            row("A bare exchange", None, "exchange"),
            row("The write and the exchange", None, "bare"),
            row("Those, and the write of the partner's copy", None, "bare with copy"),
            row("The write and the exchange, with a new file", None, "bare with new file"),
        ],
    )
    table(
        f"{name}: a resume",
        ["Seconds", "Opening", "Resume"],
        [
            row("From the tier, with one node wiped", "tier open", "tier resume"),
            row("From the root", "root open", "root resume"),
            row("From the root, with no proxy and no delay", "direct open", "direct resume"),
        ],
    )


def tier(folder, count, tmpfs=Path("/dev/shm"), size=1.0):
    if not s3.minio():
        print("\nMinIO is not installed, so the fast tier is not measured.")
        return []
    if (free := shutil.disk_usage(tmpfs).free) < ROOM * size:
        print(
            f"\nThe fast tier is not measured: it needs {ROOM * size / 1e9:.1f} GB in {tmpfs}, "
            f"which has {free / 1e9:.1f}. Choose another --local, or a smaller --size."
        )
        return []
    name = "Large" if size == 1 else f"{size:g} of Large"

    def on_nodes(function, *args):
        with tempfile.TemporaryDirectory(prefix="shardkeep-bench-", dir=tmpfs) as nodes:
            return on_ranks(2, function, Path(nodes).resolve(), *args)[0]

    with s3.serve(folder) as direct, Proxy(direct, latency=DELAY) as proxy:
        options = proxy.options
        fsspec.filesystem("s3", **direct).mkdir(BUCKET)
        r = on_nodes(_saves_and_resumes, options, direct, size, count)
        _print_seconds(name, r)
        nbytes, sent, seconds = _read_once(direct, size, count)
        table(
            f"{name}, whole on each of 4 ranks as under DDP: a resume from the root",
            ["Bytes of the state", "Bytes that the server sent", "Seconds"],
            [[f"{nbytes:,}", f"{sent:,}", f"{seconds:.3f}"]],
        )
        lost_steps.print_runs(name, *on_nodes(lost_steps.measure, BUCKET, options, size, count))
    return [
        target(f"{name}: {measure}", value, limit)
        for measure, value, limit in (
            ("pause, fast / without `local`", r["fast pause"] / r["plain pause"], 1.2),
            ("until safe / a bare write and exchange", r["fast done"] / r["bare"], 1.5),
            ("until safe / those, and a second write", r["fast done"] / r["bare with copy"], None),
            ("until safe / those, to a new file", r["fast done"] / r["bare with new file"], None),
            ("resume, a node wiped / from the root", r["tier resume"] / r["root resume"], 0.5),
            ("resume, a node wiped / with no proxy", r["tier resume"] / r["direct resume"], None),
            ("DDP on 4 ranks, bytes read / the state", sent / nbytes, 1.1),
        )
    ]
