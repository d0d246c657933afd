"""What `only=` does to a plain tree."""

from __future__ import annotations

import bisect
import functools
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any

from shardkeep.errors import UsageError, some
from shardkeep.formats import trees

Only = str | int | Iterable[str | int] | None


class Selection:
    """One path, whose entry is taken out of its containers; or several, which stay in theirs.

    A path joins keys with `/`. Its last part may also be a submodule: what comes before a dot in
    the keys of a state dict.
    """

    def __init__(self, only: Only) -> None:
        self.is_single = isinstance(only, str | int)
        listed: Any = list(only) if isinstance(only, Iterable) and not self.is_single else [only]
        if only is not None and not (listed and all(type(path) in (str, int) for path in listed)):
            raise UsageError(f'`only` must be a path such as "model", or several, not {only!r}.')
        self.paths = None if only is None else [str(path) for path in listed]

    @property
    def single(self) -> str | None:
        return self.paths[0].removesuffix("/") if self.paths and self.is_single else None

    def entries(self, keys: Iterable[Any]) -> list[Any]:
        """Those top-level keys that the paths lead into."""
        keys = list(keys)
        if self.paths is None:
            return keys
        names, wanted = _Names(keys), set()
        for path in self.paths:
            if not (found := [key for key, _ in names.ways(path)] + names.under(path)):
                raise _absent(path, keys, ())
            wanted.update(found)
        return [key for key in keys if key in wanted]

    def narrowed(self, tree: Any) -> Any:
        """The tree without what is not wanted, and with every path as it was."""
        return tree if self.paths is None else _keep(tree, self.paths, ())

    def of(self, tree: Any) -> Any:
        return (
            _take(tree, self.paths[0], ()) if self.paths and self.is_single else self.narrowed(tree)
        )


class _Names:
    """A container's keys, indexed so that a path finds its own without a look at the others."""

    def __init__(self, keys: Sequence[Any]) -> None:
        self._keys = keys
        self._spelled: dict[str, list[Any]] = {}
        for key in keys:
            self._spelled.setdefault(str(key), []).append(key)

    def ways(self, path: str) -> list[tuple[Any, str]]:
        """Each key that the path begins with, longest first, and what is then left of the path.

        A key may itself have slashes.
        """
        ends = [len(path), *(at for at in reversed(range(len(path))) if path[at] == "/")]
        return [(key, path[end + 1 :]) for end in ends for key in self._spelled.get(path[:end], ())]

    @functools.cached_property
    def _sorted(self) -> list[str]:
        return sorted(key for key in self._keys if isinstance(key, str))

    def under(self, module: str) -> list[str]:
        """The keys of a submodule. They lie together, since a slash follows a dot in Unicode."""
        first, last = (module.removesuffix("/") + end for end in "./")
        keys = self._sorted
        return keys[bisect.bisect_left(keys, first) : bisect.bisect_left(keys, last)]


def _is_under(key: Any, module: str) -> bool:
    return isinstance(key, str) and key.startswith(module.removesuffix("/") + ".")


def _absent(path: str, keys: Sequence[Any], above: trees.Path) -> UsageError:
    there = f"has {some(keys, 20)}" if keys else "has nothing inside"
    where = trees.spelled(above) if above else "The checkpoint"
    return UsageError(f"There is no {trees.spelled((*above, path))}. {where} {there}.")


def _take(tree: Any, path: str, above: trees.Path) -> Any:
    items = trees.children(tree) or []
    if ways := _Names([key for key, _ in items]).ways(path):
        key, rest = ways[0]
        child = tree[key]
        return _take(child, rest, (*above, key)) if rest else child
    skip = len(path.removesuffix("/")) + 1
    module = OrderedDict((key[skip:], child) for key, child in items if _is_under(key, path))
    if not module:
        raise _absent(path, [key for key, _ in items], above)
    if versions := getattr(tree, "_metadata", None):
        inner = {key[skip:]: it for key, it in versions.items() if _is_under(f"{key}.", path)}
        vars(module)["_metadata"] = OrderedDict(inner)
    return module


def _keep(tree: Any, paths: list[str], above: trees.Path) -> Any:
    items = trees.children(tree) or []
    wanted: dict[Any, list[str]] = {}
    names = _Names([key for key, _ in items])
    for path in paths:
        if ways := names.ways(path):
            wanted.setdefault(ways[0][0], []).append(ways[0][1])
        elif under := names.under(path):
            wanted |= {key: [""] for key in under}
        else:
            raise _absent(path, [key for key, _ in items], above)
    kept = [
        (key, child if "" in wanted[key] else _keep(child, wanted[key], (*above, key)))
        for key, child in items
        if key in wanted
    ]
    # Content of a list becomes a dict, so that each item keeps its index.
    whole = isinstance(tree, dict) or len(kept) == len(items)
    return trees.rebuilt(tree, kept) if whole else dict(kept)
