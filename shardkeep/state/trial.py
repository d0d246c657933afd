"""Tries a module's loading code on a copy that has no memory, and notes what it would copy."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from shardkeep import torch_private


class Tried(NamedTuple):
    """What a module's loading code did with a state dict. All names are plain."""

    moves: dict[str, Any]
    """For each of its tensors that got a given one as it is, that one's key."""
    computed: list[str]
    """Those that got something else."""
    missing: list[str]
    unexpected: list[str]


class Copies(TorchFunctionMode):
    """Notes what is copied into a hollow module's tensors, instead of copying it."""

    def __init__(self, names: dict[int, str], keys: dict[int, Any]) -> None:
        super().__init__()
        self._names, self._keys = names, keys
        self.moves: dict[str, Any] = {}
        self.computed: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.Tensor.copy_ or id(args[0]) not in self._names:
            return func(*args, **(kwargs or {}))
        if id(args[1]) in self._keys:
            self.moves[self._names[id(args[0])]] = self._keys[id(args[1])]
        else:
            self.computed.append(self._names[id(args[0])])
        return args[0]


def stand_in(tensor: torch.Tensor) -> torch.Tensor:
    if torch.nn.parameter.is_lazy(tensor):
        return type(tensor)(device="meta")  # type: ignore[call-arg]
    hollow = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(hollow, False) if torch_private.is_parameter(tensor) else hollow
