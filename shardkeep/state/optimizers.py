"""A live optimizer's state by parameter name, so that it means the same under any layout."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch
import xxhash
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardkeep import torch_private
from shardkeep.records import pack
from shardkeep.schema import Key, Shape
from shardkeep.state import containers, pieces
from shardkeep.state.live import Branch, Dense, Live, Member, Optim, Plain, Slot
from shardkeep.state.markers import Sharded
from shardkeep.state.modules import ModuleState, without_wrappers
from shardkeep.state.pieces import DTYPE_NAMES, Piece
from shardkeep.state.values import Refusal
from shardkeep.torch_private import FlatPart

SCALAR_STATE = {"step", "mu_product", "eta", "mu"}
"""These are not shaped like the parameter, even if that has no dimensions either."""


def is_zero(value: Any) -> bool:
    module = "torch.distributed.optim.zero_redundancy_optimizer"
    return torch_private.is_a(value, module, "ZeroRedundancyOptimizer")


def member(optimizer: Any) -> Member:
    """ZeRO's own `state_dict` needs a gather, so its inner optimizer is asked instead."""
    stepper = getattr(optimizer, "optim", None) if is_zero(optimizer) else optimizer
    if not isinstance(stepper, Optimizer):
        raise Refusal("a ZeRO optimizer with `overlap_with_ddp`", "Turn that option off.")
    numbered = stepper.state_dict()
    if not _is_numbered_state_of(numbered, stepper):
        raise Refusal("a Stages with an optimizer of unknown form", "Pass a list instead.")
    return Member(optimizer, stepper, numbered)


def load_members(members: list[Member], loaded: Any) -> None:
    for one, numbered in zip(members, loaded, strict=True):
        one.stepper.load_state_dict(numbered)
        if one.stepper is not one.optimizer:
            for outer, inner in zip(
                one.optimizer.param_groups, numbered["param_groups"], strict=True
            ):
                outer.update({k: v for k, v in inner.items() if k not in ("params", "param_names")})


def share_groups(ones: tuple[Any, ...], others: tuple[Any, ...]) -> bool:
    """Whether they are the same optimizers, but for wrappers."""

    def lists(found: tuple[Any, ...]) -> list[list[int]]:
        return [[id(group["params"]) for group in it.param_groups] for it in found]

    return lists(ones) == lists(others)


def within(value: Any) -> list[Any]:
    """The optimizers that an object is or wraps, innermost first."""
    found: dict[int, Any] = {}

    def search(it: Any, depth: int) -> None:
        inside: Iterable[Any]
        if isinstance(it, list | tuple | dict):  # It may be a dataset.
            inside = itertools.islice(it.values() if isinstance(it, dict) else it, 64)
        else:
            inside = getattr(it, "__dict__", {}).values()
        for child in inside if depth else ():
            nested = depth == 3 and isinstance(child, list | tuple | dict)
            if nested or isinstance(child, Optimizer) or hasattr(type(child), "param_groups"):
                search(child, depth - 1)
        if isinstance(it, Optimizer):
            found.setdefault(id(it), it)

    search(value, 3)
    return list(found.values())


def _is_numbered_state_of(numbered: Any, optimizer: Any) -> bool:
    try:
        pairs = list(zip(numbered["param_groups"], optimizer.param_groups, strict=True))
        return (
            isinstance(numbered["state"], dict)
            and all(len(saved["params"]) == len(live["params"]) for saved, live in pairs)
            and all(type(number) is int for saved, _ in pairs for number in saved["params"])
        )
    except (LookupError, TypeError, ValueError, AttributeError):
        return False


