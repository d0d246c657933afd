"""A job's flushes: when one is due, which save the root still lacks, and who hears of a failure."""

from __future__ import annotations

import functools
import time
from concurrent.futures import Future

from shardkeep.common.schema import Checkpoint
from shardkeep.common.timings import PhaseTimer
from shardkeep.coordinator.session import Job
from shardkeep.errors import CheckpointError, RankLostError, SupersededError, warn
from shardkeep.local_tier.flush import StoredTensor, flush
from shardkeep.saving.failure_policy import Tolerance
from shardkeep.saving.pending import Flight, running_future
from shardkeep.saving.queue import Lane
from shardkeep.shard_io.catalog import Attempt

_FIRST_REST, _LONGEST_REST = 10.0, 900.0


class Flushes:
    """All ranks keep the same account, since each change follows a round or a collective call."""

    def __init__(self, job: Job, tolerance: Tolerance | None) -> None:
        self.lane: Lane[Flight] = Lane(job, tolerance)
        self.is_owed = True
        """Whether the next save is flushed even if it is not durable."""
        self.unflushed: StoredTensor | None = None
        """The newest save, until the root is known to have it."""
        self.has_settled = False
        """Whether the root has the newest save, and that is this job's doing."""
        self._flushing: StoredTensor | None = None
        self._was_asked = False
        self._last_tried: Attempt | None = None
        self._hopeless: StoredTensor | None = None
        self._failure: Exception | None = None
        self._failures, self._rests_until = 0, 0.0

    @property
    def is_resting(self) -> bool:
        """Whether it is too soon to make up for flushes that have failed. Rank 0's clock counts.

        Each try may upload the whole state, and leave it in the root.
        """
        has_failed_again = self._failures and self.lane.flight and self.lane.flight.failure
        return bool(has_failed_again) or time.monotonic() < self._rests_until

    @property
    def needed(self) -> set[Attempt]:
        """The attempts whose files a flush reads, or may yet read."""
        return {it.attempt for it in (self._flushing, self.unflushed) if it}

    def saved(self, stored: StoredTensor | None) -> None:
        self.unflushed, self.has_settled = stored, False

    def resumed(self, adopted: StoredTensor | None) -> None:
        """Without a flush, losing the nodes after a rollback would resume the abandoned branch."""
        if adopted or self.unflushed:
            self.saved(adopted)
        self.is_owed, self._rests_until = True, 0.0

    def skipped(self, step: int) -> Future[Checkpoint] | None:
        """As `Lane.skipped`. The flush in flight then stands in for that save, and counts."""
        if future := self.lane.skipped(step):
            self._was_asked = True
        return future

    def start(
        self, timer: PhaseTimer, future: Future[Checkpoint] | None, *, prunes: bool = True
    ) -> None:
        """Flush the newest save. With no `future` nobody has asked, and a failure is a warning."""
        stored, job = self.unflushed, self.lane.job
        assert stored is not None and self.lane.flight is None
        work = functools.partial(
            flush,
            job,
            stored,
            timer,
            is_retry=stored.attempt == self._last_tried,
            prunes=prunes,
        )
        self._flushing, self._last_tried = stored, stored.attempt
        self._was_asked, self.is_owed = future is not None, False
        if self.lane.tolerance:
            self.lane.tolerance.begin()
        self.lane.flight = Flight(
            job, stored.attempt.step, work, future or running_future(), "flush"
        )
        self.lane.flight.take_off()

    def take_outcome(self, *, is_last: bool = False, warns: bool = True) -> None:
        """Wait for the flush, if there is one, and raise its failure or warn of it."""
        if (flight := self.lane.flight) is None:
            return
        flight.finish()
        failure, channel = flight.failure, self.lane.job.channel
        if failure:
            rest = self._failures and _FIRST_REST * 2 ** min(self._failures - 1, 16)
            self._rests_until = time.monotonic() + min(rest, _LONGEST_REST)
            self.is_owed, self._failures = True, self._failures + 1
        else:
            self._failures, self._rests_until = 0, 0.0
            if self._flushing is self.unflushed:
                self.unflushed, self.has_settled = None, True
        self._flushing = None
        ends_job = channel.broken or isinstance(failure, SupersededError | RankLostError)
        flight.was_reported = is_warning = bool(failure and not self._was_asked and not ends_job)
        self.lane.take_outcome(is_last=is_last)
        if is_warning and warns:
            warn(
                f"Step {flight.step} is on the nodes, but could not be flushed to the root. A "
                f"later save tries again. {failure}",
                speaks=channel.rank == 0,
            )

    def flush_for_resume(self, *, must: bool) -> None:
        """Flush the newest save, and wait. If it `must` reach the root, a failure is raised.

        Retention waits, or it could delete the very step that the job is going back to.
        """
        self.start(PhaseTimer("save"), running_future() if must else None, prunes=False)
        self.take_outcome(is_last=must)

    def take_for_close(self) -> None:
        """`take_outcome`, with the failure kept for `raise_failure`."""
        is_newest = self._flushing is self.unflushed
        try:
            self.take_outcome(is_last=is_newest, warns=False)
        except CheckpointError as error:
            self._failure = error
            self._hopeless = self.unflushed if is_newest else None

    @property
    def is_due_at_close(self) -> bool:
        return self.unflushed is not None and self.unflushed is not self._hopeless

    def flush_for_close(self) -> None:
        self.start(PhaseTimer("save"), running_future())
        self.take_for_close()

    def give_up(self, error: Exception) -> None:
        """The job closes without the flush, and `raise_failure` says why."""
        self._failure, self._hopeless = self._failure or error, self.unflushed

    def raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure:
            raise failure
