"""Catches a `load_state_dict` that ignores a saved tensor, as one that was written for DCP may.

DCP fills the tensors that `state_dict` returns, so there the method can be empty. Here it is given
fresh tensors, as from `torch.load`, and an empty method would silently restore nothing.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from shardkeep.common import torch_private
from shardkeep.common.tensor_bytes import to_bytes
from shardkeep.state.handlers import call_state_dict
from shardkeep.state.shards import PLAIN_TENSORS

_COLLECTIONS = (list, tuple, deque)
_METADATA = {"dtype", "shape", "device", "ndim"}


class Handed(NamedTuple):
    """A fresh tensor that loading code is given, and the live one at its path."""

    entry: int
    saved: torch.Tensor
    live: torch.Tensor


def is_dense(value: Any) -> bool:
    return type(value) in PLAIN_TENSORS and value.layout is torch.strided and not value.is_quantized


def call_watching(
    load: Callable[[Any], object],
    owner: Any,
    handed: Sequence[Handed],
    unused: list[int],
    state: Any,
) -> None:
    """Call `load(state)`, and add to `unused` the entries that it has left unrestored.

    For such an entry the saved tensor was neither used nor kept, and the owner still has the live
    one, with other values. Only then is it asked for its state, which it may derive anew.
    """
    with _Uses() as uses:
        load(state)
    suspects = [it for it in handed if id(it.saved) not in uses.ids and _differs(it)]
    held = set(map(torch_private.storage_id, _tensors_of(owner))) if suspects else set()
    ignored = [
        it
        for it in suspects
        if torch_private.storage_id(it.live) in held
        and torch_private.storage_id(it.saved) not in held
    ]
    now = list(_tensors_of(call_state_dict(owner))) if ignored else []
    unused += (it.entry for it in ignored if not _is_derived(it, now))


def _is_derived(it: Handed, now: Sequence[torch.Tensor]) -> bool:
    """Whether a state with these tensors has the saved values in place of the stale tensor."""
    is_stale = torch_private.storage_id(it.live) in map(torch_private.storage_id, now)
    return not is_stale and not all(_differs(it._replace(live=tensor)) for tensor in now)


class _Uses(TorchFunctionMode):
    """Records the tensors that are arguments of torch's functions and methods."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(getattr(func, "__self__", None), "__name__", None) not in _METADATA:
            for argument in (*args, *kwargs.values()):
                self.ids.update(
                    map(id, argument if type(argument) in (list, tuple) else [argument])
                )
        return func(*args, **kwargs)


def _differs(it: Handed) -> bool:
    if it.saved.shape != it.live.shape:
        return True
    return to_bytes(it.saved.detach().to(it.live.dtype)) != to_bytes(it.live.detach())


def _tensors_of(owner: Any) -> Iterator[torch.Tensor]:
    """The dense tensors that can be reached through attributes and items."""
    waiting, seen = [owner], {id(owner)}
    for value in waiting:
        items: Iterable[Any] = ()
        if is_dense(value):
            yield value
        elif isinstance(value, dict):
            items = value.values()
        elif isinstance(value, _COLLECTIONS):
            items = value
        elif not isinstance(value, type | ModuleType):
            items = getattr(value, "__dict__", {}).values()
        for item in items:
            if id(item) not in seen:
                seen.add(id(item))
                waiting.append(item)
