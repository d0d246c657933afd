"""Work in flight behind training: its thread, its future, and the wait for its end."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future

from shardkeep.common import threads, timings
from shardkeep.common.schema import Checkpoint, WriteBatch
from shardkeep.common.timings import PhaseTimer
from shardkeep.coordinator.committing import Landed
from shardkeep.coordinator.session import Job
from shardkeep.errors import CheckpointError, log, release_frames
from shardkeep.saving.prepare import stage
from shardkeep.shard_io.write.shard_writer import ChunkQueue


def running_future() -> Future[Checkpoint]:
    """One that cannot be cancelled."""
    future: Future[Checkpoint] = Future()
    future.set_running_or_notify_cancel()
    return future


class Flight:
    """The commit of one step, until its outcome is known."""

    def __init__(
        self,
        job: Job,
        step: int,
        work: Callable[[], Landed],
        future: Future[Checkpoint],
        noun: str = "save",
    ) -> None:
        self.step = step
        self.future = future
        self.failure: BaseException | None = None
        self.was_reported = False
        """Whether the caller has already had the failure."""
        self._job, self._work, self._noun = job, work, noun
        self._task = threads.Task(self._run)
        self._has_begun = False
        self._threads: list[threading.Thread] = []

    def take_off(self) -> None:
        """Start the work. If no thread is to be had, do it here: the other ranks wait for it."""
        try:
            self._start()
        except CheckpointError:
            self._has_begun = True
            self._task.run()

    def _start(self) -> None:
        thread = threading.Thread(target=self._task.run, name="shardkeep-save", daemon=True)
        self._threads.append(thread)
        threads.start(thread)
        self._has_begun = True

    def _run(self) -> None:
        job = self._job
        try:
            checkpoint, afterwards = self._work()
        except BaseException as error:
            self.failure = error
            with contextlib.suppress(Exception):  # A faulty log filter must not hide the outcome.
                release_frames(error)
                if job.coordinator:
                    log.error("The %s of step %d failed: %s", self._noun, self.step, error)
            self.future.set_exception(error)
            return
        if job.coordinator:
            with contextlib.suppress(Exception):
                log.info(
                    "Committed step %d to %s: %.1f MB, paused %.3f s, %s after %.2f s",
                    *(checkpoint.step, checkpoint.path, checkpoint.nbytes / 1e6),
                    checkpoint.timings["pause"],
                    "on the nodes" if job.has_tier else "durable",
                    checkpoint.timings["total"],
                    extra=timings.attributes(checkpoint),
                )
        self.future.set_result(checkpoint)
        if afterwards:
            afterwards()

    def ends_within(self, seconds: float) -> bool:
        if not self._has_begun:  # Ctrl-C may have come before the take-off.
            self.take_off()
        return self._task.wait(seconds)

    def is_current_thread(self) -> bool:
        """Whether this is the work's own thread, in which the future's callbacks run."""
        return threading.current_thread() in self._threads

    def finish(self) -> None:
        """Wait until the outcome is known. Every wait has a deadline."""
        self.ends_within(float("inf"))
        for thread in self._threads:
            if thread.is_alive():
                thread.join()


class Save(Flight):
    """A flight that begins with the pause. It holds none of the tensors."""

    def __init__(
        self,
        job: Job,
        step: int,
        work: Callable[[], Landed],
        chunk_queue: ChunkQueue,
        timer: PhaseTimer,
    ) -> None:
        super().__init__(job, step, work, running_future())
        self._handover, self._stopwatch = chunk_queue, timer
        self._is_copied = False

    def begin(self, items: WriteBatch) -> None:
        """Start the thread, and stage. A failure here is reported by the vote, like any other."""
        try:
            self._start()
            with self._stopwatch.phase("copy"):
                stage(self._job, items, self._handover)
            self._stopwatch.add("pause", self._stopwatch.elapsed())
            self._is_copied = True
        except Exception as error:
            self._end_pause(error)
        else:
            self._end_pause(None)

    def abandon(self, reason: BaseException) -> None:
        """Fail the save, unless its copy is complete. Safe to call again."""
        # Any other ranks raise the failure in their next call. This rank must then raise it too,
        # or it would go on alone.
        self.was_reported = not self._is_copied and self._job.channel.size == 1
        self._end_pause(CheckpointError(f"The save was interrupted by {reason!r}."))

    def _end_pause(self, failure: BaseException | None) -> None:
        """Safe to call again: only the first end counts, and only one thread runs the task."""
        self._handover.end(None if self._is_copied else failure)
        if failure and not self._has_begun:
            self.take_off()

    def finish(self) -> None:
        if not self._task.is_done:  # A second Ctrl-C may have cut `abandon` short.
            self._end_pause(CheckpointError("The save was interrupted."))
        super().finish()
