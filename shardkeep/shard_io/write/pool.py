"""The host memory that a save copies into, and the sizes of its blocks and chunks."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch

from shardkeep.common.deadline import Deadline
from shardkeep.common.threads import DaemonThreadPool, Task
from shardkeep.errors import CheckpointError, warn
from shardkeep.shard_io import buffers
from shardkeep.shard_io.buffers import Buffer
from shardkeep.shard_io.free_memory import TIGHT_BYTES, address_space_left, free_bytes
from shardkeep.shard_io.storage.base import COPYING_WRITES
from shardkeep.shard_io.storage.buckets import WRITES_AT_ONCE

LEAST_BYTES = 4096
BLOCK_BYTES = 256 << 10
"""Small enough that a read at another world size wastes little at the ends of its ranges."""

_LEAST_BLOCK_BYTES = 16 << 10
_LOCAL_CHUNK_BYTES = 8 << 20
_LEAST_DEFAULT_BYTES = 16 << 20


class Slots(NamedTuple):
    """A buffer, cut into slots that each hold one chunk."""

    buffer: Buffer
    size: int

    def how_many(self) -> int:
        return self.buffer.size // self.size

    def can_hold(self, region_sizes: Iterable[int]) -> bool:
        """Whether no slot has to be used twice."""
        return sum(-(-size // self.size) for size in region_sizes) <= self.how_many()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _power_of_two(at_most: int) -> int:
    return 1 << (max(LEAST_BYTES, at_most).bit_length() - 1)


def object_size(shard_size: int) -> int:
    """Small enough to give every connection work, and large enough that the objects stay few."""
    for_connections = min(8 << 20, max(512 << 10, _power_of_two(shard_size // WRITES_AT_ONCE)))
    return min(64 << 20, max(for_connections, _power_of_two(shard_size // 512)))


class _AllocationRefused(Exception):
    """The system would not give a buffer of this size."""

    def __init__(self, size: int) -> None:
        self.size = size


def _allocate(size: int) -> Buffer:
    """With room to grow where address space is free, so that a larger state keeps the old pages."""
    if address_space_left() == math.inf:
        with contextlib.suppress(OSError, MemoryError):
            return Buffer(size, capacity=2 * size)
    try:
        return Buffer(size)
    except (OSError, MemoryError) as error:
        raise _AllocationRefused(size) from error


class StagingPool:
    """One buffer, kept from save to save: copying into fresh pages is several times slower."""

    def __init__(
        self,
        cap: int | None,
        ranks_on_host: int = 1,
        ranks_on_machine: int = 1,
        *,
        client_copies: bool = False,
        warns: bool = False,
    ) -> None:
        self._cap = cap
        self._client_copies = client_copies
        self._ranks = ranks_on_host, ranks_on_machine
        self._warns = warns
        """Whether to warn when memory is short for the shard. It does so once."""
        self._is_short = False
        """Whether free memory, and not the cap, set the limit when the buffer was last sized."""
        self._buffer: Buffer | None = None
        self._granted: int | None = None
        """A limit of our own, once the system has refused a larger buffer."""
        of_machine = (os.cpu_count() or 1) // ranks_on_machine
        self.cores = max(1, min(_cores() // ranks_on_host, of_machine))
        """This rank's share of the cores."""
        self.is_tight = False
        """Whether hardly any memory was left when the buffer was last sized."""
        self._retired: Buffer | None = None
        self._warming: tuple[DaemonThreadPool, list[Task[None]]] | None = None
        """The thread that faults the buffer in before the first save, and its tasks."""
        self.block_size = min(BLOCK_BYTES, _power_of_two(cap // 4)) if cap else BLOCK_BYTES

    @property
    def is_allocated(self) -> bool:
        return self._buffer is not None

    def block_for(self, total: int, items: int) -> int:
        """No larger than an average item, or an export would read many times what it needs."""
        average = total // max(1, items)
        return min(self.block_size, max(_LEAST_BLOCK_BYTES, _power_of_two(average)))

    def reserve(self, needed: int, regions: int, *, for_disk: bool) -> Slots:
        """As many slots as the save needs, or as the limit allows, or as the system will give."""
        self._stop_warming()
        self._retired = None
        while True:
            try:
                slots = self._reserve(needed, regions, for_disk)
                break
            except _AllocationRefused as refusal:
                if refusal.size <= self.block_size:
                    raise CheckpointError(
                        f"There is no memory to copy the state through, not even {refusal.size} "
                        "bytes. Nothing was written. Free some, or raise the process's limit."
                    ) from refusal.__cause__
                # A quarter, so that the threads and the program still get some.
                self._granted = max(self.block_size, refusal.size // 4)
        if self._warns and self._is_short and slots.buffer.size < needed:
            self._warns = False
            warn(
                f"Free memory allows this rank a staging pool of only {slots.buffer.size >> 20} "
                f"MiB for its {needed >> 20} MiB of state, so `save` blocks until the rest is "
                "written. Give the job more memory, or pass a `staging_bytes` that fits."
            )
        return slots

    def _reserve(self, needed: int, regions: int, for_disk: bool) -> Slots:
        buffer = self._buffer
        held = buffer.size if buffer else 0
        chunk, size, holds_all = self._sizes(needed, regions, held, for_disk)
        if buffer and size <= buffer.capacity:
            buffer.size = max(held, size)
        # Free memory wavers, and a slightly larger pool is not worth a save into fresh pages.
        elif not buffer or holds_all or held < 0.8 * size:
            self._buffer = buffer = None  # The old one is freed first.
            self._buffer = buffer = _allocate(size)
        return Slots(buffer, chunk)

    def _sizes(self, needed: int, regions: int, held: int, for_disk: bool) -> tuple[int, int, bool]:
        """The size of a chunk and of the pool, and whether that pool holds the whole save."""
        chunk = _LOCAL_CHUNK_BYTES if for_disk else object_size(needed)
        chunk = min(chunk, max(self.block_size, 2 * _power_of_two(needed)))
        # Each region's last chunk may be nearly empty.
        wanted = (needed // chunk + regions) * chunk
        limit = held if held >= wanted and not self._cap else self._limit(held)
        if not for_disk:  # There must be a slot for each upload.
            chunk = max(self.block_size, min(chunk, _power_of_two(limit // WRITES_AT_ONCE)))
            if self._cap and self._client_copies:  # It holds two more copies of each.
                limit = max(LEAST_BYTES, limit // 2, limit - 2 * COPYING_WRITES * chunk)
        if wanted > limit:
            chunk = max(self.block_size, min(chunk, _power_of_two(limit // 4)))
        size = min(wanted, limit - limit % chunk)
        return chunk, size, size == wanted

    def _limit(self, held: int) -> int:
        # Half of what would be free without the pools, shared among the ranks.
        half = (free_bytes(*self._ranks) + held) // 2
        self.is_tight = half < TIGHT_BYTES or self._granted is not None
        safe = max(_LEAST_DEFAULT_BYTES, half)
        limit = min(safe, self._cap or safe, self._granted or safe)
        self._is_short = limit != self._cap
        return limit

    def warm_up(
        self,
        expected: int,
        devices: Collection[torch.device],
        deadline: Deadline,
        *,
        for_disk: bool,
    ) -> None:
        """Allocate the buffer for a first save of about that size from these CUDA devices, if any.

        It takes at most a quarter of the free memory, since the program has yet to take its own.
        """
        free = free_bytes(*self._ranks)
        if not expected or free < 2 * TIGHT_BYTES:
            return
        buffer = self.reserve(min(expected, free // 4), 1, for_disk=for_disk).buffer
        # Another thread must not pin: that would break a CUDA graph that the program is capturing.
        for device in devices:
            self.pin_for(device, deadline)
        if not devices:
            workers = DaemonThreadPool("fault", 1, deadline)
            tasks = [workers.submit(buffers.fault_in, it) for it in buffer.parts(0, buffer.size)]
            self._warming = workers, tasks

    def _stop_warming(self) -> None:
        if self._warming:
            (workers, tasks), self._warming = self._warming, None
            try:
                with workers:
                    workers.drain(tasks)
            finally:
                if workers.is_abandoned:
                    self.retire()

    def pin_for(self, device: torch.device, deadline: Deadline) -> None:
        """Pin the reserved buffer. Meanwhile other ranks see progress, and signals arrive."""
        assert self._buffer is not None
        workers = DaemonThreadPool("fault", 1 if self.is_tight else self.cores, deadline)
        try:
            with workers:
                self._buffer.pin_for(device, workers)
        finally:
            if workers.is_abandoned:  # A thread may yet write zeros into a later save's chunks.
                self.retire()

    def retire(self) -> None:
        """Give later saves another buffer, because a stuck thread still uses this one.

        Any thread may call this, so the buffer is freed only later: unpinning it calls CUDA.
        """
        self._retired, self._buffer = self._buffer, None

    def release(self) -> None:
        self._stop_warming()
        self._retired = self._buffer = None
