"""The two kinds of `Source`: our checkpoints, and trees, which serve for everything else.

Another tool's checkpoint, a state in memory and a selection from any source are all trees.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from datetime import datetime, timezone
from typing import Any

import numpy as np
import torch

from shardkeep import boxes, devices, tensor_bytes
from shardkeep.errors import UsageError
from shardkeep.schema import (
    TENSOR,
    Bulk,
    Checkpoint,
    Commit,
    Encoded,
    Fill,
    Inline,
    Manifest,
    Progress,
    Read,
    Source,
    Stored,
    path_of,
)
from shardkeep.shard_io import catalog, formats
from shardkeep.shard_io.formats.selection import Selection
from shardkeep.shard_io.shard_reader import ShardReader
from shardkeep.shard_io.storage.place import Place
from shardkeep.state.capture import capture
from shardkeep.state.plain_tree import plain_tree
from shardkeep.state.snapshot import describe, snapshot_of

MEMORY = "memory"
"""The format of a live state."""

Entries = Callable[[list[Any]], list[Any]]


def _without_inline(reads: Sequence[Read]) -> list[Read]:
    """Carry out the reads of arrays that came inside a plain value, and return the others."""
    others = []
    for read in reads:
        handle, box, target = read
        if type(handle) is not Inline:
            others.append(read)
        elif box.volume:
            array = np.ndarray(handle.shape, handle.dtype, handle.data)
            tensor_bytes.copy(target, torch.from_numpy(array.copy())[boxes.slices(box)])
    return others


class CheckpointSource:
    """A Shardkeep checkpoint. It has a manifest, and its tree is worked out from that."""

    format = "Shardkeep"

    def __init__(self, folder: Place, commit: Commit) -> None:
        self.folder, self.commit = folder, commit
        self.checkpoint = catalog.describe(folder, commit)
        self._reader = ShardReader(folder, commit)
        self.manifest = self._reader.manifest

    def tree(self, entries: Entries, *, lenient: bool = False, streams: bool = False) -> Any:
        return plain_tree(self, entries, lenient=lenient, streams=streams)

    def values(self, leaves: Sequence[tuple[int, int]]) -> Sequence[bytes | Encoded]:
        return self._reader.values(leaves)

    def handle(self, node: int, rank: int) -> Any:
        return node, rank

    def fill(self, reads: Sequence[Read], bulk: Sequence[Bulk] = ()) -> None:
        self._reader.fill(_without_inline(reads), bulk)

    def verify(self, progress: Progress | None) -> bool:
        self._reader.verify(progress)
        return True

    def close(self) -> None:
        self._reader.close()


@dataclasses.dataclass(frozen=True)
class _Nodes:
    """A tree as the checkpoint of one rank."""

    manifest: Manifest
    encoded: dict[int, bytes | Encoded]
    handles: dict[int, Any]


@dataclasses.dataclass(frozen=True)
class TreeSource:
    """A tree of Python objects. Its manifest is worked out from that, if a restore asks for one."""

    format: str
    checkpoint: Checkpoint
    content: Any
    read: Fill
    """It is given a `Stored`'s own handle, or for a real tensor that tensor."""
    check: Callable[[Progress | None], bool]
    release: Callable[[], None]

    @functools.cached_property
    def _nodes(self) -> _Nodes:
        return _nodes_of(self.content)

    @property
    def manifest(self) -> Manifest:
        return self._nodes.manifest

    def tree(self, entries: Entries, *, lenient: bool = False, streams: bool = False) -> Any:
        return self.content

    def values(self, leaves: Sequence[tuple[int, int]]) -> Sequence[bytes | Encoded]:
        return [self._nodes.encoded[node] for node, _ in leaves]

    def handle(self, node: int, rank: int) -> Any:
        return self._nodes.handles[node]

    def fill(self, reads: Sequence[Read], bulk: Sequence[Bulk] = ()) -> None:
        one_by_one = [
            Read(self.handle(node, many.rank), many.box, target)
            for many in bulk
            for node, target in zip(many.nodes, many.targets, strict=True)
        ]
        if reads or one_by_one:
            self.read([*reads, *one_by_one])

    def verify(self, progress: Progress | None) -> bool:
        return self.check(progress)

    def close(self) -> None:
        self.release()


