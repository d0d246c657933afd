"""Finds the tensors that have not changed, and keeps them in files that later saves can link."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from shardkeep.shard_io.fingerprint import fingerprints
from shardkeep.shard_io.staging import ALIGNMENT, Item
from shardkeep.shard_io.storage.place import Place

_BUNDLE_BYTES = 256 << 20
_LEAST_BUNDLE_BYTES = 16 << 10

Content = tuple[int, int, int]
"""An item's node, length and fingerprint."""


@dataclass
class Region:
    """A stretch of a shard's stream that has files of its own."""

    items: Sequence[Item]
    files: list[tuple[Place, int]] = field(default_factory=list)
    checksums: list[int] = field(default_factory=list)
    contents: tuple[Content, ...] = ()
    """Set for a bundle: unchanged tensors, padded to whole blocks so that it can stand anywhere."""
    linked: bool = False
    """Whether `files` are an earlier checkpoint's, to be linked rather than written."""

    def size(self, block_size: int) -> int:
        size = sum(item.nbytes + -item.nbytes % ALIGNMENT for item in self.items)
        return size + -size % block_size if self.contents else size


class Reuse:
    """The first save fingerprints, the second bundles what stayed the same, the third links."""

    def __init__(self) -> None:
        self._seen: set[Content] = set()
        self._bundles: list[Region] = []

    def arrange(self, items: Sequence[Item]) -> list[Region]:
        """Regions that hold the items; the last one has whatever changed."""
        tensors = [item for item in items if not isinstance(item.parts[0], bytes)]
        numbers = fingerprints([item.parts for item in tensors])
        left = {(i.node, i.nbytes, n): i for i, n in zip(tensors, numbers, strict=True)}
        seen, self._seen = self._seen, set(left)
        # Forgotten until the save commits, so that a failed link is not tried for ever.
        bundles, self._bundles = self._bundles, []

        regions = []
        listing = bundles[0].files[0][0].parent.list() if bundles else {}
        for old in bundles:
            stands = all(f.name in listing and listing[f.name].size == n for f, n in old.files)
            if stands and all(content in left for content in old.contents):
                same = [left.pop(content) for content in old.contents]
                regions.append(Region(same, old.files, old.checksums, old.contents, linked=True))

        group: list[Content] = []
        size = 0
        unchanged = [content for content in left if content in seen]
        for content in unchanged:
            group.append(content)
            size += content[1]
            if size >= _BUNDLE_BYTES or (content == unchanged[-1] and size >= _LEAST_BUNDLE_BYTES):
                regions.append(Region([left[c] for c in group], contents=tuple(group)))
                group, size = [], 0
        placed = {item.node for region in regions for item in region.items}
        return [*regions, Region([item for item in items if item.node not in placed])]

    def committed(self, regions: Sequence[Region]) -> None:
        self._bundles = [region for region in regions if region.contents]
