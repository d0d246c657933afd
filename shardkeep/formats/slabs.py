"""Writes a file of any size in constant memory.

The file is cut into slabs of equal size. While some slabs are filled from the source, earlier ones
are written, so reading and writing overlap.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from zlib_ng import zlib_ng

from shardkeep.common import batching, boxes, devices, signals, tensor_bytes
from shardkeep.common.placeholders import StoredTensor
from shardkeep.common.schema import Box, Fill, ProgressCallback, ReadItem
from shardkeep.shard_io.buffers import Buffer
from shardkeep.shard_io.pipeline import Pipeline
from shardkeep.shard_io.storage.base import StoragePath

SLAB_BYTES = 5 << 20
"""Unless the storage takes a file in parts of a size of its own."""


class AfterCrcs(NamedTuple):
    """Bytes that depend on the CRCs of earlier parts, such as a zip directory."""

    nbytes: int
    render: Callable[[Sequence[int]], bytes]
    """Makes the bytes from the CRC-32 of each tensor and each `Streamed` so far."""


class Streamed:
    """Bytes that are made as they are written, once and in order."""

    def __init__(self, nbytes: int, chunks: Iterator[bytes | memoryview]) -> None:
        self.nbytes = nbytes
        self._chunks = chunks
        self._left = memoryview(b"")

    def read_into(self, buffer: memoryview) -> None:
        """Fill the buffer with the next bytes."""
        while buffer:
            self._left = self._left or memoryview(next(self._chunks))
            count = min(len(buffer), len(self._left))
            buffer[:count] = self._left[:count]
            buffer, self._left = buffer[count:], self._left[count:]


Content = bytes | AfterCrcs | Streamed | StoredTensor | torch.Tensor
"""One part of the file that is being written. A `StoredTensor` keeps its memory format."""


class _Slice(NamedTuple):
    """Bytes `start` to `stop` of a part, which lie at `at` in their slab."""

    part: Content
    start: int
    stop: int
    at: int


def size_of(part: Content) -> int:
    return len(part) if isinstance(part, bytes) else part.nbytes


def _slabs(parts: Sequence[Content], slab_size: int) -> Iterator[list[_Slice]]:
    for pieces in batching.batches(map(size_of, parts), slab_size):
        yield [_Slice(parts[index], start, stop, at) for index, start, stop, at in pieces]


def _fill_slab(slab: list[_Slice], buffer: Buffer, fill: Fill) -> None:
    """Copy in the bytes and the tensors. This runs on a reading thread, in any order."""
    reads = []
    for part, start, stop, at in slab:
        if isinstance(part, bytes):
            buffer.take(at, part, start, stop)
        elif isinstance(part, torch.Tensor):
            buffer.take(at, part.detach(), start, stop)
        elif isinstance(part, StoredTensor):
            dtype = tensor_bytes.dtype_of(part.dtype)
            item = dtype.itemsize
            shape = tuple(part.shape[d] for d in part.order) or part.shape
            inverse = sorted(range(len(part.order)), key=part.order.__getitem__)
            whole = [boxes.whole(shape)] if stop - start == part.nbytes else None
            for box in whole or boxes.flat_range(shape, start // item, stop // item):
                target = buffer.typed(at, box.volume, dtype).view(box.size)
                if inverse:
                    target = target.permute(inverse)
                    box = Box(tuple(box.offset[d] for d in inverse), tuple(target.shape))
                reads.append(ReadItem(part.handle, box, target))
                at += box.volume * item
    if reads:
        fill(reads)


def _finish_slab(slab: list[_Slice], buffer: Buffer, crcs: list[int]) -> None:
    """Add the parts that must be made in the file's order, and update the CRCs."""
    for part, start, stop, at in slab:
        if isinstance(part, AfterCrcs):
            buffer.view[at : at + stop - start] = part.render(crcs)[start:stop]
        elif not isinstance(part, bytes):
            if isinstance(part, Streamed):
                part.read_into(buffer.view[at : at + stop - start])
            before = crcs.pop() if start else 0
            crcs.append(zlib_ng.crc32(buffer.view[at : at + stop - start], before))


def write(
    parts: Sequence[Content], fill: Fill, location: StoragePath, progress: ProgressCallback | None
) -> None:
    """Write the parts as one atomic file. A tensor must begin at a multiple of its element's size.

    Empty tensors get no CRC.
    """
    total = sum(map(size_of, parts))
    # The reading threads do not share the caller's device stream.
    devices.synchronize({part.device for part in parts if isinstance(part, torch.Tensor)})
    crcs: list[int] = []
    sent = 0
    with location.open_atomic(total) as file:
        slab_size = file.part_size or SLAB_BYTES
        slabs, gather = _slabs(parts, slab_size), functools.partial(_fill_slab, fill=fill)
        size, doing = min(total, slab_size), f"writing {location}"
        pipeline = Pipeline([location], size, file.writes_at_once, doing, reads_allocate=True)
        with pipeline:
            for slab, buffer in pipeline.read(slabs, gather):
                _finish_slab(slab, buffer, crcs)
                data = buffer.view[: min(slab_size, total - sent)]
                pipeline.write(buffer, file.write_at, data, sent)
                sent += len(data)
                if progress:
                    progress(sent, total)
                signals.deliver()
            pipeline.wait_for_writes()
