"""Builds a manifest from the data that a reader has found in another tool's checkpoint.

The manifest is the one that a single rank would have saved for the same data. So a container that
holds no tensor is usually one encoded value, and every other container has an entry for each item.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from typing import Any, NamedTuple

from shardkeep.common import boxes
from shardkeep.common.placeholders import UNKNOWN_CLASS, Inline, Refused, StoredTensor, Tagged
from shardkeep.common.schema import (
    CONTAINER,
    LARGE_BYTES,
    NUMPY,
    TENSOR,
    TENSOR_TAGS,
    TEXT_KEYS,
    VALUE,
    Encoded,
    Entry,
    Key,
    Manifest,
    order_flags,
)
from shardkeep.formats import trees
from shardkeep.state.problems import Refusal
from shardkeep.state.values import buffer_list, containers, decoding, encoding

_SCALARS = {type(None), bool, int, float, str}
_SEQUENCES = {list, tuple}
_CONTAINERS = {*_SEQUENCES, dict, OrderedDict, Counter, Tagged}


class BuiltManifest(NamedTuple):
    """A manifest of one rank, and what it takes to read each leaf, by the index of its entry."""

    manifest: Manifest
    values: dict[int, bytes | Encoded]
    handles: dict[int, Any]


def build_manifest(tree: Any, *, with_text_keys: frozenset[Any] | None) -> BuiltManifest:
    """The tree's size must have been checked, since a shared container is visited at each path."""
    builder = _Builder()
    builder.add_root(tree)
    if with_text_keys is not None:
        _flag_text_keys(builder.entries, with_text_keys)
    return BuiltManifest(Manifest(1, builder.entries), builder.values, builder.handles)


def _flag_text_keys(entries: list[Entry], top_level_keys: frozenset[Any]) -> None:
    """Set `TEXT_KEYS` on the root, and on the containers and values at or below these keys."""
    for index, entry in enumerate(entries):
        if entry.parent > 0:
            has_text_keys = bool(entries[entry.parent].flags & TEXT_KEYS)
        else:
            has_text_keys = index == 0 or entry.key in top_level_keys
        if has_text_keys and entry.kind != TENSOR:
            entries[index] = entry._replace(flags=entry.flags | TEXT_KEYS)


