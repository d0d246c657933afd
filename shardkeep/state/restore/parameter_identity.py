"""Keeps the `Parameter` objects of a module or an object whose loading code assigns new ones.

Loading code is given fresh tensors. With `assign=True`, or `self.weight = state["weight"]`, it
installs those, and an optimizer would go on stepping the parameters that they replaced.
"""

from __future__ import annotations

import contextlib
import gc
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

    A replacement stays if an optimizer holds it, as when the code has built its optimizer again.
    So does one with which the code has tied or untied parameters on purpose.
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
    replaced = {
        key: slots
        for key, slots in successors.items()
        if uses[id(slots[0].parameter)] == 1
        and all(id(slot.parameter) not in originals for slot in slots)
    }
    optimized = _held_by_optimizers() if replaced else set()
    for key, slots in replaced.items():
        news = [slot.parameter for slot in slots]
        if any(id(new) in optimized for new in news):
            continue
        is_one_tensor = len({new.data_ptr() for new in news}) == 1
        # A format that records no ties gives each name of a tied weight a tensor of its own.
        if is_one_tensor or (key in optimized and all(news[0].equal(new) for new in news)):
            _put_back(originals[key], slots)


def _put_back(original: torch.Tensor, slots: list[_Slot]) -> None:
    new = slots[0].parameter
    original.data = new.data.to(original.device)
    original.requires_grad_(new.requires_grad)
    vars(original).update(vars(new))
    for slot in slots:
        slot.container[slot.key] = original


def _held_by_optimizers() -> set[int]:
    """The ids of the parameters of every optimizer in the process, in the state or not."""
    optimizers = [it for it in gc.get_objects() if issubclass(type(it), torch.optim.Optimizer)]
    groups = (group for it in optimizers for group in vars(it).get("param_groups", ()))
    return {id(parameter) for group in groups for parameter in group["params"]}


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
