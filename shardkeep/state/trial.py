"""Tries a module's loading code on a copy that has no memory, and notes what it would copy."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from shardkeep.common import torch_private

T = TypeVar("T")
_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]


class Tried(NamedTuple):
    """What a module's loading code did with a state dict. All names are plain."""

    moves: dict[str, Any]
    """For each of its tensors that got a given one as it is, that one's key."""
    computed: list[str]
    """Those that got something else."""
    missing: list[str]
    unexpected: list[str]
    shapes: dict[str, tuple[int, ...]]
    """Those that its parameters have afterwards."""


class Copies(TorchFunctionMode):
    """Notes what is copied into a hollow module's tensors, instead of copying it."""

    def __init__(self, names: dict[int, str], keys: dict[int, Any]) -> None:
        super().__init__()
        self._names, self._keys = names, keys
        self.moves: dict[str, Any] = {}
        self.computed: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _SET_DATA and args[0].is_meta:  # torch lets no tensor leave `meta` this way.
            return func(args[0], args[1].to("meta"))
        if func is not torch.Tensor.copy_ or id(args[0]) not in self._names:
            return func(*args, **(kwargs or {}))
        if id(args[1]) in self._keys:
            self.moves[self._names[id(args[0])]] = self._keys[id(args[1])]
        else:
            self.computed.append(self._names[id(args[0])])
        return args[0]


def instead_of(root: nn.Module, hollow: nn.Module, copies: Copies, call: Callable[[], T]) -> T:
    """A hook may hold the real module, as a closure does. During the call that is hollow too."""
    pairs = [
        (it, vars(it), vars(twin))
        for it, twin in zip(root.modules(), hollow.modules(), strict=True)
    ]

    def swapped() -> T:
        for module, _, attributes in pairs:
            object.__setattr__(module, "__dict__", attributes)
        with copies, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
            return call()

    def put_back() -> None:
        for module, attributes, _ in pairs:
            object.__setattr__(module, "__dict__", attributes)

    try:
        return swapped()
    finally:
        put_back()


def stand_in(tensor: torch.Tensor) -> torch.Tensor:
    if torch.nn.parameter.is_lazy(tensor):
        return type(tensor)(device="meta")  # type: ignore[call-arg]
    hollow = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(hollow, False) if torch_private.is_parameter(tensor) else hollow
