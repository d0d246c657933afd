"""Rebuilds a live optimizer's state dict from a checkpoint, with no step and no gather."""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from shardkeep.common import tensor_bytes, torch_private
from shardkeep.common.schema import CONTAINER, NUMPY, SHARDED, TENSOR, Key
from shardkeep.common.tensor_bytes import DTYPE_NAMES
from shardkeep.state import shards
from shardkeep.state.live import (
    ContainerNode,
    NamedParameter,
    OptimizerNode,
    StageOptimizer,
    TensorNode,
)
from shardkeep.state.optimizers import discovery, kinds
from shardkeep.state.optimizers.by_name import SCALAR_STATE
from shardkeep.state.optimizers.casts import CastUndoer
from shardkeep.state.optimizers.saved import (
    Group,
    SavedOptimizer,
    build,
    same_options,
)
from shardkeep.state.restore.parameter_pairs import START_AFRESH, ParameterPairs
from shardkeep.state.restore.rebuild import Rebuilder
from shardkeep.state.subclasses.flatten import is_subclass


def _dense_like(parameter: Any, dtype: torch.dtype) -> torch.Tensor:
    if not is_subclass(parameter):
        return torch.empty_like(parameter, dtype=dtype)
    local = torch.empty(shards.local_part(parameter).shape, dtype=dtype, device=parameter.device)
    return torch_private.like(parameter, local) if torch_private.is_dtensor(parameter) else local


def _start_new_state(groups: list[dict[str, Any]], state: dict[Any, Any]) -> None:
    """Add the zeros that a kept option such as `amsgrad` needs. torch makes them only at step 1."""
    for group in groups:
        for entry in filter(None, map(state.get, group["params"])):
            for key, like in kinds.state_to_start(group, entry).items():
                entry[key] = torch.zeros_like(entry[like])


def state_tensors(optim: OptimizerNode) -> Iterator[TensorNode]:
    """The tensors that lie directly in some parameter's state."""
    state = optim.by_name.children["state"] if optim.by_name else None
    assert isinstance(state, ContainerNode)
    for entry in state.children.values():
        if type(entry) is ContainerNode:
            yield from (child for child in entry.children.values() if type(child) is TensorNode)


