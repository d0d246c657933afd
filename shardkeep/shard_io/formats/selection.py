"""What `only=` and `dtype=` do to a plain tree."""

from __future__ import annotations

import bisect
import functools
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from shardkeep.errors import UsageError, some
from shardkeep.schema import ITEM_SIZES, Stored
from shardkeep.shard_io.formats import trees
from shardkeep.shard_io.formats.safetensors_file import PACKED

Only = str | int | Iterable[str | int] | None

_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
_CAST = {"float16", "bfloat16", "float32", "float64"}
"""Narrower floats are quantized, and mean nothing without their scales."""


class Selection:
    """One path, whose entry is taken out of its containers; or several, which stay in theirs.

    A path joins keys with `/`. Its last part may also be a submodule: what comes before a dot in
    the keys of a state dict.
    """

    def __init__(self, only: Only) -> None:
        self._single = isinstance(only, str | int)
        listed: Any = list(only) if isinstance(only, Iterable) and not self._single else [only]
        if only is not None and not (listed and all(type(path) in (str, int) for path in listed)):
            raise UsageError(f'`only` must be a path such as "model", or several, not {only!r}.')
        self._paths = None if only is None else [str(path) for path in listed]

    def entries(self, keys: Iterable[Any]) -> list[Any]:
        """Those top-level keys that the paths lead into."""
        keys = list(keys)
        if self._paths is None:
            return keys
        names, wanted = _Names(keys), set()
        for path in self._paths:
            if not (found := [key for key, _ in names.ways(path)] + names.under(path)):
                raise _absent(path, keys, ())
            wanted.update(found)
        return [key for key in keys if key in wanted]

    def of(self, tree: Any) -> Any:
        if self._paths is None:
            return tree
        if self._single:
            return _take(tree, self._paths[0], ())
        return _keep(tree, self._paths, ())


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


def floating_dtype(dtype: torch.dtype | str) -> str:
    """The name of a dtype that can be cast to."""
    name = str(dtype).lower().removeprefix("torch.")
    found = vars(torch).get(_SHORT_NAMES.get(name, name))
    name = str(found).removeprefix("torch.")
    if not (isinstance(found, torch.dtype) and found.is_floating_point) or (
        name not in ITEM_SIZES or name == PACKED
    ):
        raise UsageError(f"`dtype` must be a floating dtype, such as bfloat16, not {dtype!r}.")
    return name


def cast(tree: Any, dtype: str) -> Any:
    """The tree with its floating tensors in another dtype, which they take on as they are read."""

    @functools.cache
    def converted(tensor: Stored) -> Stored:
        return Stored(dtype, tensor.shape, tensor.handle)

    def visit(item: Any, key: Any) -> Any:
        if (items := trees.children(item)) is not None:
            return trees.rebuilt(item, [(name, visit(child, name)) for name, child in items])
        if not isinstance(item, Stored) or item.dtype not in _CAST:
            return item
        # An optimizer counts steps in a float, and bfloat16 counts only to 256.
        return item if key == "step" and not item.shape else converted(item)

    return visit(tree, None)
