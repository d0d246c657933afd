"""Rebuilds a live optimizer's state dict from a checkpoint, with no step and no gather."""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from shardkeep.common import tensor_bytes, torch_private
from shardkeep.common.schema import CONTAINER, NUMPY, SHARDED, TENSOR, Entry, Key, Shape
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
    Parameter,
    SavedOptimizer,
    build,
    merged,
    same_options,
)
from shardkeep.state.restore import keys
from shardkeep.state.restore.rebuild import Rebuilder
from shardkeep.state.subclasses.flatten import is_subclass

_SHAPED_LIKE_PARAMETER = ("exp_avg", "momentum_buffer", "square_avg", "sum", "prev", "ax")
"""In the optimizers of `torch.optim`, these have the shape of their parameter."""
Matches = dict[NamedParameter, keys.Listed]
_START_AFRESH = "Name that state in `skip=`, so that it starts afresh."


def _dense_like(parameter: Any, dtype: torch.dtype) -> torch.Tensor:
    if not is_subclass(parameter):
        return torch.empty_like(parameter, dtype=dtype)
    local = torch.empty(shards.local_part(parameter).shape, dtype=dtype, device=parameter.device)
    return torch_private.like(parameter, local) if isinstance(parameter, DTensor) else local


def state_tensors(optim: OptimizerNode) -> Iterator[TensorNode]:
    """The tensors that lie directly in some parameter's state."""
    state = optim.by_name.children["state"] if optim.by_name else None
    assert isinstance(state, ContainerNode)
    for entry in state.children.values():
        if type(entry) is ContainerNode:
            yield from (child for child in entry.children.values() if type(child) is TensorNode)


