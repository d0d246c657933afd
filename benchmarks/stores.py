"""Every path to and from an object store, through a proxy that is as slow as a real one."""

import contextlib
import gc
import http.client
import json
import multiprocessing
import shutil
import ssl
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import fsspec
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter

import shardkeep
from benchmarks import timing, workloads
from harness import proxy, s3

CONNECTIONS = 16
BUCKET = "stores"
ROWS = {  # Each measure, what it is compared with, and the target.
    "Save": ("bare upload", 1.5),
    "Resume": ("bare download", 1.5),
    "verify": ("bare download", None),
    "Export to the store": ("bare upload", 1.5),
    "Export from the store": ("bare download", 1.5),
    "copy to the store": ("bare upload", 1.5),
    "copy from the store": ("bare download", 1.5),
    "Restore of a torch file": ("bare download", 2),
    "Restore of a DCP directory": ("bare download", 2),
    "copy within the store": ("copy on the server", 6),
    "One-shot save of 5 MB": ("one PUT", 3),
}


def _serve(direct, share, pipe):
    with proxy.Proxy(direct, proxy.seeded(0, share, ["hang"]), **proxy.REAL) as server:
        pipe.send(server.options)
        pipe.recv()
        pipe.send(server.injected)


@contextlib.contextmanager
def real_store(direct, hanging=0.0):
    """Yield the options for a proxy in a process of its own, where it shares no GIL with us."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(direct, hanging, theirs), daemon=True)
    process.start()
    try:
        yield ours.recv()
    finally:
        ours.send(None)
        if count := ours.recv():
            print(f"\n{count} requests hung.")
        process.join()


class Bare:
    """Unsigned requests with no checksums, over connections that are already open."""

    def __init__(self, options, nbytes):
        trust = ssl.create_default_context(cafile=options["client_kwargs"]["verify"])
        address = urlsplit(options["endpoint_url"]).netloc
        self.links = [
            http.client.HTTPSConnection(address, context=trust) for _ in range(CONNECTIONS)
        ]
        self.parts = [bytearray(nbytes // CONNECTIONS) for _ in self.links]

    def _request(self, number, method, name, body=None, headers=()):
        self.links[number].request(method, f"/{BUCKET}/{name}-{number}", body, dict(headers))
        reply = self.links[number].getresponse()
        assert reply.status == 200, reply.read()
        return reply.readinto(self.parts[number]) if method == "GET" else reply.read()

    def _each(self, request):
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            list(pool.map(request, range(CONNECTIONS)))

    def upload(self):
        self._each(lambda n: self._request(n, "PUT", "bare", self.parts[n]))

    def download(self):
        self._each(lambda n: self._request(n, "GET", "bare"))

    def copy(self):
        source = "x-amz-copy-source", f"/{BUCKET}/bare-"
        self._each(lambda n: self._request(n, "PUT", "again", b"", {source[0]: f"{source[1]}{n}"}))

    def put(self):
        self._request(0, "PUT", "small", memoryview(self.parts[0])[:5_000_000])


def llama(layers=12):
    """A Llama's weights, of width 640. With 12 layers they are 111 tensors, and 0.26 GB."""
    shapes = {"embed": (4000, 640), "head": (4000, 640), "norm": (640,)}
    for layer in range(layers):
        shapes |= {f"{layer}.{name}": (640, 640) for name in "qkvo"}
        shapes |= {f"{layer}.{name}": (1728, 640) for name in ("gate", "up", "down")}
        shapes |= {f"{layer}.norm{number}": (640,) for number in (1, 2)}
    return workloads.of_shapes(["model"], shapes, None)


def calls(workload, folder, options, job, run):
    """The measured calls of one round, in an order in which each finds what it reads."""
    state, store, remote = workload.state, f"s3://{BUCKET}", {"storage_options": options}
    disk, there, small = folder / "disk", f"{store}/round/{run}", {"w": torch.ones(1_250_000)}
    root, out = f"{store}/run", folder / "round" / run
    return {
        "Save": lambda: job.save(0, state).result(),
        "Resume": lambda: job.resume(state),
        "verify": lambda: shardkeep.verify(root, **remote),
        "Export to the store": lambda: shardkeep.export(disk, f"{there}/model.pt", **remote),
        "Export from the store": lambda: shardkeep.export(root, out / "model.pt", **remote),
        "copy to the store": lambda: shardkeep.copy(disk, f"{there}/up", **remote),
        "copy from the store": lambda: shardkeep.copy(root, out / "down", **remote),
        "Restore of a torch file": lambda: shardkeep.restore(f"{store}/torch.pt", state, **remote),
        "Restore of a DCP directory": lambda: shardkeep.restore(f"{store}/dcp", state, **remote),
        "copy within the store": lambda: shardkeep.copy(root, f"{there}/within", **remote),
        "One-shot save of 5 MB": lambda: shardkeep.save(small, f"{there}/best", **remote),
    }


