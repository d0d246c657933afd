"""Tracks which saves the root still lacks, starts their flush, and reports how that ended."""

from __future__ import annotations

import functools
import time
from collections.abc import Collection, Sequence
from concurrent.futures import Future

from shardkeep.common.schema import Checkpoint
from shardkeep.common.timings import PhaseTimer
from shardkeep.coordinator.commit_record import SaveResult
from shardkeep.coordinator.session import Session
from shardkeep.errors import CheckpointError, RankLostError, SupersededError, warn
from shardkeep.local_tier.flush import SaveOnNodes, flush
from shardkeep.saving.failure_policy import FailurePolicy
from shardkeep.saving.pending import running_future
from shardkeep.saving.queue import SaveQueue
from shardkeep.shard_io.catalog import Attempt

_FIRST_BACKOFF_SECONDS = 10.0
_LONGEST_BACKOFF_SECONDS = 900.0


class FlushScheduler:
    """Its state is the same on all ranks, because it changes only in collective calls.

    The save's thread calls `note_newest` and `start`. The caller's thread makes the other calls,
    and only once that save has ended.
    """

    def __init__(self, session: Session, policy: FailurePolicy) -> None:
        self.queue = SaveQueue(session, policy, noun="flush")
        self.is_owed = True
        """Whether the next save is flushed even if it is not durable."""
        self.unflushed: list[SaveOnNodes] = []
        """The newest save, until the root is known to have it.

        If that one has diverged, the last healthy one comes before it, here and in every flush.
        """
        self.has_flushed_newest = False
        self._session = session
        self._flushing: list[SaveOnNodes] = []
        self._flushed: list[Attempt] = []
        """Those of `_flushing` that have committed. The flush's thread adds to it."""
        self._was_requested = False
        """Whether the user has asked for the pending flush. If not, its failure is a warning."""
        self._last_name: Attempt | None = None
        self._has_given_up = False
        self._failures, self._backoff_until = 0, 0.0

    @property
    def is_backing_off(self) -> bool:
        """Whether it is too soon to retry a flush that nobody has asked for. Ask it on rank 0.

        Each try may upload the whole state, and leave it behind in the root.
        """
        pending = self.queue.pending
        has_failed_again = bool(self._failures and pending and pending.error)
        return has_failed_again or time.monotonic() < self._backoff_until

    @property
    def needed(self) -> set[Attempt]:
        """The attempts whose files a flush reads, or may yet read."""
        return {it.attempt for it in (*self._flushing, *self.unflushed)}

    @property
    def is_due_at_close(self) -> bool:
        return bool(self.unflushed) and not self._has_given_up

    def has_ended(self) -> bool:
        """Whether no flush is running on this rank."""
        return self.queue.pending is None or self.queue.pending.wait(0)

    def note_newest(self, save: SaveOnNodes, *, rescued: Collection[Attempt]) -> None:
        lacking = (it for it in self.unflushed if it.attempt not in rescued)
        healthy = [it for it in lacking if save.is_diverged and not it.is_diverged]
        self.unflushed, self.has_flushed_newest = [*healthy, save], False

    def note_resume(self, adopted: SaveOnNodes | None) -> None:
        """The next save is flushed. Otherwise losing the nodes would undo a rollback."""
        if adopted or self.unflushed:
            self.unflushed, self.has_flushed_newest = [adopted] if adopted else [], False
        self.is_owed, self._backoff_until = True, 0.0

    def skip_if_down(self, step: int) -> Future[Checkpoint] | None:
        """If a durable save's flush is skipped, the pending flush counts as requested instead."""
        if future := self.queue.skip_if_storage_is_down(step):
            self._was_requested = True
        return future

    def start(
        self, timer: PhaseTimer, future: Future[Checkpoint] | None, *, prunes: bool = True
    ) -> None:
        """Flush what the root lacks. `future` is None if the user has not asked for that."""
        assert self.unflushed and self.queue.pending is None
        self._flushing = saves = self.unflushed
        self._was_requested, self.is_owed = future is not None, False
        names = [self._name_in_root(save.attempt) for save in saves]
        work = functools.partial(self._flush_in_order, saves, names, timer, prunes)
        self.queue.submit_flush(saves[-1].attempt.step, work, future or running_future())

    def _name_in_root(self, attempt: Attempt) -> Attempt | None:
        """On rank 0. A name serves one try of one job, and must rank above the last flush's.

        It is chosen before the flush's thread starts, so that it ranks below the next fast save.
        """
        if (coordinator := self._session.coordinator) is None:
            return None
        if attempt.job != coordinator.claim.id or (self._last_name and attempt <= self._last_name):
            attempt = coordinator.claim.new_name(attempt.step)
        self._last_name = attempt
        return attempt

    def _flush_in_order(
        self,
        saves: Sequence[SaveOnNodes],
        names: Sequence[Attempt | None],
        timer: PhaseTimer,
        prunes: bool,
    ) -> SaveResult:
        for save, name in zip(saves, names, strict=True):
            result = flush(self._session, save, name, timer, prunes=prunes)
            self._flushed.append(save.attempt)
            if save is not saves[-1] and result.after_commit:
                result.after_commit()
        return result

    def wait_and_report(self, *, is_last: bool = False, warns: bool = True) -> None:
        """Wait for the pending flush, if there is one, and raise its failure or warn of it."""
        if (pending := self.queue.pending) is None:
            return
        pending.join()
        error, channel = pending.error, self._session.channel
        self._note_outcome(has_failed=error is not None)
        ends_job = channel.broken or isinstance(error, SupersededError | RankLostError)
        is_warning = error is not None and not (self._was_requested or ends_job)
        if is_warning:
            pending.mark_reported()
        self.queue.wait_and_report(is_last=is_last)
        if is_warning and warns:
            warn(
                f"Step {pending.step} is on the nodes, but could not be flushed to the root. A "
                f"later save tries again. {error}",
                speaks=channel.rank == 0,
            )

    def _note_outcome(self, *, has_failed: bool) -> None:
        if has_failed:  # The first retry comes at once.
            backoff = self._failures and _FIRST_BACKOFF_SECONDS * 2 ** min(self._failures - 1, 16)
            self._backoff_until = time.monotonic() + min(backoff, _LONGEST_BACKOFF_SECONDS)
            self.is_owed, self._failures = True, self._failures + 1
        else:
            self._failures, self._backoff_until = 0, 0.0
        self.unflushed = [it for it in self.unflushed if it.attempt not in self._flushed]
        self.has_flushed_newest = not self.unflushed
        self._flushing, self._flushed = [], []

    def flush_for_resume(self, *, must_succeed: bool) -> None:
        """Flush the newest save, and wait for that.

        Retention does not follow, since it could delete the very step that the job goes back to.
        """
        self.start(PhaseTimer("save"), running_future() if must_succeed else None, prunes=False)
        self.wait_and_report(is_last=must_succeed)

    def flush_for_close(self) -> None:
        self.start(PhaseTimer("save"), running_future())
        self.wait_and_report(is_last=True)

    def wait_for_close(self) -> None:
        """Like `wait_and_report`. If this raises for the newest save, no other try is due."""
        is_newest = bool(self._flushing) and self._flushing[-1] is self.unflushed[-1]
        try:
            self.wait_and_report(is_last=is_newest, warns=False)
        except CheckpointError:
            self._has_given_up = is_newest
            raise

    def give_up(self) -> None:
        self._has_given_up = True
