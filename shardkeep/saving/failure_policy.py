"""`max_failures`: which failed saves are only warnings, and when a save is skipped."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from shardkeep.common import arguments
from shardkeep.common.deadline import Deadline
from shardkeep.common.schema import Checkpoint
from shardkeep.coordinator.comm.channel import Channel
from shardkeep.coordinator.comm.messages import Round
from shardkeep.errors import OutcomeUnknownError, StorageError, warn
from shardkeep.saving.pending import PendingSave
from shardkeep.shard_io.write.chunk_queue import OutageLimits

# The storage counts as down after a stall of a few times the usual one, within these bounds.
_LEAST_SECONDS = 0.5
_FIRST_SECONDS = 5.0
_TIMES_THE_USUAL = 3
_POLL_SECONDS = 0.1


class _SaveStatus(NamedTuple):
    has_ended: bool
    is_stalled: bool


class _JobStatus(NamedTuple):
    has_ended: bool
    stalled_ranks: str
    """Spelled for a message. It is empty if there are none."""


_POLL = Round[_SaveStatus, _JobStatus]("save or skip")


class FailurePolicy:
    """One rank's count of the saves that have failed in a row. All ranks count alike.

    With `max_failures=0` it tolerates nothing and skips nothing.

    Args:
        max_failures: As for `Checkpointer`.
        channel: Where the ranks agree on a skip. The pending save must be using another.
        deadline: That of the pending save, which shows how long its storage has stalled.
        when_skipped: Completes the sentence "Step 7 ...".
    """

    def __init__(
        self,
        max_failures: int,
        channel: Channel,
        deadline: Deadline,
        when_skipped: str = "was not saved",
    ) -> None:
        self.unreported: BaseException | None = None
        """Why the last save did not commit, if the caller has had only a warning of that."""
        self.must_wait = False
        """Whether the next save waits for the storage for the whole timeout."""
        self._max_failures, self._channel, self._deadline = max_failures, channel, deadline
        self._when_skipped = when_skipped
        self._failures = 0
        self._is_down = False
        """Whether a save has been skipped or has failed since the last commit."""
        self._longest_stalls: collections.deque[float] = collections.deque(maxlen=4)

    @property
    def _usual_stall(self) -> float:
        """Of the recent saves the quickest counts, since the others may have met an outage too."""
        return min(self._longest_stalls, default=_FIRST_SECONDS / _TIMES_THE_USUAL)

    @property
    def _outage_threshold(self) -> float:
        """How long the storage may show no progress before it counts as down."""
        threshold = max(_LEAST_SECONDS, _TIMES_THE_USUAL * self._usual_stall)
        return min(self._deadline.timeout / 10, threshold)

    def skip_if_storage_is_down(
        self, step: int, pending: PendingSave | None
    ) -> Future[Checkpoint] | None:
        """Collective: wait for the pending save, unless its storage is down on any rank.

        In that case, warn and return the failed future of the skipped save.
        """
        if not self._max_failures:
            return None
        with self._channel.call():
            status = self._poll(step, pending, 0)
            while not (status.has_ended or status.stalled_ranks):
                status = self._poll(step, pending, _POLL_SECONDS)
        if not (pending and status.stalled_ranks):
            return None
        error = StorageError(
            f"Step {step} {self._when_skipped}: the save of step {pending.step} is still waiting "
            f"for the storage on {status.stalled_ranks}. Saves are skipped until that one commits "
            "or fails."
        )
        self._is_down, self.unreported = True, error
        warn(str(error), speaks=self._channel.rank == 0)
        future: Future[Checkpoint] = Future()
        future.set_exception(error)
        return future

    def _poll(self, step: int, pending: PendingSave | None, seconds: float) -> _JobStatus:
        with self._channel.round(_POLL) as polling:
            arguments.checked_step(step)
            has_ended = pending is None or pending.wait(seconds)
            threshold = min(self._outage_threshold, _POLL_SECONDS if self._is_down else math.inf)
            is_stalled = not has_ended and self._deadline.stall_seconds() >= threshold
            if statuses := polling.gather(_SaveStatus(has_ended, is_stalled)):
                polling.broadcast(self._combine(statuses))
        return polling.answer

    def _combine(self, statuses: Sequence[_SaveStatus]) -> _JobStatus:
        stalled = [rank for rank, status in enumerate(statuses) if status.is_stalled]
        has_ended = all(status.has_ended for status in statuses)
        return _JobStatus(has_ended, self._channel.name(stalled) if stalled else "")

    def begin_save(self) -> OutageLimits:
        """Returns how long the new save's pause may wait for storage that is down."""
        if not self._max_failures:
            return OutageLimits()
        # If this save's failure would end the job, waiting can only do better than giving up.
        must_wait = self.must_wait or self._failures >= self._max_failures
        self.unreported, self.must_wait, self._deadline.longest_stall = None, False, 0.0
        threshold = self._outage_threshold
        return OutageLimits(
            wait_for_slot=math.inf if must_wait else threshold * (1 if self._is_down else 2),
            optional_call=threshold,
            follows_failure=self._failures > 0,
        )

    def note_commit(self) -> None:
        self._failures, self._is_down = 0, False
        self._longest_stalls.append(self._deadline.longest_stall)

    def tolerates(self, step: int, error: BaseException) -> bool:
        """Count a failed save. If training may go on, give the warning and return True."""
        if not isinstance(error, StorageError | OutcomeUnknownError):
            return False
        self._failures, self._is_down = self._failures + 1, True
        stall = self._deadline.longest_stall
        if self._usual_stall < stall < self._deadline.timeout / 2:
            # The call did end, so the storage may just have become slow. Expect that from now on,
            # or every save would be given up.
            self._longest_stalls.clear()
            self._longest_stalls.append(stall)
        if self._failures > self._max_failures:
            self.unreported = None
            return False
        self.unreported = self.unreported or error
        warn(
            f"The save of step {step} failed, and training goes on. That is {self._failures} in a "
            f"row, and `max_failures` is {self._max_failures}. {error}",
            speaks=self._channel.rank == 0,
        )
        return True
