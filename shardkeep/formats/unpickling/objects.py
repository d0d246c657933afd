"""Turns what was unpickled into a tree of data. An object that is not data costs only its entry.

The tree has a `Tagged` or a `Coded` where our own format would have a tag. What the pickle shares
is finished once and stays shared, so the tree must be weighed before anything walks it.
"""

from __future__ import annotations

import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from shardkeep.common.placeholders import Coded, Refused, StoredTensor, Tagged
from shardkeep.common.schema import MAX_DEPTH, OWN_MEMORY, QUANTIZED, SPARSE, SUBCLASS
from shardkeep.errors import CheckpointError
from shardkeep.formats import limits, trees
from shardkeep.formats.limits import Budget
from shardkeep.formats.unpickling import allow_list, costs, known_values
from shardkeep.formats.unpickling.allow_list import View
from shardkeep.formats.unpickling.known_values import coded, require
from shardkeep.formats.unpickling.pickled import Made, Pickled

_SCALARS = {
    type(None), bool, int, float, complex, str, bytes, bytearray,
    torch.dtype, torch.device, torch.Size,
}  # fmt: skip
_BUILT_IN_BASES = (int, float, str, bytes, tuple)
_NAMESPACES = {"argparse.Namespace": "Namespace", "types.SimpleNamespace": "SimpleNamespace"}
_FACTORIES = {"long": "int", "unicode": "str"}
_CONTENT = {
    "omegaconf": ("_content", "_val"),
    "ml_collections": ("_fields", "_value"),
    "mmengine": ("_cfg_dict",),
    "mmcv": ("_cfg_dict",),
}
"""By package, the attributes in which its config objects have what the user put there."""
_OLD_TENSOR = re.compile(r"torch\.(cuda\.)?[A-Z][a-z]+Tensor")
_OLD_VARIABLES = ("torch.nn.parameter.Parameter", "torch.autograd.variable.Variable")
_PACKED_WEIGHTS = "torch.ScriptObject"
"""A quantized module has its weights in one of these, and no parameters."""
_MOST_GENERATOR_BYTES = 1 << 16


