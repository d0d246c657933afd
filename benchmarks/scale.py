"""The real rounds of saves and a resume over a real TCPStore, among many simulated ranks."""

import gc
import multiprocessing
import os
import resource
import sys
import threading
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch.distributed as dist

from benchmarks import simulated_rank
from benchmarks.simulated_rank import Job, Rank
from benchmarks.timing import table, target
from harness import loopback
from shardkeep.common.deadline import Deadline
from shardkeep.coordinator.comm.channel import Channel
from shardkeep.coordinator.comm.peer_links import PeerLinks

SIZES = (1024, 4096)
LARGEST = 16384
RANKS_IN_A_PROCESS = 128
LAYOUTS = {"FSDP2": lambda size: size, "HSDP": lambda size: size // 8, "DDP": lambda size: 1}
PHASES = {
    "Opening": Rank.open,
    "First save": Rank.save,
    "Later save": Rank.save,
    "Resume": Rank.resume,
    "": Rank.open_local_tier,
    "Fast save": Rank.fast_save,
}


def _store_so_far():
    """The bytes that this process, which hosts the Store, has read and written; and its seconds."""
    counts = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return np.array([int(counts["rchar"]) + int(counts["wchar"]), time.process_time()])


def _run_ranks(job, numbers, port, barrier, results):
    """In each phase, all ranks begin together, and this process reports its seconds and links."""
    gc.disable()
    # Every thread that waits for the GIL wakes at this interval, and here there are hundreds.
    sys.setswitchinterval(1)
    simulated_rank.install()
    store = dist.TCPStore("127.0.0.1", port, is_master=False)
    ranks, so_far = [Rank(job, number, store) for number in numbers], []

    def meet():
        so_far.append((time.process_time(), sum(len(rank.peers) for rank in ranks)))
        barrier.wait()  # The host of the Store takes its readings between these two.
        barrier.wait()

    def run(rank):
        try:
            for phase in (*PHASES.values(), Rank.close):
                together.wait()
                phase(rank)
        except Exception:
            traceback.print_exc()
            barrier.abort()
            os._exit(1)

    together = threading.Barrier(len(ranks), action=meet)
    with ThreadPoolExecutor(len(ranks)) as pool:
        list(pool.map(run, ranks))
    results.put((numbers[0], np.diff(so_far, axis=0)))


def _cost_of_a_link(port):
    """What one end of a real link costs the Store. Simulated ranks only count theirs."""
    store, count = dist.TCPStore("127.0.0.1", port, is_master=False), 50

    def end(rank):
        channel = Channel(rank, 2, Deadline())
        channel.connect(dist.PrefixStore("links", store))
        for number in range(count):
            (links := PeerLinks(channel, str(number))).connect([1 - rank])
            assert not links.failures
            both.wait(60)  # Dropping a link would fail an end that is still connecting.
        channel.close()

    both = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(end, range(2)))
    return 2 * count


def _measure(job):
    """For each phase: the Store's bytes and seconds, and rank 0's seconds."""
    context, port = multiprocessing.get_context("forkserver"), loopback.free_port()
    context.set_forkserver_preload(["benchmarks.scale"])
    host = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
    with ProcessPoolExecutor(1, context) as pool:
        pool.submit(int).result()
        before, ends = _store_so_far(), pool.submit(_cost_of_a_link, port).result()
        link = (_store_so_far() - before) / ends
    job.folder.mkdir()
    # Rank 0 has a process to itself, as in a job.
    count = -(-job.size // RANKS_IN_A_PROCESS)
    shares = [[0], *(range(1 + at, job.size, count) for at in range(count))]
    results, barrier = context.Queue(), context.Barrier(len(shares) + 1)
    processes = [
        context.Process(target=_run_ranks, args=(job, it, port, barrier, results), daemon=True)
        for it in shares
    ]
    for process in processes:
        process.start()
    readings = []
    for _ in range(len(PHASES) + 1):
        barrier.wait(1800)
        readings.append(_store_so_far())
        barrier.wait()
    by_process = dict(results.get(timeout=1800) for _ in processes)
    for process in processes:
        process.join()
    del host
    of_store = np.diff(readings, axis=0) + sum(by_process.values())[:, 1:] * link
    return dict(zip(PHASES, np.hstack([of_store, by_process[0][:, :1]]), strict=True))


def _measure_all(folder, sizes, layouts):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # torch looks up the name of each connection's peer, and logs that loopback has none.
    os.environ.update(RES_OPTIONS="attempts:0", TORCH_CPP_LOG_LEVEL="ERROR")
    return {
        (name, size): _measure(Job(folder / f"{name}-{size}", size, LAYOUTS[name](size)))
        for name in layouts
        for size in sizes
    }


def ranks(folder, count, sizes=SIZES, layouts=tuple(LAYOUTS)):
    """It runs once, whatever `count` is, since it takes minutes and its bytes do not vary."""
    # A process has one fork server, which keeps the environment of the section that began it.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        figures = fresh.submit(_measure_all, folder, sizes, layouts).result()
    return _report(figures, sizes, layouts)


def _report(figures, sizes, layouts):
    (small, large), phases = sizes, list(filter(None, PHASES))
    units = {"Through the Store (MB)": 1e6, "The Store's time (s)": 1, "Rank 0's time (s)": 1}
    growth = {
        (name, phase): figures[name, large][phase] / figures[name, small][phase]
        for name in layouts
        for phase in phases
    }
    # Each further step of four times the ranks is taken to cost what the measured one does.
    steps = np.log(LARGEST / large) / np.log(large / small)
    estimates = {
        (name, phase): figures[name, large][phase] * np.maximum(ratios, large / small) ** steps
        for (name, phase), ratios in growth.items()
    }
    rows = []
    for (name, phase), estimate in estimates.items():
        columns = zip(*(figures[name, size][phase] for size in sizes), estimate, strict=True)
        cells = zip(columns, units.values(), strict=True)
        rows.append([name, phase, *(" / ".join(f"{n / by:.3g}" for n in it) for it, by in cells)])
    title = f"{small:,} ranks / {large:,} ranks / an estimate for {LARGEST:,}"
    table(title, ["Layout", "What", *units], rows)
    worst, first, later = (
        np.max([it for (_, phase), it in among.items() if phase in wanted], axis=0)
        for among, wanted in [
            (growth, phases[1:]),
            (estimates, ["First save"]),
            (estimates, ["Later save"]),
        ]
    )
    return [
        target(f"{large:,} ranks / {small:,}: the Store's bytes, at worst", worst[0], 5),
        target(f"{large:,} ranks / {small:,}: rank 0's time, at worst", worst[2], 5),
        target(f"{LARGEST:,} ranks: through the Store in a first save", first[0] / 1e9, 1, " GB"),
        target(f"{LARGEST:,} ranks: the Store's time in a later save", later[1], 1, " s"),
    ]
