"""What `dtype=` does to an export, and the warning for values that the cast destroys."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardkeep.common import devices, tensor_bytes
from shardkeep.common.placeholders import StoredTensor, Tagged
from shardkeep.common.schema import ITEM_SIZES, Fill, ReadItem
from shardkeep.errors import UsageError, some, warn
from shardkeep.formats import trees
from shardkeep.formats.safetensors.writer import PACKED
from shardkeep.state.subclasses.flatten import only_part

Name = torch.dtype | str
Dtype = Name | Callable[[str], Name | None] | None

_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
_CAST = {"float16", "bfloat16", "float32", "float64"}
"""Narrower floats are quantized, and mean nothing without their scales."""
_MOST_VANISHED = 0.1
"""A few of any weights are too small for float16. More than this share of them is a loss."""


def floating(dtype: Name) -> torch.dtype:
    return tensor_bytes.dtype_of(_floating(dtype))


def _floating(dtype: Name) -> str:
    name = str(dtype).lower().removeprefix("torch.")
    found = vars(torch).get(_SHORT_NAMES.get(name, name))
    name = str(found).removeprefix("torch.")
    if not (isinstance(found, torch.dtype) and found.is_floating_point) or (
        name not in ITEM_SIZES or name == PACKED
    ):
        raise UsageError(f"`dtype` must be a floating dtype, such as bfloat16, not {dtype!r}.")
    return name


@dataclasses.dataclass(eq=False)
class _Watched:
    """The handle of a tensor that is cast to a smaller range. Threads only append to `counts`."""

    saved: StoredTensor
    path: str
    counts: list[tuple[int, int, int]] = dataclasses.field(default_factory=list)
    """For each read: the elements that are too large, that become 0, and that were not 0."""


class Cast:
    """Tensors take on their new dtype as they are read."""

    def __init__(self, dtype: Dtype) -> None:
        name = None if dtype is None or callable(dtype) else _floating(dtype)
        self._choose = dtype if callable(dtype) else lambda path: name
        self._is_needed = dtype is not None
        self._watched: list[_Watched] = []
        self._made: dict[tuple[StoredTensor, str], StoredTensor] = {}

    def of(self, item: Any, path: trees.Path = ()) -> Any:
        if not self._is_needed:
            return item
        if type(item) is Tagged:  # The parts of a composite fit together only as they are.
            if not (name := only_part(item)):
                return item
            part = self.of(item[name], path)
            return Tagged(item.tag, (part.dtype, *item.detail[1:]), item | {name: part})
        if (items := trees.children(item)) is not None:
            return trees.rebuilt(item, [(k, self.of(child, (*path, k))) for k, child in items])
        if not isinstance(item, StoredTensor) or item.dtype not in _CAST:
            return item
        if path[-1:] == ("step",) and not item.shape:  # bfloat16 counts only to 256.
            return item
        chosen = self._choose(trees.spelled(path))
        return item if chosen is None else self._converted(item, _floating(chosen), path)

    def _converted(self, tensor: StoredTensor, dtype: str, path: trees.Path) -> StoredTensor:
        if (tensor, dtype) not in self._made:
            handle = tensor.handle
            if _largest(dtype) < _largest(tensor.dtype):
                self._watched.append(handle := _Watched(tensor, trees.spelled(path)))
            self._made[tensor, dtype] = dataclasses.replace(tensor, dtype=dtype, handle=handle)
        return self._made[tensor, dtype]

    def fill(self, fill: Fill, reads: Sequence[ReadItem]) -> None:
        wide = {
            at: torch.empty(
                box.size, dtype=tensor_bytes.dtype_of(it.saved.dtype), device=devices.HOST
            )
            for at, (it, box, _) in enumerate(reads)
            if type(it) is _Watched
        }
        fill(
            [
                ReadItem(read.handle.saved.handle, read.box, wide[at]) if at in wide else read
                for at, read in enumerate(reads)
            ]
        )
        for at, values in wide.items():
            handle, _, target = reads[at]
            tensor_bytes.copy(target, values)
            limits = torch.finfo(target.dtype)
            if _loses_nothing(values, limits):
                continue
            sizes = values.abs_().nan_to_num_(0, 0)
            large = int((sizes >= _first_too_large(limits)).count_nonzero())
            some_value = int(sizes.count_nonzero())
            left = int((sizes > limits.smallest_normal * limits.eps / 2).count_nonzero())
            handle.counts.append((large, some_value - left, some_value))

    def warn(self) -> None:
        """Once all is read."""
        losses = []
        for it in self._watched:
            large, vanished, some_value = map(sum, zip((0, 0, 0), *it.counts, strict=True))
            if large:
                losses.append(f"{it.path} ({large:,} too large)")
            elif vanished > _MOST_VANISHED * some_value:
                losses.append(f"{it.path} ({vanished:,} of {some_value:,} become 0)")
        self._watched = []
        if losses:
            warn(
                f"The cast destroys values in {some(losses, 10)}. Use bfloat16, or spare those "
                "keys: `dtype=` may be a function from a path to a dtype, or to None."
            )


def _loses_nothing(values: torch.Tensor, limits: torch.finfo) -> bool:
    """One pass settles the commonest cast: float32 to bfloat16 loses range only at the top."""
    if not values.numel() or limits.smallest_normal > torch.finfo(values.dtype).smallest_normal:
        return not values.numel()
    return all(abs(float(end)) <= limits.max for end in values.aminmax())


def _first_too_large(limits: torch.finfo) -> float:
    """Half a step above the largest value. A tensor compares in its own dtype, rounding this."""
    return limits.max + limits.eps * 2.0 ** (math.frexp(limits.max)[1] - 2)


@functools.cache
def _largest(dtype: str) -> float:
    return float(torch.finfo(tensor_bytes.dtype_of(dtype)).max)
