"""Turns a signal to one rank, or the passing of time, into a save of one step by every rank."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import queue
import signal
import threading
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

from shardkeep.checkpointer import Checkpointer
from shardkeep.common import loader_workers
from shardkeep.common.arguments import checked_count, checked_step
from shardkeep.common.schema import Checkpoint
from shardkeep.errors import CheckpointError, UsageError, log, warn
from shardkeep.launch import _core

_SIGNALS = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name))
_POLL = 0.1
_USUAL_POLLS_A_SECOND, _MOST_POLLS_A_SECOND = 80, 2000
"""For all ranks together. The first holds until each rank polls the Store only once a second."""
_LINGER = 5.0

loader_workers.protect()  # A loader may start its workers before there is a Preemption.


class _Status(NamedTuple):
    checks_passed: int
    signal_number: int
    """0 if this rank has had no signal."""
    is_closed: bool


_AGREE = _core.Round[_Status, tuple[int | None, int]]("signal")
"""The answer is the number of the `check` that saves, and the signal to exit on."""


class Preemption:
    """Saves and exits on a signal to any rank. Every rank makes one, and calls `check` each step.

    Args:
        checkpointer: What `check` saves with. Its ranks and its timeout are this one's too.
        every_minutes: Also save, and go on, this long after `check` last saved, by rank 0's clock.
        every_steps: Also save, and go on, at each step that is a multiple of this.
        signals: The signals that announce a preemption. Handlers that were already installed
            still run, and `close` puts them back.

    Raises:
        UsageError: An argument is wrong, or this is not the main thread and `signals` is not empty.
        RankLostError: Some rank did not make one.
    """

    # Ranks may be at different steps, or inside a collective, so a thread on each rank agrees on
    # its behalf. After a signal, at the time for a save, or on `close`, the thread sets a flag in
    # the Store. Each thread that sees that flag reports how many calls of `check`
    # its rank has passed, and blocks the next call until rank 0 answers. The answer is the first
    # call that no rank has passed, and that call saves. The threads never wait for a training
    # loop, so a blocked `check` cannot keep them from agreeing.

    def __init__(
        self,
        checkpointer: Checkpointer,
        *,
        every_minutes: float | None = None,
        every_steps: int | None = None,
        signals: Iterable[int] = _SIGNALS,
    ) -> None:
        minutes = math.inf if every_minutes is None else every_minutes
        if not (isinstance(minutes, int | float) and minutes > 0):
            raise UsageError(f"`every_minutes` must be a number above 0, or None, not {minutes!r}.")
        if every_steps is not None and not checked_count("every_steps", every_steps, ", or None"):
            raise UsageError("`every_steps` must be above 0, or None.")
        self._checkpointer = checkpointer
        self._every_steps = every_steps
        self._period = minutes * 60
        self._pid = os.getpid()
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()  # Safe in a signal handler.
        self._signal = 0
        self._changed = threading.Condition()
        self._passed = 0
        self._is_agreeing = False
        self._listening = True
        self._closed = False
        self._abandoned = False
        self._failure: Exception | None = None
        self._due: dict[int, int] = {}
        """By the number of each `check` that is to save: the signal to exit on, or 0 to go on."""
        self._earlier_handlers: dict[int, Any] = {}
        with contextlib.ExitStack() as undo:
            undo.callback(self._put_handlers_back)
            self._take_handlers(signals)
            self._channel = channel = _core.side_channel(checkpointer)
            undo.callback(channel.close)
            channel.barrier("preemption")
            undo.pop_all()
        self._next_save = time.monotonic() + self._period
        self._thread = threading.Thread(target=self._run, name="shardkeep-preemption", daemon=True)
        self._thread.start()

    def check(
        self,
        step: int,
        state: Mapping[Any, Any],
        *,
        save: bool = False,
        metrics: Mapping[str, Any] | None = None,
        metadata: dict[str, Any] | None = None,
        durable: bool = True,
    ) -> Future[Checkpoint] | None:
        """Save if the ranks have agreed to, or if `save` is true.

        Args:
            step, state, metrics, metadata: As for `Checkpointer.save`.
            save: Save at this step in any case. Every rank passes the same.
            durable: As for `Checkpointer.save`. A signal's save, and one that `every_minutes` or
                `every_steps` calls for, is durable in any case, and a fast save puts none off.

        Returns:
            The future of the save, or None if none was made.

        Raises:
            SystemExit: After a signal, once its save has committed. The status is 128 plus the
                signal's number.
            CheckpointError: Any that `Checkpointer.save` raises.
        """
        if self._every_steps and checked_step(step) % self._every_steps == 0:
            save = durable = True
        with self._changed:
            if self._closed:
                raise UsageError("This Preemption is closed. Open another.")
            while self._listening and (self._is_agreeing or self._signal):
                self._changed.wait()  # The thread's own waits have deadlines.
            if self._failure:
                raise self._failure
            self._passed += 1
            signal_number = self._due.pop(self._passed, None)
            if signal_number is None and not save:
                return None
            if is_durable := signal_number is not None or durable:
                self._next_save = math.inf
        if not is_durable:
            notes: dict[str, Any] = {"metrics": metrics, "metadata": metadata}
            return self._checkpointer.save(step, state, durable=durable, **notes)
        try:
            if signal_number:
                self._finish_earlier_save(step)
            future = self._checkpointer.save(step, state, metrics=metrics, metadata=metadata)
        finally:
            self._next_save = time.monotonic() + self._period
        if not signal_number:
            return future
        self._checkpointer.wait()
        saved = future.result()  # Under `max_failures`, a failure has been only a warning so far.
        if self._channel.rank == 0:
            log.warning("Leaving on signal %d. Saved %s", signal_number, saved.path)
        raise SystemExit(128 + signal_number)

    def _finish_earlier_save(self, step: int) -> None:
        """The process is about to exit, so its last save is neither skipped nor held back."""
        try:
            self._checkpointer.wait()
        except CheckpointError as error:
            log.error("Trying once more to save step %s before leaving: %s", step, error)

    def close(self) -> None:
        """Stop listening, and put the earlier handlers back. Safe to call again."""
        if self._closed or os.getpid() != self._pid:
            return
        self._closed = True
        self._wake.put(None)
        try:
            self._thread.join(_LINGER if self._abandoned else None)
        finally:
            self._put_handlers_back()

    def __enter__(self) -> Preemption:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        # After an error another rank may be dead, so `close` does not wait for a last round.
        self._abandoned = kind is not None
        self.close()

    def _take_handlers(self, signals: Iterable[int]) -> None:
        try:
            for number in set(signals):
                self._earlier_handlers[number] = signal.signal(number, self._handle)
        except (OSError, TypeError, ValueError) as error:
            raise UsageError(
                f"Cannot handle the signals {signals!r}: {error}. Make the Preemption on the main "
                "thread, with signals that can be caught, or pass `signals=()`."
            ) from error
        if self._earlier_handlers and loader_workers.has_unprotected():
            warn(
                "A DataLoader's workers would die of a preemption's signal, and end training "
                "before its save. Import `shardkeep.launch.preemption` at the top of the script."
            )

    def _put_handlers_back(self) -> None:
        for number, handler in self._earlier_handlers.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: Any) -> None:
        earlier = self._earlier_handlers.get(number)
        if os.getpid() == self._pid:
            self._signal = self._signal or int(number)
            self._wake.put(None)
        elif number == signal.SIGTERM and earlier == signal.SIG_DFL:
            # A forked child has inherited this handler, and `terminate` must still end it.
            signal.signal(number, earlier)
            signal.raise_signal(number)
        if callable(earlier) and earlier is not signal.default_int_handler:
            earlier(number, frame)

    def _run(self) -> None:
        try:
            for round_ in itertools.count():
                if not (self._listen(str(round_)) and self._agree(str(round_))):
                    break
        except Exception as error:
            self._failure = error
        finally:
            with self._changed:
                self._listening = False
                self._changed.notify_all()
            self._channel.close()

    def _listen(self, flag: str) -> bool:
        """Wait until some rank sets the flag. False if this rank is leaving on an exception."""
        size = self._channel.size
        pause = max(_POLL, min(1, size / _USUAL_POLLS_A_SECOND), size / _MOST_POLLS_A_SECOND)
        while not self._abandoned:
            is_time = self._channel.rank == 0 and time.monotonic() >= self._next_save
            if self._signal or self._closed or is_time:
                self._channel.set_flag(flag, is_set=True)
                return True
            if self._channel.is_flag_set(flag):
                return True
            with contextlib.suppress(queue.Empty):
                self._wake.get(timeout=pause)
        return False

    def _agree(self, flag: str) -> bool:
        """Agree on which `check` saves. False once a rank has closed or has had a signal."""
        with self._changed:
            self._is_agreeing = True
            status = _Status(self._passed, self._signal, self._closed)
        with self._channel.round(_AGREE) as agreeing:
            if statuses := agreeing.gather(status):
                self._channel.set_flag(flag, is_set=False)
                is_closing = any(it.is_closed for it in statuses)
                first_open = max(it.checks_passed for it in statuses) + 1
                highest = max(it.signal_number for it in statuses)
                agreeing.broadcast((None if is_closing else first_open, highest))
        due, signal_number = agreeing.answer
        with self._changed:
            if due is not None:
                self._due[due] = signal_number
            self._next_save = math.inf
            self._is_agreeing = False
            self._changed.notify_all()
        return due is not None and not signal_number
