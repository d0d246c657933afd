"""The kinds of `Source`: a Shardkeep checkpoint, and any source under other names.

Another tool's checkpoint is a `formats.foreign_source.ForeignSource`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from shardkeep.common.schema import (
    CONTAINER,
    DAMAGED,
    OURS,
    TENSOR_TAGS,
    BufferFingerprints,
    BulkRead,
    Commit,
    Encoded,
    ProgressCallback,
    ReadItem,
    Source,
    join_path,
    path_of,
)
from shardkeep.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StateMismatchError,
    UsageError,
    some,
    warn,
)
from shardkeep.formats import handles
from shardkeep.formats.plain_tree import plain_tree
from shardkeep.formats.selection import Only, Selection, is_atomic
from shardkeep.restoring.renamed_manifest import rename_manifest, units_of
from shardkeep.restoring.renaming import Moves, ParameterRenames, Rename, Rule, moves_of, rule_for
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import damage, other_tools
from shardkeep.shard_io.read.ranges import RangeReader
from shardkeep.shard_io.read.shard_reader import ShardReader
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.state.manifest_tree import ManifestTree
from shardkeep.state.values.decoding import REFUSED

if TYPE_CHECKING:
    from shardkeep.formats.foreign_source import ForeignSource


class CheckpointSource(Source):
    """A Shardkeep checkpoint. The handle of a tensor is the index of its entry and a rank."""

    format = OURS

    def __init__(
        self, folder: StoragePath, commit: Commit, ranges: RangeReader | None = None
    ) -> None:
        self.folder = folder
        self.commit = commit
        self.checkpoint = catalog.describe(folder, commit)
        self.reader = ShardReader(folder, commit, ranges)
        self.manifest = self.reader.manifest

    def values(self, leaves: Sequence[tuple[int, int]]) -> Sequence[bytes | Encoded]:
        return self.reader.values(leaves)

    def handle(self, entry: int, rank: int) -> Any:
        return entry, rank

    def fill(self, reads: Sequence[ReadItem], bulk: Sequence[BulkRead] = ()) -> None:
        self.reader.fill(handles.read_from_memory(reads), bulk)

    def unsaved_buffers(self, rank: int | None) -> BufferFingerprints:
        return self.reader.unsaved_buffers(rank)

    def verify(self, progress: ProgressCallback | None) -> bool:
        self.reader.verify(progress)
        if DAMAGED in self.checkpoint.marks:  # It has been repaired.
            damage.clear(self.folder)
            self.checkpoint = catalog.describe(
                self.folder, self.commit, self.checkpoint.marks - {DAMAGED}
            )
        return True

    def close(self) -> None:
        self.reader.close()


class RenamedSource(Source):
    """Another source, with some entries moved or dropped. Closing either closes both."""

    def __init__(self, inner: Source, change: Rule | Selection) -> None:
        """`change` is a restore's `only=`, or the rule of a `rename=`."""
        tree = ManifestTree(inner, None)
        moves = _selected(tree, change) if isinstance(change, Selection) else moves_of(tree, change)
        self.inner = inner
        self.format = inner.format
        self.checkpoint = inner.checkpoint
        renamed = rename_manifest(tree, moves.units, moves.dropped_state)
        self.manifest, self.origins, self._new_keys = renamed
        # An optimizer that is selected without its model must keep the state of all parameters.
        drops_state = not isinstance(change, Selection)
        self._parameters = ParameterRenames(tree, moves, drops_state=drops_state)

    def values(self, leaves: Sequence[tuple[int, int]]) -> Sequence[bytes | Encoded]:
        return self.inner.values([(self._origin(entry), rank) for entry, rank in leaves])

    def handle(self, entry: int, rank: int) -> Any:
        return self.inner.handle(self._origin(entry), rank)

    def fill(self, reads: Sequence[ReadItem], bulk: Sequence[BulkRead] = ()) -> None:
        self.inner.fill(reads, self.as_saved(bulk))

    def as_saved(self, bulk: Sequence[BulkRead]) -> list[BulkRead]:
        """The same reads, with the indexes that their entries have in the inner source."""
        return [batch._replace(entries=[*map(self._origin, batch.entries)]) for batch in bulk]

    def _origin(self, entry: int) -> int:
        origin = self.origins[entry]
        assert origin is not None
        return origin

    def unsaved_buffers(self, rank: int | None) -> BufferFingerprints:
        return self.inner.unsaved_buffers(rank)

    def parameter_name(self, name: str, *, is_path: bool) -> str | None:
        inner_name = self.inner.parameter_name(name, is_path=is_path)
        return inner_name and self._parameters.new_name(inner_name, is_path=is_path)

    def verify(self, progress: ProgressCallback | None) -> bool:
        return self.inner.verify(progress)

    def close(self) -> None:
        self.inner.close()

    def misordered_state(self, selection: Selection, *, for_export: bool) -> str:
        """Describe the selected optimizers whose state does not follow the renamed parameters."""
        units = self._parameters.optimizers_out_of_order(for_export=for_export)
        keys = [self._new_keys.get(unit.keys, ()) for unit in units]
        if keys and selection.paths:
            top_level = selection.resolve(ManifestTree(self, None), lambda index: index == 0)
            keys = [it for it in keys if not it or it[0] in top_level.containers[0]]
        if not keys:
            return ""
        return (
            "`rename` makes parameters trade places, but the state in "
            f"{some(map(join_path, keys))} goes by position and keeps its order. Give the "
            "optimizer its parameters in the saved order, or drop it with None."
        )


