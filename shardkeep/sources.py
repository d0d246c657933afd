"""Opens whatever can be read from: our checkpoints, other tools' files, and states in memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from shardkeep import boxes
from shardkeep.errors import UsageError
from shardkeep.schema import SHARDED, Checkpoint, Commit, Fill, Manifest, Read, Stored, path_of
from shardkeep.shard_io import buffers, catalog, formats
from shardkeep.shard_io.shard_reader import ShardReader
from shardkeep.shard_io.storage import Place
from shardkeep.state.live import Dense, Plain
from shardkeep.state.saved import Source
from shardkeep.state.snapshot import Snapshot

Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Opened:
    source: Source
    checkpoint: Checkpoint
    verify: Callable[[Progress | None], None]
    close: Callable[[], None]


class TreeSource:
    """A tree of Python objects, whose tensors are real or `Stored`, as a one-rank checkpoint."""

    def __init__(self, tree: Any, fill: Fill | None = None) -> None:
        snapshot = Snapshot(tree, 1)
        nodes = snapshot.nodes
        ties = dict(snapshot.holding[2])
        first_with: dict[int, int] = {}
        for index, leaf in snapshot.leaves.items():
            if isinstance(leaf.value, Stored):
                first = first_with.setdefault(id(leaf.value), index)
                ties.update({index: first} if first != index else {})
            elif isinstance(leaf, Dense) and nodes[index].flags & SHARDED:
                if leaf.piece.boxes != (boxes.whole(leaf.piece.shape),):
                    raise UsageError(
                        f"{path_of(nodes, index)} is sharded, and this process has only part of "
                        "it. Save a checkpoint on every rank, and export that."
                    )
        self.manifest = Manifest(1, [n._replace(tie=ties.get(i, -1)) for i, n in enumerate(nodes)])
        self._leaves = snapshot.leaves
        self._fill = fill

    def values(self, wanted: Sequence[tuple[int, int]]) -> list[bytes]:
        leaves = (self._leaves[node] for node, _ in wanted)
        return [leaf.encoded for leaf in leaves if isinstance(leaf, Plain)]

    def fill(self, reads: Sequence[Read]) -> None:
        stored = []
        for (node, _), box, target in reads:
            leaf = self._leaves[node]
            if isinstance(leaf.value, Stored):
                stored.append(Read(leaf.value.handle, box, target))
            elif isinstance(leaf, Dense) and box.volume:
                buffers.copy(target, leaf.piece.views[0][boxes.slices(box)])
        if self._fill and stored:
            self._fill(stored)


def open_checkpoint(folder: Place, commit: Commit) -> Opened:
    reader = ShardReader(folder, commit)
    return Opened(reader, catalog.describe(folder, commit), reader.verify, reader.close)


def open_foreign(place: Place, step: int | None, entries: Any = None) -> Opened:
    """Another tool's checkpoint. If it has any of the top-level `entries`, only those are used."""
    foreign = formats.open_foreign(place)
    if foreign is None:
        raise catalog.nothing_at(place)
    try:
        if step is not None:
            raise UsageError(f"{place} is one {foreign.format} checkpoint. Leave out `step`.")
        tree = foreign.tree
        if not isinstance(tree, dict):
            raise UsageError(f"{place} holds a {type(tree).__name__}, and a state must be a dict.")
        if entries is not None and any(key in tree for key in entries):
            tree = {key: value for key, value in tree.items() if key in entries}
        formats.require_plain(tree, place.url)
        source = TreeSource(tree, foreign.fill)
        created = datetime.fromtimestamp(_modified(place), timezone.utc)
    except BaseException:
        foreign.close()
        raise
    checkpoint = Checkpoint(0, place.url, {}, foreign.metadata, 1, foreign.nbytes, created)
    return Opened(source, checkpoint, foreign.verify, foreign.close)


def _modified(place: Place) -> float:
    return place.stat().modified or 0.0
