"""How a live tensor subclass is laid out in the tree, when it is whole and when it is sharded."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from shardkeep.common.placeholders import Tagged
from shardkeep.common.schema import DIFFERS, SHARDED, SHARDED_SUBCLASS, SUBCLASS
from shardkeep.common.torch_private import is_dtensor
from shardkeep.state.problems import Refusal
from shardkeep.state.shards import ShardFinder
from shardkeep.state.subclasses import resharding
from shardkeep.state.subclasses.flatten import flatten, local, name_of, only_part, resized
from shardkeep.state.values import containers
from shardkeep.state.values.containers import Classes

BOXES_KEY, CONTENT_KEY = "place", "piece"
"""The children of a stored `pieces` container: a shard's boxes, and its flattened subclass."""


class SubclassLayout:
    """Describes the subclasses of one state. Many are alike, so how each is sliced is cached."""

    def __init__(self, shard_finder: ShardFinder) -> None:
        self._shard_finder = shard_finder
        self._axes: dict[Hashable, resharding.Axes | None] = {}

    def describe(self, tensor: Any, classes: Classes) -> tuple[Tagged, int]:
        """The container that is stored in the tensor's place, and that container's flags."""
        parts = flatten(local(tensor), classes)
        if not is_dtensor(tensor):
            return parts, 0
        shape = tuple(tensor.shape)
        if name := only_part(parts):
            shard = self._shard_finder.of_dtensor(tensor, parts[name])
            return resized(parts, shape, {name: shard}), 0
        if parts.tag != SUBCLASS:
            raise Refusal(f"a DTensor of a {parts.tag} tensor", "Store a dense copy.")
        held = self._shard_finder.boxes_of(tensor)
        if len(held) == 1 and held[0].size == shape:
            return parts, 0
        dim = resharding.sharded_dimension(held, shape) if len(held) == 1 else None
        key = parts.detail, dim, repr([getattr(it, "shape", it) for it in parts.values()])
        if key not in self._axes:
            self._axes[key] = None if dim is None else resharding.axes_of(local(tensor), dim)
        location = tuple(map(tuple, held)), self._axes[key]
        children = {BOXES_KEY: location, CONTENT_KEY: parts}
        return Tagged(SHARDED_SUBCLASS, (name_of(tensor.dtype), shape), children), SHARDED | DIFFERS


def require_known(needed: Classes, known: Classes) -> None:
    """Refuse optimizer state whose classes a restore could not find.

    A fresh optimizer has no state yet, so they must be elsewhere in the state, or registered.
    """
    lacking = [name for name, kinds in needed.items() if kinds and name not in known]
    if lacking := lacking and [name for name in lacking if name not in containers.safe_classes()]:
        raise Refusal(
            f"a tensor that needs the class {lacking[0]}, of which a fresh optimizer has none",
            f"Call `torch.serialization.add_safe_globals([{', '.join(lacking)}])` first.",
        )
