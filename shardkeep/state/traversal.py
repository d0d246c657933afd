"""Finds the items of a container that may hold an object with state, and skips plain data fast.

A replay buffer has millions of rows and no such object, so it cannot be visited item by item.
"""

from __future__ import annotations

import argparse
import dataclasses
import gc
import itertools
import types
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from shardkeep.state.markers import PerRank, Stages, Trainable

_BATCH = 1024
_SCANNED_LEVELS = 6
"""A batch that nests deeper is returned item by item. This affects only the speed."""
_LEAVES = (torch.Tensor, np.ndarray, np.generic, type)
_COLLECTIONS = (dict, list, tuple, deque)
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)


def items_with_objects(container: Any, *, sort_keys: bool = False) -> list[Any]:
    """The items that may be, or contain, an object with state. Empty if it is no container."""
    if not _is_container(type(container)):
        return []
    if not isinstance(container, _COLLECTIONS):
        container = _attributes(container)
    is_dict = isinstance(container, dict)
    found: list[Any] = []
    items = container.values() if is_dict else container
    # Python's garbage collector tracks every object that has attributes, and stops tracking a
    # tuple or a dict once it finds only numbers, strings and arrays in it.
    items = filter(gc.is_tracked, items)
    while batch := list(itertools.islice(items, _BATCH)):
        if not _is_only_data(batch):
            found += _instances(batch, set(filter(_is_of_interest, set(map(type, batch)))))
    if sort_keys and is_dict and len(found) > 1:
        wanted = set(map(id, found))
        pairs = [(str(key), item) for key, item in container.items() if id(item) in wanted]
        return [item for _, item in sorted(pairs, key=lambda pair: pair[0])]
    return found


def _attributes(record: Any) -> dict[str, Any]:
    names = getattr(record, "__dataclass_fields__", ())
    fields = {name: getattr(record, name) for name in names if hasattr(record, name)}
    return fields | getattr(record, "__dict__", {})


def _is_only_data(items: list[Any]) -> bool:
    """Scan one level of nesting at a time, with no Python code for each item."""
    for _ in range(_SCANNED_LEVELS):
        kinds = set(map(type, items))
        if any(map(_may_have_state, kinds)):
            return False
        containers = set(filter(_is_container, kinds))
        if not containers:
            return True
        # The referents of a container are its items, and perhaps its keys and its class.
        inner = gc.get_referents(*(items if containers == kinds else _instances(items, containers)))
        items = list(filter(gc.is_tracked, inner))
    return False


def _instances(items: list[Any], kinds: set[type]) -> Iterable[Any]:
    return itertools.compress(items, map(kinds.__contains__, map(type, items)))


def _is_of_interest(kind: type) -> bool:
    return _may_have_state(kind) or _is_container(kind)


def _is_container(kind: type) -> bool:
    return issubclass(kind, (*_COLLECTIONS, *_NAMESPACES)) or dataclasses.is_dataclass(kind)


def _may_have_state(kind: type) -> bool:
    if issubclass(kind, _LEAVES):
        return False
    if issubclass(kind, PerRank | Stages | Trainable) or hasattr(kind, "state_dict"):
        return True
    return hasattr(kind, "__getattr__") and not _is_container(kind)  # A proxy may forward it.