def _references(workload, options):
    bare = Bare(options, workload.nbytes)

    def save_with_dcp():
        where = f"s3://{BUCKET}/round/dcp"
        writer = FsspecWriter(where, thread_count=CONNECTIONS, sync_files=False, **options)
        dcp.save(workload.state, storage_writer=writer, no_dist=True)

    return {
        "bare upload": bare.upload,
        "bare download": bare.download,
        "copy on the server": bare.copy,
        "one PUT": bare.put,
        "DCP's save": save_with_dcp,
    }


def make_bucket(direct):
    """One that takes `Bare`'s unsigned requests. Returns a client."""
    client = fsspec.filesystem("s3", **direct)
    client.mkdir(BUCKET)
    rule = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:PutObject"]}
    rule["Resource"] = f"arn:aws:s3:::{BUCKET}/*"
    policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    client.call_s3("put_bucket_policy", Bucket=BUCKET, Policy=policy)
    return client


def prepare(workload, folder, direct):
    client = make_bucket(direct)
    shardkeep.save(workload.state, folder / "disk")
    with client.open(f"{BUCKET}/torch.pt", "wb") as file:
        torch.save(workload.state, file)
    writer = FsspecWriter(f"s3://{BUCKET}/dcp", thread_count=4, sync_files=False, **direct)
    dcp.save(workload.state, storage_writer=writer, no_dist=True)
    return client


def _measure(workload, folder, count, client, healthy, hanging):
    """The seconds of each round, by measure and by "healthy", "hanging" or the healthy "CPU"."""
    seconds, references = defaultdict(list), _references(workload, healthy)
    for _ in range(count + 1):
        for run, options in (("healthy", healthy), ("hanging", hanging)):
            with shardkeep.Checkpointer(f"s3://{BUCKET}/run", storage_options=options) as job:
                job.save(0, workload.state).result()  # A job's first save also claims the root.
                ours = calls(workload, folder, options, job, run)
                for name, call in (references | ours if run == "healthy" else ours).items():
                    if name.startswith(("Resume", "Restore")):
                        workload.forget()
                    gc.collect()
                    began, cpu = time.perf_counter(), time.process_time()
                    call()
                    seconds[name, run].append(time.perf_counter() - began)
                    if run == "healthy":
                        seconds[name, "CPU"].append(time.process_time() - cpu)
                    workload.check()
            client.rm([f"{BUCKET}/run", f"{BUCKET}/round"], recursive=True)
            shutil.rmtree(folder / "round")
    return {key: rounds[1:] for key, rounds in seconds.items()}


def stores(folder, count):
    if not s3.minio():
        print("\nMinIO is not installed, so object storage is not measured.")
        return []
    workload = llama()
    with (
        s3.serve(folder / "minio") as direct,
        real_store(direct) as healthy,
        real_store(direct, hanging=0.01) as hanging,
    ):
        client = prepare(workload, folder, direct)
        seconds = _measure(workload, folder, count, client, healthy, hanging)
    usual = {name: statistics.median(it) for (name, run), it in seconds.items() if run == "healthy"}
    # Means, because a median would leave out the rounds in which a request hung.
    slowed = {name: sum(seconds[name, "hanging"]) / sum(seconds[name, "healthy"]) for name in ROWS}
    timing.table(
        "0.26 GB at 20 MB/s for each connection, in seconds",
        [
            "",
            "Median",
            "CPU",
            "With 1% hanging: mean / healthy mean",
            "Slowest round with 1% hanging",
        ],
        [
            [name, f"{median:.2f}", f"{statistics.median(seconds[name, 'CPU']):.2f}"]
            + (
                [f"{slowed[name]:.2f}x", f"{max(seconds[name, 'hanging']):.2f}"]
                if name in ROWS
                else ["", ""]
            )
            for name, median in usual.items()
        ],
    )
    return [
        *(
            timing.target(f"{name} / {other}", usual[name] / usual[other], limit)
            for name, (other, limit) in ROWS.items()
        ),
        timing.target("Save / DCP's, 16 threads", usual["Save"] / usual["DCP's save"], 0.5),
        timing.target("With 1% hanging / healthy, the worst", max(slowed.values()), 1.5),
    ]
