"""Reading in one process, with no ranks: load, verify and list."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from shardkeep.common import arguments, signals
from shardkeep.common.gc_pause import gc_paused
from shardkeep.common.schema import ABANDONED, Checkpoint, ProgressCallback, Source, Step
from shardkeep.common.threads import reusing_call_thread
from shardkeep.errors import CorruptCheckpointError, warn
from shardkeep.formats import hub_layout, trees
from shardkeep.formats.plain_tree import plain_tree
from shardkeep.formats.selection import Only, Selection
from shardkeep.restoring import sources
from shardkeep.restoring.averaging import Average
from shardkeep.restoring.renaming import Rename, Rule, rule_for
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import cautions, history, trainer_folders
from shardkeep.shard_io.catalog.selector import CheckpointSelector
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.storage.paths import PathLike, locate

T = TypeVar("T")


def with_source(
    location: StoragePath,
    step: Step,
    use: Callable[[Source], T],
    *,
    owner: contextlib.ExitStack | None = None,
) -> T:
    """Open the newest checkpoint at a place, or another tool's, and call `use` on it.

    This takes a function because it may start over: a running job's retention can delete the
    checkpoint while it is being read, and `use` is then called on the one that has replaced it.
    With an `owner`, the source stays open until that is closed.
    """
    with signals.deferred(), gc_paused(), reusing_call_thread():
        selector = CheckpointSelector(location, arguments.wanted_step(step), falls_back=False)
        while choice := selector.choose_and_warn():
            try:
                ours = sources.CheckpointSource(*choice)
                ours.checkpoint = selector.checkpoint
                result = _use_and_close(ours, use, owner)
                for warning in cautions.of_marks(ours.checkpoint.path, ours.checkpoint.marks):
                    warn(warning)
                return result
            except CorruptCheckpointError as error:
                selector.reject(str(error))
        return _use_and_close(sources.foreign(location), use, owner)


def _use_and_close(
    source: Source, use: Callable[[Source], T], owner: contextlib.ExitStack | None
) -> T:
    with contextlib.ExitStack() as resources:
        resources.callback(source.close)
        result = use(source)
        if owner:
            owner.push(resources.pop_all())
        return result


def report_progress(progress: ProgressCallback | None, done: int, total: int) -> None:
    """Call the user's `progress`, if there is one."""
    if progress:
        with signals.interruptible():
            progress(done, total)


def load(
    source: PathLike | Average,
    *,
    step: Step = None,
    only: Only = None,
    rename: Rename = None,
    storage_options: dict[str, Any] | None = None,
    filesystem: Any = None,
) -> Any:
    """Read a checkpoint into a plain dict of whole CPU tensors, as `export` would write it.

    Args:
        source: A root, one checkpoint in it, a torch file, safetensors, or a folder of DCP,
            DeepSpeed, verl, torch_checkpointing, the Trainer or Accelerate; or an `average`.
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
    selection = Selection(only)
    rule = rule_for(rename, selection.single)
    if isinstance(source, Average):
        find = functools.partial(locate, storage_options=storage_options, filesystem=filesystem)
        average = source.located(find, step, selection, rule)
        with (
            signals.deferred(),
            gc_paused(),
            contextlib.closing(average.open(average.choose())) as it,
        ):
            return _load(it, selection=selection, rule=rule)
    location = locate(source, storage_options, filesystem)
    return with_source(location, step, functools.partial(_load, selection=selection, rule=rule))


def _load(opened: Source, *, selection: Selection, rule: Rule | None) -> Any:
    from shardkeep.offline.allocator import Allocator  # It needs torch, which `verify` does not.

    source = sources.for_export(opened, selection=selection, rule=rule)
    tree = selection.unwrap(plain_tree(source, selection))
    allocator = Allocator(tree)
    result = trees.map_leaves(tree, allocator.allocate)
    source.fill(allocator.reads())
    allocator.check_filled()
    return result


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
        source: Anything that `load` takes, but an average.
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
    location = locate(source, storage_options, filesystem)
    checkpoint = with_source(location, step, functools.partial(_verify, progress=progress))
    check_hub_files(location)
    return checkpoint


def check_hub_files(location: StoragePath) -> None:
    """In a folder of ShardkeepTrainer's, check that no file of weights is missing or cut short."""
    if location.is_on_disk and trainer_folders.read_marker(location):
        for name in location.list().keys() & {*hub_layout.MODEL_FILES, hub_layout.ADAPTER}:
            sources.foreign(location / name).close()


def _verify(source: Source, *, progress: ProgressCallback | None) -> Checkpoint:
    source.verify(functools.partial(report_progress, progress))
    return source.checkpoint


def checkpoints(
    root: PathLike,
    *,
    all: bool = False,
    storage_options: dict[str, Any] | None = None,
    filesystem: Any = None,
) -> list[Checkpoint]:
    """List a root, from its commit records and marks alone.

    Args:
        root: A directory or an fsspec URL. It need not exist.
        all: Include the checkpoints that a rollback or a fallback has abandoned.
        storage_options: For the fsspec file system that the URL names.
        filesystem: An fsspec or pyarrow file system that `root` lies on.

    Returns:
        The checkpoints, oldest commit first. One whose record is damaged is a warning instead.

    Raises:
        NewerFormatError: A later release wrote one of them.
        StorageError: The storage failed.
    """
    location = locate(root, storage_options, filesystem)
    found = catalog.scan(location)
    for listed in found:
        if listed.damage:
            warn(str(listed.damage))
    return [it for it in history.described(location, found) if all or ABANDONED not in it.marks]
