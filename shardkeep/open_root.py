"""Builds and connects the parts of a Checkpointer."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardkeep.common import arguments
from shardkeep.coordinator.comm.channel import Channel, join
from shardkeep.coordinator.comm.messages import Round
from shardkeep.coordinator.coordinator import Coordinator
from shardkeep.coordinator.retention_policy import RetentionPolicy
from shardkeep.coordinator.session import Session
from shardkeep.errors import UsageError
from shardkeep.saving.backend import Backend, DirectBackend
from shardkeep.saving.failure_policy import FailurePolicy
from shardkeep.saving.overlap import Overlap
from shardkeep.saving.prepare import SavePreparer
from shardkeep.saving.queue import SaveQueue
from shardkeep.saving.stage import Stager
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.storage.paths import PathLike
from shardkeep.shard_io.write.pool import LEAST_BYTES, StagingPool
from shardkeep.shard_io.write.reuse import Reuse


@dataclass(frozen=True)
class SaveOptions:
    """The arguments of `Checkpointer` that say how to save. `one_shot` is for `shardkeep.save`."""

    retention: RetentionPolicy
    staging_bytes: int | None = None
    max_failures: int = 0
    reuse_unchanged: bool = False
    local: PathLike | None = None
    check_finite: bool = True
    share_reads: bool = True
    overlap: bool = False
    one_shot: bool = False

    def __post_init__(self) -> None:
        size = self.staging_bytes
        if size is not None and not arguments.is_number(size, LEAST_BYTES):
            raise UsageError(f"`staging_bytes` must be at least {LEAST_BYTES}, or None.")
        if self.local is not None and self.reuse_unchanged:
            raise UsageError("`local` cannot be combined with `reuse_unchanged`. Leave one out.")


class OpenRoot(NamedTuple):
    session: Session
    preparer: SavePreparer
    stager: Stager
    queue: SaveQueue
    backend: Backend
    resources: contextlib.ExitStack
    """Closing it releases the threads, memory and connections of all the parts."""


class _SharedOptions(NamedTuple):
    """The options that change which rounds a rank takes part in."""

    max_failures: int
    has_local: bool
    check_finite: bool


_OPEN = Round[_SharedOptions, None]("open")


def open_root(
    root: StoragePath, options: SaveOptions, process_group: Any, collective: bool
) -> OpenRoot:
    """Collective. It reads the root, and writes nothing there."""
    # With a local tier only flushes use the root, and fast saves must not hide their stalls.
    deadline = root.deadline if options.local is None else root.deadline.dependent()
    saves_root = root.with_deadline(deadline)
    node = None
    if options.local is not None:
        from shardkeep.local_tier.backend import LocalTierBackend
        from shardkeep.local_tier.node import Node

        node = Node(options.local, saves_root)
    with contextlib.ExitStack() as resources:
        channel = join(process_group, collective, deadline)
        resources.callback(channel.close)
        coordinator = _start_coordinator(channel, root, options)
        if coordinator:
            resources.callback(coordinator.retention.close)
        session = Session(saves_root, channel, coordinator, share_reads=options.share_reads)

        preparer = SavePreparer(session, check_finite=options.check_finite, overlap=options.overlap)
        resources.callback(preparer.forget_plan)
        cap = options.staging_bytes and int(options.staging_bytes)
        pool = StagingPool(
            cap,
            channel.ranks_on_host,
            channel.ranks_on_machine,
            client_copies=root.copies_data,
            warns=not options.one_shot,
        )
        resources.callback(pool.release)
        reuse = Reuse() if options.reuse_unchanged else None
        overlap = Overlap(pool, deadline) if options.overlap else None
        if overlap:
            resources.callback(overlap.close)
        stager = Stager(
            pool, reuse, overlap, deadline, for_disk=root.is_on_disk or node is not None
        )

        # The ranks agree on a skip while the pending save is using the channel.
        skips = (
            channel.open_subchannel("skip", deadline.dependent()) if options.max_failures else None
        )
        queue = SaveQueue(session, FailurePolicy(options.max_failures, skips or channel, deadline))

        backend: Backend
        if node is None:
            backend = DirectBackend(session, stager)
        else:
            backend = LocalTierBackend(session, stager, node, root, options.max_failures)
        resources.callback(backend.close)
        return OpenRoot(session, preparer, stager, queue, backend, resources.pop_all())


def _start_coordinator(
    channel: Channel, root: StoragePath, options: SaveOptions
) -> Coordinator | None:
    """Check that the ranks' options agree. Rank 0 then reads the root, and gets the coordinator."""
    coordinator, has_local = None, options.local is not None
    with channel.round(_OPEN) as opening:
        own = _SharedOptions(options.max_failures, has_local, options.check_finite)
        if reports := opening.gather(own):
            if any(it.check_finite != options.check_finite for it in reports):
                raise UsageError("Every rank must pass the same `check_finite`.")
            if any(it.max_failures != options.max_failures for it in reports):
                raise UsageError("Every rank must pass the same `max_failures`.")
            if any(it.has_local != has_local for it in reports):
                raise UsageError("Every rank must pass `local`, or none. The paths may differ.")
            is_quick = root.is_on_disk and not options.max_failures and not has_local
            coordinator = Coordinator(
                root,
                options.retention,
                one_shot=options.one_shot,
                prepares_in_pause=options.one_shot or is_quick,
                saves_at_once=options.one_shot,
                check_finite=options.check_finite,
            )
    return coordinator
