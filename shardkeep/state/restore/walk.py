"""Walks the live and the saved tree side by side, and decides how each node is restored.

There are three ways:

- *In place.* The caller's containers and a plain module's tensors keep their identity, so keys and
  shapes must fit.
- *Rebuilt.* What the user's loading code is given is built anew, as `torch.load` would build it.
  The live value only says which device it goes to, and which tensors are sharded.
- *Updated.* A plain value is rebuilt, and its content is then copied into the live object.
"""

from __future__ import annotations

import copy
import functools
from typing import Any

from torch.nn.parameter import is_lazy

from shardkeep.common.schema import (
    CONTAINER,
    NUMPY,
    OURS,
    Key,
    join_path,
)
from shardkeep.common.torch_private import EXTRA_STATE, loads_as_stock
from shardkeep.state import handlers
from shardkeep.state.capture import Captured
from shardkeep.state.custom_loading import is_below
from shardkeep.state.live import (
    ContainerNode,
    LiveNode,
    ObjectNode,
    OptimizerNode,
    PerRankNode,
    TensorNode,
    ValueNode,
    is_data,
    is_plain,
    is_state_dict,
)
from shardkeep.state.markers import PerRank
from shardkeep.state.optimizers import saved
from shardkeep.state.restore import keys, parameter_identity, paths, shard_guard, text_keys
from shardkeep.state.restore.changes import Changes
from shardkeep.state.restore.frozen import FrozenMatcher
from shardkeep.state.restore.module_loading import ModuleLoader
from shardkeep.state.restore.modules import ModulePlanner
from shardkeep.state.restore.named_optimizers import converted
from shardkeep.state.restore.optimizers import (
    OptimizerMatch,
    state_tensors,
)
from shardkeep.state.restore.per_rank import Resharder
from shardkeep.state.restore.rebuild import Rebuilder
from shardkeep.state.restore.schedulers import Schedulers
from shardkeep.state.restore.scope import Scope
from shardkeep.state.restore.tensors import TensorMatcher, is_sharded
from shardkeep.state.restore.unused_tensors import Handed, call_watching
from shardkeep.state.restore.value_updates import ValueUpdater
from shardkeep.state.values import containers


