"""Makes a tensor's stored boxes out of parts of other tensors of a torch file."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from shardkeep.common import boxes
from shardkeep.common.placeholders import StoredTensor
from shardkeep.common.schema import ITEM_SIZES, Box, Shape
from shardkeep.formats.files import Location, StoredBox


def part_of(local: StoredTensor, start: Shape, box: Box) -> StoredBox:
    """The box whose elements lie in `local` from the index `start` on."""
    return StoredBox(box, local.dtype, functools.partial(_locate, local, start, None))


def run_of(flat: StoredTensor, start: int, shape: Shape, elements: range) -> Iterator[StoredBox]:
    """The boxes of these elements of a flattened tensor, which lie in `flat` from `start` on."""
    if len(flat.shape) != 1 or start + len(elements) > flat.shape[0]:
        raise ValueError("a rank's partition is smaller than its parameters")
    for box in boxes.flat_range(shape, elements.start, elements.stop):
        yield StoredBox(box, flat.dtype, functools.partial(_locate, flat, (start,), shape))
        start += box.volume


def _locate(tensor: StoredTensor, start: Shape, unflattened: Shape | None) -> Location:
    extent, skip, strides = tensor.handle[0].locate()
    skip += sum(at * n for at, n in zip(start, strides, strict=True)) * ITEM_SIZES[tensor.dtype]
    if unflattened is not None:
        strides = tuple(n * strides[0] for n in boxes.row_major_strides(unflattened))
    return Location(extent, skip, strides)
