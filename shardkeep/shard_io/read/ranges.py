"""Reads many byte ranges into tensors, in few large parallel requests and bounded memory."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from shardkeep.common.deadline import Deadline
from shardkeep.common.lazy import devices, tensor_bytes, torch
from shardkeep.common.schema import Shape
from shardkeep.common.threads import DaemonThreadPool, Task
from shardkeep.errors import CheckpointError
from shardkeep.shard_io.buffers import Buffer, move
from shardkeep.shard_io.free_memory import TIGHT_BYTES, address_space_left
from shardkeep.shard_io.storage.base import StoragePath

WINDOW_BYTES = 4 << 20
"""No span is longer than this, and no request is longer than two."""
_DISK_THREADS = 4
_REMOTE_THREADS = 32
"""Half as many read through a client that keeps copies."""
_WAITING_REQUESTS = 2
"""How many requests may wait for a thread or for delivery, so that the storage is never idle."""
_DEVICE_COPY_BUFFERS = 2
_LEAST_REQUESTS = 32
_SMALL_REQUEST_BYTES = 2 << 20
"""One huge page, which is what a smaller buffer would cost too."""
_CACHED_BYTES = 1 << 20
"""About as much as is still in the processor's cache when it has been checked."""


class Stream(Protocol):
    """Bytes that can be read in blocks. Streams are told apart by identity."""

    block_size: int
    size: int

    def read_blocks(self, buffer: memoryview, offset: int) -> None:
        """Fill the buffer, or raise. It holds whole blocks, or ends the data."""

    def check_blocks(self, buffer: memoryview, offset: int) -> None:
        """Raise if any of these blocks, which have been read, is damaged."""


class Strided(NamedTuple):
    """A target that a plain memory copy cannot fill: it is strided, cast or on a device."""

    target: torch.Tensor
    dtype: torch.dtype
    """The stored one."""
    strides: Shape
    """Those of the stored elements."""


_CHECK_ONLY = 0
Span = tuple[int, int, int | Strided]
"""The start and the stop of a byte range, and where it goes.

An int is `_CHECK_ONLY`, or the host address to copy it to, whose memory the caller keeps alive.
"""


def address_spans(start: int, stop: int, address: int) -> Iterator[Span]:
    """A range that is copied as it is, cut so that no part of it crosses into another window."""
    at = start
    while at < stop:
        end = min(stop, at - at % WINDOW_BYTES + WINDOW_BYTES)
        yield at, end, address + at - start if address else _CHECK_ONLY
        at = end


def equal_spans(
    starts: NDArray[np.int64], size: int, addresses: NDArray[np.int64]
) -> Iterator[Span]:
    """`address_spans` for many ranges of one size."""
    crossing = starts // WINDOW_BYTES != (starts + size - 1) // WINDOW_BYTES
    spans = np.stack((starts, starts + size, addresses))
    yield from zip(*spans[:, ~crossing].tolist(), strict=True)
    for span in spans[:, crossing].T.tolist():
        yield from address_spans(*span)


def byte_spans(start: int, stop: int, target: torch.Tensor | None) -> Iterator[Span]:
    """Copy a range as it is into a flat CPU tensor of the same length, or only check it."""
    return address_spans(start, stop, _CHECK_ONLY if target is None else target.data_ptr())


