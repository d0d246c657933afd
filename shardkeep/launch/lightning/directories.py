"""Saves one checkpoint as a directory, to which every rank writes its share."""

from __future__ import annotations

import os
import posixpath
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from shardkeep import one_shot
from shardkeep.errors import CheckpointError, StorageError, UnsupportedStateError, warn
from shardkeep.launch import _core
from shardkeep.launch.lightning.configs import with_plain_configs

T = TypeVar("T")

GENERATORS = "shardkeep_rng"
"""The entry with each rank's random generators, which only the sharded strategy has."""


class Target(NamedTuple):
    """The destination of a save. It is the same on all ranks."""

    path: str
    must_be_file: bool
    """True if a file or a link is there, since a directory cannot replace one atomically."""
    is_per_worker: bool
    """True if each Ray worker named its own folder, so other ranks may not see rank 0's path."""
    is_new: bool


def on_rank_0(strategy: Any, work: Callable[[], T]) -> T:
    """Call `work` on rank 0, and return its result, or raise its error, on every rank."""
    result = failure = None
    if strategy.is_global_zero:
        try:
            result = work()
        except CheckpointError as error:
            failure = error
    result, shared_failure = strategy.broadcast((result, failure))
    if shared_failure:
        raise failure or shared_failure
    return result


def is_directory(path: Any) -> bool:
    on_web = str(path).startswith(("http://", "https://"))
    return not on_web and _core.kind_of(path, follow_link=True) == "folder"


def common_path(strategy: Any, path: Any) -> tuple[str, bool]:
    """Return rank 0's path, since a file name may contain a metric that ranks disagree on.

    The second result says whether each worker of Ray Train named a folder of its own instead, as
    `RayTrainReportCallback` does.
    """
    common = strategy.broadcast(os.fspath(path))
    differs = os.path.dirname(common) != os.path.dirname(path)
    return common, strategy._in_ray and strategy.reduce_boolean_decision(differs, all=False)


def target_of(strategy: Any, path: Any, storage_options: Any) -> Target:
    common, is_per_worker = common_path(strategy, path)
    kind = on_rank_0(strategy, lambda: _core.kind_of(common, storage_options))
    return Target(common, is_per_worker or kind == "file", is_per_worker, kind is None)


def save(
    state: dict[str, Any],
    path: Any,
    metadata: dict[str, Any],
    storage_options: Any,
    *,
    collective: bool,
    filesystem: Any = None,
) -> None:
    step = state.get("global_step")
    try:
        one_shot.save(
            with_plain_configs(state),
            path,
            step=step if type(step) is int else 0,
            metadata=metadata,
            check_finite=False,  # `divergence` has checked the state, and knows its parameters.
            storage_options=storage_options,
            filesystem=filesystem,
            collective=collective,
        )
    except UnsupportedStateError as error:
        raise UnsupportedStateError(
            f"{error} Leave a hyperparameter out with `save_hyperparameters(ignore=...)`, or "
            "use the ShardkeepIO plugin with another strategy: it pickles as Lightning does."
        ) from error


def save_collectively(
    strategy: Any,
    state: dict[str, Any],
    target: Target,
    metadata: dict[str, Any],
    storage_options: Any,
) -> None:
    """Save on every rank, and return once the checkpoint has committed."""
    if target.must_be_file:
        _save_through_directory(strategy, state, target, metadata, storage_options)
        return

    def save_to(path: str) -> None:
        collective = torch.distributed.is_initialized()
        try:
            save(state, path, metadata, storage_options, collective=collective)
        except StorageError:
            on_rank_0(strategy, lambda: _core.remove_if_uncommitted(path, storage_options))
            raise

    # Lightning takes whatever is called `last.ckpt` for a checkpoint, even if its save was killed.
    # So on a disk a new directory gets its name only once it has committed.
    temp_path = _core.temp_path_for(target.path, storage_options)
    if temp_path and target.is_new and strategy._can_rename:
        save_to(temp_path)
        if on_rank_0(strategy, lambda: _core.publish(temp_path, target.path)):
            return
        strategy._can_rename = False
        on_rank_0(strategy, lambda: _core.remove_root(temp_path))
    save_to(target.path)
    _core.forget_listings(target.path, storage_options)
    # Stock Lightning would go on opening the checkpoint that this one has replaced.
    on_rank_0(strategy, lambda: _core.remove_dcp(target.path, storage_options))


def _save_through_directory(
    strategy: Any,
    state: dict[str, Any],
    target: Target,
    metadata: dict[str, Any],
    storage_options: Any,
) -> None:
    """Write one file without a gather: save to a temporary directory, and export on rank 0."""
    (folder, name), filesystem = posixpath.split(target.path), None
    if target.is_per_worker:
        storage = sys.modules["ray.train"].get_context().get_storage()
        folder, filesystem = storage.experiment_fs_path, storage.storage_filesystem
    else:
        warn(
            f"{target.path} is a file or a link, so rank 0 alone writes it anew as a file, which "
            "is slow. Once there is a newer checkpoint, remove it, and it will become a directory.",
            speaks=strategy.is_global_zero,
        )
    shards = posixpath.join(folder, f".{name}.shares")

    def export() -> None:
        try:
            _core.export_over(shards, target.path, filesystem, storage_options)
        finally:
            _core.remove_root(shards, filesystem, storage_options)

    save(state, shards, metadata, storage_options, collective=True, filesystem=filesystem)
    on_rank_0(strategy, export)
