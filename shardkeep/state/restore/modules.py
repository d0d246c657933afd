"""Decides which saved entries each live module gets, and who judges whether they fit.

A plain submodule is compared by key and shape here, before anything changes, and is filled in
place. A submodule with custom loading gets the entries as they were saved, and its own code decides
what fits when it runs. Sharded tensors are always compared here, because custom code could convert
one only if every rank read all of it.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

from shardkeep.common import torch_private
from shardkeep.common.schema import PARTIAL, Key
from shardkeep.errors import some
from shardkeep.state.capture import Captured
from shardkeep.state.custom_loading import is_below, outermost_prefix
from shardkeep.state.live import ContainerNode, LiveNode, ObjectNode, TensorNode
from shardkeep.state.modules import ModuleState
from shardkeep.state.names import without_wrappers
from shardkeep.state.restore import hints, keys
from shardkeep.state.restore.rebuild import Rebuilder
from shardkeep.state.restore.tensors import is_sharded
from shardkeep.state.subclasses.saved import shape_at
from shardkeep.state.values import containers

_BATCH_COUNT = "num_batches_tracked"


@dataclass(frozen=True)
class ModulePlan:
    """A live key that is in neither `fresh` nor `absent` is compared and filled in place."""

    entries: keys.Keys
    """The saved entries, by plain name."""
    fresh: set[Key] = field(default_factory=set)
    """Live keys that get a new value, as it was saved."""
    absent: set[Key] = field(default_factory=set)
    """Live keys that the checkpoint lacks, and that the module may be able to do without."""
    extra: keys.Keys = field(default_factory=dict)
    """Saved entries with no live key, which custom loading code may rename, convert or drop."""
    skipped: set[Key] = field(default_factory=set)
    """Live keys that `skip=` names. They have no entry."""
    frozen: keys.Keys = field(default_factory=dict)
    """Saved entries of weights that are frozen here. They had changed, or were trained."""


class ModulePlanner:
    """Makes one `ModulePlan` for each pair of a live module and a saved entry."""

    def __init__(self, live: Captured, rebuilder: Rebuilder) -> None:
        self._table = live.table
        self._rebuilder = rebuilder
        self._tree = rebuilder.tree
        self._prefixes = {id(it): "".join(f"{key!s}/" for key in at) for at, it in live.modules}
        self._is_only_entry = (
            not isinstance(live.root, ContainerNode) or len(live.root.children) == 1
        )
        self._plans: dict[tuple[int, int], ModulePlan] = {}

    def plan(self, live: ObjectNode, index: int) -> ModulePlan:
        if (id(live), index) not in self._plans:
            self._plans[id(live), index] = self._plan(live, index)
        return self._plans[id(live), index]

    def _plan(self, live: ObjectNode, index: int) -> ModulePlan:
        tree, state_dict = self._tree, live.inner
        assert isinstance(state_dict, ContainerNode)
        if not tree.is_container(index):
            return ModulePlan({})
        children = state_dict.children
        entries = self._without_frozen(live, keys.of_module(state_dict, tree, index), index)
        skipped: set[Key] = set()
        if skip := self._rebuilder.skip:
            skipped = {key for key, it in children.items() if skip.names(it, entries.get(key))}
            entries = {k: at for k, at in entries.items() if not skip.names(children.get(k), at)}
        frozen = [name for it in live.modules for name in it.frozen if name in entries]
        plan = ModulePlan(entries, frozen={name: entries.pop(name) for name in frozen})
        if not children.keys() <= plan.entries.keys():
            for module in live.modules:
                self._rename_weight_norm(module, plan, index)
                plan.absent.update(self._optional_batch_counts(module, plan, index))
        extra: dict[Key, list[bool]] = {key: [] for key in plan.entries if key not in children}
        for module in live.modules:
            if module.custom_loading:
                self._plan_custom_loading(module, children, plan, extra)
        # Of several stages, one alone must be able to take a key.
        plan.extra.update({key: plan.entries[key] for key, it in extra.items() if it == [True]})
        plan.skipped.update(skipped - plan.entries.keys())  # A tie may have given it an entry.
        if plan.entries and not plan.extra and plan.entries.keys().isdisjoint(children):
            self._note_unmatched(live)
        return plan

    def _plan_custom_loading(
        self,
        module: ModuleState,
        children: dict[Key, LiveNode],
        plan: ModulePlan,
        extra: dict[Key, list[bool]],
    ) -> None:
        """Add to the plan, and for each key of `extra` that the module's code would see, a vote."""
        loading = module.custom_loading
        own = {key: children[key] for key in module.raw_names if key in children}
        sharded = {key for key, child in own.items() if is_sharded(child, self._table)}
        whole = {key: child for key, child in own.items() if key not in sharded}
        fresh = self._with_ties(
            whole, {key for key in whole if is_below(key, loading.reads_entries)}
        )
        saved_at = {self._address(whole[k]): plan.entries[k] for k in whole if k in plan.entries}
        for key, child in whole.items():
            if key not in fresh and not is_below(key, loading.checks_keys):
                continue
            if key in plan.entries:
                has_other_shape = self._note_other_shape(module, key, child, plan.entries[key])
                if key in fresh or has_other_shape:
                    plan.fresh.add(key)
            elif not (address := self._address(child)) or address not in saved_at:
                plan.absent.add(key)
            elif key in fresh:  # Some formats store a tied weight under only one of its names.
                plan.entries[key] = saved_at[address]
                plan.fresh.add(key)
        with_shards = {outermost_prefix(key, loading.checks_keys) for key in sharded}
        for key, votes in extra.items():
            prefix = outermost_prefix(key, loading.checks_keys)
            if prefix is None or key in module.left_out or module.is_in_absent_layer(key):
                continue
            is_withheld = prefix in with_shards and self._tree.is_tensor(plan.entries[key])
            votes.append(not is_withheld)
            if is_withheld:
                self._rebuilder.mismatches.withheld.add(plan.entries[key])
        self._note_unconvertible(module, sharded, plan)

    def _address(self, live: LiveNode) -> Hashable:
        """A key that is equal for tied tensors. None for anything that is no tensor."""
        if not isinstance(live, TensorNode):
            return None
        address = self._table.addresses[live.number]  # A subclass or an empty tensor has none.
        return (address, self._table.metadata_ids[live.number]) if address else id(live.value)

    def _with_ties(self, children: dict[Key, LiveNode], chosen: set[Key]) -> set[Key]:
        """torch copies into a tied weight once for each name, and the last copy must win."""
        addresses = {self._address(children[key]) for key in chosen} - {None}
        if not addresses:
            return chosen
        return chosen | {key for key, it in children.items() if self._address(it) in addresses}

    def _note_other_shape(self, module: ModuleState, key: Key, live: LiveNode, index: int) -> bool:
        """Whether the saved shape differs. An optimizer must know if a parameter may be resized."""
        if not (isinstance(live, TensorNode) and self._tree.is_tensor(index)):
            return False
        shape = shape_at(self._tree, index)
        if torch.nn.parameter.is_lazy(live.value) or shape == tuple(live.value.shape):
            return False
        if key in module.parameters:
            self._rebuilder.saved_shapes[f"{self._prefixes[id(module)]}{key!s}"] = shape
        return True

    def _note_unconvertible(self, module: ModuleState, sharded: set[Key], plan: ModulePlan) -> None:
        names = [
            f"{self._prefixes[id(module)]}{key!s}"
            for key in module.raw_names
            if key in sharded
            and key not in plan.entries
            and is_below(key, module.custom_loading.checks_keys)
        ]
        if names:
            hint = (
                f"A module's loading code cannot rename or convert into {some(names)}, because "
                "every rank would have to read the whole of what is sharded here. Give the new "
                "names with `rename=`, or convert the checkpoint in one process first."
            )
            self._rebuilder.mismatches.hints.append((hint, False))

    def _rename_weight_norm(self, module: ModuleState, plan: ModulePlan, index: int) -> None:
        """Do what torch's hook would do with the keys of the old `weight_norm`."""
        saved_prefix = self._tree.prefix(index)
        for prefix, submodule in module.submodules:
            if not torch_private.has_weight_norm_hook(submodule):
                continue
            for name in getattr(submodule, "parametrizations", ()):
                olds = [f"{prefix}{name}_g", f"{prefix}{name}_v"]
                for number, old in enumerate(olds if plan.entries.keys() >= set(olds) else ()):
                    new = f"{prefix}parametrizations.{name}.original{number}"
                    self._rebuilder.former_paths[self._prefixes[id(module)] + new] = (
                        saved_prefix + old
                    )
                    if not is_below(old, module.custom_loading.reads_entries):
                        plan.entries[new] = plan.entries.pop(old)

    def _optional_batch_counts(
        self, module: ModuleState, plan: ModulePlan, index: int
    ) -> list[str]:
        """The `num_batches_tracked` buffers that torch does not expect in so old a state dict."""
        entry = self._tree.entries[index]
        detail = entry.detail if entry.type == "OrderedDict" else ()
        saved = containers.module_versions(containers.plain("OrderedDict", detail, [])) or {}
        versions = {without_wrappers(f"{prefix}."): it for prefix, it in saved.items()}
        return [
            prefix + _BATCH_COUNT
            for prefix, submodule in module.submodules
            if torch_private.fills_in_batch_count(submodule)
            and prefix + _BATCH_COUNT in module.raw_names
            and prefix + _BATCH_COUNT not in plan.entries
            and (not saved or versions.get(prefix or ".", {}).get("version", 2) < 2)
        ]

    def _without_frozen(self, live: ObjectNode, entries: keys.Keys, index: int) -> keys.Keys:
        """A `Trainable` ignores the frozen weights in a checkpoint of a whole model.

        Whatever another `Trainable` saved differs from the base, so there they are restored.
        """
        left = set().union(*(module.left_out for module in live.modules))
        is_whole = not self._tree.entries[index].flags & PARTIAL
        for parameters in (module.parameters for module in live.modules) if left else ():
            saved = {id(it) for name, it in parameters.items() if name in entries}
            is_whole &= all(id(it) in saved for name, it in parameters.items() if name in left)
        return {key: at for key, at in entries.items() if key not in left} if is_whole else entries

    def note_unmatched_modules(self, root: ContainerNode, entries: keys.Keys) -> None:
        """If the checkpoint has an entry for none of the top-level modules, add hints for them."""
        modules = {
            k: it for k, it in root.children.items() if isinstance(it, ObjectNode) and it.modules
        }
        if entries.keys().isdisjoint(modules):
            for live in modules.values():
                self._note_unmatched(live)

    def _note_unmatched(self, live: ObjectNode) -> None:
        """Add a hint for a module none of whose keys is in the checkpoint."""
        assert isinstance(live.inner, ContainerNode)
        prefix = self._prefixes[id(live.modules[0])]
        shapes = {
            f"{prefix}{key!s}": tuple(it.value.shape)
            for key, it in live.inner.children.items()
            if isinstance(it, TensorNode) and not torch.nn.parameter.is_lazy(it.value)
        }
        if shapes:
            found = hints.hint(self._tree, shapes, prefix if self._is_only_entry else "")
            self._rebuilder.mismatches.hints.append(found)
