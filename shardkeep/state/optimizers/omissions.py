"""Warns of parameters that an optimizer trains, and that a checkpoint of the state will lack."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from shardkeep.errors import some
from shardkeep.state.live import ContainerNode, OptimizerNode, is_plain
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
