"""Charges the budget for unpickled data, at its size with all shared references expanded."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from shardkeep.common.placeholders import Coded, Refused, StoredTensor, Tagged
from shardkeep.common.schema import ITEM_SIZES
from shardkeep.formats import limits
from shardkeep.formats.limits import Budget
from shardkeep.formats.unpickling.pickled import Pickled

_NESTED_KEYS = {tuple, frozenset, torch.Size}
_CONVERTED_KEYS = {*_NESTED_KEYS, Tagged}
_CONTAINERS = (dict, list, tuple, set, frozenset)
_FIXED_SIZE = {type(None), bool, float}
_EXTRA_VALUES = 3
"""A container or a tensor counts as this many more values, since it is slower to handle."""
_VALUE_LEVELS = 16
"""How deep `charge_value` looks. The most deeply nested dtype that is read has fewer levels."""
_MAX_SELF_HASHING_INT = 1 << 60
"""Ints below this are their own hash, so no two of them have the same one."""


def text_size(value: Any) -> int:
    """About how many bytes a copy of a scalar takes, where that depends on its value."""
    kind = type(value)
    if kind is str:
        return len(value) if value.isascii() else 4 * len(value)
    if kind is int:
        return int(value.bit_length()) >> 3
    if kind is Refused:
        return text_size(value.name)
    if kind is Coded:
        return int(value.nbytes)
    if kind is np.ndarray:  # An array of another dtype than torch's becomes lists.
        is_tensor = value.dtype.kind in "biufc" and value.dtype.name in ITEM_SIZES
        return int(value.nbytes + (0 if is_tensor else 8 * math.prod(filter(None, value.shape))))
    return len(value) if kind is bytes or kind is bytearray else 0


def may_collide(key: Any) -> bool:
    """Whether a file can choose the key's hash. Python salts the hashes of strings."""
    kind = type(key)
    return (
        not -_MAX_SELF_HASHING_INT < key < _MAX_SELF_HASHING_INT
        if kind is int
        else kind not in (str, bytes, Pickled)
    )


def key_steps(key: Any, budget: Budget) -> int:
    """The cost of hashing or comparing a key. Call this first: both recurse in C with no limit."""
    level, values, text, depth = [key], 1, 0, 0
    while level:
        budget.check(limits.DEPTH, depth)
        nested = []
        for part in level:
            if type(part) in _NESTED_KEYS:
                nested.append(part)
                values += len(part)
            else:
                text += text_size(part)
                if type(part) is int:
                    budget.check(limits.KEY_BITS, part.bit_length())
        budget.check(limits.KEY_VALUES, values)
        level, depth = [inner for part in nested for inner in part], depth + 1
    return values + (text >> 8)


def converted_key_steps(keys: list[Any], budget: Budget) -> int:
    """`key_steps` for keys that have been converted, and so may have gained containers."""
    level, values = keys, 0
    while level:
        nested = [
            it.values() if type(it) is Tagged else it for it in level if type(it) in _CONVERTED_KEYS
        ]
        values += sum(map(len, nested)) + (sum(map(text_size, level)) >> 8)
        budget.check(limits.STEPS, values)
        level = [inner for part in nested for inner in part]
    return values


