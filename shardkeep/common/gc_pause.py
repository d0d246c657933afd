"""Pauses Python's cyclic garbage collector for the length of a call."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """A large state makes many short-lived objects, which would trigger full collections."""
    was_enabled = gc.isenabled()
    if was_enabled:  # Otherwise this could undo the `enable` of another thread.
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
