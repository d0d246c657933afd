"""The kinds of `Source`: our checkpoints, trees, and either of those under other names.

Another tool's checkpoint, a state in memory and a selection from any source are all trees.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timezone
from typing import Any

import numpy as np
import torch

from shardkeep import formats
from shardkeep.common import boxes, devices, tensor_bytes
from shardkeep.common.placeholders import Inline, Joined, StoredTensor
from shardkeep.common.schema import (
    COMPOSITES,
    OURS,
    TENSOR,
    Box,
    BufferFingerprints,
    BulkRead,
    Checkpoint,
    Commit,
    Encoded,
    Fill,
    Manifest,
    ProgressCallback,
    ReadItem,
    Source,
    join_path,
    path_of,
)
from shardkeep.errors import UsageError, some, warn
from shardkeep.formats.foreign_tree import Exporter
from shardkeep.formats.plain_tree import plain_tree
from shardkeep.formats.selection import Only, Selection
from shardkeep.restoring.renaming import Rename, Renamed, Rule, rule_for, selecting
from shardkeep.shard_io import catalog
from shardkeep.shard_io.read.ranges import RangeReader
from shardkeep.shard_io.read.shard_reader import ShardReader
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.state.capture import capture
from shardkeep.state.manifest_tree import ManifestTree
from shardkeep.state.snapshot import describe, snapshot_of
from shardkeep.state.values.decoding import REFUSED

MEMORY = "memory"
"""The format of a live state."""

Entries = Callable[[list[Any]], list[Any]]


def _from_storage(reads: Sequence[ReadItem]) -> list[ReadItem]:
    """Carry out the reads of what is in memory already, and return those that are left."""
    others = []
    for read in reads:
        handle, box, target = read
        if type(handle) is Joined:
            others += _from_storage(list(_joined_reads(handle, box, target)))
        elif type(handle) is not Inline and not isinstance(handle, torch.Tensor | None):
            others.append(read)
        elif type(handle) is Inline and box.volume:
            array = np.ndarray(handle.shape, handle.dtype, handle.data)
            tensor_bytes.copy(target, torch.from_numpy(np.array(array[boxes.slices(box)])))
        elif isinstance(handle, torch.Tensor):
            tensor_bytes.copy(target, handle[boxes.slices(box)])
    return others


def _joined_reads(handle: Joined, wanted: Box, target: torch.Tensor) -> Iterator[ReadItem]:
    for box, inner, origin in handle.parts:
        if common := boxes.intersect(box, wanted):
            at = zip(common.offset, box.offset, origin, strict=True)
            there = Box(tuple(a - b + c for a, b, c in at), common.size)
            yield ReadItem(inner, there, target[boxes.slices(common, wanted)])


class CheckpointSource:
    """A Shardkeep checkpoint. It has a manifest, and its tree is worked out from that."""

    format = OURS

    def __init__(
        self, folder: StoragePath, commit: Commit, ranges: RangeReader | None = None
    ) -> None:
        self.folder, self.commit = folder, commit
        self.checkpoint = catalog.describe(folder, commit)
        self.reader = ShardReader(folder, commit, ranges)
        self.manifest = self.reader.manifest

    def tree(self, entries: Entries, *, lenient: bool = False, streams: bool = False) -> Any:
        return plain_tree(self, entries, lenient=lenient, streams=streams)

    def values(self, leaves: Sequence[tuple[int, int]]) -> Sequence[bytes | Encoded]:
        return self.reader.values(leaves)

    def handle(self, entry: int, rank: int) -> Any:
        return entry, rank

    def fill(self, reads: Sequence[ReadItem], bulk: Sequence[BulkRead] = ()) -> None:
        self.reader.fill(_from_storage(reads), bulk)

    def unsaved(self, rank: int | None) -> BufferFingerprints:
        return self.reader.unsaved(rank)

    def parameter_name(self, name: str, *, is_path: bool) -> str | None:
        return name

    def verify(self, progress: ProgressCallback | None) -> bool:
        self.reader.verify(progress)
        return True

    def close(self) -> None:
        self.reader.close()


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
    """It is given a `StoredTensor`'s own handle, unless that is of something in memory."""
    check: Callable[[ProgressCallback | None], bool]
    release: Callable[[], None]
    reader: formats.ForeignReader | None = None
    """Of another tool's checkpoint."""

    @functools.cached_property
    def _nodes(self) -> _Nodes:
        if not isinstance(self.content, dict) or getattr(self.content, "tag", "") in COMPOSITES:
            formats.require_plain(self.content, self.checkpoint.path)
            raise UsageError(
                f"{self.checkpoint.path} holds no dict, so it is not a state. `load` and `export` "
                "read it, without `rename=`."
            )
        return _nodes_of(self.content)

    @property
    def manifest(self) -> Manifest:
        return self._nodes.manifest

    def tree(self, entries: Entries, *, lenient: bool = False, streams: bool = False) -> Any:
        return self.content

    def values(self, leaves: Sequence[tuple[int, int]]) -> Sequence[bytes | Encoded]:
        return [self._nodes.encoded[entry] for entry, _ in leaves]

    def handle(self, entry: int, rank: int) -> Any:
        return self._nodes.handles[entry]

    def fill(self, reads: Sequence[ReadItem], bulk: Sequence[BulkRead] = ()) -> None:
        one_by_one = [
            ReadItem(self.handle(entry, many.rank), many.box, target)
            for many in bulk
            for entry, target in zip(many.entries, many.targets, strict=True)
        ]
        if left := _from_storage([*reads, *one_by_one]):
            self.read(left)

    def unsaved(self, rank: int | None) -> BufferFingerprints:
        return ()

    def parameter_name(self, name: str, *, is_path: bool) -> str | None:
        return name

    def verify(self, progress: ProgressCallback | None) -> bool:
        return self.check(progress)

    def close(self) -> None:
        self.release()