class OptimizerMatch:
    """Pairs a live optimizer's parameters with saved ones, and builds the state dict to load."""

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
        self.saved = saved
        self.path, self._prefix = self._tree.path(index), self._tree.prefix(index)
        self._is_per_rank = rebuilder.is_per_rank(index)
        self._is_torchs = type(optim.stages[0].inner).__module__.startswith("torch.optim.")
        self._has_torchs_step = torch_private.is_from(optim.stages[0].inner.step, "torch.optim.")
        self._expected_shapes: list[tuple[str, StageOptimizer, torch.Tensor, tuple[int, ...]]] = []
        """The parameters whose state fits only if their module resizes them as it loads."""
        self._skipped: set[NamedParameter] = set()
        """The parameters that keep their live state because of `skip=`."""
        self._grown: dict[NamedParameter, Shape] = {}
        """The saved shape of each parameter whose state is padded with zeros."""
        self._matches = self._pair(optim)
        self.is_refused = self.path in self._mismatches.mismatched
        """Whether the optimizer as a whole does not fit."""
        if not self.is_refused:
            self._check(optim)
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

    def check_resized_parameters(self) -> None:
        """After the loads: drop and report the state of parameters that kept another shape."""
        report = self._rebuilder.report
        for path, stage, parameter, shape in self._expected_shapes:
            if tuple(parameter.shape) != shape:
                stage.inner.state.pop(parameter, None)
                report.mismatched.append(path)
                report.details.append(
                    f"{path} has shape {shape}, but its parameter has {tuple(parameter.shape)}."
                )

    def _pair(self, optim: OptimizerNode) -> Matches:
        """Pair live and saved parameters by name.

        Where one side has no names they are paired by position, if the groups have the same sizes.
        """
        mine = [group for group in self.saved.groups if self._tree.is_among(group.holders)]
        ordered = merged(mine or self.saved.groups)
        flat = [(g, p) for g in ordered for p in g.parameters]
        sizes = [len(pairs) for stage in optim.stages for pairs in stage.groups]
        alike = sizes == [len(group.parameters) for group in ordered]
        alike &= all(group.is_ordered for group in ordered)
        live = [named for *_, named in discovery.positions(optim)]
        groups, is_ours = [*mine, *self.saved.groups], self.saved.is_ours
        matches = keys.of_parameters(live, groups, is_ours=is_ours, saved_as=self._saved_as)
        used = {parameter.key for _, parameter in matches.values()}
        for position, named in enumerate(live):
            if named not in matches and alike:
                key = flat[position][1].key
                if key not in used and (isinstance(key, int) or not named.names):
                    matches[named] = flat[position]
        in_order = [p.key for _, p in flat] == [s in matches and matches[s][1].key for s in live]
        if difference := self._other_kind(optim, matches):
            self._mismatches.add(self.path, *difference, kinds.REMEDY)
        elif isinstance(optim.stages[0].inner, torch.optim.LBFGS) and not in_order:
            what = ("has one history over its parameters in their order", "another order")
            self._mismatches.mismatched[self.path] = what
        return matches

    def _check(self, optim: OptimizerNode) -> None:
        """Report the parameters whose state is missing or does not fit, and unexpected state."""
        matches, skip = self._matches, self._rebuilder.skip
        self._mismatches.passed_over.update(
            at for key, at in self.saved.state.items() if not skip.covers(str(key))
        )
        for position, (stage, _, tensor, named) in enumerate(discovery.positions(optim)):
            paths = [f"{self._prefix}state/{name}" for name in named.names or [str(position)]]
            parameter = matches[named][1] if named in matches else None
            shape = None
            if parameter:
                shape = named.shape if is_lazy(tensor) else self._saved_shape(parameter, named)
            if self._is_skipped(named, parameter, paths, fits=shape == named.shape):
                self._skipped.add(named)
                if parameter:
                    self._take(parameter)
            elif parameter is None or shape is None:
                self._mismatches.missing.append(paths[0])
            elif shape != named.shape and self._may_grow(named, paths, shape):
                self._grown[named] = shape
                if not self._check_padding(parameter, paths[0], shape):
                    self._take(matches.pop(named)[1])
            elif shape in map(self._rebuilder.saved_shapes.get, named.names):
                self._expected_shapes.append((paths[0], stage, tensor, shape))
            elif shape != named.shape:
                self._mismatches.add_shapes(paths[0], shape, named.shape)
                self._take(matches.pop(named)[1])

    def _other_kind(self, optim: OptimizerNode, matches: Matches) -> kinds.Difference | None:
        """Compare each live group with the saved one that it would continue, or else the first."""
        for stage in optim.stages if self.saved.groups else ():
            for g, pairs in enumerate(stage.groups):
                found = (matches[named] for _, named in pairs if named in matches)
                group, parameter = next(found, (self.saved.groups[0], None))
                if group.kind is not None:
                    difference = kinds.of_names(group.kind, stage.inner)
                else:
                    index = self.saved.state.get(parameter.key, -2) if parameter else -2
                    state, settings = self._tree.children(index), discovery.options(stage, g)
                    difference = kinds.of_optimizers(group.options, state, stage.inner, settings)
                if difference:
                    return difference
        return None

    def _is_skipped(
        self, named: NamedParameter, parameter: Parameter | None, paths: list[str], *, fits: bool
    ) -> bool:
        """Whether `skip=` names any of this state, or names a parameter that it does not fit."""
        if not (skip := self._rebuilder.skip):
            return False
        index = self.saved.state.get(parameter.key, -2) if parameter else -2
        if not skip.entries.isdisjoint((index, *self._tree.children(index).values())):
            return True
        return any(map(skip.covers, paths if fits else [*paths, *named.names]))

    def _may_grow(self, named: NamedParameter, paths: list[str], shape: Shape) -> bool:
        is_named = any(map(self._rebuilder.grow.covers, [*paths, *self._saved_as(named)]))
        return is_named and shards.fits_in(shape, named.shape)

    def _check_padding(self, parameter: Parameter, path: str, shape: Shape) -> bool:
        """Only the algorithm knows how state of another shape than its parameter's would grow."""
        tree = self._tree
        for key, index in tree.children(self.saved.state.get(parameter.key, -2)).items():
            entry = tree.entries[index]
            is_dense = entry.kind == TENSOR and not tree.is_subclass(index)
            if tree.children(index) or (is_dense and entry.detail not in ((), shape)):
                there = f"has {key!s}, which is no plain tensor of the parameter's shape,"
                self._mismatches.add(path, there, "would have to grow", _START_AFRESH)
                return False
        return True

    def _saved_as(self, named: NamedParameter) -> Iterator[str]:
        """The names under which the parameter's state may be stored.

        A tied parameter's state is stored under only one of its names, which this state may lack.
        """
        former_paths = self._rebuilder.former_paths
        names = (
            [former_paths.get(name, name) for name in named.names] if former_paths else named.names
        )
        yield from names
        if self.saved.is_ours:
            yield from (other for name in names for other in self._ties.get(name, ()))

    @functools.cached_property
    def _ties(self) -> dict[str, list[str]]:
        """For each saved tensor's path, all the paths that it had."""
        paths: dict[int, list[str]] = {}
        for path, index in self._tree.tensors.items():
            # A subclass is tied if its inner tensors are.
            parts = self._tree.children(index).values()
            first = next((at for at in parts if self._tree.entries[at].kind == TENSOR), index)
            tie = self._tree.entries[first].tie
            paths.setdefault(first if tie < 0 else tie, []).append(path)
        return {path: tied for tied in paths.values() for path in tied}

    def _saved_parameter(self, named: NamedParameter) -> Entry | None:
        """The entry of the parameter itself, if the source has it under the live name."""
        tensors = self._tree.tensors
        return next((self._tree.entries[tensors[n]] for n in named.names if n in tensors), None)

    def _dtype(self, parameter: Any, named: NamedParameter, index: int) -> torch.dtype:
        """The saved one, unless the state follows a cast of its parameter.

        Another tool's file does not say what the optimizer had. There the state is cast as in
        `load_state_dict`, except that an optimizer from outside torch keeps wider state.
        """
        name = self._tree.entries[index].type
        dtype, was = tensor_bytes.dtype_of(name), self._matches[named][1].dtype
        if was is not None or dtype is parameter.dtype:
            return parameter.dtype if name == was else dtype
        if not (dtype.is_floating_point and parameter.dtype.is_floating_point):
            return dtype
        entry, is_narrower = self._saved_parameter(named), dtype.itemsize <= parameter.itemsize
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
        entry = self._saved_parameter(named)
        unwraps = bool(entry and entry.kind == CONTAINER) and not is_subclass(parameter)
        self._rebuilder.take(index)
        subclasses = self._rebuilder.subclasses
        return subclasses.like(parameter, index, unwraps=unwraps, is_per_rank=self._is_per_rank)

    def _saved_shape(self, parameter: Parameter, named: NamedParameter) -> tuple[int, ...]:
        """The shape of the parameter that the state was saved for; the live one if it is unknown.

        Our checkpoints store it. Another tool's file may have the parameter itself. The state tells
        it only for torch's own algorithms: others keep moments of any shape, such as low-rank ones.
        """
        if parameter.shape is not None:
            return parameter.shape
        if self._has_torchs_step:
            state = self._tree.children(self.saved.state.get(parameter.key, -2))
            for key in _SHAPED_LIKE_PARAMETER:
                if key in state and self._tree.entries[state[key]].kind == TENSOR:
                    return self._tree.entries[state[key]].detail
            return named.shape
        entry = self._saved_parameter(named)
        return entry.detail if entry and entry.kind == TENSOR else named.shape

    def _take(self, parameter: Parameter) -> int | None:
        index = self.saved.state.get(parameter.key)
        if index is not None:
            self._mismatches.taken.update(self._tree.variants(index))
        return index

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
            restored = [it for it in parts if it in self._matches and it not in self._skipped]
            if len(restored) == len(parts):
                entry = self._entry(parameter, parts, entry)
            elif not self._skipped.isdisjoint(parts):
                for named in restored:
                    path, here = f"{self._prefix}state/{named.names[0]}", "shares a flat parameter"
                    self._mismatches.add(path, "is apart from skipped state", here, _START_AFRESH)
            if entry is not None:
                state[number] = entry
        rest: dict[Any, Any] = {key: self._rebuilder.value(i) for key, i in self.saved.rest.items()}
        state.update(rest.pop("other_state", {}))
        state.update({key: self._rebuilder.value(i) for key, i in self.saved.shared().items()})
        groups = [self._group(stage, g) for g in range(len(stage.groups))]
        return {**stage.numbered, **rest, "state": state, "param_groups": groups}

    def _group(self, stage: StageOptimizer, g: int) -> dict[str, Any]:
        live = discovery.options(stage, g)
        sources = [
            self._matches[named][0] for _, named in stage.groups[g] if named in self._matches
        ]
        if not stage.groups[g]:
            sources = [self._empty[g]] if g in self._empty else []
        distinct = list({id(source): source for source in sources}.values())
        path, skip = f"{self._prefix}param_groups/{g}", self._rebuilder.skip
        wanted = [
            {key: it for key, it in group.options.items() if not skip.covers(f"{path}/{key}")}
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
            index = self._take(self._matches[named][1])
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
        if not (self._reuses_state or isinstance(old, DTensor)):
            return False
        if self._matches[named][1].dtype not in (None, DTYPE_NAMES.get(parameter.dtype)):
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
        return torch_private.like(parameter, local) if type(parameter) is DTensor else local

    def _allocated(self, index: int, nbytes: int, make: Callable[[], torch.Tensor]) -> torch.Tensor:
        return tensor_bytes.allocated(make, nbytes, lambda: self._tree.path(index))

    def _nested(self, parameter: Any, named: NamedParameter, index: int) -> Any:
        """Rebuild a container in the state.

        A tensor shaped like a DTensor parameter is sharded alike.
        """
        entry = self._tree.entries[index]
        if self._tree.is_subclass(index):
            return self._subclass(parameter, named, index)
        if isinstance(parameter, DTensor) and entry.kind == CONTAINER:
            child = functools.partial(self._nested, parameter, named)
            return build(self._tree, index, self._rebuilder.decoder, child)
        if isinstance(parameter, DTensor) and entry.kind == TENSOR and not entry.flags & NUMPY:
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
        is_padded = not self._grown.keys().isdisjoint(sources)
        as_saved = self._grown.get(named, local if self._is_per_rank else named.shape)
        is_shaped = entry.detail == as_saved
        is_sharded = is_shaped and (named.cut or isinstance(parameter, DTensor))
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
                    shards.leading_corner(shard, self._grown.get(part, shard.shape)), source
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
        if isinstance(parameter, DTensor):
            return torch_private.replicated(parameter, tensor)
        return tensor
