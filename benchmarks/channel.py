"""The real channel over a real TCPStore, with clients that are threads in a few processes."""

import multiprocessing
import os
import resource
import statistics
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import torch.distributed as dist

from benchmarks.timing import table, target
from harness import loopback
from shardkeep.common.deadline import Deadline
from shardkeep.coordinator.comm.channel import Channel
from shardkeep.coordinator.comm.messages import Round

SIZES = (256, 1024)
CLIENTS_IN_A_PROCESS = 64
COUNT = Round[bytes, int]("count")
ROUNDS = 10
IDLE_SECONDS = 5
REPORT = bytes(200)


def _size(value):
    if isinstance(value, list):
        return sum(map(_size, value))
    return len(value) if isinstance(value, str | bytes) else 8 * isinstance(value, int)


class Counting:
    """Stands for a Store, and adds up the requests and the bytes of keys and values, both ways."""

    def __init__(self, store, counts):
        self._store, self._counts = store, counts

    def clone(self):
        return Counting(self._store.clone(), self._counts)

    def __getattr__(self, name):
        if name == "underlying_store":
            raise AttributeError(name)
        method = getattr(self._store, name)

        def request(*args):
            count = [2 if name in ("get", "multi_get") else 1, _size(list(args))]  # These wait too.
            self._counts.append(count)
            result = method(*args)
            count[1] += _size(result)
            return result

        return request


def _clients(port, ranks, size, between_processes, results):
    """For each phase and rank: when it began and ended, and its requests and bytes."""
    # Every thread that waits for the GIL wakes at this interval, and here there are hundreds.
    sys.setswitchinterval(1)
    store = dist.TCPStore("127.0.0.1", port, is_master=False)
    together = threading.Barrier(len(ranks), action=between_processes.wait)

    def client(rank):
        counts, phases = [], {}

        def phase(name, call):
            together.wait()
            before, began = len(counts), time.monotonic()
            result = call()
            ended = time.monotonic()
            together.wait()
            phases[name] = began, ended, *map(sum, zip([0, 0], *counts[before:], strict=True))
            return result

        def rounds():
            for _ in range(ROUNDS):
                with link.round(COUNT) as count:
                    if reports := count.gather(REPORT):
                        count.broadcast(len(reports))
                assert count.answer == size

        def idle():
            with link.round(COUNT) as count:
                if count.gather(REPORT[:0]):
                    time.sleep(IDLE_SECONDS)

        link = Channel(rank, size, Deadline(300))
        phase("open", lambda: link.connect(Counting(store, counts)))
        phase("rounds", rounds)
        phase("idle", idle)
        phase("close", link.close)
        return rank, phases

    with ThreadPoolExecutor(len(ranks)) as pool:
        results.put(dict(pool.map(client, ranks)))


def _run(size):
    """For each phase: its seconds, all requests, rank 0's requests, and all bytes."""
    context, port = multiprocessing.get_context("forkserver"), loopback.free_port()
    context.set_forkserver_preload(["benchmarks.channel"])
    host = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
    # Rank 0 has a process to itself, as in a job.
    count = size // CLIENTS_IN_A_PROCESS
    shares = [[0], *(range(1 + at, size, count) for at in range(count))]
    results, barrier = context.Queue(), context.Barrier(len(shares))
    processes = [
        context.Process(target=_clients, args=(port, ranks, size, barrier, results), daemon=True)
        for ranks in shares
    ]
    for process in processes:
        process.start()
    ranks = {rank: it for _ in processes for rank, it in results.get(timeout=900).items()}
    for process in processes:
        process.join()
    del host
    figures = {}
    for name in ranks[0]:
        began, ended, requests, nbytes = zip(*(it[name] for it in ranks.values()), strict=True)
        whole = max(ended) - min(began), sum(requests), ranks[0][name][2], sum(nbytes)
        figures[name] = [it / (ROUNDS if name == "rounds" else 1) for it in whole]
    return figures


def _runs(count):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # torch looks up the name of each connection's peer, and logs that loopback has none.
    os.environ.update(RES_OPTIONS="attempts:0", TORCH_CPP_LOG_LEVEL="ERROR")
    return [{size: _run(size) for size in SIZES} for _ in range(count)]


def channel(folder, count):
    # A process has one fork server, which keeps the environment of the section that began it.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        runs = fresh.submit(_runs, count).result()
    names = {"open": "Opening", "rounds": "One round", "close": "Closing"}
    medians = {
        (name, size): [*map(statistics.median, zip(*(r[size][name] for r in runs), strict=True))]
        for name in (*names, "idle")
        for size in SIZES
    }
    table(
        f"The channel, with reports of {len(REPORT)} bytes",
        ["What", "Clients", "Seconds", "Requests", "Of rank 0", "MB"],
        [
            [
                names[name],
                size,
                f"{seconds:.3f}",
                f"{every:,.0f}",
                f"{own:.0f}",
                f"{nbytes / 1e6:.2f}",
            ]
            for (name, size), (seconds, every, own, nbytes) in medians.items()
            if name in names
        ],
    )
    small, large = SIZES
    polls = (medians["idle", large][1] - medians["rounds", large][1]) / large
    return [
        *(
            target(f"{names[name]}, {large} clients / {small}: {what}", ratio, 5)
            for name in ("open", "rounds")
            for what, at in (("time", 0), ("requests", 1), ("bytes", 3))
            for ratio in [medians[name, large][at] / medians[name, small][at]]
        ),
        target("A waiting rank's requests in a second", polls / medians["idle", large][0], 1.1, ""),
    ]
