"""Writes a file of any size through a few slabs of memory, reading ahead and writing behind."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from zlib_ng import zlib_ng

from shardkeep.common import boxes, devices, tensor_bytes
from shardkeep.common.placeholders import StoredTensor
from shardkeep.common.schema import Box, Fill, ProgressCallback, ReadItem
from shardkeep.common.threads import DaemonThreadPool, Task
from shardkeep.shard_io.buffers import Buffer
from shardkeep.shard_io.storage.base import StoragePath

SLAB_BYTES = 16 << 20
_READING = 2
_WRITING = 2


class Late(NamedTuple):
    """Bytes that are known only once all before them have been read."""

    nbytes: int
    render: Callable[[Sequence[int]], bytes]
    """Is given the CRC-32 of each tensor and `Streamed` so far."""


class Streamed:
    """Bytes that are made as they are written, once and in order."""

    def __init__(self, nbytes: int, chunks: Iterator[bytes | memoryview]) -> None:
        self.nbytes = nbytes
        self._chunks = chunks
        self._left = memoryview(b"")

    def pour(self, buffer: memoryview) -> None:
        """Fill the buffer with the next bytes."""
        while buffer:
            self._left = self._left or memoryview(next(self._chunks))
            count = min(len(buffer), len(self._left))
            buffer[:count] = self._left[:count]
            buffer, self._left = buffer[count:], self._left[count:]


Content = bytes | Late | Streamed | StoredTensor | torch.Tensor
"""One stretch of the file that is being written. A `StoredTensor` is written in its own order."""


class _Slice(NamedTuple):
    """Bytes `start` to `stop` of a part, which lie at `at` in their slab."""

    part: Content
    start: int
    stop: int
    at: int


def size_of(part: Content) -> int:
    return len(part) if isinstance(part, bytes) else part.nbytes


def _cut(parts: Sequence[Content]) -> Iterator[list[_Slice]]:
    slab: list[_Slice] = []
    used = 0
    for part in parts:
        start, size = 0, size_of(part)
        while start < size:
            stop = min(size, start + SLAB_BYTES - used)
            slab.append(_Slice(part, start, stop, used))
            used, start = used + stop - start, stop
            if used == SLAB_BYTES:
                yield slab
                slab, used = [], 0
    if slab:
        yield slab


def _gather(slab: list[_Slice], buffer: Buffer, fill: Fill) -> None:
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
            back = sorted(range(len(part.order)), key=part.order.__getitem__)
            whole = [boxes.whole(shape)] if stop - start == part.nbytes else None
            for box in whole or boxes.flat_range(shape, start // item, stop // item):
                target = buffer.typed(at, box.volume, dtype).view(box.size)
                if back:
                    target = target.permute(back)
                    box = Box(tuple(box.offset[d] for d in back), tuple(target.shape))
                reads.append(ReadItem(part.handle, box, target))
                at += box.volume * item
    if reads:
        fill(reads)


def _seal(slab: list[_Slice], buffer: Buffer, crcs: list[int]) -> None:
    for part, start, stop, at in slab:
        if isinstance(part, Late):
            buffer.view[at : at + stop - start] = part.render(crcs)[start:stop]
        elif not isinstance(part, bytes):
            if isinstance(part, Streamed):
                part.pour(buffer.view[at : at + stop - start])
            before = crcs.pop() if start else 0
            crcs.append(zlib_ng.crc32(buffer.view[at : at + stop - start], before))


def write(
    parts: Sequence[Content], fill: Fill, place: StoragePath, progress: ProgressCallback | None
) -> None:
    """Publish the parts as one file. A tensor must begin at a multiple of its element's size.

    Empty tensors get no CRC.
    """
    total = sum(map(size_of, parts))
    # The threads below do not share the caller's stream.
    devices.synchronize({part.device for part in parts if isinstance(part, torch.Tensor)})
    reading: deque[tuple[Task[None], list[_Slice], Buffer]] = deque()
    writing: deque[tuple[Task[None], Buffer]] = deque()
    crcs: list[int] = []
    doing, sent = f"writing {place}", 0

    def send_oldest() -> None:
        nonlocal sent
        readers.result(reading[0][0], doing)
        _, slab, buffer = reading.popleft()
        _seal(slab, buffer, crcs)
        data = buffer.view[: min(SLAB_BYTES, total - sent)]
        writing.append((writers.submit(draft.write_at, data, sent), buffer))
        sent += len(data)
        if progress:
            progress(sent, total)

    def finish_oldest() -> Buffer:
        writers.result(writing[0][0], doing)
        return writing.popleft()[1]

    with contextlib.ExitStack() as stack:
        draft = stack.enter_context(place.open_atomic(total))
        readers = stack.enter_context(DaemonThreadPool("gather", _READING, place.deadline))
        writers = stack.enter_context(
            DaemonThreadPool("export", _WRITING if place.is_local else 1, place.deadline)
        )
        stack.callback(lambda: readers.drain(task[0] for task in reading))
        stack.callback(lambda: writers.drain(task[0] for task in writing))
        for slab in _cut(parts):
            if len(reading) == _READING:
                send_oldest()
            spare = finish_oldest() if len(writing) > _WRITING else Buffer(min(total, SLAB_BYTES))
            reading.append((readers.submit(_gather, slab, spare, fill), slab, spare))
        while reading:
            send_oldest()
        while writing:
            finish_oldest()
