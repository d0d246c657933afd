"""Calls each `state_dict` in a state, before anything else of the state is read.

One of them may draw from a generator that is in the state too, or run a collective. So they all
come first, and in a job of several ranks in an order that does not depend on how a rank lists them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardkeep.common import torch_private
from shardkeep.state import prepared_loaders
from shardkeep.state.markers import RNG, PerRank, kept_by, parts_of
from shardkeep.state.modules import Kept, ModuleState
from shardkeep.state.optimizers import members, schedulers
from shardkeep.state.values import decoding

_INERT = {type(None), bool, int, float, str, bytes, torch.Tensor, torch.nn.Parameter, DTensor}
_MOST_ITEMS = 1024
"""A longer container is taken for data, unless it begins with an object that has state."""
_MOST_LEVELS = 8


class Answers:
    """Each answer is given out once. What was not asked ahead is asked when the walk gets there."""

    def __init__(self, world_size: int, *, restoring: bool) -> None:
        self._sorts = world_size > 1
        self._restoring = restoring
        self._held: dict[tuple[int, Kept], tuple[Any, Any]] = {}
        """By `id` and what a `Trainable` keeps: the object, and its answer or its exception."""

    def ask_ahead(self, value: Any, levels: int = _MOST_LEVELS) -> None:
        first, kept = parts_of(value)[0], kept_by(value)
        if isinstance(first, torch.nn.Module):
            for module in parts_of(value):
                self._hold(module, kept, lambda it: ModuleState(it, kept))
        elif isinstance(value, RNG) or members.is_zero(value) or not levels:
            pass
        elif prepared_loaders.is_prepared(value):
            pass  # The walk asks its position instead.
        elif isinstance(value, PerRank):
            self.ask_ahead(value.value, levels - 1)
        elif decoding.is_stateful(value):
            answer = self._hold(value, None, self._ask_object)
            if type(answer) is tuple and not isinstance(value, torch.optim.Optimizer):
                self.ask_ahead(answer[0], levels - 1)
        elif isinstance(value, dict | list | tuple):
            for item in self._worth_asking(value):
                self.ask_ahead(item, levels - 1)

    def _worth_asking(self, container: Any) -> list[Any]:
        items = container.values() if isinstance(container, dict) else container
        if len(items) > _MOST_ITEMS and not decoding.is_stateful(next(iter(items))):
            return []
        if _INERT.issuperset(map(type, items)):
            return []
        if self._sorts and isinstance(container, dict):
            items = [item for _, item in sorted(container.items(), key=lambda pair: str(pair[0]))]
        return [item for item in items if type(item) not in _INERT]

    def _hold(self, value: Any, kept: Kept, ask: Callable[[Any], Any]) -> Any:
        if (key := (id(value), kept)) in self._held:
            return None
        try:
            answer = ask(value)
        except Exception as error:  # The walk raises it, since that knows the path.
            answer = error
        self._held[key] = value, answer
        return answer

    def _take(self, value: Any, kept: Kept) -> Any:
        _, answer = self._held.pop((id(value), kept), (None, None))
        if isinstance(answer, Exception):
            raise answer
        return answer

    def of_module(self, module: torch.nn.Module, kept: Kept) -> ModuleState:
        return self._take(module, kept) or ModuleState(module, kept)

    def of_object(self, value: Any) -> tuple[Any, members.Nearby]:
        """Its state, and the optimizers whose state dicts may be in that."""
        return self._take(value, None) or self._ask_object(value)

    def _ask_object(self, value: Any) -> tuple[Any, members.Nearby]:
        nearby = members.Nearby(value)
        if torch_private.is_idle_loader(value) and (self._restoring or value.next_iter_state):
            return value.next_iter_state or {}, nearby
        with nearby.listening():
            return schedulers.state_of(value), nearby
