"""Several sources as one, whose floating-point tensors are their weighted mean."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from shardkeep.common import tensor_bytes
from shardkeep.common.schema import (
    BufferFingerprints,
    BulkRead,
    Encoded,
    ProgressCallback,
    ReadItem,
    Source,
)
from shardkeep.common.threads import DaemonThreadPool, Task
from shardkeep.formats import handles
from shardkeep.formats.foreign_source import ForeignSource
from shardkeep.restoring.averaged_manifest import Inputs, averaged_manifest
from shardkeep.restoring.sources import noting_damage
from shardkeep.shard_io.buffers import Buffer

_BYTES_AT_ONCE = 32 << 20
"""The batches of all threads add up to this. Each batch needs twice its size in memory."""


class _Mean(NamedTuple):
    """The handle of a tensor that is averaged."""

    entry: int
    """Its index in the manifest."""
    handles: Sequence[Any]
    """That tensor's handle in each source."""
    sum_dtype: torch.dtype
    """The widest of the sources' dtypes, and at least float32."""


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
        heaviest_first = sorted(enumerate(weights), key=lambda it: -it[1])
        self._shares = {at: weight / sum(weights) for at, weight in heaviest_first if weight}
        """By the number of its source, each weight that is not 0. This order rounds the least."""
        self._batch_bytes = _BYTES_AT_ONCE // workers.size
        self._spare: list[Buffer] = []
        """Buffers are used again, because new memory costs more than the arithmetic."""
        self.format, self.checkpoint = self._last.format, self._last.checkpoint
        self.manifest = averaged_manifest([it.manifest for it in parts], inputs)

    def values(self, leaves: Sequence[tuple[int, int]]) -> Sequence[bytes | Encoded]:
        with noting_damage(self._last):
            return self._last.values(leaves)

    def handle(self, entry: int, rank: int) -> Any:
        if entry not in self._inputs:
            return self._last.handle(entry, rank)
        in_each_source, sum_dtype = [], torch.float32
        for part, copy in zip(self.parts, self._inputs[entry], strict=True):
            in_each_source.append(part.handle(copy.entry, rank if copy.rank is None else copy.rank))
            dtype = tensor_bytes.dtype_of(part.manifest.entries[copy.entry].type)
            sum_dtype = torch.promote_types(sum_dtype, dtype)
        return _Mean(entry, in_each_source, sum_dtype)

    def fill(self, reads: Sequence[ReadItem], bulk: Sequence[BulkRead] = ()) -> None:
        reads = [*reads, *handles.unbatched(self, bulk)]
        if others := [read for read in reads if type(read.handle) is not _Mean]:
            with noting_damage(self._last):
                self._last.fill(others)
        self._fill_means([read for read in reads if type(read.handle) is _Mean])

    def _fill_means(self, reads: Sequence[ReadItem]) -> None:
        """Other threads compute the means. Only this one writes to the targets."""
        begun: deque[tuple[Task[Buffer], list[ReadItem]]] = deque()
        try:
            for batch in _batches(reads, self._batch_bytes):
                begun.append((self._workers.submit(self._mean, batch), batch))
                if len(begun) > self._workers.size:
                    self._deliver(*begun[0])
                    begun.popleft()
            for task, batch in begun:
                self._deliver(task, batch)
        finally:
            self._workers.drain(task for task, _ in begun)

    def _deliver(self, task: Task[Buffer], batch: list[ReadItem]) -> None:
        buffer = self._workers.result(task, "averaging checkpoints")
        mean, _ = _halves(buffer, batch)
        for read, values in zip(batch, _split(mean, batch), strict=True):
            tensor_bytes.copy(read.target, values)
        self._spare.append(buffer)

    def _mean(self, batch: list[ReadItem]) -> Buffer:
        """A buffer whose first half has the means of the batch's reads, one after another.

        The mean so far moves towards each further source by a part of their difference. So a value
        that all sources share stays exact, which a sum of rounded products would not.
        """
        try:
            buffer = self._spare.pop()
        except IndexError:
            buffer = Buffer(2 * self._batch_bytes)
        mean, values = _halves(buffer, batch)
        (first, share_so_far), *others = self._shares.items()
        self._read(first, batch, mean)
        for number, share in others:
            self._read(number, batch, values)
            share_so_far += share
            difference = torch.sub(mean, values, out=values)
            mean.sub_(difference, alpha=share / share_so_far)
        if not mean.sum().isfinite():  # A difference has overflowed, or an input is not finite.
            torch.where(mean.isfinite(), mean, self._weighted_sum(batch, values), out=mean)
        return buffer

    def _weighted_sum(self, batch: list[ReadItem], values: torch.Tensor) -> torch.Tensor:
        """The same means with no differences, which suits infinities. It overwrites `values`."""
        total = torch.zeros_like(values)
        for number, share in self._shares.items():
            self._read(number, batch, values)
            total.add_(values, alpha=share)
        return total

    def _read(self, number: int, batch: list[ReadItem], flat: torch.Tensor) -> None:
        """Fill `flat` with one source's values for the batch."""
        reads = [
            ReadItem(read.handle.handles[number], read.box, target)
            for read, target in zip(batch, _split(flat, batch), strict=True)
        ]
        with noting_damage(self.parts[number]):
            self.parts[number].fill(reads)

    def unsaved_buffers(self, rank: int | None) -> BufferFingerprints:
        return self._last.unsaved_buffers(rank)

    def verify(self, progress: ProgressCallback | None) -> bool:
        return min(part.verify(progress) for part in self.parts)

    def close(self) -> None:
        self._workers.close()
        self._spare = []
        for part in self.parts:
            part.close()


def foreign_parts(source: Source) -> list[ForeignSource]:
    """The checkpoints of other tools that a source is, or is the average of."""
    parts = source.parts if isinstance(source, AveragedSource) else [source]
    return [it for it in parts if isinstance(it, ForeignSource)]


def _batches(reads: Sequence[ReadItem], batch_bytes: int) -> Iterator[list[ReadItem]]:
    """Cut and group the reads, so that a batch has one dtype and at most `batch_bytes`.

    In the manifest's order, tensors tend to lie side by side in the files, and share requests.
    """
    by_dtype: dict[torch.dtype, list[ReadItem]] = {}
    for read in sorted(reads, key=lambda read: read.handle.entry):
        by_dtype.setdefault(read.handle.sum_dtype, []).append(read)
    for dtype, alike in by_dtype.items():
        yield from handles.batches(alike, batch_bytes // dtype.itemsize)


def _halves(buffer: Buffer, batch: list[ReadItem]) -> tuple[torch.Tensor, torch.Tensor]:
    """Two flat tensors in the buffer, each with as many elements as the batch."""
    count, dtype = sum(read.box.volume for read in batch), batch[0].handle.sum_dtype
    return buffer.typed(0, count, dtype), buffer.typed(buffer.size // 2, count, dtype)


def _split(flat: torch.Tensor, batch: list[ReadItem]) -> list[torch.Tensor]:
    """For each read of the batch, its part of `flat` in the shape of its box."""
    parts = flat.split([read.box.volume for read in batch])
    return [part.view(read.box.size) for part, read in zip(parts, batch, strict=True)]
