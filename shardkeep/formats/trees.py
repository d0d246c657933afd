"""Walks over a plain tree: nested dicts, lists and tuples, with real or stored tensors."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Union

from shardkeep.common.lazy import torch
from shardkeep.common.placeholders import StoredTensor, Tagged

Path = tuple[Any, ...]
AnyTensor = Union[StoredTensor, "torch.Tensor"]


def children(tree: Any) -> list[tuple[Any, Any]] | None:
    """The keys and values in a container; None for a leaf."""
    if isinstance(tree, dict):
        return list(tree.items())
    return list(enumerate(tree)) if type(tree) in (list, tuple) else None


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every leaf with its path, in order. An empty container counts as a leaf."""
    if not (inside := children(tree)):
        yield path, tree
        return
    # With a stack, a leaf does not pass through one generator for each level above it.
    stack = [(path, iter(inside))]
    while stack:
        above, rest = stack[-1]
        for key, child in rest:
            if inside := children(child):
                stack.append(((*above, key), iter(inside)))
                break
            yield (*above, key), child
        else:
            stack.pop()


def is_branch(tree: Any) -> bool:
    """Whether a listing names what is inside. A list or a tuple of plain values is one entry."""
    if isinstance(tree, dict):
        return bool(tree)
    inside = children(tree) or ()
    return any(isinstance(it, dict | StoredTensor) or is_branch(it) for _, it in inside)


def rebuilt(like: Any, items: list[tuple[Any, Any]]) -> Any:
    """A container of the same type as `like`, and with its `_metadata`, that holds `items`."""
    if not isinstance(like, dict):
        return type(like)(value for _, value in items)
    if type(like) is Tagged:
        return Tagged(like.tag, like.detail, items)
    result = type(like)(dict(items))
    if isinstance(like, OrderedDict) and hasattr(like, "_metadata"):
        vars(result)["_metadata"] = like._metadata
    return result


def map_leaves(tree: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of the tree with every leaf changed. Here a `Tagged` is a leaf."""
    if type(tree) is StoredTensor or type(tree) is Tagged:
        return change(tree)
    if type(tree) in (list, tuple):
        return type(tree)([map_leaves(child, change) for child in tree])
    if (inside := children(tree)) is None:
        return change(tree)
    return rebuilt(tree, [(key, map_leaves(child, change)) for key, child in inside])


def format_path(path: Path) -> str:
    """A path as messages give it, such as `model/lm_head.weight`."""
    return "/".join(map(str, path)) or "state"


def dtype_name(tensor: AnyTensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def identity(tensor: AnyTensor) -> Hashable:
    """A key that is equal for tied tensors. It is valid for as long as the tensor is alive."""
    if isinstance(tensor, StoredTensor) or not tensor.data_ptr():
        return id(tensor)
    view = (tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
    return tensor.device, tensor.data_ptr(), view
