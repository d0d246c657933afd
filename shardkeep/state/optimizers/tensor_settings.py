"""Restores in place the settings of a parameter group that are tensors, such as a learning rate.

Stock torch puts copies in their places. The script, another group or a captured CUDA graph may hold
such a tensor, and changing it would then no longer affect the optimizer.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch


@contextlib.contextmanager
def kept(optimizers: Sequence[Any]) -> Iterator[None]:
    """After the block, put each such tensor back, with the value of its replacement.

    The replacements stay if they have another dtype or shape, or differ from each other.
    """
    before = _tensors(optimizers)
    yield
    after = _tensors(optimizers)
    places: dict[torch.Tensor, list[tuple[int, int, str]]] = defaultdict(list)
    for place in before.keys() & after.keys():
        places[before[place]].append(place)
    for original, own in places.items():
        first, *others = news = [after[place] for place in own]
        if all(_is_like(original, it) for it in news) and all(map(first.equal, others)):
            original.detach().copy_(first.detach())
            for number, group, key in own:
                optimizers[number].param_groups[group][key] = original


def _tensors(optimizers: Sequence[Any]) -> dict[tuple[int, int, str], torch.Tensor]:
    return {
        (number, group, key): value
        for number, optimizer in enumerate(optimizers)
        for group, settings in enumerate(optimizer.param_groups)
        for key, value in settings.items()
        if type(value) is torch.Tensor and value.layout is torch.strided and value.is_contiguous()
    }


def _is_like(one: torch.Tensor, other: torch.Tensor) -> bool:
    return (one.dtype, one.shape, one.device) == (other.dtype, other.shape, other.device)
