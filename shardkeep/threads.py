"""Threads for calls that may never return, and the deadline that their owner holds them to.

These are plain daemon threads. An executor would refuse work once the main thread has ended,
and would make the interpreter wait for a stuck call for ever.
"""

from __future__ import annotations

import concurrent.futures
import errno
import queue
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

from shardkeep.errors import StorageError

T = TypeVar("T")
DEFAULT_TIMEOUT = 300.0


class Watch:
    """One job's patience, and its count of signs of life, which heartbeats carry to the others."""

    def __init__(self, timeout: float = DEFAULT_TIMEOUT) -> None:
        self.timeout = timeout
        self.interval = min(0.5, timeout / 10)
        self.ticks = 0
        self.stalled = False
        """Set by a stall, until the job's next call."""

    @property
    def patience(self) -> float:
        """Clearing up after a stall takes many calls, and must not wait as long again for each."""
        return self.timeout / 10 if self.stalled else self.timeout

    def tick(self) -> None:
        """Note progress, or a wait that has its own deadline."""
        self.ticks += 1
        thread = threading.current_thread()
        if isinstance(thread, _Worker):
            thread.crew.last_progress = time.monotonic()


class StalledError(StorageError):
    """A call did not return in time. It may still be running."""


class Crew:
    """Up to `size` threads, started as they are needed. Whoever makes a crew closes it."""

    def __init__(self, name: str, size: int, watch: Watch) -> None:
        self.name = name
        self.size = size
        self.watch = watch
        self.last_progress = 0.0
        self.stalled = False
        self.tasks: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self.tasks = queue.SimpleQueue()
        self._workers: list[_Worker] = []
        self._lock = threading.Lock()

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if len(self._workers) < self.size:
                worker = _Worker(self)
                try:
                    worker.start()
                except RuntimeError as error:
                    advice = "Cannot start a thread. Raise the limit on processes, or free memory."
                    raise StorageError(errno.EAGAIN, advice) from error
                self._workers.append(worker)
        self.tasks.put((future, lambda: function(*args)))
        return future

    def result(self, future: Future[T], doing: str) -> T:
        """Wait for a task for as long as the crew makes progress."""
        began = time.monotonic()
        while not future.done():
            if time.monotonic() - max(began, self.last_progress) > self.watch.patience:
                self.stalled = self.watch.stalled = True
                raise StalledError(
                    errno.ETIMEDOUT,
                    f"No progress for {self.watch.timeout:g} s while {doing}. "
                    "Check the storage, or raise `timeout` if it is only slow.",
                )
            self.watch.tick()
            concurrent.futures.wait([future], self.watch.interval)
        try:
            return future.result()
        finally:
            del future  # Or its exception, this frame and all the callers' would form a cycle.

    def map(self, function: Callable[[Any], T], items: Iterable[Any], doing: str) -> list[T]:
        """Run a task for each item. Short of a stall, none is still running on return or error."""
        futures = [self.submit(function, item) for item in items]
        try:
            return [self.result(futures[i], doing) for i in range(len(futures))]
        finally:
            self.settle(futures)
            futures.clear()  # As in `result`: no frame of a traceback may hold a future.

    def settle(self, futures: Iterable[Future[Any]]) -> None:
        """Drop those of the tasks that have not begun, and wait for the others."""
        running = [future for future in futures if not future.cancel() and not future.done()]
        if running and not self.stalled:
            self.stalled = bool(concurrent.futures.wait(running, self.watch.patience).not_done)

    def close(self) -> None:
        with self._lock:
            workers, self._workers = self._workers, []
        for _ in workers:
            self.tasks.put(None)
        for worker in workers:
            if not self.stalled:
                worker.join(self.watch.patience)
                self.stalled = worker.is_alive()

    def __enter__(self) -> Crew:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Worker(threading.Thread):
    def __init__(self, crew: Crew) -> None:
        super().__init__(name=f"shardkeep-{crew.name}", daemon=True)
        self.crew = crew

    def run(self) -> None:
        while self._work():
            self.crew.last_progress = time.monotonic()

    def _work(self) -> bool:
        # A frame of its own, so that an idle thread keeps no task's tensors alive.
        task = self.crew.tasks.get()
        if task is None:
            return False
        future, function = task
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)
                del future, task
        return True


def bounded(function: Callable[[], T], watch: Watch, doing: str) -> T:
    """Make a call, and give up on it after the timeout."""
    if isinstance(threading.current_thread(), _Worker):
        result = function()  # This thread's owner already enforces the deadline.
        watch.tick()
        return result
    with Crew("call", 1, watch) as crew:
        try:
            return crew.result(crew.submit(function), doing)
        except KeyboardInterrupt:
            crew.stalled = True
            raise
