"""Opens whatever can be read from: our checkpoints, other tools' files, and states in memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from datetime import datetime, timezone
from typing import Any, NamedTuple

import torch

from shardkeep import boxes
from shardkeep.errors import UsageError, warn
from shardkeep.schema import (
    PARAMETER,
    Checkpoint,
    Commit,
    Fill,
    Manifest,
    Read,
    Stored,
    path_of,
)
from shardkeep.shard_io import buffers, catalog, formats
from shardkeep.shard_io.formats import Progress
from shardkeep.shard_io.formats.selection import Selection
from shardkeep.shard_io.shard_reader import ShardReader
from shardkeep.shard_io.storage.place import Place
from shardkeep.state.live import Dense, Plain
from shardkeep.state.pieces import Piece
from shardkeep.state.saved import Source, plain_tree
from shardkeep.state.snapshot import Snapshot


class Contents(NamedTuple):
    """A plain tree with a `Stored` for each tensor, and the way to read those."""

    tree: Any
    fill: Fill


class Opened(NamedTuple):
    """What a restore reads from."""

    source: Source
    checkpoint: Checkpoint
    close: Callable[[], None]


def _is_whole(piece: Piece) -> bool:
    return not piece.sharded or 0 in piece.shape or piece.boxes == (boxes.whole(piece.shape),)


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
            elif isinstance(leaf, Dense) and not _is_whole(leaf.piece):
                raise UsageError(
                    f"{path_of(nodes, index)} is sharded, and this process has only part of it. "
                    "Save a checkpoint on every rank, and export that."
                )
        self.manifest = Manifest(1, [n._replace(tie=ties.get(i, -1)) for i, n in enumerate(nodes)])
        self.devices = buffers.cuda_devices(
            view
            for leaf in snapshot.leaves.values()
            if isinstance(leaf, Dense)
            for view in leaf.piece.views
        )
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


def _contents(source: Source, wanted: Selection, *, quiet: bool = False) -> Contents:
    keys = dict.fromkeys(node.key for node in source.manifest.nodes if node.parent == 0)
    tree, warnings = plain_tree(source, set(wanted.entries(keys)))
    contents = Contents(wanted.of(tree), source.fill)
    for message in () if quiet else warnings:
        warn(message)
    return contents


def in_memory(state: Any, wanted: Selection) -> Contents:
    if not isinstance(state, dict):
        raise UsageError(
            f"Expected a path, or a state such as `model.state_dict()`, not {type(state).__name__}."
        )
    source = TreeSource(state)
    for device in source.devices:
        torch.cuda.synchronize(device)  # Other threads will read, and they have their own streams.
    return _contents(source, wanted)


class Ours:
    """A Shardkeep checkpoint."""

    format = "Shardkeep"

    def __init__(self, folder: Place, commit: Commit) -> None:
        self.checkpoint = catalog.describe(folder, commit)
        self.reader = ShardReader(folder, commit)
        self.close = self.reader.close

    def contents(self, wanted: Selection) -> Contents:
        return _contents(self.reader, wanted)

    def outline(self, wanted: Selection) -> Any:
        """The tree, even where it could not be loaded: here, if a parameter differs by rank."""
        manifest = self.reader.manifest
        nodes = [node._replace(flags=node.flags & ~PARAMETER) for node in manifest.nodes]
        self.reader.manifest = dataclasses.replace(manifest, nodes=nodes)
        try:
            return _contents(self.reader, wanted, quiet=True).tree
        finally:
            self.reader.manifest = manifest

    def verify(self, progress: Progress | None) -> bool:
        """Raise on damage. True if all that was read had a checksum."""
        self.reader.verify(progress)
        return True


class Theirs:
    """Another tool's checkpoint."""

    def __init__(self, place: Place) -> None:
        foreign = formats.open_foreign(place)
        if foreign is None:
            raise catalog.nothing_at(place)
        self.foreign, self.format, self.close = foreign, foreign.format, foreign.close
        created = datetime.fromtimestamp(foreign.modified, timezone.utc)
        self.checkpoint = Checkpoint(0, place.url, {}, foreign.metadata, 1, foreign.nbytes, created)

    def contents(self, wanted: Selection) -> Contents:
        tree = self.outline(wanted)
        formats.require_plain(tree, self.checkpoint.path)
        return Contents(tree, self.foreign.fill)

    def outline(self, wanted: Selection) -> Any:
        return wanted.of(self.foreign.tree)

    def verify(self, progress: Progress | None) -> bool:
        self.foreign.verify(progress)
        return self.foreign.checksums


Readable = Ours | Theirs


def open_checkpoint(folder: Place, commit: Commit) -> Opened:
    ours = Ours(folder, commit)
    return Opened(ours.reader, ours.checkpoint, ours.close)


def open_foreign(place: Place, step: int | None, entries: Any = None) -> Opened:
    """Another tool's checkpoint. If it has any of the top-level `entries`, only those are used."""
    theirs = Theirs(place)
    try:
        if step is not None:
            raise UsageError(f"{place} is one {theirs.format} checkpoint. Leave out `step`.")
        tree = theirs.foreign.tree
        if isinstance(tree, dict) and entries is not None and any(key in tree for key in entries):
            tree = {key: value for key, value in tree.items() if key in entries}
        formats.require_plain(tree, place.url)
        if not isinstance(tree, dict):
            raise UsageError(f"{place} holds no dict, so it is not a state. `load` reads it.")
        return Opened(TreeSource(tree, theirs.foreign.fill), theirs.checkpoint, theirs.close)
    except BaseException:
        theirs.close()
        raise
