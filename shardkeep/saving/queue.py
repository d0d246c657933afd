"""Flights that follow one another on one channel, and who hears of each one's failure."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Generic, TypeVar

from shardkeep.common.schema import Checkpoint
from shardkeep.coordinator.session import Job
from shardkeep.saving.failure_policy import Tolerance
from shardkeep.saving.pending import Flight

F = TypeVar("F", bound=Flight)


class Lane(Generic[F]):
    def __init__(self, job: Job, tolerance: Tolerance | None) -> None:
        self.job = job
        self.tolerance = tolerance
        self.flight: F | None = None
        """The last one, until its outcome has been taken."""

    def is_current_thread(self) -> bool:
        return self.flight is not None and self.flight.is_current_thread()

    def skipped(self, step: int) -> Future[Checkpoint] | None:
        """As `Tolerance.skipped`. Without `max_failures` nothing is skipped."""
        return self.tolerance.skipped(step, self.flight) if self.tolerance else None

    def finish(self) -> None:
        if self.flight:
            self.flight.finish()

    def take_outcome(self, *, is_last: bool = False) -> None:
        """Wait for the flight, but not for retention, and raise its failure."""
        self.finish()
        deadline, tolerance = self.job.root.deadline, self.tolerance
        deadline.has_expired, deadline.stalled_since = False, None
        flight, self.flight = self.flight, None
        if flight is None or flight.was_reported:
            return
        if flight.failure is None:
            if tolerance:
                tolerance.committed()
            return
        may_go_on = not (is_last or self.job.channel.broken)
        if not (tolerance and may_go_on and tolerance.excuses(flight.step, flight.failure)):
            raise flight.failure
