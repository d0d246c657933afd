"""Converts what was unpickled to data. An object that is not data costs only its own entry.

The result has a `Tagged` or a `Coded` wherever our own format would have a tag, and a `Refused` for
each object that only running code could rebuild. What the pickle shares is converted once and stays
shared, so the result must pass `costs.charge_tree` before anything walks it.
"""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, Protocol

import torch

from shardkeep.common.placeholders import UNKNOWN_CLASS, Coded, Refused, StoredTensor, Tagged
from shardkeep.common.schema import (
    MAX_DEPTH,
    OWN_MEMORY,
    QUANTIZED,
    SPARSE,
    SUBCLASS,
)
from shardkeep.errors import CheckpointError
from shardkeep.formats import limits, trees
from shardkeep.formats.limits import Budget
from shardkeep.formats.unpickling import (
    allow_list,
    attributes,
    classes,
    costs,
    dtensors,
    known_values,
    modules,
)
from shardkeep.formats.unpickling.allow_list import Storage, View
from shardkeep.formats.unpickling.attributes import SCALARS
from shardkeep.formats.unpickling.classes import Kind
from shardkeep.formats.unpickling.known_values import coded
from shardkeep.formats.unpickling.pickled import UNREADABLE, Made, Pickled, require

_NAMESPACES = {"argparse.Namespace": "Namespace", "types.SimpleNamespace": "SimpleNamespace"}
_PYTHON_2_FACTORIES = {"long": "int", "unicode": "str"}
_CONFIG_CONTENT = {
    "omegaconf": ("_content", "_val"),
    "ml_collections": ("_fields", "_value"),
    "mmengine": ("_cfg_dict",),
    "mmcv": ("_cfg_dict",),
}
"""By package, the attributes in which its config objects keep what the user put there."""
_PYDANTIC_MARKS = ("__pydantic_fields_set__", "__fields_set__")
_OLD_TENSOR = re.compile(r"torch\.(cuda\.)?[A-Z][a-z]+Tensor")
_OLD_VARIABLES = ("torch.nn.parameter.Parameter", "torch.autograd.variable.Variable")
_SPARSE_LAYOUTS = ("sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc")
_MAX_GENERATOR_BYTES = 1 << 16


class Storages(Protocol):
    """Access to the storages that a pickle refers to."""

    def tensor(self, view: View) -> StoredTensor: ...

    def read(self, storage: Storage) -> bytes: ...


