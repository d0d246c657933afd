"""Copies a rank's items into the pool, chunk by chunk. It runs in the caller's thread."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray

from shardkeep.common import devices, signals, tensor_bytes
from shardkeep.common.schema import Part, WriteBatch
from shardkeep.shard_io.buffers import PARALLEL_COPY_BYTES, PINNED_PIECE_BYTES, Buffer, move
from shardkeep.shard_io.write.arrangement import ALIGNMENT, Region
from shardkeep.shard_io.write.deferred_copy import DeferredCopy
from shardkeep.shard_io.write.pool import Slots

_BATCH_BYTES = PINNED_PIECE_BYTES // 4
"""How much is queued from a device under one event. So no batch spans two pinned pieces."""
_QUEUED_BATCHES = 8
"""How far the queued copies may run ahead of the chunks that are yielded. Once the writer has
chunks, its threads compete for the GIL, and the device must have work while this thread waits."""
_JOINED_BYTES = 8 << 20
_SMALL_BYTES = 1 << 20
"""A tensor of this size crosses the link in about the time that it takes to queue its copy."""


def chunks(
    items: WriteBatch,
    regions: Iterable[Region],
    slots: Slots,
    queued_on: Collection[torch.device],
    wait_for_slot: Callable[[], None],
    deferred: DeferredCopy | None = None,
) -> Iterator[memoryview]:
    """The bytes of the regions, in order. A chunk is yielded only once it has arrived in full.

    So whoever takes a chunk needs to know nothing of devices. Chunks use the slots in turn, and
    `wait_for_slot` returns when the oldest one that was yielded may be overwritten. The items that
    `deferred` has chosen are left out, and it is told where they belong.
    """
    queued: deque[tuple[devices.Marker, memoryview]] = deque()

    def arrived(keep: int) -> Iterator[memoryview]:
        while len(queued) > keep:
            marker, data = queued.popleft()
            marker.wait()
            yield from (data[at : at + slots.size] for at in range(0, len(data), slots.size))

    # A device fills a slot faster than Python can ask for it, so it is given many at once.
    batch_size = max(slots.size, _BATCH_BYTES) if queued_on else slots.size
    for region, start, stop, slot, is_reused in _cuts(regions, slots, batch_size):
        if is_reused:
            yield from arrived(keep=0)
            wait_for_slot()
        signals.deliver()
        _copy(items, region, start, stop, slots.buffer, slot, deferred)
        queued.append((devices.Marker(queued_on), slots.buffer.view[slot : slot + stop - start]))
        yield from arrived(keep=_QUEUED_BATCHES if queued_on else 0)
    yield from arrived(keep=0)


def _cuts(
    regions: Iterable[Region], slots: Slots, batch_size: int
) -> Iterator[tuple[Region, int, int, int, bool]]:
    """Ranges of the regions, each with its offset in the buffer and whether that was used before.

    Unused slots are taken together, up to the next multiple of `batch_size`. Used ones come free
    one by one.
    """
    capacity, taken = slots.how_many() * slots.size, 0
    for region in regions:
        start = 0
        while start < region.size:
            is_reused = taken >= capacity
            unused = min(batch_size - taken % batch_size, capacity - taken)
            size = min(slots.size if is_reused else unused, region.size - start)
            yield region, start, start + size, taken % capacity, is_reused
            start += size
            taken += size + -size % slots.size


def _copy(
    items: WriteBatch,
    region: Region,
    start: int,
    stop: int,
    buffer: Buffer,
    slot: int,
    deferred: DeferredCopy | None,
) -> None:
    """Copy bytes `start` to `stop` of a region into the buffer at `slot`."""
    first, last = np.searchsorted(region.offsets, (start + 1, stop))
    positions, begins = region.items[first - 1 : last], region.offsets[first - 1 : last]
    ends, addresses = begins + items.sizes[positions], items.addresses[positions]
    shift = slot - start

    # The slot still has an earlier chunk's bytes, and the padding must be zeros. So clear each
    # aligned unit that an item ends inside, and the gap after each section, before the copies.
    padded = ends[(ends % ALIGNMENT > 0) & (ends > start) & (ends < stop)]
    memory = np.frombuffer(buffer.view, np.uint8)
    memory.reshape(-1, ALIGNMENT)[(padded + shift) // ALIGNMENT] = 0
    nexts = np.append(begins[1:], stop + ALIGNMENT)
    has_gap = nexts - ends >= ALIGNMENT
    for end, following in zip(ends[has_gap].tolist(), nexts[has_gap].tolist(), strict=True):
        memory[max(start, end) + shift : min(stop, following) + shift] = 0

    lows = np.maximum(begins, start)
    sizes = np.minimum(ends, stop) - lows
    if deferred:
        later = deferred.is_deferred[positions] & (sizes > 0)
        ranges = np.stack((positions, lows - begins, lows - begins + sizes, lows + shift))
        for position, low, high, offset in ranges[:, later].T.tolist():
            deferred.add(position, low, high, offset)
        sizes[later] = 0
    by_address = (addresses != 0) & (sizes > 0)
    if torch.get_num_threads() > 1:
        by_address &= sizes < PARALLEL_COPY_BYTES
    others = np.flatnonzero(~by_address & (sizes > 0))
    # Large items lie last. A device sends them while Python deals with all the small ones.
    for run in reversed(_runs(others, sizes, has_gap)):
        at = int(begins[run[0]])
        for part in batched(map(items.parts, positions[run].tolist())):
            size = _size(part)
            low, high = max(at, start), min(at + size, stop)
            if low < high:
                buffer.take(low + shift, part, low - at, high - at)
            at += size
    moves = np.stack((lows + shift + buffer.address, addresses + lows - begins, sizes))
    for target, source, size in zip(*moves[:, by_address].tolist(), strict=True):
        move(target, source, size)


def _runs(
    indexes: NDArray[np.intp], sizes: NDArray[np.int64], has_gap: NDArray[np.bool_]
) -> list[NDArray[np.intp]]:
    """Cut the indexes into runs of neighbours, which are all small or all large."""
    if not len(indexes):
        return []
    breaks = (np.diff(indexes) > 1) | has_gap[indexes[:-1]] | np.diff(sizes[indexes] > _SMALL_BYTES)
    return np.split(indexes, np.flatnonzero(breaks) + 1)


def _size(part: Part) -> int:
    return len(part) if isinstance(part, bytes) else part.nbytes


def batched(items: Iterable[Sequence[Part]], device_type: str = "cuda") -> Iterator[Part]:
    """The items' bytes in order, with the zeros that keep each item aligned.

    Runs of small tensors on a device are joined there, so that one transfer moves them.
    """
    run: list[torch.Tensor] = []
    run_size, run_device = 0, None
    zeros = functools.cache(_zeros)
    for parts in items:
        first = parts[0] if parts else b""
        size = _size(first) if len(parts) == 1 else sum(map(_size, parts))
        device = first.device if isinstance(first, torch.Tensor) and size <= _SMALL_BYTES else None
        if run and (device != run_device or run_size >= _JOINED_BYTES):
            yield tensor_bytes.joined(run)
            run, run_size = [], 0
        if not run and (device is None or device.type != device_type):
            yield from (*parts, bytes(-size % ALIGNMENT))
            continue
        run += cast("Sequence[torch.Tensor]", parts)
        run_size, run_device = run_size + size, device
        if size % ALIGNMENT:
            run.append(zeros(-size % ALIGNMENT, run[-1].dtype, device))
    if run:
        yield tensor_bytes.joined(run)


def _zeros(size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.zeros(size, dtype=torch.uint8, device=device).view(dtype)
