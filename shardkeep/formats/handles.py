"""The parts of `Source.fill` that sources share: reads from memory, and reads in batches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from shardkeep.common import batching, boxes
from shardkeep.common.lazy import tensor_bytes, torch
from shardkeep.common.placeholders import Inline, Joined
from shardkeep.common.schema import Box, BulkRead, ReadItem, Source


def read_from_memory(reads: Iterable[ReadItem]) -> list[ReadItem]:
    """Carry out the reads whose data is in memory, and return the reads that need storage.

    A read of a `Joined` tensor is first replaced with reads of its parts.
    """
    remaining = []
    for read in reads:
        handle, box, target = read
        if type(handle) is Joined:
            remaining += read_from_memory(_reads_of_parts(handle, box, target))
        elif type(handle) is Inline:
            if box.volume:
                array = np.ndarray(handle.shape, handle.dtype, handle.data)
                tensor_bytes.copy(target, torch.from_numpy(np.array(array[boxes.slices(box)])))
        elif isinstance(handle, torch.Tensor):
            tensor_bytes.copy(target, handle[boxes.slices(box)])
        elif handle is not None:  # None is the handle of a live tensor that has no elements.
            remaining.append(read)
    return remaining


def _reads_of_parts(handle: Joined, wanted: Box, target: torch.Tensor) -> Iterator[ReadItem]:
    for box, inner, origin in handle.parts:
        if common := boxes.intersect(box, wanted):
            starts = zip(common.offset, box.offset, origin, strict=True)
            in_part = Box(tuple(at - begin + skip for at, begin, skip in starts), common.size)
            yield ReadItem(inner, in_part, target[boxes.slices(common, wanted)])


def unbatched(source: Source, bulk: Iterable[BulkRead]) -> list[ReadItem]:
    """Expand bulk reads into single ones, for a source that has no faster way to serve them."""
    return [
        ReadItem(source.handle(entry, batch.rank), batch.box, target)
        for batch in bulk
        for entry, target in zip(batch.entries, batch.targets, strict=True)
    ]


def batches(reads: Sequence[ReadItem], capacity: int) -> Iterator[list[ReadItem]]:
    """Cut and group the reads, in their order, so that a batch has at most so many elements."""
    for pieces in batching.batches((read.box.volume for read in reads), capacity):
        yield [read for it in pieces for read in _cut(reads[it.item], it.start, it.stop)]


def _cut(read: ReadItem, start: int, stop: int) -> Iterator[ReadItem]:
    """The reads that fill elements `start` to `stop` of the flattened target."""
    for part in boxes.flat_range(read.box.size, start, stop):
        offset = tuple(a + b for a, b in zip(read.box.offset, part.offset, strict=True))
        yield ReadItem(read.handle, Box(offset, part.size), read.target[boxes.slices(part)])