def _nodes_of(tree: Any) -> _Nodes:
    snapshot = snapshot_of(capture(tree, 1))
    entries, ties = describe(snapshot.outline).entries, dict(snapshot.outline.ties)
    handles: dict[int, Any] = {}
    first_with: dict[StoredTensor, int] = {}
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
                f"{path_of(entries, index)} is sharded, and this process has only part of it. "
                "Save a checkpoint on every rank, and export that."
            )
    for index, first in ties.items():
        entries[index] = entries[index]._replace(tie=first)
    # Other threads will read the tensors, and they have streams of their own.
    devices.synchronize({form.device for form in snapshot.outline.forms})
    return _Nodes(Manifest(1, entries), snapshot.encoded, handles)


class RenamedSource:
    """Another source, with the paths that a rule gives. Closing either closes both."""

    def __init__(self, inner: Source, rule: Rule, *, drops_state: bool = True) -> None:
        """With `drops_state`, a parameter that is dropped leaves its optimizer too."""
        self.inner = inner
        self._renamed = Renamed(ManifestTree(inner, None), rule, drops_state=drops_state)
        self.format, self.checkpoint = inner.format, inner.checkpoint
        self.manifest, self.origins = self._renamed.manifest, self._renamed.origins
        self.unsaved, self.verify, self.close = inner.unsaved, inner.verify, inner.close

    def warn_of_positions(self, entries: Entries | None = None) -> None:
        """`entries` chooses what goes into a plain tree. A restore has none."""
        chains = self._renamed.numbered_optimizers(exports=entries is not None)
        tops = entries(list(ManifestTree(self, None).children(0))) if chains and entries else None
        if paths := [join_path(it) for it in chains if tops is None or it[0] in tops]:
            warn(
                f"`rename` makes parameters trade places, but the state in {some(paths)} goes by "
                "position and keeps its order. Give the optimizer its parameters in the saved "
                "order, or drop it with None."
            )

    def _origin(self, entry: int) -> int:
        origin = self.origins[entry]
        assert origin is not None
        return origin

    def tree(self, entries: Entries, *, lenient: bool = False, streams: bool = False) -> Any:
        return plain_tree(self, entries, lenient=lenient, streams=streams)

    def values(self, leaves: Sequence[tuple[int, int]]) -> Sequence[bytes | Encoded]:
        return self.inner.values([(self._origin(entry), rank) for entry, rank in leaves])

    def handle(self, entry: int, rank: int) -> Any:
        return self.inner.handle(self._origin(entry), rank)

    def fill(self, reads: Sequence[ReadItem], bulk: Sequence[BulkRead] = ()) -> None:
        self.inner.fill(reads, self.as_saved(bulk))

    def as_saved(self, bulk: Sequence[BulkRead]) -> list[BulkRead]:
        """The same reads, of the inner source's nodes."""
        return [it._replace(entries=[*map(self._origin, it.entries)]) for it in bulk]

    def parameter_name(self, name: str, *, is_path: bool) -> str | None:
        inner = self.inner.parameter_name(name, is_path=is_path)
        return inner and self._renamed.parameter_name(inner, is_path=is_path)


