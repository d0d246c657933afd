"""Reading in one process, with no ranks: load, export, verify and list."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from shardkeep import boxes, records, sources
from shardkeep.errors import CorruptCheckpointError, UsageError, some, warn
from shardkeep.schema import Checkpoint, Read, Stored
from shardkeep.shard_io import buffers, catalog, formats
from shardkeep.shard_io.formats import Progress, selection, trees
from shardkeep.shard_io.formats.selection import Only, Selection
from shardkeep.shard_io.shard_reader import check_files
from shardkeep.shard_io.storage.paths import PathLike, locate
from shardkeep.shard_io.storage.place import Place
from shardkeep.sources import Contents, Readable

T = TypeVar("T")


def with_source(place: Place, step: int | None, use: Callable[[Readable], T]) -> T:
    """Call `use` on the newest checkpoint; again on another, if a live job deletes that one."""
    restarts = 0
    while found := catalog.candidates(place, step):
        newest = found[0]
        try:
            commit = newest.intact_commit()
            check_files(newest.place, commit)
            with contextlib.closing(sources.Ours(newest.place, commit)) as ours:
                return use(ours)
        except CorruptCheckpointError as error:
            if not catalog.look(newest.place).committed:
                restarts += 1
                catalog.check_overtaken(place, restarts)
                continue
            older = some(listed.place for listed in found[1:])
            hint = f" Older checkpoints, newest first: {older}." if older else ""
            raise CorruptCheckpointError(f"{error}{hint}") from error
    with contextlib.closing(sources.Theirs(place)) as theirs:
        return use(theirs)


def load(
    source: PathLike,
    *,
    step: int | None = None,
    only: Only = None,
    storage_options: dict[str, Any] | None = None,
    filesystem: Any = None,
) -> Any:
    """Read a checkpoint into a plain dict of whole CPU tensors, as `export` would write it.

    `source` is a root, one checkpoint in it, a torch file, safetensors or a DCP directory.
    `only="model"` or `only="optimizer/state"` gives that entry alone, unwrapped; a list of such
    paths gives a dict that holds just those. Nothing else is read.
    """
    wanted = Selection(only)

    def read(readable: Readable) -> Any:
        contents = readable.contents(wanted)
        made: dict[Stored, torch.Tensor] = {}

        def allocate(leaf: Any) -> Any:
            if isinstance(leaf, Stored) and leaf not in made:
                dtype = buffers.dtype_of(leaf.dtype)
                made[leaf] = torch.empty(leaf.shape, dtype=dtype, device="cpu")
            return made[leaf] if isinstance(leaf, Stored) else leaf

        tree = trees.mapped(contents.tree, allocate)
        contents.fill([Read(s.handle, boxes.whole(s.shape), t) for s, t in made.items()])
        return tree

    return with_source(locate(source, storage_options, filesystem), step, read)


def export(
    source: PathLike | dict[Any, Any],
    destination: PathLike,
    *,
    step: int | None = None,
    only: Only = None,
    dtype: torch.dtype | str | None = None,
    metadata: dict[str, Any] | None = None,
    storage_options: dict[str, Any] | None = None,
    filesystem: Any = None,
    progress: Progress | None = None,
) -> None:
    """Write what `load` would give, in constant memory. It appears only when it is complete.

    `source` may also be an unsharded state in memory. A `destination` named `*.safetensors` is
    such a file; a folder, or a name that ends in `/`, gets Hugging Face's sharded layout; any
    other is a file that stock `torch.load` opens. `dtype` casts floating tensors, `metadata` is
    added to the checkpoint's own, and `progress` is called with the bytes done and the total.
    """
    wanted, added = Selection(only), records.checked_metadata(metadata)
    cast = None if dtype is None else selection.floating_dtype(dtype)
    target = _end(destination, storage_options, filesystem)
    if os.fspath(destination).endswith(("/", os.sep)):
        target /= formats.INDEX
    if catalog.is_ours(target.name):
        raise UsageError(f"{target.name} is the name of a checkpoint's own file. Choose another.")

    def write(contents: Contents, own: dict[str, Any]) -> None:
        tree = selection.cast(contents.tree, cast) if cast else contents.tree
        formats.write(tree, contents.fill, target, metadata=own | added, progress=progress)

    if isinstance(source, str | os.PathLike):
        place = _end(source, storage_options, filesystem)
        with_source(place, step, lambda it: write(it.contents(wanted), it.checkpoint.metadata))
    elif step is None:
        write(sources.in_memory(source, wanted), {})
    else:
        raise UsageError("`step` chooses among a root's checkpoints. Leave it out for a state.")


def _end(path: PathLike, storage_options: dict[str, Any] | None, filesystem: Any) -> Place:
    """`filesystem` serves both ends of an export, except one that says it is local."""
    is_local = isinstance(path, str) and path.startswith("file://")
    return locate(path, storage_options, None if is_local else filesystem)


def verify(
    source: PathLike,
    *,
    step: int | None = None,
    storage_options: dict[str, Any] | None = None,
    filesystem: Any = None,
    progress: Progress | None = None,
) -> Checkpoint:
    """Read every byte of a checkpoint, of a root its newest, and check every checksum.

    A `CorruptCheckpointError` names each damaged file and the tensors in it.
    """

    def check(readable: Readable) -> Checkpoint:
        readable.verify(progress)
        return readable.checkpoint

    return with_source(locate(source, storage_options, filesystem), step, check)


def checkpoints(
    root: PathLike, *, storage_options: dict[str, Any] | None = None, filesystem: Any = None
) -> list[Checkpoint]:
    """The checkpoints in a root, oldest commit first. One whose record is damaged is a warning."""
    found = catalog.scan(locate(root, storage_options, filesystem))
    for listed in found:
        if listed.damage:
            warn(str(listed.damage))
    return [catalog.describe(listed.place, listed.commit) for listed in found if listed.commit]
