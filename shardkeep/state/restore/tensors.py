"""Decides for one live tensor whether it is filled in place or a fresh one is made."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from shardkeep.common.schema import (
    NUMPY,
    ORDER,
    PARAMETER,
    Shape,
    order_flags,
)
from shardkeep.common.tensor_bytes import DTYPE_NAMES
from shardkeep.common.torch_private import is_dtensor
from shardkeep.state import shards
from shardkeep.state.capture import Captured
from shardkeep.state.live import (
    LiveNode,
    TensorNode,
    is_data,
)
from shardkeep.state.markers import Sharded
from shardkeep.state.restore.changes import Changes
from shardkeep.state.restore.rebuild import Rebuilder
from shardkeep.state.restore.scope import Scope
from shardkeep.state.restore.shard_guard import Filled
from shardkeep.state.restore.unused_tensors import Handed, is_dense
from shardkeep.state.shards import LocalShard
from shardkeep.state.subclasses.flatten import local
from shardkeep.state.subclasses.saved import shape_at
from shardkeep.state.tensor_table import TensorTable


def is_sharded(live: LiveNode, table: TensorTable) -> bool:
    """Whether it is a sharded tensor. The table does not say so of one that is a subclass."""
    if not isinstance(live, TensorNode):
        return False
    return (
        is_dtensor(live.value)
        or isinstance(live.value, Sharded)
        or table.metadata(live.number).sharded
    )


class TensorMatcher:
    """Each method plans the read, and returns what belongs in the live tensor's place."""

    def __init__(self, live: Captured, rebuilder: Rebuilder, changes: Changes) -> None:
        self._table = live.table
        self._rebuilder = rebuilder
        self._tree = rebuilder.tree
        self._mismatches = rebuilder.mismatches
        self._targets = rebuilder.targets
        self._changes = changes
        self.fresh_parameters = 0
        """How many fresh tensors `rebuilt` has made that loading code may install as parameters."""
        self.exposed: list[Filled] = []
        """The sharded tensors that loading code will be given, until its call is planned."""
        self.handed: list[Handed] = []
        """The fresh tensors that loading code will be given, until its call is planned."""
        self.grown: set[Hashable] = set()
        """The `LocalShard.memory()` of each live tensor whose leading corner is filled."""
        self._growing_tensors = rebuilder.grow.tensors()
        self._growing_entries = set(map(self._stored_at, rebuilder.grow.entries))

    def _stored_at(self, index: int) -> int:
        tie = self._tree.entries[index].tie
        return index if tie < 0 else tie

    def _grows(self, live: TensorNode, index: int, shape: Shape) -> bool:
        """Whether the live tensor is larger, and `grow=` names it or one that is tied to it."""
        is_named = id(live.value) in self._growing_tensors
        if not (is_named or self._stored_at(index) in self._growing_entries):
            return False
        saved = self._tree.entries[index].detail
        is_dense = not (live.parts or self._tree.is_subclass(index))
        return is_dense and saved != shape and shards.fits_in(saved, shape)

    def expose(self, live: LiveNode, path: str) -> None:
        """If it is a sharded tensor, record that the user's loading code gets its own memory."""
        if isinstance(live, TensorNode) and is_sharded(live, self._table):
            views = [live.value] if live.parts else self._table.local_shard(live.number).views
            self.exposed += ((path, view) for view in views)

    def note_if_data(self, live: TensorNode, index: int, scope: Scope) -> None:
        """Record a tensor that may be cast in training, such as a counter or a buffer.

        The plain state dict of a model or an optimizer does not show what its tensors are.
        """
        entries, at = self._tree.entries, index
        if entries[index].type == DTYPE_NAMES.get(getattr(live.value, "dtype", None)):
            return
        if not is_data(live) or (live.flags | entries[index].flags) & PARAMETER:
            return
        while not scope.modules and (at := entries[at].parent) >= 0:
            if entries[at].type == "OrderedDict" or self._tree.child(at, "param_groups"):
                return
        self._targets.data.add(index)

    def in_place(self, live: TensorNode, index: int, scope: Scope) -> Any:
        """Fill the live tensor, whose shape must fit. A lazy or expanded one is replaced."""
        entry = self._tree.entries[index]
        if not self._tree.is_tensor(index):
            return self._rebuilder.mismatch(live, index, "is a tensor")
        if is_lazy(live.value):
            if not scope.modules:
                return self._rebuilder.mismatch(
                    live, index, "is a lazy parameter outside its module"
                )
            return self._rebuilder.value(index)  # The module's own hook gives it that shape.
        if live.parts or self._tree.is_subclass(index):
            return self._subclass(live, index, scope)
        if self._targets.bulk.add(live, index):
            return live.value
        self.note_if_data(live, index, scope)
        shard = self._table.local_shard(live.number)
        if self._rebuilder.is_per_rank(index):
            shard = self._rebuilder.local_shard(live.value, index)
        if self._grows(live, index, shard.shape) and shard.is_fillable():
            self.grown.add(shard.memory())
            shard = shards.leading_corner(shard, entry.detail)
        if entry.detail != shard.shape:
            # `load_state_dict` fills a tensor with no dimensions from one of shape (1,) too.
            is_loaded = any(entry.key in module.raw_names for module in scope.modules)
            if is_loaded and (entry.detail, shard.shape, shard.sharded) == ((1,), (), False):
                return self._targets.fresh(index, live.value.device)
            self._mismatches.add_shapes(self._tree.path(index), entry.detail, shard.shape)
        elif shard.is_fillable():
            self._targets.fill(shard, index, is_parameter=bool(live.flags & PARAMETER))
        elif shard.sharded or scope.modules:
            return self._rebuilder.mismatch(live, index, "is expanded, and so cannot be filled,")
        else:
            return self._targets.fresh(index, shard.views[0].device)
        return live.value

    def _subclass(self, live: TensorNode, index: int, scope: Scope) -> Any:
        tensor = live.value.local if isinstance(live.value, Sharded) else live.value
        if not isinstance(live.value, torch.Tensor) and not self._rebuilder.is_per_rank(index):
            return self._rebuilder.mismatch(
                live, index, "is sharded outside DTensor, and no subclass,"
            )
        tensor = local(tensor) if self._rebuilder.is_per_rank(index) else tensor
        subclasses = self._rebuilder.subclasses
        new, changes = subclasses.in_place(tensor, index, in_module=bool(scope.modules))
        for change in changes:
            self._changes.add(change)
        return live.value if new is tensor else new

    def rebuilt(self, live: TensorNode, index: int, scope: Scope, *, of_module: bool) -> Any:
        """A fresh tensor, as from `torch.load`. Only a sharded one is filled in place."""
        if is_sharded(live, self._table):
            self.expose(live, self._tree.path(index))
            return self.in_place(live, index, scope)
        if scope.in_value and (array := self._reused_array(live, index)) is not None:
            return array
        if is_data(live):
            self.fresh_parameters += of_module  # A state dict has its parameters detached.
            return self._hand(self.fresh(live, index, will_be_cast=of_module), live, index)
        if is_lazy(live.value) or not (
            shape_at(self._tree, index) == tuple(live.value.shape)
            or self._grows(live, index, tuple(live.value.shape))
        ):
            return self.in_place(live, index, scope)  # This reports the mismatch.
        self.fresh_parameters += 1
        tensor = self.fresh(live, index, will_be_cast=True)
        if type(tensor) is not torch.Tensor:
            return tensor
        is_trained = live.value.requires_grad and (
            tensor.is_floating_point() or tensor.is_complex()
        )
        if isinstance(live.value, torch.nn.Parameter):
            return self._hand(torch.nn.Parameter(tensor, is_trained), live, index)
        return self._hand(tensor.detach().requires_grad_(is_trained), live, index)

    def _hand(self, fresh: Any, live: TensorNode, index: int) -> Any:
        if is_dense(fresh) and is_dense(live.value):
            self.handed.append(Handed(index, fresh, live.value))
        return fresh

    def fresh(self, live: TensorNode, index: int, *, will_be_cast: bool) -> Any:
        """A new tensor on the live one's device, into which it is copied if `will_be_cast`."""
        if self._grows(live, index, tuple(live.value.shape)):
            return self._grown_copy(live, index)
        device = None if live.flags & NUMPY else live.value.device
        # A tensor that the state holds whole is not gathered by accident, so it needs no warning.
        is_whole_here = shape_at(self._tree, index) == tuple(live.value.shape)
        if self._tree.is_subclass(index):
            return self._rebuilder.subclass(index, device, is_whole_here=is_whole_here)
        if will_be_cast and not live.parts:
            dtype = self._table.local_shard(live.number).dtype
            self._targets.note_cast(index, self._tree.entries[index].type, dtype)
        return self._rebuilder.tensor(index, device, is_whole_here=is_whole_here)

    def _grown_copy(self, live: TensorNode, index: int) -> Any:
        """A copy of the live tensor, whose leading corner will be filled."""
        tensor = torch.as_tensor(live.value, device="cpu") if live.flags & NUMPY else live.value
        tensor = tensor.detach().clone()
        corner = shards.leading_corner(shards.whole(tensor), self._tree.entries[index].detail)
        self._targets.fill(corner, index)
        return tensor.numpy() if live.flags & NUMPY else tensor

    def _reused_array(self, live: TensorNode, index: int) -> Any:
        """The live array of a plain value, if the read can go straight into it; or else None."""
        shard = self._table.local_shard(live.number)
        if shard.views and not self._tree.is_subclass(index) and self._fits(live, shard, index):
            if self._targets.will_hold(shard, index):
                return live.value
            if self._targets.can_overwrite(shard):
                self._targets.reuse(shard, index, live.value)
                return live.value
        return self._targets.reused(index)

    def _fits(self, live: TensorNode, shard: LocalShard, index: int) -> bool:
        """Whether the live object, once filled, would be just like the saved one."""
        entry, is_array = self._tree.entries[index], live.flags & NUMPY
        # An array that torch could not view was copied, and filling the copy is of no use.
        if is_array and live.value.ctypes.data != shard.views[0].data_ptr():
            return False
        order = order_flags(self._table.metadata(live.number).order)
        here = DTYPE_NAMES[shard.dtype], shard.shape, is_array | order
        return here == (entry.type, entry.detail, entry.flags & (NUMPY | ORDER))