def tensor_spans(
    start: int, dtype: torch.dtype, strides: Shape, target: torch.Tensor
) -> Iterator[Span]:
    """Fill `target` with stored elements, the first at byte `start`, the rest at `strides`."""
    shape, item = target.shape, dtype.itemsize
    if 0 in shape:
        return
    if target.dtype == dtype and tensor_bytes.is_flat(target):
        steps = zip(shape, strides, target.stride(), strict=True)
        if all(n == 1 or stored == here for n, stored, here in steps):
            yield from byte_spans(start, start + target.nbytes, target)
            return
    # For each dimension, the bytes from its first element to its last.
    extents = [(n - 1) * stride * item for n, stride in zip(shape, strides, strict=True)]
    if (size := sum(extents) + item) <= WINDOW_BYTES:
        yield start, start + size, Strided(target, dtype, strides)
        return
    # Split the dimension with the largest stored stride into parts that each fit a window.
    outer = max((d for d, extent in enumerate(extents) if extent), key=strides.__getitem__)
    row_stride, row_size = strides[outer] * item, size - extents[outer]
    rows = max(1, (WINDOW_BYTES - row_size) // row_stride + 1)
    for row in range(0, shape[outer], rows):
        part = target.narrow(outer, row, min(rows, shape[outer] - row))
        yield from tensor_spans(start + row * row_stride, dtype, strides, part)


class Request(NamedTuple):
    """One read of whole blocks, and the spans that lie in it."""

    stream: Stream
    start: int
    stop: int
    checked_early: bool
    """Whether the reading thread checks the blocks. Otherwise each is checked as it is copied."""
    spans: list[Span]


class Fetch(NamedTuple):
    """What a reading thread does with one buffer."""

    size: int
    fill: Callable[[memoryview], bool]
    """Fills the buffer. If it says True, the request's spans are delivered from there."""
    request: Request | None


class ReadContext(NamedTuple):
    """What the fetches of one read have in common."""

    doing: str
    async_devices: set[torch.device]
    """The devices to which copies are only queued."""
    keeps_buffers: bool = True
    """Whether later reads use this one's buffers again."""


_Begun = deque[tuple[Task[tuple[Buffer, bool]], Request | None]]
"""The fetches in flight, oldest first."""
_DeviceCopies = deque[tuple["devices.Marker", Buffer]]
"""The buffers that a device may still be copying from."""


def _read(request: Request, buffer: memoryview) -> bool:
    request.stream.read_blocks(buffer, request.start)
    if request.checked_early:
        request.stream.check_blocks(buffer, request.start)
    return True


def _request(stream: Stream, start: int, stop: int, spans: list[Span]) -> Request:
    target = spans[0][2]  # Only plain copies gain from being checked as they are copied.
    checked_early = type(target) is Strided or target == _CHECK_ONLY
    return Request(stream, start, min(stream.size, stop), checked_early, spans)


def _requests(stream: Stream, spans: list[Span], size: int) -> Iterator[Request]:
    """Merge spans that begin in the same `size` bytes and have no whole block between them."""
    block = stream.block_size
    start = stop = limit = 0  # Of the request that is being built.
    merged: list[Span] = []
    for span in sorted(spans, key=operator.itemgetter(0)):
        span_start, span_stop, _ = span
        if not merged or span_start >= limit or span_start >= stop + block:
            if merged:
                yield _request(stream, start, stop, merged)
            start = stop = span_start - span_start % block
            limit, merged = start - start % size + size, []
        if span_stop > stop:
            stop = span_stop + -span_stop % block  # Rounded up to a whole block.
        merged.append(span)
    if merged:
        yield _request(stream, start, stop, merged)


class RangeReader:
    """Owns the reading threads and their buffers. Several threads may call `read` at once."""

    reads_records = False
    """Whether manifests and indexes go through it too, since other ranks may supply them."""

    def __init__(self, deadline: Deadline, *, on_disk: bool, copies_data: bool = False) -> None:
        threads = _DISK_THREADS if on_disk else _REMOTE_THREADS // (2 if copies_data else 1)
        self._is_tight = address_space_left() < TIGHT_BYTES
        self.workers = DaemonThreadPool("read", 1 if self._is_tight else threads, deadline)
        self._small_request_bytes = (
            min(_SMALL_REQUEST_BYTES, WINDOW_BYTES) if on_disk else WINDOW_BYTES
        )
        self._on_disk = on_disk
        self._spare: list[Buffer] = []

    @staticmethod
    def of(location: StoragePath) -> RangeReader:
        on_disk, copies_data = location.is_on_disk, location.copies_data
        return RangeReader(location.deadline, on_disk=on_disk, copies_data=copies_data)

    def read(self, spans: Iterable[tuple[Stream, Iterable[Span]]], doing: str) -> None:
        """No byte reaches a target before its stream has checked it.

        Only the calling thread writes to the targets. The others never see them, so a read that
        returns after this call has ended can change nothing.
        """
        by_stream: dict[Stream, list[Span]] = defaultdict(list)
        for stream, some in spans:
            by_stream[stream].extend(some)
        everything = [span for some in by_stream.values() for span in some]
        # Each request in flight has a buffer, whose fresh pages cost more than a read into them.
        # So a small read from a disk makes smaller requests, and uses each buffer many times.
        total = sum(stop - start for start, stop, _ in everything)
        is_large = total >= _LEAST_REQUESTS * WINDOW_BYTES and not self._is_tight
        size = WINDOW_BYTES if is_large else self._small_request_bytes
        requests = (r for stream, some in by_stream.items() for r in _requests(stream, some, size))
        used = {to.target.device for _, _, to in everything if type(to) is Strided}
        async_devices = devices.asynchronous(used) if used else set()
        # An export makes many small reads from a store at once. If they passed their buffers on,
        # each would grow to the size of the longest request.
        self.read_requests(requests, ReadContext(doing, async_devices, is_large or self._on_disk))

    def read_requests(self, requests: Iterable[Request], context: ReadContext) -> None:
        """`SharedReader` overrides this, to get some of the bytes from other ranks."""
        fetches = (Fetch(it.stop - it.start, functools.partial(_read, it), it) for it in requests)
        self.run_fetches(fetches, context)

    def run_fetches(
        self,
        fetches: Iterable[Fetch],
        context: ReadContext,
        on_failure: Callable[[], None] = lambda: None,
    ) -> None:
        """Begin the fetches in order. `on_failure` must end any that wait for something else."""
        copies: _DeviceCopies = deque()
        begun: _Begun = deque()
        try:
            for size, fill, request in fetches:
                if len(begun) == self.workers.size + _WAITING_REQUESTS:
                    self._deliver_oldest(begun, copies, context)
                begun.append((self.workers.submit(self._fetch, size, fill), request))
            while begun:
                self._deliver_oldest(begun, copies, context)
        except BaseException:
            on_failure()
            raise
        finally:
            if context.async_devices:
                devices.Marker(context.async_devices).wait()
            self._recycle(copies, keep=0)
            self.workers.drain(task for task, _ in begun)

    def _deliver_oldest(self, begun: _Begun, copies: _DeviceCopies, context: ReadContext) -> None:
        buffer, is_filled = self.workers.result(begun[0][0], context.doing)
        if (request := begun.popleft()[1]) and is_filled:
            for device in context.async_devices:
                buffer.pin_for(device)
            _deliver(buffer, request)
        if context.async_devices:  # Such copies read the buffer until their marker is passed.
            copies.append((devices.Marker(context.async_devices), buffer))
            self._recycle(copies, keep=_DEVICE_COPY_BUFFERS)
        elif context.keeps_buffers:
            self._spare.append(buffer)

    def _recycle(self, copies: _DeviceCopies, *, keep: int) -> None:
        while len(copies) > keep:
            copies[0][0].wait()
            self._spare.append(copies.popleft()[1])

    def _fetch(self, size: int, fill: Callable[[memoryview], bool]) -> tuple[Buffer, bool]:
        try:
            buffer = self._spare.pop()
        except IndexError:
            buffer = None
        if buffer is None or buffer.size < size:
            # Pages that are never touched cost nothing, and the next request may be longer.
            buffer = _buffer((1 if self._is_tight else 2) * size)
        return buffer, fill(buffer.view[:size])

    def close(self) -> None:
        self.workers.close()
        self._spare = []


def _buffer(size: int) -> Buffer:
    try:
        return Buffer(size)
    except (OSError, MemoryError) as error:
        raise CheckpointError(
            f"There is no memory for {size:,} bytes to read through. The checkpoint is not at "
            "fault. Free some, or raise the process's limit."
        ) from error


def _deliver(buffer: Buffer, request: Request) -> None:
    """Check a little and copy it, in turns, so that each byte comes from main memory only once.

    Offsets are those in the stream. No copy goes beyond `checked_to`.
    """
    stream, base = request.stream, request.start
    checked_to = request.stop if request.checked_early else base
    turn = max(1, _CACHED_BYTES // stream.block_size) * stream.block_size
    source = buffer.address - base
    for start, stop, target in request.spans:
        copied_to = start
        while checked_to < stop:
            if type(target) is int and target and copied_to < checked_to:
                move(target + copied_to - start, source + copied_to, checked_to - copied_to)
                copied_to = checked_to
            end = min(request.stop, checked_to + turn)
            assert end > checked_to, "a span lies beyond the end of its stream"
            stream.check_blocks(buffer.view[checked_to - base : end - base], checked_to)
            checked_to = end
        if isinstance(target, Strided):
            _convert(buffer, start - base, stop - base, target)
        elif target:
            move(target + copied_to - start, source + copied_to, stop - copied_to)


def _convert(buffer: Buffer, start: int, stop: int, to: Strided) -> None:
    target, dtype, strides = to
    if start % dtype.itemsize:  # Other tools' files need not align their tensors.
        stored = buffer.tensor[start:stop].clone().view(dtype).as_strided(target.shape, strides)
    else:
        stored = buffer.strided(start, dtype, target.shape, strides)
    tensor_bytes.copy(target, stored, non_blocking=target.is_cuda)
