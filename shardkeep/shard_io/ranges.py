"""Reads many byte ranges into tensors, in few large parallel requests and bounded memory."""

from __future__ import annotations

import ctypes
import queue
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import torch

from shardkeep.schema import Shape
from shardkeep.shard_io import buffers
from shardkeep.shard_io.buffers import Buffer
from shardkeep.threads import Crew, Task, Watch

WINDOW_BYTES = 4 << 20
_LOCAL_WINDOWS = 4
"""How many windows one request to a disk may join. Large requests keep it busier than many do."""
_LOCAL_THREADS = 4
_REMOTE_THREADS = 12


class Stream(Protocol):
    """Bytes that can be read in blocks. Streams are told apart by identity."""

    block_size: int
    size: int

    def read_blocks(self, buffer: memoryview, offset: int) -> None:
        """Fill the buffer with checked bytes, or raise. It holds whole blocks, or ends the data."""


class Span(NamedTuple):
    """A byte range of a stream and where it goes."""

    start: int
    stop: int
    target: torch.Tensor | None
    """None if the bytes are only to be checked."""
    skip: int = 0
    """For a plain copy: the byte of the target at which the range begins."""
    source: tuple[torch.dtype, Shape] | None = None
    """For any other: the stored dtype, and the strides at which the target's elements lie."""


def byte_spans(start: int, stop: int, target: torch.Tensor | None) -> Iterator[Span]:
    """Copy a range as it is into a flat CPU tensor of the same length."""
    at = start
    while at < stop:
        end = min(stop, at - at % WINDOW_BYTES + WINDOW_BYTES)
        yield Span(at, end, target, at - start)
        at = end


def tensor_spans(
    start: int, dtype: torch.dtype, strides: Shape, target: torch.Tensor
) -> Iterator[Span]:
    """Fill `target` with stored elements, the first at byte `start`, the rest at `strides`."""
    shape, item = target.shape, dtype.itemsize
    if 0 in shape:
        return
    if target.dtype == dtype and buffers.is_flat(target):
        steps = zip(shape, strides, target.stride(), strict=True)
        if all(n == 1 or stored == here for n, stored, here in steps):
            yield from byte_spans(start, start + target.nbytes, target)
            return
    reaches = [(n - 1) * stride * item for n, stride in zip(shape, strides, strict=True)]
    if sum(reaches) + item <= WINDOW_BYTES:
        yield Span(start, start + sum(reaches) + item, target, 0, (dtype, strides))
        return
    d = max((d for d, reach in enumerate(reaches) if reach), key=strides.__getitem__)
    step = strides[d] * item
    rows = max(1, (WINDOW_BYTES - item - sum(reaches) + reaches[d]) // step + 1)
    for row in range(0, shape[d], rows):
        part = target.narrow(d, row, min(rows, shape[d] - row))
        yield from tensor_spans(start + row * step, dtype, strides, part)


class _Window(NamedTuple):
    stream: Stream
    start: int
    stop: int
    spans: list[Span]


def _windows(stream: Stream, spans: list[Span], size: int) -> Iterator[_Window]:
    """Merge spans that begin in the same `size` bytes and have no whole block between them."""
    block = stream.block_size
    start = stop = 0
    merged: list[Span] = []
    for span in sorted(spans, key=lambda span: span.start):
        first = span.start - span.start % block
        if merged and (first > stop or first // size != start // size):
            yield _Window(stream, start, stop, merged)
            merged = []
        if not merged:
            start = stop = first
        stop = max(stop, min(stream.size, span.stop + -span.stop % block))
        merged.append(span)
    if merged:
        yield _Window(stream, start, stop, merged)


class RangeReader:
    """Owns the reading threads and their buffers. Several threads may call `read` at once."""

    def __init__(self, watch: Watch, *, local: bool) -> None:
        self.crew = Crew("read", _LOCAL_THREADS if local else _REMOTE_THREADS, watch)
        self._most = _LOCAL_WINDOWS if local else 1
        self._spare: queue.LifoQueue[Buffer] = queue.LifoQueue()

    def read(self, spans: Iterable[tuple[Stream, Iterable[Span]]], doing: str) -> None:
        """No byte reaches a target before its stream has checked it.

        Only the calling thread writes to the targets. The others never see them, so a read that
        returns after this call has ended can change nothing.
        """
        by_stream: dict[Stream, list[Span]] = defaultdict(list)
        for stream, some in spans:
            by_stream[stream].extend(some)
        # Larger buffers pay for their fresh pages only if they are used many times.
        total = sum(span.stop - span.start for some in by_stream.values() for span in some)
        size = WINDOW_BYTES * (self._most if total >= 32 * WINDOW_BYTES else 1)
        windows = [w for stream, some in by_stream.items() for w in _windows(stream, some, size)]
        devices = buffers.cuda_devices(
            span.target for w in windows for span in w.spans if span.target is not None
        )
        _synchronize(devices)  # Queued kernels may still use the targets.
        reading: deque[tuple[Task[Buffer], _Window]] = deque()

        def deliver_oldest() -> None:
            buffer = self.crew.result(reading[0][0], doing)
            _, window = reading.popleft()
            for span in window.spans:
                if span.target is not None:
                    if span.target.is_cuda:
                        with torch.cuda.device(span.target.device):
                            buffer.pin()
                    _deliver(buffer, span.start - window.start, span, span.target)
            self._spare.put(buffer)

        try:
            for window in windows:
                if len(reading) == self.crew.size:
                    deliver_oldest()
                reading.append((self.crew.submit(self._fetch, *window[:3]), window))
            while reading:
                deliver_oldest()
        finally:
            self.crew.settle(task for task, _ in reading)
            reading.clear()
        _synchronize(devices)

    def _fetch(self, stream: Stream, start: int, stop: int) -> Buffer:
        try:
            buffer = self._spare.get_nowait()
        except queue.Empty:
            buffer = None
        if buffer is None or buffer.size < stop - start:
            usual = (self._most + 1) * WINDOW_BYTES + 2 * stream.block_size
            buffer = Buffer(max(stop - start, usual))
        stream.read_blocks(buffer.view[: stop - start], start)
        return buffer

    def close(self) -> None:
        self.crew.close()
        self._spare = queue.LifoQueue()


def _deliver(buffer: Buffer, at: int, span: Span, target: torch.Tensor) -> None:
    size = span.stop - span.start
    if span.source is None:
        ctypes.memmove(target.data_ptr() + span.skip, buffer.address + at, size)
        return
    dtype, strides = span.source
    data = buffer.tensor[at : at + size]
    if at % dtype.itemsize:  # Other tools' files need not align their tensors.
        data = data.clone()
    buffers.copy(target, data.view(dtype).as_strided(target.shape, strides))


def _synchronize(devices: set[torch.device]) -> None:
    for device in devices:
        torch.cuda.synchronize(device)
