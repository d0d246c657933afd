"""Pauses, restores and lost training on one GPU, beside the peers and the hardware's limit."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from benchmarks import contenders, timing, training, workloads
from benchmarks.contenders import Hardware, Overlapped, OverlappedDCP, Shardkeep, TunedDCP
from benchmarks.speed import LIMIT, OURS, on_ranks
from benchmarks.timing import target
from shardkeep.common import devices
from shardkeep.common.deadline import Deadline
from shardkeep.common.schema import WriteBatch
from shardkeep.saving.stage import Stager
from shardkeep.shard_io.buffers import Buffer
from shardkeep.shard_io.write.chunk_queue import ChunkQueue, OutageLimits
from shardkeep.shard_io.write.pool import StagingPool


class PinnedHardware(Hardware):
    """Its copies are between the device and pinned memory."""

    def __init__(self, workload, folder):
        super().__init__(workload, folder)
        address = self.warm[0].data_ptr()
        assert not int(torch.cuda.cudart().cudaHostRegister(address, len(self.view), 0))

    def copy(self, targets, sources):
        for to, source in zip(targets, sources, strict=True):
            to.copy_(source, non_blocking=True)
        torch.cuda.synchronize()

    def start(self, step):
        self.copy(self.warm, self.workload.locals)
        return self._write

    def upload(self):
        self.copy(self.workload.locals, self.warm)

    def close(self):
        torch.cuda.cudart().cudaHostUnregister(self.warm[0].data_ptr())


def _compare(rank, build, kinds, folder, count):
    workload = build(device="cuda")
    hardware = PinnedHardware(workload, f"{folder}/raw")
    hardware.start(0)
    upload = statistics.median(timing.timed(hardware.upload) for _ in range(count))
    pairs = [(k(workload, f"{folder}/{k.__name__}"), f"{folder}/{k.__name__}") for k in kinds]
    results = timing.rounds(workload, [(hardware, f"{folder}/raw"), *pairs], count)
    results[LIMIT]["restore"] = max(results[LIMIT]["restore"], upload)
    return results


class Case(NamedTuple):
    """A workload, its peers, and the targets for the pause and the restore."""

    title: str
    build: Callable
    peers: list
    pause: float
    restore: float


CASES = [
    Case("Large", workloads.large, [TunedDCP], pause=1.2, restore=1.3),
    Case("Large as live objects", workloads.fsdp2, [], pause=1.2, restore=1.3),
    # DCP would take minutes. Python's work for each tensor sets these targets.
    Case("Many", workloads.many, [], pause=2, restore=4),
]


def cuda(folder, count):
    if not torch.cuda.device_count():
        print("\nThere is no GPU, so CUDA is not measured.")
        return []
    rows, copies = [], {}
    for title, build, peers, pause, restore in CASES:
        kinds = [Shardkeep, *peers]
        results = on_ranks(1, _compare, build, kinds, folder / build.__name__, count)[0]
        timing.times_table(f"{title} on {torch.cuda.get_device_name()}", results)
        copies[build] = results[LIMIT]["pause"]
        limits = [
            ("pause", LIMIT, "a pinned copy to the host", pause),
            ("restore", LIMIT, "the slower of the read and the copy", restore),
            *((it, peer.name, peer.name, 0.5) for peer in peers for it in ("pause", "restore")),
        ]
        for measure, other, label, limit in limits:
            ratio = results[OURS][measure] / results[other][measure]
            rows.append(target(f"{title} on the GPU: {measure} / {label}", ratio, limit))
    return rows + _while_training(folder, count, copies[workloads.fsdp2])


def _while_training(folder, count, pinned_copy):
    kinds = [Shardkeep, Overlapped, TunedDCP, OverlappedDCP]
    kinds += contenders.installed(contenders.TorchCheckpointing)
    title = f"Training Large on {torch.cuda.get_device_name()}"
    results = training.compare(title, 1, "cuda", kinds, folder, count, every_step=True)
    ours, overlapped = results[OURS], results[Overlapped.name]
    return [
        target("On the GPU: the first pause / a later one", ours["first"] / ours["pause"], 1.5),
        target("With overlap: pause / a pinned copy", overlapped["pause"] / pinned_copy, 0.12),
    ]


def stager(folder, count):
    """The Python between a device and the writer, with no device: the copies do nothing."""
    tensors = [torch.empty(50_000_000, dtype=torch.uint8, device="meta")] * 80
    sizes = np.array([it.nbytes for it in tensors])
    batch = WriteBatch(
        np.arange(len(sizes)),
        sizes,
        0 * sizes,
        (),
        {torch.device("cuda")},
        lambda at: [tensors[at]],
    )
    deadline, seconds = Deadline(60), []
    staging = Stager(StagingPool(None), None, None, deadline, for_disk=True)
    with (
        mock.patch.object(devices, "Marker", _NoMarker),
        mock.patch.object(StagingPool, "pin_for", _nothing),
        mock.patch.object(Buffer, "_copy_in", _nothing),
    ):
        for _ in range(count + 1):
            began = time.perf_counter()
            staging.stage(batch, ChunkQueue(deadline, OutageLimits()), Future())
            seconds.append(time.perf_counter() - began)
    for_100_gb = statistics.median(seconds[1:]) * 100e9 / sizes.sum()
    return [target("The stager's Python for 100 GB", for_100_gb, 0.5, " s")]


def _nothing(*_):
    pass


class _NoMarker:
    __init__ = wait = _nothing