class Nearby:
    """Recognizes, in an object's state, the state dicts of the optimizers that it is or wraps."""

    def __init__(self, value: Any = None) -> None:
        self._left = within(value)
        self._heard: list[tuple[Any, Any]] = []

    def __bool__(self) -> bool:
        return bool(self._left)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Two optimizers with no state yet may look alike, so note which of them gave what."""

        def hear(optimizer: Any, numbered: dict[str, Any]) -> None:
            self._heard.append((numbered.get("param_groups"), optimizer))

        with contextlib.ExitStack() as stack:
            for optimizer in self._left if len(self._left) > 1 else ():
                with contextlib.suppress(AttributeError):  # A wrapper may never call `__init__`.
                    stack.enter_context(optimizer.register_state_dict_post_hook(hear))
            yield

    def may_be_in(self, value: Any, depth: int = 4) -> bool:
        if not (self._left and depth and isinstance(value, dict | list | tuple)):
            return False
        if isinstance(value, dict) and "param_groups" in value:
            return True
        inside = value.values() if isinstance(value, dict) else value
        return any(self.may_be_in(item, depth - 1) for item in itertools.islice(inside, 64))

    def owner(self, numbered: dict[Any, Any]) -> Member | None:
        """The optimizer whose stock state dict this is. Each is given out once."""
        if "param_groups" not in numbered:
            return None
        fitting = [it for it in self._left if _is_numbered_state_of(numbered, it)]
        if not fitting:
            return None
        heard = [it for groups, it in self._heard if groups is numbered["param_groups"]]
        entries = {id(entry) for entry in numbered["state"].values()}
        chosen = max(
            fitting,
            key=lambda it: (
                any(it is other for other in heard),
                any(id(entry) in entries for entry in getattr(it, "state", {}).values()),
            ),
        )
        self._left = [it for it in self._left if it is not chosen]
        return Member(chosen, chosen, numbered)


def _memory(tensor: Any) -> Hashable:
    local = pieces.local_part(tensor)
    if type(local) not in (torch.Tensor, torch.nn.Parameter):
        return id(local)
    return torch_private.storage_id(local), local.storage_offset(), local.shape


def _shape(tensor: Any) -> Shape:
    return tuple((torch_private.spec(tensor) if isinstance(tensor, DTensor) else tensor).shape)


class Names:
    """Gathers where each tensor was seen. Nothing is indexed unless there is an optimizer."""

    def __init__(self) -> None:
        self.tensors: list[tuple[tuple[Any, ...], Any]] = []
        self.modules: list[tuple[tuple[Any, ...], ModuleState]] = []
        self.members: list[Member] = []

    @functools.cached_property
    def _stepped(self) -> dict[int, Any]:
        groups = (group for one in self.members for group in one.optimizer.param_groups)
        return {id(parameter): parameter for group in groups for parameter in group["params"]}

    @functools.cached_property
    def _on_memory(self) -> dict[Hashable, list[int]]:
        found: dict[Hashable, list[int]] = {}
        for key, parameter in self._stepped.items():
            found.setdefault(_memory(parameter), []).append(key)
        return found

    @functools.cached_property
    def _in_modules(self) -> set[int]:
        return {id(p) for _, state in self.modules for p in state.parameters.values()}

    def _alias_of(self, tensor: Any, name: str, found: dict[int, list[Slot]]) -> int | None:
        """The `id` of the stepped parameter that a tensor, such as a detached one, stands for.

        Several may be on one memory. Then it is the one of that name, or the first with no name.
        """
        keys = self._on_memory.get(_memory(tensor), [])
        if id(tensor) in self._in_modules:
            keys = [key for key in keys if key not in self._in_modules]
        return min(
            keys,
            key=lambda key: 1 if key not in found else 0 if name in found[key][0].names else 2,
            default=None,
        )

    @functools.cached_property
    def _slots(self) -> dict[int, list[Slot]]:
        """By the `id` of a parameter."""
        found: dict[int, list[Slot]] = {}
        flat: dict[int, Slot] = {}
        stepped, order = self._stepped, itertools.count()
        seen = [
            ((*at, name), p) for at, state in self.modules for name, p in state.parameters.items()
        ]
        for path, tensor in [*seen, *self.tensors]:
            name = "/".join(map(str, path))
            if isinstance(tensor, FlatPart):
                if id(tensor) not in flat:
                    flat[id(tensor)] = _flat_slot(tensor, next(order))
                    found.setdefault(id(tensor.parameter), []).append(flat[id(tensor)])
                slot = flat[id(tensor)]
            else:
                local = tensor.local if isinstance(tensor, Sharded) else tensor
                key = id(local) if id(local) in stepped else self._alias_of(local, name, found)
                if key is None:
                    continue
                if key not in found:
                    found[key] = [Slot([], next(order), _shape(tensor))]
                slot = found[key][0]
                if isinstance(tensor, Sharded):
                    slot.shape, slot.local_shape = tensor.shape, tuple(local.shape)
                    slot.cut = functools.partial(_cut_like, tensor)
            if name not in slot.names:
                slot.names.append(name)
        return found

    def slots(self, parameter: torch.Tensor) -> list[Slot]:
        found = self._slots.get(id(parameter))
        if found is None and torch_private.is_flattened(parameter):
            raise Refusal("an optimizer of an FSDP1 model", "Put the model in the state as well.")
        return found or [Slot([], 0, tuple(parameter.shape))]


def _cut_like(piece: Sharded, tensor: torch.Tensor) -> Piece:
    return pieces.by_hand(Sharded(tensor, piece.shape, piece.offset))


def _flat_slot(part: FlatPart, order: int) -> Slot:
    if not (part.is_flat or part.is_sharded):  # Then FSDP1 leaves it in its own shape.
        return Slot([], order, part.shape)
    start, size = (part.offset, len(part.shard)) if part.is_flat else (0, part.length)

    def cut(tensor: torch.Tensor) -> Piece:
        local = pieces.dense(tensor)[start : start + part.length]
        return pieces.flat(local, part.shape, part.first)

    return Slot([], order, part.shape, (size,), cut, part.length > 0)


def numbers(one: Member) -> dict[int, int]:
    """From the `id` of each parameter that this rank steps to its number in the state dict."""
    groups = zip(one.stepper.param_groups, one.numbered["param_groups"], strict=True)
    return {
        id(parameter): number
        for live, numbered in groups
        for parameter, number in zip(live["params"], numbered["params"], strict=True)
    }


def options(one: Member, group: int) -> dict[str, Any]:
    """A group's settings. Under ZeRO a scheduler changes only the outer ones."""
    outer = one.optimizer.param_groups[group] if one.optimizer is not one.stepper else {}
    both = {**one.numbered["param_groups"][group], **outer}
    return {key: value for key, value in both.items() if key != "params"}


