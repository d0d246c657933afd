"""Reading in one process, with no ranks: load, export, verify and list."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from shardkeep import boxes, devices, records, sources, tensor_bytes
from shardkeep.errors import CorruptCheckpointError, UsageError, warn
from shardkeep.schema import Checkpoint, Progress, Read, Source, Stored
from shardkeep.shard_io import catalog, formats
from shardkeep.shard_io.chooser import Chooser
from shardkeep.shard_io.formats import selection, trees
from shardkeep.shard_io.formats.selection import Only, Selection
from shardkeep.shard_io.storage.paths import PathLike, locate
from shardkeep.shard_io.storage.place import Place
from shardkeep.state.collector import without_collector

T = TypeVar("T")


def with_source(place: Place, step: int | None, use: Callable[[Source], T]) -> T:
    """Call `use` on the newest checkpoint; again on another, if a live job deletes that one."""
    return without_collector(lambda: _with_source(place, step, use))


def _with_source(place: Place, step: int | None, use: Callable[[Source], T]) -> T:
    chooser = Chooser(place, step, falls_back=False)
    while choice := chooser.choose():
        try:
            with contextlib.closing(sources.CheckpointSource(*choice)) as ours:
                return use(ours)
        except CorruptCheckpointError as error:
            chooser.reject(str(error))
    with contextlib.closing(sources.foreign(place)) as theirs:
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

    Args:
        source: A root, one checkpoint in it, a torch file, safetensors or a DCP directory.
        step: Read the newest commit of this step, rather than the newest of all.
        only: A path such as `"model"` or `"optimizer/state"`, for that entry alone; or a list of
            paths, for a dict that holds just those. Nothing else is read.
        storage_options: For the fsspec file system that the URL names.
        filesystem: An fsspec or pyarrow file system that `source` lies on.

    Returns:
        The saved state as plain containers, values and tensors; or the entry that `only` names.

    Raises:
        CheckpointNotFoundError: Nothing is there, or nothing of that step.
        CorruptCheckpointError: It is damaged. The message names older checkpoints.
        StateMismatchError: A parameter differed between the ranks, and so has no single value.
        UnsupportedStateError: Another tool's file could be read only by running code from it.
        StorageError: The storage failed.
        UsageError: `only` names something that is not there.
    """
    wanted = Selection(only)

    def read(opened: Source) -> Any:
        part = sources.selected(opened, wanted)
        made: dict[Stored, torch.Tensor] = {}

        def allocate(leaf: Any) -> Any:
            if isinstance(leaf, Stored) and leaf not in made:
                where = functools.partial(_path_of, leaf, part.content)
                made[leaf] = tensor_bytes.empty(leaf.shape, leaf.dtype, devices.HOST, where)
            return made[leaf] if isinstance(leaf, Stored) else leaf

        tree = trees.mapped(part.content, allocate)
        part.fill([Read(s.handle, boxes.whole(s.shape), t) for s, t in made.items()])
        return tree

    return with_source(locate(source, storage_options, filesystem), step, read)


def _path_of(tensor: Stored, tree: Any) -> str:
    return trees.spelled(next(path for path, leaf in trees.leaves(tree) if leaf is tensor))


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

    Args:
        source: Anything that `load` takes, or an unsharded state in memory.
        destination: A name that ends in `.safetensors` gets such a file. A folder, or a name that
            ends in `/`, gets Hugging Face's sharded layout. Any other gets a torch file.
        step: Export the newest commit of this step, rather than the newest of all.
        only: As for `load`.
        dtype: Cast floating tensors to this.
        metadata: JSON to add to the checkpoint's own.
        storage_options: For the fsspec file systems that the URLs name.
        filesystem: An fsspec or pyarrow file system that both paths lie on, unless one of them
            begins with `file://`.
        progress: Is called with the bytes done so far, and the total.

    Raises:
        CheckpointError: Any that `load` raises. The destination is then as it was.
        UnsupportedStateError: The format of the destination cannot hold some value.
    """
    wanted, added = Selection(only), records.checked_metadata(metadata)
    cast = None if dtype is None else selection.floating_dtype(dtype)
    target = _end(destination, storage_options, filesystem)
    if os.fspath(destination).endswith(("/", os.sep)):
        target /= formats.INDEX
    if catalog.is_ours(target.name):
        raise UsageError(f"{target.name} is the name of a checkpoint's own file. Choose another.")

    def write(part: sources.TreeSource) -> None:
        tree = selection.cast(part.content, cast) if cast else part.content
        notes = part.checkpoint.metadata | added
        decoded = part.format in (sources.CheckpointSource.format, sources.MEMORY)
        formats.write(tree, part.fill, target, metadata=notes, progress=progress, unshared=decoded)

    if isinstance(source, str | os.PathLike):
        place = _end(source, storage_options, filesystem)
        with_source(
            place, step, lambda opened: write(sources.selected(opened, wanted, streams=True))
        )
    elif step is None:
        without_collector(lambda: write(sources.in_memory(source, wanted)))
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

    Args:
        source: Anything that `load` takes.
        step: Check the newest commit of this step, rather than the newest of all.
        storage_options: For the fsspec file system that the URL names.
        filesystem: An fsspec or pyarrow file system that `source` lies on.
        progress: Is called with the bytes done so far, and the total.

    Returns:
        The checkpoint that was checked.

    Raises:
        CorruptCheckpointError: It names each damaged file, and the tensors in it.
        CheckpointNotFoundError: Nothing is there, or nothing of that step.
        StorageError: The storage failed.
    """

    def check(opened: Source) -> Checkpoint:
        opened.verify(progress)
        return opened.checkpoint

    return with_source(locate(source, storage_options, filesystem), step, check)


def checkpoints(
    root: PathLike, *, storage_options: dict[str, Any] | None = None, filesystem: Any = None
) -> list[Checkpoint]:
    """List a root, from its commit records alone.

    Args:
        root: A directory or an fsspec URL. It need not exist.
        storage_options: For the fsspec file system that the URL names.
        filesystem: An fsspec or pyarrow file system that `root` lies on.

    Returns:
        The checkpoints, oldest commit first. One whose record is damaged is a warning instead.

    Raises:
        NewerFormatError: A later release wrote one of them.
        StorageError: The storage failed.
    """
    found = catalog.scan(locate(root, storage_options, filesystem))
    for listed in found:
        if listed.damage:
            warn(str(listed.damage))
    return [catalog.describe(listed.place, listed.commit) for listed in found if listed.commit]
