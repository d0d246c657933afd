"""What `timeout` means: the longest time that work may go without making progress."""

from __future__ import annotations

import time

DEFAULT_TIMEOUT = 300.0
TIMEOUT_WHEN_LEAVING = 5.0
"""How long a job that is exiting on an error waits for a rank that shows no sign of life."""


class Clock:
    """Counts the seconds in which this process ran. A waiting thread reads it at short intervals.

    A longer gap between two readings means that the process was suspended, or that some call held
    the GIL. No progress could have been seen in that time, so the clock skips it.
    """

    def __init__(self, longest_gap: float) -> None:
        self._longest_gap = longest_gap
        self._last = time.monotonic(), 0.0

    def now(self) -> float:
        read_at, skipped = self._last
        now = time.monotonic()
        skipped += max(0.0, now - read_at - self._longest_gap)
        self._last = now, skipped
        return now - skipped


class Progress:
    """A counter that changes while a rank makes progress. Heartbeats carry it to other ranks."""

    def __init__(self, includes: Progress | None = None) -> None:
        """`includes` is the progress of other work that this work may have to wait for."""
        self._own = 0
        self._includes = includes

    def advance(self) -> None:
        self._own += 1

    @property
    def count(self) -> int:
        return self._own + (self._includes.count if self._includes else 0)


class Deadline:
    """The timeout of one activity, such as a job's saves or its retention, and its stalls.

    Each activity has its own, so that progress in one cannot hide a stall in another.
    """

    def __init__(
        self,
        timeout: float = DEFAULT_TIMEOUT,
        clock: Clock | None = None,
        progress: Progress | None = None,
    ) -> None:
        self.timeout = timeout
        self.interval = min(0.5, timeout / 10)
        """How often a waiting thread looks at the clock."""
        self.clock = clock or Clock(2 * self.interval)
        self.progress = progress or Progress()
        self.has_expired = False
        """Whether a call has timed out since the last `reset`."""
        self.stalled_since: float | None = None
        """When the call that is being waited for last made progress. A retry is not progress."""
        self.longest_stall = 0.0

    @property
    def limit(self) -> float:
        """How long a call may make no progress.

        It is shorter once a call has timed out, because each call of the clean-up may stall too.
        """
        return self.timeout / 10 if self.has_expired else self.timeout

    def stall_seconds(self) -> float:
        since = self.stalled_since
        return 0.0 if since is None else self.clock.now() - since

    def reset(self) -> None:
        self.has_expired, self.stalled_since = False, None

    def dependent(self) -> Deadline:
        """A deadline for another activity, whose heartbeat also shows this one's progress."""
        return Deadline(self.timeout, progress=Progress(includes=self.progress))