class Converter:
    """Converts the result of one pickle. A method refuses an object by raising `UNREADABLE`."""

    def __init__(self, storages: Storages, budget: Budget) -> None:
        self.simplified: dict[str, None] = {}
        """The names of the objects, outside any tensor, that an export holds as plain data."""
        self._storages = storages
        self._budget = budget
        self._converted: dict[int, tuple[Any, Any]] = {}
        """By `id`, each item and its result. Holding the item keeps its `id` from being reused."""
        self._in_progress: set[int] = set()
        """The `id` of each object that encloses the current one."""
        self._subclass_depth = 0
        """How many tensor subclasses enclose the current object."""
        self._kinds: dict[str, Kind] = {}

    def convert(self, item: Any, depth: int = 0) -> Any:
        kind = type(item)
        if kind in SCALARS or kind is Refused:
            return item
        if kind is Pickled and item.made is Made.NAMED:
            return self._reference(item)
        if id(item) in self._in_progress or (self._in_progress and depth >= MAX_DEPTH - 2):
            return Refused(f"{getattr(item, 'name', 'a value')}, in a cycle or nested too deep")
        if id(item) not in self._converted:
            self._budget.check(limits.DEPTH, depth)
            if kind is View:
                result: Any = self._storages.tensor(item)
            elif kind is Pickled:
                result = self._object(item, depth + 1)
            else:
                result = self._container(item, depth + 1)
            self._converted[id(item)] = item, result
        return self._converted[id(item)][1]

    def _reference(self, named: Pickled) -> Coded | Refused:
        """A class or a function as a value. Only a tensor subclass may have one, by name."""
        if named.name in known_values.CONSTANTS:
            return known_values.CONSTANTS[named.name]
        if self._subclass_depth:
            return Coded("named", (named.qualname, named.module), len(named.name))
        return Refused(named.name)

    # Containers.

    def _container(self, item: Any, depth: int) -> Any:
        if type(item) in (list, tuple):
            return type(item)([self.convert(child, depth) for child in item])
        if type(item) in (set, frozenset):
            members = self._keys(item, depth)
            return Refused("a set of objects") if members is None else type(item)(members)
        if not isinstance(item, dict):
            return Refused(type(item).__name__)
        pairs = self._pairs(list(item.items()), depth)
        if pairs is None:
            return Refused("a dict with objects for keys")
        if hasattr(item, "_metadata"):
            vars(item)["_metadata"] = self.convert(item._metadata, depth)
        return trees.rebuilt(item, pairs)

    def _keys(self, keys: Iterable[Any], depth: int) -> list[Any] | None:
        """Convert the keys of a dict or the members of a set. None if one of them is not data."""
        keys = list(keys)
        if set(map(type, keys)) <= {str}:
            return keys
        try:
            for key in filter(costs.may_collide, keys):
                self._budget.spend(limits.STEPS, costs.key_steps(key, self._budget) - 1)
            converted = [self.convert(key, depth) for key in keys]
            if any(type(key) not in SCALARS for key in keys):
                self._budget.spend(limits.STEPS, costs.converted_key_steps(converted, self._budget))
                converted = list(map(_hashable, converted))
            self._budget.spend(limits.STEPS, costs.collisions(converted) >> 4)
        except CheckpointError:
            raise
        except (ValueError, TypeError):
            return None
        return converted

    def _pairs(self, pairs: list[tuple[Any, Any]], depth: int) -> list[tuple[Any, Any]] | None:
        keys = self._keys((key for key, _ in pairs), depth)
        if keys is None:
            return None
        return [(key, self.convert(it, depth)) for key, (_, it) in zip(keys, pairs, strict=True)]

    def _tagged(self, tag: str, detail: Any, pairs: Iterable[Any], depth: int) -> Tagged:
        pairs = list(pairs)
        self._budget.spend(limits.STEPS, len(pairs))  # Many objects may share one state.
        items = self._pairs(pairs, depth)
        require(items is not None)
        return Tagged(tag, detail, items or ())

    # Objects.

    def _object(self, it: Pickled, depth: int) -> Any:
        self._in_progress.add(identity := id(it))
        costs.charge_object(it, self._budget)
        if it.state is it:  # A dict that is its own `__dict__` has nothing but its items.
            it.state = None
        it = _without_copyreg(it)
        is_tensor = it.made is Made.TENSOR or it.module in ("torch._utils", "torch.serialization")
        if not (is_tensor or self._subclass_depth):
            self.simplified[it.name] = None
        try:
            if it.name in known_values.VALUES:
                costs.charge_value(it, self._budget)
                return known_values.VALUES[it.name](it)
            if (converted := self._torch_object(it, depth)) is not None:
                return converted
            if (converted := self._stdlib_object(it, depth)) is not None:
                return converted
            return self._instance(it, depth)
        except CheckpointError:
            raise
        except UNREADABLE:
            return Refused(it.name)
        finally:
            self._in_progress.remove(identity)

    def _stdlib_object(self, it: Pickled, depth: int) -> Any:
        """A container of the standard library, or an enum member by name; otherwise None."""
        if it.name == "builtins.frozenset":
            require(isinstance(it.args[0], list | tuple | set))
            return frozenset(self._keys(it.args[0], depth))  # type: ignore[arg-type]
        if it.name == "collections.deque":
            initial, maxlen = (*it.args, None, None)[:2]
            require(isinstance(initial, list | tuple | None))
            require(maxlen is None or (type(maxlen) is int and 0 <= maxlen < 1 << 63))
            items = [*(initial or ()), *(it.items or ())]
            return self._tagged("deque", (maxlen,), enumerate(items), depth)
        if it.name == "collections.defaultdict":
            return self._tagged("defaultdict", (_factory_name(*it.args),), it.pairs or (), depth)
        if it.name in _NAMESPACES:
            return self._tagged(_NAMESPACES[it.name], (), (it.state or {}).items(), depth)
        if it.name == "builtins.getattr":  # Early releases of Python 3.11 pickle an enum like this.
            owner, name = it.args
            require(owner.made is Made.NAMED and type(name) is str)
            self._budget.spend(limits.TEXT, len(owner.name))
            require(self._kind_of(owner) is Kind.ENUM)
            value = classes.find(owner).__members__[name].value
            return coded("enum", (owner.qualname, value, owner.module))
        return None

    def _kind_of(self, it: Pickled) -> Kind:
        if it.name not in self._kinds:
            self._budget.spend(limits.STEPS, 16 + it.qualname.count("."))
            self._kinds[it.name] = classes.kind_of(it)
        return self._kinds[it.name]

    def _instance(self, it: Pickled, depth: int) -> Any:
        """An object of any other class, if the pickle or the class shows that it is only data."""
        require(it.maker is None and it.items is None)  # A subclass of list has `items`.
        require(it.module.partition(".")[0] != "__torch__")  # TorchScript's code defines these.
        kind, state = self._kind_of(it), attributes.attributes_of(it.state, self._budget)
        detail: tuple[str, ...] = it.qualname, it.module
        if it.pairs is not None or (kind is Kind.DICT and not it.args and not state):
            require(kind in (Kind.DICT, Kind.UNKNOWN))
            attributes.require_no_data(state, it.pairs or [], self._budget)
            return self._tagged("mapping", detail, it.pairs or (), depth)
        if modules.is_module(state):
            items = modules.state_dict_items(state, self._budget, depth=depth)
            return OrderedDict((key, self.convert(value, depth)) for key, value in items)

        # The attributes of a tensor subclass need no known class: an export pickles them again as
        # they are, and a load or a restore checks their classes as it builds the tensor.
        is_kept_as_is = kind is Kind.UNKNOWN and self._subclass_depth > 0
        if kind is Kind.UNKNOWN and not is_kept_as_is:
            detail = (*detail, UNKNOWN_CLASS)
        if it.made is Made.CALLED:  # Only the function knows what any other call returns.
            require((kind is Kind.ENUM or is_kept_as_is) and len(it.args) == 1 and not state)
            return coded("enum", (it.qualname, it.args[0], it.module))
        if it.args:
            # With one argument, an unknown class could be a subclass of that argument's type.
            is_tuple = kind is Kind.NAMED_TUPLE or (kind is Kind.UNKNOWN and len(it.args) > 1)
            require(is_tuple and not state)
            return self._tagged("namedtuple", detail, enumerate(it.args), depth)

        for name in _CONFIG_CONTENT.get(it.module.partition(".")[0], ()):
            if name in state:
                require(not state.get("_ops"))  # ml_collections applies these to the value.
                return self._config_content(it, state[name], depth)
        if type(state.get("__dict__")) is dict and any(name in state for name in _PYDANTIC_MARKS):
            # pydantic keeps extra and private fields in further dicts beside `__dict__`.
            parts = [part for part in state.values() if type(part) is not set]
            fields = attributes.merge(parts, self._budget)
            return self._tagged("dataclass", detail[:2], fields.items(), depth)
        # With no state, an unknown class could be an empty subclass of list or dict.
        is_unknown_with_state = kind is Kind.UNKNOWN and bool(state)
        require(kind is Kind.ATTRIBUTES or is_unknown_with_state or is_kept_as_is)
        return self._tagged("dataclass", detail, state.items(), depth)

    def _config_content(self, config: Pickled, content: Any, depth: int) -> Any:
        if type(content) is str and config.module.startswith("omegaconf"):
            self._budget.spend(limits.TEXT, len(content))
            if "${" in content:  # Its value depends on resolvers, which are code.
                return Refused(f"the OmegaConf interpolation {content[:80]}")
        return self.convert(content, depth)

    # Tensors.

    def _torch_object(self, it: Pickled, depth: int) -> Any:
        """A generator, or a tensor that is not simply a view of a storage; otherwise None."""
        if it.made is Made.TENSOR:
            return self._subclass(it, depth)
        if it.name == "torch._utils._rebuild_sparse_tensor":
            return self._sparse(self.convert(it.args[0], depth).fields, it.args[1], depth)
        if it.name == "torch._utils._rebuild_qtensor":
            return self._quantized(it.args, depth)
        if it.name.startswith("torch._utils._rebuild_device_tensor_from_"):
            return self.convert(it.args[0], depth)
        if it.name in _OLD_VARIABLES:
            return self.convert((it.args or it.state)[0], depth)
        if _OLD_TENSOR.fullmatch(it.name):
            return self.convert(allow_list.view(self._budget, it.state), depth)
        if it.name == "torch._C.Generator":
            view = it.state[2]
            require(type(view) is View and view.storage.nbytes <= _MAX_GENERATOR_BYTES)
            require(type(it.args[0]) is torch.device)
            self._budget.spend(limits.TEXT, _MAX_GENERATOR_BYTES)
            return coded("Generator", (str(it.args[0]), self._storages.read(view.storage)))
        return None

    def _dense_parts(self, names: Iterable[str], views: Any, depth: int) -> dict[str, Any]:
        parts = dict(zip(names, (self.convert(view, depth) for view in views), strict=True))
        require(all(type(part) is StoredTensor for part in parts.values()))
        return parts

    def _sparse(self, layout: str, data: Any, depth: int) -> Tagged:
        require(layout in _SPARSE_LAYOUTS)
        is_coo = layout == "sparse_coo"
        names = ("indices", "values") if is_coo else ("compressed", "indices", "values")
        parts = self._dense_parts(names, data[: len(names)], depth)
        if is_coo:
            parts["coalesced"] = data[3:] == (True,)
        shape = self._budget.shape(data[len(names)])
        return Tagged(SPARSE, (parts["values"].dtype, shape, layout), parts)

    def _quantized(self, args: Any, depth: int) -> Tagged:
        view = allow_list.view(self._budget, args)
        _scheme, scale, zero_point, *axis = args[4]
        require(type(view) is View and view.storage.quantized)
        parts = self._dense_parts(["integers"], [view], depth)
        if axis:
            require(type(axis[0]) is int and 0 <= axis[0] < len(view.shape))
            parts |= self._dense_parts(["scale", "zero_point"], [scale, zero_point], depth)
            parts["axis"] = axis[0]
        else:
            require((type(scale), type(zero_point)) == (float, int))
            parts |= {"scale": scale, "zero_point": zero_point}
        return Tagged(QUANTIZED, (view.storage.quantized, view.shape), parts)

    def _subclass(self, it: Pickled, depth: int) -> Any:
        (base,) = it.args
        states = it.state if type(it.state) is tuple else [it.state]
        pairs = [pair for state in states for pair in (state or {}).items()]
        require(all(type(name) is str for name, _ in pairs))
        pairs = [(name, value) for name, value in pairs if name != "_is_param"]
        if type(base) is View:
            dtype, shape = base.dtype, base.shape
            pairs.insert(0, (OWN_MEMORY, base))
        else:
            require(base.name == "torch._utils._rebuild_wrapper_subclass")
            require(type(base.args[1]) is torch.dtype)
            dtype = str(base.args[1]).removeprefix("torch.")
            shape = self._budget.shape(base.args[2])
        if it.qualname == "DTensor":
            local = self.convert(dict(pairs)["_local_tensor"], depth)
            self.simplified[dtensors.NAME] = None
            return dtensors.convert(local, shape, dict(pairs)["_spec"], self._budget)
        self._subclass_depth += 1
        try:
            tensor = self._tagged(SUBCLASS, (dtype, shape, it.qualname, it.module), pairs, depth)
        finally:
            self._subclass_depth -= 1
        require(any(type(part) in (StoredTensor, Tagged) for part in tensor.values()))
        return tensor


