"""Finds the submodules that run code of their own in `load_state_dict`, without running it."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

from shardkeep.common import torch_private

_TRANSPARENT = ("torch.distributed.", "torch.nn.modules.", "torch.nn.utils.parametrizations")
"""Where torch defines the loading code whose whole effect the matcher knows: the hooks of FSDP and
activation checkpointing, and the loaders of norm layers, lazy modules and `weight_norm`."""


@dataclass(frozen=True)
class CustomLoading:
    """Prefixes of submodules, such as `"layers.0."`. Each stands for all the keys below it."""

    checks_keys: frozenset[str] = frozenset()
    """Their code may accept other keys and shapes than their state dict has, so it decides what
    fits. That includes post-hooks, and torch's own converting loaders, as in `torch.ao`."""
    reads_entries: frozenset[str] = frozenset()
    """Those of them where the user's code is given the state dict. They get fresh tensors."""

    def __bool__(self) -> bool:
        return bool(self.checks_keys)


def find(root: nn.Module, submodules: Iterable[tuple[str, nn.Module]]) -> CustomLoading:
    """`submodules` has each module of the tree, with its prefix."""
    # torch calls `load_state_dict` on the root alone, so a submodule's override never runs.
    reads_entries = {""} if overrides(root, "load_state_dict") else set()
    checks_keys = set(reads_entries)
    for prefix, module in submodules:
        before, after = torch_private.loading_code(module)
        for function in before:
            if not torch_private.is_from(function, "torch."):
                reads_entries.add(prefix)
        for function in before + after:
            if not torch_private.is_from(function, _TRANSPARENT):
                checks_keys.add(prefix)
    return CustomLoading(frozenset(checks_keys), frozenset(reads_entries))


def overrides(module: nn.Module, method: str) -> bool:
    """Whether the module's class, or the instance itself, replaces this method of `nn.Module`."""
    return getattr(type(module), method) is not getattr(nn.Module, method) or method in vars(module)


def outermost_prefix(name: Any, prefixes: Container[str]) -> str | None:
    """The shortest of the prefixes that the key of a state dict lies below, if there is one."""
    text, end = str(name), 0
    while text[:end] not in prefixes:
        if not (end := text.find(".", end) + 1):
            return None
    return text[:end]


def is_below(name: Any, prefixes: Container[str]) -> bool:
    return outermost_prefix(name, prefixes) is not None
