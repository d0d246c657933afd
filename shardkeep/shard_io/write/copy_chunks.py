"""Copies a rank's items into the pool, chunk by chunk. It runs in the caller's thread."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import numpy as np
import torch

from shardkeep.common import devices, tensor_bytes
from shardkeep.common.schema import Part, WriteBatch
from shardkeep.shard_io.buffers import PARALLEL_COPY_BYTES, Buffer
from shardkeep.shard_io.write.arrangement import ALIGNMENT, Region
from shardkeep.shard_io.write.pool import Slots

_QUEUED_CHUNKS = 4
"""How far the copies that are queued on a device may run ahead of the chunks that are yielded."""
_BATCH_BYTES = 4 << 20
_SMALL_BYTES = 256 << 10


def chunks(
    items: WriteBatch,
    regions: Iterable[Region],
    slots: Slots,
    queued_on: Collection[torch.device],
    wait_for_slot: Callable[[], None],
) -> Iterator[memoryview]:
    """The bytes of the regions, in order. A chunk is yielded only once it has arrived in full.

    So whoever takes a chunk needs to know nothing of devices. Chunks use the slots in turn, and
    `wait_for_slot` returns when the oldest one that was yielded may be overwritten.
    """
    queued: deque[tuple[devices.Marker, memoryview]] = deque()

    def arrived(keep: int) -> Iterator[memoryview]:
        while len(queued) > keep:
            marker, data = queued.popleft()
            marker.wait()
            yield data

    cuts = ((r, start) for r in regions for start in range(0, r.size, slots.size))
    for number, (region, start) in enumerate(cuts):
        if number >= slots.how_many():
            yield from arrived(keep=0)
            wait_for_slot()
        slot, stop = number % slots.how_many() * slots.size, min(region.size, start + slots.size)
        _copy(items, region, start, stop, slots.buffer, slot)
        queued.append((devices.Marker(queued_on), slots.buffer.view[slot : slot + stop - start]))
        yield from arrived(keep=_QUEUED_CHUNKS if queued_on else 0)
    yield from arrived(keep=0)


def _copy(
    items: WriteBatch, region: Region, start: int, stop: int, buffer: Buffer, slot: int
) -> None:
    """Copy bytes `start` to `stop` of a region into the buffer at `slot`."""
    first, last = np.searchsorted(region.offsets, (start + 1, stop))
    positions, begins = region.items[first - 1 : last], region.offsets[first - 1 : last]
    ends, addresses = begins + items.sizes[positions], items.addresses[positions]
    shift = slot - start

    # The slot still has an earlier chunk's bytes, and the padding must be zeros. So clear each
    # aligned unit that an item ends inside, and all after the last item, before the copies.
    padded = ends[(ends % ALIGNMENT > 0) & (ends > start) & (ends < stop)]
    memory = np.frombuffer(buffer.view, np.uint8)
    memory.reshape(-1, ALIGNMENT)[(padded + shift) // ALIGNMENT] = 0
    memory[max(start, ends[-1]) + shift : stop + shift] = 0

    lows = np.maximum(begins, start)
    sizes = np.minimum(ends, stop) - lows
    by_address = (addresses != 0) & (sizes > 0)
    if torch.get_num_threads() > 1:
        by_address &= sizes < PARALLEL_COPY_BYTES
    moves = np.stack((lows + shift + buffer.address, addresses + lows - begins, sizes))
    for target, source, size in zip(*moves[:, by_address].tolist(), strict=True):
        tensor_bytes.move(target, source, size)
    others = np.flatnonzero(~by_address & (sizes > 0))
    for run in np.split(others, np.flatnonzero(np.diff(others) > 1) + 1) if len(others) else ():
        at = int(begins[run[0]])
        for part in batched(map(items.parts, positions[run].tolist())):
            size = _size(part)
            low, high = max(at, start), min(at + size, stop)
            if low < high:
                buffer.take(low + shift, part, low - at, high - at)
            at += size


def _size(part: Part) -> int:
    return len(part) if isinstance(part, bytes) else part.nbytes


def batched(items: Iterable[Sequence[Part]], device_type: str = "cuda") -> Iterator[Part]:
    """The items' bytes in order, with the zeros that keep each item aligned.

    Runs of small tensors on a device are joined there, so that one transfer moves them.
    """
    run: list[torch.Tensor] = []
    run_size = 0
    zeros: dict[torch.device, torch.Tensor] = {}
    for parts in items:
        tensors = [part for part in parts if isinstance(part, torch.Tensor)]
        size = sum(map(_size, parts))
        device = tensors[0].device if tensors and size <= _SMALL_BYTES else None
        if run and (device != run[0].device or run_size >= _BATCH_BYTES):
            yield torch.cat(run)
            run, run_size = [], 0
        if device is None or device.type != device_type:
            yield from (*parts, bytes(-size % ALIGNMENT))
            continue
        if device not in zeros:
            zeros[device] = torch.zeros(ALIGNMENT, dtype=torch.uint8, device=device)
        run += [*map(tensor_bytes.as_bytes, tensors), zeros[device][: -size % ALIGNMENT]]
        run_size += size
    if run:
        yield torch.cat(run)
