"""What transfers cost the training process: the time for which they hold the GIL, and CPU time."""

import gc
import os
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import fsspec
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

import shardkeep
from benchmarks import contenders, growth, stores, timing
from harness import clouds, s3
from shardkeep.shard_io.storage.buckets import WRITES_AT_ONCE
from shardkeep.shard_io.storage.paths import locate

SIZE = 64 << 20
OBJECT_BYTES = 8 << 20


def _longest_stall(work):
    """The longest gap between the steps of a thread that, like torch, often gives up the GIL.

    A gap counts only as far as this process ran in it, since the server needs the cores too.
    """
    worker, longest = threading.Thread(target=work), 0.0
    last = time.perf_counter(), time.process_time()
    worker.start()
    while True:
        is_running = worker.is_alive()
        now = time.perf_counter(), time.process_time()
        longest, last = max(longest, min(now[0] - last[0], now[1] - last[1])), now
        if not is_running:
            return longest
        time.sleep(0.0002)


def _stalls(protocol, port, data, count):
    """The medians for one copy of the data, and for its upload through each client."""
    bucket = clouds.Bucket(protocol, port, "uploads")
    bucket.fsspec().mkdir(bucket.name)
    direct = locate(f"{bucket.url}/direct", bucket.storage_options)
    arrow = locate(f"{bucket.name}/arrow", filesystem=bucket.pyarrow())
    ways = (
        lambda: bytes(data),
        lambda: direct.write_nonatomic(data),
        lambda: arrow.write_nonatomic(data),
    )
    direct.write(b"")  # The first request builds the client.
    rounds = [[_longest_stall(way) for way in ways] for _ in range(count)]
    assert direct.stat().size == arrow.stat().size == SIZE
    return [statistics.median(seconds) for seconds in zip(*rounds, strict=True)]


def _not_blocked():
    """Seconds in which this thread has run or waited for a core. The server needs the cores too."""
    return (
        time.thread_time() + int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    )


def _blocked(finish):
    """Seconds for which a thread that launches small operations sleeps, until `finish` returns."""
    weights, has_finished = torch.ones(64, 64), contenders.in_background(finish)
    began = time.perf_counter() - _not_blocked()
    while not has_finished():
        weights @ weights
    return time.perf_counter() - _not_blocked() - began


def _blocked_by_saves(direct, count):
    """The medians for a save of ours over HTTPS, and for one by DCP's process of its own."""
    state, rounds = stores.llama().state, []
    fsspec.filesystem("s3", **direct).mkdir("saves")
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with (
        stores.real_store(direct) as options,
        shardkeep.Checkpointer("s3://saves/ours", keep_last=1, storage_options=options) as job,
    ):
        for step in range(count + 1):
            job.save(step, state)
            ours = _blocked(job.wait)
            writer = FsspecWriter("s3://saves/dcp", thread_count=16, sync_files=False, **options)
            in_process = AsyncCheckpointerType.PROCESS
            saved = dcp.async_save(state, storage_writer=writer, async_checkpointer_type=in_process)
            rounds.append((ours, _blocked(saved.result)))
    dist.destroy_process_group()
    return [statistics.median(seconds) for seconds in zip(*rounds[1:], strict=True)]


def uploads(folder, count):
    data, stalls = memoryview(bytearray(os.urandom(SIZE))), {}
    with s3.serve(folder) as options:
        stalls["S3"] = _stalls("s3", urlsplit(options["endpoint_url"]).port, data, count)
        ours, theirs = _blocked_by_saves(options, count)
    with clouds.serve_gcs() as port:
        stalls["GCS"] = _stalls("gs", port, data, count)
    if clouds.AZURITE.exists():
        with clouds.serve_azure() as port:
            stalls["Azure"] = _stalls("az", port, data, count)
    timing.table(
        "The training thread's longest stall for 64 MiB, in ms",
        ["Store", "One copy with `bytes`", "Upload through fsspec", "Upload through pyarrow"],
        [[name, *(f"{1000 * it:.1f}" for it in found)] for name, found in stalls.items()],
    )
    timing.table(
        "The training thread's time blocked while 0.26 GB go up over HTTPS, in ms",
        ["Shardkeep", "DCP, in a process of its own"],
        [[f"{1000 * ours:.0f}", f"{1000 * theirs:.0f}"]],
    )
    worst = max(max(uploading) / copying for copying, *uploading in stalls.values())
    return [
        timing.target("An upload's stall / one copy's", worst, 0.25),
        timing.target("Blocked by an upload / by DCP's process", ours / theirs, 1),
    ]


class _PlainS3fs:
    """The same bytes through s3fs's own calls, with as many requests in flight and as large."""

    def __init__(self, options, nbytes):
        self._fs, self._memory = fsspec.filesystem("s3", **options), memoryview(bytearray(nbytes))
        self._starts = range(0, nbytes, OBJECT_BYTES)

    def _put(self, at):
        self._fs.pipe_file(f"{stores.BUCKET}/plain/{at}", bytes(self._memory[at:][:OBJECT_BYTES]))

    def _get(self, at):
        self._memory[at:][:OBJECT_BYTES] = self._fs.cat_file(f"{stores.BUCKET}/plain/{at}")

    def _each(self, request):
        with ThreadPoolExecutor(WRITES_AT_ONCE) as pool:
            list(pool.map(request, self._starts))

    def upload(self):
        self._each(self._put)

    def download(self):
        self._each(self._get)


def https(folder, count):
    """The CPU time of this process, for 0.52 GB. That of a save leaves out the pause."""
    workload, rounds = stores.llama(layers=25), []
    with s3.serve(folder) as direct, stores.real_store(direct) as options:
        stores.make_bucket(direct)
        others = _PlainS3fs(options, workload.nbytes), stores.Bare(options, workload.nbytes)
        root = f"s3://{stores.BUCKET}/run"
        with shardkeep.Checkpointer(root, keep_last=1, storage_options=options) as job:
            for step in range(min(count, 2) + 1):
                gc.collect()
                job.save(step, workload.state)
                began = time.process_time()
                job.wait()
                seconds = [time.process_time() - began]
                workload.forget()
                seconds.append(growth.seconds(lambda: job.resume(workload.state)))
                workload.check()
                seconds += [
                    growth.seconds(it) for way in others for it in (way.upload, way.download)
                ]
                rounds.append(seconds)
    for_a_gb = [
        statistics.median(it) * 1e9 / workload.nbytes for it in zip(*rounds[1:], strict=True)
    ]
    ours, plain, bare = for_a_gb[:2], for_a_gb[2:4], for_a_gb[4:]
    ways = {"Shardkeep": ours, "s3fs": plain, "Bare TLS, with no signatures or checksums": bare}
    timing.table(
        "The client's CPU seconds for each GB over HTTPS",
        ["", "Up", "Down"],
        [[name, f"{up:.2f}", f"{down:.2f}"] for name, (up, down) in ways.items()],
    )
    return [
        timing.target("Client CPU over HTTPS, up / s3fs's", ours[0] / plain[0], 0.5),
        timing.target("Client CPU over HTTPS, down / s3fs's", ours[1] / plain[1], 0.6),
    ]
