"""Several sources as one, whose floating-point tensors are their weighted mean."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from shardkeep.common import batching, boxes, devices, tensor_bytes
from shardkeep.common.schema import (
    Box,
    BufferFingerprints,
    BulkRead,
    Encoded,
    ProgressCallback,
    ReadItem,
    Source,
)
from shardkeep.common.threads import DaemonThreadPool, Task
from shardkeep.errors import CorruptCheckpointError
from shardkeep.formats import handles
from shardkeep.formats.foreign_source import ForeignSource
from shardkeep.restoring.averaged_manifest import Inputs, averaged_manifest
from shardkeep.restoring.sources import CheckpointSource

_BATCH_ELEMENTS = 1 << 20


class _Mean(NamedTuple):
    """The handle of a tensor that is averaged."""

    handles: Sequence[Any]
    """That tensor's handle in each source."""
    sum_dtype: torch.dtype
    """With 64 bits, the mean of equal values is exactly that value."""


class AveragedSource(Source):
    """It has the last source's manifest, and reads all but the averaged tensors from that one."""

    def __init__(
        self,
        parts: Sequence[Source],
        weights: Sequence[float],
        inputs: Inputs,
        workers: DaemonThreadPool,
    ) -> None:
        self.parts, self._last = parts, parts[-1]
        self._inputs, self._workers = inputs, workers
        self._shares = {at: weight / sum(weights) for at, weight in enumerate(weights) if weight}
        """By the number of its source, each weight that is not 0. They add up to 1."""
        self._per_thread = threading.local()
        self.format, self.checkpoint = self._last.format, self._last.checkpoint
        self.manifest = averaged_manifest(self._last.manifest, inputs)

    def values(self, leaves: Sequence[tuple[int, int]]) -> Sequence[bytes | Encoded]:
        with self._explaining_removal():
            return self._last.values(leaves)

    def handle(self, entry: int, rank: int) -> Any:
        if entry not in self._inputs:
            return self._last.handle(entry, rank)
        in_each_source = [
            part.handle(copy.entry, rank if copy.rank is None else copy.rank)
            for part, copy in zip(self.parts, self._inputs[entry], strict=True)
        ]
        is_complex = self.manifest.entries[entry].type.startswith("complex")
        return _Mean(in_each_source, torch.complex128 if is_complex else torch.float64)

    def fill(self, reads: Sequence[ReadItem], bulk: Sequence[BulkRead] = ()) -> None:
        reads = [*reads, *handles.unbatched(self, bulk)]
        with self._explaining_removal():
            if others := [read for read in reads if type(read.handle) is not _Mean]:
                self._last.fill(others)
            self._fill_means([read for read in reads if type(read.handle) is _Mean])

    def _fill_means(self, reads: Sequence[ReadItem]) -> None:
        """Other threads compute the means. Only this one writes to the targets."""
        begun: deque[tuple[Task[torch.Tensor], list[ReadItem]]] = deque()
        try:
            for batch in _batches(reads):
                begun.append((self._workers.submit(self._mean, batch), batch))
                if len(begun) > self._workers.size:
                    self._deliver(*begun[0])
                    begun.popleft()
            for task, batch in begun:
                self._deliver(task, batch)
        finally:
            self._workers.drain(task for task, _ in begun)

    def _deliver(self, task: Task[torch.Tensor], batch: list[ReadItem]) -> None:
        mean = self._workers.result(task, "averaging checkpoints")
        for read, values in zip(batch, _split(mean, batch), strict=True):
            tensor_bytes.copy(read.target, values)

    def _mean(self, batch: list[ReadItem]) -> torch.Tensor:
        """The means of a batch's reads, one after another in a flat tensor."""
        total, addend = self._scratch(sum(it.box.volume for it in batch), batch[0].handle.sum_dtype)
        (first, share), *others = self._shares.items()
        self._read(first, batch, total)
        total.mul_(share)
        for number, share in others:
            self._read(number, batch, addend)
            total.add_(addend, alpha=share)
        return total.to(batch[0].target.dtype, copy=True)

    def _scratch(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        """Two flat tensors that this thread reuses. New memory costs more than the arithmetic."""
        if not hasattr(self._per_thread, "scratch"):
            shape = 2, _BATCH_ELEMENTS
            self._per_thread.scratch = torch.empty(shape, dtype=torch.float64, device=devices.HOST)
        return self._per_thread.scratch.view(dtype)[:, :count]

    def _read(self, number: int, batch: list[ReadItem], flat: torch.Tensor) -> None:
        """Fill `flat` with one source's values for the batch."""
        reads = [
            ReadItem(read.handle.handles[number], read.box, target)
            for read, target in zip(batch, _split(flat, batch), strict=True)
        ]
        self.parts[number].fill(reads)

    @contextlib.contextmanager
    def _explaining_removal(self) -> Iterator[None]:
        """An average takes no lease, so a file may be missing because of a job's retention."""
        try:
            yield
        except CorruptCheckpointError:
            for part in self.parts:
                if isinstance(part, CheckpointSource):
                    part.raise_if_removed()
            raise

    def unsaved_buffers(self, rank: int | None) -> BufferFingerprints:
        return self._last.unsaved_buffers(rank)

    def verify(self, progress: ProgressCallback | None) -> bool:
        return min(part.verify(progress) for part in self.parts)

    def close(self) -> None:
        self._workers.close()
        for part in self.parts:
            part.close()


def foreign_parts(source: Source) -> list[ForeignSource]:
    """The checkpoints of other tools that a source is, or is the average of."""
    parts = source.parts if isinstance(source, AveragedSource) else [source]
    return [it for it in parts if isinstance(it, ForeignSource)]


def _batches(reads: Sequence[ReadItem]) -> Iterator[list[ReadItem]]:
    """Cut and group the reads, so that those of a batch have the same dtypes and fit `_scratch`."""
    by_dtypes: dict[tuple[torch.dtype, torch.dtype], list[ReadItem]] = {}
    for read in reads:
        by_dtypes.setdefault((read.handle.sum_dtype, read.target.dtype), []).append(read)
    for (sum_dtype, _), alike in by_dtypes.items():
        capacity = _BATCH_ELEMENTS * torch.float64.itemsize // sum_dtype.itemsize
        for pieces in batching.batches((read.box.volume for read in alike), capacity):
            yield [read for it in pieces for read in _cut(alike[it.item], it.start, it.stop)]


def _cut(read: ReadItem, start: int, stop: int) -> Iterator[ReadItem]:
    """The reads that fill elements `start` to `stop` of the flattened target."""
    for part in boxes.flat_range(read.box.size, start, stop):
        offset = tuple(a + b for a, b in zip(read.box.offset, part.offset, strict=True))
        yield ReadItem(read.handle, Box(offset, part.size), read.target[boxes.slices(part)])


def _split(flat: torch.Tensor, batch: list[ReadItem]) -> list[torch.Tensor]:
    """For each read of the batch, its part of `flat` in the shape of its box."""
    parts = flat.split([read.box.volume for read in batch])
    return [part.view(read.box.size) for part, read in zip(parts, batch, strict=True)]
