"""Gives each write item its offset in a shard. Pure functions.

A large top-level entry of the state, such as the optimizer, has a *section* of the shard to itself.
Sections share no block and no file, so thinning deletes or keeps such an entry's files unread.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkeep.common.schema import VALUE, Entry, WriteBatch, WriteItem
from shardkeep.shard_io.storage.base import StoragePath

ALIGNMENT = 16
"""Every leaf begins at a multiple of this in its shard: the size of the widest element."""
_TINY_BYTES = 1024
_LEAST_SECTION_BYTES = 4 << 20
_MOST_SECTIONS = 16
"""Each file costs an fsync, so smaller entries, and any beyond this many, share one section."""
_PLAIN_VALUES_ID = 0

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
    section_offsets: Sequence[int] = ()
    """The offsets at which one section ends and another begins."""


def top_level_ids(
    entries: Sequence[Entry], stored_in: Sequence[int], items: Sequence[WriteItem]
) -> NDArray[np.intp]:
    """For each item, a number that stands for the top-level entries which need its bytes.

    `entries` are one rank's, and `stored_in` has the manifest's entry that stores each. Plain
    values share one number, so that they lie together and a restore reads them in one request.
    """
    tops: list[int] = []
    users: dict[int, tuple[int, ...]] = {}
    for entry, stored in zip(entries, stored_in, strict=True):
        tops.append(top := tops[entry.parent] if entry.parent > 0 else len(tops))
        if entry.kind != VALUE and top not in (known := users.get(stored, ())):
            users[stored] = (*known, top)
    numbers: dict[tuple[int, ...], int] = {(): _PLAIN_VALUES_ID}
    ids = [numbers.setdefault(users.get(it.entry, ()), len(numbers)) for it in items]
    return np.array(ids, dtype=np.intp)


def sections_of(batch: WriteBatch) -> NDArray[np.int8]:
    """Each item's section. The largest top-level entries come first. The rest share the last."""
    if batch.top_level_ids is None or batch.sizes.sum() < _LEAST_SECTION_BYTES:
        return np.zeros(len(batch.sizes), np.int8)
    totals = np.bincount(batch.top_level_ids, batch.sizes)
    large = np.flatnonzero(totals >= _LEAST_SECTION_BYTES)
    large = large[large != _PLAIN_VALUES_ID]
    large = large[np.argsort(-totals[large], kind="stable")][:_MOST_SECTIONS]
    by_id = np.full(len(totals), len(large), np.int8)
    by_id[large] = np.arange(len(large))
    return by_id[batch.top_level_ids]


def small_first(
    sizes: NDArray[np.int64], sections: NDArray[np.int8], block_size: int
) -> NDArray[np.intp]:
    """In each section small items lie together, so that reading many of them takes few blocks."""
    return np.argsort(3 * sections + (sizes >= _TINY_BYTES) + (sizes >= block_size), kind="stable")


def arrange(
    batch: WriteBatch, sections: NDArray[np.int8], groups: Sequence[Group], block_size: int
) -> Arrangement:
    """One region for each group. A bundle fills whole blocks, so its checksums can be reused."""
    entries, sizes = batch.entries, batch.sizes
    regions, offsets, start = [], [], 0
    for items, bundle in groups:
        padded = sizes[items] + -sizes[items] % ALIGNMENT
        for last in np.flatnonzero(np.diff(sections[items])).tolist():
            padded[last] += -padded[: last + 1].sum() % block_size
        size = int(padded.sum())
        size += -size % block_size if bundle else 0
        regions.append(Region(items, np.cumsum(padded) - padded, size, bundle))
        offsets.append(start + regions[-1].offsets)
        start += size
    order, begins = np.concatenate([group.items for group in groups]), np.concatenate(offsets)
    section_offsets = begins[1:][np.diff(sections[order]) != 0].tolist()
    return Arrangement(block_size, regions, (entries[order], begins, sizes[order]), section_offsets)
