"""`max_failures`: which failed saves are only warnings, and when a save is skipped."""

from __future__ import annotations

import collections
from concurrent.futures import Future
from typing import Any

from shardkeep.common import arguments
from shardkeep.common.deadline import Deadline
from shardkeep.common.schema import Checkpoint
from shardkeep.coordinator.comm.channel import Channel
from shardkeep.errors import OutcomeUnknownError, StorageError, warn
from shardkeep.saving.pending import Flight
from shardkeep.shard_io.write.shard_writer import ChunkQueue

_LEAST_SECONDS = 0.5
_FIRST_SECONDS = 5.0
_TIMES_THE_USUAL = 3
_LOOK_SECONDS = 0.1


class Tolerance:
    """One rank's count of the saves that have failed in a row. All ranks count alike.

    The ranks agree on a skip over `channel`, which is not that of the save in flight. `missed` is
    what then happens to a step.
    """

    def __init__(
        self, max_failures: int, channel: Channel, deadline: Deadline, missed: str = "was not saved"
    ) -> None:
        self.channel = channel
        self._missed = missed
        self.unreported: BaseException | None = None
        """Why the last save did not commit, if the caller has had only a warning."""
        self.insists = False
        """Whether the next save waits for the storage for as long as the timeout."""
        self._max_failures = max_failures
        self._watch = deadline
        self._failures = 0
        self._is_down = False
        """Whether a save has been skipped or has failed since the last commit."""
        self._longest_calls: collections.deque[float] = collections.deque(maxlen=4)

    @property
    def _usual(self) -> float:
        """Of the recent saves the quickest counts, since the others may have met an outage too."""
        return min(self._longest_calls, default=_FIRST_SECONDS / _TIMES_THE_USUAL)

    @property
    def patience(self) -> float:
        """How long the storage may show no progress before it is taken to be down."""
        return min(self._watch.timeout / 10, max(_LEAST_SECONDS, _TIMES_THE_USUAL * self._usual))

    def skipped(self, step: int, flight: Flight | None) -> Future[Checkpoint] | None:
        """Wait for the save in flight. If its storage is down on any rank, skip this one instead.

        The result is the future of a skipped save. Every rank calls it, and gets the same.
        """

        def look(seconds: float) -> tuple[bool, bool]:
            arguments.checked_step(step)
            if flight is None or flight.ends_within(seconds):
                return True, False
            patience = min(_LOOK_SECONDS, self.patience) if self._is_down else self.patience
            return False, self._watch.stall_seconds() >= patience

        def decide(reports: list[Any]) -> tuple[bool, str]:
            stuck = [rank for rank, (_, is_stuck) in enumerate(reports) if is_stuck]
            return all(ended for ended, _ in reports), self.channel.name(stuck) if stuck else ""

        def rounds() -> str:
            ended, stuck = self.channel.agree("save", lambda: look(0), decide)
            while not (ended or stuck):
                ended, stuck = self.channel.agree("save", lambda: look(_LOOK_SECONDS), decide)
            return stuck

        if not (stuck := self.channel.run_call(rounds)):
            return None
        assert flight is not None
        error = StorageError(
            f"Step {step} {self._missed}: the save of step {flight.step} is still waiting for "
            f"the storage on {stuck}. Saves are skipped until that one commits or fails."
        )
        self._is_down, self.unreported = True, error
        warn(str(error), speaks=self.channel.rank == 0)
        future: Future[Checkpoint] = Future()
        future.set_exception(error)
        return future

    def begin(self) -> None:
        self.unreported, self.insists, self._watch.longest_stall = None, False, 0.0

    def chunk_queue(self) -> ChunkQueue:
        """For a save that begins. A copy that has to wait gives up if the storage is down.

        It does not if its failure would end the job, since waiting can then only do better.
        """
        insists = self.insists or self._failures >= self._max_failures
        self.begin()
        limit = self.patience * (1 if self._is_down else 2)
        return ChunkQueue(
            lambda: not insists and self._watch.stall_seconds() > limit,
            self.patience,
            follows_failure=self._failures > 0,
        )

    def close(self, *, hurries: bool) -> None:
        if hurries:
            self.channel.hurry()
        self.channel.close()

    def committed(self) -> None:
        self._failures, self._is_down = 0, False
        self._longest_calls.append(self._watch.longest_stall)

    def excuses(self, step: int, failure: BaseException) -> bool:
        """Count a failed save. If it may pass, give the warning."""
        if not isinstance(failure, StorageError | OutcomeUnknownError):
            return False
        self._failures, self._is_down = self._failures + 1, True
        if self._usual < (longest := self._watch.longest_stall) < self._watch.timeout / 2:
            # The call did end. The storage may have become slow, and every save would be given up.
            self._longest_calls.clear()
            self._longest_calls.append(longest)
        if self._failures > self._max_failures:
            self.unreported = None
            return False
        self.unreported = self.unreported or failure
        warn(
            f"The save of step {step} failed, and training goes on. That is {self._failures} in a "
            f"row, and `max_failures` is {self._max_failures}. {failure}",
            speaks=self.channel.rank == 0,
        )
        return True
