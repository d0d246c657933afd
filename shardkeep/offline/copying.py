"""`copy`: a job of one rank and one save, whose bytes are those of an existing checkpoint."""

from __future__ import annotations

import dataclasses
from typing import Any

from shardkeep.common import arguments, signals
from shardkeep.common.schema import DAMAGED, Checkpoint, ProgressCallback, Step
from shardkeep.common.threads import reusing_call_thread
from shardkeep.common.timings import PhaseTimer, RankStats
from shardkeep.coordinator.comm.channel import Channel
from shardkeep.coordinator.commit import TwoPhaseCommit, WriteResult
from shardkeep.coordinator.commit_record import Proposal
from shardkeep.coordinator.coordinator import Coordinator
from shardkeep.coordinator.divergence import Health
from shardkeep.coordinator.retention_policy import RetentionPolicy
from shardkeep.coordinator.session import Session
from shardkeep.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    UsageError,
)
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import damage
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
    checkpoint, and takes a lease on its source, against retention, if it may write there.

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
        UsageError: The source is another tool's, or `root` cannot be a Checkpointer's root, or is
            one that could no longer be resumed after the copy of a thinned or diverged checkpoint.
    """
    with signals.deferred(), reusing_call_thread():
        origin = _locate(source, storage_options, filesystem)
        if root_storage_options is None:
            target = _locate(root, storage_options, filesystem)
        else:
            target = locate(root, root_storage_options)
        selector = CheckpointSelector(origin, arguments.wanted_step(step), falls_back=False)
        while choice := selector.choose_and_warn():
            lease = Lease(choice.folder, choice.commit)
            try:
                _take_if_possible(lease)
                copied = _copy(choice, target, progress)
                if DAMAGED in selector.checkpoint.marks:
                    damage.clear(choice.folder)
                return copied
            except (CorruptCheckpointError, CheckpointNotFoundError) as error:
                failure = str(error)
            finally:
                lease.release()
            selector.reject(failure)
        raise none_of_ours(origin, "copied")


def _locate(path: PathLike, storage_options: dict[str, Any] | None, filesystem: Any) -> StoragePath:
    is_on_disk = isinstance(path, str) and path.startswith("file://")
    return locate(path, storage_options, None if is_on_disk else filesystem)


def _take_if_possible(lease: Lease) -> None:
    """Without a lease the source may be pruned. The copy then fails, or takes a newer one."""
    try:
        lease.take()
    except CheckpointNotFoundError:
        raise
    except CheckpointError:
        pass


def _copy(choice: Choice, root: StoragePath, progress: ProgressCallback | None) -> Checkpoint:
    original = choice.commit
    manifest = Record.manifest(choice.folder, original).read()
    coordinator = _coordinator_for(choice, root)
    attempt = coordinator.claim.next_attempt(original.step)
    coordinator.prepare_root(root, attempt, makes_room=False)
    lineage = coordinator.lineage
    proposal = Proposal(
        attempt,
        lineage.run,
        lineage.parent,
        manifest,
        original.metrics,
        original.metadata,
        health=Health.of(original),
        thinned=original.thinned,
    )
    session = Session(root, Channel(0, 1, root.deadline), coordinator)
    shards = _CopiedShards(choice, root / str(attempt), progress)
    try:
        result = TwoPhaseCommit(session, attempt, proposal, PhaseTimer("copy")).run(shards)
    except CheckpointError:
        if shards.callback_error:
            raise shards.callback_error from None
        raise
    # Retention is `result.after_commit`, which a copy never runs.
    marks = frozenset(catalog.recorded_marks(original))
    return dataclasses.replace(result.checkpoint, timings={}, marks=marks)


def _coordinator_for(choice: Choice, root: StoragePath) -> Coordinator:
    """In its own root, the copy continues the checkpoint and records the last job's policy.

    Anywhere else it begins a run, so that no job which resumes it prunes what was there before.
    """
    # The source may be a link, or have been renamed.
    names = filter(catalog.parse_attempt, dict.fromkeys([choice.commit.name, choice.folder.name]))
    own = next((it for it in names if catalog.read_commit(root / it).commit == choice.commit), None)
    if own and choice.commit.thinned:
        raise UsageError(
            f"{choice.folder} has been thinned, so its run cannot go back to it. Nothing was "
            "written. Copy it into a new root, or roll back to a checkpoint that is whole."
        )
    if not own and catalog.recorded_marks(choice.commit):
        state = "been thinned" if choice.commit.thinned else "diverged"
        commits = (it.commit for it in catalog.commits(root) if it.commit)
        if there := [it for it in commits if not catalog.recorded_marks(it)]:
            raise UsageError(
                f"{choice.folder} has {state}, and its copy would be the newest in {root}. "
                f"`resume` could then not continue from step {there[0].step} there. Nothing was "
                "written. Copy it into a root that is new, or has nothing to resume from."
            )
    newest = catalog.commits(root, enough=catalog.has_commit) if own else []
    recorded = newest[0].commit.rules if newest and newest[0].commit else None
    policy = RetentionPolicy(*recorded or ())
    coordinator = Coordinator(
        root, policy, one_shot=False, prepares_in_pause=True, saves_at_once=True, check_finite=False
    )
    coordinator.claim.become_copy()
    if own:
        coordinator.note_resume(own, choice.commit, choice.commit.name)
    # The copy stops a running job, whose restart must not go back to the step in its script.
    if newest and newest[0].commit and newest[0].commit.named_resume:
        coordinator.note_named_resume(newest[0].commit.named_resume)
    return coordinator


class _CopiedShards:
    """The commit's `Participant` for a copy."""

    def __init__(
        self, choice: Choice, target: StoragePath, progress: ProgressCallback | None
    ) -> None:
        self.callback_error: Exception | None = None
        """What the user's `progress` has raised. The commit would report it as one of ours."""
        shards = dict(enumerate(choice.commit.shards))
        self._transfer = Transfer(choice.folder, shards, target, progress)

    def start(self) -> None:
        """The shards follow the manifest."""

    def finish(self) -> WriteResult:
        try:
            return WriteResult(self._transfer.run(), RankStats(0, 0.0, 0.0, 0.0))
        except Exception as error:
            self.callback_error = None if isinstance(error, CheckpointError) else error
            raise

    def close(self) -> None:
        """The transfer has already stopped its own threads."""

    def withdraw(self) -> None:
        """The coordinator is this process, and has removed the whole attempt."""
