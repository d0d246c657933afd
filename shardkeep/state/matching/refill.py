"""Keeps the identity of mutable plain values, so that the caller's own references see a restore."""

from __future__ import annotations

import enum
from typing import Any

import numpy as np

from shardkeep.state import containers, values
from shardkeep.state.matching.changes import Changes


class Refiller:
    """Adds to `changes` what will make the old value equal the new, and changes nothing itself."""

    def __init__(self, changes: Changes, newer: values.Newer) -> None:
        self._changes = changes
        self._done: dict[int, Any] = {}
        """By `id`, what each old value will become."""
        self._newer = newer

    def refill(self, old: Any, new: Any) -> Any:
        """What belongs in the old one's place: itself, if it can be changed."""
        if type(old) is not type(new) or old is new:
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
                olds = dict(before.items)
                new = self._inside(olds, new, list(after.items))
                self._keep_newer(olds, new, before.tag)
                if before.detail != after.detail and before.tag in ("deque", "defaultdict"):
                    return new
            if not containers.is_mutable(old):
                return new
            change = containers.become
        if id(old) in self._done:  # One object in two places stays one only if both were equal.
            return old if self._equal(self._done[id(old)], new) else new
        self._done[id(old)] = new
        self._changes.add(change, old, new)
        return old

    def _keep_newer(self, olds: dict[Any, Any], new: Any, tag: str) -> None:
        """A setting that the program has gained since the save keeps its present value."""
        names: set[str] = set()
        if tag in containers.NAMESPACES:
            names = olds.keys() - vars(new).keys()
        elif id(new) in self._newer:
            _, names = self._newer[id(new)]
        for name in filter(names.__contains__, olds) if names else ():
            containers.put(new, name, olds[name])

    def _equal(self, first: Any, second: Any) -> bool:
        """Whether two new values are equal. Their items may be old objects, yet to be refilled."""
        if first is second or id(first) in self._done or type(first) is not type(second):
            return first is second
        one, two = containers.split(first, {}), containers.split(second, {})
        if one and two:
            ones, twos = dict(one.items), dict(two.items)
            return list(ones) == list(twos) and all(map(self._equal, ones.values(), twos.values()))
        try:
            return values.dumps(first, {}) == values.dumps(second, {})
        except values.NotPlain:
            return False

    def _inside(self, olds: dict[Any, Any], new: Any, items: list[tuple[Any, Any]]) -> Any:
        items = [(key, self.refill(olds[key], it) if key in olds else it) for key, it in items]
        if isinstance(new, tuple):
            return tuple.__new__(type(new), (item for _, item in items))
        for key, item in items:
            containers.put(new, key, item)
        return new
