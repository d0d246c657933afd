"""Undoes DCP's flattening of a state, as far as that is possible without the live state.

DCP stores each leaf under a path, with an int for an item of a list and a str for any key of a
dict. So the types of keys are lost, and so are empty dicts, which have no leaf.
"""

from __future__ import annotations

from typing import Any

from shardkeep.formats import limits, trees
from shardkeep.formats.limits import Budget
from shardkeep.formats.unpickling import costs

_MAX_MISSING_ITEMS = 4096
"""A list is not padded further than this beyond its number of leaves. It becomes a dict instead."""


def unflatten(leaves: list[tuple[trees.Path, Any]], budget: Budget, depth: int = 0) -> Any:
    """Nest leaves whose paths all have the same first `depth` keys."""
    if len(leaves) == 1 and len(leaves[0][0]) == depth:
        return leaves[0][1]
    groups: dict[Any, list[tuple[trees.Path, Any]]] = {}
    for leaf in leaves:
        groups.setdefault(leaf[0][depth], []).append(leaf)
    items = {key: unflatten(group, budget, depth + 1) for key, group in groups.items()}
    if items and all(type(key) is int and key < len(leaves) + _MAX_MISSING_ITEMS for key in items):
        budget.spend(limits.VALUES, max(items) + 1 - len(items))
        return [items.get(at, {}) for at in range(max(items) + 1)]  # A gap was an empty dict.
    if _is_optimizer(items, budget):
        items["state"] = _with_int_keys(items.get("state", {}), items["param_groups"])
    return items


def _is_optimizer(items: dict[Any, Any], budget: Budget) -> bool:
    """Whether this has the form of an optimizer's state dict. A config may have the same keys."""
    groups = items.get("param_groups")
    if not isinstance(groups, list):
        return False
    costs.charge_tree(groups, budget)
    return isinstance(items.get("state", {}), dict) and all(
        isinstance(group, dict) and type(group.get("params")) in (list, tuple) for group in groups
    )


def _with_int_keys(state: dict[Any, Any], groups: list[dict[str, Any]]) -> dict[Any, Any]:
    """A stock optimizer numbers its parameters, and its groups still have the numbers as ints."""
    listed = (key for group in groups for key in group["params"])
    numbers = {str(key): key for key in listed if type(key) is int and not costs.may_collide(key)}
    return {numbers.get(key, key): value for key, value in state.items()}
