"""Weighs a tree from another tool's file as its users will meet it, with nothing shared."""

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
_HELD = {*_NESTED_KEYS, Tagged}
_CONTAINERS = (dict, list, tuple, set, frozenset)
_FIXED_SIZE = {type(None), bool, float}
_STRUCTURE = 3
"""How many more values a container or a tensor counts as, since it is slower to handle."""
_VALUE_LEVELS = 16
"""The deepest dtype that is read has fewer."""
_SMALL = 1 << 60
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
    return not -_SMALL < key < _SMALL if kind is int else kind not in (str, bytes, Pickled)


def key_steps(key: Any, budget: Budget) -> int:
    """What hashing or comparing a key costs. Both recurse in C with no check, so this is first."""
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


def size_of(keys: list[Any], budget: Budget) -> int:
    """`key_steps` for keys that have been finished, and so may have gained containers."""
    level, values = keys, 0
    while level:
        nested = [it.values() if type(it) is Tagged else it for it in level if type(it) in _HELD]
        values += sum(map(len, nested)) + (sum(map(text_size, level)) >> 8)
        budget.check(limits.STEPS, values)
        level = [inner for part in nested for inner in part]
    return values


def comparisons(keys: Iterable[Any]) -> int:
    """How many pairs of keys have one hash. Each copy of their container compares them again."""
    hashes = [hash(key) for key in keys if may_collide(key)]
    return sum(n * (n - 1) // 2 for n in Counter(hashes).values()) if hashes else 0


def charge_object(it: Pickled, budget: Budget) -> None:
    """Pay for a look at an object's name, arguments and state, which any number may share.

    This comes first, because an object that is then refused has taken the time too.
    """
    parts = [*it.args[:8], it.args, it.state, *(it.state[:8] if type(it.state) is tuple else ())]
    budget.spend(limits.STEPS, sum(len(part) for part in parts if isinstance(part, _CONTAINERS)))
    budget.spend(limits.TEXT, len(it.name))


def charge_value(it: Pickled, budget: Budget) -> None:
    """Likewise for all of a value that is built in one go, such as an array with its dtype."""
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


class _Weight(NamedTuple):
    values: int
    text: int
    paths: int
    """How many places have a path that `show` or a message may spell out."""
    height: int


def charge(tree: Any, budget: Budget) -> None:
    """Refuse a tree that is too deep, or too large to walk, copy, print or fill.

    Each container is visited once however often it is shared, so a refusal is quick.
    """
    known: dict[int, _Weight] = {}
    tensors: dict[int, int] = {}

    def weigh_all(items: Collection[Any], names: Iterable[int] | None, depth: int) -> _Weight:
        """`names` has the length of each item's key, which is part of every path below it."""
        values = text = paths = height = 0
        lengths, flat = iter(names or ()), names is None
        for item in items:
            kind, inner_paths = type(item), 1
            if kind in _FIXED_SIZE:
                pass
            elif isinstance(item, _CONTAINERS):
                inner = weigh(item, depth + 1)
                values, text, inner_paths = values + inner.values, text + inner.text, inner.paths
                height, flat = max(height, inner.height), False
            elif kind is StoredTensor:
                tensors[id(item)], flat = item.nbytes, False
                values += _STRUCTURE
            else:
                text, flat = text + text_size(item), flat and kind is not Refused
            paths += inner_paths
            text += next(lengths, 0) * inner_paths
        return _Weight(values + len(items), text, 0 if flat else paths, height + bool(items))

    def name_size(key: Any, depth: int) -> int:
        if type(key) not in _NESTED_KEYS:
            return text_size(key) + 1
        weight = weigh(key, depth + 1)
        return weight.text + 4 * weight.values

    def weigh(item: Any, depth: int) -> _Weight:
        if (weight := known.get(id(item))) is None:
            budget.check(limits.DEPTH, depth)
            if isinstance(item, dict):
                names = [name_size(key, depth) for key in item]
                parts = [weigh_all(item.values(), names, depth)]
                if nested := [key for key in item if type(key) in _NESTED_KEYS]:
                    parts.append(weigh_all(nested, None, depth))
                if notes := getattr(item, "_metadata", None):
                    parts.append(weigh_all([notes], None, depth))
                sums = [sum(column) for column in zip(*parts, strict=True)]
                weight = _Weight(sums[0], sums[1], sums[2], max(part.height for part in parts))
            else:
                weight = weigh_all(item, None, depth)
            values, text, paths, height = weight
            text += sum(map(text_size, item.detail)) if type(item) is Tagged else 0
            if isinstance(item, dict | set | frozenset):
                values += comparisons(item) >> 4
            weight = known[id(item)] = _Weight(values + _STRUCTURE, text, paths + 1, height)
        budget.check(limits.DEPTH, depth + weight.height)
        return weight

    total = weigh_all([tree], None, -1)
    known.clear()
    budget.spend(limits.VALUES, total.values)
    budget.spend(limits.TEXT, total.text)
    budget.spend(limits.TENSOR_BYTES, sum(tensors.values()))
