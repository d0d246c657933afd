"""Rebuilds a live optimizer's state dict from a checkpoint, with no step and no gather."""

from __future__ import annotations

import copy
import functools
import itertools
from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.tensor import DTensor, Replicate

from shardkeep.errors import some
from shardkeep.schema import CONTAINER, NUMPY, SHARDED, TENSOR, Key
from shardkeep.state import optimizers, pieces, saved_optimizers
from shardkeep.state.live import Member, Optim, Slot
from shardkeep.state.modules import without_wrappers
from shardkeep.state.optimizer_casts import Uncast
from shardkeep.state.saved_optimizers import Group, Parameter, SavedOptimizer

if TYPE_CHECKING:
    from shardkeep.state.restore import Restore

Match = tuple[Group, Parameter]

_SWITCHES = {"foreach", "fused", "capturable", "differentiable", "decoupled_weight_decay"}
_SET_BY_SCHEDULERS = {"initial_lr", "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum"}


def settings_of_another_kind(optim: Optim, saved: SavedOptimizer) -> tuple[str, str] | None:
    """A release may add a setting or drop one. If each side has some of its own, it is no match."""
    one = optim.members[0]
    here = set(getattr(one.stepper, "defaults", ())) - _SWITCHES
    there = {key for group in saved.groups for key in group.options}
    only_here = here - there
    only_there = there - set(optimizers.options(one, 0)) - _SWITCHES - _SET_BY_SCHEDULERS
    if not (only_here and only_there):
        return None
    return f"has the settings {some(sorted(only_there, key=str))}", some(sorted(only_here))


