"""What `only=` and `dtype=` do to a plain tree."""

from __future__ import annotations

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
        for path in self._paths:
            if not any(_rest(path, key) is not None or _is_under(key, path) for key in keys):
                raise _absent(path, keys, ())
        return [
            key
            for key in keys
            if any(_rest(path, key) is not None or _is_under(key, path) for path in self._paths)
        ]

    def of(self, tree: Any) -> Any:
        if self._paths is None:
            return tree
        if self._single:
            return _take(tree, self._paths[0], ())
        return _keep(tree, self._paths, ())


def _rest(path: str, key: Any) -> str | None:
    """What is left of a path that begins with this key, which may itself have slashes."""
    name = str(key)
    return path[len(name) + 1 :] if path == name or path.startswith(name + "/") else None


def _is_under(key: Any, module: str) -> bool:
    return isinstance(key, str) and key.startswith(module.removesuffix("/") + ".")


def _absent(path: str, keys: Sequence[Any], above: trees.Path) -> UsageError:
    there = f"has {some(keys, 20)}" if keys else "has nothing inside"
    where = trees.spelled(above) if above else "The checkpoint"
    return UsageError(f"There is no {trees.spelled((*above, path))}. {where} {there}.")


def _step(items: list[tuple[Any, Any]], path: str) -> tuple[Any, Any, str] | None:
    """The child that a path leads into, and the rest of the path. The longest key wins."""
    ways = [(k, child, rest) for k, child in items if (rest := _rest(path, k)) is not None]
    return min(ways, key=lambda way: len(way[2]), default=None)


def _take(tree: Any, path: str, above: trees.Path) -> Any:
    items = trees.children(tree) or []
    if way := _step(items, path):
        key, child, rest = way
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
    for path in paths:
        if way := _step(items, path):
            wanted.setdefault(way[0], []).append(way[2])
        elif under := [key for key, _ in items if _is_under(key, path)]:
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