def collisions(keys: Iterable[Any]) -> int:
    """How many pairs of keys have equal hashes. Each copy of the container compares them."""
    hashes = [hash(key) for key in keys if may_collide(key)]
    return sum(n * (n - 1) // 2 for n in Counter(hashes).values()) if hashes else 0


def charge_object(it: Pickled, budget: Budget) -> None:
    """Charge for inspecting an object's name, arguments and state, which many objects may share.

    Call this before converting it, because an object that is then refused has taken the time too.
    """
    parts = [*it.args[:8], it.args, it.state, *(it.state[:8] if type(it.state) is tuple else ())]
    budget.spend(limits.STEPS, sum(len(part) for part in parts if isinstance(part, _CONTAINERS)))
    budget.spend(limits.TEXT, len(it.name))


def charge_value(it: Pickled, budget: Budget) -> None:
    """Charge for all parts of a value that is converted at once, such as an array and its dtype."""
    level: list[Any] = [it]
    for _ in range(_VALUE_LEVELS):
        groups: list[Collection[Any]] = []
        for part in level:
            if type(part) is Pickled:
                groups += [part.args, [part.state]]
            elif isinstance(part, _CONTAINERS):
                groups.append(part.values() if isinstance(part, dict) else part)
        if not groups:
            return
        budget.spend(limits.STEPS, sum(map(len, groups)))
        level = [part for group in groups for part in group if type(part) not in _FIXED_SIZE]
        budget.spend(limits.TEXT, sum(map(text_size, level)))


class _Size(NamedTuple):
    """The size of a subtree, with its shared references expanded."""

    values: int
    text: int
    """Bytes of strings, and of the paths below."""
    paths: int
    """How many items in it have a path that `show` or a message may print."""
    height: int


def charge_tree(tree: Any, budget: Budget) -> None:
    """Refuse a tree that is too deep, or too large to walk, copy, print or fill.

    Each container is visited once however often it is shared, so a refusal is quick.
    """
    measurer = _Measurer(budget)
    total = measurer.items([tree], depth=-1)
    budget.spend(limits.VALUES, total.values)
    budget.spend(limits.TEXT, total.text)
    budget.spend(limits.TENSOR_BYTES, sum(measurer.tensor_bytes.values()))


class _Measurer:
    def __init__(self, budget: Budget) -> None:
        self.tensor_bytes: dict[int, int] = {}
        """By `id`, so that tied tensors count once."""
        self._budget = budget
        self._sizes: dict[int, _Size] = {}

    def items(
        self, items: Collection[Any], depth: int, key_sizes: Iterable[int] | None = None
    ) -> _Size:
        """The items of one container. Each one's key is a part of every path below it."""
        values = text = paths = height = 0
        lengths = iter(key_sizes or ())
        has_paths = key_sizes is not None  # A list of scalars is printed as one value.
        for item in items:
            kind, inner_paths = type(item), 1
            if kind in _FIXED_SIZE:
                pass
            elif kind is StoredTensor:
                self.tensor_bytes[id(item)] = item.nbytes
                values += _EXTRA_VALUES
                has_paths = True
            elif isinstance(item, _CONTAINERS):
                inner = self._container(item, depth + 1)
                values += inner.values
                text += inner.text
                inner_paths = inner.paths
                height = max(height, inner.height)
                has_paths = True
            else:
                text += text_size(item)
                has_paths = has_paths or kind is Refused
            paths += inner_paths
            text += next(lengths, 0) * inner_paths
        return _Size(values + len(items), text, paths if has_paths else 0, height + bool(items))

    def _container(self, container: Any, depth: int) -> _Size:
        size = self._sizes.get(id(container))
        if size is None:
            self._budget.check(limits.DEPTH, depth)
            if isinstance(container, dict):
                values, text, paths, height = self._dict(container, depth)
            else:
                values, text, paths, height = self.items(container, depth)
            if type(container) is Tagged:
                text += sum(map(text_size, container.detail))
            if isinstance(container, dict | set | frozenset):
                values += collisions(container) >> 4
            size = _Size(values + _EXTRA_VALUES, text, paths + 1, height)
            self._sizes[id(container)] = size
        self._budget.check(limits.DEPTH, depth + size.height)
        return size

    def _dict(self, mapping: dict[Any, Any], depth: int) -> _Size:
        key_sizes = [self._key_size(key, depth) for key in mapping]
        parts = [self.items(mapping.values(), depth, key_sizes)]
        if nested_keys := [key for key in mapping if type(key) in _NESTED_KEYS]:
            parts.append(self.items(nested_keys, depth))
        if versions := getattr(mapping, "_metadata", None):
            parts.append(self.items([versions], depth))
        if len(parts) == 1:
            return parts[0]
        values, text, paths, heights = zip(*parts, strict=True)
        return _Size(sum(values), sum(text), sum(paths), max(heights))

    def _key_size(self, key: Any, depth: int) -> int:
        """About how many bytes the key adds to a path."""
        if type(key) not in _NESTED_KEYS:
            return text_size(key) + 1
        size = self._container(key, depth + 1)
        return size.text + 4 * size.values
