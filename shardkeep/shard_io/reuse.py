"""Finds the tensors that have not changed, and keeps them in files that later saves can link."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from shardkeep.schema import Items
from shardkeep.shard_io import fingerprint
from shardkeep.shard_io.arrangement import Bundle, Content, Group

_BUNDLE_BYTES = 256 << 20
_LEAST_BUNDLE_BYTES = 16 << 10


class Reuse:
    """The first save fingerprints, the second bundles what stayed the same, the third links."""

    def __init__(self) -> None:
        self._seen: set[Content] = set()
        self._bundles: Sequence[Bundle] = ()

    def groups(self, items: Items, order: NDArray[np.intp]) -> list[Group]:
        """The bundles to link, then those to write, then a last group of whatever has changed."""
        prints = fingerprint.of_items(items)
        contents = list(zip(items.nodes.tolist(), items.sizes.tolist(), prints, strict=True))
        left = {contents[at]: at for at in order[~np.isin(order, items.values)].tolist()}
        seen, self._seen = self._seen, set(left)
        # The bundles are forgotten until the save commits, so a link that fails is tried only once.
        bundles, self._bundles = self._bundles, ()

        groups = []
        for bundle in _standing(bundles):
            if all(content in left for content in bundle.contents):
                groups.append(Group(np.array([left.pop(c) for c in bundle.contents]), bundle))
        for unchanged in _bundled([content for content in left if content in seen]):
            groups.append(Group(np.array([left[c] for c in unchanged]), Bundle(unchanged)))
        placed = [at for group in groups for at in group.items.tolist()]
        return [*groups, Group(order[~np.isin(order, placed)])]

    def committed(self, bundles: Sequence[Bundle]) -> None:
        self._bundles = bundles


def _standing(bundles: Sequence[Bundle]) -> Iterator[Bundle]:
    """Those whose files are all still there. They lie in one checkpoint."""
    listing = bundles[0].files[0].place.parent.list() if bundles else {}
    for bundle in bundles:
        if all(f.name in listing and listing[f.name].size == size for f, size in bundle.files):
            yield bundle


def _bundled(contents: Sequence[Content]) -> Iterator[tuple[Content, ...]]:
    start = size = 0
    for stop, (_, more, _) in enumerate(contents, 1):
        size += more
        if size >= (_LEAST_BUNDLE_BYTES if stop == len(contents) else _BUNDLE_BYTES):
            yield tuple(contents[start:stop])
            start, size = stop, 0