def renamed(source: Source, rule: Rule | None, wanted: Selection | None = None) -> Source:
    """`wanted` is what `load` or `export` will take of it."""
    if rule is None:
        return source
    made = RenamedSource(source, rule)
    made.warn_of_positions(wanted.entries if wanted else None)
    # An entry is built whole, so what is refused in it must go unless the paths ask for it.
    entries, starts = made.manifest.entries, tuple((wanted and wanted.paths) or ())
    refused = {path_of(entries, at) for at, entry in enumerate(entries) if entry.type == REFUSED}
    if not (unwanted := {path for path in refused if starts and not path.startswith(starts)}):
        return made
    return RenamedSource(
        made, lambda paths: [None if it in unwanted else it for it in paths], drops_state=False
    )


def for_restore(source: Source, *, only: Only, rename: Rename) -> Source:
    """The source as a restore sees it: first renamed, then reduced to what `only=` names."""
    wanted = Selection(only)
    source = renamed(source, rule_for(rename, wanted.single))
    if wanted.paths is None:
        return source
    rule = selecting(wanted.paths, unwraps=wanted.is_single)
    return RenamedSource(source, rule, drops_state=False)


def narrowed(source: Source, wanted: Selection, *, lenient: bool, streams: bool) -> Any:
    """The plain tree, without what `only=` does not name, and with every path as it is."""
    tree = wanted.narrowed(source.tree(wanted.entries, lenient=lenient, streams=streams))
    if not isinstance(source, TreeSource) or not source.reader:
        return tree
    if not lenient:
        formats.require_plain(tree, source.checkpoint.path)
    return Exporter(source.fill, lenient=lenient).plain(tree)


def selected(source: Source, wanted: Selection, *, lenient: bool = False) -> TreeSource:
    """The part of a source that `only=` names. Closing either closes both."""
    tree = wanted.of(narrowed(source, wanted, lenient=lenient, streams=False))
    return TreeSource(
        source.format, source.checkpoint, tree, source.fill, source.verify, source.close
    )


def foreign(place: StoragePath) -> TreeSource:
    """Another tool's checkpoint."""
    reader = formats.open_foreign(place)
    if reader is None:
        raise catalog.nothing_at(place)

    def verify(progress: ProgressCallback | None) -> bool:
        reader.verify(progress)
        return reader.checksums

    created = datetime.fromtimestamp(reader.modified, timezone.utc)
    checkpoint = Checkpoint(0, place.url, {}, reader.metadata, 1, reader.nbytes, created)
    return TreeSource(
        reader.format, checkpoint, reader.tree, reader.fill, verify, reader.close, reader
    )


@dataclasses.dataclass(frozen=True)
class _LiveSource(TreeSource):
    def tree(self, entries: Entries, *, lenient: bool = False, streams: bool = False) -> Any:
        return plain_tree(self, entries, lenient=lenient, streams=streams)


def in_memory(state: Any) -> Source:
    """An unsharded live state."""
    if not isinstance(state, dict):
        raise UsageError(
            f"Expected a path, or a state such as `model.state_dict()`, not {type(state).__name__}."
        )
    unsaved = Checkpoint(0, "The state", {}, {}, 1, 0, datetime.now(timezone.utc))
    return _LiveSource(MEMORY, unsaved, state, lambda _: None, lambda _: False, lambda: None)
