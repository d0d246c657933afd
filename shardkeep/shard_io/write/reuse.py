"""Finds the tensors that have not changed, and keeps them in files that later saves can link."""

from __future__ import annotations

import itertools
import mmap
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from shardkeep.common import records
from shardkeep.common.background import warn_or_log
from shardkeep.common.deadline import Deadline
from shardkeep.common.schema import WriteBatch
from shardkeep.common.threads import DaemonThreadPool
from shardkeep.errors import StorageError, some
from shardkeep.shard_io.catalog import marks
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.write import fingerprint
from shardkeep.shard_io.write.arrangement import Bundle, Content, Group

CHECK_EVERY = 16
"""Each bundle is read back once in this many commits, so no more of them can inherit damage."""
_BUNDLE_BYTES = 256 << 20
_LEAST_BUNDLE_BYTES = 16 << 10
_READ_BYTES = 4 << 20
_READERS = 4
_MOST_NAMES = 64


class Reuse:
    """The first save fingerprints, the second bundles what stayed the same, the third links."""

    def __init__(self) -> None:
        self._seen: set[Content] = set()
        self._bundles: Sequence[Bundle] = ()
        self._commits_left: dict[Content, int] = {}
        """The commits until each bundle's next check. A bundle's key is its first content."""
        self._reused: set[Content] = set()
        self._linked_in: dict[Content, list[str]] = {}
        """For each bundle, the names of the checkpoints that share its files."""
        self.damaged: list[str] = []
        """The checkpoints that a check has found damaged, until the coordinator has been told."""

    def groups(
        self,
        items: WriteBatch,
        sections: NDArray[np.int8],
        order: NDArray[np.intp],
        timeout: float | None,
    ) -> list[Group]:
        """The bundles to link, then those to write, then a last group of whatever has changed."""
        prints = fingerprint.of_items(items)
        contents = list(zip(items.entries.tolist(), items.sizes.tolist(), prints, strict=True))
        left = {contents[at]: at for at in order[~np.isin(order, items.values)].tolist()}
        seen, self._seen = self._seen, set(left)
        # The bundles are forgotten until the save commits, so a link that fails is tried only once.
        bundles, self._bundles = self._bundles, ()

        groups = []
        for bundle in _still_present(bundles, timeout) if bundles else ():
            if all(content in left for content in bundle.contents):
                groups.append(Group(np.array([left.pop(c) for c in bundle.contents]), bundle))
        self._reused = {group.bundle.contents[0] for group in groups if group.bundle}
        unchanged = (content for content in left if content in seen)
        for _, in_section in itertools.groupby(unchanged, lambda it: sections[left[it]]):
            for bundled in _bundled(list(in_section)):
                groups.append(Group(np.array([left[c] for c in bundled]), Bundle(bundled)))
        placed = [at for group in groups for at in group.items.tolist()]
        return [*groups, Group(order[~np.isin(order, placed)])]

    def committed(self, bundles: Sequence[Bundle]) -> None:
        """Keep the bundles for the next save, except those that are read back and fail."""
        earlier, self._commits_left = self._commits_left, {}
        linked_in, self._linked_in, self.damaged = self._linked_in, {}, []
        intact = []
        for position, bundle in enumerate(bundles):
            first, folder = bundle.contents[0], bundle.files[0].location.parent
            # An object store copies a file, and the earlier copies may be intact.
            shared = linked_in.get(first, []) if folder.is_on_disk and first in self._reused else []
            names = [*shared[-_MOST_NAMES:], folder.name]
            # New bundles start at different counts, so that each save checks only a few.
            left = earlier.get(first, CHECK_EVERY - position % CHECK_EVERY) - 1
            is_intact = bool(left) or _is_intact(bundle)
            if is_intact:
                self._commits_left[first], self._linked_in[first] = left or CHECK_EVERY, names
                intact.append(bundle)
            elif is_intact is False:
                self.damaged += names
        self._bundles = intact

    def forget_files(self) -> None:
        """Have the next save write everything anew."""
        self._bundles = ()


def _is_intact(bundle: Bundle) -> bool | None:
    """Read a bundle back. None if it cannot be read, which says nothing of damage."""
    block = sum(file.size for file in bundle.files) // len(bundle.checksums)
    stride, folder = -(-_READ_BYTES // block) * block, bundle.files[0].location.parent

    def checksums(part: tuple[StoragePath, int, int]) -> list[int]:
        location, offset, size = part
        buffer = memoryview(mmap.mmap(-1, size))  # It is aligned, so the read bypasses the cache.
        data = buffer[: location.read_into(buffer, offset)]
        return [records.checksum(data[at : at + block]) for at in range(0, size, block)]

    parts = [
        (location, offset, min(stride, size - offset))
        for location, size in bundle.files
        for offset in range(0, size, stride)
    ]
    try:
        with DaemonThreadPool("check", _READERS, folder.deadline) as workers:
            found = workers.map(checksums, parts, f"checking {folder}")
    except (OSError, MemoryError):
        return None
    if [checksum for sums in found for checksum in sums] == list(bundle.checksums):
        return True
    warn_or_log(
        f"{folder} is damaged in {some(file.location.name for file in bundle.files)}, and so may "
        "be the earlier checkpoints that it is linked to. The next save writes those tensors anew. "
        "`shardkeep verify --all` shows which checkpoints are intact."
    )
    return False


def _still_present(bundles: Sequence[Bundle], timeout: float | None) -> Iterator[Bundle]:
    """Those whose files are all still there. They lie in one checkpoint.

    There are none if anyone has found that checkpoint damaged, since links would share the damage.

    Storage that does not answer within `timeout` is taken to have them all. If it has not, the
    link fails behind training.
    """
    folder = bundles[0].files[0].location.parent
    if timeout:
        folder.deadline = Deadline(timeout)
    try:
        listing = folder.list()
    except StorageError:
        if not timeout:
            raise
        yield from bundles
        return
    for bundle in () if marks.DAMAGED in listing else bundles:
        if all(f.name in listing and listing[f.name].size == size for f, size in bundle.files):
            yield bundle


def _bundled(contents: Sequence[Content]) -> Iterator[tuple[Content, ...]]:
    start = size = 0
    for stop, (_, more, _) in enumerate(contents, 1):
        size += more
        if size >= (_LEAST_BUNDLE_BYTES if stop == len(contents) else _BUNDLE_BYTES):
            yield tuple(contents[start:stop])
            start, size = stop, 0
