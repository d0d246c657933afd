"""Reads the state dict of a whole pickled module, as `torch.save(model)` writes it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from shardkeep.common.placeholders import Refused
from shardkeep.common.schema import MAX_DEPTH
from shardkeep.formats import limits
from shardkeep.formats.limits import Budget
from shardkeep.formats.unpickling.attributes import attributes_of
from shardkeep.formats.unpickling.pickled import Pickled, require

_GROUPS = ("_parameters", "_buffers", "_modules")
_PACKED_WEIGHTS = "torch.ScriptObject"
"""A quantized module has its weights in one of these, and no parameters."""


def is_module(attributes: dict[Any, Any]) -> bool:
    return all(isinstance(attributes.get(group), dict) for group in _GROUPS)


def state_dict_items(
    attributes: dict[Any, Any], budget: Budget, *, depth: int, prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """A module's parameters and persistent buffers, unconverted, under their state dict keys."""
    require(is_module(attributes) and depth < MAX_DEPTH)
    non_persistent = attributes.get("_non_persistent_buffers_set", ())
    require(type(non_persistent) is set or not non_persistent)
    for group in _GROUPS:
        budget.spend(limits.STEPS, 4 * len(attributes[group]) + 4)
        for name, value in attributes[group].items():
            require(type(name) is str)
            budget.spend(limits.TEXT, len(prefix) + len(name))
            if value is not None and group == "_modules":
                child, child_prefix = attributes_of(value.state, budget), f"{prefix}{name}."
                yield from state_dict_items(child, budget, depth=depth + 1, prefix=child_prefix)
            elif value is not None and name not in non_persistent:
                yield prefix + name, value
    budget.spend(limits.STEPS, len(attributes) >> 2)
    persistent = attributes.get("_persistent")  # torchmetrics lists the attributes that it saves.
    for name, value in attributes.items():
        is_packed = type(value) is Pickled and value.name == _PACKED_WEIGHTS
        if is_packed or (type(persistent) is dict and persistent.get(name) is True):
            budget.spend(limits.TEXT, len(prefix) + len(name))
            yield prefix + name, Refused(value.name) if is_packed else value
