"""Threads for calls that may never return, and the deadline that their owner holds them to.

These are plain daemon threads. An executor would refuse work once the main thread has ended,
and would make the interpreter wait for a stuck call for ever.

Ctrl-C can land between any two lines of the main thread. Events, conditions and futures are
written in Python, and an interrupt inside one can leave its lock held or turn into a
RuntimeError. So the owner's side of everything here uses only operations that are one step in C.
"""

from __future__ import annotations

import _thread
import errno
import functools
import itertools
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from shardkeep.errors import StorageError

T = TypeVar("T")
DEFAULT_TIMEOUT = 300.0
PATIENCE_WHEN_LEAVING = 5.0
"""How long a job that is leaving on an error waits for a rank that shows no sign of life."""
_PATIENCE_WHEN_INTERRUPTED = 1.0


class Clock:
    """Seconds in which this process ran. Whoever waits reads it at short intervals.

    A longer gap between two readings means that the process was suspended, or that some call held
    the GIL. Nothing could be seen to make progress then, so that time counts against nobody.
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


class Deadline:
    """One job's timeout, and its count of signs of life, which heartbeats carry to other ranks.

    One that is `beside` another counts that one's signs of life as well.
    """

    def __init__(
        self,
        timeout: float = DEFAULT_TIMEOUT,
        clock: Clock | None = None,
        beside: Deadline | None = None,
    ) -> None:
        self._beside = beside
        self.timeout = timeout
        self.interval = min(0.5, timeout / 10)
        self.clock = clock or Clock(2 * self.interval)
        self.ticks = 0
        self.stalled = False
        """Set by a stall, until the job's next call."""
        self.is_leaving = False
        """Set when the program is on its way out because of an error."""
        self.quiet_since: float | None = None
        """When the call that is being waited for last made progress. Retrying is no progress."""
        self.longest_quiet = 0.0

    @property
    def signs_of_life(self) -> int:
        return self.ticks + (self._beside.signs_of_life if self._beside else 0)

    def quiet(self) -> float:
        since = self.quiet_since
        return 0.0 if since is None else self.clock.now() - since

    @property
    def patience(self) -> float:
        """How long a call may make no progress.

        It is shorter after a stall, because clearing up takes many calls that may each stall too.
        """
        return self.timeout / 10 if self.stalled else self.timeout

    def tick(self) -> None:
        """Note progress, or a wait that has its own deadline."""
        self.ticks += 1
        thread = threading.current_thread()
        if isinstance(thread, _Worker):
            thread.crew.last_progress = self.clock.now()


class StalledError(StorageError):
    """A call did not return in time. It may still be running."""


class Task(Generic[T]):
    """A call that runs at most once, in some thread, while one other thread waits for it."""

    def __init__(self, call: Callable[[], T]) -> None:
        self.is_done = False
        self._call = [call]
        self._fate: dict[None, str] = {}
        self._outcome: Any = None
        self._failed = False
        self._latch = threading.Lock()
        self._latch.acquire()

    @property
    def has_begun(self) -> bool:
        return self._fate.get(None) == "run"

    def cancel(self) -> bool:
        """Make sure that the call never begins. False if it already has."""
        return self._fate.setdefault(None, "cancel") == "cancel"

    def run(self) -> None:
        """Make the call, unless it was cancelled or another thread has taken it."""
        if self._fate.setdefault(None, "run") != "run":
            return
        try:
            call = self._call.pop()
        except IndexError:
            return
        try:
            self._outcome = call()
        except BaseException as error:
            self._outcome, self._failed = error, True
        del call
        self.is_done = True
        self._latch.release()
        del self  # An error's traceback holds this frame, and must not lead back to the error.

    def wait(self, seconds: float = -1) -> bool:
        """Whether the call has ended, after waiting that long for it; by default, for ever."""
        return self.is_done or self._latch.acquire(timeout=seconds) or self.is_done

    def take(self) -> T:
        """The result or the error of a call that has ended. The task then lets go of it."""
        outcome, self._outcome = self._outcome, None
        if not self._failed:
            return outcome
        try:
            raise outcome
        finally:
            # Otherwise the error and this frame would form a cycle, and keep its callers alive.
            del outcome


def start(thread: threading.Thread) -> None:
    """Start a thread. `Thread.start` waits on an event, so a helper thread makes that call."""
    starting = Task(thread.start)
    try:
        _thread.start_new_thread(starting.run, ())
        starting.wait()
        starting.take()
    except RuntimeError as error:
        advice = "Cannot start a thread. Raise the limit on processes, or free memory."
        raise StorageError(errno.EAGAIN, advice) from error


def ensuring(clean_up: Callable[[], object], call: Callable[[], T]) -> T:
    """`try: call() finally: clean_up()`, even if Ctrl-C lands in the clean-up or just before it.

    The clean-up may thus run twice, and must be safe to repeat.
    """
    try:
        try:
            return call()
        finally:
            clean_up()
    except (KeyboardInterrupt, SystemExit):
        clean_up()
        raise