def positions(optim: Optim) -> Iterator[tuple[Member, int, torch.Tensor, Slot]]:
    """Each parameter of the plain model, with its member, its group and its live tensor."""
    for one in optim.members:
        for group, pairs in enumerate(one.groups):
            for parameter, slot in pairs:
                yield one, group, parameter, slot


def by_name(
    optim: Optim, names: Names, expand: Callable[[list[Any], Any], Live], own: bool
) -> Branch:
    state: dict[Key, Live] = {}
    groups: dict[Key, Live] = {}
    rest: dict[Key, Live] = {}
    position = itertools.count()
    for one in optim.members:
        number_of, entries = numbers(one), one.numbered["state"]
        for g, live in enumerate(one.optimizer.param_groups):
            pairs = [(p, slot) for p in live["params"] for slot in names.slots(p)]
            if any(map(torch_private.is_flat_parameter, live["params"])):
                pairs.sort(key=lambda pair: pair[1].order)
            one.groups.append(pairs)
            listed = []
            for (parameter, slot), at in zip(pairs, position, strict=False):
                name = slot.names[0] if slot.names else at
                if name is at and parameter.requires_grad:
                    optim.unnamed.append((at, slot.shape))
                listed.append((name, slot.shape, DTYPE_NAMES.get(parameter.dtype)))
                entry = entries.get(number_of.get(id(parameter), ()))
                if entry is not None and slot.is_held:
                    state[name] = _entry(["state", name], entry, None if own else slot, expand)
            settings = options(one, g)
            if len(given := settings.pop("param_names", ())) == len(listed) and given:
                settings["param_names"] = [without_wrappers(name) for name in given]
            # Ranks share a group's node exactly when they have the same parameters in it.
            key = f"{g}-{len(groups)}-{xxhash.xxh3_64_hexdigest(pack(listed))}"
            children: dict[Key, Live] = {
                k: expand(["param_groups", g, k], v) for k, v in settings.items()
            }
            members = Plain(None, pack(pack(listed)))
            groups[key] = Branch(None, "dict", (), {**children, "params": members})
        known = set(number_of.values())
        others = {k: v for k, v in one.numbered.items() if k not in ("state", "param_groups")}
        if loose := {key: entry for key, entry in entries.items() if key not in known}:
            others["other_state"] = loose
        if others and len(optim.members) > 1:
            raise Refusal("a Stages of optimizers with state of their own", "Pass a list instead.")
        rest.update({key: expand([key], value) for key, value in others.items()})
    parts: dict[Key, Live] = {
        "state": Branch(None, "dict", (), state),
        "param_groups": Branch(None, "dict", (), groups),
    }
    return Branch(None, containers.OPTIMIZER, (), {**parts, **rest})


def _entry(
    keys: list[Any], entry: Any, slot: Slot | None, expand: Callable[[list[Any], Any], Live]
) -> Live:
    live = expand(keys, entry)
    if slot and slot.cut and isinstance(live, Branch):
        for key, child in live.children.items():
            shaped = isinstance(child, Dense) and child.piece.shape == slot.local_shape
            if isinstance(child, Dense) and shaped and key not in SCALAR_STATE:
                child.piece = slot.cut(child.value)
    return live