class Finisher:
    """`tensor` gives what stands for a view, and `content` reads a small one's bytes."""

    def __init__(
        self,
        tensor: Callable[[View], StoredTensor],
        content: Callable[[View], bytes],
        budget: Budget,
    ) -> None:
        self._tensor, self._content, self._budget = tensor, content, budget
        self._done: dict[int, tuple[Any, Any]] = {}
        self._open: set[int] = set()
        """The objects that are being finished."""
        self._in_subclass = 0
        self.converted: dict[str, None] = {}
        """The classes of the objects that were read as data, outside any tensor."""

    def finish(self, item: Any, depth: int = 0) -> Any:
        kind = type(item)
        if kind in _SCALARS or kind is Refused:
            return item
        if kind is Pickled and item.made is Made.NAMED:
            if item.name in known_values.CONSTANTS or not self._in_subclass:
                return known_values.CONSTANTS.get(item.name) or Refused(item.name)
            return Coded("named", (item.qualname, item.module), len(item.name))
        if id(item) in self._open or (self._open and depth >= MAX_DEPTH - 2):
            return Refused(f"{getattr(item, 'name', 'a value')}, in a cycle or nested too deep")
        if id(item) not in self._done:
            self._budget.check(limits.DEPTH, depth)
            make = self._object if kind is Pickled else self._container
            made = self._tensor(item) if kind is View else make(item, depth + 1)
            self._done[id(item)] = item, made
        return self._done[id(item)][1]

    def _container(self, item: Any, depth: int) -> Any:
        if type(item) in (list, tuple):
            return type(item)([self.finish(child, depth) for child in item])
        if type(item) in (set, frozenset):
            members = self._keys(item, depth)
            return Refused("a set of objects") if members is None else type(item)(members)
        if not isinstance(item, dict):
            return Refused(type(item).__name__)
        if (pairs := self._pairs(list(item.items()), depth)) is None:
            return Refused("a dict with objects for keys")
        if hasattr(item, "_metadata"):
            vars(item)["_metadata"] = self.finish(item._metadata, depth)
        return trees.rebuilt(item, pairs)

    def _keys(self, keys: Iterable[Any], depth: int) -> list[Any] | None:
        def hashable(key: Any) -> Any:
            if type(key) is Tagged and key.tag == "namedtuple":
                key = tuple(key.values())
            if type(key) in (tuple, frozenset):
                return type(key)(map(hashable, key))
            require(type(key) in _SCALARS or type(key) is Coded)
            return key

        keys = list(keys)
        if set(map(type, keys)) <= {str}:
            return keys
        try:
            for key in filter(costs.may_collide, keys):
                self._budget.spend(limits.STEPS, costs.key_steps(key, self._budget) - 1)
            made = [self.finish(key, depth) for key in keys]
            if any(type(key) not in _SCALARS for key in keys):
                self._budget.spend(limits.STEPS, costs.size_of(made, self._budget))
                made = list(map(hashable, made))
            self._budget.spend(limits.STEPS, costs.comparisons(made) >> 4)
        except CheckpointError:
            raise
        except (ValueError, TypeError):
            return None
        return made

    def _pairs(self, pairs: list[tuple[Any, Any]], depth: int) -> list[tuple[Any, Any]] | None:
        if (keys := self._keys((key for key, _ in pairs), depth)) is None:
            return None
        return [(key, self.finish(it, depth)) for key, (_, it) in zip(keys, pairs, strict=True)]

    def _tagged(self, tag: str, detail: Any, pairs: Iterable[Any], depth: int) -> Tagged:
        pairs = list(pairs)
        self._budget.spend(limits.STEPS, len(pairs))  # Many objects may share one state.
        items = self._pairs(pairs, depth)
        require(items is not None)
        return Tagged(tag, detail, items or ())

    def _object(self, it: Pickled, depth: int) -> Any:
        self._open.add(key := id(it))
        costs.charge_object(it, self._budget)
        if it.state is it:  # A dict that is its own `__dict__` has nothing but its items.
            it.state = None
        it = _without_copyreg(it)
        is_tensor = it.made is Made.TENSOR or it.module in ("torch._utils", "torch.serialization")
        if not (is_tensor or self._in_subclass):
            self.converted[it.name] = None
        try:
            if it.name in known_values.VALUES:
                costs.charge_value(it, self._budget)
                return known_values.VALUES[it.name](it)
            if (made := self._of_torch(it, depth)) is not None:
                return made
            return self._data(it, depth)
        except CheckpointError:
            raise
        except known_values.UNKNOWN:
            return Refused(it.name)
        finally:
            self._open.remove(key)

    def _data(self, it: Pickled, depth: int) -> Any:
        """A container of the standard library, or an object that is no more than its state."""
        named, state = (it.qualname, it.module), it.state
        package = it.module.partition(".")[0]
        if it.name == "builtins.frozenset":
            require(isinstance(it.args[0], list | tuple | set))
            return frozenset(self._keys(it.args[0], depth))  # type: ignore[arg-type]
        if it.name == "collections.deque":
            first, most = (*it.args, None, None)[:2]
            require(isinstance(first, list | tuple | None))
            require(most is None or (type(most) is int and 0 <= most < 1 << 63))
            return self._tagged(
                "deque", (most,), enumerate([*(first or ()), *(it.items or ())]), depth
            )
        if it.name == "collections.defaultdict":
            return self._tagged("defaultdict", (_factory(*it.args),), it.pairs or (), depth)
        if it.name in _NAMESPACES:
            return self._tagged(_NAMESPACES[it.name], (), (state or {}).items(), depth)
        if it.name == "builtins.getattr":  # Python 3.11 began by pickling an enum member so.
            kind, name = it.args
            require(kind.made is Made.NAMED and _is_users_class(kind) and name.isupper())
            return coded("enum", (kind.qualname, name, kind.module))
        require(it.maker is None and _is_users_class(it))
        if it.pairs is not None:
            self._require_only_items(it.pairs, self._attributes(state))
            return self._tagged("mapping", named, it.pairs, depth)
        if it.items is not None:
            require(not state)
            return self.finish(it.items, depth - 1)
        if it.args and state is None and it.made is Made.NEW:
            # A subclass of a built-in value is pickled just as a named tuple of that one value.
            require(len(it.args) > 1 or type(it.args[0]) not in _BUILT_IN_BASES)
            return self._tagged("namedtuple", named, enumerate(it.args), depth)
        if it.made is Made.CALLED and len(it.args) == 1 and state is None:
            return coded("enum", (it.qualname, it.args[0], it.module))
        if _is_module(state := self._attributes(state)):
            return trees.rebuilt(OrderedDict(), list(self._state_dict(state, "", depth)))
        require(not it.args)
        if content := [name for name in _CONTENT.get(package, ()) if name in state]:
            return self.finish(state[content[0]], depth)
        if (
            type(state.get("__dict__")) is dict
        ):  # pydantic keeps extra and private fields beside it.
            state = self._merged([it for it in state.values() if type(it) is not set])
        return self._tagged("dataclass", named, state.items(), depth)

    def _attributes(self, state: Any) -> dict[Any, Any]:
        if type(state) is tuple and len(state) == 2:  # The second has what is in `__slots__`.
            return self._merged(state)
        require(state is None or isinstance(state, dict))
        return {} if state is None else state

    def _merged(self, parts: Iterable[Any]) -> dict[str, Any]:
        parts = [part for part in parts if part is not None]
        require(all(isinstance(part, dict) for part in parts))
        self._budget.spend(limits.STEPS, count := sum(map(len, parts)))
        require(all(type(name) is str for part in parts for name in part))
        require(len(merged := {k: it for part in parts for k, it in part.items()}) == count)
        return merged

    def _require_only_items(self, pairs: list[tuple[Any, Any]], attributes: dict[Any, Any]) -> None:
        """A dict's attributes may mirror its items. Private ones may also keep its books."""
        items = {key: it for key, it in pairs if type(key) is str}
        for name, it in attributes.items():
            if name not in items:
                inside = it.values() if isinstance(it, dict) else it
                inside = inside if isinstance(it, dict | list | tuple) else [it]
                self._budget.spend(limits.STEPS, len(inside))
                has_data = any(type(part) in (View, int, float) for part in inside)
                require(name.startswith("__") or (name.startswith("_") and not has_data))
            elif type(it) in _SCALARS and it is not items[name]:
                self._budget.spend(limits.TEXT, costs.text_size(it))
                require(type(it) is type(items[name]) and (it == items[name] or it != it))

    def _state_dict(self, state: Any, prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
        """A module's parameters and persistent buffers, under the names that it would give them."""
        require(_is_module(state) and depth < MAX_DEPTH)
        skipped = state.get("_non_persistent_buffers_set", ())
        require(type(skipped) is set or not skipped)
        for group in ("_parameters", "_buffers", "_modules"):
            self._budget.spend(limits.STEPS, 4 * len(state[group]) + 4)
            for name, it in state[group].items():
                require(type(name) is str)
                self._budget.spend(limits.TEXT, len(prefix) + len(name))
                if it is not None and group == "_modules":
                    inner = self._attributes(it.state)
                    yield from self._state_dict(inner, f"{prefix}{name}.", depth + 1)
                elif it is not None and name not in skipped:
                    made = self.finish(it, depth)  # A lazy parameter is spelled like an enum.
                    yield prefix + name, Refused(it.name) if type(made) is Coded else made
        self._budget.spend(limits.STEPS, len(state) >> 2)
        listed = state.get("_persistent")  # torchmetrics names here the attributes that it saves.
        for name, it in state.items():
            is_packed = type(it) is Pickled and it.name == _PACKED_WEIGHTS
            if is_packed or (type(listed) is dict and listed.get(name) is True):
                self._budget.spend(limits.TEXT, len(prefix) + len(name))
                yield prefix + name, Refused(it.name) if is_packed else self.finish(it, depth)

    def _of_torch(self, it: Pickled, depth: int) -> Any:
        """A tensor that is not simply a view, or a generator; None for anything else."""
        if it.made is Made.TENSOR:
            return self._subclass(it, depth)
        if it.name == "torch._utils._rebuild_sparse_tensor":
            return self._sparse(self.finish(it.args[0], depth).fields, it.args[1], depth)
        if it.name == "torch._utils._rebuild_qtensor":
            return self._quantized(it.args, depth)
        if it.name.startswith("torch._utils._rebuild_device_tensor_from_"):
            return self.finish(it.args[0], depth)
        if it.name in _OLD_VARIABLES:
            return self.finish((it.args or it.state)[0], depth)
        if _OLD_TENSOR.fullmatch(it.name):
            return self.finish(allow_list.view(self._budget, it.state, None, False), depth)
        if it.name == "torch._C.Generator":
            view = it.state[2]
            require(type(view) is View and view.storage.nbytes <= _MOST_GENERATOR_BYTES)
            require(type(it.args[0]) is torch.device)
            self._budget.spend(limits.TEXT, _MOST_GENERATOR_BYTES)
            return coded("Generator", (str(it.args[0]), self._content(view)))
        return None

    def _parts(self, names: Iterable[str], views: Iterable[Any], depth: int) -> dict[str, Any]:
        parts = dict(zip(names, (self.finish(it, depth) for it in views), strict=False))
        require(all(type(part) is StoredTensor for part in parts.values()))
        return parts

    def _sparse(self, layout: str, data: Any, depth: int) -> Tagged:
        require(layout in ("sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc"))
        names = ("compressed", "indices", "values")[layout == "sparse_coo" :]
        parts, shape = self._parts(names, data[: len(names)], depth), data[len(names)]
        if layout == "sparse_coo":
            parts["coalesced"] = data[3:] == (True,)
        return Tagged(SPARSE, (parts["values"].dtype, self._budget.shape(shape), layout), parts)

    def _quantized(self, args: Any, depth: int) -> Tagged:
        view, (_, scale, zero_point, *axis) = (
            allow_list.view(self._budget, args, None, False),
            args[4],
        )
        require(type(view) is View and view.storage.quantized)
        parts = self._parts(["integers"], [view], depth)
        if axis:
            require(type(axis[0]) is int and 0 <= axis[0] < len(view.shape))
            parts |= self._parts(["scale", "zero_point"], [scale, zero_point], depth)
            parts["axis"] = axis[0]
        else:
            require((type(scale), type(zero_point)) == (float, int))
            parts |= {"scale": scale, "zero_point": zero_point}
        return Tagged(QUANTIZED, (view.storage.quantized, view.shape), parts)

    def _subclass(self, it: Pickled, depth: int) -> Any:
        (base,), state = it.args, it.state
        pairs = [
            pair
            for part in (state if type(state) is tuple else [state])
            for pair in (part or {}).items()
        ]
        require(all(type(name) is str for name, _ in pairs))
        pairs = [(name, value) for name, value in pairs if name != "_is_param"]
        if type(base) is View:
            detail, pairs = (base.dtype, base.shape), [(OWN_MEMORY, base), *pairs]
        else:
            require(base.name == "torch._utils._rebuild_wrapper_subclass")
            require(type(base.args[1]) is torch.dtype)
            detail = str(base.args[1]).removeprefix("torch."), self._budget.shape(base.args[2])
        if it.qualname == "DTensor":
            whole = self.finish(dict(pairs)["_local_tensor"], depth)
            is_whole = type(whole) is StoredTensor and whole.shape == detail[1]
            return whole if is_whole else Refused("one rank's piece of a DTensor")
        self._in_subclass += 1
        try:
            made = self._tagged(SUBCLASS, (*detail, it.qualname, it.module), pairs, depth)
        finally:
            self._in_subclass -= 1
        require(any(type(part) in (StoredTensor, Tagged) for part in made.values()))
        return made


def _is_module(state: Any) -> bool:
    return all(isinstance(state.get(it), dict) for it in ("_parameters", "_buffers", "_modules"))


def _is_users_class(it: Pickled) -> bool:
    """What a function or the standard library would have made cannot be told from its arguments."""
    is_class = it.qualname.rpartition(".")[2].lstrip("_")[:1].isupper() or it.made is Made.NEW
    package = it.module.partition(".")[0]
    return is_class and (
        package == "__main__" or package not in (*sys.stdlib_module_names, "__torch__")
    )


def _factory(factory: Any = None) -> str | None:
    if factory is None:
        return None
    name = factory.qualname if type(factory) is Pickled else factory.__qualname__
    return _FACTORIES.get(name, name)


def _without_copyreg(it: Pickled) -> Pickled:
    """Before protocol 2, an instance is made by a call of a helper."""
    if it.name not in ("copyreg._reconstructor", "copyreg.__newobj__") or not it.args:
        return it
    if type(kind := it.args[0]) is not Pickled:
        return it
    made = kind.making(Made.NEW, it.args[1:] if it.qualname == "__newobj__" else ())
    made.state, made.items, made.pairs = it.state, it.items, it.pairs
    content = it.args[-1] if it.qualname == "_reconstructor" else None
    if isinstance(content, dict):
        made.pairs = list(content.items())
    elif type(content) is list:
        made.items = content
    elif content is not None:
        made.args = content if type(content) is tuple else (content,)
    return made
