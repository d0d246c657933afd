"""Builds a manifest in which some entries have new paths, and others are dropped.

Entries move as *units*: leaves, and containers that cannot be split, such as optimizers. The
containers around the units are built anew, each with the type of the one that it replaces.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator
from typing import NamedTuple

from shardkeep.common.schema import CONTAINER, TEXT_KEYS, Entry, Key, Manifest, join_path
from shardkeep.errors import UsageError
from shardkeep.formats.selection import is_atomic
from shardkeep.state.manifest_tree import ManifestTree
from shardkeep.state.optimizers import schedulers
from shardkeep.state.values import containers

Keys = tuple[Key, ...]
"""A path as the keys that lead from the root to an entry."""


class Unit(NamedTuple):
    """An entry that moves as a whole, with everything inside it."""

    path: str
    keys: Keys
    ancestors: tuple[int, ...]
    """The indexes of the containers that it lies in, from the root down."""
    entry: int
    """Its own index in the manifest."""


def units_of(tree: ManifestTree, opened: Container[int] = ()) -> list[Unit]:
    """`opened` has entries that are to be taken apart, though they would be units."""
    return list(_units_below(tree, (), (0,), opened))


def _units_below(
    tree: ManifestTree, keys: Keys, ancestors: tuple[int, ...], opened: Container[int]
) -> Iterator[Unit]:
    for key, index in tree.children(ancestors[-1]).items():
        if key == containers.METADATA:
            continue
        if index not in opened and is_atomic(tree, index):
            yield Unit(join_path((*keys, key)), (*keys, key), ancestors, index)
        else:
            yield from _units_below(tree, (*keys, key), (*ancestors, index), opened)


class RenamedManifest(NamedTuple):
    manifest: Manifest
    origins: list[int | None]
    """For each entry, its index in the old manifest; None for a container that was built anew."""
    new_keys: dict[Keys, Keys]
    """By its old keys, the new keys of each unit that was kept."""


def rename_manifest(
    tree: ManifestTree, moves: list[tuple[Unit, str | None]], dropped: Container[int] = ()
) -> RenamedManifest:
    """`moves` has every unit of the tree, each with its new path or with None to drop it.

    `dropped` has entries inside units that are left out.
    """
    old_containers = {unit.keys[:n]: at for unit, _ in moves for n, at in enumerate(unit.ancestors)}
    old_keys = {*old_containers, *(unit.keys for unit, _ in moves)}
    taken_by: dict[str, str] = {}
    kept = []
    for unit, path in moves:
        if path is None:
            continue
        if taken_by.setdefault(path, unit.path) != unit.path:
            raise _clash(taken_by[path], unit.path, path)
        if path == unit.path:
            kept.append((unit, unit.keys))
        else:
            kept.append((unit, _with_int_keys(_split_path(path, unit.keys), old_keys)))
    builder = _Builder(tree, old_containers)
    builder.add_units(_sorted_by_position(kept, tree, old_containers))
    builder.finish(dropped)
    manifest = Manifest(tree.world_size, builder.entries, tree.source.manifest.layouts)
    return RenamedManifest(manifest, builder.origins, builder.new_keys)


def _clash(first: str, second: str, path: str) -> UsageError:
    return UsageError(
        f"`rename` gives both {first} and {second} the path {path}. Nothing was changed. Drop one "
        "of them with None."
    )


def _split_path(path: str, old: Keys) -> Keys:
    """Split a unit's new path into keys.

    Where the path begins or ends like the old one, the old keys are reused, so that they keep their
    types and any slashes inside them.
    """
    head: list[Key] = []
    tail: list[Key] = []
    unused = list(old)
    while len(unused) > 1 and path.startswith(start := join_path(unused[:1]) + "/"):
        path = path[len(start) :]
        head.append(unused.pop(0))
    while unused and path and f"/{path}".endswith(end := "/" + join_path(unused[-1:])):
        path = f"/{path}"[1 : -len(end)]
        tail.insert(0, unused.pop())
    if len(unused) == 1 and path.count("/") == str(unused[0]).count("/") > 0:
        return (*head, path, *tail)  # One key with slashes, such as "val/loss", was renamed.
    return (*head, *filter(None, path.split("/")), *tail)


def _with_int_keys(keys: Keys, old_keys: set[Keys]) -> Keys:
    """Turn a key of digits into an int, where the container at that path has that int as a key."""
    for depth, key in enumerate(keys):
        if type(key) is str and key.isascii() and key.isdigit() and len(key) < 19:
            as_int = (*keys[:depth], int(key))
            if as_int in old_keys and keys[: depth + 1] not in old_keys:
                keys = (*as_int, *keys[depth + 1 :])
    return keys


def _sorted_by_position(
    moves: list[tuple[Unit, Keys]], tree: ManifestTree, old_containers: dict[Keys, int]
) -> list[tuple[Unit, Keys]]:
    """Order the items of each sequence by their new positions. All else keeps its order."""
    sequences = {
        keys
        for keys, index in old_containers.items()
        if tree.entries[index].type in (*containers.SEQUENCES, "namedtuple")
    }
    if not sequences:
        return moves
    first_seen: dict[Keys, int] = {}

    def position(keys: Keys) -> int:
        if type(keys[-1]) is int and keys[:-1] in sequences:
            return keys[-1]
        return first_seen.setdefault(keys, len(first_seen))

    return sorted(moves, key=lambda it: [position(it[1][: n + 1]) for n in range(len(it[1]))])


class _Builder:
    def __init__(self, tree: ManifestTree, old_containers: dict[Keys, int]) -> None:
        self.entries: list[Entry] = []
        self.origins: list[int | None] = []
        self.new_keys: dict[Keys, Keys] = {}
        self._tree = tree
        self._old = tree.entries
        self._old_containers = old_containers
        self._index_of: dict[Keys, int] = {}
        """The new entry at each new path."""
        self._added_for: dict[int, str] = {}
        """For each new container and unit, the old path of the unit that first needed it."""
        self._templates: dict[int, int | None] = {}
        """For each new container, the old one whose type it has. None stands for a plain dict."""
        self._versions: dict[int, dict[str, bytes]] = defaultdict(dict)
        """For each new state dict, the `_metadata` of the submodules that were renamed."""
        self._old_versions: dict[int, dict[str, bytes]] = {}

    def add_units(self, moves: list[tuple[Unit, Keys]]) -> None:
        if at_root := [unit for unit, keys in moves if not keys]:
            unit = at_root[0]
            if len(moves) > 1 or self._old[unit.entry].kind != CONTAINER:
                raise UsageError(
                    f"{unit.path} would be the whole state, which must be a dict. "
                    "Give it a name with `rename=`, or read it with `load`."
                )
            self._add(self._old[unit.entry]._replace(parent=-1, key=""), unit.entry)
            return
        # If all units come from one container, as under `only="model"`, the root gets its type.
        tops = {_ancestor(unit, len(keys)) or 0 for unit, keys in moves}
        self._templates[0] = template = tops.pop() if len(tops) == 1 else 0
        self._add(self._old[template]._replace(parent=-1, key=""), None)
        for unit, keys in moves:
            self._add_unit(unit, keys)

    def _add(self, entry: Entry, origin: int | None) -> int:
        self.entries.append(entry)
        self.origins.append(origin)
        return len(self.entries) - 1

    def _add_unit(self, unit: Unit, keys: Keys) -> None:
        variants = self._tree.variants(unit.entry)
        holders = sum(self._old[variant].holders for variant in variants)
        parent = 0
        self._add_holders(parent, holders)
        for depth in range(1, len(keys)):
            parent = self._container_at(keys[:depth], parent, unit, height=len(keys) - depth)
            self._add_holders(parent, holders)
        if keys in self._index_of:
            raise _clash(self._added_for[self._index_of[keys]], unit.path, join_path(keys))
        for variant in variants:
            index = self._add(self._old[variant]._replace(parent=parent, key=keys[-1]), variant)
        self._index_of[keys], self._added_for[index] = index, unit.path
        self.new_keys[unit.keys] = keys
        if keys[-1] != unit.keys[-1]:
            self._move_module_version(unit, keys[-1], parent)

    def _add_holders(self, index: int, holders: int) -> None:
        entry = self.entries[index]
        if holders & ~entry.holders:
            self.entries[index] = entry._replace(holders=entry.holders | holders)

    def _container_at(self, keys: Keys, parent: int, unit: Unit, *, height: int) -> int:
        """The new container at a path, which lies `height` levels above the unit that needs it."""
        if keys in self._index_of:
            index = self._index_of[keys]
            if index not in self._templates:
                raise _clash(self._added_for[index], unit.path, join_path(keys))
            return index
        template = _ancestor(unit, height) or self._old_containers.get(keys)
        if template is None:
            flags = self._old[unit.ancestors[-1]].flags & TEXT_KEYS
            entry = Entry(parent, keys[-1], CONTAINER, "dict", flags=flags, holders=0)
        else:
            entry = self._old[template]._replace(parent=parent, key=keys[-1])
        index = self._index_of[keys] = self._add(entry, None)
        self._templates[index], self._added_for[index] = template, unit.path
        return index

    def _move_module_version(self, unit: Unit, new_key: Key, new_parent: int) -> None:
        """A state dict's `_metadata` has each submodule's version, which must follow its keys."""
        old_parent = unit.ancestors[-1]
        if self._old[old_parent].type != "OrderedDict":
            return
        if old_parent not in self._old_versions:
            self._old_versions[old_parent] = dict(self._old[old_parent].detail)
        old_module, new_module = (str(key).rpartition(".")[0] for key in (unit.keys[-1], new_key))
        if old_module in self._old_versions[old_parent]:
            self._versions[new_parent][new_module] = self._old_versions[old_parent][old_module]

    def finish(self, dropped: Container[int]) -> None:
        """Add what lies inside the units, and update the references between entries."""
        for index, template in self._templates.items():
            versions = None if template is None else self._tree.child(template, containers.METADATA)
            if versions is not None:
                self._add(self._old[versions]._replace(parent=index), versions)
        new_index = {origin: at for at, origin in enumerate(self.origins) if origin is not None}
        for old_index, entry in enumerate(self._old):  # Parents come before their children.
            if (
                old_index not in new_index
                and old_index not in dropped
                and entry.parent in new_index
            ):
                moved = entry._replace(parent=new_index[entry.parent])
                new_index[old_index] = self._add(moved, old_index)
        self._update_ties(new_index)
        keys_in: dict[int, set[Key]] = defaultdict(set)
        for entry in self.entries:
            keys_in[entry.parent].add(entry.key)
        for index in self._templates:
            self.entries[index] = self._updated_container(index, keys_in[index])

    def _update_ties(self, new_index: dict[int, int]) -> None:
        for index, entry in enumerate(self.entries):
            if entry.tie < 0:
                continue
            if entry.tie in new_index:
                self.entries[index] = entry._replace(tie=new_index[entry.tie])
            else:  # The entry that stored the bytes was dropped, so this one takes its place.
                new_index[entry.tie], self.origins[index] = index, entry.tie
                stored = self._old[entry.tie]
                self.entries[index] = stored._replace(parent=entry.parent, key=entry.key)

    def _updated_container(self, index: int, keys: set[Key]) -> Entry:
        entry = self.entries[index]
        if entry.type == "OrderedDict":
            versions = dict(entry.detail) | self._versions[index]
            return entry._replace(detail=tuple(versions.items()))
        if entry.type == "dict":
            optimizer, kind = schedulers.link_of(entry)
            link = schedulers.Link(self.new_keys.get(optimizer, ()), kind)
            return entry._replace(detail=link.detail())
        if entry.type == containers.OPTIMIZER:  # It was taken apart, and so is one no more.
            return entry._replace(type="dict", detail=())
        if entry.type in containers.SEQUENCES and keys != set(range(len(keys))):
            return entry._replace(type="dict", detail=())  # Each item keeps its index as a key.
        return entry


def _ancestor(unit: Unit, height: int) -> int | None:
    """The old container that lay `height` levels above a unit, if it was that deep."""
    return unit.ancestors[-height] if height <= len(unit.ancestors) else None
