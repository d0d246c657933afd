"""Rebuilds a live optimizer's state dict from a checkpoint, with no step and no gather."""

from __future__ import annotations

import copy
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import Optimizer

from shardkeep import torch_private
from shardkeep.schema import CONTAINER, SHARDED, TENSOR, Key
from shardkeep.state import optimizers, pieces, saved_optimizers
from shardkeep.state.live import Member, Optim, Slot
from shardkeep.state.modules import without_wrappers
from shardkeep.state.saved_optimizers import Group, Parameter, SavedOptimizer

if TYPE_CHECKING:
    from shardkeep.state.restore import Restore

Match = tuple[Group, Parameter]


class OptimizerRestore:
    def __init__(self, restore: Restore, optim: Optim, index: int, saved: SavedOptimizer) -> None:
        self._restore = restore
        self._tree = restore.tree
        self._findings = restore.findings
        self._saved = saved
        self._path = self._tree.path(index)
        self._is_own = restore.is_own(index)
        self._matches = self._match(optim)
        self._findings.passed_over.update(saved.state.values())

    def _match(self, optim: Optim) -> dict[Slot, Match]:
        """By name; and by position where one side has no names, if both have as many."""
        groups = sorted(self._saved.groups, key=lambda group: not self._is_mine(group))
        mine = [group for group in groups if self._is_mine(group)] or groups
        flat = [(g, p) for g in saved_optimizers.merged(mine) for p in g.parameters]
        named: dict[str, Match] = {}
        for group, parameter in ((g, p) for g in groups for p in g.parameters):
            name = parameter.key if isinstance(parameter.key, str) else parameter.label
            if name is not None:
                key = name if self._saved.is_ours else without_wrappers(name)
                named.setdefault(key, (group, parameter))
        live = [slot for *_, slot in optimizers.positions(optim)]
        matches = {}
        for slot in live:
            short = (without_wrappers(name.rpartition("/")[2]) for name in slot.names)
            known = [name for name in (*slot.names, *short) if name in named]
            if known:
                matches[slot] = named[known[0]]
        used = {parameter.key for _, parameter in matches.values()}
        for position, slot in enumerate(live):
            if slot not in matches and len(flat) == len(live):
                key = flat[position][1].key
                if key not in used and (isinstance(key, int) or not slot.names):
                    matches[slot] = flat[position]
            name = f"{self._path}/state/{slot.names[0] if slot.names else position}"
            if slot not in matches:
                self._findings.missing.append(name)
            elif (shape := self._saved_shape(matches[slot][1], slot)) != slot.shape:
                self._findings.mismatched[name] = (f"has shape {shape}", f"{slot.shape}")
                self._take(matches.pop(slot)[1])
        return matches

    def _is_mine(self, group: Group) -> bool:
        return self._tree.rank is not None and bool(group.holders >> self._tree.rank & 1)

    def _saved_shape(self, parameter: Parameter, slot: Slot) -> tuple[int, ...]:
        if parameter.shape is not None:
            return parameter.shape
        entry = self._tree.children(self._saved.state.get(parameter.key, -2))
        shaped = ("exp_avg", "momentum_buffer", "square_avg", "sum", "prev", "ax")
        nodes = (self._tree.nodes[entry[key]] for key in shaped if key in entry)
        return next((node.detail for node in nodes if node.kind == TENSOR), slot.shape)

    def _take(self, parameter: Parameter) -> int | None:
        index = self._saved.state.get(parameter.key)
        if index is not None:
            self._findings.taken.add(index)
        return index

    def numbered(self, one: Member) -> dict[str, Any]:
        """What to give `load_state_dict`. Parameters that the checkpoint lacks keep their state."""
        state = dict(one.numbered["state"])
        exact: dict[torch.Tensor, dict[Any, Any]] = {}
        number_of = optimizers.numbers(one)
        slots: dict[torch.Tensor, list[Slot]] = defaultdict(list)
        for parameter, slot in (pair for pairs in one.groups for pair in pairs):
            if id(parameter) in number_of:
                slots[parameter].append(slot)
        for parameter, own in slots.items():
            if all(slot in self._matches for slot in own):
                entry = self._entry(parameter, own, state.pop(number_of[id(parameter)], None))
                if isinstance(entry, dict):
                    exact[parameter] = entry
                    entry = _without_casts(entry, parameter, one.stepper)
                if entry is not None:
                    state[number_of[id(parameter)]] = entry
        rest = {key: self._restore.loose(None, i) for key, i in self._saved.rest.items()}
        state.update(rest.pop("other_state", {}))
        self._restore.after_loading.append(lambda: _put_back(one.stepper, exact))
        groups = [self._group(one, g) for g in range(len(one.groups))]
        return {**one.numbered, **rest, "state": state, "param_groups": groups}  # type: ignore[dict-item]

    def _group(self, one: Member, g: int) -> dict[str, Any]:
        live = optimizers.options(one, g)
        sources = [self._matches[slot][0] for _, slot in one.groups[g] if slot in self._matches]
        if not one.groups[g]:
            sources = [s for s in self._saved.groups if s.position == g and not s.parameters][:1]
        distinct = list({id(source): source for source in sources}.values())
        options = dict(distinct[0].options) if distinct else {}
        for other in distinct[1:]:
            if not saved_optimizers.same_options(distinct[0].options, other.options):
                self._findings.mismatched[f"{self._path}/param_groups/{g}"] = (
                    "spans groups with different settings",
                    "is one group",
                )
                options = {}
        for key, value in options.items():
            if isinstance(value, torch.Tensor) and isinstance(live.get(key), torch.Tensor):
                options[key] = value.to(live[key].device)
        own = one.numbered["param_groups"][g]
        kept = {key: own[key] for key in ("params", "param_names") if key in own}
        live.pop("param_names", None)
        return {**live, **copy.deepcopy(options), **kept}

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
                items.append((key, self._restore.loose(None, index)))
        return self._tree.assemble(first, items, self._restore.decoder)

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
            if reusable and targets.is_free(self._restore.piece(old, index)):
                tensor = old
            elif slot.cut:
                tensor = torch.zeros(shape, dtype=dtype, device=parameter.device)
            else:
                tensor = torch.empty_like(parameter, dtype=dtype, requires_grad=False)
            for part, source in sources.items():
                cut = None if self._is_own else part.cut
                targets.fill(cut(tensor) if cut else self._restore.piece(tensor, index), source)
            return tensor
        tensor = torch.empty(node.detail, dtype=dtype, device=parameter.device)
        targets.fill(pieces.whole(tensor), index)
        if isinstance(parameter, DTensor):
            mesh = parameter.device_mesh
            return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)
        return tensor


def _without_casts(
    entry: dict[Any, Any], parameter: torch.Tensor, optimizer: Any
) -> dict[Any, Any]:
    """Hold back what stock `load_state_dict` would copy into the parameter's dtype."""
    if type(optimizer).load_state_dict is not Optimizer.load_state_dict:
        return entry
    if torch_private.has_load_hooks(optimizer):
        return entry
    return {
        key: value
        for key, value in entry.items()
        if not isinstance(value, torch.Tensor) or value.dtype == parameter.dtype or not value.ndim
    }


def _put_back(optimizer: Any, exact: dict[torch.Tensor, dict[Any, Any]]) -> None:
    """`load_state_dict` casts tensors to the parameter's dtype, and garbles strings."""
    for parameter, entry in exact.items():
        loaded = optimizer.state[parameter]
        for key, value in entry.items():
            now = loaded.get(key)
            if not isinstance(now, torch.Tensor):
                loaded[key] = value
            elif isinstance(value, torch.Tensor) and now.dtype != value.dtype:
                loaded[key] = value.to(now.device)