class Matcher:
    """Visits the nodes. Each visit returns what belongs in the live object's place.

    That is nearly always the live object itself.
    """

    def __init__(
        self, live: Captured, rebuilder: Rebuilder, changes: Changes, rank: int, world_size: int
    ) -> None:
        self._table = live.table
        self._modules = ModulePlanner(live, rebuilder)
        self._frozen = FrozenMatcher(live, rebuilder, changes)
        self._tensors = TensorMatcher(live, rebuilder, changes)
        self._rebuilder = rebuilder
        self._tree = rebuilder.tree
        self._mismatches = rebuilder.mismatches
        self._targets = rebuilder.targets
        self._skip = rebuilder.skip
        self._changes = changes
        self._updater = ValueUpdater(
            changes, rebuilder.decoder, rebuilder.newer, rebuilder.unshared_arrays
        )
        self._rank, self._world_size = rank, world_size
        self.resharder = Resharder(rebuilder, changes, self._updater, rank, world_size)
        # These are finished only after the whole tree has been visited.
        self._optimizers: dict[tuple[int, ...], OptimizerMatch] = {}
        self._schedulers = Schedulers(rebuilder)
        self._absent: list[tuple[str, LiveNode]] = []
        self.undecided: list[tuple[dict[Any, Any], Key, int]] = []
        """See `Match.undecided`."""
        self.unused: list[int] = []
        """Once the loads have run, the entries of the tensors that they have ignored."""

    def run(self, root: LiveNode) -> list[OptimizerMatch]:
        """Match the whole state, and return the matches of its optimizers."""
        root, entries = keys.of_top(root, self._tree, self._rebuilder.decoder)
        self._tree.fetch([0] if entries is None else entries.values())
        if entries is None:
            self._restore_in_place(root, 0, Scope())
        else:
            assert isinstance(root, ContainerNode)
            # Optimizers need to know which parameters are renamed or resized.
            for key, index in entries.items():
                if isinstance(child := root.children[key], ObjectNode) and child.modules:
                    self._modules.plan(child, index)
            self._container_in_place(root, 0, entries, Scope())
            self._modules.note_unmatched_modules(root, entries)
        as_saved = functools.partial(self._rebuild, scope=Scope())
        absent = (live for _, live in self._absent)
        self._schedulers.match(self._optimizers, as_saved, self._changes, absent)
        self._mismatches.missing.extend(
            path for path, live in self._absent if self._is_missing(live)
        )
        missing = self._mismatches.missing
        missing[:] = [path for path in missing if not self._skip.covers(path)]
        self._mismatches.passed_over.difference_update(self._skip.entries)
        return list(self._optimizers.values())

    def _note_absent(self, index: int, key: Key, live: LiveNode) -> None:
        """Record that the container at `index` lacks a live key, unless it could not have it."""
        if not (self._tree.has_text_keys(index) and text_keys.has_no_leaf(live)):
            self._absent.append((self._tree.prefix(index) + join_path([key]), live))

    def _is_missing(self, live: LiveNode) -> bool:
        """Whether this rank should report a node that the checkpoint lacks."""
        if not isinstance(live, TensorNode):
            return True
        shard = self._table.local_shard(live.number)
        if shard.sharded and not shard.views:
            return False  # The ranks that hold a part of it report it.
        # Otherwise it is tied to a tensor that is filled.
        return self._targets.is_free(shard) and not (
            shard.views and shard.memory() in self._tensors.grown
        )

    def _restore_in_place(self, live: LiveNode, index: int, scope: Scope) -> Any:
        """Restore a node that the caller may hold a reference to."""
        if isinstance(live, PerRankNode):
            return self._per_rank(live, index, scope, is_rebuilt=False)
        if not self._rebuilder.take(index):
            return live.value
        entry = self._tree.entries[index]
        if isinstance(live, ObjectNode):
            return self._object(live, index, scope)
        if isinstance(live, TensorNode) and not live.flags & NUMPY:
            return self._tensors.in_place(live, index, scope)
        if (
            isinstance(live, ContainerNode)
            and not is_plain(live)
            and entry.type != containers.OPTIMIZER
        ):
            if not self._tree.is_container(index):
                return self._rebuilder.mismatch(live, index, "holds tensors")
            entries = self._with_live_key_types(self._tree.children(index), index, live)
            if containers.METADATA not in live.children:
                entries.pop(containers.METADATA, None)
            return self._container_in_place(live, index, entries, scope)
        new = self._rebuild(live, index, scope._replace(in_value=True))
        return self._updater.update(live.value, new)

    def _with_live_key_types(
        self, entries: keys.Keys, index: int, live: ContainerNode
    ) -> keys.Keys:
        return keys.with_live_key_types(entries, index, live, self._tree, self._rebuilder.decoder)

    def _per_rank(self, live: PerRankNode, index: int, scope: Scope, *, is_rebuilt: bool) -> Any:
        """Match the content of a `PerRank`. An export has it as a list by rank."""
        self._mismatches.taken.update(self._tree.variants(index))
        held = live.inner
        like = held.inner.value if isinstance(held, ObjectNode) else held.value
        tree = self._tree
        listed = 0 if scope.in_per_rank else tree.by_rank(index, like)
        if listed == self._world_size:
            index = tree.pick(index, self._rank)
        elif listed or not (scope.in_per_rank or tree.holds(index) or tree.source.format != OURS):
            self.resharder.restore(live, index, listed or tree.world_size, is_rebuilt=is_rebuilt)
            return live.value
        visit = self._rebuild if is_rebuilt else self._restore_in_place
        new = visit(live.inner, index, scope._replace(in_per_rank=True))
        if isinstance(live.value, PerRank):
            self._changes.add(setattr, live.value, "value", new)
        return live.value

    def _container_in_place(
        self, live: ContainerNode, index: int, entries: keys.Keys, scope: Scope
    ) -> Any:
        replaced = self._children_in_place(live.children, index, entries, scope)
        return self._updater.put(live, replaced)

    def _children_in_place(
        self,
        children: dict[Key, LiveNode],
        index: int,
        entries: keys.Keys,
        scope: Scope,
        *,
        of_module: bool = False,
    ) -> dict[Key, Any]:
        """Match each live child, and return those items that get another object."""
        replaced, skips = {}, bool(self._skip)
        add_to_bulk, taken = self._targets.bulk.add, self._mismatches.taken
        for key, child in children.items():
            at = entries.get(key)
            if skips and self._skip.names(child, at):
                continue
            if at is None:
                self._note_absent(index, key, child)
                continue
            # A module takes containers and extra state with its own code, so they are rebuilt.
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

    def _object(self, live: ObjectNode, index: int, scope: Scope) -> Any:
        """Plan the load of a module, an optimizer, a scheduler or any other object with state."""
        entry, before = self._tree.entries[index], len(self._mismatches.mismatched)
        if live.schedules and entry.kind == CONTAINER:
            self._schedulers.waiting.append((live, index))
            return live.value
        if live.modules:
            if not self._tree.is_container(index):
                return self._rebuilder.mismatch(live, index, "is a module")
            self._module(live, index, scope._replace(modules=live.modules))
            return live.value
        if entry.type in ("none", "scalar") and isinstance(live.inner.value, dict):
            is_optimizer = isinstance(live.inner, OptimizerNode)
            what = "an optimizer" if is_optimizer else "an object with a state dict"
            return self._rebuilder.mismatch(live, index, f"is {what}")
        fresh_parameters, first_exposed = self._tensors.fresh_parameters, len(self._tensors.exposed)
        first_handed = len(self._tensors.handed)
        state = self._rebuild(live.inner, index, scope._replace(is_stock=_is_stock_optimizer(live)))
        handed = self._take_handed(first_handed)
        if len(self._mismatches.mismatched) > before and state is live.inner.value:
            return live.value
        if not (
            self._has_same_settings(live, state, index)
            and self._schedulers.fits(state, live, index)
        ):
            return live.value
        load = live.load
        if self._tensors.fresh_parameters > fresh_parameters:
            load = functools.partial(_load_keeping_parameters, live)
        if handed and load:
            load = functools.partial(call_watching, load, live.value, handed, self.unused)
        self._changes.load(live, state, self._tree.path(index), self._guarded(load, first_exposed))
        return live.value

    def _has_same_settings(self, live: ObjectNode, state: Any, index: int) -> bool:
        """Record a mismatch for each of `Handler.settings` that differs in the saved state."""
        is_same, path, handler = True, self._tree.path(index), handlers.of(live.value)
        for key in handler.settings:
            own = live.inner.value[key]
            if not (isinstance(state, dict) and key in state):
                here = f"is a {type(live.value).__name__}"
                self._mismatches.mismatched[path] = f"has no {key}", here
                return False
            if state[key] != own:
                self._mismatches.mismatched[f"{path}/{key}"] = f"is {state[key]!r}", f"is {own!r}"
                is_same = False
        if is_same and handler.check_skipped and self._skip.leads_into(path):
            as_saved = self._tree.read_now(index, self._rebuilder.decoder)
            if refusal := handler.check_skipped(as_saved, state, path):
                self._mismatches.add(path, *refusal)
                return False
        return is_same

    def _module(self, live: ObjectNode, index: int, scope: Scope) -> None:
        """Build the state dict that the module will be given, as its `ModulePlan` says."""
        state_dict, entry = live.inner, self._tree.entries[index]
        assert isinstance(state_dict, ContainerNode)
        plan, fresh_parameters = self._modules.plan(live, index), self._tensors.fresh_parameters
        children, entries = state_dict.children, plan.entries
        first_exposed, first_handed = len(self._tensors.exposed), len(self._tensors.handed)
        if self._world_size > 1:  # Another rank's custom loading code must not be given these.
            self._mismatches.has_live_key.update(entries[key] for key in children if key in entries)
        self._frozen.match(live.modules, index, plan.frozen)
        if delegated := plan.fresh | plan.absent | plan.skipped | plan.extra.keys():
            children = {key: it for key, it in children.items() if key not in delegated}
            entries = {key: at for key, at in entries.items() if key not in delegated}
        replaced = self._children_in_place(children, index, entries, scope, of_module=True)
        items = []
        for key, child in state_dict.children.items():
            if key in plan.fresh:
                items.append((key, self._fresh_entry(key, child, plan.entries[key], scope)))
            elif key not in plan.absent and key not in plan.skipped:
                items.append((key, replaced.get(key, child.value)))
        # An extra entry may be another pipeline stage's, so it is read only once that is known.
        undecided = plan.extra if self._world_size > 1 else {}
        self._mismatches.taken.update(undecided.values())
        for key, at in plan.extra.items():
            items.append((key, None if key in undecided else self._rebuilder.value(at)))
        if (metadata := self._tree.child(index, containers.METADATA)) is not None:
            items.append((containers.METADATA, self._rebuilder.value(metadata)))
        versions = containers.versions_in(entry.detail) if entry.type == "OrderedDict" else ()
        state = containers.plain(
            "OrderedDict", keys.other_versions(versions, state_dict.detail), items
        )
        self.undecided += [(state, key, at) for key, at in undecided.items()]
        self._take_handed(first_handed)  # A module reports what it does not take.
        path = self._tree.path(index)
        loader = ModuleLoader(
            live.modules,
            self._tree.prefix(index),
            self._rebuilder.report,
            skipped=plan.skipped,
            has_versions=bool(versions) or metadata is not None,
            has_fresh_parameters=self._tensors.fresh_parameters > fresh_parameters,
        )
        if prefixes := {
            it for module in live.modules for it in module.custom_loading.reads_entries
        }:
            for key, child in children.items():
                if key in entries and is_below(key, prefixes):
                    self._tensors.expose(child, self._tree.path(entries[key]))
        self._changes.load(live, state, path, self._guarded(loader.load, first_exposed))

    def _take_handed(self, first: int) -> list[Handed]:
        handed = self._tensors.handed[first:]
        del self._tensors.handed[first:]
        return handed

    def _guarded(self, load: Any, first_exposed: int) -> Any:
        """Wrap a load in a guard for the sharded tensors that were exposed from that one on."""
        filled = self._tensors.exposed[first_exposed:]
        del self._tensors.exposed[first_exposed:]
        return functools.partial(shard_guard.call_guarded, load, filled) if filled else load

    def _fresh_entry(self, key: Key, live: LiveNode, index: int, scope: Scope) -> Any:
        """A new value for an entry of a module's state dict, whatever its saved shape is."""
        is_tensor = self._tree.is_tensor(index) and not str(key).endswith(EXTRA_STATE)
        if not (isinstance(live, TensorNode) and is_tensor) or is_lazy(live.value):
            return self._rebuild(live, index, scope)
        if not self._rebuilder.take(index):
            return live.value
        self._tensors.note_if_data(live, index, scope)
        return self._tensors.fresh(live, index, will_be_cast=True)

    def _rebuild(self, live: LiveNode, index: int, scope: Scope, *, of_module: bool = False) -> Any:
        """Build the saved value anew.

        `of_module` says that it is an item of a module's state dict.
        """
        if self._skip.names(live, index):
            return paths.unaliased(live)
        if isinstance(live, PerRankNode):
            return self._per_rank(live, index, scope, is_rebuilt=True)
        if not self._rebuilder.take(index):
            return live.value
        entry = self._tree.entries[index]
        if isinstance(live, ObjectNode):
            return self._object(live, index, scope)
        if isinstance(live, OptimizerNode):
            return self._optimizer(live, index, reuses_state=scope.is_stock)
        if isinstance(live, TensorNode) and self._tree.is_tensor(index):
            return self._tensors.rebuilt(live, index, scope, of_module=of_module)
        if is_sharded(live, self._table):
            return self._rebuilder.mismatch(live, index, "is a sharded tensor")
        if isinstance(live, ContainerNode) and self._tree.is_container(index):
            visit = functools.partial(self._rebuild, scope=scope)
            if (named := converted(live, index, self._rebuilder, visit)) is not None:
                return self._rebuilder.with_skipped(named, live, index)
            if entry.type != containers.OPTIMIZER:
                return self._schedulers.checked(
                    self._rebuild_container(live, index, scope), live, index
                )
        new = self._rebuilder.value(index, live.classes if isinstance(live, ValueNode) else None)
        new = text_keys.like(new, live.value) if self._tree.has_text_keys(index) else new
        return self._schedulers.checked(self._rebuilder.with_skipped(new, live, index), live, index)

    def _rebuild_container(self, live: ContainerNode, index: int, scope: Scope) -> Any:
        """A new container with the saved keys. Live keys of mere data may be absent from it."""
        tree = self._tree
        has_text_keys = tree.has_text_keys(index)
        entries, of_other_ranks = keys.of_object(live, tree, index, self._world_size)
        entries = self._with_live_key_types(entries, index, live)
        self._mismatches.passed_over.update(of_other_ranks)
        items, undecided, of_module = [], [], is_state_dict(live)
        for key, at in entries.items():
            if (child := live.children.get(key)) is not None:
                self._mismatches.has_live_key.update(tree.variants(at))
                items.append((key, self._rebuild(child, at, scope, of_module=of_module)))
            elif at in self._skip.entries:
                continue
            elif self._world_size > 1 and keys.may_be_another_ranks(live, tree, at):
                items.append((key, None))
                undecided.append((key, at))
            else:
                items.append((key, self._rebuilder.value(at)))
        for key, child in live.children.items():
            if key in entries or key == containers.METADATA:
                continue
            if self._skip.names(child, None):
                items.append((key, paths.unaliased(child)))
            elif (
                has_text_keys
                and isinstance(child, ValueNode | ContainerNode)
                and text_keys.is_dropped(child.value)
            ):
                items.append((key, copy.deepcopy(child.value)))
            elif not is_data(child):
                self._note_absent(index, key, child)
                items.append((key, child.value))
        is_as_live = (
            has_text_keys and tree.entries[index].type == "dict" and isinstance(live.value, dict)
        )
        built = self._rebuilder.container(index, items, live.value, live if is_as_live else None)
        self.undecided += [(built, key, at) for key, at in undecided]
        return built

    def _optimizer(self, live: OptimizerNode, index: int, *, reuses_state: bool) -> Any:
        stored = None
        if self._tree.entries[index].kind == CONTAINER:
            stored = saved.read(self._tree, index, self._rebuilder.decoder)
        if stored is None:
            return self._rebuilder.mismatch(live, index, "is an optimizer")
        match = OptimizerMatch(self._rebuilder, live, index, stored, reuses_state=reuses_state)
        if match.pairs.is_refused:
            return live.value
        self._optimizers[tuple(id(stage.optimizer) for stage in live.stages)] = match
        if not reuses_state:  # The user's code gets the state, and only its shards are reused.
            for tensor in state_tensors(live):
                self._tensors.expose(tensor, f"the state of {match.path}")
        numbered = [match.numbered(stage) for stage in live.stages]
        return numbered if live.value is None else numbered[0]


def _load_keeping_parameters(live: ObjectNode, state: Any) -> None:
    assert live.load is not None
    with parameter_identity.kept([live.value]):
        live.load(state)


def _is_stock_optimizer(live: ObjectNode) -> bool:
    """Whether the object is an optimizer, and only torch's code will see the state that it gets."""
    optim = live.inner
    if not isinstance(optim, OptimizerNode):
        return False
    is_itself = optim.value is None or live.value is optim.stages[0].optimizer
    return is_itself and all(loads_as_stock(stage.inner) for stage in optim.stages)
