"""What the paths of `skip=` and `grow=` name, in the live state and in the checkpoint.

A path names what lies at it and below it. As in `only=`, it may end at a submodule's name.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch

from shardkeep.common.schema import Key, join_path
from shardkeep.errors import UsageError
from shardkeep.state.live import (
    ContainerNode,
    LiveNode,
    ObjectNode,
    OptimizerNode,
    PerRankNode,
    TensorNode,
    ValueNode,
    is_data,
)
from shardkeep.state.manifest_tree import ManifestTree
from shardkeep.state.optimizers import discovery
from shardkeep.state.values import containers

Paths = str | Collection[str] | None

_SEPARATOR = re.compile(r"[./]|\Z")


def checked(option: str, paths: Paths) -> tuple[str, ...]:
    """Validate the argument of that name."""
    is_many = isinstance(paths, Collection) and not isinstance(paths, str)
    listed: Any = () if paths is None else tuple(paths) if is_many else (paths,)
    if not all(isinstance(path, str) and path.rstrip("./") for path in listed):
        raise UsageError(f'`{option}` must be a list of paths such as "model/head", not {paths!r}.')
    return tuple(path.rstrip("./") for path in listed)


def below(path: str, key: Key) -> str:
    """The path of an item. The path of the whole state is empty here."""
    return join_path([path, key] if path else [key])


class NamedPaths:
    """The paths of one option, resolved against one state and one checkpoint."""

    def __init__(self, paths: Iterable[str], root: LiveNode, tree: ManifestTree) -> None:
        self.is_matched = dict.fromkeys(paths, False)
        """For each path, whether it has named anything so far."""
        self.entries: set[int] = set()
        """The entries that the paths name."""
        self.entry_at: dict[str, int] = {}
        """The same by path."""
        self.nodes: list[tuple[str, object]] = []
        """The live nodes that the paths name, each after its path."""
        self._nodes: dict[int, object] = {}
        if not self.is_matched:
            return
        self.nodes = [(path, it) for path, it in self._live_paths(root, "") if self.covers(path)]
        self._nodes = {id(it): it for _, it in self.nodes}
        saved_paths = [""]
        for index, entry in enumerate(tree.source.manifest.entries[1:], 1):
            saved_paths.append(below(saved_paths[entry.parent], entry.key))
            if self.covers(saved_paths[-1]):
                self.entries.add(index)
                self.entry_at[saved_paths[-1]] = index

    def __bool__(self) -> bool:
        return bool(self.is_matched)

    def covers(self, path: str) -> bool:
        """Whether a given path names this one, or one above it. That path is noted as matched."""
        prefixes = (path[: it.start()] for it in _SEPARATOR.finditer(path)) if self else ()
        found = [prefix for prefix in prefixes if prefix in self.is_matched]
        self.is_matched.update(dict.fromkeys(found, True))
        return bool(found)

    def leads_into(self, path: str) -> bool:
        """Whether some path names a part of what lies at this one."""
        return any(it.startswith(f"{path}/") or not path for it in self.is_matched)

    def names(self, live: LiveNode | None, index: int | None) -> bool:
        """Whether the node or its entry is named. Their paths differ if wrappers were saved."""
        return id(live) in self._nodes or index in self.entries

    def tensors(self) -> set[int]:
        """The `id`s of the live tensors that are named. A tied one has other paths too."""
        return {id(it.value) for it in self._nodes.values() if isinstance(it, TensorNode)}

    def _live_paths(self, live: LiveNode, path: str) -> Iterator[tuple[str, object]]:
        yield path, live
        if isinstance(live, ObjectNode | PerRankNode):
            yield from self._live_paths(live.inner, path)
        elif isinstance(live, ContainerNode):
            for key, child in live.children.items():
                yield from self._live_paths(child, below(path, key))
        elif isinstance(live, OptimizerNode):
            for position, (*_, named) in enumerate(discovery.positions(live)):
                for name in named.names or [str(position)]:
                    yield below(path, f"state/{name}"), named
            for stage in live.stages:
                self._note_items(stage.optimizer.param_groups, below(path, "param_groups"))
        elif isinstance(live, ValueNode):
            self._note_items(live.value, path)

    def _note_items(self, value: Any, path: str) -> None:
        """Record which paths name an item of a plain value."""
        split = containers.split(value, {}) if self.leads_into(path) else None
        for key, item in split.items if split else ():
            self.covers(inner := below(path, str(key)))
            self._note_items(item, inner)

    def with_live_items(self, new: Any, old: Any, path: str) -> Any:
        """The saved value `new`, in which each named item is as in the live value `old`."""
        classes: containers.Classes = {}
        if not (self.leads_into(path) and (split := containers.split(new, classes))):
            return new
        live = containers.split(old, {})
        news, olds, items = dict(split.items), dict(live.items if live else ()), []
        for key in news | olds:
            if not self.covers(inner := below(path, str(key))):
                if key in news:
                    items.append((key, self.with_live_items(news[key], olds.get(key), inner)))
            elif key in olds:
                items.append((key, copy.deepcopy(olds[key])))
        return containers.exact(split.tag, split.detail, items, classes)


def unaliased(live: LiveNode) -> Any:
    """A copy of a skipped value for `load_state_dict`, which may clear the live object first."""
    shared: dict[int, Any] = {}
    waiting = [live]
    for node in waiting:
        if isinstance(node, ContainerNode):
            waiting += node.children.values()
        elif not is_data(node):
            shared[id(node.value)] = node.value
        elif isinstance(node, TensorNode) and isinstance(node.value, torch.Tensor):
            shared[id(node.value)] = node.value.detach().clone()
    return copy.deepcopy(live.value, shared)
