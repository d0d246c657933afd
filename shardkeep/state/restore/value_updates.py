"""Keeps the identity of mutable plain values, so that the caller's own references see a restore."""

from __future__ import annotations

import enum
import functools
import random
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from shardkeep.common.schema import Key
from shardkeep.state.live import ContainerNode
from shardkeep.state.restore.changes import Changes
from shardkeep.state.values import containers, decoding, encoding


def _set_numpy_generator(live: np.random.Generator, saved: np.random.Generator) -> None:
    live.bit_generator.state = saved.bit_generator.state
    own, seed = (getattr(it.bit_generator, "seed_seq", None) for it in (live, saved))
    if isinstance(own, np.random.SeedSequence) and type(seed) is np.random.SeedSequence:
        np.random.SeedSequence.__init__(own, **seed.state)  # Its attributes are read-only.


_RESEEDERS: dict[type, Callable[[Any, Any], object]] = {
    torch.Generator: lambda live, saved: live.set_state(saved.get_state()),
    random.Random: lambda live, saved: live.setstate(saved.getstate()),
    np.random.RandomState: lambda live, saved: live.set_state(saved.get_state(legacy=False)),
    np.random.Generator: _set_numpy_generator,
}
"""A generator is restored in place, because whatever draws from it holds the object."""

_IMMUTABLE = {type(None), bool, int, float, str, bytes}


class ValueUpdater:
    """Queues the changes that will make a live value equal the saved one, in place if possible."""

    def __init__(
        self,
        changes: Changes,
        decoder: decoding.Decoder,
        newer: decoding.Newer,
        unshared_arrays: Callable[[], set[int]],
    ) -> None:
        self._unshared_arrays = functools.cache(unshared_arrays)
        self._changes, self._decoder = changes, decoder
        self._done: dict[int, Any] = {}
        """By the `id` of each live value, the saved value that it will become."""
        self._newer = newer

    def put(self, live: ContainerNode, replaced: dict[Key, Any]) -> Any:
        """Plan to replace these items of a container. Returns it, or for a tuple a new one."""
        if replaced and isinstance(live.value, tuple):
            items = (replaced.get(key, child.value) for key, child in live.children.items())
            return tuple.__new__(type(live.value), items)
        if replaced and live.tag == "deque":  # Assigning one item of a deque takes linear time.
            whole = [replaced.get(key, child.value) for key, child in live.children.items()]
            self._changes.add(containers.replace_content, live.value, whole)
            return live.value
        replaced.pop(containers.METADATA, None)
        for key, new in replaced.items():
            self._changes.add(containers.put, live.value, self._decoder.key(key), new)
        return live.value

    def update(self, old: Any, new: Any) -> Any:
        """Plan the update. Returns `old` if that can be changed in place, and otherwise `new`."""
        if type(old) is not type(new) or old is new or type(old) in _IMMUTABLE:
            return new
        if isinstance(old, enum.Enum):  # An enum's member may be a dataclass too.
            return new
        change: Callable[[Any, Any], object]
        if type(old) in (list, deque, tuple):
            new = self._inside_sequence(old, new)
            if type(old) is tuple or (type(old) is deque and old.maxlen != new.maxlen):
                return new
            change = containers.replace_content
        elif type(old) is dict and _IMMUTABLE.issuperset(map(type, old.values())):
            change = containers.replace_content
        elif isinstance(old, tuple) and _IMMUTABLE.issuperset(map(type, old)):
            return new
        elif type(old) in _RESEEDERS:
            change = _RESEEDERS[type(old)]
        elif isinstance(old, np.ndarray):
            fits = (old.dtype, old.shape) == (new.dtype, new.shape) and old.flags.writeable
            if not fits or (0 in old.strides and old.size > 1):
                return new
            # The new array may not have been read yet, so it cannot be compared with another.
            is_taken = id(old) in self._done
            if decoding.is_numeric_array(old) and (
                is_taken or id(old) not in self._unshared_arrays()
            ):
                return old if self._done.get(id(old)) is new else new
            change = np.copyto
        else:
            before, after = containers.split(old, {}), containers.split(new, {})
            if before and after:
                olds = dict(before.items)
                new = self._inside(olds, new, list(after.items))
                self._keep_newer(olds, new, before.tag)
                if before.detail != after.detail and before.tag == "defaultdict":
                    return new
            if not containers.is_mutable(old):
                return new
            change = containers.replace_content
        if id(old) in self._done:  # One object in two places stays one only if both were equal.
            return old if self._equal(self._done[id(old)], new) else new
        self._done[id(old)] = new
        add = self._changes.add_last if type(old) in _RESEEDERS else self._changes.add
        add(change, old, new)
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
        """Whether two saved values are equal.

        Their items may be live objects, yet to be updated.
        """
        if first is second or id(first) in self._done or type(first) is not type(second):
            return first is second
        one, two = containers.split(first, {}), containers.split(second, {})
        if one and two:
            ones, twos = dict(one.items), dict(two.items)
            return list(ones) == list(twos) and all(map(self._equal, ones.values(), twos.values()))
        if type(first) in (bytes, bytearray):
            return bool(first == second)
        try:
            return encoding.dumps(first, {}) == encoding.dumps(second, {})
        except encoding.NotPlain:
            return False

    def _inside_sequence(self, old: Any, new: Any) -> Any:
        if _IMMUTABLE.issuperset(map(type, old)):
            return new
        items = list(new)
        items[: len(old)] = list(map(self.update, old, items))
        return deque(items, new.maxlen) if type(new) is deque else type(new)(items)

    def _inside(self, olds: dict[Any, Any], new: Any, items: list[tuple[Any, Any]]) -> Any:
        items = [(key, self.update(olds[key], it) if key in olds else it) for key, it in items]
        if isinstance(new, tuple):
            return tuple.__new__(type(new), (item for _, item in items))
        for key, item in items:
            containers.put(new, key, item)
        return new