@contextlib.contextmanager
def noting_damage(source: Source) -> Iterator[None]:
    """For reads with no lease and no selector: tell retention's work from damage, and mark that."""
    try:
        yield
    except CorruptCheckpointError:
        if not isinstance(source, CheckpointSource):
            raise
        now = catalog.read_commit(source.folder)
        if not now.committed or (now.commit and now.commit.thinned != source.commit.thinned):
            raise CheckpointNotFoundError(
                f"{source.folder} has been {'thinned' if now.committed else 'deleted'} since it "
                "was opened. Try again. `pin` keeps a checkpoint from retention."
            ) from None
        damage.mark(source.folder)
        raise


def renamed_paths(source: Source, saved_paths: Collection[str]) -> Collection[str]:
    """The paths that these saved entries have in a source which may have renamed them."""
    if not (saved_paths and isinstance(source, RenamedSource)):
        return saved_paths
    wanted, entries = set(renamed_paths(source.inner, saved_paths)), source.inner.manifest.entries
    return [
        path_of(source.manifest.entries, index)
        for index, origin in enumerate(source.origins)
        if origin is not None and path_of(entries, origin) in wanted
    ]


def open_commit(folder: StoragePath, ranges: RangeReader | None = None) -> Source:
    """Open the checkpoint that another rank has found in this directory."""
    if not (listed := catalog.read_commit(folder)).committed:
        raise CorruptCheckpointError(
            f"{folder} is gone, or is not on storage that all ranks share."
        )
    return CheckpointSource(folder, listed.intact_commit(), ranges)


def open_chosen(
    location: StoragePath, name: str | None, ranges: RangeReader | None = None
) -> Source:
    """`name` is that of the directory that a rank has chosen there, or None for another tool's."""
    if name is None:
        return foreign(location, ranges)
    return open_commit(chosen_folder(location, name), ranges)


def chosen_folder(location: StoragePath, name: str) -> StoragePath:
    """The directory of that name: `location` itself, or one in that root."""
    return location if name == location.name else location / name


def foreign(location: StoragePath, ranges: RangeReader | None = None) -> ForeignSource:
    """Open another tool's checkpoint. Only then are the readers imported, and torch with them."""
    from shardkeep.formats.opening import open_foreign

    if source := open_foreign(location, ranges):
        return source
    if not catalog.claims(location) and (found := other_tools.checkpoints_in(location)):
        raise CheckpointNotFoundError(
            f"There is no checkpoint at {location} itself, but it holds {some(found)}. Name one."
        )
    raise catalog.nothing_at(location)


def for_export(source: Source, *, selection: Selection, rule: Rule | None) -> Source:
    """The source as `load` and `export` see it. They pass the selection on to `plain_tree`."""
    if rule is None:
        return source
    _require_dict(source)
    source = RenamedSource(source, rule)
    if problem := source.misordered_state(selection, for_export=True):
        warn(problem)
    return source


def for_restore(source: Source, *, only: Only, rename: Rename, strict: bool) -> Source:
    """The source as a restore sees it: first renamed, then reduced to what `only=` names."""
    selection = Selection(only)
    rule = rule_for(rename, selection.single)
    _require_dict(source)
    if rule is not None:
        source = RenamedSource(source, rule)
        if problem := source.misordered_state(selection, for_export=False):
            if strict:
                raise StateMismatchError(f"{problem} If it has that order, pass strict=False.")
            warn(problem)
    return RenamedSource(source, selection) if selection.paths else source


def _require_dict(source: Source) -> None:
    """A torch file may hold anything, but only a dict can be renamed or restored."""
    root = source.manifest.entries[0]
    if root.type == REFUSED:
        plain_tree(source, Selection(None))  # This raises the error that names the object.
    if root.kind != CONTAINER or root.type in ("list", "tuple", *TENSOR_TAGS):
        raise UsageError(
            f"{source.checkpoint.path} holds no dict, so it is not a state. `load` and `export` "
            "read it, without `rename=`."
        )


def _selected(tree: ManifestTree, selection: Selection) -> Moves:
    """Each unit's path under `only=`: None if not selected, and relative to a single path."""
    selected = selection.resolve(
        tree, lambda index: index == 0 or not is_atomic(tree, index), is_export=False
    )
    for index, inner_paths in selected.entries.items():
        if inner_paths:
            raise UsageError(
                f"{tree.path(index)} is restored only as one. Ask for all of it, or use `load`."
            )
    prefix_length = 0 if selection.single is None else len(selection.single) + 1
    indexes = selected.entries.keys()
    units = [
        (it, None if indexes.isdisjoint((*it.ancestors, it.entry)) else it.path[prefix_length:])
        for it in units_of(tree, selected.containers)
    ]
    return Moves(units, set(), {})
