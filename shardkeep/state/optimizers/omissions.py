"""Warns of an optimizer's parameters and state that a checkpoint will lack."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from shardkeep.errors import some
from shardkeep.state.live import ContainerNode, OptimizerNode, StageOptimizer, is_plain
from shardkeep.state.optimizers import discovery
from shardkeep.state.pending_tensors import Location, Modules


def of(
    optim: OptimizerNode, where: str, modules: Modules, locations: Sequence[Location]
) -> Iterator[str]:
    """The warnings for the optimizer at the path `where`. `locations` has every tensor's."""
    # A state with no model at all is meant to hold the optimizer alone.
    if optim.unnamed and (modules or any(named.names for *_, named in discovery.positions(optim))):
        listed = some(f"number {at} of shape {shape}" for at, shape in optim.unnamed)
        yield (
            f"{where} steps parameters that are nowhere else in the state, so their values are "
            f"neither saved nor restored: {listed}. Add them to it."
        )
    if any(state.left_out for _, state in modules) and (
        names := _frozen(optim, modules, locations)
    ):
        yield (
            f"{where} has state for {some(names)}, which Trainable leaves out as requiring no "
            "gradient. If training has changed them, save the whole model."
        )


def of_wrapped(
    optim: OptimizerNode,
    where: str,
    stages: Sequence[StageOptimizer],
    locations: Sequence[Location],
) -> Iterator[str]:
    """The warnings for optimizers inside this one whose state is not stored.

    `stages` are those of the whole state. A state dict with keys of its own is trusted, since it
    may hold the inner state in any form.
    """
    wrapped = [
        inner
        for stage in optim.stages
        if stage.numbered.keys() == {"state", "param_groups"}
        for inner in discovery.optimizers_in(stage.inner)
        if all(inner is not it.inner for it in stages)
    ]
    if not wrapped:
        return
    stored = _tensor_ids(entry for it in stages for entry in it.numbered["state"].values())
    stored.update(id(tensor) for *_, tensor in locations)
    for inner in wrapped:
        held = _tensor_ids(getattr(inner, "state", {}).values())
        if held and stored.isdisjoint(held):
            yield (
                f"{where} wraps an optimizer of the class {type(inner).__name__}, whose state its "
                "`state_dict` leaves out, so that is neither saved nor restored. Add the inner "
                "optimizer to the state."
            )


def _tensor_ids(entries: Iterable[Any]) -> set[int]:
    values = (value for entry in entries if isinstance(entry, dict) for value in entry.values())
    return {id(value) for value in values if isinstance(value, torch.Tensor)}


def _frozen(optim: OptimizerNode, modules: Modules, locations: Sequence[Location]) -> list[str]:
    left = {"/".join(map(str, (*path, name))) for path, it in modules for name in it.left_out}
    state = optim.by_name.children["state"] if optim.by_name else None
    assert isinstance(state, ContainerNode)
    stepped = [
        named.names
        for *_, named in discovery.positions(optim)
        if named.names and named.names[0] in left
        if (entry := state.children.get(named.names[0])) and not is_plain(entry)
    ]
    stored = {"/".join(map(str, (*path, key))) for path, key, _ in locations} if stepped else set()
    return [names[0] for names in stepped if stored.isdisjoint(names)]
