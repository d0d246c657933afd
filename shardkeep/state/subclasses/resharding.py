"""Slices a stored tensor subclass into a rank's shard, and joins the ranks' shards.

Only its class knows how its inner tensors follow its elements: scales may go by block, and a table
may belong to the whole. So the class is asked to slice an instance, and the shapes of the inner
tensors tell the rule.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from shardkeep.common import boxes, devices, tensor_bytes
from shardkeep.common.placeholders import Joined, StoredTensor, Tagged
from shardkeep.common.schema import SUBCLASS, Box, Fill, ReadItem, Shape
from shardkeep.state.problems import Unbuildable
from shardkeep.state.subclasses.flatten import flatten, is_tensor, only_part, resized, shape_of
from shardkeep.state.subclasses.unflatten import unflatten
from shardkeep.state.values import encoding

_META = torch.device("meta")

Axes = dict[str, int | None]
"""For each inner tensor, the axis that is sliced along with the whole; or None."""


class CannotReshard(Exception):
    """The inner tensors cannot be resharded without changing a value. The argument says why."""


class SavedShard(NamedTuple):
    """What one rank saved of a sharded subclass."""

    boxes: tuple[Box, ...]
    axes: Axes | None
    """The `Axes` for the one dimension that was sharded, if the saving rank could find them."""
    content: Tagged | StoredTensor


def _slice(tensor: torch.Tensor, dim: int, start: int, stop: int) -> tuple[Tagged, Axes]:
    try:
        with torch.no_grad():
            before = flatten(tensor, {})
            after = flatten(torch.ops.aten.slice.Tensor(tensor, dim, start, stop), {})
    except Exception as error:  # Each class raises its own kind of error.
        raise CannotReshard(f"its class cannot slice it there ({error})") from error
    axes: Axes = {}
    for name, part in before.items():
        if not is_tensor(part):
            continue
        if type(part) is not torch.Tensor or type(cut := after.get(name)) is not torch.Tensor:
            raise CannotReshard(f"its part {name} is no dense tensor")
        assert cut is not None
        shape = list(part.shape)
        axes[name] = None if cut.shape == part.shape else dim
        if axes[name] is not None:
            follows = (dim == 0 and shape) or len(shape) == tensor.ndim
            ends = [n * shape[dim] for n in (start, stop)] if follows else []
            if ends:
                shape[dim] = (ends[1] - ends[0]) // tensor.shape[dim]
            if list(cut.shape) != shape or any(end % tensor.shape[dim] for end in ends):
                raise CannotReshard(f"its part {name} does not follow its elements")
    return after, axes


def same(one: Any, two: Any) -> bool:
    """Whether two attributes are equal, in their types and bits too."""
    try:
        return encoding.dumps(one, {}) == encoding.dumps(two, {})
    except encoding.NotPlain:
        return False


def _attributes(subclass: Tagged) -> dict[str, Any]:
    """The attributes that are no tensors, and do not just repeat the subclass's size."""
    return {k: it for k, it in sorted(resized(subclass, (), {}).items()) if not is_tensor(it)}


