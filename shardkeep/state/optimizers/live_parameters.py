"""Finds the memory of the parameters that this process trains, without being told of them."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

from torch.optim import Optimizer

from shardkeep.state import shards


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


def _with_subclasses(kind: type[Optimizer]) -> Iterator[type[Optimizer]]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _with_subclasses(subclass)
