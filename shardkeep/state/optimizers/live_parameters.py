"""Finds the memory of the tensors that this process trains."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from shardkeep.state import shards
from shardkeep.state.live import OptimizerNode


def addresses() -> set[int]:
    """Where the parameters of all live optimizers lie, or this rank's shards of them.

    It searches the whole heap, which takes about a tenth of a second.
    """
    # Every object refers to its class, so the referrers of the classes include their instances.
    referrers = gc.get_referrers(*_with_subclasses(Optimizer))
    found = set()
    for optimizer in (it for it in referrers if issubclass(type(it), Optimizer)):
        for group in vars(optimizer).get("param_groups", ()):
            for parameter in group["params"]:
                with contextlib.suppress(RuntimeError, ValueError):  # It has no memory of its own.
                    found.add(shards.local_part(parameter).data_ptr())
    return found - {0}


def optimizer_addresses(optimizers: Iterable[OptimizerNode]) -> set[int]:
    """Where these optimizers' parameters and state lie, or this rank's shards of them."""
    tensors: list[Any] = []
    for stage in (stage for optim in optimizers for stage in optim.stages):
        for group in stage.inner.param_groups:
            tensors += group["params"]
        for held in stage.numbered["state"].values():
            tensors += held.values() if isinstance(held, dict) else ()
    parts = map(shards.local_part, tensors)
    return {
        it.data_ptr()
        for it in parts
        if type(it) in shards.PLAIN_TENSORS and it.layout is torch.strided
    } - {0}


def _with_subclasses(kind: type[Optimizer]) -> Iterator[type[Optimizer]]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _with_subclasses(subclass)