class OptimizerMatch:
    """Builds the state dict that a live optimizer will load."""

    def __init__(
        self,
        rebuilder: Rebuilder,
        optim: OptimizerNode,
        index: int,
        saved: SavedOptimizer,
        *,
        reuses_state: bool,
    ) -> None:
        """`reuses_state` allows reading into the tensors that the optimizer already has."""
        self._rebuilder = rebuilder
        self._tree = rebuilder.tree
        self._mismatches = rebuilder.mismatches
        self.saved, self.stages = saved, optim.stages
        self.path, self._prefix = self._tree.path(index), self._tree.prefix(index)
        self._is_per_rank = rebuilder.is_per_rank(index)
        self._is_torchs = type(optim.stages[0].inner).__module__.startswith("torch.optim.")
        self.pairs = ParameterPairs(rebuilder, optim, index, saved)
        self.saved_groups: list[Group | None] = []
        """For each live group, the saved one whose settings it gets."""
        self.is_scheduled = any("initial_lr" in g for g in optim.stages[0].optimizer.param_groups)
        self.cast_undoers = [
            CastUndoer(it) for stage in optim.stages for it in discovery.optimizers_in(stage.inner)
        ]
        self._empty = {it.position: it for it in reversed(saved.groups) if not it.parameters}
        """By position, the first saved group that has no parameter."""
        self._reuses_state = reuses_state
        self._local_shards: dict[int, shards.LocalShard] = {}
        """The local shard of each parameter, by the parameter's `id`."""
        self._made: dict[Hashable, torch.Tensor] = {}
        """The state tensors made so far, so that state which was saved tied is tied again."""
        self._in_state = {id(live.value): live for live in state_tensors(optim)}

    def _dtype(self, parameter: Any, named: NamedParameter, index: int) -> torch.dtype:
        """The saved one, unless the state follows a cast of its parameter.

        Another tool's file does not say what the optimizer had. There the state is cast as in
        `load_state_dict`, except that an optimizer from outside torch keeps wider state.
        """
        name = self._tree.entries[index].type
        dtype, was = tensor_bytes.dtype_of(name), self.pairs.matches[named][1].dtype
        if was is not None or dtype is parameter.dtype:
            return parameter.dtype if name == was else dtype
        if not (dtype.is_floating_point and parameter.dtype.is_floating_point):
            return dtype
        entry, is_narrower = self.pairs.saved_parameter(named), dtype.itemsize <= parameter.itemsize
        is_narrower &= dtype.itemsize > 1
        return (
            parameter.dtype
            if is_narrower or self._is_torchs or (entry and entry.type == name)
            else dtype
        )

    def _subclass(self, parameter: Any, named: NamedParameter, index: int) -> Any:
        """Rebuild state that was saved as a tensor subclass.

        If it was a subclass only because its parameter was, and that is plain here, it is plain
        too.
        """
        entry = self.pairs.saved_parameter(named)
        unwraps = bool(entry and entry.kind == CONTAINER) and not is_subclass(parameter)
        self._rebuilder.take(index)
        subclasses = self._rebuilder.subclasses
        return subclasses.like(parameter, index, unwraps=unwraps, is_per_rank=self._is_per_rank)

    def numbered(self, stage: StageOptimizer) -> dict[str, Any]:
        """What to give `load_state_dict`. Parameters that the checkpoint lacks keep their state."""
        state = dict(stage.numbered["state"])
        number_of = discovery.numbers(stage)
        stepped: dict[int, tuple[torch.Tensor, list[NamedParameter]]] = {}
        for parameter, named in itertools.chain.from_iterable(stage.groups):
            if id(parameter) in number_of:
                stepped.setdefault(number_of[id(parameter)], (parameter, []))[1].append(named)
        for number, (parameter, parts) in stepped.items():
            entry = state.pop(number, None)
            restored = [
                it for it in parts if it in self.pairs.matches and it not in self.pairs.skipped
            ]
            if len(restored) == len(parts):
                entry = self._entry(parameter, parts, entry)
            elif not self.pairs.skipped.isdisjoint(parts):
                for named in restored:
                    path, here = f"{self._prefix}state/{named.names[0]}", "shares a flat parameter"
                    self._mismatches.add(path, "is apart from skipped state", here, START_AFRESH)
            if entry is not None:
                state[number] = entry
        rest: dict[Any, Any] = {key: self._rebuilder.value(i) for key, i in self.saved.rest.items()}
        state.update(rest.pop("other_state", {}))
        state.update({key: self._rebuilder.value(i) for key, i in self.saved.shared().items()})
        groups = [self._group(stage, g) for g in range(len(stage.groups))]
        if self._rebuilder.skip and torch_private.is_from(stage.inner.step, "torch.optim."):
            _start_new_state(groups, state)
        return {**stage.numbered, **rest, "state": state, "param_groups": groups}

    def keeps(self, g: int, source: Group, key: str) -> bool:
        """Whether `skip=` names a setting of the live group `g`, or of its saved one."""
        paths = f"{self._prefix}param_groups/{g}", source.stored_path
        return any(self._rebuilder.skip.covers(f"{path}/{key}") for path in paths if path)

    def _group(self, stage: StageOptimizer, g: int) -> dict[str, Any]:
        live = discovery.options(stage, g)
        sources = [
            self.pairs.matches[named][0]
            for _, named in stage.groups[g]
            if named in self.pairs.matches
        ]
        if not stage.groups[g]:
            sources = [self._empty[g]] if g in self._empty else []
        distinct = list({id(source): source for source in sources}.values())
        path = f"{self._prefix}param_groups/{g}"
        wanted = [
            {key: it for key, it in group.options.items() if not self.keeps(g, group, key)}
            for group in distinct
        ]
        if not all(same_options(wanted[0], other) for other in wanted):
            what = "spans groups with different settings", "is one group"
            self._mismatches.mismatched[path] = what
            distinct = []
        self.saved_groups.append(distinct[0] if distinct else None)
        options = wanted[0] if distinct else {}
        for key, value in options.items():
            if isinstance(value, torch.Tensor) and isinstance(live.get(key), torch.Tensor):
                options[key] = value.to(live[key].device)
        own = stage.numbered["param_groups"][g]
        kept = {key: own[key] for key in ("params", "param_names") if key in own}
        live.pop("param_names", None)
        return {**own, **live, **copy.deepcopy(options), **kept}

    def _entry(self, parameter: torch.Tensor, parts: list[NamedParameter], current: Any) -> Any:
        """One parameter's state. An FSDP1 flat parameter's is assembled from that of its parts."""
        held = {}
        for named in parts:
            index = self.pairs.take(self.pairs.matches[named][1])
            if named.is_held:
                held[named] = index
        children = {it: self._tree.children(at) for it, at in held.items() if at is not None}
        if not children:
            return None
        (first_named, wanted), *others = children.items()
        first = held[first_named] or 0
        if len(children) < len(held) or any(found.keys() != wanted.keys() for _, found in others):
            what = ("has other state than its neighbours", "shares a flat parameter with them")
            self._mismatches.mismatched[self._tree.path(first)] = what
            return current
        if self._tree.entries[first].kind != CONTAINER or is_lazy(parameter):
            return self._rebuilder.value(first)
        items, olds = [], current if isinstance(current, dict) else {}
        for key, index in wanted.items():
            old = olds.get(key)
            if self._tree.is_subclass(index):
                items.append((key, self._subclass(parameter, first_named, index)))
            elif not first_named.cut and self._fills_in_place(old, parameter, first_named, index):
                items.append((key, old))
            elif self._tree.entries[index].kind == TENSOR:
                sources = {named: found[key] for named, found in children.items()}
                items.append((key, self._tensor(parameter, key, sources, old)))
            else:
                items.append((key, self._nested(parameter, first_named, index)))
        return self._tree.assemble(first, items, self._rebuilder.decoder)

    def _fills_in_place(self, old: Any, parameter: Any, named: NamedParameter, index: int) -> bool:
        """Plan to read into the tensor that the optimizer has, if a bulk read can."""
        live, shape = self._in_state.get(id(old)), self._tree.entries[index].detail
        if live is None or shape not in ((), named.shape):
            return False
        if not (self._reuses_state or torch_private.is_dtensor(old)):
            return False
        if self.pairs.matches[named][1].dtype not in (None, DTYPE_NAMES.get(parameter.dtype)):
            return False  # The model has been cast, and its state may have to follow.
        return self._rebuilder.targets.bulk.add(live, index)

    def _like(self, parameter: Any, index: int) -> torch.Tensor | None:
        """A fresh tensor like the parameter, to be read in bulk; or None if that is not possible.

        It avoids `empty_like` on a DTensor, which is slow.
        """
        if type(shards.local_part(parameter)) not in shards.PLAIN_TENSORS:
            return None
        shard = self._local_shards.get(id(parameter)) or self._rebuilder.local_shard(
            parameter, index
        )
        self._local_shards[id(parameter)] = shard
        if len(shard.boxes) != 1 or not tensor_bytes.is_flat(shard.views[0]):
            return None
        view = shard.views[0]
        local = self._allocated(index, view.nbytes, lambda: torch.empty_like(view))
        if not self._rebuilder.targets.bulk.add_fresh(local, shard.boxes[0], index):
            return None
        return (
            torch_private.like(parameter, local) if torch_private.is_dtensor(parameter) else local
        )

    def _allocated(self, index: int, nbytes: int, make: Callable[[], torch.Tensor]) -> torch.Tensor:
        return tensor_bytes.allocated(make, nbytes, lambda: self._tree.path(index))

    def _nested(self, parameter: Any, named: NamedParameter, index: int) -> Any:
        """Rebuild a container in the state.

        A tensor shaped like a DTensor parameter is sharded alike.
        """
        entry = self._tree.entries[index]
        if self._tree.is_subclass(index):
            return self._subclass(parameter, named, index)
        if torch_private.is_dtensor(parameter) and entry.kind == CONTAINER:
            child = functools.partial(self._nested, parameter, named)
            return build(self._tree, index, self._rebuilder.decoder, child)
        if torch_private.is_dtensor(parameter) and entry.kind == TENSOR and not entry.flags & NUMPY:
            shape = tuple(shards.local_part(parameter).shape) if self._is_per_rank else named.shape
            if entry.detail == shape:
                return self._tensor(parameter, "", {named: index}, None)
        return self._rebuilder.value(index)

    def _tensor(
        self, parameter: Any, key: Key, sources: dict[NamedParameter, int], old: Any
    ) -> torch.Tensor:
        """State with the saved dtype, laid out as the optimizer itself would have made it."""
        named, index = next(iter(sources.items()))
        entry, targets = self._tree.entries[index], self._rebuilder.targets
        scalar = not entry.detail and not entry.flags & SHARDED
        scalar &= key in SCALAR_STATE or bool(named.shape)
        if scalar:
            tensor = targets.fresh(index, None)
            for other in sources.values():  # Parameters that are flattened together share a step.
                if len(sources) > 1:
                    targets.fill(shards.whole(tensor), other)
            return tensor
        dtype = self._dtype(parameter, named, index)
        is_as_saved = DTYPE_NAMES.get(parameter.dtype) == entry.type and entry.detail == named.shape
        if old is None and is_as_saved and not named.cut and parameter.layout is torch.strided:
            made = self._like(parameter, index)
            if made is not None:
                return made
        shape = named.local_shape if named.cut else tuple(parameter.shape)
        local = tuple(shards.local_part(parameter).shape) if not named.cut else shape
        is_padded = not self.pairs.grown.keys().isdisjoint(sources)
        as_saved = self.pairs.grown.get(named, local if self._is_per_rank else named.shape)
        is_shaped = entry.detail == as_saved
        is_sharded = is_shaped and (named.cut or torch_private.is_dtensor(parameter))
        tie = self._tree.copy_of(index), dtype, id(parameter) if is_sharded else None
        if is_shaped:
            if tie in self._made and len(sources) == 1:
                return self._made[tie]
            reusable = isinstance(old, torch.Tensor) and (old.shape, old.dtype) == (shape, dtype)
            if (
                reusable
                and not is_padded
                and (self._reuses_state or is_sharded)
                and not is_subclass(old)
                and targets.can_overwrite(self._rebuilder.local_shard(old, index))
            ):
                tensor = old
            else:
                make = (
                    functools.partial(torch.zeros, shape, dtype=dtype, device=parameter.device)
                    if named.cut
                    else functools.partial(_dense_like, parameter, dtype)
                )
                tensor = self._allocated(index, math.prod(local) * dtype.itemsize, make)
                if is_padded:
                    shards.local_part(tensor).zero_()
            for part, source in sources.items():
                cut = None if self._is_per_rank else part.cut
                shard = cut(tensor) if cut else self._rebuilder.local_shard(tensor, index)
                targets.fill(
                    shards.leading_corner(shard, self.pairs.grown.get(part, shard.shape)), source
                )
            self._made[tie] = tensor
            return tensor
        if len(sources) > 1:
            what = (f"has shape {entry.detail}", "belongs to a flat parameter")
            self._mismatches.mismatched[self._tree.path(index)] = what
        if tie not in self._made:
            self._made[tie] = tensor_bytes.empty(
                entry.detail, DTYPE_NAMES[dtype], parameter.device, lambda: self._tree.path(index)
            )
            targets.fill(shards.whole(self._made[tie]), index)
        tensor = self._made[tie]
        if torch_private.is_dtensor(parameter):
            return torch_private.replicated(parameter, tensor)
        return tensor
