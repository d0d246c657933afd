"""`copy`: a job of one save, whose bytes are those of a checkpoint that exists."""

from __future__ import annotations

import functools
from typing import Any

from shardkeep.common import arguments
from shardkeep.common.schema import Checkpoint, ProgressCallback, Step
from shardkeep.common.threads import ensuring
from shardkeep.coordinator import commit as two_phases
from shardkeep.coordinator.claim import Standing
from shardkeep.coordinator.commit import Proposal
from shardkeep.coordinator.retention import RetentionPolicy
from shardkeep.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog.leases import Lease
from shardkeep.shard_io.catalog.selector import CheckpointSelector, Choice, none_of_ours
from shardkeep.shard_io.read.shard_stream import Record
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.storage.paths import PathLike, locate
from shardkeep.shard_io.transfer import Transfer


def copy(
    source: PathLike,
    root: PathLike,
    *,
    step: Step = None,
    storage_options: dict[str, Any] | None = None,
    root_storage_options: dict[str, Any] | None = None,
    filesystem: Any = None,
    progress: ProgressCallback | None = None,
) -> Checkpoint:
    """Stream one checkpoint into a root, checking every byte, and commit it there as the newest.

    Into another root that is a fork or a backup. Into its own it is a rollback, which outlives a
    restart. A copy is a job, so one that is saving to `root` gets `SupersededError`. It deletes no
    checkpoint, and holds its source against retention where it may write there.

    Args:
        source: A root, or one checkpoint in it.
        root: A directory or an fsspec URL.
        step: Copy the newest commit of this step, or the `"best"`, rather than the newest of all.
        storage_options: For the fsspec file systems that the URLs name.
        root_storage_options: For `root`, in place of `storage_options` and `filesystem`.
        filesystem: An fsspec or pyarrow file system that both ends lie on, but for one that
            begins with `file://`.
        progress: Is called with the bytes done so far, and the total.

    Returns:
        The new checkpoint.

    Raises:
        CheckpointNotFoundError: Nothing is there, or nothing of that step.
        CorruptCheckpointError: The source is damaged. Nothing was committed.
        StorageError: The storage failed.
        SupersededError: A job that opened `root` later has begun to save there.
        UsageError: The source is another tool's, or `root` cannot be a Checkpointer's root.
    """

    def end(path: PathLike) -> StoragePath:
        is_local = isinstance(path, str) and path.startswith("file://")
        return locate(path, storage_options, None if is_local else filesystem)

    place = end(source)
    target = end(root) if root_storage_options is None else locate(root, root_storage_options)
    selector = CheckpointSelector(place, arguments.wanted_step(step), falls_back=False)
    while choice := selector.choose():
        hold = Lease(choice.folder, choice.commit)
        try:
            return ensuring(hold.release, functools.partial(_copy, choice, hold, target, progress))
        except (CorruptCheckpointError, CheckpointNotFoundError) as error:
            selector.reject(str(error))
    raise none_of_ours(place, "copied")


def _copy(
    choice: Choice, hold: Lease, root: StoragePath, progress: ProgressCallback | None
) -> Checkpoint:
    old = choice.commit
    try:
        hold.take()
    except CheckpointNotFoundError:
        raise
    except CheckpointError:
        pass  # Without a hold the source may go, and the copy then fails or takes a newer one.
    manifest = Record.manifest(choice.folder, old).read()
    standing = _standing(choice, root)
    attempt = standing.name_attempt(old.step)
    standing.begin(attempt)
    standing.write_claim()
    proposal = Proposal(attempt, standing.run, standing.parent, manifest, old.metrics, old.metadata)
    folder, begun = root / str(attempt), False

    def beginning() -> None:
        nonlocal begun
        begun = True

    try:
        two_phases.prepare(standing, proposal)
        transfer = Transfer(choice.folder, dict(enumerate(old.shards)), folder, progress)
        shards = list(transfer.run().values())
        record = two_phases.commit(standing, proposal, shards, lambda _: "it", beginning)
    except BaseException as error:
        failure = error if isinstance(error, CheckpointError) else CheckpointError(repr(error))
        reported = two_phases.abort(standing, attempt, failure, begun=begun)
        if error is failure and reported is not error:
            raise reported from error
        raise
    return catalog.describe(folder, record)


def _standing(choice: Choice, root: StoragePath) -> Standing:
    """In its own root the copy continues the checkpoint, and hands on the rules of the last job.

    Anywhere else it begins a run, so that no job which resumes it prunes what was there before.
    """
    # The source may be a link, or have been renamed.
    names = filter(catalog.parse_attempt, (choice.commit.name, choice.folder.name))
    own = next((it for it in names if catalog.read_commit(root / it).commit == choice.commit), None)
    newest = catalog.candidates(root, None, enough=catalog.has_commit) if own else []
    recorded = newest[0].commit.rules if newest and newest[0].commit else None
    standing = Standing(root, RetentionPolicy(*recorded or ()), fixed=False, looks_ahead=False)
    if own:
        standing.resumed(own, choice.commit, choice.commit.name)
    return standing
