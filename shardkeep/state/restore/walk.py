"""Walks the live and the saved tree side by side, and decides how each place is restored.

There are three ways. The caller's own containers and a module's tensors are *pinned*: they keep
their identity, and keys and shapes must fit. An object's state dict is *loose*: it is rebuilt as
it was saved, with the live one as a guide to layouts. A plain value is built loose, and then
*refilled* into the live object.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from shardkeep.common.schema import (
    CONTAINER,
    NUMPY,
    ORDER,
    PARAMETER,
    TENSOR,
    Key,
    join_path,
    order_flags,
)
from shardkeep.common.tensor_bytes import DTYPE_NAMES
from shardkeep.common.torch_private import EXTRA_STATE, loads_as_stock
from shardkeep.state.capture import Captured
from shardkeep.state.live import (
    ContainerNode,
    Node,
    ObjectNode,
    OptimizerNode,
    PerRankNode,
    TensorNode,
    ValueNode,
    is_data,
    is_plain,
    is_state_dict,
)
from shardkeep.state.markers import RNG, PerRank, Sharded, Stages
from shardkeep.state.modules import ModuleState
from shardkeep.state.optimizers import saved
from shardkeep.state.restore import dcp_losses, keys
from shardkeep.state.restore.changes import Changes
from shardkeep.state.restore.module_loading import ModuleLoader
from shardkeep.state.restore.modules import ModulePlanner
from shardkeep.state.restore.named_optimizers import converted
from shardkeep.state.restore.optimizers import OptimizerMatch, settings_of_another_kind
from shardkeep.state.restore.rebuild import Rebuilder
from shardkeep.state.restore.schedulers import Schedulers
from shardkeep.state.restore.value_updates import ValueUpdater
from shardkeep.state.shards import LocalShard
from shardkeep.state.subclasses.flatten import local
from shardkeep.state.subclasses.saved import shape_at
from shardkeep.state.values import containers
from shardkeep.state.values.decoding import REFUSED


class Scope(NamedTuple):
    """What encloses the place that is being matched."""

    modules: tuple[ModuleState, ...] = ()
    """The module whose state dict it is in; or each stage."""
    in_per_rank: bool = False
    """Whether it is inside a `PerRank`."""
    in_value: bool = False
    """Whether it is inside a plain value that will be refilled."""
    is_stock: bool = False
    """Whether it is the state of an optimizer that runs none of the user's code as it loads."""