def axes_of(tensor: torch.Tensor, dim: int) -> Axes | None:
    """How shards like this one would join along a dimension; None if the class cannot slice it."""
    length = tensor.shape[dim]
    for count in (n for n in range(2, length + 1) if length % n == 0):
        try:
            after, axes = _slice(tensor, dim, 0, length // count)
        except CannotReshard:
            continue
        return axes if same(_attributes(after), _attributes(flatten(tensor, {}))) else None
    return None


def sharded_dimension(held: Sequence[Box], shape: Shape) -> int | None:
    cut = {d for box in held for d, n in enumerate(shape) if box.size[d] != n}
    return cut.pop() if len(cut) == 1 else None


def _skeleton(saved: Tagged, classes: Mapping[str, Any]) -> torch.Tensor:
    """An instance on the meta device, which shows how the class slices its inner tensors."""
    return unflatten(saved, _on_meta, classes, _META)


def _on_meta(part: StoredTensor) -> torch.Tensor:
    return torch.empty(part.shape, dtype=tensor_bytes.dtype_of(part.dtype), device=_META)


def _window(part: StoredTensor, box: Box) -> StoredTensor:
    handle = Joined([(boxes.whole(box.size), part.handle, box.offset)])
    return StoredTensor(part.dtype, box.size, handle, part.order)


def _along(shape: Shape, axis: int, start: int, length: int) -> Box:
    offset = tuple(start if d == axis else 0 for d in range(len(shape)))
    return Box(offset, (*shape[:axis], length, *shape[axis + 1 :]))


def cut(saved: Tagged, box: Box, classes: Mapping[str, Any]) -> Tagged:
    """The flattened subclass for one box of this one."""
    shape = shape_of(saved)
    if box.size == shape:
        return saved
    if name := only_part(saved):
        return resized(saved, box.size, {name: _window(saved[name], box)})
    if saved.tag != SUBCLASS:
        raise CannotReshard(f"it is {saved.tag}")
    for dim, (start, length) in enumerate(zip(*box, strict=True)):
        if length == shape[dim]:
            continue
        after, axes = _slice(_skeleton(saved, classes), dim, start, start + length)
        for name, axis in axes.items():
            part = after[name] = saved[name]
            if axis is not None:
                first, count = (n * part.shape[axis] // shape[dim] for n in (start, length))
                after[name] = _window(part, _along(part.shape, axis, first, count))
        saved = after
    return saved


def joined(
    shards: Sequence[SavedShard], shape: Shape, fill: Fill, classes: Mapping[str, Any]
) -> Tagged | StoredTensor:
    """The whole subclass.

    It reads only the inner tensors that each shard repeats, to compare them.
    """
    if any(len(shard.boxes) > 1 for shard in shards):
        raise CannotReshard("a rank had several boxes of it")
    by_box = dict(sorted({it.boxes[0]: it for it in reversed(shards) if it.boxes}.items()))
    if not by_box or not boxes.tiles(list(by_box), shape):
        raise CannotReshard("its shards do not cover it")
    first = next(iter(by_box.values()))
    if len(by_box) == 1:
        return first.content
    contents = [it.content for it in by_box.values() if isinstance(it.content, Tagged)]
    if len(contents) < len(by_box) or any(it.tag != SUBCLASS for it in contents):
        raise CannotReshard("its shards are not all of one subclass")
    one = contents[0]
    for other in contents:
        if other.keys() != one.keys() or not same(_attributes(other), _attributes(one)):
            raise CannotReshard("its shards have different settings")
    if (name := only_part(one)) and all(map(only_part, contents)):
        parts = [(box, it[name]) for box, it in zip(by_box, contents, strict=True)]
        return resized(one, shape, {name: _put_together(shape, parts)})
    dim, axes = sharded_dimension(list(by_box), shape), first.axes
    if dim is not None and axes is None:
        try:
            axes = axes_of(_skeleton(one, classes), dim)
        except Unbuildable as error:
            raise CannotReshard(f"{error.problem}. {error.remedy[:-1]}") from None
    if dim is None or axes is None:
        raise CannotReshard("its class cannot slice it as it was sharded")
    join = functools.partial(_joined_part, list(by_box), dim, fill)
    whole = {name: join(name, [it[name] for it in contents], axis) for name, axis in axes.items()}
    return resized(one, shape, whole)


def _put_together(shape: Shape, parts: Sequence[tuple[Box, StoredTensor]]) -> StoredTensor:
    first = parts[0][1]
    handle = Joined([(box, part.handle, (0,) * len(shape)) for box, part in parts])
    return StoredTensor(first.dtype, shape, handle, first.order)


def _joined_part(
    held: Sequence[Box],
    dim: int,
    fill: Fill,
    name: str,
    parts: list[StoredTensor],
    axis: int | None,
) -> StoredTensor:
    first = parts[0]
    if axis is None:
        if len({(it.dtype, it.shape, _bytes_of(it, fill)) for it in parts}) > 1:
            raise CannotReshard(f"each shard has its own {name}")
        return first
    placed, length = [], 0
    for box, part in zip(held, parts, strict=True):
        is_alike = part.shape == _along(first.shape, axis, 0, part.shape[axis]).size
        if (
            not is_alike
            or part.shape[axis] * held[0].size[dim] != first.shape[axis] * box.size[dim]
        ):
            raise CannotReshard(f"its shards are not alike in {name}")
        placed.append((_along(part.shape, axis, length, part.shape[axis]), part))
        length += part.shape[axis]
    return _put_together(_along(first.shape, axis, 0, length).size, placed)


def _bytes_of(part: StoredTensor, fill: Fill) -> bytes:
    tensor = tensor_bytes.empty(part.shape, part.dtype, devices.HOST, lambda: "a tensor's part")
    fill([ReadItem(part.handle, boxes.whole(part.shape), tensor)])
    return tensor_bytes.to_bytes(tensor)
