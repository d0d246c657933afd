"""Decides which saved entries each live module gets, and whether its own code converts them."""

from __future__ import annotations

from typing import NamedTuple

import torch

from shardkeep.common.schema import CONTAINER, PARTIAL
from shardkeep.state.capture import Captured
from shardkeep.state.live import Branch, Dense, Stateful
from shardkeep.state.restore import hints, keys
from shardkeep.state.restore.migration import Migration, migration
from shardkeep.state.restore.rebuild import Rebuilder


class Plan(NamedTuple):
    entries: keys.Keys
    migration: Migration | None


class Modules:
    def __init__(self, live: Captured, rebuilder: Rebuilder) -> None:
        self._rebuilder = rebuilder
        self._tree = rebuilder.tree
        self._prefixes = {id(it): "".join(f"{key!s}/" for key in at) for at, it in live.modules}
        self._is_alone = not isinstance(live.root, Branch) or len(live.root.children) == 1
        self._plans: dict[tuple[int, int], Plan] = {}

    def plan(self, live: Stateful, index: int) -> Plan:
        if (id(live), index) not in self._plans:
            self._plans[id(live), index] = self._plan(live, index)
        return self._plans[id(live), index]

    def _plan(self, live: Stateful, index: int) -> Plan:
        tree, entries = self._tree, live.inner
        assert isinstance(entries, Branch)
        if tree.entries[index].kind != CONTAINER or tree.is_composite(index):
            return Plan({}, None)
        saved_entries = self._without_frozen(live, keys.of_module(entries, tree, index), index)
        if found := migration(live, saved_entries, tree, index):
            here, there = self._prefixes[id(live.modules[0])], f"{tree.path(index)}/" * bool(index)
            moved = ((name, key) for name, key in found.moves.items() if name != key)
            self._rebuilder.former |= {here + name: f"{there}{key!s}" for name, key in moved}
            self._rebuilder.resized |= {here + name: it for name, it in found.resized.items()}
        elif saved_entries and saved_entries.keys().isdisjoint(entries.children):
            self._note_stranger(live)
        return Plan(saved_entries, found)

    def _without_frozen(self, live: Stateful, entries: keys.Keys, index: int) -> keys.Keys:
        """A `Trainable` passes over the rest of a whole model.

        What another `Trainable` saved has been trained, so there the rest is unexpected.
        """
        left = set().union(*(module.left_out for module in live.modules))
        is_whole = not self._tree.entries[index].flags & PARTIAL
        for parameters in (module.parameters for module in live.modules) if left else ():
            saved = {id(it) for name, it in parameters.items() if name in entries}
            is_whole &= all(id(it) in saved for name, it in parameters.items() if name in left)
        return {key: at for key, at in entries.items() if key not in left} if is_whole else entries

    def note_strangers(self, root: Branch, entries: keys.Keys) -> None:
        """The same for the modules that have no entry at all, if no other module has one."""
        modules = {
            k: it for k, it in root.children.items() if isinstance(it, Stateful) and it.modules
        }
        if entries.keys().isdisjoint(modules):
            for live in modules.values():
                self._note_stranger(live)

    def _note_stranger(self, live: Stateful) -> None:
        assert isinstance(live.inner, Branch)
        prefix = self._prefixes[id(live.modules[0])]
        shapes = {
            f"{prefix}{key!s}": tuple(it.value.shape)
            for key, it in live.inner.children.items()
            if isinstance(it, Dense) and not torch.nn.parameter.is_lazy(it.value)
        }
        if shapes:
            found = hints.hint(self._tree, shapes, prefix if self._is_alone else "")
            self._rebuilder.findings.strangers.append(found)
