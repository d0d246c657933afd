"""Pauses Python's cyclic collector for the length of a call."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import TypeVar

from shardkeep.common.threads import ensuring

T = TypeVar("T")


def without_collector(call: Callable[[], T]) -> T:
    """A large state makes many short-lived objects, which would set off full collections."""

    def paused() -> T:
        gc.disable()
        return call()

    return ensuring(gc.enable, paused) if gc.isenabled() else call()
