"""The coordinator's thread that looks at the root's claims, so that no fast save has to."""

from __future__ import annotations

import queue
import threading
import time

from shardkeep.common import threads
from shardkeep.common.deadline import Deadline
from shardkeep.coordinator.claim import Standing
from shardkeep.errors import CheckpointError, SupersededError

_PERIOD = 2.0
_LONGEST_WAIT = 1.0


class ClaimWatcher:
    def __init__(self, standing: Standing) -> None:
        self.misses_claim = False
        """Whether the last look found that someone has emptied the root."""
        self._standing = standing
        self._watch = Deadline(standing.root.deadline.timeout)
        self._period = min(_PERIOD, self._watch.timeout / 4)
        self._wakes: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._looked = threading.Condition()
        self._began = self._ended = time.monotonic()
        """Of the last look that had an answer."""
        self._is_overdue = self._is_down = False
        self._trouble = ""
        self._news: list[str] = []
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """The job's claim has just been seen to be the highest."""
        self._began = self._ended = time.monotonic()
        if self._thread is None:
            thread = threading.Thread(target=self._run, name="shardkeep-lookout", daemon=True)
            threads.start(thread)
            self._thread = thread

    def _run(self) -> None:
        standing, root = self._standing, self._standing.root.with_deadline(self._watch)
        while not standing.superseded and self._sleep():
            began, self._watch.has_expired = time.monotonic(), False
            try:
                self.misses_claim = standing.id not in standing.check_claims(root)
            except SupersededError:
                pass
            except CheckpointError as error:
                self._trouble = f" {error}"
                continue
            with self._looked:
                self._began, self._ended, self._trouble = began, time.monotonic(), ""
                self._is_overdue = self._is_down = False
                self._looked.notify_all()

    def _sleep(self) -> bool:
        try:
            return self._wakes.get(timeout=self._period)
        except queue.Empty:
            return True

    def check(self, *, afresh: bool = False) -> None:
        """Raise if a later job has claimed the root.

        If the last look is old, as in a job that was frozen, a new one is waited for, but briefly,
        and only once while the root is silent.
        """
        since = time.monotonic() - (0 if afresh else 2 * self._period)
        with self._looked:
            if self._thread and self._began < since and not self._is_overdue:
                self._wakes.put(True)
                self._is_overdue = not self._looked.wait_for(
                    lambda: self._began >= since or self._standing.superseded, _LONGEST_WAIT
                )
            silence = time.monotonic() - self._ended
            if self._is_overdue and silence > 3 * self._period and not self._is_down:
                self._is_down = True
                self._news.append(
                    f"{self._standing.root} has not answered for {silence:.0f} s. Fast saves go "
                    f"on, but only the nodes have them, and no job can resume until it answers."
                    f"{self._trouble}"
                )
        if self._standing.superseded:
            raise self._standing.superseded

    def news(self) -> list[str]:
        """Each warning is given out once."""
        news, self._news = self._news, []
        return news

    def close(self) -> None:
        """Safe to call again."""
        self._wakes.put(False)
        self._watch.timeout = 0  # A look under way is given up.
        if self._thread:
            self._thread.join(2 * self._watch.interval)
