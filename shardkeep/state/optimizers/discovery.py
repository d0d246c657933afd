"""Finds the optimizers that an object is or wraps, and the stock state dict of each."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from shardkeep.common import signals, torch_private
from shardkeep.state.live import NamedParameter, OptimizerNode, StageOptimizer
from shardkeep.state.problems import Refusal

_MAX_SCANNED_ITEMS = 4096
_SEARCH_DEPTH = 3


def is_zero(value: Any) -> bool:
    module = "torch.distributed.optim.zero_redundancy_optimizer"
    return torch_private.is_a(value, module, "ZeroRedundancyOptimizer")


def stage_optimizer(optimizer: Any) -> StageOptimizer:
    """Read one optimizer. ZeRO's own `state_dict` needs a gather, so its inner one is called."""
    inner = getattr(optimizer, "optim", None) if is_zero(optimizer) else optimizer
    if not isinstance(inner, Optimizer):
        raise Refusal("a ZeRO optimizer with `overlap_with_ddp`", "Turn that option off.")
    with signals.interruptible():
        numbered = inner.state_dict()
    if not _is_numbered_state_of(numbered, inner):
        raise Refusal("a Stages with an optimizer of unknown form", "Pass a list instead.")
    return StageOptimizer(optimizer, inner, numbered)


def load_each(stages: list[StageOptimizer], loaded: Any) -> None:
    for stage, numbered in zip(stages, loaded, strict=True):
        stage.inner.load_state_dict(numbered)
        if stage.inner is not stage.optimizer:
            for outer, inner in zip(
                stage.optimizer.param_groups, numbered["param_groups"], strict=True
            ):
                outer.update({k: v for k, v in inner.items() if k not in ("params", "param_names")})


def groups_of(optimizers: Iterable[Any]) -> Hashable:
    """A key that is equal for the same optimizers, whatever wrappers they have."""
    return tuple(tuple(id(group["params"]) for group in it.param_groups) for it in optimizers)


def _is_optimizer_or_wrapper(kind: type) -> bool:
    return issubclass(kind, Optimizer) or hasattr(kind, "param_groups")


def _items_of_type(container: Any, is_wanted: Callable[[type], bool]) -> list[Any]:
    """The items of the wanted types.

    A container with none among its first `_MAX_SCANNED_ITEMS` is taken for a dataset, which would
    be too slow to scan at every save.
    """
    items = container.values() if isinstance(container, dict) else container
    if not any(map(is_wanted, set(map(type, itertools.islice(items, _MAX_SCANNED_ITEMS))))):
        return []
    return [item for item in items if is_wanted(type(item))]


def optimizers_in(value: Any) -> list[Any]:
    """The optimizers that an object is or wraps, innermost first."""
    return list({id(optimizer): optimizer for optimizer in _search(value, _SEARCH_DEPTH)}.values())


def _search(value: Any, depth: int) -> Iterator[Any]:
    """Follow optimizers, their wrappers, and containers that are attributes of the first object."""
    children: Iterable[Any]
    if isinstance(value, list | tuple | dict):
        children = _items_of_type(value, _is_optimizer_or_wrapper)
    else:
        children = getattr(value, "__dict__", {}).values()
    for child in children if depth else ():
        is_container = depth == _SEARCH_DEPTH and isinstance(child, list | tuple | dict)
        if is_container or isinstance(child, Optimizer) or _is_optimizer_or_wrapper(type(child)):
            yield from _search(child, depth - 1)
    if isinstance(value, Optimizer):
        yield value


def _is_numbered_state_of(numbered: Any, optimizer: Any) -> bool:
    try:
        pairs = list(zip(numbered["param_groups"], optimizer.param_groups, strict=True))
        return (
            isinstance(numbered["state"], dict)
            and all(len(saved["params"]) == len(live["params"]) for saved, live in pairs)
            and all(type(number) is int for saved, _ in pairs for number in saved["params"])
        )
    except (LookupError, TypeError, ValueError, AttributeError):
        return False


class OptimizerFinder:
    """Recognizes, in an object's state, the state dicts of the optimizers that it is or wraps."""

    def __init__(self, value: Any = None) -> None:
        self._left = {id(optimizer): optimizer for optimizer in optimizers_in(value)}
        self._sources: dict[int, tuple[Any, Any]] = {}
        """By the `id` of a state dict's `param_groups`: that list, and the optimizer it came from.
        """

    def __bool__(self) -> bool:
        return bool(self._left)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Record which optimizer returns which state dict, since fresh ones may look alike."""
        with contextlib.ExitStack() as stack:
            for optimizer in self._left.values() if len(self._left) > 1 else ():
                # A wrapper may never call `Optimizer.__init__`.
                with contextlib.suppress(AttributeError):
                    stack.enter_context(optimizer.register_state_dict_post_hook(self._record))
            yield

    def _record(self, optimizer: Any, numbered: dict[str, Any]) -> None:
        groups = numbered.get("param_groups")
        self._sources.setdefault(id(groups), (groups, optimizer))

    def may_be_in(self, value: Any, depth: int = 4) -> bool:
        if not (self._left and depth and isinstance(value, dict | list | tuple)):
            return False
        if isinstance(value, dict) and "param_groups" in value:
            return True
        inside = _items_of_type(value, lambda kind: issubclass(kind, dict | list | tuple))
        return any(self.may_be_in(item, depth - 1) for item in inside[:_MAX_SCANNED_ITEMS])

    def owner(self, numbered: dict[Any, Any]) -> StageOptimizer | None:
        """The optimizer whose stock state dict this is, if any. Each is returned only once."""
        if "param_groups" not in numbered:
            return None
        _, chosen = self._sources.get(id(numbered["param_groups"]), (None, None))
        if id(chosen) not in self._left or not _is_numbered_state_of(numbered, chosen):
            fitting = [it for it in self._left.values() if _is_numbered_state_of(numbered, it)]
            if not fitting:
                return None
            entries = set(map(id, numbered["state"].values()))
            chosen = max(
                fitting,
                key=lambda it: not entries.isdisjoint(map(id, getattr(it, "state", {}).values())),
            )
        del self._left[id(chosen)]
        return StageOptimizer(chosen, chosen, numbered)


def numbers(stage: StageOptimizer) -> dict[int, int]:
    """From the `id` of each parameter that this rank steps to its number in the state dict."""
    groups = zip(stage.inner.param_groups, stage.numbered["param_groups"], strict=True)
    return {
        id(parameter): number
        for live, numbered in groups
        for parameter, number in zip(live["params"], numbered["params"], strict=True)
    }


def options(stage: StageOptimizer, group: int) -> dict[str, Any]:
    """A group's hyperparameters. Under ZeRO, a scheduler changes only the outer optimizer's."""
    outer = stage.optimizer.param_groups[group] if stage.optimizer is not stage.inner else {}
    both = {**stage.numbered["param_groups"][group], **outer}
    return {key: value for key, value in both.items() if key != "params"}


def positions(
    optim: OptimizerNode,
) -> Iterator[tuple[StageOptimizer, int, torch.Tensor, NamedParameter]]:
    """Each parameter of the unwrapped model, with its stage, its group and its live tensor."""
    for stage in optim.stages:
        for group, pairs in enumerate(stage.groups):
            for parameter, named in pairs:
                yield stage, group, parameter, named
