"""Keeps an optimizer connected to whatever holds its groups, its state or a tensor in a group.

Stock `load_state_dict` replaces them with copies. A wrapper such as Lookahead shares the groups and
perhaps the state, and a script may hold a learning rate that is a tensor.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from shardkeep.state.optimizers import discovery


@contextlib.contextmanager
def kept(optimizers: Sequence[Any]) -> Iterator[None]:
    """After the block, which loads these optimizers, restore what they shared before it."""
    with _tensors_kept(optimizers), _groups_kept(optimizers), _state_kept(optimizers):
        yield


@contextlib.contextmanager
def _groups_kept(optimizers: Sequence[Any]) -> Iterator[None]:
    """Fill each replaced list with the new groups, since a wrapper that holds it may be unknown.

    Optimizers that shared a list share their groups again: those of the first that has new ones.
    """
    before = [optimizer.param_groups for optimizer in optimizers]
    yield
    successors: dict[int, list[dict[str, Any]]] = {}
    for optimizer, old in zip(optimizers, before, strict=True):
        if (new := optimizer.param_groups) is not old and type(old) is type(new) is list:
            old[:] = new[:] = successors.setdefault(id(old), new)


@contextlib.contextmanager
def _state_kept(optimizers: Sequence[Any]) -> Iterator[None]:
    """Give a wrapper's new state to the optimizers inside it that shared the old one."""
    sharing = [
        (outer, inner, outer.state)
        for outer in optimizers
        for inner in discovery.optimizers_in(outer)
        if "state" in vars(outer) and vars(inner).get("state") is outer.state
    ]
    yield
    for outer, inner, old in sharing:
        if outer.state is not old:
            inner.state = outer.state


@contextlib.contextmanager
def _tensors_kept(optimizers: Sequence[Any]) -> Iterator[None]:
    """Put each replaced tensor back, with the value of its replacement.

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
