"""What the matcher knows of the nodes above the one that it is at."""

from __future__ import annotations

from typing import NamedTuple

from shardkeep.state.modules import ModuleState


class Scope(NamedTuple):
    """What encloses the node that is being matched."""

    modules: tuple[ModuleState, ...] = ()
    """The module whose state dict it is in, or each of that module's pipeline stages."""
    in_per_rank: bool = False
    """Whether it is inside a `PerRank`."""
    in_value: bool = False
    """Whether it is inside a plain value that will be updated."""
    is_stock: bool = False
    """Whether it is the state of an optimizer that runs none of the user's code as it loads."""
