"""Lists a checkpoint's top-level entries, for an adapter that must build a state to match them."""

from __future__ import annotations

from typing import Any, NamedTuple

from shardkeep.common.schema import SHARDED, Source
from shardkeep.offline.loading import with_source
from shardkeep.shard_io.storage.paths import PathLike, locate
from shardkeep.state.manifest_tree import ManifestTree
from shardkeep.state.values.decoding import REFUSED, Decoder


class Entries(NamedTuple):
    """The top-level keys of a checkpoint, and which of them are of a special kind."""

    keys: list[Any]
    sharded: set[Any]
    """Those with a tensor that was sharded over ranks. Another tool's checkpoint does not say."""
    optimizers: set[Any]
    refused: set[Any]
    """Those with an object that only running another tool's pickle could rebuild."""


def entries_of(source: PathLike) -> Entries:
    """Look at the checkpoint that `load` would read. No tensor is read."""
    return with_source(locate(source), None, _entries)


def _entries(source: Source) -> Entries:
    entries, decoder = source.manifest.entries, Decoder()
    keys = [*map(decoder.key, ManifestTree(source, None).children(0))]
    found = Entries(keys, set(), set(), set())
    top: list[Any] = [None]  # For each entry, the top-level key that it lies under.
    for entry in entries[1:]:
        top.append(top[entry.parent] if entry.parent else decoder.key(entry.key))
        if entry.flags & SHARDED:
            found.sharded.add(top[-1])
        if entry.type == REFUSED:
            found.refused.add(top[-1])
        if entry.key == "param_groups" and entries[entry.parent].parent == 0:
            found.optimizers.add(top[-1])
    return found
