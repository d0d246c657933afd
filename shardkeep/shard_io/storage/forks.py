"""Keeps our open files from a forked child, such as a DataLoader worker.

A child that held one would keep a deleted shard's blocks in use, or a dead job's lock in place.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator

_LONGEST_DELAY = 1.0
"""How many seconds a fork waits. A call that takes longer is stuck, and has no descriptor yet."""

descriptors: set[int] = set()
"""The descriptors that a child must not keep. Change this only inside `delayed`."""
_under_way: set[object] = set()
_forking = threading.RLock()


@contextlib.contextmanager
def delayed() -> Iterator[None]:
    """Make a fork wait for this block, in which `descriptors` may differ from what is open."""
    token = object()
    try:
        with _forking:
            _under_way.add(token)
        yield
    finally:
        _under_way.discard(token)


def _before_fork() -> None:
    _forking.acquire()
    give_up = time.monotonic() + _LONGEST_DELAY
    while _under_way and time.monotonic() < give_up:
        time.sleep(0.001)


def _in_child() -> None:
    """Point each descriptor at the null device.

    Closing it would free its number for another file, which an inherited object could then close.
    """
    _under_way.clear()
    _forking.release()
    if descriptors:
        null = os.open(os.devnull, os.O_RDONLY)
        while descriptors:
            os.dup2(null, descriptors.pop(), inheritable=False)
        os.close(null)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_forking.release, after_in_child=_in_child
    )