class _Builder:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.values: dict[int, bytes | Encoded] = {}
        self.handles: dict[int, Any] = {}
        self._expanded: set[int] = set()
        """The `id` of each container whose items get entries of their own."""
        self._with_refused: set[int] = set()
        """The `id` of each container with a `Refused` anywhere inside."""
        self._unknown_class: dict[int, tuple[Any, ...]] = {}
        """By a container's `id`, the `detail` of an object of unknown class that lies in it."""
        self._first_entry: dict[int, int] = {}
        """By the `id` of a tensor or an array, its first entry. Later ones are tied to that."""

    def add_root(self, tree: Any) -> None:
        if type(tree) in _CONTAINERS:
            self._survey(tree)
        if isinstance(tree, dict):  # A restore takes top-level entries one by one.
            self._expanded.add(id(tree))
        self._add(-1, "", tree)

    def _survey(self, container: Any) -> tuple[bool, int, int]:
        """Decide which containers are expanded into entries, from the leaves upwards.

        Returns whether the container holds something that no encoded value can, how many small
        arrays it holds, and how many entries it takes.
        """
        needs_entries, arrays, entries = False, 0, 1 + len(container)
        if type(container) is Tagged:
            needs_entries = container.tag in TENSOR_TAGS
            if container.detail[-1:] == (UNKNOWN_CLASS,):
                self._unknown_class[id(container)] = container.detail
        for item in container.values() if isinstance(container, dict) else container:
            kind = type(item)
            if kind in _SCALARS:
                continue
            if kind is StoredTensor:
                needs_entries = True
            elif kind is Refused:
                needs_entries = True
                self._with_refused.add(id(container))
            elif kind in _CONTAINERS:
                inner_needs_entries, inner_arrays, inner_entries = self._survey(item)
                needs_entries |= inner_needs_entries
                arrays += inner_arrays
                entries += inner_entries - 1
                if id(item) in self._with_refused:
                    self._with_refused.add(id(container))
                if id(item) in self._unknown_class:
                    self._unknown_class.setdefault(id(container), self._unknown_class[id(item)])
            elif decoding.is_numeric_array(item):
                needs_entries |= item.nbytes >= LARGE_BYTES
                arrays += 1
        if needs_entries:
            is_expanded = True
        elif arrays:
            is_expanded = type(container) not in _SEQUENCES or arrays <= encoding.MAX_ARRAY_ENTRIES
        else:
            is_expanded = type(container) is dict and entries <= encoding.MAX_DICT_ENTRIES
        if is_expanded:
            self._expanded.add(id(container))
        return needs_entries, arrays, entries if is_expanded else 1

    def _add(self, parent: int, key: Key, value: Any) -> None:
        if type(value) is StoredTensor or decoding.is_numeric_array(value):
            self._add_tensor(parent, key, value)
        elif type(value) is Refused:
            self._add_refused(parent, key, value.name)
        elif id(value) in self._expanded:
            self._add_container(parent, key, value)
        else:
            self._add_value(parent, key, value)

    def _add_tensor(self, parent: int, key: Key, tensor: Any) -> None:
        """Add a `StoredTensor`, or a numeric array, whose bytes were inside the pickle."""
        index = len(self.entries)
        first = self._first_entry.setdefault(id(tensor), index)
        if first != index:
            entry = self.entries[first]._replace(parent=parent, key=key, tie=first)
            self.handles[index] = self.handles[first]
        elif type(tensor) is StoredTensor:
            flags = order_flags(tensor.order) if tensor.order else 0
            entry = Entry(parent, key, TENSOR, tensor.dtype, tensor.shape, flags)
            self.handles[index] = tensor.handle
        else:
            flags = NUMPY | order_flags(boxes.order_of(tensor.shape, tensor.strides))
            entry = Entry(parent, key, TENSOR, tensor.dtype.name, tensor.shape, flags)
            self.handles[index] = Inline(entry.type, tensor.shape, tensor.tobytes())
        self.entries.append(entry)

    def _add_refused(self, parent: int, key: Key, name: str) -> None:
        self.values[len(self.entries)] = buffer_list.joined((decoding.REFUSED, name))
        self.entries.append(Entry(parent, key, VALUE, decoding.REFUSED, (name,)))

    def _add_container(self, parent: int, key: Key, container: Any) -> None:
        is_tensor = type(container) is Tagged and container.tag in TENSOR_TAGS
        if is_tensor and id(container) in self._with_refused:  # A tensor cannot be read in part.
            path, part = next(it for it in trees.leaves(container) if type(it[1]) is Refused)
            self._add_refused(
                parent, key, f"a tensor whose {trees.format_path(path)} is {part.name}"
            )
            return
        split = containers.split(container, {})
        assert split is not None
        try:
            items = _with_manifest_keys(split.items)
        except Refusal as refusal:
            self._add_refused(parent, key, f"a dict with {refusal.what}")
            return
        index = len(self.entries)
        self.entries.append(Entry(parent, key, CONTAINER, split.tag, split.detail))
        for child_key, item in items.items():
            self._add(index, child_key, item)

    def _add_value(self, parent: int, key: Key, value: Any) -> None:
        kind = type(value)
        encoded: bytes | Encoded
        try:
            encoded = encoding.Encoder({}, inline=kind in _SEQUENCES).encode(value)
        except encoding.NotPlain:  # The survey does not look into a state dict's `_metadata`.
            self._add_refused(parent, key, "a state dict whose _metadata is not plain data")
            return
        except Refusal as refusal:
            self._add_refused(parent, key, refusal.what)
            return
        category = "none" if value is None else "container" if kind in _CONTAINERS else "scalar"
        self.values[len(self.entries)] = encoded
        detail = self._unknown_class.get(id(value), ())
        self.entries.append(Entry(parent, key, VALUE, category, detail))


def _with_manifest_keys(items: Any) -> dict[Key, Any]:
    pairs = list(items)
    result = {key if type(key) is str else encoding.to_key(key, {}): item for key, item in pairs}
    if len(result) < len(pairs):
        raise Refusal("two keys that cannot be told apart", "Use other keys.")
    return result
