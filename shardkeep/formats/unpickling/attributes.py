"""Reads the attributes of a pickled object from its state."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from shardkeep.formats import limits
from shardkeep.formats.limits import Budget
from shardkeep.formats.unpickling import costs
from shardkeep.formats.unpickling.allow_list import View
from shardkeep.formats.unpickling.pickled import require

SCALARS = {
    type(None), bool, int, float, complex, str, bytes, bytearray,
    torch.dtype, torch.device, torch.Size,
}  # fmt: skip
"""The types that the unpickler builds in their final form."""


def attributes_of(state: Any, budget: Budget) -> dict[Any, Any]:
    """Python pickles attributes as a dict, or as a pair whose second item has the `__slots__`."""
    if type(state) is tuple and len(state) == 2:
        return merge(state, budget)
    require(state is None or isinstance(state, dict))
    return {} if state is None else state


def merge(parts: Iterable[Any], budget: Budget) -> dict[str, Any]:
    """Join dicts of attributes, any of which may be None. No name may occur twice."""
    parts = [part for part in parts if part is not None]
    require(all(isinstance(part, dict) for part in parts))
    count = sum(map(len, parts))
    budget.spend(limits.STEPS, count)
    require(all(type(name) is str for part in parts for name in part))
    merged = {name: value for part in parts for name, value in part.items()}
    require(len(merged) == count)
    return merged


def require_no_data(
    attributes: dict[Any, Any], pairs: list[tuple[Any, Any]], budget: Budget
) -> None:
    """Refuse a dict subclass whose attributes hold data that its items lack.

    An attribute may mirror an item, as in most config classes. A private one may also hold flags or
    names for the class's own use, but no numbers or tensors.
    """
    items = {key: value for key, value in pairs if type(key) is str}
    for name, value in attributes.items():
        if name not in items:
            parts = _parts_of(value)
            budget.spend(limits.STEPS, len(parts))
            has_data = any(type(part) in (View, int, float) for part in parts)
            require(name.startswith("__") or (name.startswith("_") and not has_data))
        elif type(value) in SCALARS and value is not items[name]:
            budget.spend(limits.TEXT, costs.text_size(value))
            is_nan = value != value
            require(type(value) is type(items[name]) and (value == items[name] or is_nan))


def _parts_of(value: Any) -> Any:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple) else [value]