def _nodes_of(tree: Any) -> _Nodes:
    snapshot = snapshot_of(capture(tree, 1))
    nodes, ties = describe(snapshot.outline).nodes, dict(snapshot.outline.ties)
    handles: dict[int, Any] = {}
    first_with: dict[Stored, int] = {}
    for index, (_, _, kind, number, _, _) in enumerate(snapshot.outline.rows):
        if kind != TENSOR:
            continue
        piece = snapshot.columns.piece(number)
        if piece.stored:
            handles[index] = piece.stored.handle
            if (first := first_with.setdefault(piece.stored, index)) != index:
                ties[index] = first
        elif 0 in piece.shape or piece.boxes == (boxes.whole(piece.shape),):
            handles[index] = piece.views[0] if piece.views else None
        else:
            raise UsageError(
                f"{path_of(nodes, index)} is sharded, and this process has only part of it. "
                "Save a checkpoint on every rank, and export that."
            )
    for index, first in ties.items():
        nodes[index] = nodes[index]._replace(tie=first)
    # Other threads will read the tensors, and they have streams of their own.
    devices.synchronize({form.device for form in snapshot.outline.forms})
    return _Nodes(Manifest(1, nodes), snapshot.encoded, handles)


def selected(
    source: Source, wanted: Selection, *, lenient: bool = False, streams: bool = False
) -> TreeSource:
    """The part of a source that `only=` names. Closing either closes both."""
    tree = wanted.of(source.tree(wanted.entries, lenient=lenient, streams=streams))
    if not lenient and not isinstance(source, CheckpointSource):
        formats.require_plain(tree, source.checkpoint.path)
    return TreeSource(
        source.format, source.checkpoint, tree, source.fill, source.verify, source.close
    )


def foreign(place: Place) -> TreeSource:
    """Another tool's checkpoint."""
    reader = formats.open_foreign(place)
    if reader is None:
        raise catalog.nothing_at(place)

    def verify(progress: Progress | None) -> bool:
        reader.verify(progress)
        return reader.checksums

    created = datetime.fromtimestamp(reader.modified, timezone.utc)
    checkpoint = Checkpoint(0, place.url, {}, reader.metadata, 1, reader.nbytes, created)
    return TreeSource(reader.format, checkpoint, reader.tree, reader.fill, verify, reader.close)


def foreign_state(place: Place, state: Any) -> TreeSource:
    """Another tool's checkpoint, for a restore. If it has entries of the state, just those."""
    source = foreign(place)
    try:
        tree = source.content
        if isinstance(tree, dict) and isinstance(state, dict) and tree.keys() & state.keys():
            tree = {key: value for key, value in tree.items() if key in state}
        formats.require_plain(tree, place.url)
        if not isinstance(tree, dict):
            raise UsageError(f"{place} holds no dict, so it is not a state. `load` reads it.")
        return dataclasses.replace(source, content=tree)
    except BaseException:
        source.close()
        raise


def in_memory(state: Any, wanted: Selection) -> TreeSource:
    """The wanted part of an unsharded live state, as an export holds it."""
    if not isinstance(state, dict):
        raise UsageError(
            f"Expected a path, or a state such as `model.state_dict()`, not {type(state).__name__}."
        )

    def copy(reads: Sequence[Read]) -> None:
        for tensor, box, target in _without_inline(reads):
            if box.volume:
                tensor_bytes.copy(target, tensor[boxes.slices(box)])

    unsaved = Checkpoint(0, "The state", {}, {}, 1, 0, datetime.now(timezone.utc))
    live = TreeSource(MEMORY, unsaved, state, copy, lambda _: False, lambda: None)
    return dataclasses.replace(
        live, content=wanted.of(plain_tree(live, wanted.entries, streams=True))
    )