def _hashable(key: Any) -> Any:
    """A converted key in a form that can be hashed: a named tuple becomes a plain one."""
    if type(key) is Tagged and key.tag == "namedtuple":
        key = tuple(key.values())
    if type(key) in (tuple, frozenset):
        return type(key)(map(_hashable, key))
    require(type(key) in SCALARS or type(key) is Coded)
    return key


def _factory_name(factory: Any = None) -> str | None:
    if factory is None:
        return None
    name = factory.qualname if type(factory) is Pickled else factory.__qualname__
    return _PYTHON_2_FACTORIES.get(name, name)


def _without_copyreg(it: Pickled) -> Pickled:
    """Before protocol 2, a helper of `copyreg` makes an instance. Give the later form of that."""
    if it.name not in ("copyreg._reconstructor", "copyreg.__newobj__") or not it.args:
        return it
    cls = it.args[0]
    if type(cls) is not Pickled:
        return it
    instance = cls.applied(Made.NEW, it.args[1:] if it.qualname == "__newobj__" else ())
    instance.state, instance.items, instance.pairs = it.state, it.items, it.pairs
    content = it.args[-1] if it.qualname == "_reconstructor" else None
    if isinstance(content, dict):
        instance.pairs = list(content.items())
    elif type(content) is list:
        instance.items = content
    elif content is not None:
        instance.args = content if type(content) is tuple else (content,)
    return instance
