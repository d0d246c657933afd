"""Keeps the saved values from a module's loading code, although they lie in its own tensors.

Code that resets a buffer before it loads it, or swaps two weights, would overwrite what it is
about to read. So an entry gets memory of its own just before that happens, and only then.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from shardkeep.common.torch_private import own_buffers, own_parameters, storage_id

_BARE = (torch.Tensor, nn.Parameter)
_WRITES = ("__setitem__", "module_load")


def _is_dense(value: Any) -> bool:
    return type(value) in _BARE and value.layout is torch.strided and not value.is_quantized


class _Watch(TorchFunctionMode):
    def __init__(self, aliases: Iterable[torch.Tensor], frozen: set[int]) -> None:
        super().__init__()
        self._frozen = frozen
        self._given = {id(alias): alias for alias in aliases}
        """The entries, and the views that the code has taken of them."""
        self._on_memory: dict[int, list[torch.Tensor]] = defaultdict(list)
        for alias in self._given.values():
            self._on_memory[storage_id(alias)].append(alias)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        first = args[0] if args else kwargs.get("tensor")  # `nn.init` passes it by name.
        if name == "copy_" and id(first) in self._frozen:  # It was converted when it was loaded.
            return first
        if id(first) in self._given:
            result = func(*args, **kwargs)
            for view in result if type(result) is tuple else (result,):
                if _is_dense(view) and storage_id(view) == storage_id(args[0] if args else view):
                    self._given[id(view)] = view
                    self._on_memory[storage_id(view)].append(view)
            return result
        writes = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        if writes and _is_dense(first) and storage_id(first) in self._on_memory:
            source = args[1] if name in ("copy_", "module_load") and len(args) > 1 else None
            if not (_is_dense(source) and _is_same(first, source)):
                for alias in self._on_memory.pop(storage_id(first)):
                    alias.data = alias.detach().clone()
        return func(*args, **kwargs)


def _is_same(one: Any, two: Any) -> bool:
    return storage_id(one) == storage_id(two) and (one.is_meta or one.is_set_to(two))


@contextlib.contextmanager
def guarding(
    root: nn.Module, entries: dict[Any, Any], keys: Iterable[Any], frozen: set[int]
) -> Iterator[None]:
    """Put an alias in the place of each of these entries, and watch its memory for writes.

    Nothing is copied into the parameters whose ids are `frozen`.
    """
    pairs: dict[int, tuple[Any, Any]] = {}
    for key in keys:
        if _is_dense(it := entries.get(key)):
            assert it is not None
            alias = it.detach().requires_grad_(it.requires_grad)
            entries[key] = nn.Parameter(it, it.requires_grad) if type(it) is nn.Parameter else alias
            pairs[id(entries[key])] = entries[key], it
    watch = _Watch((alias for alias, _ in pairs.values()), frozen)
    with watch if pairs or frozen else contextlib.nullcontext():
        yield
    # The code may assign what it is given, and an optimizer holds the tensor itself.
    for module in root.modules() if pairs else ():
        own = (own_parameters(module), own_buffers(module), vars(module))
        for name, it in [item for held in own for item in held.items() if id(item[1]) in pairs]:
            original = pairs[id(it)][1]
            original.data = it.data
            if original.is_leaf:
                original.requires_grad_(it.requires_grad)
            vars(original).update(vars(it))
            setattr(module, name, original)