class OptimizerRestore:
    def __init__(self, restore: Restore, optim: Optim, index: int, saved: SavedOptimizer) -> None:
        self._restore = restore
        self._tree = restore.tree
        self._findings = restore.findings
        self.saved = saved
        self.path = self._tree.path(index)
        self._is_own = restore.is_own(index)
        self._matches = self._match(optim)
        self.continued: list[Group | None] = []
        """For each live group, the saved one whose settings it gets."""
        self.is_scheduled = any("initial_lr" in g for g in optim.members[0].optimizer.param_groups)
        self._findings.passed_over.update(saved.state.values())
        self.uncasts = [
            Uncast(it) for one in optim.members for it in optimizers.within(one.stepper)
        ]
        self._reuses = False

    def is_half_restored(self) -> bool:
        """After loading: whether its tensors were filled, and its owner then declined the rest."""
        return self._reuses and all(uncast.was_skipped for uncast in self.uncasts)

    def _match(self, optim: Optim) -> dict[Slot, Match]:
        """By name; and by position where one side has no names, if both have as many."""
        mine = [group for group in self.saved.groups if self._tree.is_among(group.holders)]
        ordered = saved_optimizers.merged(mine or self.saved.groups)
        flat = [(g, p) for g in ordered for p in g.parameters]
        sizes = [len(pairs) for one in optim.members for pairs in one.groups]
        alike = sizes == [len(group.parameters) for group in ordered]
        live = [slot for *_, slot in optimizers.positions(optim)]
        matches = self._by_name(live, [*mine, *self.saved.groups])
        used = {parameter.key for _, parameter in matches.values()}
        for position, slot in enumerate(live):
            if slot not in matches and alike:
                key = flat[position][1].key
                if key not in used and (isinstance(key, int) or not slot.names):
                    matches[slot] = flat[position]
            name = f"{self.path}/state/{slot.names[0] if slot.names else position}"
            if slot not in matches:
                self._findings.missing.append(name)
            elif (shape := self._saved_shape(matches[slot][1], slot)) != slot.shape:
                self._findings.mismatched[name] = (f"has shape {shape}", f"{slot.shape}")
                self._take(matches.pop(slot)[1])
        in_order = [p.key for _, p in flat] == [s in matches and matches[s][1].key for s in live]
        if isinstance(optim.members[0].stepper, torch.optim.LBFGS) and not in_order:
            what = ("has one history over its parameters in their order", "another order")
            self._findings.mismatched[self.path] = what
            return {}
        return matches

    def _by_name(self, live: list[Slot], groups: list[Group]) -> dict[Slot, Match]:
        """Another tool's names lack the path to the model, and so may fit several parameters."""
        named: dict[str, dict[Key, Match]] = defaultdict(dict)
        for group, parameter in ((g, p) for g in groups for p in g.parameters):
            name = parameter.key if isinstance(parameter.key, str) else parameter.label
            if name is not None:
                name = name if self.saved.is_ours else without_wrappers(name)
                named[name].setdefault(parameter.key, (group, parameter))
        matches = {}
        for slot in live:
            short = (without_wrappers(name.rpartition("/")[2]) for name in slot.names)
            found = next((named[n] for n in itertools.chain(slot.names, short) if n in named), {})
            if len(found) == 1:
                (matches[slot],) = found.values()
        takers = Counter(parameter.key for _, parameter in matches.values())
        return {
            slot: match
            for slot, match in matches.items()
            if takers[match[1].key] == 1 or match[1].key in slot.names
        }

    def _saved_shape(self, parameter: Parameter, slot: Slot) -> tuple[int, ...]:
        if parameter.shape is not None:
            return parameter.shape
        entry = self._tree.children(self.saved.state.get(parameter.key, -2))
        shaped = ("exp_avg", "momentum_buffer", "square_avg", "sum", "prev", "ax")
        nodes = (self._tree.nodes[entry[key]] for key in shaped if key in entry)
        return next((node.detail for node in nodes if node.kind == TENSOR), slot.shape)

    def _take(self, parameter: Parameter) -> int | None:
        index = self.saved.state.get(parameter.key)
        if index is not None:
            self._findings.taken.update(self._tree.variants(index))
        return index

    def numbered(self, one: Member) -> dict[str, Any]:
        """What to give `load_state_dict`. Parameters that the checkpoint lacks keep their state."""
        state = dict(one.numbered["state"])
        number_of = optimizers.numbers(one)
        slots: dict[torch.Tensor, list[Slot]] = defaultdict(list)
        for parameter, slot in (pair for pairs in one.groups for pair in pairs):
            if id(parameter) in number_of:
                slots[parameter].append(slot)
        for parameter, own in slots.items():
            entry = state.pop(number_of[id(parameter)], None)
            if all(slot in self._matches for slot in own):
                entry = self._entry(parameter, own, entry)
            if entry is not None:
                state[number_of[id(parameter)]] = entry
        rest: dict[Any, Any] = {
            key: self._restore.loose(None, i) for key, i in self.saved.rest.items()
        }
        state.update(rest.pop("other_state", {}))
        groups = [self._group(one, g) for g in range(len(one.groups))]
        return {**one.numbered, **rest, "state": state, "param_groups": groups}

    def _group(self, one: Member, g: int) -> dict[str, Any]:
        live = optimizers.options(one, g)
        sources = [self._matches[slot][0] for _, slot in one.groups[g] if slot in self._matches]
        if not one.groups[g]:
            sources = [s for s in self.saved.groups if s.position == g and not s.parameters][:1]
        distinct = list({id(source): source for source in sources}.values())
        options = dict(distinct[0].options) if distinct else {}
        for other in distinct[1:]:
            if not saved_optimizers.same_options(distinct[0].options, other.options):
                self._findings.mismatched[f"{self.path}/param_groups/{g}"] = (
                    "spans groups with different settings",
                    "is one group",
                )
                options = {}
        self.continued.append(distinct[0] if options else None)
        for key, value in options.items():
            if isinstance(value, torch.Tensor) and isinstance(live.get(key), torch.Tensor):
                options[key] = value.to(live[key].device)
        own = one.numbered["param_groups"][g]
        kept = {key: own[key] for key in ("params", "param_names") if key in own}
        live.pop("param_names", None)
        return {**own, **live, **copy.deepcopy(options), **kept}

    def _entry(self, parameter: torch.Tensor, slots: list[Slot], current: Any) -> Any:
        indexes = {slot: self._take(self._matches[slot][1]) for slot in slots}
        held = {slot: index for slot, index in indexes.items() if slot.is_held}
        present = {slot: index for slot, index in held.items() if index is not None}
        if not present:
            return None
        first_slot, first = next(iter(present.items()))
        children = {slot: self._tree.children(index) for slot, index in present.items()}
        keys = children[first_slot].keys()
        if len(present) < len(held) or any(found.keys() != keys for found in children.values()):
            what = ("has other state than its neighbours", "shares a flat parameter with them")
            self._findings.mismatched[self._tree.path(first)] = what
            return current
        if self._tree.nodes[first].kind != CONTAINER:
            return self._restore.loose(None, first)
        items = []
        for key, index in children[first_slot].items():
            if self._tree.nodes[index].kind == TENSOR:
                sources = {slot: found[key] for slot, found in children.items()}
                old = current.get(key) if isinstance(current, dict) else None
                items.append((key, self._tensor(parameter, key, sources, old)))
            else:
                items.append((key, self._nested(parameter, first_slot, index)))
        return self._tree.assemble(first, items, self._restore.decoder)

    def _nested(self, parameter: Any, slot: Slot, index: int) -> Any:
        """Inside a container, what has the shape of a DTensor parameter is sharded like it."""
        node = self._tree.nodes[index]
        if isinstance(parameter, DTensor) and node.kind == CONTAINER:
            child = functools.partial(self._nested, parameter, slot)
            return self._tree.build(index, self._restore.decoder, child)
        if isinstance(parameter, DTensor) and node.kind == TENSOR and not node.flags & NUMPY:
            shape = tuple(pieces.local_part(parameter).shape) if self._is_own else slot.shape
            if node.detail == shape:
                return self._tensor(parameter, "", {slot: index}, None)
        return self._restore.loose(None, index)

    def _tensor(self, parameter: Any, key: Key, sources: dict[Slot, int], old: Any) -> torch.Tensor:
        """State with the saved dtype, laid out as the optimizer itself would have made it."""
        slot, index = next(iter(sources.items()))
        node, targets = self._tree.nodes[index], self._restore.targets
        dtype = getattr(torch, node.type)
        scalar = not node.detail and not node.flags & SHARDED
        scalar &= key in optimizers.SCALAR_STATE or bool(slot.shape)
        if scalar:
            tensor = targets.fresh(index, None)
            for other in sources.values():  # Parameters that are flattened together share a step.
                if len(sources) > 1:
                    targets.fill(pieces.whole(tensor), other)
            return tensor
        if node.type == self._matches[slot][1].dtype:
            dtype = parameter.dtype  # It had its parameter's dtype, so it follows a cast.
        shape = slot.local_shape if slot.cut else tuple(parameter.shape)
        local = tuple(pieces.local_part(parameter).shape) if not slot.cut else shape
        if node.detail == (local if self._is_own else slot.shape):
            reusable = isinstance(old, torch.Tensor) and (old.shape, old.dtype) == (shape, dtype)
            if reusable and targets.is_spare(self._restore.piece(old, index)):
                tensor, self._reuses = old, True
            elif slot.cut:
                tensor = torch.zeros(shape, dtype=dtype, device=parameter.device)
            else:
                tensor = torch.empty_like(parameter, dtype=dtype, requires_grad=False)
            for part, source in sources.items():
                cut = None if self._is_own else part.cut
                targets.fill(cut(tensor) if cut else self._restore.piece(tensor, index), source)
            return tensor
        if len(sources) > 1:
            what = (f"has shape {node.detail}", "belongs to a flat parameter")
            self._findings.mismatched[self._tree.path(index)] = what
        tensor = torch.empty(node.detail, dtype=dtype, device=parameter.device)
        targets.fill(pieces.whole(tensor), index)
        if isinstance(parameter, DTensor):
            mesh = parameter.device_mesh
            return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)
        return tensor
