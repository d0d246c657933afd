"""How long an upload of 64 MiB keeps the training thread from the GIL, through each client."""

import os
import statistics
import threading
import time
from urllib.parse import urlsplit

from benchmarks import timing
from harness import clouds, s3
from shardkeep.shard_io.storage.paths import locate

SIZE = 64 << 20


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


def uploads(folder, count):
    data, stalls = memoryview(bytearray(os.urandom(SIZE))), {}
    with s3.serve(folder) as options:
        stalls["S3"] = _stalls("s3", urlsplit(options["endpoint_url"]).port, data, count)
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
    worst = max(max(uploading) / copying for copying, *uploading in stalls.values())
    return [timing.target("An upload's stall / one copy's", worst, 0.25)]
