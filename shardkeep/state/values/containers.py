"""Takes containers apart and puts them together again."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from shardkeep.common.lazy import torch
from shardkeep.common.placeholders import Tagged
from shardkeep.common.records import pack, unpack
from shardkeep.state.problems import blaming_host

SEQUENCES = {"list", "tuple", "deque"}
"""The tags of the containers whose keys are positions."""
OPTIMIZER = "optimizer"
EXACT_TIES = ("exact ties",)
"""An optimizer's `detail`: state that is stored tied was shared by the parameters themselves."""

_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
NAMESPACES: dict[str, Any] = {
    "Namespace": argparse.Namespace,
    "SimpleNamespace": types.SimpleNamespace,
}
TAGS = (*SEQUENCES, *_MAPPINGS, *NAMESPACES, "defaultdict", "namedtuple", "dataclass", "mapping")
METADATA = "._metadata"
"""The key of an extra item, for those entries of a `_metadata` that plain msgpack cannot hold."""
FROZEN = "._frozen/"
CONFIGS = "._configs/"
"""How the keys begin of the items in a state dict's `detail` that are no module's version."""
_SCALARS = (type(None), bool, int, float, str)
_FROZEN = (TypeError, AttributeError, NotImplementedError)
"""The errors by which a subclass of dict says that it is immutable."""
_FACTORY = ".default_factory"
"""Appended to the name of a `defaultdict` subclass, it is the key in `Classes` of its factory."""
_FACTORIES = {f.__qualname__: f for f in (bool, int, float, str, list, tuple, set, dict, Counter)}

Classes = dict[str, dict[int, Any]]
"""Classes and default factories met in the live state, by name.

Nothing else is ever called, but for what the program has registered as safe with torch.
"""


def needed_names(classes: Classes) -> list[str]:
    """The names of the classes that a reader could not supply by itself."""
    return [name for name, kinds in classes.items() if kinds and name not in _FACTORIES]


def safe_classes() -> Classes:
    classes: Classes = {}
    for entry in torch.serialization.get_safe_globals():
        remember(entry[0] if isinstance(entry, tuple) else entry, classes)
    return classes


class Split(NamedTuple):
    """A container taken apart: its tag, what else it takes to rebuild it, and its items."""

    tag: str
    detail: tuple[Any, ...]
    items: Iterable[tuple[Any, Any]]


def split(value: Any, classes: Classes) -> Split | None:
    """Take a container apart. Returns None unless it is of a kind that can be stored."""
    kind = type(value)
    if kind is dict or kind is Counter:
        return Split(kind.__name__, (), value.items())
    if kind is list or kind is tuple:
        return Split(kind.__name__, (), enumerate(value))
    if kind is OrderedDict:
        return split_state_dict(value, classes)
    if kind is Tagged:
        return Split(value.tag, value.detail, value.items())
    if kind is deque:
        return Split("deque", (value.maxlen,), enumerate(value))
    if kind is defaultdict:
        factory = value.default_factory
        return Split("defaultdict", (factory and remember(factory, classes),), value.items())
    if kind in NAMESPACES.values():
        return Split(kind.__name__, (), vars(value).items())
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        items = zip(kind._fields, value, strict=True)
        return Split("namedtuple", (remember(kind, classes),), items)
    if dataclasses.is_dataclass(kind) and not isinstance(value, Mapping):
        names = [field.name for field in dataclasses.fields(kind) if hasattr(value, field.name)]
        fields = {name: getattr(value, name) for name in names} | getattr(value, "__dict__", {})
        return Split("dataclass", (remember(kind, classes),), fields.items())
    if isinstance(value, dict) and has_only_items(value, getattr(value, "__dict__", {})):
        if isinstance(value, defaultdict) and (factory := value.default_factory):
            known = classes.setdefault(kind.__qualname__ + _FACTORY, {})
            known.setdefault(id(getattr(factory, "__code__", factory)), factory)
        return Split("mapping", (remember(kind, classes),), value.items())
    return None


def has_only_items(mapping: Mapping[Any, Any], attributes: Mapping[str, Any]) -> bool:
    """Whether each attribute of a dict mirrors an item or is a dunder, as in config classes."""
    return all(
        name.endswith("__") or (name in mapping and mapping[name] is item)
        for name, item in attributes.items()
    )


