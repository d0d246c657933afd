"""Estimates the size of a state's checkpoint before its first save, and calls none of its methods.

The estimate only says how much of the staging pool to get ready, so a wrong one costs time alone.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from shardkeep.state.markers import Trainable, parts_of
from shardkeep.state.optimizers import discovery

_DEPTH = 4
_MOMENTS = 2
"""The tensors that an optimizer with no state yet is expected to add for a parameter, as Adam."""


class Estimate(NamedTuple):
    nbytes: int
    """Of all ranks together, if each has the same tensors or shards of the same DTensors."""
    devices: set[torch.device]


def of(state: Any) -> Estimate:
    counts: dict[int, tuple[torch.Tensor, int]] = {}
    for tensor, count in _tensors(state, _DEPTH):
        if not torch.nn.parameter.is_lazy(tensor) and count > counts.get(id(tensor), (0, 0))[1]:
            counts[id(tensor)] = tensor, count
    nbytes = sum(count * tensor.numel() * tensor.itemsize for tensor, count in counts.values())
    return Estimate(nbytes, {tensor.device for tensor, _ in counts.values()})


def _tensors(value: Any, depth: int) -> Iterator[tuple[torch.Tensor, int]]:
    """The tensors that are in plain sight, each with how many of its size are expected."""
    if isinstance(value, torch.Tensor):
        yield value, 1
    elif isinstance(value, dict):
        for item in dict.values(value) if depth else ():
            yield from _tensors(item, depth - 1)
    elif not isinstance(value, Trainable):  # Its optimizer has the parameters that are saved.
        for part in parts_of(value):
            if isinstance(part, torch.nn.Module):
                yield from ((it, 1) for _, it in torch.nn.Module.named_parameters(part))
            for optimizer in discovery.optimizers_in(part):
                yield from _of_optimizer(optimizer)


def _of_optimizer(optimizer: Any) -> Iterator[tuple[torch.Tensor, int]]:
    held = vars(optimizer).get("state") or {}
    for group in vars(optimizer).get("param_groups", ()):
        to_come = 0 if held else _MOMENTS
        if to_come and isinstance(optimizer, torch.optim.SGD):
            to_come = 1 if group.get("momentum") else 0
        for parameter in group["params"]:
            yield parameter, 1 + to_come * parameter.requires_grad
            yield from _tensors(held.get(parameter), 1)