class Matcher:
    """Each method returns what belongs in the live object's place: nearly always that object."""

    def __init__(
        self, live: Captured, rebuilder: Rebuilder, changes: Changes, rank: int, world_size: int
    ) -> None:
        self._table = live.columns
        self._modules = ModulePlanner(live, rebuilder)
        self._rebuilder = rebuilder
        self._tree = rebuilder.tree
        self._mismatches = rebuilder.mismatches
        self._targets = rebuilder.targets
        self._changes = changes
        self._updater = ValueUpdater(changes, rebuilder.newer, rebuilder.unshared_arrays)
        self._rank, self._world_size = rank, world_size
        # What is put off until the whole tree has been seen.
        self._optimizers: dict[tuple[int, ...], OptimizerMatch] = {}
        self._schedulers = Schedulers(rebuilder)
        self._fresh_parameters = 0
        """How many parameters have been given a fresh tensor so far."""
        self._absent: list[tuple[str, Node]] = []
        self.undecided: list[tuple[dict[Any, Any], Key, int]] = []
        """Items of an object's state that it has no key for, and that may be another rank's."""

    def run(self, root: Node) -> list[OptimizerMatch]:
        """Match the whole state, and return what became of its optimizers."""
        root, entries = keys.of_top(root, self._tree, self._rebuilder.decoder)
        self._tree.fetch([0] if entries is None else entries.values())
        if entries is None:
            self._restore_in_place(root, 0, Scope())
        else:
            assert isinstance(root, ContainerNode)
            for key, index in entries.items():  # An optimizer must know of renamed parameters.
                if isinstance(child := root.children[key], ObjectNode) and child.modules:
                    self._modules.plan(child, index)
            self._container_in_place(root, 0, entries, Scope())
            self._modules.note_unmatched_modules(root, entries)
        loose = functools.partial(self._rebuild, scope=Scope())
        self._schedulers.match(self._optimizers, loose, self._changes)
        self._mismatches.missing.extend(
            path for path, live in self._absent if self._is_missing(live)
        )
        return list(self._optimizers.values())

    def _is_missing(self, live: Node) -> bool:
        """Whether this rank should report a place that the checkpoint lacks."""
        if not isinstance(live, TensorNode):
            return not (self._tree.lost_keys and dcp_losses.has_no_leaf(live))
        shard = self._table.piece(live.number)
        if shard.sharded and not shard.views:
            return False  # The ranks that have some of it report it.
        return self._targets.is_free(shard)  # Otherwise it is tied to a tensor that is filled.

    def _mismatch(self, live: Node, index: int, here: str) -> Any:
        entry = self._tree.entries[index]
        there = ("is a container", "is a plain value", "is a tensor")[entry.kind]
        if entry.type == REFUSED:
            there = "is an object that only running the pickle could rebuild"
        elif self._tree.is_composite(index):
            there = "is a tensor"
        self._mismatches.mismatched[self._tree.path(index)] = (there, here)
        return live.value

    def _restore_in_place(self, live: Node, index: int, scope: Scope) -> Any:
        if not self._rebuilder.take(index):
            return live.value
        entry = self._tree.entries[index]
        if isinstance(live, PerRankNode):
            return self._per_rank(live, index, scope, self._restore_in_place)
        if isinstance(live, ObjectNode):
            return self._stateful(live, index, scope)
        if isinstance(live, TensorNode) and not live.flags & NUMPY:
            return self._in_place(live, index, scope)
        if (
            isinstance(live, ContainerNode)
            and not is_plain(live)
            and entry.type != containers.OPTIMIZER
        ):
            if entry.kind != CONTAINER or self._tree.is_composite(index):
                return self._mismatch(live, index, "holds tensors")
            entries = self._with_live_key_types(self._tree.children(index), live)
            if containers.METADATA not in live.children:
                entries.pop(containers.METADATA, None)
            return self._container_in_place(live, index, entries, scope)
        new = self._rebuild(live, index, scope._replace(in_value=True))
        return self._updater.update(live.value, new)

    def _with_live_key_types(self, entries: keys.Keys, live: ContainerNode) -> keys.Keys:
        return keys.with_live_key_types(entries, live, self._tree, self._rebuilder.decoder)

    def _per_rank(
        self, live: PerRankNode, index: int, scope: Scope, visit: Callable[[Node, int, Scope], Any]
    ) -> Any:
        held = live.inner
        like = held.inner.value if isinstance(held, ObjectNode) else held.value
        if count := 0 if scope.in_per_rank else self._tree.by_rank(index, like):
            if count != self._world_size:
                self._rebuilder.warnings.left[self._tree.path(index)] = count
                return live.value
            index = self._tree.pick(index, self._rank)
        new = visit(live.inner, index, scope._replace(in_per_rank=True))
        if isinstance(live.value, PerRank):
            self._changes.add(setattr, live.value, "value", new)
        return live.value

    def _container_in_place(
        self, live: ContainerNode, index: int, entries: keys.Keys, scope: Scope
    ) -> Any:
        replaced = self._children_in_place(live.children, index, entries, scope)
        if replaced and isinstance(live.value, tuple):
            items = (replaced.get(key, child.value) for key, child in live.children.items())
            return tuple.__new__(type(live.value), items)
        if replaced and live.tag == "deque":  # Finding one item of a deque takes a walk along it.
            whole = [replaced.get(key, child.value) for key, child in live.children.items()]
            self._changes.add(containers.replace_content, live.value, whole)
            return live.value
        replaced.pop(containers.METADATA, None)
        for key, new in replaced.items():
            self._changes.add(containers.put, live.value, self._rebuilder.decoder.key(key), new)
        return live.value

    def _children_in_place(
        self,
        children: dict[Key, Node],
        index: int,
        entries: keys.Keys,
        scope: Scope,
        *,
        of_module: bool = False,
    ) -> dict[Key, Any]:
        """Match each live child, and return those items that get another object."""
        replaced = {}
        add_to_bulk, taken = self._targets.bulk.add, self._mismatches.taken
        for key, child in children.items():
            at = entries.get(key)
            if at is None:
                path = join_path([self._tree.path(index), key] if index else [key])
                self._absent.append((path, child))
                continue
            # What is no tensor, as the lists of a metric, the module takes with its own code.
            is_rebuilt = of_module and (
                type(child) is ContainerNode or str(key).endswith(EXTRA_STATE)
            )
            if type(child) is TensorNode and not is_rebuilt and add_to_bulk(child, at):
                taken.add(at)
                continue
            new = (self._rebuild if is_rebuilt else self._restore_in_place)(child, at, scope)
            if new is not child.value:
                replaced[key] = new
        self._mismatches.passed_over.update(
            entries[key] for key in entries.keys() - children.keys()
        )
        return replaced

    def _in_place(self, live: TensorNode, index: int, scope: Scope) -> Any:
        entry = self._tree.entries[index]
        if entry.kind != TENSOR and not self._tree.is_composite(index):
            return self._mismatch(live, index, "is a tensor")
        if is_lazy(live.value):
            if not scope.modules:
                return self._mismatch(live, index, "is a lazy parameter outside its module")
            return self._rebuilder.value(index)  # The module's own hook gives it that shape.
        if live.parts or self._tree.is_composite(index):
            return self._subclass(live, index, scope)
        if self._targets.bulk.add(live, index):
            return live.value
        shard = self._table.piece(live.number)
        if self._rebuilder.is_per_rank(index):
            shard = self._rebuilder.piece(live.value, index)
        if entry.detail != shard.shape:
            # `load_state_dict` fills a tensor with no dimensions from one of shape (1,) too.
            is_loaded = any(entry.key in module.raw_names for module in scope.modules)
            if is_loaded and (entry.detail, shard.shape, shard.sharded) == ((1,), (), False):
                return self._targets.fresh(index, live.value.device)
            shapes = (f"has shape {entry.detail}", str(shard.shape))
            self._mismatches.mismatched[self._tree.path(index)] = shapes
        elif shard.is_fillable():
            self._targets.fill(shard, index, is_parameter=bool(live.flags & PARAMETER))
        elif shard.sharded or scope.modules:
            return self._mismatch(live, index, "is expanded, and so cannot be filled,")
        else:
            return self._targets.fresh(index, shard.views[0].device)
        return live.value

    def _subclass(self, live: TensorNode, index: int, scope: Scope) -> Any:
        tensor = live.value.local if isinstance(live.value, Sharded) else live.value
        if not isinstance(live.value, torch.Tensor) and not self._rebuilder.is_per_rank(index):
            return self._mismatch(live, index, "is sharded outside DTensor, and no subclass,")
        tensor = local(tensor) if self._rebuilder.is_per_rank(index) else tensor
        subclasses = self._rebuilder.subclasses
        new, changes = subclasses.in_place(tensor, index, in_module=bool(scope.modules))
        for change in changes:
            self._changes.add(change)
        return live.value if new is tensor else new

    def _stateful(self, live: ObjectNode, index: int, scope: Scope) -> Any:
        entry, before = self._tree.entries[index], len(self._mismatches.mismatched)
        if live.schedules and entry.kind == CONTAINER:
            self._schedulers.waiting.append((live, index))
            return live.value
        if live.modules:
            if entry.kind != CONTAINER or self._tree.is_composite(index):
                return self._mismatch(live, index, "is a module")
            self._module(live, index, scope._replace(modules=live.modules))
            return live.value
        if entry.type in ("none", "scalar") and isinstance(live.inner.value, dict):
            is_optimizer = isinstance(live.inner, OptimizerNode)
            what = "an optimizer" if is_optimizer else "an object with a state dict"
            return self._mismatch(live, index, f"is {what}")
        if not isinstance(live.value, RNG | torch.optim.Optimizer | Stages):
            self._schedulers.may_be_hidden = True
        fresh_parameters = self._fresh_parameters
        state = self._rebuild(live.inner, index, scope._replace(is_stock=_is_stock_optimizer(live)))
        if len(self._mismatches.mismatched) > before and state is live.inner.value:
            return live.value
        owners = [live.value] if self._fresh_parameters > fresh_parameters else []
        self._changes.load(live, state, self._tree.path(index), parameter_owners=owners)
        return live.value

    def _module(self, live: ObjectNode, index: int, scope: Scope) -> None:
        state_dict, entry = live.inner, self._tree.entries[index]
        assert isinstance(state_dict, ContainerNode)
        plan, fresh_parameters = self._modules.plan(live, index), self._fresh_parameters
        children, entries = state_dict.children, plan.entries
        if self._world_size > 1:  # Another rank's custom loading code must not be given these.
            self._mismatches.guided.update(entries[key] for key in children if key in entries)
        if delegated := plan.fresh | plan.absent | plan.extra.keys():
            children = {key: it for key, it in children.items() if key not in delegated}
            entries = {key: at for key, at in entries.items() if key not in delegated}
        replaced = self._children_in_place(children, index, entries, scope, of_module=True)
        items = []
        for key, child in state_dict.children.items():
            if key in plan.fresh:
                items.append((key, self._fresh_entry(key, child, plan.entries[key], scope)))
            elif key not in plan.absent:
                items.append((key, replaced.get(key, child.value)))
        undecided = plan.extra if self._world_size > 1 else {}
        for key, at in plan.extra.items():
            items.append((key, None if key in undecided else self._rebuilder.value(at)))
        if (metadata := self._tree.child(index, containers.METADATA)) is not None:
            items.append((containers.METADATA, self._rebuilder.value(metadata)))
        versions = entry.detail if entry.type == "OrderedDict" else ()
        state = containers.plain(
            "OrderedDict", keys.other_versions(versions, state_dict.detail), items
        )
        self.undecided += [(state, key, at) for key, at in undecided.items()]
        path, report = self._tree.path(index), self._rebuilder.report
        has_versions = bool(versions) or metadata is not None
        loader = ModuleLoader(
            live.modules, f"{path}/" * bool(index), report, has_versions=has_versions
        )
        may_assign = self._fresh_parameters > fresh_parameters or any(
            module.custom_loading.reads_entries for module in live.modules
        )
        owners = [module.module for module in live.modules] if may_assign else []
        self._changes.load(live, state, path, function=loader.load, parameter_owners=owners)

    def _fresh_entry(self, key: Key, live: Node, index: int, scope: Scope) -> Any:
        """A new value for an entry of a module's state dict, whatever its saved shape is."""
        is_tensor = self._tree.entries[index].kind == TENSOR or self._tree.is_composite(index)
        is_tensor &= not str(key).endswith(EXTRA_STATE)
        if not (isinstance(live, TensorNode) and is_tensor) or is_lazy(live.value):
            return self._rebuild(live, index, scope)
        if not self._rebuilder.take(index):
            return live.value
        return self._fresh_tensor(live, index, will_be_cast=True)

    def _rebuild(self, live: Node, index: int, scope: Scope, *, of_module: bool = False) -> Any:
        """The saved value. `of_module` says that it is an item of a module's state dict."""
        if not self._rebuilder.take(index):
            return live.value
        entry = self._tree.entries[index]
        if isinstance(live, PerRankNode):
            return self._per_rank(live, index, scope, self._rebuild)
        if isinstance(live, ObjectNode):
            return self._stateful(live, index, scope)
        if isinstance(live, OptimizerNode):
            return self._optimizer(live, index, reuses_state=scope.is_stock)
        is_subclass = self._tree.is_composite(index)
        if isinstance(live, TensorNode) and (entry.kind == TENSOR or is_subclass):
            return self._loose_tensor(live, index, scope, of_module)
        if isinstance(live, TensorNode) and (
            self._table.metadata(live.number).sharded or isinstance(live.value, DTensor)
        ):
            return self._mismatch(live, index, "is a sharded tensor")
        if isinstance(live, ContainerNode) and entry.kind == CONTAINER and not is_subclass:
            visit = functools.partial(self._rebuild, scope=scope)
            if (named := converted(live, index, self._rebuilder, visit)) is not None:
                return named
            if entry.type != containers.OPTIMIZER:
                return self._rebuild_container(live, index, scope)
        new = self._rebuilder.value(index, live.classes if isinstance(live, ValueNode) else None)
        return dcp_losses.like(new, live.value) if self._tree.lost_keys else new

    def _rebuild_container(self, live: ContainerNode, index: int, scope: Scope) -> Any:
        tree = self._tree
        entries, of_other_ranks = keys.of_object(live, tree, index, self._world_size)
        entries = self._with_live_key_types(entries, live)
        self._mismatches.passed_over.update(of_other_ranks)
        items, undecided, of_module = [], [], is_state_dict(live)
        for key, at in entries.items():
            if (child := live.children.get(key)) is not None:
                self._mismatches.guided.update(tree.variants(at))
                items.append((key, self._rebuild(child, at, scope, of_module=of_module)))
            elif self._world_size > 1 and keys.may_be_another_ranks(live, tree, at):
                items.append((key, None))
                undecided.append((key, at))
            else:
                items.append((key, self._rebuilder.value(at)))
        for key, child in live.children.items():
            if key in entries or key == containers.METADATA:
                continue
            if (
                tree.lost_keys
                and isinstance(child, ValueNode | ContainerNode)
                and dcp_losses.has_no_leaf(child)
            ):
                items.append((key, copy.deepcopy(child.value)))
            elif not is_data(child):
                self._absent.append((join_path([tree.path(index), key]), child))
                items.append((key, child.value))
        is_as_live = (
            tree.lost_keys and tree.entries[index].type == "dict" and isinstance(live.value, dict)
        )
        built = self._rebuilder.container(index, items, live.value, live if is_as_live else None)
        self.undecided += [(built, key, at) for key, at in undecided]
        return built

    def _loose_tensor(self, live: TensorNode, index: int, scope: Scope, of_module: bool) -> Any:
        """A fresh tensor, as from `torch.load`. Only a sharded one is filled in place."""
        if self._table.metadata(live.number).sharded or isinstance(live.value, DTensor | Sharded):
            return self._in_place(live, index, scope)
        if scope.in_value and (array := self._reused_array(live, index)) is not None:
            return array
        if is_data(live):
            return self._fresh_tensor(live, index, will_be_cast=of_module)
        if is_lazy(live.value) or shape_at(self._tree, index) != tuple(live.value.shape):
            return self._in_place(live, index, scope)  # This reports the mismatch.
        self._fresh_parameters += 1
        tensor = self._fresh_tensor(live, index, will_be_cast=True)
        if type(tensor) is not torch.Tensor:
            return tensor
        is_trained = live.value.requires_grad and (
            tensor.is_floating_point() or tensor.is_complex()
        )
        if isinstance(live.value, torch.nn.Parameter):
            return torch.nn.Parameter(tensor, is_trained)
        return tensor.detach().requires_grad_(is_trained)

    def _fresh_tensor(self, live: TensorNode, index: int, *, will_be_cast: bool) -> Any:
        """A new tensor on the live one's device, into which it is copied if `will_be_cast`."""
        device = None if live.flags & NUMPY else live.value.device
        # A tensor that the state holds whole is not gathered by accident, so it needs no warning.
        is_whole_here = shape_at(self._tree, index) == tuple(live.value.shape)
        if self._tree.is_composite(index):
            return self._rebuilder.subclass(index, device, is_whole_here=is_whole_here)
        dtype = self._table.piece(live.number).dtype
        if will_be_cast and not live.parts and DTYPE_NAMES[dtype] != self._tree.entries[index].type:
            self._targets.cast(index, dtype)
        return self._rebuilder.tensor(index, device, is_whole_here=is_whole_here)

    def _reused_array(self, live: TensorNode, index: int) -> Any:
        """The live array of a plain value, if the read can go straight into it; or else None."""
        shard = self._table.piece(live.number)
        if shard.views and not self._tree.is_composite(index) and self._fits(live, shard, index):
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

    def _optimizer(self, live: OptimizerNode, index: int, *, reuses_state: bool) -> Any:
        stored = None
        if self._tree.entries[index].kind == CONTAINER:
            stored = saved.read(self._tree, index, self._rebuilder.decoder)
        if stored is None:
            return self._mismatch(live, index, "is an optimizer")
        if foreign := settings_of_another_kind(live, stored):
            self._mismatches.mismatched[self._tree.path(index)] = foreign
            return live.value
        match = OptimizerMatch(self._rebuilder, live, index, stored, reuses_state=reuses_state)
        self._optimizers[tuple(id(stage.optimizer) for stage in live.stages)] = match
        numbered = [match.numbered(stage) for stage in live.stages]
        return numbered if live.value is None else numbered[0]


def _is_stock_optimizer(live: ObjectNode) -> bool:
    """Whether the object is an optimizer, and only torch's code will see the state that it gets."""
    optim = live.inner
    if not isinstance(optim, OptimizerNode):
        return False
    is_itself = optim.value is None or live.value is optim.stages[0].optimizer
    return is_itself and all(loads_as_stock(stage.inner) for stage in optim.stages)
