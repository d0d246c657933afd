"""Reads the caller's state into the live tree, and refuses what could not be restored exactly."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Container, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shardkeep.common import torch_private
from shardkeep.common.schema import NUMPY, PARAMETER, PARTIAL, Key
from shardkeep.errors import CheckpointError, UnsupportedStateError, UsageError
from shardkeep.state import frozen_base, generators, handlers, model_configs, shards
from shardkeep.state.live import (
    ContainerNode,
    LiveNode,
    ObjectNode,
    OptimizerNode,
    PerRankNode,
    StageOptimizer,
    TensorNode,
    ValueNode,
    is_data,
)
from shardkeep.state.markers import RNG, PerRank, Sharded, Stages, Trainable, kept_by, parts_of
from shardkeep.state.modules import ModuleState, joined_entries, stepped_tensor
from shardkeep.state.optimizers import by_name, discovery, kinds, omissions, schedulers
from shardkeep.state.optimizers.parameters import ParameterNames
from shardkeep.state.pending_tensors import Path, PendingTensors
from shardkeep.state.problems import Refusal
from shardkeep.state.shards import LocalShard
from shardkeep.state.state_dicts import StateDicts
from shardkeep.state.subclasses.layout import SubclassLayout, require_known
from shardkeep.state.tensor_table import TensorTable
from shardkeep.state.values import buffer_list, containers, decoding, encoding

_TENSORS = (torch.Tensor, Sharded)
_SCALARS = {type(None), bool, int, float}
_SEQUENCES = {list, tuple, deque}


@dataclass(frozen=True)
class Captured:
    """A live state as it was at one moment. It refers to the tensors, and does not copy them."""

    root: LiveNode
    table: TensorTable
    classes: containers.Classes
    warnings: list[str]
    """Warnings about whatever the state holds and a checkpoint of it will lack."""
    arrays: list[Any]
    """The numeric NumPy arrays inside plain values, which are not in the tensor table."""
    modules: list[tuple[Path, ModuleState]]
    optimizers: list[OptimizerNode]

    def changed_frozen(self) -> list[str]:
        """The paths of the frozen weights that this rank has only now found to have changed."""
        return [_joined(*path, name) for path, it in self.modules for name in it.newly_changed]

    def keep_frozen(self, paths: Container[str]) -> None:
        """Have later captures include the frozen weights that other ranks have found changed."""
        for path, module in self.modules:
            names = (name for name in module.frozen if _joined(*path, name) in paths)
            module.baselines.mark_changed(stepped_tensor(module.parameters[name]) for name in names)


def capture(state: Any, world_size: int, *, restoring: bool = False) -> Captured:
    """Build the live tree. For a restore, `state` may also be one object, such as a module."""
    return _Capturer(world_size, restoring).run(state)


def _is_stock(kind: type[RNG]) -> bool:
    return kind.state_dict is RNG.state_dict and kind.load_state_dict is RNG.load_state_dict


class _Capturer:
    def __init__(self, world_size: int, restoring: bool) -> None:
        self._restoring = restoring
        # The current position in the state.
        self._path: list[Any] = []
        self._above: list[int] = []
        self._per_rank = False
        self._optimizer_finder = discovery.OptimizerFinder()
        # The results so far.
        self._classes: containers.Classes = {}
        self._warnings: list[str] = []
        self._arrays: list[Any] = []
        self._state_dicts = StateDicts(world_size, restoring=restoring)
        self._table = TensorTable(world_size, restoring=restoring)
        self._subclass_layout = SubclassLayout(self._table.shard_finder)
        self._generators: list[tuple[PerRankNode, list[Any]]] = []
        self._tensors = PendingTensors(self._table)
        self._modules: list[tuple[Path, ModuleState]] = []
        self._optimizers: list[tuple[OptimizerNode, list[Any], bool]] = []
        self._schedulers: list[tuple[ObjectNode, list[Any]]] = []

    def run(self, state: Any) -> Captured:
        split = containers.split(state, self._classes) if isinstance(state, dict) else None
        is_object = handlers.is_stateful(state) or isinstance(state, Stages | Trainable)
        if not (split or (self._restoring and is_object)):
            raise UsageError(
                f'The state must be a dict, such as {{"model": model}}, not {type(state).__name__}.'
            )
        self._state_dicts.call_all(dict(split.items) if split else state)
        try:
            root = self._branch(state, split) if split else self.expand(state)
            self._tensors.replace_unsharded(self._modules)
            # Addresses are read only now, because one object's `state_dict` may move the memory of
            # another's tensors.
            self._fill_table()
            known = dict(self._classes)
            self._name_optimizers()
            self._fill_table(None if self._restoring else known)
            self._read_generators()
        except Refusal as refusal:
            where = _joined(*self._path, *reversed(refusal.keys)) or "The state"
            raise UnsupportedStateError(
                f"{where} is {refusal.what}, which cannot be stored or restored exactly. "
                f"Nothing was written or changed. {refusal.remedy}"
            ) from None
        return Captured(
            root=root,
            table=self._table,
            classes=self._classes,
            warnings=self._warnings,
            arrays=self._arrays,
            modules=self._modules,
            optimizers=[optim for optim, _, _ in self._optimizers],
        )

    def _read_generators(self) -> None:
        """Read each `RNG`. This comes last, when it is known which devices the state is on."""
        held, self._per_rank = self._table.accelerators(), True
        self._path = []
        for own, path in self._generators:
            inner = self._expand_at(path, generators.state_of(held))
            own.inner = ObjectNode(own.value, inner, functools.partial(generators.load, held))
        self._fill_table()

    def _fill_table(self, known: containers.Classes | None = None) -> None:
        """Add the pending tensors to the table. Each subclass found adds its inner tensors.

        If `known` is given, a subclass that needs a class outside it is refused.
        """
        while len(self._table) < len(self._tensors.nodes):
            before = len(self._table.subclasses)
            self._path = []  # A refusal brings the tensor's whole path.
            self._tensors.extend_table(self._modules)
            for number in self._table.subclasses[before:]:
                self._flatten_subclass(number, known)

    def _flatten_subclass(self, number: int, known: containers.Classes | None) -> None:
        (above, key, _), dense = self._tensors.locations[number], self._tensors.nodes[number]
        self._path, self._per_rank, needed = [*above, key], False, containers.Classes()
        self._above = [0] * len(self._path)
        parts, flags = self._subclass_layout.describe(self._tensors.memories[number], needed)
        if known is not None:
            require_known(needed, known)
        containers.add(needed, self._classes)
        dense.parts = self._branch(parts, containers.Split(parts.tag, parts.detail, parts.items()))
        dense.parts.flags = flags
        for part in dense.parts.children.values():
            if isinstance(part, TensorNode):
                part.flags = dense.flags

    def _name_optimizers(self) -> None:
        """Key each optimizer's state by parameter name, and link each scheduler to its optimizer.

        This follows the walk, because a parameter's name may come from any other entry.
        """
        stages = [stage for optim, _, _ in self._optimizers for stage in optim.stages]
        locations = self._tensors.locations
        names = ParameterNames(stages, self._modules, locations)
        for optim, path, own in self._optimizers:
            self._path, self._per_rank = path, own
            optim.by_name = by_name.branch(
                optim,
                names,
                self._expand_at,
                None if own else self._tensors.set_shard,
                self._modules,
            )
            self._warnings += omissions.of(optim, _joined(*path), self._modules, locations)
            self._warnings += omissions.of_wrapped(optim, _joined(*path), stages, locations)
        by_groups: dict[Hashable, tuple[OptimizerNode, list[Any]]] = {}
        for optim, path, _ in self._optimizers if self._schedulers else ():
            key = discovery.groups_of(stage.optimizer for stage in optim.stages)
            by_groups.setdefault(key, (optim, path))
        for stateful, path in self._schedulers:
            self._path = path
            self._link(stateful, by_groups.get(discovery.groups_of(stateful.schedules)))

    def expand(self, value: Any) -> LiveNode:
        if type(value) in _SCALARS:
            return ValueNode(value, buffer_list.joined(value))
        if type(value) in _SEQUENCES:
            return self._plain_or_branch(value)
        if (
            type(value) is dict
            and not (self._per_rank or self._optimizer_finder)
            and _begins_with_tensor(value)
        ):
            return self._branch(value, containers.Split("dict", (), value.items()))
        if isinstance(value, _TENSORS) or shards.declares_shards(value):
            return self._tensor(value)
        if isinstance(value, LocalShard):
            if self._per_rank:
                raise Refusal("an FSDP1 parameter inside PerRank", "Leave out the PerRank.")
            return self._dense(value, value)
        if decoding.is_numeric_array(value):
            return self._dense(value, shards.whole(_as_tensor(value)), NUMPY)
        if isinstance(value, RNG) and _is_stock(type(value)):
            self._generators.append((PerRankNode(value, ValueNode(None, b"")), list(self._path)))
            return self._generators[-1][0]
        if isinstance(value, PerRank | RNG):
            return self._per_rank_node(value)
        parts = parts_of(value)
        if isinstance(parts[0], torch.nn.Module):
            return self._module(value, parts)
        if isinstance(value, Stages) and not isinstance(parts[0], torch.optim.Optimizer):
            inner = self.expand(self._take_state_dict(parts, schedulers.joined))
            stateful = ObjectNode(value, inner, functools.partial(schedulers.load_each, parts))
            return self._scheduler(stateful, parts)
        if isinstance(value, Stages) or discovery.is_zero(value):
            stages = [discovery.stage_optimizer(part) for part in parts]
            load = functools.partial(discovery.load_each, stages)
            return ObjectNode(value, self._optimizer(None, stages), load)
        if handlers.is_stateful(value):
            is_per_rank = handlers.of(value).is_per_rank and not self._per_rank
            return self._per_rank_node(value) if is_per_rank else self._object(value)
        if isinstance(value, dict) and (stage := self._optimizer_finder.owner(value)):
            return self._optimizer(value, [stage])
        return self._plain_or_branch(value)

    def _expand_at(self, keys: list[Any], value: Any) -> LiveNode:
        """Call `expand` on a value at these keys below the current path, outside the main walk."""
        path, above = self._path, self._above
        self._path = [*path, *keys]
        self._above = [0] * len(self._path)
        live = self.expand(value)
        self._path, self._above = path, above
        return live

    def _tensor(self, value: Any) -> TensorNode:
        if self._per_rank and torch_private.is_sharded_tensor(value):
            raise Refusal("a ShardedTensor inside PerRank", "Leave out the PerRank.")
        if self._per_rank and shards.declares_shards(value):
            raise Refusal("a tensor that declares its shards, in PerRank", "Leave out the PerRank.")
        local = shards.local_part(value) if self._per_rank or type(value) is Sharded else value
        flags = PARAMETER if torch_private.is_parameter(local) else 0
        return self._dense(value, local if self._per_rank else value, flags)

    def _dense(self, value: Any, memory: Any, flags: int = 0) -> TensorNode:
        *above, key = self._path or [""]
        return self._tensors.add((tuple(above), key, value), memory, flags)

    def _plain_or_branch(self, value: Any) -> LiveNode:
        # A dict stays a container node, so that ranks may have different keys and still share the
        # values that are equal.
        whole = type(value) is not dict or self._per_rank or len(value) > encoding.MAX_DICT_ENTRIES
        whole = whole and not _shows_tensor(value) and not self._optimizer_finder.may_be_in(value)
        if whole and (plain := self._plain(value)):
            return plain
        split = containers.split(value, self._classes)
        if split is None:
            raise Refusal(f"a {type(value).__name__} that holds a tensor", "Store plain data.")
        branch = self._branch(value, split)
        if (_plain_nodes(branch) or 0) > encoding.MAX_DICT_ENTRIES:
            return self._plain(value) or branch
        return branch

    def _plain(self, value: Any) -> ValueNode | None:
        """Encode the value as one node. Returns None if an item needs a node of its own."""
        own: containers.Classes = {}
        encoder = encoding.Encoder(own, self._above, inline=type(value) in _SEQUENCES)
        try:
            encoded = encoder.encode(value)
        except encoding.NotPlain:
            return None
        if 0 < len(encoder.arrays) <= encoding.MAX_ARRAY_ENTRIES:
            return None
        self._arrays += encoder.arrays
        containers.add(own, self._classes)
        return ValueNode(value, encoded, own or None)

    def _branch(self, value: Any, split: containers.Split) -> ContainerNode:
        encoding.descend(value, self._above)
        children: dict[Key, LiveNode] = {}
        path, nodes = tuple(self._path), self._tensors.nodes
        memories, locations = self._tensors.memories, self._tensors.locations
        common = () if self._per_rank else _common_tensors()
        is_parameter = torch_private.is_parameter
        for key, item in split.items:
            if type(item) in common and type(key) is str:  # An inlined `expand`, for speed.
                children[key] = dense = TensorNode(item, len(nodes), PARAMETER * is_parameter(item))
                nodes.append(dense)
                memories.append(item)
                locations.append((path, key, item))
                continue
            self._path.append(key)
            name = key if type(key) is str else encoding.to_key(key, self._classes)
            if name in children:
                raise Refusal("one of two keys that cannot be told apart", "Use other keys.")
            children[name] = self.expand(item)
            self._path.pop()
        self._above.pop()
        return ContainerNode(value, split.tag, split.detail, children)

    def _take_state_dict(self, value: Any, read: Any) -> Any:
        if id(value) in self._above:
            raise Refusal(f"a {type(value).__name__} that contains itself", "Break the cycle.")
        try:
            return read(value)
        except (CheckpointError, Refusal):
            raise
        except Exception as error:
            where = _joined(*self._path) or "the state"
            raise CheckpointError(
                f"`state_dict()` of {where} raised {type(error).__name__}: {error}"
            ) from error

    def _object(self, value: Any) -> ObjectNode:
        state, finder = self._take_state_dict(value, self._state_dicts.of_object)
        before = len(self._optimizers)
        outer, self._optimizer_finder = self._optimizer_finder, finder
        encoding.descend(value, self._above)
        load = handlers.of(value).load_state_dict
        load = functools.partial(load, value) if load else value.load_state_dict
        stateful = ObjectNode(value, self.expand(state), load)
        self._above.pop()
        self._optimizer_finder = outer
        steps = isinstance(getattr(value, "optimizer", None), torch.optim.Optimizer)
        if steps and len(self._optimizers) == before and is_data(stateful.inner, scalars=True):
            return self._scheduler(stateful, (value,))
        return stateful

    def _per_rank_node(self, value: Any) -> PerRankNode:
        """Walk a `PerRank`, or an object that is saved as if it were in one."""
        outer, self._per_rank = self._per_rank, True
        inner = self.expand(value.value) if isinstance(value, PerRank) else self._object(value)
        self._per_rank = outer
        return PerRankNode(value, inner)

    def _scheduler(self, stateful: ObjectNode, parts: tuple[Any, ...]) -> ObjectNode:
        if (
            isinstance(stateful.inner, ContainerNode)
            and stateful.inner.tag == "dict"
            and not self._per_rank
        ):
            stateful.schedules = tuple(part.optimizer for part in parts)
            self._schedulers.append((stateful, list(self._path)))
        return stateful

    def _link(self, stateful: ObjectNode, found: tuple[OptimizerNode, list[Any]] | None) -> None:
        """Store a scheduler's kind, and the path of the optimizer whose groups its lists follow."""
        assert isinstance(stateful.inner, ContainerNode)
        first, keys = parts_of(stateful.value)[0], []
        if found:
            optim, path = found
            stateful.schedules = tuple(stage.optimizer for stage in optim.stages)
            keys = [encoding.to_key(key, self._classes) for key in path]
        elif isinstance(stateful.value, Stages):
            raise Refusal(
                "a Stages of schedulers without their optimizers",
                "Put a Stages of those in the state too, in the same order.",
            )
        # Another object with an `optimizer`, such as a trainer, may change its class freely.
        kind = kinds.kind_of(first) if kinds.is_scheduler(first) else None
        stateful.inner.detail = schedulers.Link(tuple(keys), kind).detail()

    def _optimizer(self, value: Any, stages: list[StageOptimizer]) -> OptimizerNode:
        optim = OptimizerNode(value, stages)
        self._optimizers.append((optim, list(self._path), self._per_rank))
        return optim

    def _module(self, value: Any, modules: tuple[Any, ...]) -> ObjectNode:
        ask = functools.partial(self._state_dicts.of_module, kept=kept_by(value))
        states = [self._take_state_dict(module, ask) for module in modules]
        entries = joined_entries(states)
        for state in states:
            self._modules.append(((*self._path,), state))
            self._warnings += state.warnings(self._path, saving=not self._restoring)
        split = containers.split_state_dict(entries, self._classes)
        branch = self._branch(
            value, split._replace(items=entries.items()) if self._restoring else split
        )
        branch.flags = PARTIAL if isinstance(value, Trainable) else 0
        branch.value = entries
        for state in states:
            if state.frozen and not self._restoring:
                branch.detail += tuple(frozen_base.fingerprint(state, self._table.shard_finder))
            if not self._restoring:
                branch.detail += tuple(model_configs.detail_of(state))
            for name in state.parameters:
                if isinstance(child := branch.children.get(name), TensorNode):
                    child.flags |= PARAMETER
        return ObjectNode(value, branch, None, modules=tuple(states))


def _joined(*keys: Any) -> str:
    return "/".join(map(str, keys))


def _as_tensor(array: np.ndarray[Any, Any]) -> torch.Tensor:
    """A tensor that shares the array's memory, or a copy if torch cannot view that memory."""
    awkward = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    if awkward or not array.flags.writeable:
        array = array.copy()
    return torch.from_numpy(array.view(array.dtype.name))


def _common_tensors() -> tuple[type | None, ...]:
    return torch.Tensor, torch.nn.Parameter, torch_private.dtensor_class()


def _begins_with_tensor(value: dict[Any, Any]) -> bool:
    """A shortcut for the commonest dict, a parameter's state in an optimizer."""
    return type(next(iter(value.values()), None)) in _common_tensors()


def _shows_tensor(value: Any) -> bool:
    """A shortcut for a row of a replay buffer, which spares a failing attempt to encode it."""
    return type(value) in _SEQUENCES and len(value) > 0 and type(value[0]) in _common_tensors()


def _plain_nodes(live: LiveNode) -> int | None:
    if not isinstance(live, ContainerNode):
        return 1 if isinstance(live, ValueNode) else None
    total = 1
    for child in live.children.values():
        if (count := _plain_nodes(child)) is None:
            return None
        total += count
    return total
