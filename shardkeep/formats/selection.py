"""What `only=` selects. `load`, `export`, `restore`, `show` and `diff` all resolve it here.

A path joins keys with `/`. Its last part may also name a submodule, which selects the keys of a
state dict that begin with that name and a dot.
"""

from __future__ import annotations

import bisect
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from shardkeep.common.schema import PER_RANK, THINNED, Key, join_path
from shardkeep.errors import UsageError, some
from shardkeep.formats import trees
from shardkeep.state.manifest_tree import ManifestTree
from shardkeep.state.optimizers import named_forms
from shardkeep.state.values import containers

Only = str | int | Iterable[str | int] | None


class Selected(NamedTuple):
    """The part of a manifest that a selection names. Both dicts are keyed by an entry's index."""

    containers: dict[int, dict[Key, int]]
    """The containers that the paths lead through, each with its selected children."""
    entries: dict[int, list[str]]
    """The entries at which the walk ended, each with the paths that continue inside it.

    An empty list selects the whole entry.
    """


class Selection:
    """One path, whose entry is taken out of its containers; or several, which stay in theirs."""

    def __init__(self, only: Only) -> None:
        is_single = isinstance(only, str | int)
        listed: Any = list(only) if isinstance(only, Iterable) and not is_single else [only]
        if only is not None and not (listed and all(type(path) in (str, int) for path in listed)):
            raise UsageError(f'`only` must be a path such as "model", or several, not {only!r}.')
        self.paths = [] if only is None else [str(path) for path in listed]
        """Empty if everything is selected."""
        self.single = str(only).removesuffix("/") if is_single else None
        """The path, if it was given alone and not in a list."""

    def resolve(
        self, tree: ManifestTree, can_enter: Callable[[int], bool], *, is_export: bool = True
    ) -> Selected:
        """Follow the paths through the manifest, as far as `can_enter` allows for each entry.

        Paths that name stored keys, as messages do, also lead into an optimizer or a `PerRank`.
        """
        selected = Selected({}, {})
        pending: list[tuple[int, list[str], trees.Path]] = [(0, self.paths, ())]
        while pending:
            index, paths, above = pending.pop()
            if not (
                paths
                and (can_enter(index) or leads_inside(tree, index, paths, is_export=is_export))
            ):
                selected.entries[index] = paths
                continue
            children = tree.children(index)
            children.pop(containers.METADATA, None)
            is_thinned = index == 0 and THINNED in tree.source.checkpoint.marks
            note = " It was thinned, which dropped the other entries." if is_thinned else ""
            rests = _match(list(children), paths, above, to_text=_manifest_key_text, note=note)
            selected.containers[index] = {key: children[key] for key in rests}
            pending += [(children[key], rests[key], (*above, key)) for key in reversed(rests)]
        return selected

    def unwrap(self, tree: Any) -> Any:
        """Take the entry of a single path out of a plain tree that was built for this selection."""
        path = "" if self.single is None else self.paths[0]
        while path:
            leading = _KeyIndex([key for key, _ in trees.children(tree) or ()], str).leading(path)
            if leading is None:
                return _submodule(tree, path.removesuffix("/"))
            key, path = leading
            tree = tree[key]
        return tree


def is_atomic(tree: ManifestTree, index: int) -> bool:
    """Whether an entry can be renamed or restored only as a whole.

    That holds for a leaf, an optimizer, a `PerRank`, a tensor subclass, and a path at which the
    ranks saved different things.
    """
    children = tree.children(index)
    return (
        not children
        or is_optimizer(children)
        or bool(tree.entries[index].flags & PER_RANK)
        or tree.is_subclass(index)
        or len(tree.variants(index)) > 1
    )


def leads_inside(tree: ManifestTree, index: int, paths: list[str], *, is_export: bool) -> bool:
    """Whether these paths below an optimizer or a `PerRank` name its keys as they are stored.

    In an export a number is that of a parameter or of a rank instead.
    """
    entry, children = tree.entries[index], tree.children(index)
    if not children or tree.is_subclass(index) or len(tree.variants(index)) > 1:
        return False
    if is_optimizer(children):
        can_enter = entry.type == containers.OPTIMIZER or not is_export
        can_enter &= all(path.startswith("state/") and path != "state/" for path in paths)
        paths = [path.removeprefix("state/") for path in paths]
    else:
        can_enter = bool(entry.flags & PER_RANK)
    return can_enter and not (is_export and any(it.partition("/")[0].isdigit() for it in paths))


