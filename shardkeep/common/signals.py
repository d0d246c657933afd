"""Defers Python's signal handlers during a call, so that Ctrl-C lands only where it is safe.

A handler can raise between any two bytecodes of the main thread, even inside a `finally` or while
a lock is being taken. Inside `deferred()`, handlers run only at `deliver()`, inside
`interruptible()`, and when the call ends. All other code can use plain `with` and `try`.

Python runs handlers only on the main thread, so on any other thread all of this does nothing.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

Handler = Callable[[int, FrameType | None], Any]

_SIGNALS = tuple(map(int, signal.valid_signals()))
_SIGACTION_BYTES = 256  # More than `struct sigaction` takes on any platform.
_sigaction = ctypes.CDLL(None).sigaction if os.name == "posix" else lambda *_: None


@dataclass
class _MainThread:
    in_call: bool = False
    is_deferring: bool = False
    pending: dict[int, Handler] = field(default_factory=dict)


_main = _MainThread()


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Defer signal handlers until a delivery point, or until the block ends."""
    if _main.in_call or not _is_main_thread():
        with _Deferral(True):
            yield
        return
    for number in _SIGNALS:
        handler = signal.getsignal(number)
        if callable(handler) and not isinstance(handler, _DeferringHandler):
            _replace_handler(number, _DeferringHandler(handler))
    _main.is_deferring = True
    _main.in_call = True
    try:
        yield
    finally:
        _main.in_call = False
        _main.is_deferring = False
        # Each pending handler runs, even if an earlier one raises.
        with contextlib.ExitStack() as stack:
            while _main.pending:
                number, pending = _main.pending.popitem()
                stack.callback(pending, number, sys._getframe())
            _restore_handlers()


def interruptible() -> contextlib.AbstractContextManager[None]:
    """Let handlers run at any point of the block. Wrap it around calls of the user's code."""
    return _Deferral(False)


def deliver() -> None:
    """Run the handlers of the signals that have arrived. This raises whatever they raise."""
    if _main.pending:
        with interruptible():
            pass


def is_interrupt(error: BaseException) -> bool:
    """Whether this is no ordinary error, or one that a signal handler has raised."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return not isinstance(error, Exception) or any(it.f_code is _run.__code__ for it in frames)


class _Deferral:
    """Turns deferral on or off for a block inside a call.

    This is a class because an interrupted generator would be finalized at some later time.
    """

    def __init__(self, defers: bool) -> None:
        self._defers = defers
        self._applies = _main.in_call and _is_main_thread()
        self._before = _main.is_deferring

    def __enter__(self) -> None:
        self._switch(self._defers)

    def __exit__(self, *_: object) -> None:
        self._switch(self._before)

    def _switch(self, defers: bool) -> None:
        if self._applies:
            _main.is_deferring = defers
            while _main.pending and not defers:
                number = next(iter(_main.pending))
                _run(_main.pending.pop(number), number, sys._getframe())


@dataclass(frozen=True)
class _DeferringHandler:
    """Stands in for a handler. Outside a call it only passes the signal on."""

    original: Handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _main.is_deferring:
            _main.pending[number] = self.original
        else:
            _run(self.original, number, frame)


def _run(handler: Handler, number: int, frame: FrameType | None) -> None:
    try:
        handler(number, frame)
    except BaseException:
        _main.is_deferring = _main.in_call  # The clean-up that follows must not be interrupted.
        raise


def _restore_handlers() -> None:
    """Put the originals back, except where the user's code has installed another handler."""
    for number in _SIGNALS:
        if isinstance(handler := signal.getsignal(number), _DeferringHandler):
            _replace_handler(number, handler.original)


def _replace_handler(number: int, handler: Handler) -> None:
    """`signal.signal`, but keeping any native handler that is chained in front of Python's."""
    native = ctypes.create_string_buffer(_SIGACTION_BYTES)
    _sigaction(number, None, native)
    signal.signal(number, handler)
    _sigaction(number, native, None)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _reset_in_child() -> None:
    """A child that is forked during a call, as a DataLoader worker may be, is not in that call."""
    _main.in_call = _main.is_deferring = False
    _main.pending.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_child)
