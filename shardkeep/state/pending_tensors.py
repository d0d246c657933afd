"""The tensors that a capture has found. They enter the tensor table only after the walk."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from shardkeep.common import torch_private
from shardkeep.common.schema import PARAMETER
from shardkeep.errors import some
from shardkeep.state.live import TensorNode
from shardkeep.state.modules import ModuleState
from shardkeep.state.problems import Refusal
from shardkeep.state.shards import PLAIN_TENSORS, LocalShard
from shardkeep.state.tensor_table import TensorTable

Path = tuple[Any, ...]
Modules = Sequence[tuple[Path, ModuleState]]
"""Each module of a state, with its path."""
Location = tuple[Path, Any, Any]
"""The path of a tensor's container, its key there, and the live object."""


class PendingTensors:
    """Parallel lists, indexed by each tensor's number in the table."""

    def __init__(self, table: TensorTable) -> None:
        self._table = table
        self.nodes: list[TensorNode] = []
        self.locations: list[Location] = []
        self.memories: list[Any] = []
        """The tensor or local shard that each row of the table is made from."""

    def add(self, location: Location, memory: Any, flags: int) -> TensorNode:
        _, _, value = location
        self.nodes.append(TensorNode(value, len(self.nodes), flags))
        self.locations.append(location)
        self.memories.append(memory)
        return self.nodes[-1]

    def set_shard(self, live: TensorNode, shard: LocalShard) -> None:
        """Record that an optimizer's state tensor is a shard of a larger tensor."""
        self.memories[live.number] = shard

    def replace_unsharded(self, modules: Modules) -> None:
        """Replace FSDP2's temporary unsharded parameters with the sharded ones.

        Between a forward and a backward pass, a module's attributes are those temporary copies.
        """
        module_paths = {path for path, _ in modules}
        outside_modules = [
            number
            for number, (path, _, value) in enumerate(self.locations)
            if type(value) in PLAIN_TENSORS and path not in module_paths
        ]
        copies = torch_private.unsharded_copies() if outside_modules else {}
        for number in outside_modules if copies else ():
            path, key, tensor = self.locations[number]
            if tensor.layout is torch.strided and torch_private.storage_id(tensor) in copies:
                whole, sharded, module = copies[torch_private.storage_id(tensor)]
                if (tensor.shape, tensor.stride()) != (whole.shape, whole.stride()):
                    refusal = Refusal(
                        "a view of a temporary FSDP2 copy", "Use shardkeep.Trainable."
                    )
                    refusal.keys += reversed((*path, key))
                    raise refusal
                if self._table.restoring:
                    module.reshard()
                self.memories[number], self.locations[number] = sharded, (path, key, sharded)
                self.nodes[number].flags |= PARAMETER

    def extend_table(self, modules: Modules) -> None:
        """Add to the table the tensors that it does not have yet."""
        try:
            self._table.extend(self.memories[len(self._table) :])
        except Refusal as refusal:
            above, key, _ = self.locations[len(self._table)]
            refusal.keys += reversed((*above, key))
            around = (state for path, state in modules if above[: len(path)] == path)
            if unsaved := [name for state in around for name in state.unsaved_on_meta()]:
                refusal.remedy += (
                    f" Then compute {some(unsaved)} again: no checkpoint holds a non-persistent "
                    "buffer, and `to_empty` leaves garbage in it."
                )
            raise