class DaemonThreadPool:
    """Up to `size` threads, started as they are needed. Whoever makes a crew closes it."""

    def __init__(self, name: str, size: int, deadline: Deadline) -> None:
        self.name = name
        self.size = size
        self.deadline = deadline
        self.last_progress = 0.0
        self.stalled = False
        self.trouble = ""
        """Why a task is trying a call again, if one is."""
        self.tasks: queue.SimpleQueue[Task[Any] | None] = queue.SimpleQueue()
        self._submitted = itertools.count()
        self._workers: list[_Worker] = []

    def submit(self, function: Callable[..., T], *args: Any) -> Task[T]:
        if next(self._submitted) < self.size or not self._workers:
            worker = _Worker(self)
            try:
                start(worker)
                self._workers.append(worker)
            except StorageError:
                if not self._workers:  # Fewer threads will do, but not none.
                    raise
        task = Task(functools.partial(function, *args))
        self.tasks.put(task)
        return task

    def result(self, task: Task[T], doing: str) -> T:
        """Wait for a task for as long as the crew makes progress."""
        now = self.deadline.clock.now
        began = now()
        while not task.is_done:
            self.deadline.quiet_since = since = max(began, self.last_progress)
            if now() - since > self.deadline.patience:
                self.stalled = self.deadline.stalled = True
                raise StalledError(
                    errno.ETIMEDOUT,
                    f"No progress for {self.deadline.timeout:g} s while {doing}{self.trouble}. "
                    "Check the storage, or raise `timeout` if it is only slow.",
                )
            self.deadline.tick()
            task.wait(self.deadline.interval)
            self.deadline.longest_quiet = max(self.deadline.longest_quiet, now() - since)
        self.deadline.quiet_since = None
        return task.take()

    def map(self, function: Callable[[Any], T], items: Iterable[Any], doing: str) -> list[T]:
        """Run a task for each item. Short of a stall, none is still running on return or error."""
        tasks: list[Task[T]] = []

        def run_all() -> list[T]:
            tasks.extend(self.submit(function, item) for item in items)
            return [self.result(task, doing) for task in tasks]

        return ensuring(lambda: self.settle(tasks), run_all)

    def settle(self, tasks: Iterable[Task[Any]]) -> None:
        """Drop those of the tasks that have not begun, and wait for the others."""
        for task in [task for task in tasks if not task.cancel()]:
            self.stalled = self.stalled or not task.wait(self._patience())

    def close(self) -> None:
        """End the threads, without waiting for one that has stalled. Safe to call again."""
        self.tasks.put(None)
        for worker in self._workers:
            if not self.stalled:
                worker.join(self._patience())
                self.stalled = worker.is_alive()

    def _patience(self) -> float:
        """Someone who has pressed Ctrl-C is not kept waiting for storage that is stuck."""
        interrupted = isinstance(sys.exc_info()[1], KeyboardInterrupt | SystemExit)
        return min(
            self.deadline.patience, _PATIENCE_WHEN_INTERRUPTED if interrupted else float("inf")
        )

    def __enter__(self) -> DaemonThreadPool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Worker(threading.Thread):
    def __init__(self, crew: DaemonThreadPool) -> None:
        super().__init__(name=f"shardkeep-{crew.name}", daemon=True)
        self.crew = crew

    def run(self) -> None:
        while (task := self.crew.tasks.get()) is not None:
            task.run()
            del task  # An idle thread keeps no result alive.
            self.crew.last_progress = self.crew.deadline.clock.now()
        self.crew.tasks.put(None)  # The same signal ends the next thread.


def in_crew(
    crew: DaemonThreadPool, function: Callable[[Any], T], items: Iterable[Any], doing: str
) -> list[T]:
    """`crew.map`, and then close it. Ctrl-C could land just where a `with` is left."""
    return ensuring(crew.close, lambda: crew.map(function, items, doing))


def check_wanted() -> None:
    """Raise in a thread whose owner has given up on it, so that its task takes no further step."""
    thread = threading.current_thread()
    if isinstance(thread, _Worker) and thread.crew.stalled:
        raise StalledError(errno.ETIMEDOUT, "The call was given up on.")


def note_trouble(error: Exception | None) -> None:
    """Say why this thread tries a call again, so that a stall can name it. None clears it."""
    thread = threading.current_thread()
    if isinstance(thread, _Worker):
        thread.crew.trouble = f" (the last error was {error!r})" if error else ""


def bounded(function: Callable[[], T], deadline: Deadline, doing: str) -> T:
    """Make a call, and give up on it after the timeout."""
    if isinstance(threading.current_thread(), _Worker):
        result = function()  # This thread's owner already enforces the deadline.
        deadline.tick()
        return result
    crew = DaemonThreadPool("call", 1, deadline)
    return ensuring(crew.close, lambda: crew.result(crew.submit(function), doing))
