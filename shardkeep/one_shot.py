"""`save` and `restore`: the collective calls that need no Checkpointer of the caller's."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from shardkeep.checkpointer import Checkpointer
from shardkeep.common import arguments, signals
from shardkeep.common.deadline import DEFAULT_TIMEOUT, Deadline
from shardkeep.common.schema import Checkpoint, Step
from shardkeep.coordinator.comm.channel import join
from shardkeep.coordinator.retention_policy import RetentionPolicy
from shardkeep.formats.selection import Only, Selection
from shardkeep.open_root import SaveOptions, open_root
from shardkeep.restoring import restore as restoring
from shardkeep.restoring.averaging import Average, LocatedAverage
from shardkeep.restoring.renaming import Rename, rule_for
from shardkeep.restoring.select import RootCandidates
from shardkeep.shard_io.storage.paths import PathLike, locate
from shardkeep.state.restore.paths import Paths

_ONE_SHOT = SaveOptions(RetentionPolicy(last=1), staging_bytes=128 << 20, one_shot=True)
"""The caller waits for the write anyway, so a small pool costs no time."""


def save(
    state: Mapping[Any, Any],
    path: PathLike,
    *,
    step: int = 0,
    metadata: dict[str, Any] | None = None,
    check_finite: bool = True,
    timeout: float = DEFAULT_TIMEOUT,
    storage_options: dict[str, Any] | None = None,
    filesystem: Any = None,
    process_group: Any = None,
    collective: bool = True,
) -> Checkpoint:
    """Save to a fixed path such as `best`, and wait. Every rank calls it.

    What an earlier `save` put there is removed once the new checkpoint has committed, unless the
    new one has diverged.

    Args:
        state, step, metadata: As for `Checkpointer.save`.
        path: A directory or an fsspec URL that every rank can reach.
        check_finite, timeout, storage_options, filesystem, process_group, collective: As for
            `Checkpointer`.

    Returns:
        The checkpoint, which has committed.

    Raises:
        CheckpointError: Any that `Checkpointer.save` or its future raises.
        UsageError: `path` is the root of a Checkpointer.
    """
    deadline = Deadline(arguments.checked_timeout(timeout))
    with signals.deferred():
        root = locate(path, storage_options, filesystem, deadline)
        options = dataclasses.replace(
            _ONE_SHOT, check_finite=arguments.checked_flag("check_finite", check_finite)
        )
        opened = open_root(root, options, process_group, collective)
        with Checkpointer._from_open_root(opened) as checkpointer:
            future = checkpointer.save(step, state, metadata=metadata)
        return future.result()


def restore(
    source: PathLike | Average,
    state: Any,
    *,
    step: Step = None,
    strict: bool = True,
    only: Only = None,
    rename: Rename = None,
    skip: Paths = None,
    grow: Paths = None,
    share_reads: bool = True,
    timeout: float = DEFAULT_TIMEOUT,
    storage_options: dict[str, Any] | None = None,
    filesystem: Any = None,
    process_group: Any = None,
    collective: bool = True,
) -> Checkpoint:
    """`Checkpointer.resume` from anywhere, and an error if nothing is there. Every rank calls it.

    Args:
        source: A root, one checkpoint in it, a torch file, safetensors, or a folder of DCP,
            DeepSpeed, verl, torch_checkpointing, the Trainer or Accelerate; or an `average`.
        state: As for `Checkpointer.resume`, or a bare module or other object with state.
        step, strict, rename, skip, grow: As for `Checkpointer.resume`.
        only: As for `load`, as in `restore("last.ckpt", model, only="state_dict")`.
        share_reads, timeout, storage_options, filesystem, process_group, collective: As for
            `Checkpointer`.

    Returns:
        The checkpoint that was restored.

    Raises:
        CheckpointNotFoundError: Nothing is there, or nothing of that step.
        UnsupportedStateError: Another tool's file could be read only by running code from it.
        CheckpointError: Any other that `Checkpointer.resume` raises.
    """
    deadline = Deadline(arguments.checked_timeout(timeout))
    options = restoring.RestoreOptions(
        strict=strict, rename=rename, only=only, skip=skip, grow=grow, takes_foreign=True
    )
    with signals.deferred():
        find = functools.partial(
            locate, storage_options=storage_options, filesystem=filesystem, deadline=deadline
        )
        origin: RootCandidates | LocatedAverage
        with contextlib.closing(join(process_group, collective, deadline)) as channel:
            with channel.checking_arguments():
                wanted = arguments.wanted_step(step)
                share_reads = arguments.checked_flag("share_reads", share_reads)
                if isinstance(source, Average):
                    selection = Selection(only)
                    rule = rule_for(rename, selection.single)
                    origin = source.located(find, step, selection, rule)
                else:
                    origin = RootCandidates(channel, find(source), wanted, share_reads=share_reads)
            checkpoint = restoring.restore(channel, origin, state, options)
    assert checkpoint is not None
    return checkpoint
