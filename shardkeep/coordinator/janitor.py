"""The thread in which the coordinator cleans up and applies retention, beside later saves."""

from __future__ import annotations

import functools
import queue
import threading
from collections.abc import Callable
from typing import TypeVar

from shardkeep.common import threads
from shardkeep.common.deadline import Deadline
from shardkeep.common.threads import Task, note_progress
from shardkeep.errors import StorageError, log

T = TypeVar("T")


class Janitor:
    """Runs chores one after another. They use their own `deadline`,
    so that their progress hides no stalled save, and their stalls shorten no save's deadline.
    """

    def __init__(self, job_watch: Deadline) -> None:
        self.deadline = Deadline(job_watch.timeout, job_watch.clock)
        self._job_watch = job_watch
        self._chores: queue.SimpleQueue[Task[None] | None] = queue.SimpleQueue()
        self._last: Task[None] | None = None
        self._thread: threading.Thread | None = None

    @property
    def is_busy(self) -> bool:
        return self._last is not None and not self._last.is_done

    def later(self, chore: Callable[[], None]) -> None:
        """Only a save's own thread calls this, so no Ctrl-C can land in it."""
        task = Task(functools.partial(self._do, chore))
        if self._thread is None:
            thread = threading.Thread(target=self._run, name="shardkeep-tidy", daemon=True)
            try:
                threads.start(thread)
            except StorageError:
                return task.run()
            self._thread = thread
        self._last = task
        self._chores.put(task)

    def finish(self) -> None:
        """Wait for the chores so far. Each of their storage calls has a deadline."""
        while self._last and not self._last.wait(self.deadline.interval):
            note_progress(self._job_watch)
            self._job_watch.stalled_since = self.deadline.stalled_since
        self._job_watch.stalled_since = None

    def close(self) -> None:
        """End the thread once its chores are done. Safe to call again."""
        self._chores.put(None)
        if self._thread:
            self._thread.join()

    def _do(self, chore: Callable[[], None]) -> None:
        self.deadline.has_expired, self.deadline.longest_stall = False, 0.0
        try:
            chore()
        except Exception:  # Nobody takes a chore's result.
            log.exception("Retention failed, and will be tried again after the next commit.")

    def _run(self) -> None:
        while (task := self._chores.get()) is not None:
            task.run()
