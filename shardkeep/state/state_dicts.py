"""Calls each `state_dict` in a state, before anything else of the state is read.

One of them may draw from a generator that is in the state too, or run a collective. So they all
come first, and in a job of several ranks in an order that does not depend on how a rank lists them.
The exceptions are generators, per-rank objects and ZeRO, which `capture` reads when it gets there.
"""

from __future__ import annotations

from typing import Any

import torch

from shardkeep.common import signals
from shardkeep.common.schema import MAX_DEPTH
from shardkeep.state import handlers, traversal
from shardkeep.state.markers import RNG, PerRank, kept_by, parts_of
from shardkeep.state.modules import Kept, ModuleState
from shardkeep.state.optimizers import discovery


class StateDicts:
    """The results of those calls, each kept until the walk of the state takes it.

    An object that is in the state twice is called again when the walk reaches its second path.
    """

    def __init__(self, world_size: int, *, restoring: bool) -> None:
        self._sorts_keys = world_size > 1
        self._restoring = restoring
        self._results: dict[tuple[int, Kept], Any] = {}
        """By the object's `id` and `kept_by`: its result, or the exception that it raised."""
        self._visited: dict[int, Any] = {}
        """By `id`. The references keep the `id`s unique."""

    def call_all(self, value: Any, depth: int = 0) -> None:
        """Call every `state_dict` in the value, and every one in what those calls return."""
        if id(value) in self._visited or depth > MAX_DEPTH:  # The walk refuses such a depth.
            return
        self._visited[id(value)] = value
        parts = parts_of(value)
        if isinstance(parts[0], torch.nn.Module):
            for module in parts:
                self._call(module, kept_by(value))
        elif isinstance(value, PerRank):
            self.call_all(value.value, depth)
        elif not handlers.is_stateful(value):
            for item in traversal.items_with_objects(value, sort_keys=self._sorts_keys):
                self.call_all(item, depth + 1)
        elif not _is_called_by_the_walk(value):
            result = self._call(value, None)
            if type(result) is tuple and not isinstance(value, torch.optim.Optimizer):
                self.call_all(result[0], depth + 1)

    def _call(self, value: Any, kept: Kept) -> Any:
        key = id(value), kept
        if key not in self._results:
            try:
                self._results[key] = self._read(value, kept)
            except Exception as error:  # The walk raises it, because the walk knows the path.
                self._results[key] = error
        return self._results[key]

    def of_module(self, module: torch.nn.Module, kept: Kept) -> ModuleState:
        return self._take(module, kept)

    def of_object(self, value: Any) -> tuple[Any, discovery.OptimizerFinder]:
        """The object's state, and the optimizers whose state dicts may be in that state."""
        return self._take(value, None)

    def _take(self, value: Any, kept: Kept) -> Any:
        result = self._results.pop((id(value), kept), None) or self._read(value, kept)
        if isinstance(result, Exception):
            raise result
        return result

    def _read(self, value: Any, kept: Kept) -> Any:
        if isinstance(value, torch.nn.Module):
            return ModuleState(value, kept, restoring=self._restoring)
        handler, finder = handlers.of(value), discovery.OptimizerFinder(value)
        read = (
            (self._restoring and handler.template) or handler.state_dict or handlers.call_state_dict
        )
        with finder.recording(), signals.interruptible():
            return read(value), finder


def _is_called_by_the_walk(value: Any) -> bool:
    """Whether the object is read late: it reads generators, or ZeRO's call would need a gather."""
    return isinstance(value, RNG) or handlers.of(value).is_per_rank or discovery.is_zero(value)
