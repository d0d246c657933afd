"""Gets an optimizer's state through `load_state_dict` unchanged.

Stock torch casts each tensor to its parameter's dtype there, and garbles strings.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from shardkeep.common import torch_private


class CastUndoer:
    """Undoes torch's casts by hooks inside `load_state_dict`, before the user's post-hooks run."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._given: dict[torch.Tensor, dict[Any, Any]] = {}
        self._is_stock = type(optimizer).load_state_dict is Optimizer.load_state_dict

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        optimizer = self._optimizer
        with contextlib.ExitStack() as stack:
            # A wrapper may never call `Optimizer.__init__`.
            with contextlib.suppress(AttributeError):
                stack.enter_context(optimizer.register_load_state_dict_pre_hook(self._hold_back))
                hook = optimizer.register_load_state_dict_post_hook(self._put_back, prepend=True)
                stack.enter_context(hook)
            yield

    def _hold_back(self, optimizer: Optimizer, numbered: dict[str, Any]) -> dict[str, Any]:
        """A pre-hook that sets aside the items which torch would change, for `_put_back`.

        Large tensors are taken out of the state dict, because their cast copies would be discarded.
        """
        state = dict(numbered["state"])
        for live, saved in zip(optimizer.param_groups, numbered["param_groups"], strict=False):
            for parameter, number in zip(live["params"], saved["params"], strict=False):
                if isinstance(entry := numbered["state"].get(number), dict):
                    self._given[parameter] = exact = self._exact(entry, parameter)
                    large = [k for k, v in exact.items() if isinstance(v, torch.Tensor) and v.ndim]
                    if large and self._is_stock:
                        state[number] = {k: v for k, v in entry.items() if k not in large}
        return {**numbered, "state": state}

    def _exact(self, entry: dict[Any, Any], parameter: torch.Tensor) -> dict[Any, Any]:
        """The items of one parameter's state that torch would cast or garble."""
        return {
            key: value
            for key, value in entry.items()
            if (
                (value.dtype != parameter.dtype or key == "step")
                and not self._is_packed(value, parameter)
                if isinstance(value, torch.Tensor)
                else hasattr(value, "__iter__")
            )
        }

    def _is_packed(self, value: torch.Tensor, parameter: torch.Tensor) -> bool:
        """Whether a custom `state_dict` may have narrowed the tensor, counting on the cast back."""
        narrower = value.is_floating_point() and value.itemsize < parameter.itemsize
        return narrower and torch_private.has_own_state_dict(self._optimizer)

    def _put_back(self, optimizer: Optimizer) -> None:
        while self._given:
            parameter, exact = self._given.popitem()
            loaded = optimizer.state[parameter]
            for key, value in exact.items():
                if isinstance(value, torch.Tensor) and value is not loaded.get(key):
                    was_loaded = isinstance(loaded.get(key), torch.Tensor)
                    value = value.to((loaded[key] if was_loaded else parameter).device)
                loaded[key] = value
