"""A batch of no samples, for a rank that a short global batch does not reach.

Collate functions seldom take an empty list. But the batches of one sample and of two show which
dimensions and lists grow with the samples, and so how long each would be with none.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

import numpy as np
import torch

from shardkeep.errors import UsageError


class _UnknownType(Exception):
    """The batch holds an object that only its collate function can build."""


def empty_batch(of_one: Any, of_two: Any, collate_fn: Callable[[list[Any]], Any]) -> Any:
    """`of_one` and `of_two` are the batches of one sample, and of that sample twice."""
    try:
        return _extrapolate(of_one, of_two)
    except _UnknownType as unknown:
        kind = str(unknown)
    try:
        return collate_fn([])
    except Exception as error:
        raise UsageError(
            "This epoch's last global batch has no sample for this rank, and an empty batch cannot "
            f"be derived from one that holds a {kind}. Have `collate_fn` return an empty batch for "
            "an empty list, or pass `drop_last=True`."
        ) from error


def _extrapolate(one: Any, two: Any) -> Any:
    if one is None or isinstance(one, str | bytes | int | float | np.generic):
        return one
    if isinstance(one, np.ndarray) or (
        isinstance(one, torch.Tensor) and one.layout == torch.strided and not one.is_nested
    ):
        box: Any = (*map(_prefix, one.shape, two.shape), ...)
        return one[box]
    if isinstance(one, list | tuple):
        if len(one) != len(two):
            return one[_prefix(len(one), len(two))]
        items = list(map(_extrapolate, one, two))
        return type(one)(*items) if hasattr(one, "_fields") else type(one)(items)
    if isinstance(one, MutableMapping):
        empty = copy.copy(one)
        for key in one:
            empty[key] = _extrapolate(one[key], two[key])
        return empty
    if dataclasses.is_dataclass(one):
        record = copy.copy(one)
        for name in (field.name for field in dataclasses.fields(one)):
            object.__setattr__(record, name, _extrapolate(getattr(one, name), getattr(two, name)))
        return record
    raise _UnknownType(type(one).__name__)


def _prefix(length_for_one: int, length_for_two: int) -> slice:
    return slice(max(0, 2 * length_for_one - length_for_two))