def is_optimizer(children: dict[Key, int]) -> bool:
    return {"state", "param_groups"} <= children.keys() or named_forms.is_flat(children)


def narrow(value: Any, paths: list[str], above: trees.Path) -> Any:
    """Follow the paths that continue inside an entry, once that has been built as plain data."""
    if not paths:
        return value
    items = dict(trees.children(value) or ())
    rests = _match(list(items), paths, above, to_text=str)
    kept = [(key, narrow(items[key], rest, (*above, key))) for key, rest in rests.items()]
    if isinstance(value, dict) or len(kept) == len(items):
        return trees.rebuilt(value, kept)
    return dict(kept)  # Part of a list becomes a dict, so that each item keeps its index.


def _match(
    keys: Sequence[Any],
    paths: list[str],
    above: trees.Path,
    *,
    to_text: Callable[[Any], str],
    note: str = "",
) -> dict[Any, list[str]]:
    """The keys of one container that the paths select, in order, each with the rest of its paths.

    The list is empty where a path ends at the key. `above` is the container's own path.
    """
    index = _KeyIndex(keys, to_text)
    rests: dict[Any, list[str]] = {}
    for path in paths:
        if leading := index.leading(path):
            rests.setdefault(leading[0], []).append(leading[1])
        elif in_submodule := index.in_submodule(path.removesuffix("/")):
            rests |= {key: [""] for key in in_submodule}
        else:
            where = trees.format_path(above) if above else "The checkpoint"
            has = some(map(to_text, keys), 20) if keys else "nothing inside"
            raise UsageError(
                f"There is no {trees.format_path((*above, path))}. {where} has {has}.{note}"
            )
    return {key: [] if "" in rests[key] else rests[key] for key in keys if key in rests}


def _manifest_key_text(key: Key) -> str:
    return key if isinstance(key, str) else join_path([key])


class _KeyIndex:
    """A container's keys, indexed so that matching a path does not take a pass over all of them."""

    def __init__(self, keys: Sequence[Any], to_text: Callable[[Any], str]) -> None:
        self._keys = keys
        self._by_text = {to_text(key): key for key in reversed(keys)}
        # A restore's messages give a key that is neither a str nor an int by its encoding.
        for key in keys if to_text is str else ():
            if type(key) not in (str, int):
                from shardkeep.state.values import encoding

                self._by_text.setdefault(join_path([encoding.to_key(key, {})]), key)

    def leading(self, path: str) -> tuple[Any, str] | None:
        """The longest key that begins the path, and the rest of it. Keys may contain slashes."""
        end = len(path)
        while end >= 0:
            if path[:end] in self._by_text:
                return self._by_text[path[:end]], path[end + 1 :]
            end = path.rfind("/", 0, end)
        return None

    @functools.cached_property
    def _sorted(self) -> list[str]:
        return sorted(key for key in self._keys if isinstance(key, str))

    def in_submodule(self, module: str) -> list[str]:
        """The keys that begin with `module.`. They sort before `module/`, as `/` follows `.`."""
        start, stop = (bisect.bisect_left(self._sorted, module + end) for end in "./")
        return self._sorted[start:stop]


def _submodule(state_dict: dict[str, Any], module: str) -> OrderedDict[str, Any]:
    """Remove a submodule's name from a state dict that has only the keys of that submodule."""
    prefix = f"{module}."
    result = OrderedDict((key.removeprefix(prefix), item) for key, item in state_dict.items())
    if versions := containers.module_versions(state_dict):
        inner = OrderedDict(
            (name[len(prefix) :], version)
            for name, version in versions.items()
            if f"{name}.".startswith(prefix)
        )
        containers.set_module_versions(result, inner)
    return result
