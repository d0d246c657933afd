"""Reading in one process, with no ranks: load, verify and list."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from shardkeep.common import arguments, boxes, devices, signals, tensor_bytes
from shardkeep.common.gc_pause import gc_paused
from shardkeep.common.placeholders import StoredTensor, Tagged
from shardkeep.common.schema import Checkpoint, ProgressCallback, ReadItem, Source, Step
from shardkeep.errors import CorruptCheckpointError, warn
from shardkeep.formats import trees
from shardkeep.formats.selection import Only, Selection
from shardkeep.restoring import sources
from shardkeep.restoring.renaming import Rename, rule_for
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog.selector import CheckpointSelector
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.storage.paths import PathLike, locate
from shardkeep.state import problems
from shardkeep.state.subclasses import unflatten
from shardkeep.state.values import containers

T = TypeVar("T")


def with_source(place: StoragePath, step: Step, use: Callable[[Source], T]) -> T:
    """Call `use` on the newest checkpoint; again on another, if a live job deletes that one."""
    with signals.deferred(), gc_paused():
        return _with_source(place, step, use)


def _with_source(place: StoragePath, step: Step, use: Callable[[Source], T]) -> T:
    selector = CheckpointSelector(place, arguments.wanted_step(step), falls_back=False)
    while choice := selector.choose():
        try:
            with contextlib.closing(sources.CheckpointSource(*choice)) as ours:
                ours.checkpoint = catalog.describe(*choice, pinned=selector.is_pinned)
                return use(ours)
        except CorruptCheckpointError as error:
            selector.reject(str(error))
    with contextlib.closing(sources.foreign(place)) as theirs:
        return use(theirs)


def load(
    source: PathLike,
    *,
    step: Step = None,
    only: Only = None,
    rename: Rename = None,
    storage_options: dict[str, Any] | None = None,
    filesystem: Any = None,
) -> Any:
    """Read a checkpoint into a plain dict of whole CPU tensors, as `export` would write it.

    Args:
        source: A root, one checkpoint in it, a torch file, safetensors or a DCP directory.
        step: Read the newest commit of this step, or the `"best"`, rather than the newest of all.
        only: A path such as `"model"` or `"optimizer/state"`, for that entry alone; or a list of
            paths, for a dict that holds just those. Nothing else is read.
        rename: A dict from the beginning of a saved path to its replacement, or a function from a
            saved path to a new one. None drops the entry. `only` then takes the new paths.
        storage_options: For the fsspec file system that the URL names.
        filesystem: An fsspec or pyarrow file system that `source` lies on.

    Returns:
        The saved state as plain containers, values and tensors; or the entry that `only` names.

    Raises:
        CheckpointNotFoundError: Nothing is there, or nothing of that step.
        CorruptCheckpointError: It is damaged. The message names older checkpoints.
        StateMismatchError: A parameter differed between the ranks, and so has no single value.
        UnsupportedStateError: An entry needs code from another tool's file, or a tensor subclass
            that the program has not passed to `torch.serialization.add_safe_globals`.
        StorageError: The storage failed.
        UsageError: `only` or `rename` names something that is not there, or two paths become one.
    """
    wanted = Selection(only)
    rule = rule_for(rename, wanted.single)

    def read(opened: Source) -> Any:
        part = sources.selected(sources.renamed(opened, rule, wanted), wanted)
        made: dict[StoredTensor, torch.Tensor] = {}

        composites: list[tuple[torch.Tensor, Callable[[], str]]] = []

        def allocate(leaf: StoredTensor) -> torch.Tensor:
            if leaf not in made:
                where = functools.partial(_path_of, leaf, part.content)
                made[leaf] = tensor_bytes.empty(
                    leaf.shape, leaf.dtype, devices.HOST, where, leaf.order
                )
            return made[leaf]

        def real(leaf: Any) -> Any:
            if type(leaf) is not Tagged:
                return allocate(leaf) if isinstance(leaf, StoredTensor) else leaf
            where = functools.partial(_path_of, leaf, part.content)
            build = functools.partial(unflatten.together, leaf, allocate, classes, devices.HOST)
            composites.append((problems.built(build, where), where))
            return composites[-1][0]

        classes = containers.safe_classes()
        tree = trees.mapped(part.content, real)
        part.fill([ReadItem(s.handle, boxes.whole(s.shape), t) for s, t in made.items()])
        for tensor, where in composites:
            problems.built(functools.partial(unflatten.check, tensor), where)
        return tree

    return with_source(locate(source, storage_options, filesystem), step, read)


def _path_of(wanted: StoredTensor | Tagged, tree: Any) -> str:
    first = next(leaf for _, leaf in trees.leaves(wanted) if isinstance(leaf, StoredTensor))
    path = next(path for path, leaf in trees.leaves(tree) if leaf is first)
    inner = next(path for path, leaf in trees.leaves(wanted) if leaf is first)
    return trees.spelled(path[: len(path) - len(inner)])


def verify(
    source: PathLike,
    *,
    step: Step = None,
    storage_options: dict[str, Any] | None = None,
    filesystem: Any = None,
    progress: ProgressCallback | None = None,
) -> Checkpoint:
    """Read every byte of a checkpoint, of a root its newest, and check every checksum.

    Args:
        source: Anything that `load` takes.
        step: Check the newest commit of this step, or the `"best"`, rather than the newest of all.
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
    """List a root, from its commit records and pins alone.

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
    place = locate(root, storage_options, filesystem)
    found = catalog.scan(place)
    for listed in found:
        if listed.damage:
            warn(str(listed.damage))
    return catalog.described(place, found)