def remember(kind: Any, classes: Classes) -> str:
    # The name lacks the module, which may be `__main__` in one run and something else in the next.
    name = getattr(kind, "__qualname__", type(kind).__qualname__)
    classes.setdefault(name, {}).setdefault(id(getattr(kind, "__code__", kind)), kind)
    return name


def add(more: Classes, classes: Classes) -> None:
    for name, kinds in more.items():
        known = classes.setdefault(name, {})
        known.update({key: kind for key, kind in kinds.items() if key not in known})


def named(classes: Mapping[str, Any], name: str, fits: Callable[[Any], object] = callable) -> Any:
    """The class of that name; if there are several, the only one that `fits`; or else None."""
    found = list(classes.get(name, {}).values())
    found = found if len(found) == 1 else list(filter(fits, found))
    return found[0] if len(found) == 1 else None


def module_versions(state_dict: Any) -> dict[str, Any] | None:
    return getattr(state_dict, "_metadata", None)


def set_module_versions(state_dict: Any, versions: dict[str, Any]) -> None:
    state_dict._metadata = versions


def split_state_dict(value: Mapping[Any, Any], classes: Classes) -> Split:
    """An OrderedDict, with the `_metadata` that a `state_dict` may have given it."""
    detail, others = [], OrderedDict[Any, Any]()
    for prefix, entry in (module_versions(value) or {}).items():
        if type(entry) is dict and len(entry) == 1 and type(entry.get("version")) is int:
            detail.append((prefix, _packed_version(entry["version"])))
        elif _is_simple(entry):
            detail.append((prefix, pack(entry)))
        else:
            others[prefix] = entry
    if not others:
        return Split("OrderedDict", tuple(detail), value.items())
    return Split("OrderedDict", tuple(detail), [*value.items(), (METADATA, others)])


def _is_simple(entry: Any, depth: int = 4) -> bool:
    """Whether plain msgpack gives it back as it is."""
    if type(entry) is dict and depth:
        return all(type(key) is str and _is_simple(it, depth - 1) for key, it in entry.items())
    return type(entry) in _SCALARS and (type(entry) is not int or abs(entry) < 1 << 63)


@functools.lru_cache(maxsize=64)
def _packed_version(version: int) -> bytes:
    """Cached, because each of a model's modules has such an entry, and nearly all are equal."""
    return pack({"version": version})


def versions_in(detail: tuple[Any, ...]) -> tuple[Any, ...]:
    """The module versions in the `detail` of an OrderedDict."""
    return tuple(item for item in detail if not str(item[0]).startswith((FROZEN, CONFIGS)))


def plain(tag: str, detail: tuple[Any, ...], items: Iterable[tuple[Any, Any]]) -> Any:
    """The nearest container that `torch.load(weights_only=True)` accepts."""
    if tag in SEQUENCES or tag == "namedtuple":
        return (list if tag in ("list", "deque") else tuple)(value for _, value in items)
    mapping = _MAPPINGS.get(tag, dict)(dict(items))
    if tag == "OrderedDict" and (detail or METADATA in mapping):
        versions = OrderedDict((prefix, unpack(entry)) for prefix, entry in versions_in(detail))
        versions.update(mapping.pop(METADATA, ()))
        set_module_versions(mapping, versions)
    return mapping


