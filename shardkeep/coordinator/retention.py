"""Runs retention and clean-up on rank 0, in a background thread.

On an object store, later saves go on beside it. On a disk the next save is staged meanwhile, and
is written once retention has made room.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from shardkeep.common.deadline import Deadline
from shardkeep.common.schema import Commit
from shardkeep.common.threads import SerialExecutor, note_progress, reusing_call_thread
from shardkeep.coordinator.claim import WriterClaim
from shardkeep.coordinator.job_log_writer import JobLogWriter
from shardkeep.coordinator.lineage import Lineage
from shardkeep.coordinator.pruner import Pruner
from shardkeep.coordinator.retention_policy import RetentionPolicy
from shardkeep.errors import CheckpointError, log
from shardkeep.shard_io.catalog import Attempt
from shardkeep.shard_io.catalog.marks import NO_ROOM
from shardkeep.shard_io.storage.base import StoragePath


class RetentionManager:
    """Owns a `Pruner`, and lends it to one thread at a time.

    Its own thread has its own deadline. So retention's progress cannot hide a stalled save, and
    retention's stalls do not shorten a save's timeout.
    """

    def __init__(
        self,
        root: StoragePath,
        policy: RetentionPolicy,
        claim: WriterClaim,
        job_log: JobLogWriter,
        *,
        check_finite: bool,
    ) -> None:
        self._waiters_deadline = root.deadline
        self._root = root.with_deadline(Deadline(root.deadline.timeout, root.deadline.clock))
        self._pruner = Pruner(root, policy, claim, check_finite=check_finite)
        self._job_log = job_log
        self._executor = SerialExecutor("retention")
        self._prune_after: Attempt | None = None

    @property
    def is_busy(self) -> bool:
        return self._executor.is_busy

    @property
    def is_ready(self) -> bool:
        """Whether `prepare` has nothing to do. Ask only while this is not busy."""
        return self._pruner.is_ready

    def prepare(self, root: StoragePath, lineage: Lineage, attempt: Attempt) -> list[str]:
        """Before an attempt's files are written: make room. Returns warnings for the user."""
        return self.borrow(root, lineage).prepare(attempt)

    def note_commit(
        self, lineage: Lineage, attempt: Attempt, commit: Commit, *, prunes: bool
    ) -> None:
        """Start retention. If it has fallen behind, one pass serves several commits.

        Unless it `prunes`, the commit is only tracked, for the pass that follows the next one.
        """
        self._prune_after = attempt if prunes else None
        self._submit(self._track_and_prune, lineage, attempt, commit)

    def _track_and_prune(self, lineage: Lineage, attempt: Attempt, commit: Commit) -> None:
        self._pruner.bind(self._root, lineage)
        self._pruner.note_commit(attempt, commit)
        if attempt == self._prune_after:
            self._pruner.prune_after_commit(attempt)
            self._job_log.write_if_due(self._root, lineage.run)

    def note_abort(
        self, root: StoragePath, lineage: Lineage, attempt: Attempt, error: CheckpointError
    ) -> None:
        if getattr(error, "errno", None) in NO_ROOM:
            self.borrow(root, lineage).make_room(attempt, after_enospc=True)
        if self.is_busy:
            self._submit(self._pruner.note_abort, attempt)
        else:
            self._pruner.note_abort(attempt)

    def note_resume(self, attempt: Attempt | None, commit: Commit) -> None:
        self.wait()
        self._pruner.note_resume(attempt, commit)

    def borrow(self, root: StoragePath, lineage: Lineage) -> Pruner:
        """The pruner, for the calling thread, once the background thread is done with it."""
        self.wait()
        self._pruner.bind(root, lineage)
        return self._pruner

    def wait(self) -> None:
        """Wait for the work submitted so far. Each of its storage calls has a deadline."""
        ours, theirs = self._root.deadline, self._waiters_deadline
        while not self._executor.wait(ours.interval):
            note_progress(theirs)
            theirs.stalled_since = ours.stalled_since  # So that `max_failures` sees an outage.
        theirs.stalled_since = None

    def close(self) -> None:
        self._executor.close()

    def _submit(self, work: Callable[..., None], *arguments: object) -> None:
        self._executor.submit(functools.partial(self._run, work, *arguments))

    @reusing_call_thread()
    def _run(self, work: Callable[..., None], *arguments: object) -> None:
        self._root.deadline.reset()
        self._root.deadline.longest_stall = 0.0
        try:
            work(*arguments)
        except Exception:  # Nobody waits for the result.
            log.exception("Retention failed, and will be tried again after the next commit.")
