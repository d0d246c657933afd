"""Reads the caller's state, once, into a tree; and refuses what could not come back exactly."""

from __future__ import annotations

import functools
from collections import ChainMap, OrderedDict
from typing import Any

import numpy as np
import torch

from shardkeep import torch_private
from shardkeep.errors import CheckpointError, UnsupportedStateError, UsageError, some
from shardkeep.schema import NUMPY, PARAMETER, Key, Stored
from shardkeep.state import containers, optimizers, pieces, schedulers, values
from shardkeep.state.live import Branch, Dense, Holder, Live, Member, Optim, Own, Plain, is_data
from shardkeep.state.markers import RNG, PerRank, Sharded, Stages
from shardkeep.state.modules import ModuleState
from shardkeep.state.pieces import Piece
from shardkeep.state.values import NotPlain, Refusal

_TENSORS = (torch.Tensor, Sharded)
_MOST_PLAIN_NODES = 1024
"""A dict with no tensors is one value beyond this size, so that it stays out of the manifest."""


class Capture:
    def __init__(self, state: Any, world_size: int, *, bare: bool = False) -> None:
        """`bare` is for a restore: the state may be a module or the like, outside any dict."""
        self._restoring = bare
        self.classes: containers.Classes = {}
        self.warnings: list[str] = []
        """What the state holds that a checkpoint of it will lack."""
        self._cutter = pieces.Cutter(world_size)
        self._names = optimizers.Names()
        self._path: list[Any] = []
        self._above: list[int] = []
        self._own = False
        self._nearby = optimizers.Nearby()
        self._schedulers: list[tuple[Holder, list[Any]]] = []
        self._optimizers: list[tuple[Optim, list[Any], bool]] = []
        parts = containers.split(state, self.classes) if isinstance(state, dict) else None
        if parts is None and not (bare and (values.is_stateful(state) or type(state) is Stages)):
            raise UsageError(
                f'The state must be a dict, such as {{"model": model}}, not {type(state).__name__}.'
            )
        try:
            self.root = self._branch(state, parts) if parts else self.expand(state)
            # Last, because a parameter's name may come from any other entry.
            for optim, path, own in self._optimizers:
                self._path, self._own = path, own
                optim.by_name = optimizers.by_name(optim, self._names, self._expand_at, own)
                self._note_unnamed(optim)
            for holder, path in self._schedulers:
                self._path = path
                self._link(holder)
        except Refusal as refusal:
            where = "/".join(map(str, [*self._path, *reversed(refusal.keys)])) or "The state"
            raise UnsupportedStateError(
                f"{where} is {refusal.what}, which cannot be stored or restored exactly. "
                f"Nothing was written or changed. {refusal.remedy}"
            ) from None

    def expand(self, value: Any) -> Live:
        if isinstance(value, _TENSORS):
            return self._dense(value)
        if type(value) is dict and not (self._own or self._nearby) and _begins_with_tensor(value):
            return self._branch(value, containers.Parts("dict", (), value.items()))
        if isinstance(value, Piece):
            if self._own:
                raise Refusal("an FSDP1 parameter inside PerRank", "Leave out the PerRank.")
            return Dense(value, value)
        if isinstance(value, Stored):
            return Dense(value, Piece(getattr(torch, value.dtype), value.shape, (), ()))
        if values.is_numeric_array(value):
            return Dense(value, pieces.whole(_as_tensor(value)), NUMPY)
        if isinstance(value, PerRank | RNG):
            outer, self._own = self._own, True
            inner = self.expand(value.value) if isinstance(value, PerRank) else self._object(value)
            self._own = outer
            return Own(value, inner)
        parts = value.parts if isinstance(value, Stages) else (value,)
        if isinstance(parts[0], torch.nn.Module):
            return self._modules(value, parts)
        if isinstance(value, Stages) and not isinstance(parts[0], torch.optim.Optimizer):
            inner = self.expand(self._ask(parts, schedulers.joined))
            holder = Holder(value, inner, functools.partial(schedulers.load_each, parts))
            return self._scheduler(holder, parts)
        if isinstance(value, Stages) or optimizers.is_zero(value):
            members = [optimizers.member(part) for part in parts]
            load = functools.partial(optimizers.load_members, members)
            return Holder(value, self._optimizer(None, members), load)
        if values.is_stateful(value):
            return self._object(value)
        if isinstance(value, dict) and (member := self._nearby.owner(value)):
            return self._optimizer(value, [member])
        return self._plain_or_branch(value)

    def _note_unnamed(self, optim: Optim) -> None:
        """An optimizer with no model beside it is deliberate. A parameter left out is not."""
        if not optim.unnamed:
            return
        if self._names.modules or any(slot.names for *_, slot in optimizers.positions(optim)):
            listed = some(f"number {at} of shape {shape}" for at, shape in optim.unnamed)
            self.warnings.append(
                f"{'/'.join(map(str, self._path))} steps parameters that are nowhere else in the "
                f"state, so their values are neither saved nor restored: {listed}. Add them to it."
            )

    def _expand_at(self, keys: list[Any], value: Any) -> Live:
        self._path += keys
        self._above += [0] * len(self._path)
        live = self.expand(value)
        del self._above[-len(self._path) :]
        del self._path[len(self._path) - len(keys) :]
        return live

    def _dense(self, value: Any) -> Dense:
        local = pieces.local_part(value) if self._own or type(value) is Sharded else value
        parameter = torch_private.is_parameter(local)
        piece = self._cutter.piece(local if self._own else value)
        if self._own and piece.sharded:
            raise Refusal("a ShardedTensor inside PerRank", "Leave out the PerRank.")
        self._names.tensors.append((tuple(self._path), value))
        return Dense(value, piece, PARAMETER if parameter else 0)

    def _plain_or_branch(self, value: Any) -> Live:
        # A dict stays a branch, so that ranks may have different keys and share the equal values.
        whole = type(value) is not dict or self._own or len(value) > _MOST_PLAIN_NODES
        if whole and not self._nearby.may_be_in(value):
            try:
                return Plain(value, values.dumps(value, self.classes, self._above))
            except NotPlain:
                pass
        parts = containers.split(value, self.classes)
        if parts is None:
            raise Refusal(f"a {type(value).__name__} that holds a tensor", "Store plain data.")
        branch = self._branch(value, parts)
        if (_plain_nodes(branch) or 0) > _MOST_PLAIN_NODES:
            return Plain(value, values.dumps(value, self.classes, self._above))
        return branch

    def _branch(self, value: Any, parts: containers.Parts) -> Branch:
        values.descend(value, self._above)
        children: dict[Key, Live] = {}
        for key, item in parts.items:
            self._path.append(key)
            name = key if type(key) is str else values.to_key(key, self.classes)
            if name in children:
                raise Refusal("one of two keys that cannot be told apart", "Use other keys.")
            children[name] = self.expand(item)
            self._path.pop()
        self._above.pop()
        return Branch(value, parts.tag, parts.detail, children)

    def _ask(self, value: Any, read: Any) -> Any:
        if id(value) in self._above:
            raise Refusal(f"a {type(value).__name__} that contains itself", "Break the cycle.")
        try:
            return read(value)
        except (CheckpointError, Refusal):
            raise
        except Exception as error:
            where = "/".join(map(str, self._path)) or "the state"
            raise CheckpointError(
                f"`state_dict()` of {where} raised {type(error).__name__}: {error}"
            ) from error

    def _object(self, value: Any) -> Holder:
        nearby, before = optimizers.Nearby(value), len(self._optimizers)
        if torch_private.is_idle_loader(value) and (self._restoring or value.next_iter_state):
            state = value.next_iter_state or {}
        else:
            with nearby.listening():
                state = self._ask(value, schedulers.state_of)
        outer, self._nearby = self._nearby, nearby
        values.descend(value, self._above)
        holder = Holder(value, self.expand(state), value.load_state_dict)
        self._above.pop()
        self._nearby = outer
        steps = isinstance(getattr(value, "optimizer", None), torch.optim.Optimizer)
        if steps and len(self._optimizers) == before and is_data(holder.inner, scalars=True):
            return self._scheduler(holder, (value,))
        return holder

    def _scheduler(self, holder: Holder, parts: tuple[Any, ...]) -> Holder:
        if isinstance(holder.inner, Branch) and holder.inner.tag == "dict" and not self._own:
            holder.schedules = tuple(part.optimizer for part in parts)
            self._schedulers.append((holder, list(self._path)))
        return holder

    def _link(self, holder: Holder) -> None:
        """Store, with a scheduler, the path of the optimizer whose groups its lists follow."""
        assert isinstance(holder.inner, Branch)
        for optim, path, _ in self._optimizers:
            stored = tuple(one.optimizer for one in optim.members)
            if optimizers.share_groups(stored, holder.schedules):
                holder.schedules = stored
                holder.inner.detail = tuple(values.to_key(key, self.classes) for key in path)
                return
        if isinstance(holder.value, Stages):
            raise Refusal(
                "a Stages of schedulers without their optimizers",
                "Put a Stages of those in the state too, in the same order.",
            )

    def _optimizer(self, value: Any, members: list[Member]) -> Optim:
        optim = Optim(value, members)
        self._names.members += members
        self._optimizers.append((optim, list(self._path), self._own))
        return optim

    def _modules(self, value: Any, modules: tuple[Any, ...]) -> Holder:
        states = [self._ask(module, ModuleState) for module in modules]
        entries = states[0].entries
        if len(states) > 1:
            entries = OrderedDict(item for state in states for item in state.entries.items())
            for state in states:
                if clash := [key for key, it in state.entries.items() if entries[key] is not it]:
                    raise Refusal(
                        f"a Stages in which two stages have {clash[0]}",
                        "Name the layers as the whole model does, or pass a list instead.",
                    )
            versions = [torch_private.module_versions(state.entries) or {} for state in states]
            torch_private.set_module_versions(entries, dict(ChainMap(*versions)))
        for state in states:
            self._names.modules.append(((*self._path,), state))
            if state.bypassed:
                paths = ("/".join(map(str, [*self._path, p[:-1]])) for p in state.bypassed)
                self.warnings.append(
                    f"Under FSDP1, the state dict override or hook of {some(paths)} is not run, "
                    "so what it adds is neither saved nor restored. Keep that in a buffer or in "
                    "`get_extra_state`, or use `fully_shard`."
                )
        parts = containers.Parts("OrderedDict", containers.version_detail(entries), entries.items())
        try:
            branch = self._branch(value, parts)
        except Refusal as refusal:
            if unsaved := [name for state in states for name in state.unsaved_on_meta()]:
                refusal.remedy += (
                    f" Then compute {some(unsaved)} again: no checkpoint holds a non-persistent "
                    "buffer, and `to_empty` leaves garbage in it."
                )
            raise
        branch.value = entries
        for state in states:
            for name in state.parameters:
                if isinstance(child := branch.children.get(name), Dense):
                    child.flags |= PARAMETER
        return Holder(value, branch, lambda loaded: [s.load(loaded) for s in states], (*states,))


def _as_tensor(array: np.ndarray[Any, Any]) -> torch.Tensor:
    """A view where torch can have one, which is nearly always."""
    awkward = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    if awkward or not array.flags.writeable:
        array = array.copy()
    return torch.from_numpy(array.view(array.dtype.name))


def _begins_with_tensor(value: dict[Any, Any]) -> bool:
    """A shortcut for the commonest dict, a parameter's state in an optimizer."""
    return isinstance(next(iter(value.values()), None), torch.Tensor)


def _plain_nodes(live: Live) -> int | None:
    if not isinstance(live, Branch):
        return 1 if isinstance(live, Plain) else None
    total = 1
    for child in live.children.values():
        if (count := _plain_nodes(child)) is None:
            return None
        total += count
    return total