def exact(
    tag: str, detail: tuple[Any, ...], items: list[tuple[Any, Any]], classes: Mapping[str, Any]
) -> Any:
    """The container as it was saved, or None if that needs a class which the state lacks."""
    if tag == "deque":
        return deque((value for _, value in items), *detail)
    if tag in NAMESPACES:
        namespace = NAMESPACES[tag]()
        vars(namespace).update(items)
        return namespace
    if tag == "defaultdict":
        factory = _FACTORIES.get(detail[0]) or named(classes, detail[0])
        return defaultdict(factory, items) if factory or detail[0] is None else None
    if tag == "mapping":
        mapping = _mapping(named(classes, detail[0], _is_dict_class), items)
        if isinstance(mapping, defaultdict) and mapping.default_factory is None:
            mapping.default_factory = named(classes, detail[0] + _FACTORY)
        return mapping
    if tag not in ("namedtuple", "dataclass"):
        return plain(tag, detail, items)
    fields = dict(items)
    kind = named(classes, detail[0], lambda it: field_names(it) == tuple(fields))
    if tag == "namedtuple":
        names = getattr(kind, "_fields", ())  # A pickle has only the positions.
        fits = kind and tuple(fields) in (names, tuple(range(len(names))))
        return tuple.__new__(kind, fields.values()) if kind and fits else None
    if not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
        return None
    instance = object.__new__(kind)  # `__init__` and `__post_init__` could change the values.
    for field in dataclasses.fields(kind):  # Fields that were added since the save.
        if field.name not in fields and field.default_factory is not dataclasses.MISSING:
            what = f"the default_factory of {detail[0]}.{field.name}"
            with blaming_host(what, "Mend it, or give that new field a plain default."):
                fields[field.name] = field.default_factory()
        elif field.default is not dataclasses.MISSING and not hasattr(instance, field.name):
            fields.setdefault(field.name, field.default)
    with blaming_host(f"setting the fields of {detail[0]}", "Let the class take the saved values."):
        try:
            for name, value in fields.items():
                put(instance, name, value)
        except AttributeError:
            return None
    return instance


def _is_frozen(kind: Any) -> bool:
    return issubclass(kind, dict) and kind.__hash__ not in (None, object.__hash__)


def _is_dict_class(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, dict)


def _mapping(kind: Any, items: list[tuple[Any, Any]]) -> Any:
    if not _is_dict_class(kind):
        return None
    with blaming_host(f"making a {kind.__qualname__}", "Put a plain dict in its place."):
        if _is_frozen(kind):  # `kind()` may be one empty instance that the whole program shares.
            return kind(dict(items))
        try:
            mapping = kind()
        except TypeError:
            mapping = kind.__new__(kind)
        _set_items(mapping, items)
    return mapping


def _set_items(mapping: dict[Any, Any], items: list[tuple[Any, Any]]) -> None:
    """Replace the items one by one, as pickle does, for a class that mirrors them in attributes."""
    attributes = getattr(mapping, "__dict__", {})
    for key in list(mapping):
        attributes.pop(key, None)
    try:
        mapping.clear()
    except _FROZEN:
        _base_of(mapping).clear(mapping)
    for key, item in items:
        put(mapping, key, item)


def _base_of(mapping: dict[Any, Any]) -> Any:
    return OrderedDict if isinstance(mapping, OrderedDict) else dict


def field_names(kind: Any) -> tuple[str, ...]:
    return tuple(getattr(kind, "_fields", None) or getattr(kind, "__dataclass_fields__", ()))


def put(container: Any, key: Any, value: Any) -> None:
    if isinstance(container, dict | list | deque):
        try:
            container[key] = value
        except _FROZEN:
            if not isinstance(container, dict):
                raise
            _base_of(container).__setitem__(container, key, value)
    elif str(key).startswith("__") and str(key).endswith("__"):
        vars(container)[key] = value
    else:
        object.__setattr__(container, key, value)


def is_mutable(value: Any) -> bool:
    if _is_frozen(type(value)):
        return False
    if dataclasses.is_dataclass(type(value)) and not isinstance(value, dict):
        return not type(value).__dataclass_params__.frozen
    return isinstance(value, (dict, list, deque, set, bytearray, *NAMESPACES.values()))


def replace_content(container: Any, other: Any) -> None:
    """Give a mutable container the content of another of its type."""
    if isinstance(container, list | deque | bytearray):
        container.clear()
        container.extend(other)
    elif isinstance(container, dict) and type(container) not in (*_MAPPINGS.values(), defaultdict):
        _set_items(container, list(other.items()))
    elif isinstance(container, dict | set):
        container.clear()
        container.update(other)
        if versions := module_versions(other):
            set_module_versions(container, versions)
    else:
        parts = split(other, {})
        for name in list(getattr(container, "__dict__", ())):
            del vars(container)[name]
        for key, value in parts.items if parts else ():
            put(container, key, value)
