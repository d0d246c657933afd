"""One save or flush in the background: its thread, its future and its state."""

from __future__ import annotations

import contextlib
import enum
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future

from shardkeep.common import threads, timings
from shardkeep.common.schema import Checkpoint
from shardkeep.coordinator.commit_record import SaveResult
from shardkeep.errors import log, release_frames


class SaveState(enum.Enum):
    RUNNING = enum.auto()
    COMMITTED = enum.auto()
    FAILED = enum.auto()
    """The future has the error, and the next call is still to raise it."""
    REPORTED = enum.auto()
    """It has failed, and the caller has been told in another way."""


def running_future() -> Future[Checkpoint]:
    """A future that cannot be cancelled."""
    future: Future[Checkpoint] = Future()
    future.set_running_or_notify_cancel()
    return future


class PendingSave:
    """Runs one save's background work in a thread. It keeps no tensor alive."""

    def __init__(
        self,
        step: int,
        work: Callable[[], SaveResult],
        future: Future[Checkpoint],
        *,
        logs_as: str | None,
    ) -> None:
        """`logs_as` is "save" or "flush" on rank 0, which alone logs the outcome."""
        self.step, self.future = step, future
        self.error: BaseException | None = None
        self._has_committed = self._is_reported = False
        self._logs_as = logs_as
        self._task = threads.Task(functools.partial(self._run, work))
        self._thread = threading.Thread(target=self._task.run, name="shardkeep-save", daemon=True)

    @property
    def state(self) -> SaveState:
        if self.error:
            return SaveState.REPORTED if self._is_reported else SaveState.FAILED
        return SaveState.COMMITTED if self._has_committed else SaveState.RUNNING

    def mark_reported(self) -> None:
        """Note that the caller already knows of this save's failure, which may be yet to come."""
        self._is_reported = True

    def start(self) -> None:
        """Raises `StorageError` if no thread can be started. Then call `run_here`."""
        threads.start(self._thread)

    def run_here(self) -> None:
        self._task.run()

    def _run(self, work: Callable[[], SaveResult]) -> None:
        try:
            with threads.reusing_call_thread():
                result = work()
        except BaseException as error:
            self.error = error
            with contextlib.suppress(Exception):  # A faulty log filter must not hide the outcome.
                release_frames(error)
                if self._logs_as:
                    log.error("The %s of step %d failed: %s", self._logs_as, self.step, error)
            self.future.set_exception(error)
            return
        self._has_committed = True
        if self._logs_as:
            with contextlib.suppress(Exception):
                _log_commit(result)
        self.future.set_result(result.checkpoint)
        if result.after_commit:
            result.after_commit()

    def wait(self, seconds: float) -> bool:
        """Wait up to `seconds`, and return whether the work has ended."""
        return self._task.wait(seconds)

    def join(self) -> None:
        """Wait until the work has ended. Each of its own waits has a deadline."""
        self._task.wait()
        if self._thread.is_alive():
            self._thread.join()

    def is_current_thread(self) -> bool:
        return threading.current_thread() is self._thread


def _log_commit(result: SaveResult) -> None:
    checkpoint = result.checkpoint
    log.info(
        "%s step %d to %s: %.1f MB, paused %.3f s, %s after %.2f s",
        "Wrote" if result.safety == "without a second copy" else "Committed",
        checkpoint.step,
        checkpoint.path,
        checkpoint.nbytes / 1e6,
        checkpoint.timings["pause"],
        result.safety,
        checkpoint.timings["total"],
        extra=timings.attributes(checkpoint),
    )
