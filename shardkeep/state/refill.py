"""Keeps the identity of mutable plain values, so that the caller's own references see a restore."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from shardkeep.state import containers, values


class Refiller:
    """Adds to `changes` what will make the old value equal the new, and changes nothing itself."""

    def __init__(self, changes: list[Callable[[], object]]) -> None:
        self._changes = changes
        self._done: set[int] = set()

    def refill(self, old: Any, new: Any) -> Any:
        """What belongs in the old one's place: itself, if it can be changed."""
        if type(old) is not type(new) or old is new or id(old) in self._done:
            return new
        if isinstance(old, enum.Enum):  # A member may be a dataclass too.
            return new
        if type(old) in values.RESEEDERS:
            change = values.RESEEDERS[type(old)]
        elif isinstance(old, np.ndarray):
            # Numbers are read straight into an array, wherever that is safe.
            fits = (old.dtype, old.shape) == (new.dtype, new.shape) and old.flags.writeable
            if not fits or values.is_numeric_array(old):
                return new
            change = np.copyto
        else:
            before, after = containers.split(old, {}), containers.split(new, {})
            if before and after:
                new = self._inside(dict(before.items), new, list(after.items))
                if before.detail != after.detail and before.tag in ("deque", "defaultdict"):
                    return new
            if not containers.is_mutable(old):
                return new
            change = containers.become
        self._done.add(id(old))
        self._changes.append(functools.partial(change, old, new))
        return old

    def _inside(self, olds: dict[Any, Any], new: Any, items: list[tuple[Any, Any]]) -> Any:
        items = [(key, self.refill(olds[key], it) if key in olds else it) for key, it in items]
        if isinstance(new, tuple):
            return tuple.__new__(type(new), (item for _, item in items))
        for key, item in items:
            containers.put(new, key, item)
        return new
