"""The manifest of a thinned checkpoint: the one that was saved, without the dropped entries."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkeep.common.schema import DIFFERS, Entry, Manifest, join_path

_MODULE_VERSIONS = "._metadata"
"""This key of a state dict is no item, and belongs to all that are."""


class Thinned(NamedTuple):
    manifest: Manifest
    new_index_of: NDArray[np.int64] | None
    """For each entry that was saved, the one that now has its bytes, or -1. None if the same."""


def top_level_keys(manifest: Manifest) -> list[str]:
    """As paths give them."""
    keys = (it.key for it in manifest.entries if it.parent == 0 and it.key != _MODULE_VERSIONS)
    return list(dict.fromkeys(join_path([key]) for key in keys))


def without(manifest: Manifest, keys: Collection[str]) -> Thinned:
    """Drop top-level entries. A tensor that is tied to a dropped one takes over its bytes."""
    if not keys:
        return Thinned(manifest, None)
    saved, dropped = manifest.entries, set(keys)
    # From each kept entry's old index to its new one. -1 stands for no entry: it is the `parent` of
    # the state itself, and the `tie` of an entry that has its own bytes. So it maps to itself.
    kept = {-1: -1}
    for index, entry in enumerate(saved):
        is_dropped = entry.parent == 0 and join_path([entry.key]) in dropped
        if entry.parent in kept and not is_dropped:
            kept[index] = len(kept) - 1

    entries: list[Entry] = []
    stored_in = dict(kept)
    for index in list(kept)[1:]:
        entry = saved[index]._replace(parent=kept[saved[index].parent])
        if entry.tie in stored_in:
            entries.append(entry._replace(tie=stored_in[entry.tie]))
        else:
            owner, stored_in[entry.tie] = saved[entry.tie], kept[index]
            flags = entry.flags | owner.flags & DIFFERS
            entries.append(entry._replace(flags=flags, layout=owner.layout, tie=-1))
    new_index_of = np.array([stored_in.get(index, -1) for index in range(len(saved))], np.int64)
    return Thinned(Manifest(manifest.world_size, entries, manifest.layouts), new_index_of)
