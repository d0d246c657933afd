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
    """Where a save goes. All ranks have the same."""

    path: str
    must_be_file: bool
    """A directory cannot take the place of a file or a link atomically."""
    is_private: bool
    """Whether the other ranks cannot be expected to see it."""
    is_new: bool


def on_rank_0(strategy: Any, work: Callable[[], T]) -> T:
    """Give every rank the result of a call on rank 0, or its error."""
    result = failure = None
    if strategy.is_global_zero:
        try:
            result = work()
        except CheckpointError as error:
            failure = error
    result, told = strategy.broadcast((result, failure))
    if told:
        raise failure or told
    return result


def is_one(path: Any) -> bool:
    on_web = str(path).startswith(("http://", "https://"))
    return not on_web and _core.kind_of(path, follow_link=True) == "folder"


def agreed(strategy: Any, path: Any) -> tuple[str, bool]:
    """Rank 0's path, since a name may hold a metric that ranks disagree on.

    The second result says whether each worker of Ray Train named a folder of its own instead, as
    `RayTrainReportCallback` does.
    """
    common = strategy.broadcast(os.fspath(path))
    differs = os.path.dirname(common) != os.path.dirname(path)
    return common, strategy._in_ray and strategy.reduce_boolean_decision(differs, all=False)


def target_of(strategy: Any, path: Any, storage_options: Any) -> Target:
    common, is_private = agreed(strategy, path)
    kind = on_rank_0(strategy, lambda: _core.kind_of(common, storage_options))
    return Target(common, is_private or kind == "file", is_private, kind is None)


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
            storage_options=storage_options,
            filesystem=filesystem,
            collective=collective,
        )
    except UnsupportedStateError as error:
        raise UnsupportedStateError(
            f"{error} Leave a hyperparameter out with `save_hyperparameters(ignore=...)`, or "
            "use the ShardkeepIO plugin with another strategy: it pickles as Lightning does."
        ) from error


def save_together(
    strategy: Any,
    state: dict[str, Any],
    target: Target,
    metadata: dict[str, Any],
    storage_options: Any,
) -> None:
    """Every rank calls it. It returns once the checkpoint has committed."""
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
    draft = _core.temp_path_for(target.path, storage_options)
    if draft and target.is_new and strategy._renames:
        save_to(draft)
        if on_rank_0(strategy, lambda: _core.publish(draft, target.path)):
            return
        strategy._renames = False
        on_rank_0(strategy, lambda: _core.remove_root(draft))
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
    """Make one file without a gather: the ranks save beside it, and rank 0 exports that."""
    (folder, name), filesystem = posixpath.split(target.path), None
    if target.is_private:
        storage = sys.modules["ray.train"].get_context().get_storage()
        folder, filesystem = storage.experiment_fs_path, storage.storage_filesystem
    else:
        warn(
            f"{target.path} is a file or a link, so rank 0 alone writes it anew as a file, which "
            "is slow. Once there is a newer checkpoint, remove it, and it will become a directory.",
            speaks=strategy.is_global_zero,
        )
    shares = posixpath.join(folder, f".{name}.shares")

    def export() -> None:
        try:
            _core.export_over(shares, target.path, filesystem, storage_options)
        finally:
            _core.remove_root(shares, filesystem, storage_options)

    save(state, shares, metadata, storage_options, collective=True, filesystem=filesystem)
    on_rank_0(strategy, export)
