"""Daemon threads for calls that may never return, such as those to storage.

`concurrent.futures` does not fit. Its executors refuse work once the main thread has ended, when a
script's last save must still finish, and they make the interpreter wait for a stuck call for ever.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import math
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from shardkeep.common import signals
from shardkeep.common.deadline import Deadline
from shardkeep.errors import StorageError, describe_error

if sys.platform != "win32":
    import resource  # By the time that it is needed, there may be no memory to load it in.

T = TypeVar("T")

_SIGNAL_POLL_SECONDS = 0.05
_TIMEOUT_WHEN_INTERRUPTED = 1.0


class StalledError(StorageError):
    """A call did not return in time. It may still be running."""


class Task(Generic[T]):
    """A call that runs at most once, in one thread, while one other thread waits for it.

    Unlike a `Future` it lets go of its outcome once that is taken. A kept error would form a
    reference cycle with its traceback, and so keep tensors and buffers alive.
    """

    def __init__(self, call: Callable[[], T]) -> None:
        self.is_done = False
        self._call: Callable[[], T] | None = call
        self._is_cancelled = False
        self._outcome: Any = None
        self._has_failed = False
        self._claimed = threading.Lock()  # Taken by whichever comes first, `run` or `cancel`.
        self._finished = threading.Lock()
        self._finished.acquire()

    def cancel(self) -> bool:
        """Make sure that the call never begins. False if it already has."""
        self._is_cancelled = self._is_cancelled or self._claimed.acquire(blocking=False)
        return self._is_cancelled

    def run(self) -> None:
        """Make the call, unless it was cancelled."""
        if not self._claimed.acquire(blocking=False):
            return
        call, self._call = self._call, None
        assert call is not None
        try:
            self._outcome = call()
        except BaseException as error:
            self._outcome, self._has_failed = error, True
        del call
        self.is_done = True
        self._finished.release()
        del self  # An error's traceback holds this frame, and must not lead back to the error.

    def wait(self, seconds: float = math.inf) -> bool:
        """Wait up to `seconds`, and return whether the call has ended. Signals are delivered."""
        give_up = time.monotonic() + seconds
        while not self.is_done:
            signals.deliver()
            left = max(0.0, give_up - time.monotonic())
            if self._finished.acquire(timeout=min(left, _SIGNAL_POLL_SECONDS)) or not left:
                break
        return self.is_done

    def take(self) -> T:
        """Return the result of a call that has ended, or raise its error."""
        outcome, self._outcome = self._outcome, None
        if not self._has_failed:
            return outcome
        try:
            raise outcome
        finally:
            del outcome


def start(thread: threading.Thread) -> None:
    try:
        with signals.deferred():  # `Thread.start` waits on an event, which Ctrl-C could corrupt.
            thread.start()
    except RuntimeError as error:
        raise StorageError(errno.EAGAIN, f"Cannot start a thread. {_advice_on_limits()}") from error


def _advice_on_limits() -> str:
    """The system does not say which limit a thread has met, so name those that are in force."""
    limits = []
    if sys.platform != "win32":
        for flag, kind in (("-v", resource.RLIMIT_AS), ("-d", resource.RLIMIT_DATA)):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                limits.append(f"`ulimit {flag}` limits this process to {limit >> 20:,} MiB")
    if not limits:
        return "Raise the limit on processes (`ulimit -u`), or free memory."
    return (
        f"{' and '.join(limits)}, and each thread's stack and heap count towards that. Raise that "
        "limit, or if it has room, the one on processes (`ulimit -u`)."
    )


class DaemonThreadPool:
    """Up to `size` threads, started as needed. Waiting for a task is bounded by `deadline`."""

    def __init__(self, name: str, size: int, deadline: Deadline) -> None:
        self.name = name
        self.size = size
        self.deadline = deadline
        self.last_progress = 0.0
        self.is_abandoned = False
        """Whether the owner has given up on a task that may still be running."""
        self.retry_reason = ""
        """Why a task is retrying a call, if one is."""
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

    def is_alive(self) -> bool:
        """Whether it has a thread. In a forked child it has lost them."""
        return any(worker.is_alive() for worker in self._workers)

    def result(self, task: Task[T], doing: str) -> T:
        """Wait for a task for as long as any thread of the pool makes progress."""
        deadline, now = self.deadline, self.deadline.clock.now
        signals.deliver()
        began = now()
        while not task.is_done:
            deadline.stalled_since = since = max(began, self.last_progress)
            if now() - since > deadline.limit:
                self.is_abandoned = deadline.has_expired = True
                raise StalledError(
                    errno.ETIMEDOUT,
                    f"No progress for {deadline.timeout:g} s while {doing}{self.retry_reason}. "
                    "Check the storage, or raise `timeout` if it is only slow.",
                )
            note_progress(deadline)  # This wait is bounded, so other ranks should keep waiting.
            task.wait(deadline.interval)
            deadline.longest_stall = max(deadline.longest_stall, now() - since)
        deadline.stalled_since = None
        return task.take()

    def map(self, function: Callable[[Any], T], items: Iterable[Any], doing: str) -> list[T]:
        """Run a task for each item. Short of a stall, none is still running on return or error."""
        tasks: list[Task[T]] = []
        try:
            tasks.extend(self.submit(function, item) for item in items)
            return [self.result(task, doing) for task in tasks]
        finally:
            self.drain(tasks)

    def drain(self, tasks: Iterable[Task[Any]]) -> None:
        """Cancel those of the tasks that have not begun, and wait for the others."""
        running = [task for task in tasks if not task.cancel()]
        has_drained = False
        try:
            timeout = self._clean_up_timeout()
            has_drained = not self.is_abandoned and all(task.wait(timeout) for task in running)
        finally:
            self.is_abandoned = not has_drained

    def close(self) -> None:
        """End the threads, without waiting for one that has stalled. Safe to call again."""
        self.tasks.put(None)
        for worker in self._workers:
            give_up = time.monotonic() + self._clean_up_timeout()
            while worker.is_alive() and not self.is_abandoned:
                worker.join(_SIGNAL_POLL_SECONDS)
                if worker.is_alive():
                    signals.deliver()
                    self.is_abandoned = time.monotonic() > give_up

    def _clean_up_timeout(self) -> float:
        """Someone who has pressed Ctrl-C is not kept waiting for storage that is stuck."""
        is_interrupted = isinstance(sys.exc_info()[1], KeyboardInterrupt | SystemExit)
        return min(self.deadline.limit, _TIMEOUT_WHEN_INTERRUPTED if is_interrupted else math.inf)

    def __enter__(self) -> DaemonThreadPool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Worker(threading.Thread):
    def __init__(self, pool: DaemonThreadPool) -> None:
        super().__init__(name=f"shardkeep-{pool.name}", daemon=True)
        self.pool = pool

    def run(self) -> None:
        while (task := self.pool.tasks.get()) is not None:
            task.run()
            del task  # An idle thread keeps no result alive.
            self.pool.last_progress = self.pool.deadline.clock.now()
        self.pool.tasks.put(None)  # The same sentinel ends the next thread.


class SerialExecutor:
    """Runs calls one after another in a daemon thread. Each call enforces its own deadlines."""

    def __init__(self, name: str) -> None:
        self._name = f"shardkeep-{name}"
        self._tasks: queue.SimpleQueue[Task[None] | None] = queue.SimpleQueue()
        self._last: Task[None] | None = None
        self._thread: threading.Thread | None = None

    @property
    def is_busy(self) -> bool:
        return self._last is not None and not self._last.is_done

    def submit(self, call: Callable[[], None]) -> None:
        """If no thread can be started, the call is made here."""
        task = Task(call)
        if self._thread is None:
            thread = threading.Thread(target=self._run, name=self._name, daemon=True)
            try:
                start(thread)
            except StorageError:
                return task.run()
            self._thread = thread
        self._last = task
        self._tasks.put(task)

    def wait(self, seconds: float) -> bool:
        """Wait up to `seconds`, and return whether all the calls so far have ended."""
        return self._last is None or self._last.wait(seconds)

    def close(self) -> None:
        """End the thread once its calls are done. Safe to call again."""
        self._tasks.put(None)
        if self._thread:
            self._thread.join()

    def _run(self) -> None:
        while (task := self._tasks.get()) is not None:
            task.run()


def _current_pool() -> DaemonThreadPool | None:
    thread = threading.current_thread()
    return thread.pool if isinstance(thread, _Worker) else None


def note_progress(deadline: Deadline) -> None:
    """Tell other ranks, and the thread that waits for this one, that the work is not stuck."""
    deadline.progress.advance()
    if pool := _current_pool():
        pool.last_progress = deadline.clock.now()


def raise_if_abandoned() -> None:
    """Stop a task whose owner has given up on it, so that it has no further effect."""
    if (pool := _current_pool()) and pool.is_abandoned:
        raise StalledError(errno.ETIMEDOUT, "The call was given up on.")


def note_retry(error: Exception | None) -> None:
    """Record why this thread retries a call, for the message of a timeout. None clears it."""
    if pool := _current_pool():
        pool.retry_reason = f" (the last error was {describe_error(error)})" if error else ""


def bounded(function: Callable[[], T], deadline: Deadline, doing: str) -> T:
    """Make a call in another thread, and give up on it if it stalls."""
    if _current_pool():
        result = function()  # This thread's owner already enforces the deadline.
        note_progress(deadline)
        return result
    pool = _idle_pools.take(deadline)
    task = None
    try:
        return pool.result(task := pool.submit(function), doing)
    finally:
        if task and task.is_done and not (pool.is_abandoned or pool.retry_reason):
            _idle_pools.keep_or_close(pool)
        else:
            pool.close()


class _IdlePools(threading.local):
    """Each calling thread's one-thread pools that wait for its next call through `bounded`."""

    def __init__(self) -> None:
        self._by_deadline: dict[Deadline, DaemonThreadPool] | None = None
        """None outside `keeping`, where no pool is kept."""

    def take(self, deadline: Deadline) -> DaemonThreadPool:
        """The idle pool with this deadline, or else a new one."""
        pool = self._by_deadline.pop(deadline, None) if self._by_deadline else None
        return pool if pool and pool.is_alive() else DaemonThreadPool("call", 1, deadline)

    def keep_or_close(self, pool: DaemonThreadPool) -> None:
        if self._by_deadline is None or pool.deadline in self._by_deadline:
            pool.close()
        else:
            self._by_deadline[pool.deadline] = pool

    @contextlib.contextmanager
    def keeping(self) -> Iterator[None]:
        """Keep idle pools until the block ends."""
        outer, kept = self._by_deadline, dict[Deadline, DaemonThreadPool]()
        self._by_deadline = kept
        try:
            yield
        finally:
            self._by_deadline = outer
            for pool in kept.values():
                pool.close()


_idle_pools = _IdlePools()


@contextlib.contextmanager
def reusing_call_thread() -> Iterator[None]:
    """In this block, the calls that this thread makes through `bounded` share one other thread.

    Starting a thread takes longer than most calls to a disk. One that has stalled is not reused.
    """
    with _idle_pools.keeping():
        yield
