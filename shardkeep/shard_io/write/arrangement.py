"""Gives each write item its offset in a shard. Pure functions."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkeep.shard_io.storage.base import StoragePath

ALIGNMENT = 16
"""Every leaf begins at a multiple of this in its shard: the size of the widest element."""
_TINY_BYTES = 1024

Content = tuple[int, int, int]
"""An item's entry, size and fingerprint."""


class File(NamedTuple):
    location: StoragePath
    size: int


class Bundle(NamedTuple):
    """Unchanged tensors in files of their own, which a later checkpoint can link."""

    contents: tuple[Content, ...]
    files: Sequence[File] = ()
    checksums: Sequence[int] = ()
    non_finite: Collection[int] = ()
    """Its entries that have NaNs. All but `contents` are empty until it has been written."""


class Group(NamedTuple):
    """Items that are to lie together, by their positions."""

    items: NDArray[np.intp]
    bundle: Bundle | None = None


class Region(NamedTuple):
    """A part of a shard that has files of its own. There is only one, except under `reuse.py`."""

    items: NDArray[np.intp]
    offsets: NDArray[np.int64]
    """Where each item begins, counted from the start of the region."""
    size: int
    bundle: Bundle | None

    @property
    def is_linked(self) -> bool:
        return self.bundle is not None and bool(self.bundle.files)


class Arrangement(NamedTuple):
    block_size: int
    regions: Sequence[Region]
    extents: tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]
    """The columns of the index: each item's entry, offset and size, by rising offset."""


def small_first(sizes: NDArray[np.int64], block_size: int) -> NDArray[np.intp]:
    """An order in which small items lie together, so that reading many of them takes few blocks."""
    size_class = (sizes >= _TINY_BYTES).astype(np.int8) + (sizes >= block_size)
    return np.argsort(size_class, kind="stable")


def arrange(
    entries: NDArray[np.int64], sizes: NDArray[np.int64], groups: Sequence[Group], block_size: int
) -> Arrangement:
    """One region for each group. A bundle fills whole blocks, so its checksums can be reused."""
    regions, offsets, start = [], [], 0
    for items, bundle in groups:
        padded = sizes[items] + -sizes[items] % ALIGNMENT
        size = int(padded.sum())
        size += -size % block_size if bundle else 0
        regions.append(Region(items, np.cumsum(padded) - padded, size, bundle))
        offsets.append(start + regions[-1].offsets)
        start += size
    order = np.concatenate([group.items for group in groups])
    return Arrangement(block_size, regions, (entries[order], np.concatenate(offsets), sizes[order]))
