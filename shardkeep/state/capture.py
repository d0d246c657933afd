"""Reads the caller's state, once, into a tree; and refuses what could not come back exactly."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from shardkeep.common import tensor_bytes, torch_private
from shardkeep.common.placeholders import Refused, StoredTensor
from shardkeep.common.schema import NUMPY, PARAMETER, PARTIAL, Key
from shardkeep.errors import CheckpointError, UnsupportedStateError, UsageError, some
from shardkeep.state import generators, handlers, shards
from shardkeep.state.live import (
    Branch,
    Dense,
    Live,
    Member,
    Optim,
    Own,
    Plain,
    Stateful,
    is_data,
)
from shardkeep.state.markers import RNG, PerRank, Sharded, Stages, Trainable, kept_by, parts_of
from shardkeep.state.modules import ModuleState, joined_entries
from shardkeep.state.optimizers import by_name, discovery, omissions, schedulers
from shardkeep.state.optimizers.parameters import ParameterNames
from shardkeep.state.problems import Refusal
from shardkeep.state.shards import LocalShard
from shardkeep.state.state_dicts import StateDicts
from shardkeep.state.subclasses.layout import Describer, require_known
from shardkeep.state.tensor_table import Columns
from shardkeep.state.values import buffer_list, containers, decoding, encoding

_TENSORS = (torch.Tensor, Sharded)
_COMMON_TENSORS = {torch.Tensor, torch.nn.Parameter, DTensor}
_BARE_TENSORS = (torch.Tensor, torch.nn.Parameter)
_MOST_PLAIN_NODES = 1024
"""A dict with no tensors is one value beyond this size, so that it stays out of the manifest."""
_MOST_ARRAY_NODES = 256
"""A sequence with more small NumPy arrays than this, and no tensor, is one value likewise."""
_SCALARS = {type(None), bool, int, float}
_SEQUENCES = {list, tuple, deque}

Path = tuple[Any, ...]


@dataclass(frozen=True)
class Captured:
    """A live state as it was at one moment. It refers to the tensors, and does not copy them."""

    root: Live
    columns: Columns
    classes: containers.Classes
    warnings: list[str]
    """What the state holds that a checkpoint of it will lack."""
    arrays: list[Any]
    """The numeric NumPy arrays that lie inside plain values, and so are not in the columns."""
    modules: list[tuple[Path, ModuleState]]


def capture(state: Any, world_size: int, *, restoring: bool = False) -> Captured:
    """Walk the state. For a restore it may also be a module or the like, outside any dict."""
    return _Walk(world_size, restoring).through(state)


def _is_stock(kind: type[RNG]) -> bool:
    return kind.state_dict is RNG.state_dict and kind.load_state_dict is RNG.load_state_dict


class _Walk:
    def __init__(self, world_size: int, restoring: bool) -> None:
        self._restoring = restoring
        # Where the walk is now.
        self._path: list[Any] = []
        self._above: list[int] = []
        self._own = False
        self._nearby = discovery.Nearby()
        # What it has found.
        self._classes: containers.Classes = {}
        self._warnings: list[str] = []
        self._arrays: list[Any] = []
        self._answers = StateDicts(world_size, restoring=restoring)
        self._columns = Columns(world_size, restoring=restoring)
        self._describer = Describer(self._columns.cutter)
        self._generators: list[tuple[Own, list[Any]]] = []
        self._denses: list[Dense] = []
        self._tensors: list[Any] = []
        """By number, what the columns are to be read from."""
        self._places: list[tuple[Path, Any, Any]] = []
        """By number, the path of each tensor's container, its key there, and the live object."""
        self._modules: list[tuple[Path, ModuleState]] = []
        self._optimizers: list[tuple[Optim, list[Any], bool]] = []
        self._schedulers: list[tuple[Stateful, list[Any]]] = []

    def through(self, state: Any) -> Captured:
        split = containers.split(state, self._classes) if isinstance(state, dict) else None
        is_object = decoding.is_stateful(state) or isinstance(state, Stages | Trainable)
        if not (split or (self._restoring and is_object)):
            raise UsageError(
                f'The state must be a dict, such as {{"model": model}}, not {type(state).__name__}.'
            )
        self._answers.call_all(dict(split.items) if split else state)
        try:
            root = self._branch(state, split) if split else self.expand(state)
            self._replace_unsharded()
            # Only now, because one entry's `state_dict` may move the memory of another's tensors.
            self._read_columns()
            known = dict(self._classes)
            self._name_optimizers()
            self._read_columns(None if self._restoring else known)
            self._read_generators()
        except Refusal as refusal:
            where = _joined(*self._path, *reversed(refusal.keys)) or "The state"
            raise UnsupportedStateError(
                f"{where} is {refusal.what}, which cannot be stored or restored exactly. "
                f"Nothing was written or changed. {refusal.remedy}"
            ) from None
        found = self._classes, self._warnings, self._arrays, self._modules
        return Captured(root, self._columns, *found)

    def _read_generators(self) -> None:
        """This comes last, when it is known which devices the state is on."""
        held, self._own = self._columns.accelerators(), True
        self._path = []
        for own, path in self._generators:
            inner = self._expand_at(path, generators.state_of(held))
            own.inner = Stateful(own.value, inner, functools.partial(generators.load, held))
        self._read_columns()

    def _replace_unsharded(self) -> None:
        """Between a forward and a backward pass, FSDP2 shows temporary copies of its parameters."""
        modules = {path for path, _ in self._modules}
        places = enumerate(self._places)
        bare = [n for n, (at, _, it) in places if type(it) in _BARE_TENSORS and at not in modules]
        copies = torch_private.unsharded_copies() if bare else {}
        for number in bare if copies else ():
            path, key, tensor = self._places[number]
            if tensor.layout is torch.strided and torch_private.storage_id(tensor) in copies:
                whole, sharded, module = copies[torch_private.storage_id(tensor)]
                if (tensor.shape, tensor.stride()) != (whole.shape, whole.stride()):
                    self._path = [*path, key]
                    raise Refusal("a view of a temporary FSDP2 copy", "Use shardkeep.Trainable.")
                if self._restoring:
                    module.reshard()
                self._tensors[number], self._places[number] = sharded, (path, key, sharded)
                self._denses[number].flags |= PARAMETER

    def _read_columns(self, known: containers.Classes | None = None) -> None:
        """Composites show only now, and add their parts. `known` has all that they may need."""
        while len(self._columns) < len(self._tensors):
            before = len(self._columns.composites)
            self._extend_columns()
            for number in self._columns.composites[before:]:
                self._take_apart(number, known)

    def _take_apart(self, number: int, known: containers.Classes | None) -> None:
        (above, key, _), dense = self._places[number], self._denses[number]
        self._path, self._own, needed = [*above, key], False, containers.Classes()
        self._above = [0] * len(self._path)
        parts, flags = self._describer.describe(self._tensors[number], needed)
        if known is not None:
            require_known(needed, known)
        containers.add(needed, self._classes)
        dense.parts = self._branch(parts, containers.Split(parts.tag, parts.detail, parts.items()))
        dense.parts.flags = flags
        for part in dense.parts.children.values():
            if isinstance(part, Dense):
                part.flags = dense.flags

    def _extend_columns(self) -> None:
        try:
            self._columns.extend(self._tensors[len(self._columns) :])
        except Refusal as refusal:
            above, key, _ = self._places[len(self._columns)]
            self._path = [*above, key]
            around = (state for path, state in self._modules if above[: len(path)] == path)
            if unsaved := [name for state in around for name in state.unsaved_on_meta()]:
                refusal.remedy += (
                    f" Then compute {some(unsaved)} again: no checkpoint holds a non-persistent "
                    "buffer, and `to_empty` leaves garbage in it."
                )
            raise

    def _name_optimizers(self) -> None:
        """This comes last, because a parameter's name may come from any other entry."""
        steppers = [one for optim, _, _ in self._optimizers for one in optim.members]
        names = ParameterNames(steppers, self._modules, self._places)
        for optim, path, own in self._optimizers:
            self._path, self._own = path, own
            optim.by_name = by_name.branch(
                optim, names, self._expand_at, None if own else self._cut, self._modules
            )
            self._warnings += omissions.of(optim, _joined(*path), self._modules, self._places)
        by_groups: dict[Hashable, tuple[Optim, list[Any]]] = {}
        for optim, path, _ in self._optimizers if self._schedulers else ():
            key = discovery.groups_of(one.optimizer for one in optim.members)
            by_groups.setdefault(key, (optim, path))
        for stateful, path in self._schedulers:
            self._path = path
            self._link(stateful, by_groups.get(discovery.groups_of(stateful.schedules)))

    def _cut(self, live: Dense, piece: LocalShard) -> None:
        """Let a tensor stand for a piece of a larger one."""
        self._tensors[live.number] = piece

    def expand(self, value: Any) -> Live:
        if type(value) in _SCALARS:
            return Plain(value, buffer_list.joined(value))
        if type(value) in _SEQUENCES:
            return self._plain_or_branch(value)
        if type(value) is dict and not (self._own or self._nearby) and _begins_with_tensor(value):
            return self._branch(value, containers.Split("dict", (), value.items()))
        if isinstance(value, _TENSORS):
            return self._tensor(value)
        if isinstance(value, LocalShard):
            if self._own:
                raise Refusal("an FSDP1 parameter inside PerRank", "Leave out the PerRank.")
            return self._dense(value, value)
        if isinstance(value, StoredTensor):
            piece = LocalShard(
                tensor_bytes.dtype_of(value.dtype), value.shape, (), (), stored=value
            )
            return self._dense(value, piece)
        if type(value) is Refused:
            return Plain(value, buffer_list.joined((decoding.REFUSED, value.name)))
        if decoding.is_numeric_array(value):
            return self._dense(value, shards.whole(_as_tensor(value)), NUMPY)
        if isinstance(value, RNG) and _is_stock(type(value)):
            self._generators.append((Own(value, Plain(None, b"")), list(self._path)))
            return self._generators[-1][0]
        if isinstance(value, PerRank | RNG):
            outer, self._own = self._own, True
            inner = self.expand(value.value) if isinstance(value, PerRank) else self._object(value)
            self._own = outer
            return Own(value, inner)
        parts = parts_of(value)
        if isinstance(parts[0], torch.nn.Module):
            return self._module(value, parts)
        if isinstance(value, Stages) and not isinstance(parts[0], torch.optim.Optimizer):
            inner = self.expand(self._ask(parts, schedulers.joined))
            stateful = Stateful(value, inner, functools.partial(schedulers.load_each, parts))
            return self._scheduler(stateful, parts)
        if isinstance(value, Stages) or discovery.is_zero(value):
            stages = [discovery.member(part) for part in parts]
            load = functools.partial(discovery.load_each, stages)
            return Stateful(value, self._optimizer(None, stages), load)
        if decoding.is_stateful(value):
            is_per_rank = handlers.of(value).is_per_rank and not self._own
            return self._per_rank_object(value) if is_per_rank else self._object(value)
        if isinstance(value, dict) and (member := self._nearby.owner(value)):
            return self._optimizer(value, [member])
        return self._plain_or_branch(value)

    def _expand_at(self, keys: list[Any], value: Any) -> Live:
        """`expand` for a value below an optimizer, at a depth that counts the whole path."""
        path, above = self._path, self._above
        self._path = [*path, *keys]
        self._above = [0] * len(self._path)
        live = self.expand(value)
        self._path, self._above = path, above
        return live

    def _tensor(self, value: Any) -> Dense:
        if self._own and torch_private.is_sharded_tensor(value):
            raise Refusal("a ShardedTensor inside PerRank", "Leave out the PerRank.")
        local = shards.local_part(value) if self._own or type(value) is Sharded else value
        flags = PARAMETER if torch_private.is_parameter(local) else 0
        return self._dense(value, local if self._own else value, flags)

    def _dense(self, value: Any, memory: Any, flags: int = 0) -> Dense:
        *above, key = self._path or [""]
        self._places.append((tuple(above), key, value))
        self._tensors.append(memory)
        self._denses.append(Dense(value, len(self._tensors) - 1, flags))
        return self._denses[-1]

    def _plain_or_branch(self, value: Any) -> Live:
        # A dict stays a branch, so that ranks may have different keys and share the equal values.
        whole = type(value) is not dict or self._own or len(value) > _MOST_PLAIN_NODES
        whole = whole and not _shows_tensor(value) and not self._nearby.may_be_in(value)
        if whole and (plain := self._plain(value)):
            return plain
        split = containers.split(value, self._classes)
        if split is None:
            raise Refusal(f"a {type(value).__name__} that holds a tensor", "Store plain data.")
        branch = self._branch(value, split)
        if (_plain_nodes(branch) or 0) > _MOST_PLAIN_NODES:
            return self._plain(value) or branch
        return branch

    def _plain(self, value: Any) -> Plain | None:
        """The value as one node; None if it holds something that needs a node of its own."""
        own: containers.Classes = {}
        encoder = encoding.Encoder(own, self._above, inline=type(value) in _SEQUENCES)
        try:
            encoded = encoder.encode(value)
        except encoding.NotPlain:
            return None
        if 0 < len(encoder.arrays) <= _MOST_ARRAY_NODES:
            return None
        self._arrays += encoder.arrays
        containers.add(own, self._classes)
        return Plain(value, encoded, own or None)

    def _branch(self, value: Any, split: containers.Split) -> Branch:
        encoding.descend(value, self._above)
        children: dict[Key, Live] = {}
        path, tensors, places, denses = tuple(self._path), self._tensors, self._places, self._denses
        common, is_parameter = () if self._own else _COMMON_TENSORS, torch_private.is_parameter
        for key, item in split.items:
            if type(item) in common and type(key) is str:  # What `expand` would do, in fewer calls.
                children[key] = dense = Dense(item, len(tensors), PARAMETER * is_parameter(item))
                denses.append(dense)
                tensors.append(item)
                places.append((path, key, item))
                continue
            self._path.append(key)
            name = key if type(key) is str else encoding.to_key(key, self._classes)
            if name in children:
                raise Refusal("one of two keys that cannot be told apart", "Use other keys.")
            children[name] = self.expand(item)
            self._path.pop()
        self._above.pop()
        return Branch(value, split.tag, split.detail, children)

    def _ask(self, value: Any, read: Any) -> Any:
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

    def _object(self, value: Any) -> Stateful:
        (state, nearby), before = self._ask(value, self._answers.of_object), len(self._optimizers)
        outer, self._nearby = self._nearby, nearby
        encoding.descend(value, self._above)
        load = handlers.of(value).load_state_dict
        load = functools.partial(load, value) if load else value.load_state_dict
        stateful = Stateful(value, self.expand(state), load)
        self._above.pop()
        self._nearby = outer
        steps = isinstance(getattr(value, "optimizer", None), torch.optim.Optimizer)
        if steps and len(self._optimizers) == before and is_data(stateful.inner, scalars=True):
            return self._scheduler(stateful, (value,))
        return stateful

    def _per_rank_object(self, value: Any) -> Own:
        """Walk an object whose handler makes it per-rank state, as if it were in a `PerRank`."""
        self._own = True
        stateful = self._object(value)
        self._own = False
        return Own(value, stateful)

    def _scheduler(self, stateful: Stateful, parts: tuple[Any, ...]) -> Stateful:
        if isinstance(stateful.inner, Branch) and stateful.inner.tag == "dict" and not self._own:
            stateful.schedules = tuple(part.optimizer for part in parts)
            self._schedulers.append((stateful, list(self._path)))
        return stateful

    def _link(self, stateful: Stateful, found: tuple[Optim, list[Any]] | None) -> None:
        """Store, with a scheduler, the path of the optimizer whose groups its lists follow."""
        assert isinstance(stateful.inner, Branch)
        if found:
            optim, path = found
            stateful.schedules = tuple(one.optimizer for one in optim.members)
            stateful.inner.detail = tuple(encoding.to_key(key, self._classes) for key in path)
        elif isinstance(stateful.value, Stages):
            raise Refusal(
                "a Stages of schedulers without their optimizers",
                "Put a Stages of those in the state too, in the same order.",
            )

    def _optimizer(self, value: Any, stages: list[Member]) -> Optim:
        optim = Optim(value, stages)
        self._optimizers.append((optim, list(self._path), self._own))
        return optim

    def _module(self, value: Any, modules: tuple[Any, ...]) -> Stateful:
        ask = functools.partial(self._answers.of_module, kept=kept_by(value))
        states = [self._ask(module, ask) for module in modules]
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
            for name in state.parameters:
                if isinstance(child := branch.children.get(name), Dense):
                    child.flags |= PARAMETER
        return Stateful(value, branch, None, modules=tuple(states))


def _joined(*keys: Any) -> str:
    return "/".join(map(str, keys))


def _as_tensor(array: np.ndarray[Any, Any]) -> torch.Tensor:
    """A view where torch can have one, which is nearly always."""
    awkward = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    if awkward or not array.flags.writeable:
        array = array.copy()
    return torch.from_numpy(array.view(array.dtype.name))


def _begins_with_tensor(value: dict[Any, Any]) -> bool:
    """A shortcut for the commonest dict, a parameter's state in an optimizer."""
    return type(next(iter(value.values()), None)) in _COMMON_TENSORS


def _shows_tensor(value: Any) -> bool:
    """A shortcut for a row of a replay buffer, which saves an attempt to encode it."""
    return type(value) in _SEQUENCES and len(value) > 0 and type(value[0]) in _COMMON_TENSORS


def _plain_nodes(live: Live) -> int | None:
    if not isinstance(live, Branch):
        return 1 if isinstance(live, Plain) else None
    total = 1
    for child in live.children.values():
        if (count := _plain_nodes(child)) is None:
            return None
        total += count
    return total
