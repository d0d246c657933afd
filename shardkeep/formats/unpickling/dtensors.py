"""Reads which part of a DTensor a rank has pickled."""

from __future__ import annotations

from typing import Any, NamedTuple

from shardkeep.common.placeholders import Refused, StoredTensor
from shardkeep.common.schema import Shape
from shardkeep.formats import limits
from shardkeep.formats.limits import Budget
from shardkeep.formats.unpickling.pickled import require

NAME = "a DTensor"
"""How `Contents.simplified` shows that a file has any."""


class Cut(NamedTuple):
    """How one dimension of a device mesh shards a tensor."""

    dim: int
    split_factor: int
    coordinate: int
    """The rank's position along that dimension of the mesh."""


class DTensorShard(NamedTuple):
    local: StoredTensor
    shape: Shape
    """That of the whole tensor."""
    cuts: tuple[Cut, ...] | None
    """None if the rank is outside the mesh."""
    world_size: int
    """The job had at least this many ranks."""


def convert(local: Any, shape: Shape, spec: Any, budget: Budget) -> StoredTensor | Refused:
    """The local tensor if it is the whole; otherwise a `Refused`, with a `DTensorShard` if any."""
    if type(local) is not StoredTensor:
        return Refused("a DTensor of a tensor subclass")
    placements, mesh = spec.state["placements"], spec.state["mesh"].state
    budget.spend(limits.STEPS, len(placements))
    for it in placements:
        if it.qualname not in ("Replicate", "Shard", "_StridedShard"):
            return Refused(f"a DTensor with the placement {it.qualname}")
    if local.shape == shape:
        return local
    require(shape)
    for entry in (spec.state.get("shard_order") or ())[: len(shape)]:
        order = budget.counts(entry.args[1])
        if list(order) != sorted(order):
            return Refused("a DTensor that is not sharded in its mesh's order")
    cuts = None
    if (coordinates := mesh["_coordinate_on_dim"]) is not None:
        cuts = tuple(
            Cut(*budget.counts([it.state["dim"] % len(shape), it.state.get("split_factor", 1), at]))
            for it, at in zip(placements, budget.counts(coordinates), strict=True)
            if it.qualname != "Replicate"
        )
        require(all(cut.split_factor for cut in cuts))
    # torch has had two names for the list of the mesh's ranks.
    ranks = mesh.get("_flatten_rank_map") or mesh.get("_flatten_mesh_list") or ()
    return Refused("one rank's shard of a DTensor", DTensorShard(local, shape, cuts, len(ranks)))
