"""A thread on rank 0 that polls the root's claims, so that no fast save waits for the root."""

from __future__ import annotations

import queue
import threading
import time

from shardkeep.common import threads
from shardkeep.common.deadline import Deadline
from shardkeep.coordinator.claim import WriterClaim
from shardkeep.errors import CheckpointError, SupersededError
from shardkeep.shard_io.storage.base import StoragePath

_PERIOD = 2.0
_LONGEST_WAIT = 1.0


class ClaimWatcher:
    def __init__(self, root: StoragePath, claim: WriterClaim) -> None:
        self.is_claim_missing = False
        """Whether the last poll found that someone has emptied the root."""
        self._root, self._claim = root.with_deadline(Deadline(root.deadline.timeout)), claim
        self._period = min(_PERIOD, root.deadline.timeout / 4)
        self._wakes: queue.SimpleQueue[bool] = queue.SimpleQueue()
        """True asks for a poll now, and False ends the thread."""
        self._polled = threading.Condition()
        self._poll_began = self._poll_ended = time.monotonic()
        """Of the last poll that got an answer."""
        self._is_overdue = self._has_warned = False
        self._last_error = ""
        self._warnings: list[str] = []
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """Call it right after the job's claim has been seen to be the highest."""
        self._poll_began = self._poll_ended = time.monotonic()
        if self._thread is None:
            thread = threading.Thread(target=self._run, name="shardkeep-claims", daemon=True)
            threads.start(thread)
            self._thread = thread

    def _run(self) -> None:
        while not self._claim.superseded and self._sleep():
            began = time.monotonic()
            self._root.deadline.reset()
            try:
                self.is_claim_missing = self._claim.id not in self._claim.check(self._root)
            except SupersededError:
                pass
            except CheckpointError as error:
                self._last_error = f" {error}"
                continue
            with self._polled:
                self._poll_began, self._poll_ended, self._last_error = began, time.monotonic(), ""
                self._is_overdue = self._has_warned = False
                self._polled.notify_all()

    def _sleep(self) -> bool:
        try:
            return self._wakes.get(timeout=self._period)
        except queue.Empty:
            return True

    def check(self, *, afresh: bool = False) -> None:
        """Raise if a later job has claimed the root.

        If the last poll is old, as in a job that was frozen, this waits briefly for a new one. It
        does so only once while the root does not answer.
        """
        since = time.monotonic() - (0 if afresh else 2 * self._period)
        with self._polled:
            if self._thread and self._poll_began < since and not self._is_overdue:
                self._wakes.put(True)
                self._is_overdue = not self._polled.wait_for(
                    lambda: self._poll_began >= since or self._claim.superseded, _LONGEST_WAIT
                )
            silence = time.monotonic() - self._poll_ended
            if self._is_overdue and silence > 3 * self._period and not self._has_warned:
                self._has_warned = True
                self._warnings.append(
                    f"{self._root} has not answered for {silence:.0f} s. Fast saves go on, but "
                    "only the nodes have them, and no job can resume until it answers."
                    f"{self._last_error}"
                )
        if self._claim.superseded:
            raise self._claim.superseded

    def take_warnings(self) -> list[str]:
        with self._polled:
            warnings, self._warnings = self._warnings, []
        return warnings

    def close(self) -> None:
        self._wakes.put(False)
        self._root.deadline.timeout = 0  # This makes a poll that is under way give up.
        if self._thread:
            self._thread.join(2 * self._root.deadline.interval)
