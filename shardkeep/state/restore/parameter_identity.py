"""Keeps the `Parameter` objects of a module or an object whose loading code assigns new ones.

Loading code is given fresh tensors. With `assign=True`, or `self.weight = state["weight"]`, it
installs those, and an optimizer would go on stepping the parameters that they replaced.
"""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn


class _Slot(NamedTuple):
    """A parameter, and where it is held: at `container[key]`."""

    container: Any
    key: Any
    parameter: torch.Tensor


@contextlib.contextmanager
def kept(owners: Iterable[Any]) -> Iterator[None]:
    """After the block, put each replaced parameter back, with the data of its replacement.

    Code that ties or unties parameters has changed the structure on purpose, and is left alone.
    """
    attributes = [getattr(owner, "__dict__", {}) for owner in owners]
    before = dict(_slots(attributes, (), set()))
    yield
    after = dict(_slots(attributes, (), set()))
    originals = {id(slot.parameter): slot.parameter for slot in before.values()}
    successors: dict[int, list[_Slot]] = defaultdict(list)
    for path in before.keys() & after.keys():
        successors[id(before[path].parameter)].append(after[path])
    uses = Counter(id(slots[0].parameter) for slots in successors.values())
    for key, slots in successors.items():
        original, new = originals[key], slots[0].parameter
        is_replaced = all(id(slot.parameter) not in originals for slot in slots)
        is_one_tensor = len({slot.parameter.data_ptr() for slot in slots}) == 1
        if is_replaced and is_one_tensor and uses[id(new)] == 1:
            original.data = new.data.to(original.device)
            original.requires_grad_(new.requires_grad)
            vars(original).update(vars(new))
            for slot in slots:
                slot.container[slot.key] = original


def _slots(container: Any, path: tuple[Any, ...], seen: set[int]) -> Iterator[tuple[Any, _Slot]]:
    """Each dense parameter in nested dicts, lists and modules, with the path to it."""
    seen.add(id(container))
    for key, item in container.items() if isinstance(container, dict) else enumerate(container):
        if isinstance(item, nn.Module):
            item = vars(item)
        if isinstance(item, dict | list) and id(item) not in seen:
            yield from _slots(item, (*path, key), seen)
        elif _is_dense_parameter(item):
            yield (*path, key), _Slot(container, key, item)


def _is_dense_parameter(item: Any) -> bool:
    is_trained = type(item) is torch.Tensor and item.requires_grad and item.is_leaf
    return (type(item) is nn.Parameter or is_trained) and item.layout is torch.strided
