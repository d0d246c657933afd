"""Keeps a DataLoader's workers alive through a signal that was meant for their rank.

torchrun signals each rank's process group, and Slurm every process of the job. If the workers died
of that, torch would raise in the training loop before the rank could save. So a worker disregards
such signals, and ends when its parent tells it to, or has ended itself. On Linux it also
leaves the rank's process group, which spares the programs that its dataset runs.

Loaders have no hook for this, and a spawned worker imports for seconds before it runs any code of
ours. So `Process.start` is replaced by one that blocks the signals first, which a child inherits.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

from torch.utils.data._utils import signal_handling

_NAMES = ("SIGTERM", "SIGUSR1", "SIGUSR2", "SIGINT", "SIGHUP")
_SIGNALS = {getattr(signal, name) for name in _NAMES if hasattr(signal, name)}
_stock_start = BaseProcess.start
_earlier_children: list[BaseProcess] = []


def protect() -> None:
    """Cover the workers that this process starts from now on, torch's and torchdata's."""
    if os.name == "posix":
        BaseProcess.start = _start_with_signals_blocked  # type: ignore[method-assign,assignment]
        if signal_handling._SIGCHLD_handler_set:  # Some loader has started workers.
            _earlier_children[:] = [it for it in multiprocessing.active_children() if it.daemon]


def has_unprotected() -> bool:
    """Whether workers that were started before `protect` are still running."""
    return any(it in _earlier_children for it in multiprocessing.active_children())


def _start_with_signals_blocked(process: Any) -> None:
    """Starts every process of the program, but changes only loaders' workers and the forkserver."""
    target = getattr(process, "_target", None)  # A process that has been started has none.
    is_worker = getattr(target, "__name__", "") == "_worker_loop"
    is_worker = is_worker and target.__module__.startswith("torch")
    # The attribute is None in the default context, and absent in another library's subclass.
    method = getattr(process, "_start_method", "unknown") or multiprocessing.get_start_method()
    if is_worker:
        process._target = functools.partial(_run_worker, process._target)
    elif method == "forkserver":
        # This start may launch the server. Workers end with it, so it keeps the signals blocked.
        process._shardkeep_unblock = _UnblockOnArrival()
    else:
        return _stock_start(process)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        _stock_start(process)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if is_worker:
        process._popen.terminate = functools.partial(_kill, weakref.proxy(process._popen))


class _UnblockOnArrival:
    """Unblocks the signals in the process that unpickles it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return signal.pthread_sigmask, (signal.SIG_UNBLOCK, _SIGNALS)


def _kill(popen: Any) -> None:
    """Takes the place of `terminate`, with which Python ends the workers when it exits."""
    with contextlib.suppress(RuntimeError):  # torch's handler of SIGCHLD reports the death.
        popen.kill()
        popen.wait(5)


def _run_worker(loop: Any, *args: Any, **kwargs: Any) -> None:
    # torch's loop begins by installing handlers, which would replace ours.
    signal_handling._set_worker_signal_handlers()
    vars(signal_handling)["_set_worker_signal_handlers"] = lambda: None
    if sys.platform == "linux":
        _start_session()
    threading.Thread(target=_exit_with_parent, name="shardkeep-parent", daemon=True).start()
    for number in _SIGNALS:  # Not SIG_IGN, which a program that the dataset runs would inherit.
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    loop(*args, **kwargs)


def _start_session() -> None:
    """Start a process group, which the kernel kills once this worker or its rank has ended.

    `parent.sentinel` is a pipe that closes when the rank exits, and the new pipe closes when this
    worker does. With O_ASYNC, either sends SIGKILL to the group. That needs no code of ours to run,
    so it also works if the rank is killed, or if the worker never lets go of the GIL.
    """
    import fcntl

    parent = multiprocessing.parent_process()
    assert parent is not None
    os.setsid()  # A mere group would be stopped if one of its programs used the terminal.
    for end in (parent.sentinel, *os.pipe()):
        fcntl.fcntl(end, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
    for name in ("setsid", "setpgrp", "setpgid"):
        setattr(os, name, functools.partial(_unless_session_leader, getattr(os, name), os.getpid()))


def _unless_session_leader(start_group: Callable[..., None], leader: int, *ids: int) -> None:
    """A `worker_init_fn` may ask for a group of its own, which Linux refuses a session's leader."""
    if os.getpid() != leader or not {0, leader}.issuperset(ids):
        start_group(*ids)


def _exit_with_parent() -> None:
    """torch looks for its parent only between batches, and may then block on a full pipe."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(0)
